"""Schedule-Free AdamW (Defazio et al., 2024).

Adam's steps, without momentum, move `z`. The model is evaluated at `x`, a weighted average of all `z` so far.
Gradients are taken at `y = beta1 * x + (1 - beta1) * z`, which the parameter holds, so `x` needs no memory.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from stepfuse.lang.expr import Expr, Value
from stepfuse.lang.functions import lerp, sqrt
from stepfuse.lang.rule import rule
from stepfuse.lang.state import State
from stepfuse.rules.moments import Betas
from stepfuse.rules.steps import average_square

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
    if weight_decay != 0:
        direction = direction + weight_decay * param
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
