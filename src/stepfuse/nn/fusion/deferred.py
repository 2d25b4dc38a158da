"""A tensor that is computed only if someone looks at it.

Whoever knows what it stands for can take a shorter way, as from a linear layer straight to its loss. Any
other use computes it, with the ordinary autograd graph, and goes on with the real tensor.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stepfuse.bridge.tensors import private

_PROPERTIES = (
    "shape",
    "dtype",
    "device",
    "layout",
    "ndim",
    "requires_grad",
    "is_cpu",
    "is_cuda",
    "is_nested",
)
_METHODS = ("size", "dim", "numel", "element_size", "is_floating_point", "is_complex", "__len__")
# The questions that a tensor can answer without its values.
METADATA = frozenset(
    [*(getattr(Tensor, name).__get__ for name in _PROPERTIES), *(getattr(Tensor, name) for name in _METHODS)]
) | {torch.is_floating_point, torch.numel}


def _state(tensor: Tensor | None) -> object:
    return (
        None
        if tensor is None or isinstance(tensor, Deferred)
        else (private.version(tensor), tensor.data_ptr())
    )


class Pending:
    """`function(*inputs)`, not yet computed. A subclass says which further calls it can absorb."""

    def __init__(self, function: Callable[..., Tensor], inputs: Sequence[Tensor | None]) -> None:
        self.function, self.inputs = function, list(inputs)
        self.result: Tensor | None = None
        self.hooks: list[Callable[..., Any]] = []  # for the result's gradient
        self._states = [_state(tensor) for tensor in inputs]
        self._packing = private.saved_tensor_hooks()
        self._dependents: weakref.WeakSet[Pending] = weakref.WeakSet()
        for tensor in inputs:
            if isinstance(tensor, Deferred):
                tensor.pending._dependents.add(self)

    def absorb(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of a call that takes this value, or None if that needs the value itself."""
        return None

    def leave(self, is_watched: bool) -> None:
        """Called before the value passes out of the fused code, or to a module's hooks if `is_watched`."""
        self.value()

    def is_waiting(self) -> bool:
        """Whether it may still be absorbed. Inside a checkpoint it may not, since that runs twice."""
        is_recording = torch.is_grad_enabled() and private.saved_tensor_hooks() == self._packing
        return self.result is None and is_recording and self.is_intact()

    def is_intact(self) -> bool:
        return all(_state(tensor) == state for tensor, state in zip(self.inputs, self._states))

    def has_same_values(self) -> bool:
        """A closer look than `is_intact`, which a write through `.data` or a raw pointer escapes."""
        return True

    def keep(self, index: int) -> None:
        """Takes a copy of an input that is about to change."""
        tensor = self.inputs[index]
        if (
            self.result is None
            and tensor is not None
            and tensor.is_leaf
            and _state(tensor) == self._states[index]
        ):
            with torch.enable_grad():
                self.inputs[index] = copy = tensor.clone()
            self._states[index] = _state(copy)

    def value(self) -> Tensor:
        if self.result is not None:
            return self.result
        if not (self.is_intact() and self.has_same_values()):
            raise RuntimeError(
                "A fused model computes its logits when they are first read, but a weight or an activation "
                "that they come from has been changed in place. Read them before the change."
            )
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            if private.saved_tensor_hooks() not in (None, self._packing):  # some checkpoint's, which counts
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t))
            inputs = resolved(self.inputs)
            if self.result is not None:  # an input has computed its dependents
                return self.result
            # Views mark where this function's part of the graph ends.
            self.inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
            self.result = result = self.function(*self.inputs)
        self.version = private.version(result)
        for hook in self.hooks:
            result.register_hook(hook)
        for dependent in list(self._dependents):  # now, in case the result is then changed in place
            dependent.value()
        return result


class _Defer(torch.autograd.Function):
    """Puts a deferred tensor in the graph, for a custom autograd function, which takes it as it is."""

    @staticmethod
    def forward(ctx: Any, pending: Pending, like: Tensor, *inputs: Tensor | None) -> Tensor:
        ctx.pending = pending
        ctx.set_materialize_grads(False)
        with private.without_subclass_dispatch():
            device = next(tensor.device for tensor in inputs if tensor is not None)
        deferred = private.hollow_tensor(
            Deferred, like.shape, strides=like.stride(), dtype=like.dtype, device=device
        )
        deferred.pending = pending
        return deferred

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        pending, wanted = ctx.pending, ctx.needs_input_grad[2:]
        if grad is None:
            return (None,) * (2 + len(wanted))
        result = pending.value()
        if private.version(result) != pending.version:
            raise RuntimeError(
                "A fused model's logits were both changed in place and given to a custom autograd function. "
                "Clone them first."
            )
        inputs = [tensor for tensor, flag in zip(pending.inputs, wanted) if flag]
        found = iter(torch.autograd.grad(result, inputs, grad, True, create_graph=torch.is_grad_enabled()))
        return None, None, *[next(found) if flag else None for flag in wanted]


class Deferred(Tensor):
    """Stands for the value of a `Pending`, wherever a tensor can."""

    pending: Pending

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in METADATA and args[0].pending.result is None:
            with private.without_subclass_dispatch():
                return func(*args, **kwargs)
        first = next((arg for arg in (*args, *kwargs.values()) if isinstance(arg, Deferred)), None)
        if first is not None and (result := first.pending.absorb(func, args, kwargs)) is not None:
            return result
        return func(*resolved(args), **resolved(kwargs))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(*resolved(args), **resolved(kwargs or {}))


def defer(pending: Pending, like: Tensor) -> Deferred:
    """The tensor for a pending value, with the shape, strides and type of `like`, which needs no gradient."""
    return _Defer.apply(pending, like, *pending.inputs)


def resolved(value: Any, only_computed: bool = False) -> Any:
    """The value, with real tensors for the deferred ones in it and in its tuples, lists and dicts."""
    if isinstance(value, Deferred):
        return value if only_computed and value.pending.result is None else value.pending.value()
    if isinstance(value, (tuple, list)):
        items = [resolved(item, only_computed) for item in value]
        if any(new is not old for new, old in zip(items, value)):
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    elif isinstance(value, dict):  # in place, since a subclass may not be built from its items
        for key, item in list(value.items()):
            if (new := resolved(item, only_computed)) is not item:
                value[key] = new
    return value
