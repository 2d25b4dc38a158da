"""Renders the way from a tile's positions to memory, by the lines and maps of `backends.table`."""

from __future__ import annotations

from typing import NamedTuple

from stepfuse.backends.table import LINES, PACKED, SPARSE
from stepfuse.backends.triton.operators import Function
from stepfuse.lang.dtypes import SIXTEEN_BIT
from stepfuse.lang.graph import BLOCK, Slot


class Place(NamedTuple):
    """The variables that hold a tile's pointers and, unless all are good, its mask."""

    pointers: str
    mask: str | None = None

    def load(self) -> str:
        return f"tl.load({self.pointers}, {self.mask}, 0)" if self.mask else f"tl.load({self.pointers})"

    def store(self, value: str, dtype: str) -> str:
        narrowed = f"{value}.to(tl.{'int16' if dtype in SIXTEEN_BIT else dtype})"
        return f"tl.store({', '.join(filter(None, (self.pointers, narrowed, self.mask)))})"


def locate(out: Function, tile: int, blocked: bool, mapped: bool) -> None:
    """Defines `element`, `valid`, `packed` if mapped, and `block` and `block_valid` if blocked."""
    # A block never straddles two lines, so one division serves all its elements.
    out.write(f"position = tile * {tile} + " + (f"blocks * {BLOCK}" if blocked else "ramp"))
    within = " + within" if blocked else ""
    if not mapped:
        out.write(f"element = position{within}\nvalid = element < width")
        if blocked:
            out.write(f"block = position // {BLOCK}\nblock_valid = position < width")
        return
    out.write(f"""
        visit = position * 0
        if line_count > 1:
            visit = position // pitch
        column = position - visit * pitch
        line = visit
        lines = tl.load(row + {LINES} * tasks)
        if lines != 0:
            line = tl.load(lines.to(tl.pointer_type(tl.int64)) + visit, visit < line_count, 0)
        valid = (visit < line_count) & (column{within} < width)
        element = line * width + column{within}
        packed = visit * width + column{within}
    """)
    if blocked:
        out.write(f"block = (line * pitch + column) // {BLOCK}")
        out.write("block_valid = (visit < line_count) & (column < width)")


def _strided(out: Function, record: str, result: str) -> None:
    rest, pair = out.emit("element"), out.emit(f"{record} + 1")
    last = out.emit(f"{record} + 2 * tl.load(maps + {record}) - 1")
    out.write(f"{result} = element * 0")
    with out.block(f"while {pair} < {last}"):
        size = out.emit(f"tl.load(maps + {pair})")
        outer = out.emit(f"{rest} // {size}")
        out.write(f"""
            {result} += ({rest} - {outer} * {size}) * tl.load(maps + {pair} + 1)
            {rest} = {outer}
            {pair} += 2
        """)
    out.write(f"{result} += {rest} * tl.load(maps + {last} + 1)")


def _sparse(out: Function, record: str, result: str, mask: str) -> None:
    """A binary search for each element's row among those that the gradient names."""
    out.write(f"""
        named = tl.load(maps + {record} + 1).to(tl.pointer_type(tl.int64))
        named_count = tl.load(maps + {record} + 2)
        row_width = tl.load(maps + {record} + 3)
        wanted = element // row_width
        found = element * 0
        left = named_count
        while left > 1:
            middle = found + (left >> 1)
            found = tl.where(tl.load(named + middle) <= wanted, middle, found)
            left -= left >> 1
        {mask} = valid & (tl.load(named + found, found < named_count, -1) == wanted)
        {result} = element + (found - wanted) * row_width
    """)


def offset(out: Function, slot: Slot, map_column: int | None) -> tuple[str, str]:
    """The variables for a slot's offsets and its mask, after `locate`. Without a map, memory is flat."""
    if slot.per == "block":
        return "block", "block_valid"
    if map_column is None:
        return "element", "valid"
    record = out.emit(f"tl.load(row + {map_column} * tasks)")
    result, mask = out.emit("element"), out.emit("valid")
    if slot.name != "grad":
        with out.block(f"if {record} > 0"):
            _strided(out, record, result)
        return result, mask
    out.write(f"if {record} == {PACKED}:\n    {result} = packed")
    with out.block(f"if {record} > 0"):
        with out.block(f"if tl.load(maps + {record}) == {SPARSE}"):
            _sparse(out, record, result, mask)
        with out.block("else"):
            _strided(out, record, result)
    return result, mask
