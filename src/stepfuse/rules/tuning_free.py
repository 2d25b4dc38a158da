"""Rules that leave less to tune: Prodigy finds its own rate, and Schedule-Free AdamW needs no schedule.

In Schedule-Free, Adam's steps without momentum move `z`. The model is evaluated at `x`, a weighted average of
all `z` so far. Gradients are taken at `y = beta1 * x + (1 - beta1) * z`, which the parameter holds, so `x`
needs no memory.
"""

import math
from typing import Any, NamedTuple

from stepfuse.lang.calls import call, total
from stepfuse.lang.expr import Expr, Value
from stepfuse.lang.functions import abs, lerp, maximum, minimum, sqrt, where
from stepfuse.lang.rule import rule
from stepfuse.lang.state import State
from stepfuse.rules.steps import Betas, average, average_square, objective_grad, shrink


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


_STATE = {"z": State(lambda param: param), "exp_avg_sq": State()}


class Weighting(NamedTuple):
    """One step's rate and its share of the average, and the running numbers after it."""

    lr: Value
    share: Value
    lr_max: Value
    weight_sum: Value


def weighting(
    step: Value, lr: Value, warmup_steps: Value, r: Value, power: Value, lr_max: Value, weight_sum: Value
) -> Weighting:
    """It takes plain numbers as well as a rule's."""
    if step < warmup_steps:
        lr = lr * (step / warmup_steps)
    if lr > lr_max:
        lr_max = lr
    weight = step**r * lr_max**power
    weight_sum = weight_sum + weight
    return Weighting(lr, weight / weight_sum if weight_sum != 0 else 0.0, lr_max, weight_sum)


def _average(param: Expr, state: Any, betas: Betas) -> Expr:
    return lerp(param, state.z, 1 - 1 / betas[0])


@rule(state=_STATE, count_steps=False, evaluation=_average)
def schedule_free_step(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    step: Value,
    lr: Value,
    share: Value,
    betas: Betas,
    eps: Value,
    weight_decay: Value,
) -> Expr:
    """The update, for a caller who counts the steps and keeps the `weighting`."""
    state.exp_avg_sq = average_square(state.exp_avg_sq, grad, betas[1])
    direction = grad / (sqrt(state.exp_avg_sq) * (1 / sqrt(1 - betas[1] ** step)) + eps)
    direction = objective_grad(param, direction, weight_decay)
    param = lerp(param, state.z, share) - lr * (1 - betas[0] * (1 - share)) * direction
    state.z = state.z - lr * direction
    return param


@rule(state={**_STATE, "lr_max": State(scalar=True), "weight_sum": State(scalar=True)}, evaluation=_average)
def adamw_schedule_free(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value = 0.0025,
    betas: Betas = (0.9, 0.999),
    eps: Value = 1e-8,
    weight_decay: Value = 0.0,
    warmup_steps: Value = 0,
    r: Value = 0.0,
    weight_lr_power: Value = 2.0,
) -> Expr:
    """Schedule-Free AdamW (Defazio et al., 2024). Evaluate the model at its evaluation weights."""
    now = weighting(state.step, lr, warmup_steps, r, weight_lr_power, state.lr_max, state.weight_sum)
    state.lr_max, state.weight_sum = now.lr_max, now.weight_sum
    adam = {"betas": betas, "eps": eps, "weight_decay": weight_decay}
    return schedule_free_step(param, grad, state, step=state.step, lr=now.lr, share=now.share, **adam)
