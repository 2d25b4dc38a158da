"""Which optimizer takes each parameter's gradient in backward, and guards for others who come for it later.

Another optimizer's `step()`, or torch's `clip_grad_norm_`, would find no gradient and do nothing. So once an
optimizer has `in_backward=True`, both are watched. They raise for a consumed gradient, and for no other.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from stepfuse.bridge.tensors import private


class Consumer(Protocol):
    """What the hooks need of an optimizer's gradient consumer."""

    def consume(self, param: Tensor) -> None: ...

    def has_consumed(self, param: Tensor) -> bool: ...

    def serves(self, optimizer: Any) -> bool: ...

    def clips_within(self, max_norm: float) -> bool: ...


class _Hook:
    """Each parameter has one, which it keeps alive. A weak reference to a tensor would forbid swapping it."""

    consumer: weakref.ref[Consumer] | None = None

    @private.untraced
    def __call__(self, param: Tensor) -> None:
        consumer = consumer_of(param)
        if consumer is not None and param.grad is not None:
            consumer.consume(param)


_hooks: weakref.WeakValueDictionary[int, _Hook] = weakref.WeakValueDictionary()  # by the parameters' ids


def consumer_of(param: Tensor) -> Consumer | None:
    hook = _hooks.get(id(param))
    return hook.consumer() if hook is not None and hook.consumer is not None else None


def claim(param: Tensor, consumer: Consumer) -> None:
    """Gives a parameter's gradients to a consumer, for as long as that lives."""
    _watch()
    hook = _hooks.get(id(param))
    if hook is None:
        hook = _hooks[id(param)] = _Hook()
        param.register_post_accumulate_grad_hook(hook)
    hook.consumer = weakref.ref(consumer)


def release(params: Iterable[Tensor]) -> None:
    """Leaves these parameters' gradients in `.grad` again."""
    for param in params if _hooks else ():
        if (hook := _hooks.get(id(param))) is not None:
            hook.consumer = None


def _takers(params: Iterable[Tensor]) -> Iterable[Consumer]:
    return (own for param in params if (own := consumer_of(param)) is not None and own.has_consumed(param))


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or not _hooks:
        return
    taker = next(iter(_takers(param for group in optimizer.param_groups for param in group["params"])), None)
    if taker is not None and not taker.serves(optimizer):
        raise RuntimeError(
            f"This {type(optimizer).__name__} has no gradient to use, because another optimizer with "
            "in_backward=True has taken it. Delete that one, and any scheduler or trainer that holds it."
        )


def _before_clipping(params: list[Tensor], max_norm: float) -> None:
    if max_norm < math.inf and not all(taker.clips_within(max_norm) for taker in _takers(params)):
        raise RuntimeError(
            f"Clipping to {max_norm} would do nothing, because in_backward=True has consumed the gradients. "
            "Give the optimizer max_tensor_norm, or max_grad_norm with offload."
        )


@functools.cache
def _watch() -> None:
    register_optimizer_step_pre_hook(_before_step)
    private.watch_clipping(_before_clipping)
