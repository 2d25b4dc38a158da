"""Tells autograd of an operator. Its backward is another operator, so derivatives of any order exist."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stepfuse.nn import fused, operators, unfused
from stepfuse.nn.operators import Invocation


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, without the second it takes to import Dynamo where nothing else has.

    Dynamo compiles every Python frame that a compiled function reaches, even through `backward()`, and would
    turn our tables of addresses into tensors.
    """
    disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return disabled(*args) if "torch._dynamo" in sys.modules else function(*args)

    return call


def _run(call: Invocation, *tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple((fused if fused.accepts(tensors) else unfused).run(call, tensors))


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
    @untraced
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, tensors, wanted = ctx.call, ctx.saved_tensors, ctx.needs_input_grad[1:]
        given = tuple([grad is not None for grad in grads])
        if not any(given):
            return (None,) * (1 + len(tensors))
        targets = itertools.compress(tensors, wanted)
        # Autograd sums the gradient of a broadcast tensor, and then rounds it to that tensor's type.
        dtypes = [target.dtype if target.shape == call.shape else call.compute for target in targets]
        operator = operators.backward(call.operator, given, wanted)
        found = iter(apply(call.derived(operator, dtypes), [*tensors, *_dense(grads)]))
        return (None, *[next(found) if flag else None for flag in wanted])

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        call = ctx.call
        operator = operators.forward(call.operator, tuple(tangent is not None for tangent in tangents))
        return apply(call.derived(operator, call.dtypes), [*ctx.saved_tensors, *_dense(tangents)])


class _Transformable(Pointwise):
    """The form that `torch.func` needs, which costs more to call."""

    generate_vmap_rule = True
    forward = staticmethod(_run)  # type: ignore[assignment]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _remember(ctx, inputs[0], inputs[1:])


def apply(call: Invocation, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Runs an operator, and records it for autograd."""
    if torch._C._is_tracing():  # `torch.jit.trace` can save torch's own operators alone
        return tuple(unfused.run(call, tensors))
    function = _Transformable if torch._C._are_functorch_transforms_active() else Pointwise
    return function.apply(call, *tensors)
