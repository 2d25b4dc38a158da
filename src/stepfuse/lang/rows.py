"""Places along the last axis, and reads from other places along it, as rotary embeddings need."""

from __future__ import annotations

import operator

from stepfuse.ir.graph import COLUMN, Shift, Size, node, source, spread
from stepfuse.lang.expr import Expr, Value, as_node, leaf, tracing
from stepfuse.lang.functions import where


def _ndim(name: str) -> int:
    """The number of axes to which the formula's arrays broadcast."""
    paths = tracing.get(None)
    if paths is None or paths.counts_steps:
        raise TypeError(f"sf.{name} is for formulas. Call it inside @sf.kernel or sf.nn.pointwise.")
    return paths.ndim()


def _shifted(name: str, x: Value, shift: Shift) -> Expr:
    value = as_node(x)
    if not _ndim(name) or -1 in value.extent:  # it is the same all along the axis
        return Expr(value)
    return Expr(node("shift", value, attr=shift))


def column(x: Value) -> Expr:
    """Each element's index along the last axis. Compared with integers, such as labels, it is exact."""
    ndim = _ndim("column")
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
