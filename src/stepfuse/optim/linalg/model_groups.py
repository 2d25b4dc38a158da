"""`muon_groups`: which of a model's parameters are hidden matrices."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from stepfuse.bridge.tensors.adapter import TORCH

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NOT_PRODUCTS = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_HEAD_NAME = re.compile(r"(.*_)?(heads?|classifier|score)|qa_outputs")
_TABLE_NAME = re.compile(r"emb|token|bias|position|(^|_)pos(_|$)")


def _matrices(name: str, module: nn.Module) -> Iterator[Tensor]:
    """The module's own parameters that multiply its input."""
    if isinstance(module, _NOT_PRODUCTS):
        return
    is_container = isinstance(module, (nn.ParameterList, nn.ParameterDict))
    for own_name, param in module.named_parameters(recurse=False):
        if nn.parameter.is_lazy(param):
            raise ValueError(f"{name}.{own_name} has no shape yet. Run the model once before muon_groups.")
        is_filter = param.ndim > 2 and isinstance(module, _CONVOLUTIONS)
        is_table = TORCH.table(param) is not None or _TABLE_NAME.search(name if is_container else own_name)
        if (param.ndim == 2 or is_filter) and not is_table:
            yield param


class _Layers:
    """The modules that hold a matrix, in the order of their registration."""

    def __init__(self, model: nn.Module) -> None:
        self._counts = Counter(map(type, model.modules()))
        self._matrices = {m: list(_matrices(name.rpartition(".")[2], m)) for name, m in model.named_modules()}

    def matrices(self) -> list[Tensor]:
        return [param for own in self._matrices.values() for param in own]

    def within(self, module: nn.Module) -> list[nn.Module]:
        return [member for member in module.modules() if self._matrices[member]]

    def _is_block(self, module: nn.Module, parent: nn.Module) -> bool:
        """Whether it is one of a stack of layers, such as a transformer's or a ResNet's."""
        if isinstance(module, _CONTAINERS) or not any(map(self.within, module.children())):
            return False
        is_repeated = isinstance(parent, nn.Sequential) and self._counts[type(module)] > 1
        return is_repeated or isinstance(parent, nn.ModuleList)

    def named_heads(self, parent: nn.Module) -> Iterator[nn.Module]:
        """The output embedding, and the last layer of whatever is called a head or a classifier."""
        output = getattr(parent, "get_output_embeddings", lambda: None)()
        if isinstance(output, nn.Module) and output in self._matrices:
            yield from self.within(output)
        for name, child in parent.named_children():
            if _HEAD_NAME.fullmatch(name):
                several = isinstance(child, (nn.ModuleList, nn.ModuleDict))
                for head in child.children() if several else [child]:
                    yield from self.within(head)[-1:]
            elif not self._is_block(child, parent):
                yield from self.named_heads(child)

    def last(self, parent: nn.Module) -> list[nn.Module]:
        """The last layer, unless it is inside a block, as in a backbone that has no head."""
        children = [child for child in parent.children() if self.within(child)]
        if not children:
            return self.within(parent)
        return [] if self._is_block(children[-1], parent) else self.last(children[-1])


def _chosen(adamw: Iterable[Any], model: nn.Module) -> set[Tensor]:
    chosen: set[Tensor] = set()
    for item in [adamw] if isinstance(adamw, (Tensor, nn.Module, str)) else adamw:
        if not isinstance(item, (Tensor, nn.Module)):
            raise TypeError(f"adamw holds {item!r}. Give modules or parameters, such as [model.output].")
        chosen.update(item.parameters() if isinstance(item, nn.Module) else [item])
    if not chosen <= set(model.parameters()):
        raise ValueError("adamw holds a parameter that is not the model's. Give the model's own.")
    return chosen


def muon_groups(model: nn.Module, *, adamw: Iterable[nn.Module | Tensor] = ()) -> list[dict[str, Any]]:
    """A model's trainable parameters as two groups for `MuonAdamW`: Muon's, then AdamW's.

    Hidden matrices and convolution filters go to Muon, with each filter flattened to a row. Embeddings,
    heads, weights that are tied to either, and all other shapes go to AdamW.

    A head is a Hugging Face model's output embedding, or the last layer of a module with a name such as
    `head`, `lm_head` or `classifier`. Where there is none, it is the last layer that the model registered,
    unless that is inside a stack of blocks.

    Args:
        model: It may be wrapped by DDP. Under FSDP2, call this after `fully_shard`.
        adamw: More modules or parameters for AdamW, such as a head that is not found in those ways.

    Example:
        >>> import torch, stepfuse as sf
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Flatten(), torch.nn.Linear(8, 2))
        >>> groups = sf.optim.muon_groups(model)
        >>> [tuple(param.shape) for param in groups[0]["params"]]
        [(8, 3, 3, 3)]
        >>> optimizer = sf.optim.MuonAdamW(groups, lr=3e-4)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Give the module itself, not its parameters.")
    layers, others = _Layers(model), _chosen(adamw, model)
    heads = list(layers.named_heads(model)) or layers.last(model)
    for module in (*heads, *(module for module in model.modules() if isinstance(module, _NOT_PRODUCTS))):
        others.update(module.parameters(recurse=False))
    # A single row or column is a vector, such as the gain of a weight norm.
    hidden = {param for param in layers.matrices() if 1 < len(param) < param.numel()} - others
    params = [param for param in model.parameters() if param.requires_grad]
    return [
        {"params": [param for param in params if param in hidden], "use_muon": True, "flatten_filters": True},
        {"params": [param for param in params if param not in hidden], "use_muon": False},
    ]
