"""Gradient descent with one rate for all elements."""

from __future__ import annotations

from typing import Any

from stepfuse.lang.expr import Expr, Value
from stepfuse.lang.functions import maximum, where
from stepfuse.lang.rule import rule
from stepfuse.lang.state import State
from stepfuse.rules.steps import objective_grad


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
