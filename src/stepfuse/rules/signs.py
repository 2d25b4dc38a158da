"""Rules that steer by signs."""

from __future__ import annotations

from typing import Any

from stepfuse.lang.expr import Expr, Value
from stepfuse.lang.functions import clip, exp, sign, where
from stepfuse.lang.rule import rule
from stepfuse.lang.state import State
from stepfuse.rules.steps import average, objective_grad, shrink


@rule(state={"prev": State(), "step_size": State(lambda lr: lr)})
def rprop(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value = 1e-2,
    etas: tuple[Value, Value] = (0.5, 1.2),
    step_sizes: tuple[Value, Value] = (1e-6, 50.0),
    maximize: bool = False,
) -> Expr:
    """Resilient backpropagation (Riedmiller and Braun, 1993), without backtracking."""
    grad = objective_grad(param, grad, maximize=maximize)
    agreement = grad * state.prev
    factor = where(agreement > 0, etas[1], where(agreement < 0, etas[0], 1.0))
    state.step_size = clip(state.step_size * factor, *step_sizes)
    state.prev = where(agreement < 0, 0.0, grad)
    return param - sign(state.prev) * state.step_size


@rule(state=("exp_avg",))
def lion(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value = 1e-4,
    betas: tuple[Value, Value] = (0.9, 0.99),
    weight_decay: Value = 0.0,
    maximize: bool = False,
) -> Expr:
    """Lion (Chen et al., 2023)."""
    grad = objective_grad(param, grad, maximize=maximize)
    direction = sign(average(state.exp_avg, grad, betas[0]))
    state.exp_avg = average(state.exp_avg, grad, betas[1])
    return shrink(param, lr, weight_decay) - lr * direction


@rule(state=("exp_avg",))
def power_sign(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value = 1e-3,
    logbase: Value = 1.0,
    sign_decay: Value = 1.0,
    beta: Value = 0.9,
    maximize: bool = False,
) -> Expr:
    """PowerSign (Bello et al., 2017)."""
    grad = objective_grad(param, grad, maximize=maximize)
    state.exp_avg = average(state.exp_avg, grad, beta)
    agreement = sign(grad) * sign(state.exp_avg)
    # The exponent takes three values, so its powers are computed once per tensor.
    up, down = exp(logbase * sign_decay), exp(-logbase * sign_decay)
    return param - where(agreement > 0, lr * up, where(agreement < 0, lr * down, lr)) * grad
