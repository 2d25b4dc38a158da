"""Prodigy."""

from __future__ import annotations

import math
from typing import Any

from stepfuse.lang.calls import call, total
from stepfuse.lang.expr import Expr, Value
from stepfuse.lang.functions import abs, maximum, minimum, sqrt, where
from stepfuse.lang.rule import rule
from stepfuse.lang.state import State
from stepfuse.rules.moments import Betas
from stepfuse.rules.steps import average, average_square, objective_grad, shrink


def _sampled(array: Any, stride: float) -> Any:
    return array.reshape(-1)[:: int(stride)]


def _sampled_shape(param: Any, slice_p: float) -> tuple[int]:
    return (-(-param.size // int(slice_p)),)


def _estimate(state: Any, numerator: Expr, denominator: Expr, d0: Value, coef: Value, growth: Value) -> None:
    """Raises `d` to the new lower bound on the distance to the solution, unless no gradient has given one."""
    d_hat = coef * numerator / denominator
    d_max = maximum(state.d_max, d_hat)
    d = minimum(d_max, growth * where(state.d == d0, maximum(state.d, d_hat), state.d))
    new = {"d": d, "d_max": d_max, "d_hat": d_hat, "d_numerator": numerator, "d_denom": denominator}
    for name, value in {**new, "k": state.k + 1}.items():
        state[name] = where(denominator != 0, value, state[name])


@rule(
    state={
        **dict.fromkeys(("exp_avg", "exp_avg_sq", "s"), State()),
        "p0": State(lambda param: param),
        "sliced_s": State(shape=_sampled_shape),
        "sliced_p0": State(lambda param, slice_p: call(_sampled, param, slice_p), shape=_sampled_shape),
        **dict.fromkeys(("d", "d_max", "d_hat"), State(lambda d0: d0, shared=True)),
        **dict.fromkeys(("d_numerator", "d_denom", "k"), State(shared=True)),
    }
)
def prodigy(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value = 1.0,
    betas: Betas = (0.9, 0.999),
    beta3: Value | None = None,
    eps: Value = 1e-8,
    weight_decay: Value = 0.0,
    decouple: bool = True,
    use_bias_correction: bool = False,
    safeguard_warmup: bool = False,
    d0: Value = 1e-6,
    d_coef: Value = 1.0,
    growth_rate: Value = math.inf,
    slice_p: Value = 1,
    idle: Value = 0,
) -> Expr:
    """Adam with a rate `d` that it estimates itself (Mishchenko and Defazio, 2024).

    At a rate of 0, or with `idle=1`, a parameter's gradients reach neither its moments nor the estimate.
    """
    beta1, beta2 = betas
    beta3 = sqrt(beta2) if beta3 is None else beta3
    d, learns = state.d, (lr != 0) & (idle == 0)
    rate = d * lr
    if use_bias_correction:
        rate = rate * sqrt(1 - beta2 ** (state.k + 1)) / (1 - beta1 ** (state.k + 1))
    if not decouple:
        grad = objective_grad(param, grad, weight_decay)

    s, p0, w, g = "s", "p0", param, grad
    if slice_p != 1:
        s, p0, w, g = "sliced_s", "sliced_p0", call(_sampled, param, slice_p), call(_sampled, grad, slice_p)
    weight = where(learns, d / d0, 0.0)  # dividing by d0 keeps the sums away from underflow
    state[s] = where(learns, beta3, 1.0) * state[s] + weight * (d if safeguard_warmup else rate) * g
    numerator = beta3 * state.d_numerator + total(weight * rate * g * (state[p0] - w))
    denominator = total(learns * abs(state[s]))
    _estimate(state, numerator, denominator, d0, d_coef, growth_rate)

    state.exp_avg_sq = average_square(state.exp_avg_sq, d * grad, where(learns, beta2, 1.0))
    if beta1 > 0:
        step = state.exp_avg = average(state.exp_avg, d * grad, where(learns, beta1, 1.0))
    else:
        step = state.d * grad
    rate = where(denominator != 0, rate, 0.0)
    if decouple:
        param = shrink(param, rate, weight_decay)
    return param - rate * step / (sqrt(state.exp_avg_sq) + state.d * eps)
