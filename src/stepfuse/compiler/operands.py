"""Turns a formula into a program, by giving each of its arrays a slot to be read from or stored to."""

import functools
import math

from stepfuse.compiler.program import Program, program_for
from stepfuse.ir.dtypes import FLOATS
from stepfuse.ir.graph import COLUMN, Node, Shift, Slot, at_full_extent, node, rewrite, spread, unspread
from stepfuse.lang.expr import Expr, apply, as_node
from stepfuse.lang.formula import Operator

EXACT_IN_FLOAT32 = 2**24  # every integer up to this one


def _shifted(value: Node, shift: Shift, columns: Slot) -> Node:
    """The value at other columns: the same arithmetic, on operands that are read there."""

    def read(slot: Slot, op: str) -> Node:
        shifts = (shift, *slot.shifts)
        return node(op, attr=slot._replace(name=f"{slot.name}\n{shift}", shifts=shifts))

    def change(current: Node) -> Node:
        if current.op == "index":
            moved = node("sub", read(columns, "load_bits"), node("load_bits", attr=columns))
            return node("add", current, moved)
        return read(current.attr, current.op) if isinstance(current.attr, Slot) else current

    return rewrite([value], change, stop=lambda current: -1 in current.extent)[0]


def _low_word(value: Node, has_long_rows: bool) -> Expr | None:
    """The low 32 bits of a number or an integer array, unless float32 holds all its values exactly."""
    if value.op == "const":
        return Expr(as_node(value.attr, "word")) if EXACT_IN_FLOAT32 <= abs(value.attr) < math.inf else None
    if value.is_scalar:
        is_given = value.op == "arg" or (value.op == "load" and value.attr.dtype not in FLOATS)
        return apply("to_word", Expr(value)) if is_given else None
    if value.op != "load" or value.attr.dtype not in ("int32", "int64"):
        return None
    is_short = value.attr.array == COLUMN and not has_long_rows
    return None if is_short else Expr(node("load_bits", attr=value.attr))


def _exact(comparison: Node, has_long_rows: bool) -> Node:
    """Two large integers may round to one float. They are then close, so their low bits tell them apart."""
    sides = [unspread(arg) for arg in comparison.args]
    if sides[0].kind != "real" or comparison.is_scalar:
        return comparison
    first, second = (_low_word(side, has_long_rows) for side in sides)
    if first is None or second is None:
        return comparison
    a, b = map(Expr, comparison.args)
    same, less = (a == b) & (first == second), (a < b) | ((a == b) & ((first - second) >> 31 == 1))
    exact = {"eq": same, "ne": ~same, "lt": less, "le": less | same}[comparison.op]
    return spread(exact.node, comparison.extent)


@functools.lru_cache(maxsize=1024)
def program_of(
    operator: Operator,
    inputs: tuple[Slot, ...],
    outputs: tuple[Slot, ...],
    compute: str,
    ndim: int,
    width: int,
) -> Program:
    """The program that computes an operator.

    Args:
        width: The length of the last axis, if the operator shifts or float32 cannot count that far. Else 0.
    """
    columns = Slot(COLUMN, "int32", frozenset(range(-ndim, -1)))
    slots = {slot.name: slot for slot in (*inputs, columns)}

    def resolve(current: Node) -> Node:
        if current.op == "input":
            return spread(node("load", attr=slots[current.attr.name]), current.extent)
        if current.op == "shift":
            return _shifted(current.args[0], current.attr.within(width), columns)
        if current.op in ("eq", "ne", "lt", "le"):
            return _exact(current, width > EXACT_IN_FLOAT32)
        return current

    values = at_full_extent(rewrite(operator.values, resolve))
    stores = {slot: spread(value, slot.extent) for slot, value in zip(outputs, values)}
    return program_for(stores, compute, quick=operator.quick)
