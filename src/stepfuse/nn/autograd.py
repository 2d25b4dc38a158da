"""Tells autograd of an operator. Its backward is another operator, so derivatives of any order exist."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepfuse.bridge.tensors import private
from stepfuse.lang import formula
from stepfuse.nn import fused, unfused
from stepfuse.nn.invocation import Invocation


def _run(call: Invocation, *tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(fused.run(call, tensors) or unfused.run(call, tensors))


def _remember(ctx: Any, call: Invocation, tensors: Sequence[Tensor]) -> None:
    ctx.call = call
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


def _dense(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [t if t.layout is torch.strided else t.to_dense() for t in tensors if t is not None]


class Pointwise(torch.autograd.Function):
    """Saves its inputs alone: the backward kernel recomputes whatever else it needs."""

    @staticmethod
    def forward(ctx: Any, call: Invocation, *tensors: Tensor) -> tuple[Tensor, ...]:
        _remember(ctx, call, tensors)
        return _run(call, *tensors)

    @staticmethod
    @private.untraced_once_imported
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, tensors, wanted = ctx.call, ctx.saved_tensors, ctx.needs_input_grad[1:]
        given = tuple([grad is not None for grad in grads])
        if not any(given):
            return (None,) * (1 + len(tensors))
        operator = formula.backward(call.operator, given, wanted, len(call.shape))
        outputs = [(target.shape, target.dtype) for target in itertools.compress(tensors, wanted)]
        found = iter(apply(call.derived(operator, outputs), [*tensors, *_dense(grads)]))
        return (None, *[next(found) if flag else None for flag in wanted])

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        call = ctx.call
        given = tuple(tangent is not None for tangent in tangents)
        operator = formula.forward(call.operator, given, len(call.shape))
        return apply(call.derived(operator, call.outputs), [*ctx.saved_tensors, *_dense(tangents)])


class _Transformable(Pointwise):
    """The form that `torch.func` needs, which costs more to call."""

    generate_vmap_rule = True
    forward = staticmethod(_run)  # type: ignore[assignment]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _remember(ctx, inputs[0], inputs[1:])


def apply(call: Invocation, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Runs an operator, and records it for autograd."""
    if private.is_jit_tracing():  # `torch.jit.trace` can save torch's own operators alone
        return tuple(unfused.run(call, tensors))
    if private.has_transform():
        return _Transformable.apply(call, *tensors)
    if private.has_forward_mode() or (torch.is_grad_enabled() and any(t.requires_grad for t in tensors)):
        return Pointwise.apply(call, *tensors)
    return _run(call, *tensors)
