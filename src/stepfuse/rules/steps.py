"""Steps that many rules share."""

from __future__ import annotations

from typing import Any

from stepfuse.lang.expr import Expr, Value


def average(old: Expr, new: Expr, beta: Value) -> Expr:
    """An exponential moving average that keeps `beta` of the old value."""
    return beta * old + (1 - beta) * new


def average_square(old: Expr, new: Expr, beta: Value) -> Expr:
    """The same for `new` squared. As in torch it is scaled first, so that a large value stays finite."""
    return beta * old + (1 - beta) * new * new


def objective_grad(param: Expr, grad: Expr, weight_decay: Value = 0.0, maximize: bool = False) -> Expr:
    """The gradient to descend, with the L2 penalty's share added."""
    if maximize:
        grad = -grad
    if weight_decay != 0:
        grad = grad + weight_decay * param
    return grad


def shrink(param: Expr, lr: Value, weight_decay: Value) -> Expr:
    """Decoupled weight decay (Loshchilov and Hutter, 2019)."""
    return param * (1 - lr * weight_decay) if weight_decay != 0 else param


def decay(
    param: Expr, grad: Expr, lr: Value, weight_decay: Value, decoupled: bool, maximize: bool
) -> tuple[Expr, Expr]:
    """The parameter and gradient after either kind of weight decay."""
    if decoupled:
        return shrink(param, lr, weight_decay), objective_grad(param, grad, maximize=maximize)
    return param, objective_grad(param, grad, weight_decay, maximize)


def update_moments(state: Any, grad: Expr, betas: tuple[Value, Value]) -> None:
    """Adam's averages of the gradient and of its square."""
    state.exp_avg = average(state.exp_avg, grad, betas[0])
    state.exp_avg_sq = average_square(state.exp_avg_sq, grad, betas[1])


def bias_corrections(state: Any, betas: tuple[Value, Value]) -> tuple[Expr, Expr]:
    """What each moment is divided by, to make up for starting at zero."""
    return 1 - betas[0] ** state.step, 1 - betas[1] ** state.step


def toward(old: Expr, new: Expr, share: Value) -> Expr:
    """A moving average, by the new value's share of it."""
    return old + share * (new - old)
