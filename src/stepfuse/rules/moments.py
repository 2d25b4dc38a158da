"""Adam and its relatives."""

import math
from typing import Any

from stepfuse.lang.expr import Expr, Value
from stepfuse.lang.functions import abs, exp, lerp, log, maximum, mean, minimum, norm, sqrt, sum, where
from stepfuse.lang.rule import rule
from stepfuse.lang.state import State
from stepfuse.rules.steps import AtStep, Betas, average, average_square, decay, objective_grad, shrink

MOMENTS = ("exp_avg", "exp_avg_sq")


def update_moments(state: Any, grad: Expr, betas: Betas) -> None:
    """Adam's averages of the gradient and of its square."""
    state.exp_avg = average(state.exp_avg, grad, betas[0])
    state.exp_avg_sq = average_square(state.exp_avg_sq, grad, betas[1])


def bias_corrections(state: Any, betas: Betas) -> tuple[Expr, Expr]:
    """What each moment is divided by, to make up for starting at zero."""
    return 1 - betas[0] ** state.step, 1 - betas[1] ** state.step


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
    squares = state.exp_avg_sq
    if amsgrad:  # Reddi et al. (2018)
        squares = state.max_exp_avg_sq = maximum(state.max_exp_avg_sq, squares)
    return param - lr / first * state.exp_avg / (sqrt(squares) * (1 / sqrt(second)) + eps)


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


def uncorrected_adam(
    param: Expr, grad: Expr, state: Any, lr: Value, betas: Betas, eps: Value, amsgrad: bool = False
) -> Expr:
    """`w -= lr * m / (sqrt(v) + eps)`, which is Adam once its bias corrections have reached 1."""
    return adam(param, grad, AtStep(state, math.inf), lr=lr, betas=betas, eps=eps, amsgrad=amsgrad)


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


@rule(state=MOMENTS)
def lamb(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value = 1e-3,
    betas: Betas = (0.9, 0.999),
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


@rule(state=(*MOMENTS, "exp_avg_slow"), count_steps=False)
def ademamix(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value = 1e-3,
    betas: tuple[Value, Value, Value] = (0.9, 0.999, 0.9999),
    weight_decay: Value = 0.0,
    weight_decouple: bool = False,
    fixed_decay: bool = False,
    alpha: Value = 5.0,
    t_alpha_beta3: Value | None = None,
    eps: Value = 1e-8,
    maximize: bool = False,
    cautious: bool = False,
    stable_adamw: bool = False,
) -> Expr:
    """Adam with a second, much slower momentum (Pagliardini et al., 2024)."""
    param, grad = decay(param, grad, 1.0 if fixed_decay else lr, weight_decay, weight_decouple, maximize)
    beta1, beta2, beta3 = betas
    if t_alpha_beta3 is not None:  # alpha and the slow average's half-life both grow linearly
        progress = state.step / t_alpha_beta3
        alpha = minimum(progress * alpha, alpha)
        beta3 = minimum(exp(log(beta1) * log(beta3) / lerp(log(beta3), log(beta1), progress)), beta3)
    update_moments(state, grad, (beta1, beta2))
    state.exp_avg_slow = average(state.exp_avg_slow, grad, beta3)
    first, second = bias_corrections(state, (beta1, beta2))
    fast = state.exp_avg * (1 / first)
    if cautious:
        agrees = state.exp_avg * grad > 0
        fast = where(agrees, fast * (param.size / (sum(agrees) + 1)), 0.0)
    if stable_adamw:
        lr = lr / maximum(1, sqrt(mean(grad * grad / maximum(state.exp_avg_sq, 1e-16))))
    scale = sqrt(state.exp_avg_sq) * (1 / sqrt(second)) + eps
    return param - lr * (fast + alpha * state.exp_avg_slow) / scale
