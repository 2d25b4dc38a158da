"""MindSpore's rules. It counts steps once for all parameters, so `step` is an argument here."""

from __future__ import annotations

from typing import Any

from stepfuse.lang.expr import Expr, Value
from stepfuse.lang.functions import abs, maximum, mean, sqrt
from stepfuse.lang.rule import rule
from stepfuse.rules import descent
from stepfuse.rules.counting import AtStep, uncorrected_adam
from stepfuse.rules.moments import MOMENTS, Betas
from stepfuse.rules.steps import average, bias_corrections, objective_grad, shrink, update_moments


def prepared(param: Expr, grad: Expr, weight_decay: Value, centralize: bool) -> Expr:
    """The gradient with its decay, and then perhaps centralized (Yong et al., 2020)."""
    grad = objective_grad(param, grad, weight_decay)
    return grad - mean(grad, axis=tuple(range(1, grad.ndim))) if centralize else grad


def listed_rows(
    rows: Expr, values: Expr, *, weight_decay: Value, centralize: bool, loss_scale: Value, table: bool
) -> Expr:
    """A sparse gradient's values, prepared with their rows and still scaled. A table's are never unscaled."""
    return prepared(rows, values * loss_scale if table else values, weight_decay * loss_scale, centralize)


@rule(state=(*MOMENTS, "max_exp_avg_sq"), count_steps=False)
def adam(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    step: Value,
    lr: Value,
    betas: Betas,
    eps: Value,
    weight_decay: Value,
    centralize: bool,
    use_nesterov: bool,
    use_amsgrad: bool,
) -> Expr:
    """Adam with `eps` added before the bias correction. AMSGrad overrides Nesterov."""
    grad = prepared(param, grad, weight_decay, centralize)
    first, second = bias_corrections(AtStep(state, step), betas)
    lr = lr * sqrt(second) / first
    if use_amsgrad or not use_nesterov:
        return uncorrected_adam(param, grad, state, lr, betas, eps, use_amsgrad)
    update_moments(state, grad, betas)
    return param - lr * average(state.exp_avg, grad, betas[0]) / (sqrt(state.exp_avg_sq) + eps)


@rule(state=MOMENTS, count_steps=False)
def adam_weight_decay(
    param: Expr, grad: Expr, state: Any, *, lr: Value, betas: Betas, eps: Value, weight_decay: Value
) -> Expr:
    """Adam with decoupled decay and no bias correction, as BERT was trained."""
    return uncorrected_adam(shrink(param, lr, weight_decay), grad, state, lr, betas, eps)


@rule(state=("exp_avg", "exp_inf"), count_steps=False)
def adamax(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    step: Value,
    lr: Value,
    betas: Betas,
    eps: Value,
    weight_decay: Value,
    centralize: bool,
) -> Expr:
    """Adam under the infinity norm, with `eps` in the divisor."""
    grad = prepared(param, grad, weight_decay, centralize)
    state.exp_avg = average(state.exp_avg, grad, betas[0])
    state.exp_inf = maximum(betas[1] * state.exp_inf, abs(grad))
    first, _ = bias_corrections(AtStep(state, step), betas)
    return param - lr / first * state.exp_avg / (state.exp_inf + eps)


@rule(state=descent.asgd._state, count_steps=False)
def asgd(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    step: Value,
    lr: Value,
    lambd: Value,
    alpha: Value,
    t0: Value,
    weight_decay: Value,
    centralize: bool,
) -> Expr:
    """Averaged descent."""
    grad = prepared(param, grad, weight_decay, centralize)
    return descent.asgd(param, grad, AtStep(state, step), lr=lr, lambd=lambd, alpha=alpha, t0=t0)


@rule(state=descent.sgd._state, count_steps=False)
def momentum(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value,
    momentum: Value,
    weight_decay: Value,
    centralize: bool,
    use_nesterov: bool,
) -> Expr:
    """Descent with momentum."""
    grad = prepared(param, grad, weight_decay, centralize)
    return descent.sgd(param, grad, state, lr=lr, momentum=momentum, nesterov=use_nesterov)
