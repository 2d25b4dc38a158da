"""Lowers a program to the small set of operators that compiled back ends render."""

from __future__ import annotations

from stepfuse.lang import bits
from stepfuse.lang.dtypes import SIXTEEN_BIT
from stepfuse.lang.elementary import EXPANSIONS
from stepfuse.lang.expr import Expr, leaf
from stepfuse.lang.functions import where
from stepfuse.lang.graph import Node, Slot
from stepfuse.lang.program import Program


def _is_number(value: Node) -> bool:
    literal = value.args[0] if value.op == "spread" else value
    return literal.op == "const" and literal.attr == literal.attr


def _extremum(op: str, first: Node, second: Node) -> Node:
    if _is_number(first):
        first, second = second, first
    a, b = Expr(first), Expr(second)
    # The comparison is false for a NaN, which keeps `a`; only a NaN in `b` needs a test of its own.
    takes_b = b > a if op == "maximum" else b < a
    return where(takes_b if _is_number(second) else takes_b | (b != b), b, a).node


def _store_bits(slot: Slot, value: Node) -> Node:
    if slot.dtype in SIXTEEN_BIT and value.kind == "real":
        return bits.round_nearest(Expr(value), slot.dtype).node
    return value


def lower(program: Program, native_half: bool) -> Program:
    """Removes 16-bit loads and stores, `minimum`, `maximum`, and float32 elements' library functions.

    Without `native_half`, float16 conversions become integer arithmetic too.
    """

    def expand(current: Node) -> Node:
        if current.op == "load" and current.attr.dtype in SIXTEEN_BIT:
            return bits.widen(leaf("load_bits", current.attr), current.attr.dtype).node
        if current.op in EXPANSIONS and current.element and program.compute == "float32":
            return EXPANSIONS[current.op](*map(Expr, current.args)).node
        return current

    def simplify(current: Node) -> Node:
        if current.op in ("minimum", "maximum"):
            return _extremum(current.op, *current.args)
        if current.op == "from_half" and not native_half:
            return bits.emulated_from_half(Expr(current.args[0])).node
        if current.op == "half_bits" and not native_half:
            return bits.emulated_half_bits(Expr(current.args[0])).node
        return current

    return program.rewritten(expand, _store_bits).rewritten(simplify, lambda _, value: value)
