"""Native routines that put a kernel's operands where its body can use them.

A body only ever sees whole vectors of contiguous memory. Whatever is not (a strided or sparse array, or the
last few elements of a line) is staged through a tile on the stack, so every element of every layout goes
through the same instructions.
"""

from collections import namedtuple

from stepfuse.backends.geometry import Header, Operand
from stepfuse.backends.llvm.native import at, clear, copy, peek, poke, prefetch
from stepfuse.backends.work import Access
from stepfuse.ir.graph import BLOCK

TILE = 512  # elements
TILE_BYTES = 8 * TILE
_ROWS_AHEAD = 6
_GATHERED, _SCATTERED = Access.GATHERED, Access.SCATTERED

# A compiled sweep. A column is a place in a task's row; the sweep's uniforms follow `enabled_column`.
SweepCode = namedtuple(
    "SweepCode",
    "prepare body lanes follows enabled_column geometry_column partials_column indices_column "
    "uses operand_count reductions reduction_count",
)
# How a sweep uses an operand. `per_line` points the body at the line's start.
Use = namedtuple("Use", "address_column item_bytes is_read is_written per_block per_line")


def _copy_strided(
    target: int, target_step: int, source: int, source_step: int, count: int, size: int
) -> None:
    if target_step == size and source_step == size:
        copy(target, source, count * size)
    elif target_step == size and source_step == 0:
        copy(target, source, size)
        done = size
        while done < count * size:
            copy(target + done, target, min(done, count * size - done))
            done += done
    else:
        for i in range(count):
            # A literal size makes each copy one instruction.
            if size == 4:
                copy(target + i * target_step, source + i * source_step, 4)
            elif size == 2:
                copy(target + i * target_step, source + i * source_step, 2)
            elif size == 8:
                copy(target + i * target_step, source + i * source_step, 8)
            else:
                copy(target + i * target_step, source + i * source_step, 1)


def true_index(sweep: SweepCode, row: int, record: Header, index: int) -> int:
    """A visited element's index in the whole tensor."""
    if not record.lazy:
        return index
    named = index // record.row_size
    return index + (peek(peek(row, sweep.indices_column), named) - named) * record.row_size


def _offset(pairs: int, index: int) -> int:
    offset = 0
    for axis in range(peek(pairs, 0)):
        offset += index % peek(pairs, 1 + 2 * axis) * peek(pairs, 2 + 2 * axis)
        index //= peek(pairs, 1 + 2 * axis)
    return offset


def _transfer(
    sweep: SweepCode, row: int, record: Header, k: int, tile: int, index: int, count: int, outward: int
) -> int:
    """Moves elements between a mapped operand and a tile, or gives their address if they need none."""
    use = at(Use, sweep.uses, k)
    operand = at(Operand, at(Header, record, 1), k)
    pairs = record + 8 * operand.map
    size = use.item_bytes
    step = peek(pairs, 2) * size
    done = 0
    while done < count:
        own = index + done
        run = count - done
        if operand.access == _GATHERED:
            run = min(run, record.row_size - own % record.row_size)
            own = true_index(sweep, row, record, own)
        run = min(run, peek(pairs, 1) - own % peek(pairs, 1))
        place = peek(row, use.address_column) + _offset(pairs, own) * size
        if run == count and step == size and count >= sweep.lanes:
            return place
        if outward:
            _copy_strided(place, step, tile + done * size, size, run, size)
        elif use.is_read:
            _copy_strided(tile + done * size, size, place, step, run, size)
        done += run
    return tile


def _densify(tile: int, values: int, rows: int, record: Header, index: int, count: int, size: int) -> None:
    """Fills a tile with part of the dense form of a row-sparse array."""
    width = record.row_size
    clear(tile, count * size)
    low = 0
    high = record.named_count
    while low < high:
        middle = (low + high) >> 1
        if (peek(rows, middle) + 1) * width <= index:
            low = middle + 1
        else:
            high = middle
    while low < record.named_count and peek(rows, low) * width < index + count:
        start = peek(rows, low) * width
        first = max(start, index)
        source = values + (low * width + first - start) * size
        copy(tile + (first - index) * size, source, (min(start + width, index + count) - first) * size)
        low += 1


def stage(
    sweep: SweepCode,
    row: int,
    record: Header,
    pointers: int,
    tiles: int,
    outer: int,
    line: int,
    column: int,
    lines: int,
    count: int,
    outward: int,
) -> None:
    """Gives each operand a pointer and a step between lines; or, `outward`, writes the tiles back."""
    lanes = sweep.lanes
    indices = peek(row, sweep.indices_column)
    index = (outer * record.lines + line) * record.width + column
    for k in range(sweep.operand_count):
        use = at(Use, sweep.uses, k)
        operand = at(Operand, at(Header, record, 1), k)
        size = use.item_bytes
        tile = tiles + k * TILE_BYTES
        if outward and not (use.is_written and peek(pointers, 2 * k) == tile):
            continue
        place = peek(row, use.address_column)
        step = operand.line_step * size
        if count < lanes and not outward and not use.per_block:
            clear(tile, lines * lanes * size)
        if operand.map and not (record.run or use.per_line):
            place = _transfer(sweep, row, record, k, tile, index, count, outward)
        elif operand.access == _SCATTERED:
            _densify(tile, place, indices, record, index, count, size)
            place = tile
        else:
            is_named = operand.access == _GATHERED
            if operand.map:
                start = true_index(sweep, row, record, index - column) if is_named else index - column
                place += _offset(record + 8 * operand.map, start) * size
            else:
                place += (
                    outer * operand.outer_step * size + (peek(indices, line) if is_named else line) * step
                )
            if use.per_block:
                place += column // BLOCK * size
            elif not use.per_line:
                place += column * size
                if count < lanes:
                    for i in range(lines if outward or use.is_read else 0):
                        staged = tile + i * lanes * size
                        own = place + i * step
                        copy(own if outward else staged, staged if outward else own, count * size)
                    place = tile
                    step = lanes * size
        poke(pointers, 2 * k, place)
        poke(pointers, 2 * k + 1, step)


def prefetch_row(sweep: SweepCode, row: int, record: Header, line: int) -> None:
    """Asks early for a named row that a later line will need."""
    if line + _ROWS_AHEAD >= record.named_count:
        return
    later = peek(peek(row, sweep.indices_column), line + _ROWS_AHEAD)
    for k in range(sweep.operand_count):
        use = at(Use, sweep.uses, k)
        operand = at(Operand, at(Header, record, 1), k)
        if operand.access == _GATHERED and not operand.map:
            step = operand.line_step * use.item_bytes
            for offset in range(0, min(step, 512), 64):
                prefetch(peek(row, use.address_column) + later * step + offset)


ROUTINES = (_copy_strided, true_index, _offset, _transfer, _densify, stage, prefetch_row)
