"""Runs a rule at another step count than its parameter's own, or on other numbers that its caller keeps."""

from __future__ import annotations

import inspect
import math
from typing import Any

from stepfuse.lang.expr import Expr, Value
from stepfuse.lang.rule import Rule
from stepfuse.rules.moments import Betas, adam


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


def uncorrected_adam(
    param: Expr, grad: Expr, state: Any, lr: Value, betas: Betas, eps: Value, amsgrad: bool = False
) -> Expr:
    """`w -= lr * m / (sqrt(v) + eps)`, which is Adam once its bias corrections have reached 1."""
    return adam(param, grad, AtStep(state, math.inf), lr=lr, betas=betas, eps=eps, amsgrad=amsgrad)
