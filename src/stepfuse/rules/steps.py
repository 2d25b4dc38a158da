"""Steps that many rules share, and a way to run a rule on counts that its caller keeps."""

import inspect
from typing import Any

from stepfuse.lang.expr import Expr, Value
from stepfuse.lang.rule import Rule

Betas = tuple[Value, Value]


def average(old: Expr, new: Expr, beta: Value) -> Expr:
    """An exponential moving average that keeps `beta` of the old value."""
    return beta * old + (1 - beta) * new


def average_square(old: Expr, new: Expr, beta: Value) -> Expr:
    """The same for `new` squared. As in torch it is scaled first, so that a large value stays finite."""
    return beta * old + (1 - beta) * new * new


def toward(old: Expr, new: Expr, share: Value) -> Expr:
    """A moving average, by the new value's share of it."""
    return old + share * (new - old)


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


class AtStep:
    """A rule's state, with `step` in place of its count."""

    def __init__(self, state: Any, step: Value) -> None:
        vars(self).update(_state=state, step=step)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._state, name)

    def __setattr__(self, name: str, value: Value) -> None:
        setattr(self._state, name, value)


def taking(base: Rule, *names: str) -> Rule:
    """The same rule, with its `step` or the old values of some shared state as more hyper-parameters."""

    def function(param: Expr, grad: Expr, state: Any, **hypers: Any) -> Expr:
        for name in names:
            if name == "step":
                state = AtStep(state, hypers.pop(name))
            else:
                setattr(state, name, hypers.pop(name))
        return base(param, grad, state, **hypers)

    own = inspect.signature(base._function)
    added = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    vars(function)["__signature__"] = own.replace(parameters=[*own.parameters.values(), *added])
    function.__name__ = base.__name__
    return Rule(function, base._state, count_steps="step" not in names)
