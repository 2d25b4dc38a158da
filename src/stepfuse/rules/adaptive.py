"""Rules that divide by a root of accumulated squared gradients."""

from __future__ import annotations

from typing import Any

from stepfuse.lang.expr import Expr, Value
from stepfuse.lang.functions import mean, sqrt
from stepfuse.lang.rule import rule
from stepfuse.lang.state import State
from stepfuse.rules.steps import average_square, objective_grad


@rule(state={"sum": State(lambda initial_accumulator_value: initial_accumulator_value)})
def adagrad(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value = 1e-2,
    lr_decay: Value = 0.0,
    weight_decay: Value = 0.0,
    initial_accumulator_value: Value = 0.0,
    eps: Value = 1e-10,
    maximize: bool = False,
) -> Expr:
    """Adagrad (Duchi et al., 2011)."""
    grad = objective_grad(param, grad, weight_decay, maximize)
    state.sum = state.sum + grad * grad
    return param - lr / (1 + (state.step - 1) * lr_decay) * grad / (sqrt(state.sum) + eps)


@rule(state={"sum": State(axis=-1)})
def rowwise_adagrad(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value = 1e-2,
    eps: Value = 1e-10,
    weight_decay: Value = 0.0,
    maximize: bool = False,
) -> Expr:
    """Adagrad with one accumulator for each row, as large embedding tables are trained."""
    grad = objective_grad(param, grad, weight_decay, maximize)
    state.sum = state.sum + mean(grad * grad, axis=-1)
    return param - lr / (sqrt(state.sum) + eps) * grad


@rule(state=("square_avg", "acc_delta"))
def adadelta(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value = 1.0,
    rho: Value = 0.9,
    eps: Value = 1e-6,
    weight_decay: Value = 0.0,
    maximize: bool = False,
) -> Expr:
    """Adadelta (Zeiler, 2012)."""
    grad = objective_grad(param, grad, weight_decay, maximize)
    state.square_avg = average_square(state.square_avg, grad, rho)
    delta = sqrt(state.acc_delta + eps) / sqrt(state.square_avg + eps) * grad
    state.acc_delta = average_square(state.acc_delta, delta, rho)
    return param - lr * delta


@rule(state=("square_avg", "momentum_buffer", "grad_avg"))
def rmsprop(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value = 1e-2,
    alpha: Value = 0.99,
    eps: Value = 1e-8,
    weight_decay: Value = 0.0,
    momentum: Value = 0.0,
    centered: bool = False,
    maximize: bool = False,
) -> Expr:
    """RMSprop (Tieleman and Hinton, 2012), and its centered form (Graves, 2013)."""
    grad = objective_grad(param, grad, weight_decay, maximize)
    variance = state.square_avg = average_square(state.square_avg, grad, alpha)
    if centered:
        state.grad_avg = state.grad_avg + (1 - alpha) * (grad - state.grad_avg)
        variance = variance - state.grad_avg * state.grad_avg
    update = grad / (sqrt(variance) + eps)
    if momentum > 0:
        update = state.momentum_buffer = momentum * state.momentum_buffer + update
    return param - lr * update
