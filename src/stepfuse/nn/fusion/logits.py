"""Logits that wait for their loss. They can first be reshaped, sliced, widened, scaled and capped."""

from __future__ import annotations

import collections
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from stepfuse.nn.fusion.deferred import Deferred, Pending, defer
from stepfuse.nn.fusion.gating import PRODUCTS
from stepfuse.nn.layers import labels
from stepfuse.nn.layers.cross_entropy import loss_dtype
from stepfuse.nn.layers.head import head_loss
from stepfuse.nn.layers.linear import linear, product_dtype
from stepfuse.nn.routing import is_eager

_RESHAPES = (Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.contiguous, torch.reshape, torch.flatten)
_CASTS = (Tensor.float, Tensor.to)
_QUOTIENTS = (Tensor.div, Tensor.__truediv__, torch.div)
_SIMPLE = (int, slice, type(...), torch.dtype, torch.device, str)


def _is_simple(value: Any) -> bool:
    """Whether an argument holds no tensor."""
    if isinstance(value, slice):
        return all(part is None or type(part) is int for part in (value.start, value.stop, value.step))
    return all(map(_is_simple, value)) if isinstance(value, tuple) else type(value) in _SIMPLE


def _linear(dtype: torch.dtype, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with torch.autocast(input.device.type, enabled=False):
        return linear(input.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


class _Form(NamedTuple):
    """The logits are `scale * z`, or `cap * tanh(scale * z)`, where `z` is the head's output for `hidden`."""

    hidden: Tensor
    like: Tensor  # on the meta device
    scale: float = 1.0
    cap: float | None = None

    def new(self, dtype: torch.dtype | None = None, **changes: Any) -> _Form:
        like = torch.empty(self.like.shape, dtype=dtype or self.like.dtype, device="meta")
        return self._replace(like=like, **changes)

    def times(self, factor: float) -> _Form:
        return self.new(scale=self.scale * factor) if self.cap is None else self.new(cap=self.cap * factor)

    def after(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> _Form | None:
        """The form of `func(logits, *args, **kwargs)`, if it has one."""
        hidden, like = self.hidden, self.like
        if func in (*PRODUCTS, *_QUOTIENTS) and not kwargs and type(args[0]) in (int, float):
            is_usual = math.isfinite(args[0]) and args[0] != 0
            return self.times(args[0] if func in PRODUCTS else 1 / args[0]) if is_usual else None
        if func in (Tensor.tanh, torch.tanh) and not kwargs and self.cap is None:
            return self.new(cap=1.0)
        if not _is_simple((*args, *kwargs.values())):
            return None
        if func in _CASTS:
            sample = func(hidden.new_empty(0, dtype=like.dtype), *args, **kwargs)
            is_kept = sample.device == hidden.device and sample.dtype in (like.dtype, torch.float32)
            return None if not is_kept else self if sample.dtype == like.dtype else self.new(sample.dtype)
        if func in (*_RESHAPES, Tensor.__getitem__):
            found = func(like, *args, **kwargs)
            if (found.shape[-1:], found.stride()[-1:], found.dtype) == (like.shape[-1:], (1,), like.dtype):
                if func is not Tensor.__getitem__:
                    return self._replace(
                        hidden=hidden.reshape(*found.shape[:-1], hidden.shape[-1]), like=found
                    )
                index = args[0] if isinstance(args[0], tuple) else (args[0],)
                return self._replace(hidden=_tokens_of(hidden, index), like=found)
        return None


def _tokens_of(hidden: Tensor, index: tuple[Any, ...]) -> Tensor:
    """`hidden[index]`, for an index that takes all the words, be it with a bound that suits only them."""
    named = [part for part in index if part is not ...]
    if index[-1:] != (...,) and (len(named) == hidden.ndim or len(named) < len(index)):
        index = (*index[:-1], slice(None))
    return hidden[index]


def _sample(weight: Any) -> Tensor:
    """A few hundred of a matrix's elements, from all over it."""
    rows, columns = (max(1, size // 16) for size in weight.shape)
    return weight.detach()[::rows, ::columns].clone()


class Logits(Pending):
    """A head's output, or something made of it."""

    def __init__(
        self, function: Callable[..., Tensor], inputs: Sequence[Any], form: _Form, origin: Logits | None
    ) -> None:
        super().__init__(function, inputs)
        self._form, self._origin = form, origin
        self.has_loss = self.has_left = False
        self._sample = None if origin else _sample(inputs[1])

    @property
    def origin(self) -> Logits:
        return self._origin or self

    def has_same_values(self) -> bool:
        if self._sample is None:
            return True
        return torch.allclose(self._sample, _sample(self.inputs[1]), rtol=0, atol=0, equal_nan=True)

    def leave(self, is_watched: bool) -> None:
        self.has_left = True
        if not self.has_loss:
            self.value()
        elif is_watched:  # FSDP's hook frees the weights
            self.keep_weights()

    def keep_weights(self) -> None:
        self.keep(1)
        self.keep(2)

    def absorb(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        origin = self.origin
        if func in (Tensor.register_hook, Tensor.retain_grad) and origin.has_loss:
            return self._watch(func, *args[1:])
        if not (args and isinstance(args[0], Deferred) and self.is_waiting() and origin.is_waiting()):
            return None
        if func is functional.cross_entropy:
            return self._loss(*args[1:], **kwargs)
        rest, form = args[1:], self._form.after(func, args[1:], kwargs)
        if form is None:
            return None
        return defer(Logits(lambda logits: func(logits, *rest, **kwargs), args[:1], form, origin), form.like)

    def _watch(self, func: Any, hook: Any = None) -> Any:
        # FSDP asks every output to tell it when backward begins. It has asked the loss as well.
        if getattr(getattr(hook, "func", hook), "__module__", "").startswith("torch.distributed."):
            if self.result is not None:
                return None
            self.hooks.append(hook)
            return torch.utils.hooks.RemovableHandle(collections.OrderedDict())
        raise RuntimeError(
            f"{func.__name__}() would miss the loss's gradient, since a fused model computes its loss "
            "without the logits. Register any forward hook on the model's head, which then computes them."
        )

    def _loss(
        self,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor | None:
        origin, (hidden, like, scale, cap) = self.origin, self._form
        if not (
            not origin.has_left
            and (size_average, reduce, like.ndim) == (None, None, 2)
            and reduction in labels.REDUCTIONS
            and is_eager(hidden, weight)
            and labels.are_usual(target, like.shape[1], weight, hidden, label_smoothing)
            and target.shape == like.shape[:1]
        ):
            return None
        tensors, dtype = (hidden, *origin.inputs[1:]), origin._form.like.dtype
        loss = head_loss(tensors, target, dtype, weight, ignore_index, reduction, label_smoothing, scale, cap)
        origin.has_loss = True
        return loss.to(loss_dtype(like.dtype, hidden.device))


def _before_update(reference: weakref.ref[Logits], grads: Any) -> None:
    if (logits := reference()) is not None:
        logits.keep_weights()


def defer_logits(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Deferred | None:
    """`linear(input, weight, bias)`, deferred; or None if it must be computed now."""
    dtype = product_dtype(input, weight, bias)
    params = [param for param in (weight, bias) if param is not None]
    if dtype in (None, torch.float64) or not all(isinstance(param, torch.nn.Parameter) for param in params):
        return None
    if len(weight) < 2 or not any(tensor.requires_grad for tensor in (input, *params)):
        return None
    like = torch.empty((*input.shape[:-1], len(weight)), dtype=dtype, device="meta")
    logits = Logits(functools.partial(_linear, dtype), (input, weight, bias), _Form(input, like), None)
    deferred = defer(logits, like)
    # An optimizer may step as soon as a gradient has arrived. Logits that are still wanted then need a copy.
    for param in params:
        if param.requires_grad:
            node = torch.autograd.graph.get_gradient_edge(param).node
            handle = node.register_prehook(functools.partial(_before_update, weakref.ref(logits)))
            weakref.finalize(logits, handle.remove)
    return deferred
