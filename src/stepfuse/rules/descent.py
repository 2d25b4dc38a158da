"""Rules that keep no average of squares: descent with momentum, steps by signs, and LARS."""

from typing import Any

from stepfuse.lang.expr import Expr, Value
from stepfuse.lang.functions import clip, exp, maximum, norm, sign, where
from stepfuse.lang.rule import rule
from stepfuse.lang.state import State
from stepfuse.rules.steps import Betas, average, objective_grad, shrink


@rule(state=("momentum_buffer",), count_steps=False)
def sgd(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value = 1e-3,
    momentum: Value = 0.0,
    dampening: Value = 0.0,
    weight_decay: Value = 0.0,
    nesterov: bool = False,
    maximize: bool = False,
) -> Expr:
    """Stochastic gradient descent, with momentum in the form of Sutskever et al. (2013)."""
    grad = objective_grad(param, grad, weight_decay, maximize)
    if momentum != 0:
        share = where(state.fresh("momentum_buffer"), 1.0, 1 - dampening)
        state.momentum_buffer = momentum * state.momentum_buffer + share * grad
        grad = grad + momentum * state.momentum_buffer if nesterov else state.momentum_buffer
    return param - lr * grad


@rule(state={"eta": State(lambda lr: lr, scalar=True), "mu": State(1.0, scalar=True), "ax": State()})
def asgd(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value = 1e-2,
    lambd: Value = 1e-4,
    alpha: Value = 0.75,
    t0: Value = 1e6,
    weight_decay: Value = 0.0,
    maximize: bool = False,
) -> Expr:
    """Averaged descent (Polyak and Juditsky, 1992). The average is `state.ax`."""
    grad = objective_grad(param, grad, weight_decay, maximize)
    param = param * (1 - lambd * state.eta) - state.eta * grad
    state.ax = where(state.mu == 1, param, state.ax + state.mu * (param - state.ax))
    state.eta = lr / (1 + lambd * lr * state.step) ** alpha
    state.mu = 1 / maximum(1, state.step - t0)
    return param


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
    betas: Betas = (0.9, 0.99),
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
