"""Adam and its relatives."""

from __future__ import annotations

from typing import Any

from stepfuse.lang.expr import Expr, Value
from stepfuse.lang.functions import abs, maximum, sqrt
from stepfuse.lang.rule import rule
from stepfuse.lang.state import State
from stepfuse.rules.steps import average, bias_corrections, decay, objective_grad, shrink, update_moments

Betas = tuple[Value, Value]
MOMENTS = ("exp_avg", "exp_avg_sq")


def second_moment(state: Any, amsgrad: bool) -> Expr:
    """The second moment, or with AMSGrad (Reddi et al., 2018) its running maximum."""
    if not amsgrad:
        return state.exp_avg_sq
    state.max_exp_avg_sq = maximum(state.max_exp_avg_sq, state.exp_avg_sq)
    return state.max_exp_avg_sq


@rule(state=(*MOMENTS, "max_exp_avg_sq"))
def adam(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: Value = 1e-8,
    weight_decay: Value = 0.0,
    amsgrad: bool = False,
    maximize: bool = False,
    decoupled_weight_decay: bool = False,
) -> Expr:
    """Adam (Kingma and Ba, 2015)."""
    param, grad = decay(param, grad, lr, weight_decay, decoupled_weight_decay, maximize)
    update_moments(state, grad, betas)
    first, second = bias_corrections(state, betas)
    return param - lr / first * state.exp_avg / (
        sqrt(second_moment(state, amsgrad)) * (1 / sqrt(second)) + eps
    )


@rule(state=(*MOMENTS, "max_exp_avg_sq"))
def adamw(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: Value = 1e-8,
    weight_decay: Value = 1e-2,
    amsgrad: bool = False,
    maximize: bool = False,
) -> Expr:
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019)."""
    param = shrink(param, lr, weight_decay)
    return adam(param, grad, state, lr=lr, betas=betas, eps=eps, amsgrad=amsgrad, maximize=maximize)


@rule(state=MOMENTS)
def sparse_adam(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: Value = 1e-8,
    maximize: bool = False,
) -> Expr:
    """Adam with `eps` added before the bias correction, as at the end of the paper's section 2."""
    correction = sqrt(bias_corrections(state, betas)[1])
    return adam(param, grad, state, lr=lr, betas=betas, eps=eps / correction, maximize=maximize)


@rule(state=("exp_avg", "exp_inf"))
def adamax(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value = 2e-3,
    betas: Betas = (0.9, 0.999),
    eps: Value = 1e-8,
    weight_decay: Value = 0.0,
    maximize: bool = False,
) -> Expr:
    """Adam under the infinity norm (Kingma and Ba, 2015), with `eps` inside the maximum as in torch."""
    grad = objective_grad(param, grad, weight_decay, maximize)
    state.exp_avg = average(state.exp_avg, grad, betas[0])
    state.exp_inf = maximum(betas[1] * state.exp_inf, abs(grad) + eps)
    return param - lr / bias_corrections(state, betas)[0] * state.exp_avg / state.exp_inf


@rule(state={"mu_product": State(1.0, scalar=True), "exp_avg": State(), "exp_avg_sq": State()})
def nadam(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value = 2e-3,
    betas: Betas = (0.9, 0.999),
    eps: Value = 1e-8,
    weight_decay: Value = 0.0,
    momentum_decay: Value = 4e-3,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
) -> Expr:
    """Adam with Nesterov momentum (Dozat, 2016)."""
    param, grad = decay(param, grad, lr, weight_decay, decoupled_weight_decay, maximize)
    update_moments(state, grad, betas)
    mu, mu_next = (betas[0] * (1 - 0.5 * 0.96 ** (t * momentum_decay)) for t in (state.step, state.step + 1))
    state.mu_product = state.mu_product * mu
    now = lr * (1 - mu) / (1 - state.mu_product)
    ahead = lr * mu_next / (1 - state.mu_product * mu_next)
    scale = sqrt(state.exp_avg_sq * (1 / bias_corrections(state, betas)[1])) + eps
    return param - (now * grad + ahead * state.exp_avg) / scale


@rule(state=MOMENTS)
def radam(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: Value = 1e-8,
    weight_decay: Value = 0.0,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
) -> Expr:
    """Rectified Adam (Liu et al., 2020)."""
    param, grad = decay(param, grad, lr, weight_decay, decoupled_weight_decay, maximize)
    update_moments(state, grad, betas)
    first, second = bias_corrections(state, betas)
    rho_inf = 2 / (1 - betas[1]) - 1
    rho = rho_inf - 2 * state.step * betas[1] ** state.step / second
    update = lr / first * state.exp_avg
    if rho > 5:
        rectifier = sqrt((rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho))
        update = update * (rectifier * sqrt(second)) / (sqrt(state.exp_avg_sq) + eps)
    return param - update
