"""The functions that rules and formulas call: on each element, along axes, and between the places of a row.

Those that are marked `has_plain_form` compute on real arrays while a rule is being debugged.
"""

import functools
import operator
import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

from stepfuse.ir.dtypes import FLOATS, dtype_name
from stepfuse.ir.extents import ARRAY, TENSOR, Extent
from stepfuse.ir.graph import COLUMN, Axes, Kind, Shift, Size, node, source, spread
from stepfuse.lang.expr import Expr, Value, apply, as_node, leaf, tracing

Axis: TypeAlias = int | tuple[int, ...] | None
Function = TypeVar("Function", bound=Callable[..., Any])

# While a rule is being debugged, the object whose methods stand in for the functions of the same names.
plain_functions: ContextVar[Any] = ContextVar("plain_functions", default=None)
# Every step looks, and `os.environ.get` takes a microsecond to find nothing.
_ENVIRONMENT, _VARIABLE = vars(os.environ)["_data"], os.environ.encodekey("STEPFUSE_DEBUG")


def is_debugging() -> bool:
    """Whether `STEPFUSE_DEBUG` asks for rules to run as ordinary Python."""
    if _VARIABLE not in _ENVIRONMENT:
        return False
    setting = os.environ.get("STEPFUSE_DEBUG", "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"STEPFUSE_DEBUG={setting!r} is not a flag. Give 1 or 0.")
    return setting == "1"


def has_plain_form(function: Function) -> Function:
    """Hands a function's calls to `plain_functions`, while there are any."""

    @functools.wraps(function)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        plain = plain_functions.get()
        if plain is None or tracing.get(None) is not None:
            return function(*args, **kwargs)
        return getattr(plain, function.__name__)(*args, **kwargs)

    return dispatch  # type: ignore[return-value]


def _unary(op: str, description: str) -> Callable[[Value], Expr]:
    """The function for one of the graph's operators."""

    def function(x: Value) -> Expr:
        return apply(op, x)

    function.__name__, function.__qualname__, function.__doc__ = op, op, description
    return has_plain_form(function)


abs = _unary("abs", "The absolute value.")
sqrt = _unary("sqrt", "The square root.")
exp = _unary("exp", "`e ** x`.")
expm1 = _unary("expm1", "`exp(x) - 1`, accurate near zero.")
log = _unary("log", "The natural logarithm.")
log1p = _unary("log1p", "`log(1 + x)`, accurate near zero.")
tanh = _unary("tanh", "The hyperbolic tangent.")
erf = _unary("erf", "The error function.")
sin = _unary("sin", "The sine.")
cos = _unary("cos", "The cosine.")


@has_plain_form
def rsqrt(x: Value) -> Expr:
    """`1 / sqrt(x)`."""
    return 1 / sqrt(x)


@has_plain_form
def atan2(y: Value, x: Value) -> Expr:
    """The angle of the point (x, y), from -pi to pi."""
    return apply("atan2", y, x)


@has_plain_form
def lerp(start: Value, end: Value, weight: Value) -> Expr:
    """`start + weight * (end - start)`. As in torch, it is exactly `end` at a weight of 1."""
    gap = Expr(as_node(end)) - start
    return where(abs(weight) < 0.5, start + weight * gap, end - gap * (1 - weight))


@has_plain_form
def sign(x: Value) -> Expr:
    """1 above zero, -1 below, and 0 for zero and NaN, as in torch."""
    return where(x > 0, 1.0, where(x < 0, -1.0, 0.0))


@has_plain_form
def minimum(a: Value, b: Value) -> Expr:
    """The smaller value, or NaN if either is NaN."""
    return apply("minimum", a, b)


@has_plain_form
def maximum(a: Value, b: Value) -> Expr:
    """The larger value, or NaN if either is NaN."""
    return apply("maximum", a, b)


@has_plain_form
def clip(x: Value, min: Value | None = None, max: Value | None = None) -> Expr:
    """`x` limited to [min, max]. Either bound may be None."""
    x = Expr(as_node(x))
    # The attribute tells derivatives that a tie goes to `x`, where `maximum` and `minimum` share it.
    if min is not None:
        x = Expr(node("maximum", x.node, as_node(min), attr="clip"))
    if max is not None:
        x = Expr(node("minimum", x.node, as_node(max), attr="clip"))
    return x


def rounded(x: Value, dtype: object) -> Expr:
    """`x` rounded to the nearest number of a float type. Its gradient passes through unchanged."""
    name = dtype_name(dtype)
    if name not in FLOATS:
        raise ValueError(f"dtype={dtype!r} is not a float type. Give one of {', '.join(FLOATS)}.")
    return Expr(as_node(x) if name == "float64" else node("round", as_node(x), attr=name))


@has_plain_form
def where(condition: Value, a: Value, b: Value) -> Expr:
    """`a` where the condition holds and `b` elsewhere. A NaN on the side not taken does no harm."""
    kinds = [value.node.kind if isinstance(value, Expr) else "real" for value in (a, b)]
    kind: Kind = "word" if "word" in kinds else "real" if "real" in kinds else "bool"
    return Expr(node("where", as_node(condition, "bool"), as_node(a, kind), as_node(b, kind)))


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


def _reduce(op: str, x: Value, axis: Axis) -> Expr:
    value = Expr(as_node(x))
    if value.node.extent == ARRAY:  # the array library reduces it
        reduced = node("reduce", value.node, attr=(op, None if axis is None else listed_axes(axis)))
        return Expr(spread(reduced, TENSOR) if axis is None else reduced)
    axes = Axes()
    if axis is not None:
        ndim = tracing.get().ndim() if value.node.is_scalar else value.ndim
        along = from_the_end(axis, ndim)
        axes = Axes(along, tracing.get().ndim()) if ndim else axes
    if value.node.is_scalar:
        return value
    if op == "mean":
        size = leaf("tensor_constant", Size(axes.reduced - value.node.extent))
        return Expr(node("sum", value.node, attr=axes)) / size
    return Expr(node(op, value.node, attr=axes))


@has_plain_form
def sum(x: Value, axis: Axis = None) -> Expr:
    """The sum over one tensor, or along an axis or a tuple of neighbouring axes, which stay with size 1."""
    return _reduce("sum", x, axis)


@has_plain_form
def mean(x: Value, axis: Axis = None) -> Expr:
    """The mean over one tensor, or along some axes as in `sum`."""
    return _reduce("mean", x, axis)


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
    reduced = _reduce("sumsq", x, axis)
    return abs(reduced) if as_node(x).is_scalar else sqrt(reduced)


def _formula_ndim(name: str) -> int:
    """The number of axes to which the formula's arrays broadcast."""
    paths = tracing.get(None)
    if paths is None or paths.counts_steps:
        raise TypeError(f"sf.{name} is for formulas. Call it inside @sf.kernel or sf.nn.pointwise.")
    return paths.ndim()


def _shifted(name: str, x: Value, shift: Shift) -> Expr:
    value = as_node(x)
    if not _formula_ndim(name) or -1 in value.extent:  # it is the same all along the axis
        return Expr(value)
    return Expr(node("shift", value, attr=shift))


def column(x: Value) -> Expr:
    """Each element's index along the last axis. Compared with integers, such as labels, it is exact."""
    ndim = _formula_ndim("column")
    columns = source(COLUMN, frozenset(range(-ndim, -1))) if ndim else as_node(0)
    return Expr(spread(columns, as_node(x).extent))


def roll(x: Value, shift: int) -> Expr:
    """`x` moved `shift` places along the last axis, with what leaves one end entering at the other."""
    return _shifted("roll", x, Shift(offset=-operator.index(shift)))


def flip(x: Value) -> Expr:
    """`x` with its last axis reversed."""
    return _shifted("flip", x, Shift(sign=-1, offset=-1))


def rotate_half(x: Value) -> Expr:
    """The halves `(a, b)` of the last axis as `(-b, a)`."""
    other = _shifted("rotate_half", x, Shift(halves=1))
    width = leaf("tensor_constant", Size(frozenset({-1})))
    return other * where(column(x) < 0.5 * width, -1.0, 1.0)


def rotate_pairs(x: Value) -> Expr:
    """Each pair `(a, b)` of neighbours along the last axis as `(-b, a)`."""
    other = _shifted("rotate_pairs", x, Shift(swap=1))
    return other * (2 * (column(x) % 2) - 1)
