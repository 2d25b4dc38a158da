"""Runs a forward and a backward pass on fake tensors, and records when each array is made, read and freed."""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from stepfuse.bridge.tensors import private_fakes
from stepfuse.bridge.tensors.private_fakes import FakeTensor, FakeTensorMode, tree_leaves, tree_map
from stepfuse.nn import head, unfuse

_MOST_INVENTED = 1 << 24  # elements
# Besides those that torch tags as element-wise or as reductions, the operators that fused kernels absorb.
_ABSORBED = ("_to_copy", "clone", "copy_", "cat", "slice_backward", "bernoulli_", "native_dropout", "_like")


@dataclass(eq=False)
class Allocation:
    """The memory behind some tensors. Times count operators from the start of the forward pass."""

    nbytes: int
    shape: tuple[int, ...]
    made: int
    sources: list[Allocation] | None  # what it was computed from, if a fused kernel could compute it again
    reads: list[int] = field(default_factory=list)
    feeds_library: bool = False  # whether an operator that is not fused reads it
    freed: int | None = None


@dataclass
class Rehearsal:
    """What happened in the two passes."""

    allocations: list[Allocation] = field(default_factory=list)
    blocks: list[range] = field(default_factory=list)  # the times of the repeated blocks' forward passes
    gradients: list[tuple[Tensor, Allocation, int]] = field(default_factory=list)  # and when each was whole
    head: Tensor | None = None  # the weight of the head that `fuse` would take
    multiplied: list[int] = field(default_factory=list)  # the elements of each matrix in a forward product
    turn: int = 0  # when backward began
    now: int = 0


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.layout is torch.strided]


def _is_absorbed(operator: Any) -> bool:
    tags, name = {tag.name for tag in operator.tags}, operator.__name__.partition(".")[0]
    return bool(tags & {"pointwise", "reduction"}) or name.endswith(_ABSORBED)


def _is_discrete(value: Any) -> bool:
    return isinstance(value, Tensor) and not (value.is_floating_point() or value.is_complex())


def _positions(index: Tensor | None) -> tuple[Tensor | None, ...]:
    """A mask as the indices that it picks, since fake tensors cannot count them."""
    return index.nonzero(as_tuple=True) if index is not None and index.dtype is torch.bool else (index,)


def _invented(value: Any) -> Any:
    return torch.rand(value.shape).to(value.dtype) if isinstance(value, FakeTensor) else value


class _Recorder(private_fakes.TorchDispatchMode):
    """Only floats are fake. Masks and indices are real, so that a model can branch or route by them."""

    def __init__(self, rehearsal: Rehearsal) -> None:
        super().__init__()
        self._rehearsal = rehearsal
        self.known: weakref.WeakKeyDictionary[Any, Allocation] = weakref.WeakKeyDictionary()

    def _compute(self, operator: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        if operator is torch.ops.aten.rand.default and not args[0]:
            return torch.tensor(0.999)  # so that no layer is dropped by chance
        if operator.__name__ == "_grouped_mm.default":  # on fake tensors it takes bfloat16 alone
            return operator(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype)
        if operator is torch.ops.aten.index.Tensor:
            args = args[0], [index for given in args[1] for index in _positions(given)]
        fakes = [tensor for tensor in inputs if isinstance(tensor, FakeTensor)]
        if not fakes or any(tensor.numel() > _MOST_INVENTED for tensor in fakes) or operator.is_view:
            return operator(*args, **kwargs)
        if operator is torch.ops.aten._local_scalar_dense.default:
            return operator(_invented(args[0]))
        with contextlib.suppress(private_fakes.DynamicOutputShapeException):
            result = operator(*args, **kwargs)
            if not any(map(_is_discrete, _tensors(result))):
                return result
        real = operator(*tree_map(_invented, args), **tree_map(_invented, kwargs))
        return tree_map(lambda own: _weightless(fakes[0].fake_mode, own), real)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.prim.device.default:
            return operator(*args)
        rehearsal, inputs = self._rehearsal, _tensors((args, kwargs))
        result = self._compute(operator, args, kwargs or {}, inputs)
        storages = [tensor.untyped_storage() for tensor in inputs]
        if operator.is_view or operator is torch.ops.aten._unsafe_view.default:
            return result
        rehearsal.now += 1
        if operator.__name__ in ("mm.default", "addmm.default") and not rehearsal.turn:
            rehearsal.multiplied += map(torch.numel, (*inputs, result))
        read, is_absorbed = [self.known[own] for own in storages if own in self.known], _is_absorbed(operator)
        if operator.__name__.partition(".")[0].endswith("_like"):
            read = []
        for allocation in read:
            allocation.reads.append(rehearsal.now)
            allocation.feeds_library |= not is_absorbed
        for tensor in _tensors(result):
            if (storage := tensor.untyped_storage()) not in self.known and storage not in storages:
                sources = read if is_absorbed else None
                made = Allocation(storage.nbytes(), tensor.shape, rehearsal.now, sources)
                rehearsal.allocations.append(self.known.setdefault(storage, made))
                weakref.finalize(storage, self._note_freed, made)
        return result

    def _note_freed(self, allocation: Allocation) -> None:
        allocation.freed = self._rehearsal.now


class _FusedAttention(torch.overrides.TorchFunctionMode):
    """With dropout, torch's attention on a CPU would save its scores. Ours and a GPU's save none."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is nn.functional.scaled_dot_product_attention and len(args) > 4:
            args = (*args[:4], 0.0, *args[5:])
        elif function is nn.functional.scaled_dot_product_attention:
            kwargs = {**(kwargs or {}), "dropout_p": 0.0}
        return function(*args, **(kwargs or {}))


def _weightless(mode: FakeTensorMode, value: Any) -> Any:
    """A tensor like this one on the CPU: fake if it holds floats, and otherwise with its values, or ones."""
    if not isinstance(value, Tensor):
        return value
    if _is_discrete(value) and not isinstance(value, nn.Parameter):
        return torch.ones(value.shape, dtype=value.dtype) if value.is_meta else value.to("cpu", copy=True)
    with mode:
        fake = torch.empty(value.shape, dtype=value.dtype, device="cpu")
        if isinstance(value, nn.Parameter):
            return nn.Parameter(fake, value.requires_grad)
        return fake.requires_grad_(value.requires_grad)


def _twin(mode: FakeTensorMode, model: nn.Module) -> nn.Module:
    """A copy of a model, on fake tensors."""
    held = [*model.parameters(), *model.buffers()]
    held += [value for module in model.modules() for value in vars(module).values() if torch.is_tensor(value)]
    twin = copy.deepcopy(model, {id(tensor): _weightless(mode, tensor) for tensor in held})
    return twin.train()


def _head_weight(model: nn.Module) -> Tensor | None:
    head.install(model)
    weights = [param for module in head.managed(model) for param in module.parameters(recurse=False)]
    return max((weight for weight in weights if weight.ndim == 2), key=torch.numel, default=None)


def _note_blocks(rehearsal: Rehearsal, module: nn.Module) -> None:
    """Hooks the outermost repeated blocks, which are what checkpointing computes again."""
    children = list(module.children())
    starts: list[int] = []
    is_stack = isinstance(module, (nn.ModuleList, nn.Sequential)) and len(set(map(type, children))) == 1

    def end(*_: Any) -> None:
        if not rehearsal.turn:
            rehearsal.blocks.append(range(starts.pop() + 1, rehearsal.now + 1))

    for child in children:
        if is_stack and list(child.children()):
            child.register_forward_pre_hook(lambda *_: starts.append(rehearsal.now))
            child.register_forward_hook(end)
        else:
            _note_blocks(rehearsal, child)


def _loss(output: Any) -> Tensor:
    """The output's loss. Failing that, a sum of the first tensor in it stands for one."""
    values = [*output.values()] if isinstance(output, Mapping) else output
    found = [tensor for tensor in _tensors(values) if tensor.requires_grad]
    if not found:
        raise ValueError("The model's output has no tensor that needs a gradient. Give a model that trains.")
    return min(found, key=lambda tensor: tensor.ndim > 0).sum()


def rehearse(model: nn.Module, batch: Any, autocast: torch.dtype | None) -> Rehearsal:
    """Records one training pass of a model on a batch. Neither is changed, nor is torch's generator."""
    rehearsal, mode = Rehearsal(), FakeTensorMode(allow_non_fake_inputs=True)
    twin, recorder = _twin(mode, model), _Recorder(rehearsal)
    batch = tree_map(lambda value: _weightless(mode, value), batch)
    rehearsal.head = _head_weight(twin)
    unfuse(twin)
    _note_blocks(rehearsal, twin)

    def take(param: Tensor) -> None:
        grad, param.grad = param.grad, None
        assert grad is not None
        if grad.layout is torch.strided:
            rehearsal.gradients.append((param, recorder.known[grad.untyped_storage()], rehearsal.now))

    for param in twin.parameters():
        if param.requires_grad:
            param.register_post_accumulate_grad_hook(take)
    with torch.random.fork_rng([]), torch.device("cpu"), torch.enable_grad(), _FusedAttention(), recorder:
        torch.default_generator.manual_seed(0)
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            loss = _loss(twin(**batch) if isinstance(batch, dict) else twin(*batch))
        rehearsal.turn = rehearsal.now
        # From an edge, since backward from a tensor would leave the function mode out of recomputation.
        torch.autograd.backward([torch.autograd.graph.get_gradient_edge(loss)], [torch.ones_like(loss)])
    return rehearsal
