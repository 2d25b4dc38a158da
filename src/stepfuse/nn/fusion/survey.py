"""Looks at each module of a model, to see what can be fused in it and to say so."""

from __future__ import annotations

import copy
import inspect
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stepfuse.bridge.tensors import private, products
from stepfuse.nn.fusion import scope
from stepfuse.nn.fusion.translation import Tape, Untranslatable

_MANY_CLASSES = 1024
_FUNCTIONS = {
    "scaled_dot_product_attention": "attention with dropout saves no scores or mask",
    "multi_head_attention_forward": "attention with dropout saves no scores or mask",
    "dropout": "dropout, with no saved mask",
    "embedding": "a gradient that joins a tied head's",
    "rms_norm": "one kernel each way",
    "mish": "one kernel each way",
    "selu": "one kernel each way",
}


class Finding(NamedTuple):
    is_fused: bool
    note: str


def _stand_in(value: Any) -> Any:
    """A copy that a trial may change. Tensors are made afresh: they may be sharded or have no memory."""
    if isinstance(value, Tensor):
        return torch.ones(value.shape, dtype=value.dtype, device="cpu")
    if isinstance(value, dict):
        return {key: _stand_in(item) if isinstance(item, Tensor) else item for key, item in value.items()}
    return value if callable(value) else copy.copy(value)


def _fingerprint(value: Any, depth: int = 2) -> Any:
    if isinstance(value, Tensor):
        return id(value), private.version(value)
    if isinstance(value, dict) and depth:
        return [(key, _fingerprint(item, depth - 1)) for key, item in value.items()]
    return (
        (id(value), len(value))
        if isinstance(value, (list, set))
        else value
        if type(value) is float
        else id(value)
    )


def try_translation(module: nn.Module) -> str | None:
    """Why a module cannot be compiled, or None if it can. A copy of it runs on a symbol, in both modes."""
    tensors = [*module.parameters(), *module.buffers()]
    if any(map(nn.parameter.is_lazy, tensors)):
        return "its parameters are not made yet"
    if next(module.children(), None) is not None or any(tensor.numel() > 1 << 20 for tensor in tensors):
        return "its own code runs as written"
    width = max((tensor.shape[-1] for tensor in tensors if tensor.ndim), default=8)
    leading = max((tensor.shape[:-1] for tensor in tensors), key=len, default=())
    try:
        inspect.signature(type(module).forward).bind(module, None)
    except (TypeError, ValueError):
        return "it takes more than one input"
    try:
        twin = object.__new__(type(module))
        vars(twin).update({name: _stand_in(value) for name, value in vars(module).items()})
        with torch.random.fork_rng(devices=[]), torch.enable_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for twin.training in (True, False):
                held = dict(vars(twin))  # so that no identity is used again
                before = _fingerprint(held)
                input = torch.empty(2, *leading, width, dtype=torch.float32, device="cpu", requires_grad=True)
                Tape(type(module).forward.__get__(twin), input)
                if _fingerprint(vars(twin)) != before:
                    return "it changes its own state"
    except Untranslatable as reason:
        return str(reason)
    except Exception as error:  # the module's own code may raise anything
        return f"a trial of it raised {type(error).__name__}"
    return None


def has_gate(module: nn.Module) -> bool:
    """Whether its linear layers have the shapes of a gated feed-forward block's, apart or joined."""
    shapes: list[tuple[Any, Any]] = [
        (c.in_features, c.out_features)
        for c in module.children()
        if hasattr(c, "in_features") and hasattr(c, "out_features")
    ]
    for inner, outer in shapes:
        others = list(shapes)
        others.remove((inner, outer))
        if len(shapes) <= 3 and (others.count((outer, inner)) == 2 or (outer, 2 * inner) in others):
            return True
    return False


def find_heads(model: nn.Module) -> list[nn.Module]:
    """The layers that probably give logits: those that the model names, or else a last and wide one."""
    heads = []
    for module in model.modules():
        if callable(getattr(type(module), "get_output_embeddings", None)):
            try:
                heads.append(module.get_output_embeddings())  # type: ignore[operator]
            except (AttributeError, NotImplementedError):
                continue
    if named := [head for head in heads if isinstance(head, nn.Module)]:
        return named
    words = {module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)}
    linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
    wide = [linear for linear in linears if linear.out_features in words]
    return [*(wide[-1:] or [linear for linear in linears[-1:] if linear.out_features >= _MANY_CLASSES])]


def _names(module: nn.Module) -> set[str]:
    """The globals and attributes that its `forward` mentions."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return set(code.co_names if code else ())


def describe_head(head: nn.Module) -> Finding:
    if private.watches_output(head):
        return Finding(False, "loss head: its hooks need the logits")
    if type(head).forward is not nn.Linear.forward:
        return Finding(False, "loss head: it is not a plain linear layer")
    return Finding(
        True, "loss head: no logits, if forward takes their cross-entropy and nothing else of them"
    )


def describe(module: nn.Module, plan: scope.Plan, reason: str | None, has_gated_parent: bool) -> Finding:
    """What will be done in a module other than a head. `reason` is why it was not translated."""
    names, param = _names(module), next(module.parameters(recurse=False), None)
    if param is not None and not (param.is_cpu or param.is_meta):
        return Finding(False, f"torch's kernels stay on {param.device.type}")
    if plan.translates:
        return Finding(True, "compiled from its own operators, one kernel each way")
    if plan.has_gate:
        return Finding(True, "a SiLU or GELU gate joins its product, in one kernel each way")
    if "ALL_ATTENTION_FUNCTIONS" in names:
        kind = getattr(getattr(module, "config", None), "_attn_implementation", None)
        if kind != "sdpa":
            return Finding(False, f"its attention is {kind!r}, not 'sdpa'")
        names.add("scaled_dot_product_attention")
    if param is not None and names & {"linear", "addmm"}:
        return Finding(True, f"products {products.describe(param.dtype)}")
    if notes := dict.fromkeys(
        note for name, note in _FUNCTIONS.items() if name in names and not hasattr(module, name)
    ):
        return Finding(True, "; ".join(notes))
    if has_gated_parent and reason == "torch has it as one operator":
        return Finding(True, "joins the gate's product, if it is SiLU or GELU")
    if reason in ("it calls layer_norm", "it calls softmax", "it calls log_softmax"):
        return Finding(False, "torch's kernel is as fast")
    return Finding(False, reason or "")
