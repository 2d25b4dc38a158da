"""While a fused module's `forward` runs, its calls of some torch functions are answered by equivalents.

Checkpointing runs code twice, and both runs must draw the same masks and save the same tensors. The second
run is outside every scope until it reaches a fused module. So in the first, too, nothing that a checkpoint
calls is touched until it reaches one.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.nn import functional

from stepfuse.bridge.tensors import private
from stepfuse.nn.fusion import gating
from stepfuse.nn.fusion.deferred import Deferred, Pending, resolved
from stepfuse.nn.fusion.translation import translated
from stepfuse.nn.layers import attention, cross_entropy, dropout, elementwise, linear, norms

PLAN = "_stepfuse_plan"  # the attribute of a fused module

# Each has torch's signature, and hands back to torch whatever it cannot do faster.
EQUIVALENTS: dict[Any, Callable[..., Tensor]] = {
    functional.linear: linear.linear,
    torch.addmm: linear.addmm,
    functional.dropout: dropout.dropout,
    functional.scaled_dot_product_attention: attention.scaled_dot_product_attention,
    functional.rms_norm: norms.rms_norm,
    functional.layer_norm: norms.layer_norm,
    functional.softmax: norms.softmax,
    functional.log_softmax: norms.log_softmax,
    functional.cross_entropy: cross_entropy.cross_entropy,
    functional.gelu: elementwise.gelu,
    functional.silu: elementwise.silu,
    functional.mish: elementwise.mish,
    functional.selu: elementwise.selu,
}
_RANDOM = (functional.dropout, functional.scaled_dot_product_attention)
# The modules whose functions may run their caller's code again. Reentrant checkpoints are autograd functions.
_REPLAYERS = ("torch.utils.checkpoint", "torch.autograd.function")


@dataclass
class Plan:
    """What `fuse` found in one module. These are hints: a wrong one costs time, and changes no result."""

    previous: Callable[..., Any] | None = None  # the `forward` that the instance had
    translates: bool = False
    has_gate: bool = False
    head: str | None = None  # the path to a linear layer that gives logits
    is_enabled: bool = True


class _Scope:
    """One call of a fused module. The outermost has no parent, nor has the first inside a checkpoint."""

    def __init__(self, module: nn.Module, plan: Plan, parent: _Scope | None) -> None:
        self.module, self.plan, self.parent = module, plan, parent
        self.deferred: list[weakref.ref[Pending]] = parent.deferred if parent else []
        self.first = len(self.deferred)
        self.head: nn.Module | None = parent.head if parent else None
        if plan.head is not None:
            with contextlib.suppress(AttributeError):
                self.head = module.get_submodule(plan.head)

    def answer(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # In evaluation mode, a reentrant checkpoint's first run is outside every scope.
        if func in _RANDOM and not self.module.training and _is_random(func, args, kwargs):
            return func(*args, **kwargs)
        if any(isinstance(arg, Deferred) for arg in args):
            if func is functional.cross_entropy:
                return func(*args, **kwargs)
            args = resolved(args)
        deferred = self._deferred(func, args, kwargs) if torch.is_grad_enabled() else None
        if deferred is None:
            return EQUIVALENTS[func](*args, **kwargs)
        self.deferred.append(weakref.ref(deferred.pending))
        return deferred

    def _deferred(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Deferred | None:
        has_gate = self.plan.has_gate or (self.parent is not None and self.parent.plan.has_gate)
        if has_gate and func in gating.ACTIVATIONS and len(args) == 1:
            return gating.defer_activation(func, *args, **kwargs)
        return None

    def close(self, output: Any) -> Any:
        """The output. Hooks and unfused code get real tensors, but for logits whose loss is done."""
        if len(self.deferred) == self.first:
            return output
        is_watched = private.watches_output(self.module)
        if self.parent is not None and not is_watched:
            return output
        for reference in self.deferred[self.first :]:
            if (pending := reference()) is not None:
                pending.leave(is_watched)
        return resolved(output, only_computed=True)


def _is_random(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    return func is functional.dropout or bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))


class _Current(threading.local):
    scope: _Scope | None = None


_current = _Current()


def _is_replayable() -> bool:
    """Whether a checkpoint lies between the caller's caller and the fused module that is running."""
    frame = inspect.currentframe()
    frame = frame and frame.f_back and frame.f_back.f_back
    while frame is not None and frame.f_code is not run.__code__:
        if frame.f_globals.get("__name__") in _REPLAYERS:
            return True
        frame = frame.f_back
    return frame is None


class _Mode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if private.is_in_compiled_code():
            return func(*args, **kwargs)
        if (
            all(t in (Tensor, Deferred) for t in types)
            and func in EQUIVALENTS
            and "out" not in kwargs
            and _current.scope
            and not _is_replayable()
        ):
            return _current.scope.answer(func, args, kwargs)
        if func is functional.multi_head_attention_forward and hasattr(
            torch.overrides, "redispatch_function"
        ):
            with self:  # to see the functions that this one calls
                return torch.overrides.redispatch_function(func, types, resolved(args), kwargs)
        return func(*args, **kwargs)


_MODE = _Mode()


def run(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A fused module's `forward`."""
    plan: Plan | None = getattr(module, PLAN, None)
    # Not a bound method, which Dynamo would look up on the instance after a graph break.
    forward = plan.previous if plan and plan.previous else functools.partial(type(module).forward, module)
    if plan is None or not plan.is_enabled or private.is_in_compiled_code():
        return forward(*args, **kwargs)
    outer = _current.scope
    if outer is None and not (module.training or torch.is_grad_enabled()):
        return forward(*args, **kwargs)
    translates = plan.translates and len(args) == 1 and not kwargs and type(args[0]) is Tensor
    if translates and (result := translated(forward, args[0])) is not None:
        return result
    scope = _current.scope = _Scope(module, plan, None if outer is None or _is_replayable() else outer)
    try:
        if private.is_function_mode_active(_MODE):
            return scope.close(forward(*args, **kwargs))
        with _MODE:
            output = forward(*args, **kwargs)
        return scope.close(output)
    finally:
        _current.scope = outer
