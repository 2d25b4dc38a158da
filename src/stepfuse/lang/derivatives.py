"""Symbolic derivatives, in reverse mode, with torch's conventions at kinks.

Each derivative carries the condition under which it counts. Where that fails it is dropped, not multiplied by
zero, so an infinity or a NaN on the side of a `where` that was not taken never reaches a gradient.
"""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from stepfuse.ir.graph import Axes, Node, Shift, const, node, spread, walk
from stepfuse.lang.expr import Expr, Value, as_node, tracing
from stepfuse.lang.functions import cos, exp, log, sign, sin, where


class _Term(NamedTuple):
    """A part of a derivative. It is zero where it is not live; None means live everywhere."""

    value: Expr
    live: Expr | None = None

    def settled(self) -> Expr:
        return self.value if self.live is None else where(self.live, self.value, 0.0)


def _quotient(grad: Expr, result: Expr, _: Expr, divisor: Expr) -> Sequence[Expr]:
    return grad / divisor, -(grad / divisor * result)


def _power(grad: Expr, result: Expr, base: Expr, exponent: Expr) -> Sequence[_Term]:
    return (
        _Term(grad * (exponent * base ** (exponent - 1)), exponent != 0),
        _Term(grad * (result * log(base)), ~((base == 0) & (exponent >= 0))),
    )


def _extremum(grad: Expr, result: Expr, a: Expr, b: Expr) -> Sequence[_Term]:
    low, high = (b, a) if result.node.op == "maximum" else (a, b)  # `a` is chosen where low < high
    if result.node.attr == "clip":
        return _Term(grad, low <= high), _Term(grad, low > high)
    shared = where(a == b, 0.5 * grad, grad)
    return _Term(shared, ~(low > high)), _Term(shared, ~(low < high))


def _largest(grad: Expr, result: Expr, x: Expr) -> Sequence[_Term]:
    tied = (x == result) | (x != x)
    return [_Term(grad / Expr(node("sum", as_node(tied), attr=result.node.attr)), tied)]


def _root(grad: Expr, result: Expr, x: Expr) -> Sequence[_Term]:
    # The norm of zeros has a zero gradient in torch, though the root's is infinite.
    is_norm = x.node.op == "sumsq"
    return [_Term(grad / (2 * result), x != 0 if is_norm else None)]


# From the result's gradient, the result and the arguments: each argument's part.
_RULES: dict[str, Callable[..., Sequence[Expr | _Term | None]]] = {
    "add": lambda grad, result, a, b: [grad, grad],
    "sub": lambda grad, result, a, b: [grad, -grad],
    "mul": lambda grad, result, a, b: [grad * b, grad * a],
    "div": _quotient,
    "pow": _power,
    "neg": lambda grad, result, x: [-grad],
    "abs": lambda grad, result, x: [grad * sign(x)],
    "sqrt": _root,
    "floor": lambda grad, result, x: [None],
    "exp": lambda grad, result, x: [grad * result],
    "expm1": lambda grad, result, x: [grad * exp(x)],
    "log": lambda grad, result, x: [grad / x],
    "log1p": lambda grad, result, x: [grad / (1 + x)],
    "tanh": lambda grad, result, x: [grad * (1 - result * result)],
    "erf": lambda grad, result, x: [grad * (2 / math.sqrt(math.pi) * exp(-(x * x)))],
    "sin": lambda grad, result, x: [grad * cos(x)],
    "cos": lambda grad, result, x: [-grad * sin(x)],
    "atan2": lambda grad, result, y, x: [grad * x / (x * x + y * y), -grad * y / (x * x + y * y)],
    "minimum": _extremum,
    "maximum": _extremum,
    "where": lambda grad, result, condition, a, b: [None, _Term(grad, condition), _Term(grad, ~condition)],
    "round": lambda grad, result, x: [grad],
    "sum": lambda grad, result, x: [grad],
    "sumsq": lambda grad, result, x: [2 * grad * x],
    "max": _largest,
}


def _both(a: Expr | None, b: Expr | None) -> Expr | None:
    return b if a is None else a if b is None else a & b


def _join(terms: Sequence[_Term]) -> _Term:
    """The sum of some terms, which is live where any of them is."""
    by_condition: dict[Node | None, Expr] = {}
    for value, live in terms:
        key = None if live is None else live.node
        by_condition[key] = by_condition[key] + value if key in by_condition else value
    merged = [_Term(value, None if key is None else Expr(key)) for key, value in by_condition.items()]
    if len(merged) == 1:
        return merged[0]
    conditions = [key for key in by_condition if key is not None]
    total = functools.reduce(operator.add, [term.settled() for term in merged])
    if None in by_condition or any(node("not", key) in by_condition for key in conditions):
        return _Term(total)
    return _Term(total, functools.reduce(operator.or_, map(Expr, conditions)))


def _gathered(current: Node, grad: _Term, ndim: int) -> _Term:
    """The derivative of a spread: a sum along the axes that it adds."""
    small = current.args[0]
    axes = Axes() if small.is_scalar else Axes(small.extent, ndim)
    live = grad.live
    if live is not None and not small.extent <= live.node.extent:
        live = Expr(node("sum", as_node(live), attr=axes)) > 0
    return _Term(Expr(node("sum", spread(grad.settled().node, current.extent), attr=axes)), live)


def _shifted(value: Expr, shift: Shift) -> Expr:
    return value if -1 in value.node.extent else Expr(node("shift", value.node, attr=shift))


def _parts(current: Node, grad: _Term, ndim: int) -> list[_Term | None]:
    """What a node's gradient adds to that of each argument."""
    if current.op == "spread":
        return [_gathered(current, grad, ndim)]
    if current.op == "log_softmax":  # every element of a row has a part, whichever of them are live
        dense = Expr(spread(grad.settled().node, current.extent))
        return [_Term(dense - Expr(node("sum", dense.node, attr=current.attr)) * exp(Expr(current)))]
    if current.op == "shift":
        back = functools.partial(_shifted, shift=current.attr.inverse())
        return [_Term(back(grad.value), None if grad.live is None else back(grad.live))]
    parts = _RULES[current.op](grad.value, Expr(current), *map(Expr, current.args))
    terms = [_Term(part) if isinstance(part, Expr) else part for part in parts]
    return [None if term is None else _Term(term.value, _both(grad.live, term.live)) for term in terms]


def gradients(
    outputs: Sequence[Node], seeds: Sequence[Node], leaves: Sequence[Node], ndim: int
) -> list[Node]:
    """For each leaf, the derivative of the sum over all outputs and elements of `seed * output`.

    The seeds are held constant. The results are graphs like any other, so they have derivatives too.
    `ndim` is the number of axes to which all values broadcast.
    """
    order = walk(outputs)
    varying = set(leaves)
    for current in order:
        if current.kind == "real" and not varying.isdisjoint(current.args):
            varying.add(current)
    terms: dict[Node, list[_Term]] = defaultdict(list)
    for output, seed in zip(outputs, seeds):
        terms[output].append(_Term(Expr(seed)))
    for current in reversed(order):
        if current.args and current in varying and terms[current]:
            for arg, part in zip(current.args, _parts(current, _join(terms[current]), ndim)):
                if part is not None and arg in varying:
                    terms[arg].append(part)
    found = [_join(terms[leaf]).settled().node if terms[leaf] else const(0.0) for leaf in leaves]
    return [spread(value, leaf.extent) for leaf, value in zip(leaves, found)]


def derivative(value: Expr, x: Expr, seed: Value) -> Expr:
    """Inside a formula, the gradient that `x` gets when `seed` is the gradient of `value`."""
    seed_node = spread(as_node(seed), value.node.extent)
    return Expr(gradients([value.node], [seed_node], [x.node], tracing.get().ndim())[0])
