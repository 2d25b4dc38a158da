"""Rules that scale each tensor's step by a ratio of norms."""

from __future__ import annotations

from typing import Any

from stepfuse.lang.expr import Expr, Value
from stepfuse.lang.functions import norm, sqrt, where
from stepfuse.lang.rule import rule
from stepfuse.rules.steps import bias_corrections, objective_grad, update_moments


@rule(state=("momentum_buffer",))
def lars(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value = 1e-3,
    momentum: Value = 0.9,
    lars_coeff: Value = 1e-3,
    weight_decay: Value = 5e-4,
    eps: Value = 0.0,
    rescale_grad: Value = 1.0,
    maximize: bool = False,
) -> Expr:
    """LARS (You et al., 2017), as Paddle computes it: without weight decay there is no trust ratio."""
    grad = objective_grad(param, grad * rescale_grad, maximize=maximize)
    if weight_decay > 0:
        p, g = norm(param), norm(grad)
        lr = where((p > 0) & (g > 0), lr * lars_coeff * p / (g + weight_decay * p + eps), lr)
    state.momentum_buffer = momentum * state.momentum_buffer + lr * objective_grad(param, grad, weight_decay)
    return param - state.momentum_buffer


@rule(state=("exp_avg", "exp_avg_sq"))
def lamb(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value = 1e-3,
    betas: tuple[Value, Value] = (0.9, 0.999),
    eps: Value = 1e-6,
    weight_decay: Value = 0.01,
    maximize: bool = False,
) -> Expr:
    """LAMB (You et al., 2020)."""
    update_moments(state, objective_grad(param, grad, maximize=maximize), betas)
    first, second = bias_corrections(state, betas)
    update = state.exp_avg * (1 / first) / (sqrt(state.exp_avg_sq * (1 / second)) + eps)
    update = objective_grad(param, update, weight_decay)
    p, u = norm(param), norm(update)
    return param - lr * where((p > 0) & (u > 0), p / u, 1.0) * update
