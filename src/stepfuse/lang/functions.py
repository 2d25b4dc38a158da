"""The element-wise functions that rules and kernels call."""

from __future__ import annotations

from stepfuse.ir.dtypes import FLOATS, dtype_name
from stepfuse.ir.graph import Kind, node
from stepfuse.lang.expr import Expr, Value, apply, as_node
from stepfuse.lang.plain import has_plain_form


@has_plain_form
def sqrt(x: Value) -> Expr:
    """The square root."""
    return apply("sqrt", x)


@has_plain_form
def rsqrt(x: Value) -> Expr:
    """`1 / sqrt(x)`."""
    return 1 / sqrt(x)


@has_plain_form
def exp(x: Value) -> Expr:
    """`e ** x`."""
    return apply("exp", x)


@has_plain_form
def expm1(x: Value) -> Expr:
    """`exp(x) - 1`, accurate near zero."""
    return apply("expm1", x)


@has_plain_form
def log(x: Value) -> Expr:
    """The natural logarithm."""
    return apply("log", x)


@has_plain_form
def log1p(x: Value) -> Expr:
    """`log(1 + x)`, accurate near zero."""
    return apply("log1p", x)


@has_plain_form
def tanh(x: Value) -> Expr:
    """The hyperbolic tangent."""
    return apply("tanh", x)


@has_plain_form
def erf(x: Value) -> Expr:
    """The error function."""
    return apply("erf", x)


@has_plain_form
def sin(x: Value) -> Expr:
    """The sine."""
    return apply("sin", x)


@has_plain_form
def cos(x: Value) -> Expr:
    """The cosine."""
    return apply("cos", x)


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
def abs(x: Value) -> Expr:
    """The absolute value."""
    return apply("abs", x)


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
