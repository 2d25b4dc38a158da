"""Renders the way from a tile's places to memory, by the records of `backends.geometry`.

A tile is a vector, or has a row for each line or block that it covers. `line`, `column` and `first` say where
each row begins, and `within` counts along it.
"""

from __future__ import annotations

from typing import NamedTuple

from stepfuse.backends import geometry
from stepfuse.backends.triton.operators import Function
from stepfuse.backends.work import Access
from stepfuse.compiler.stages import Sweep
from stepfuse.ir.dtypes import SIXTEEN_BIT
from stepfuse.ir.graph import BLOCK, Slot


class Place(NamedTuple):
    """The variables that hold a tile's pointers and, unless all are good, its mask."""

    pointers: str
    mask: str | None = None

    def load(self) -> str:
        return f"tl.load({self.pointers}, {self.mask}, 0)" if self.mask else f"tl.load({self.pointers})"

    def store(self, value: str, dtype: str) -> str:
        narrowed = f"{value}.to(tl.{'int16' if dtype in SIXTEEN_BIT else dtype})"
        return f"tl.store({', '.join(filter(None, (self.pointers, narrowed, self.mask)))})"


def locate(out: Function, mapped: bool) -> None:
    """From `line` and `column`, defines `first`, `named` and `true_first`, and the masks."""
    out.write("""
        row_valid = (line < last_line) & (column < last_column)
        valid = row_valid & (column + within < last_column)
    """)
    if not mapped:
        out.write("first = column\ntrue_first = first")
        return
    out.write(f"""
        first = (outer * line_count + line) * width + column
        named = line
        true_first = first
        if tl.load(record + {geometry.LAZY}) != 0:
            visit = first // row_size
            named = tl.load(indices + visit, row_valid, 0)
            true_first = first + (named - visit) * row_size
    """)


def _strided(out: Function, pairs: str, index: str, result: str) -> None:
    rest, pair = out.emit(index), out.emit(f"{pairs} + 1")
    last = out.emit(f"{pairs} + 2 * tl.load(record + {pairs}) - 1")
    out.write(f"{result} = {rest} * 0")
    with out.block(f"while {pair} < {last}"):
        size = out.emit(f"tl.load(record + {pair})")
        outer = out.emit(f"{rest} // {size}")
        out.write(f"""
            {result} += ({rest} - {outer} * {size}) * tl.load(record + {pair} + 1)
            {rest} = {outer}
            {pair} += 2
        """)
    out.write(f"{result} += {rest} * tl.load(record + {last} + 1)")


def _scattered(out: Function, result: str, mask: str) -> None:
    """A binary search for each element's row among those that a sparse array names."""
    count, wanted = (
        out.emit(f"tl.load(record + {geometry.NAMED_COUNT})"),
        out.emit("(first + within) // row_size"),
    )
    found, left = out.emit(f"{wanted} * 0"), out.emit(count)
    with out.block(f"while {left} > 1"):
        middle = out.emit(f"{found} + ({left} >> 1)")
        out.write(f"""
            {found} = tl.where(tl.load(indices + {middle}) <= {wanted}, {middle}, {found})
            {left} -= {left} >> 1
        """)
    out.write(f"""
        {mask} = valid & (tl.load(indices + {found}, {found} < {count}, -1) == {wanted})
        {result} = first + within + ({found} - {wanted}) * row_size
    """)


def shifted(slot: Slot, columns: str) -> str:
    """The columns at which a slot is read."""
    for sign, start, swap, _, width in slot.shifts:
        if sign < 0 or start:
            columns = f"(({start + width} {'-' if sign < 0 else '+'} {columns}) % {width})"
        if swap:
            columns = f"({columns} ^ {swap})"
    return columns


def offset(out: Function, sweep: Sweep, slot: Slot, mapped: bool) -> tuple[str, str]:
    """An operand's offsets and its mask, after `locate`. Unless `mapped`, memory is flat."""
    one_per_row = slot.per_block or sweep.is_per_line(slot)
    along = f"column // {BLOCK}" if slot.per_block else "0" if one_per_row else "column + within"
    mask = out.emit("row_valid" if one_per_row else "valid")
    if not mapped:
        return out.emit(along), mask
    entry = geometry.HEADER + geometry.OPERAND_WORDS * sweep.operands.index(slot)
    pairs, outer_step, line_step, access = (
        out.emit(f"tl.load(record + {entry + word})")
        for word in (geometry.MAP, geometry.OUTER_STEP, geometry.LINE_STEP, geometry.ACCESS)
    )
    gathered = out.emit(f"{access} == {Access.GATHERED:d}")
    result = out.emit(f"outer * {outer_step} + tl.where({gathered}, named, line) * {line_step} + {along}")
    if slot.per_block:
        return result, mask
    with out.block(f"if {pairs} > 0"):
        index = f"tl.where({gathered}, true_first, first)" + ("" if one_per_row else " + within")
        _strided(out, pairs, index, result)
    if slot.shifts:  # its lines have no gaps
        out.write(f"{result} += {shifted(slot, '(column + within)')} - (column + within)")
    elif not one_per_row and slot not in sweep.stores:
        with out.block(f"if {access} == {Access.SCATTERED:d}"):
            _scattered(out, result, mask)
    return result, mask
