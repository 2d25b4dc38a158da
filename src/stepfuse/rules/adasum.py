"""Adaptive summation (Maleki et al., 2020): how two ranks' updates to one tensor become one."""

from typing import Any

from stepfuse.lang.expr import Expr
from stepfuse.lang.functions import sum, where
from stepfuse.lang.rule import rule


def adasum(a: Expr, b: Expr) -> Expr:
    """The sum of orthogonal tensors and the mean of equal ones. A zero tensor leaves the other unchanged."""
    dot = sum(a * b)

    def share(x: Expr) -> Expr:
        squares = sum(x * x)
        return where(squares > 0, 1 - dot / (2 * squares), 1.0)

    return share(a) * a + share(b) * b


@rule(count_steps=False)
def adopt(param: Expr, grad: Expr, state: Any) -> Expr:
    """Takes the weights that are given in the gradient's place.

    It is a rule so that masters, rounding and the weight average apply to it as they do to any other.
    """
    return grad


@rule(count_steps=False)
def keep(param: Expr, grad: Expr, state: Any) -> Expr:
    """Changes nothing, so a step with it only measures the gradients."""
    return param
