"""Library calls between kernels, for matrix products."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from stepfuse.lang.expr import Expr, Value, as_node
from stepfuse.lang.graph import node


class _Callee(NamedTuple):
    function: Callable[..., Any]
    dtype: str | None


def call(function: Callable[..., Any], *values: Value, dtype: str | None = None) -> Expr:
    """The result of `function(*values)`, which broadcasts to the parameter's shape.

    Args:
        function: It may overwrite its arguments. It must be the same object in every trace.
        values: Each reaches the function as a whole array, or as a number.
        dtype: Of those arrays and of the result; by default, that of element arithmetic.
    """
    return Expr(node("call", *map(as_node, values), attr=_Callee(function, dtype)))
