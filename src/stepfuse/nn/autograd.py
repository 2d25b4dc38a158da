"""Tells autograd of an operator. Its backward is another operator, so derivatives of any order exist."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import Tensor

from stepfuse.bridge.tensors import private
from stepfuse.lang import formula
from stepfuse.lang.formula import Flags
from stepfuse.nn import fused, unfused
from stepfuse.nn.fused import Invocation, Numbers, TensorLaunch

REQUIRES_GRAD = attrgetter("requires_grad")
_NONES = itertools.repeat(None)

# What a node is given beside its tensors. The launch is None unless it has been found already.
Work = tuple[Invocation, Numbers, TensorLaunch | None]


def _run(work: Work, *tensors: Tensor) -> tuple[Tensor, ...]:
    call, numbers, launch = work
    launch = launch or fused.launch_for(call, tensors)
    return unfused.run(call, tensors, numbers) if launch is None else launch.run(tensors, numbers)


def _dense(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [t if t.layout is torch.strided else t.to_dense() for t in tensors if t is not None]


def _reverse(call: Invocation, given: Flags, wanted: Flags, from_outputs: bool) -> tuple[Invocation, Flags]:
    """The invocation that gives some gradients, and which of the inputs and the outputs it takes."""
    if from_outputs:
        operator, taken = formula.backward_from_outputs(call.operator, given, wanted, len(call.shape))
    else:
        operator, taken = (
            formula.backward(call.operator, given, wanted, len(call.shape)),
            (True,) * len(wanted),
        )
    inputs = [
        *itertools.compress([*call.inputs, *call.outputs], taken),
        *itertools.compress(call.outputs, given),
    ]
    outputs = list(itertools.compress(call.inputs, wanted))
    found = Invocation(operator, call.shape, call.device, call.compute, inputs, outputs), taken
    return call.derivatives.setdefault((given, wanted, from_outputs), found)


class _Recorded(torch.autograd.Function):
    """Saves its inputs, from which the backward kernel recomputes whatever else it needs.

    If the operator `saves_outputs`, it saves only what its gradients read: for dropout, nothing.
    """

    @staticmethod
    def forward(ctx: Any, work: Work, *tensors: Tensor) -> tuple[Tensor, ...]:
        call, numbers, launch = work
        outputs = _run(work, *tensors) if launch is None else launch.run(tensors, numbers)
        ctx.work = call, numbers, call.operator.saves_outputs
        ctx.set_materialize_grads(False)
        if call.operator.saves_outputs:
            key = (True,) * len(outputs), ctx.needs_input_grad[1:], True
            _, taken = call.derivatives.get(key) or _reverse(call, *key)
            tensors = tuple(itertools.compress(tensors + outputs, taken))
        ctx.save_for_backward(*tensors)
        return outputs

    @staticmethod
    @private.untraced_once_imported
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (call, numbers, from_outputs), wanted = ctx.work, ctx.needs_input_grad[1:]
        given = tuple(map(is_not, grads, _NONES))
        if True not in given:
            return (None,) * (1 + len(wanted))
        key = given, wanted, from_outputs
        reverse, _ = call.derivatives.get(key) or _reverse(call, *key)
        found = apply(reverse, [*ctx.saved_tensors, *_dense(grads)], numbers)
        if False not in wanted:
            return (None, *found)
        remaining = iter(found)
        return (None, *[next(remaining) if flag else None for flag in wanted])


def _remember(ctx: Any, work: Work, tensors: Sequence[Tensor]) -> None:
    ctx.work = *work[:2], False
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


class Pointwise(_Recorded):
    """The form that forward mode needs."""

    @staticmethod
    def forward(ctx: Any, work: Work, *tensors: Tensor) -> tuple[Tensor, ...]:
        _remember(ctx, work, tensors)
        return _run(work, *tensors)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        call, numbers, _ = ctx.work
        given = tuple(tangent is not None for tangent in tangents)
        operator = formula.forward(call.operator, given, len(call.shape))
        inputs = [*call.inputs, *itertools.compress(call.inputs, given)]
        if given not in call.derivatives:
            call.derivatives[given] = Invocation(
                operator, call.shape, call.device, call.compute, inputs, call.outputs
            )
        return apply(call.derivatives[given], [*ctx.saved_tensors, *_dense(tangents)], numbers)


class _Transformable(Pointwise):
    """The form that `torch.func` needs, which costs more to call."""

    generate_vmap_rule = True
    forward = staticmethod(_run)  # type: ignore[assignment]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _remember(ctx, inputs[0], inputs[1:])


class _Opaque(tuple[Any, ...]):
    """A tuple that `torch.func` takes for one value, and does not look into."""


record = private.unchecked_apply(_Recorded)


def apply(call: Invocation, tensors: Sequence[Tensor], numbers: Numbers) -> tuple[Tensor, ...]:
    """Runs an operator, and records it for autograd."""
    work = call, numbers, None
    if private.is_jit_tracing():  # `torch.jit.trace` can save torch's own operators alone
        return unfused.run(call, tensors, numbers)
    if private.has_transform():
        return _Transformable.apply(_Opaque(work), *tensors)
    if private.has_forward_mode():
        return Pointwise.apply(work, *tensors)
    if torch.is_grad_enabled() and any(map(REQUIRES_GRAD, tensors)):
        return record(work, *tensors)
    return _run(work, *tensors)
