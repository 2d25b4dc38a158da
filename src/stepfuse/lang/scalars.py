"""Evaluates scalar expressions on the host, in float64."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stepfuse.lang.graph import Node, walk

# Operators that Python spells, and functions that NumPy and torch give one name.
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "pow", "neg", "abs", "xor")},
    **{name: getattr(operator, name) for name in ("lt", "le", "eq", "ne")},
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "shl": operator.lshift,
    "shr": operator.rshift,
}
LIBRARY_FUNCTIONS = ("sqrt", "floor", "exp", "expm1", "log", "log1p", "tanh", "minimum", "maximum", "where")

_FUNCTIONS = {
    **OPERATORS,
    **{name: getattr(np, name) for name in LIBRARY_FUNCTIONS},
    "erf": lambda x: np.float64(math.erf(x)),
}


def evaluate(root: Node, leaves: Mapping[str, Any]) -> Any:
    """The value of `root`, given its arguments, facts and cells by name."""
    values: dict[Node, Any] = {}
    with np.errstate(all="ignore"):
        for current in walk([root]):
            if current.op == "const":
                values[current] = np.array(current.attr)[()]
            elif not current.args:
                values[current] = np.float64(float(leaves[current.attr]))
            else:
                values[current] = _FUNCTIONS[current.op](*(values[arg] for arg in current.args))
    return values[root].item()
