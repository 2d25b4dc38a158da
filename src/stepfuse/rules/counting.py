"""Runs a rule at another step count than its parameter's own."""

from __future__ import annotations

import math
from typing import Any

from stepfuse.lang.expr import Expr, Value
from stepfuse.rules.moments import Betas, adam


class AtStep:
    """A rule's state, with `step` in place of its count."""

    def __init__(self, state: Any, step: Value) -> None:
        vars(self).update(_state=state, step=step)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._state, name)

    def __setattr__(self, name: str, value: Value) -> None:
        setattr(self._state, name, value)


def uncorrected_adam(
    param: Expr, grad: Expr, state: Any, lr: Value, betas: Betas, eps: Value, amsgrad: bool = False
) -> Expr:
    """`w -= lr * m / (sqrt(v) + eps)`, which is Adam once its bias corrections have reached 1."""
    return adam(param, grad, AtStep(state, math.inf), lr=lr, betas=betas, eps=eps, amsgrad=amsgrad)
