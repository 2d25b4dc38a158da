"""Tells autograd of an operator. Its backward is another operator, so derivatives of any order exist."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from stepfuse.bridge.tensors import private
from stepfuse.lang import formula
from stepfuse.nn import fused, unfused
from stepfuse.nn.invocation import Invocation
from stepfuse.nn.repeat import Repeat

_REQUIRES_GRAD = attrgetter("requires_grad")


def _run(call: Invocation, *tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(fused.run(call, tensors) or unfused.run(call, tensors))


def _remember(ctx: Any, call: Invocation, tensors: Sequence[Tensor]) -> None:
    ctx.call = call
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


def _dense(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [t if t.layout is torch.strided else t.to_dense() for t in tensors if t is not None]


def _derived(
    call: Invocation, operator: formula.Operator, tensors: Sequence[Tensor], wanted: formula.Flags
) -> Invocation:
    return call.derived(operator, [(t.shape, t.dtype) for t in itertools.compress(tensors, wanted)])


def _gradients(
    reverse: Invocation, tensors: Sequence[Tensor], wanted: formula.Flags
) -> tuple[Tensor | None, ...]:
    found = iter(apply(reverse, tensors))
    return (None, *[next(found) if flag else None for flag in wanted])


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
        reverse = call.cache.get((given, wanted))
        if reverse is None:
            operator = formula.backward(call.operator, given, wanted, len(call.shape))
            reverse = call.cache[given, wanted] = _derived(call, operator, tensors, wanted)
        return _gradients(reverse.with_numbers(call.numbers), [*tensors, *_dense(grads)], wanted)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        call = ctx.call
        given = tuple(tangent is not None for tangent in tangents)
        operator = formula.forward(call.operator, given, len(call.shape))
        return apply(call.derived(operator, call.outputs), [*ctx.saved_tensors, *_dense(tangents)])


class _FromOutputs(torch.autograd.Function):
    """Saves only what its gradients read, of its inputs and outputs: for dropout, nothing."""

    @staticmethod
    def forward(ctx: Any, call: Invocation, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs, wanted = _run(call, *tensors), ctx.needs_input_grad[1:]
        found = call.cache.get(wanted)
        if found is None:
            given = (True,) * len(outputs)
            operator, taken = formula.backward_from_outputs(call.operator, given, wanted, len(call.shape))
            found = call.cache[wanted] = _derived(call, operator, tensors, wanted), taken
        reverse, taken = found
        ctx.call = reverse.with_numbers(call.numbers)
        ctx.save_for_backward(*itertools.compress((*tensors, *outputs), taken))
        return outputs

    @staticmethod
    @private.untraced_once_imported
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _gradients(ctx.call, [*ctx.saved_tensors, *_dense(grads)], ctx.needs_input_grad[1:])


class _Transformable(Pointwise):
    """The form that `torch.func` needs, which costs more to call."""

    generate_vmap_rule = True
    forward = staticmethod(_run)  # type: ignore[assignment]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _remember(ctx, inputs[0], inputs[1:])


class _Recorded(Pointwise):
    """The form for outputs that exist already, which costs least to call."""

    @staticmethod
    def forward(ctx: Any, done: tuple[Invocation, Any], *tensors: Tensor) -> Any:  # type: ignore[override]
        ctx.call, result = done
        if type(result) is tuple:
            ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        return result


_record, _from_inputs, _from_outputs = map(private.unchecked_apply, (_Recorded, Pointwise, _FromOutputs))


def apply_again(call: Invocation, args: Sequence[Any]) -> Any:
    """What the formula returns, or None unless the call's `Repeat` takes these tensors."""
    if not fused.PLAIN.issuperset(map(type, args)) or private.is_intercepted():
        return None
    repeat = call.cache.get(Repeat)
    outputs = None if repeat is None else repeat.run(args, call.numbers)
    if outputs is None:
        return None
    result = tuple(outputs) if call.operator.is_tuple else outputs[0]
    return _record((call, result), *args) if any(map(_REQUIRES_GRAD, args)) else result


def apply(call: Invocation, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Runs an operator, and records it for autograd."""
    if private.is_jit_tracing():  # `torch.jit.trace` can save torch's own operators alone
        return tuple(unfused.run(call, tensors))
    if private.has_transform():
        return _Transformable.apply(call, *tensors)
    if private.has_forward_mode():
        return Pointwise.apply(call, *tensors)
    if torch.is_grad_enabled() and any(map(_REQUIRES_GRAD, tensors)):
        return (_from_outputs if call.operator.saves_outputs else _from_inputs)(call, *tensors)
    return _run(call, *tensors)
