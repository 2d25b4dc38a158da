"""Reductions, over a whole tensor or along some of its axes."""

from __future__ import annotations

import operator
from typing import TypeAlias

from stepfuse.ir.extents import ARRAY, TENSOR, Extent
from stepfuse.ir.graph import Axes, Node, Size, node, spread
from stepfuse.lang.expr import Expr, Value, as_node, leaf, tracing
from stepfuse.lang.functions import abs, sqrt
from stepfuse.lang.plain import has_plain_form

Axis: TypeAlias = int | tuple[int, ...] | None


class AxisError(ValueError, IndexError):
    """An axis that a tensor lacks. Whoever knows the tensor's name and shape adds them."""


def listed_axes(axis: Axis) -> tuple[int, ...]:
    """The integers of an `axis` argument."""
    given = tuple(axis) if isinstance(axis, (tuple, list, range)) else (axis,)
    if not given or any(isinstance(item, bool) or not hasattr(item, "__index__") for item in given):
        raise TypeError(f"axis={axis!r} names no axis. Give an int, or a tuple of neighbouring axes.")
    return tuple(map(operator.index, given))  # type: ignore[arg-type]


def from_the_end(axis: Axis, ndim: int) -> Extent:
    """The axes of an `axis` argument, as negative numbers. As in torch, a 0-d tensor takes 0 and -1."""
    given, count = listed_axes(axis), ndim or 1
    shown = given[0] if len(given) == 1 else given
    if not all(-count <= item < count for item in given):
        raise AxisError(
            f"axis={shown} is out of range for ndim={ndim}. Give axes from {-count} to {count - 1}, or "
            "branch on `ndim`."
        )
    axes = sorted(item % count - count for item in given)
    if axes != list(range(axes[0], axes[0] + len(axes))):
        raise AxisError(
            f"axis={shown} does not name distinct, neighbouring axes. Reduce along one run of axes, and then "
            "along the next."
        )
    return frozenset(axes)


def _axes(x: Expr, axis: Axis) -> Axes | None:
    """What to reduce along, or None if `x` is one number already."""
    if axis is not None:
        ndim = tracing.get().ndim() if x.node.is_scalar else x.ndim
        reduced = from_the_end(axis, ndim)
        if ndim and not x.node.is_scalar:
            return Axes(reduced, tracing.get().ndim())
    return None if x.node.is_scalar else Axes()


def _reduce_whole_array(op: str, array: Node, axis: Axis) -> Expr:
    if axis is None:
        return Expr(spread(node("reduce", array, attr=(op, None)), TENSOR))
    return Expr(node("reduce", array, attr=(op, listed_axes(axis))))


def _reduce(op: str, x: Value, axis: Axis) -> Expr:
    value = Expr(as_node(x))
    if value.node.extent == ARRAY:
        return _reduce_whole_array(op, value.node, axis)
    axes = _axes(value, axis)
    return value if axes is None else Expr(node(op, value.node, attr=axes))


@has_plain_form
def sum(x: Value, axis: Axis = None) -> Expr:
    """The sum over one tensor, or along an axis or a tuple of neighbouring axes, which stay with size 1."""
    return _reduce("sum", x, axis)


@has_plain_form
def mean(x: Value, axis: Axis = None) -> Expr:
    """The mean over one tensor, or along some axes as in `sum`."""
    value = Expr(as_node(x))
    if value.node.extent == ARRAY:
        return _reduce_whole_array("mean", value.node, axis)
    axes = _axes(value, axis)
    if axes is None:
        return value
    return sum(value, axis) / leaf("tensor_constant", Size(axes.reduced - value.node.extent))


@has_plain_form
def max(x: Value, axis: Axis = None) -> Expr:
    """The largest element of one tensor, or along some axes as in `sum`. A NaN among them gives NaN."""
    return _reduce("max", x, axis)


@has_plain_form
def min(x: Value, axis: Axis = None) -> Expr:
    """The smallest element of one tensor, or along some axes as in `sum`. A NaN among them gives NaN."""
    return -max(-Expr(as_node(x)), axis)


@has_plain_form
def norm(x: Value, axis: Axis = None) -> Expr:
    """The Euclidean norm of one tensor, or along some axes as in `sum`.

    Squares are taken in float64, so float32 cannot overflow.
    """
    value = Expr(as_node(x))
    if value.node.extent != ARRAY and _axes(value, axis) is None:
        return abs(value)
    return sqrt(_reduce("sumsq", value, axis))
