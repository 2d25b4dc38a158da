"""Native routines that put a kernel's operands where its body can use them.

A body only ever sees whole vectors of contiguous memory. Whatever is not (a strided or sparse array, or the
last few elements of a line) is staged through a tile on the stack, so every element of every layout goes
through the same instructions.
"""

from __future__ import annotations

from stepfuse.backends.geometry import (
    ACCESS,
    HEADER,
    LAZY,
    LINE_STEP,
    LINES,
    MAP,
    NAMED_COUNT,
    OPERAND_WORDS,
    OUTER_STEP,
    ROW_SIZE,
    RUN,
    WIDTH,
)
from stepfuse.backends.llvm.native import clear, copy, peek, poke, prefetch
from stepfuse.backends.work import Access
from stepfuse.ir.graph import BLOCK

TILE = 512  # elements
TILE_BYTES = 8 * TILE
_ROWS_AHEAD = 6
_GATHERED, _SCATTERED = Access.GATHERED, Access.SCATTERED

# The words of a sweep's record. `SLOTS` begins the entries of its operands, and then of its reductions.
PREPARE, BODY, LANES, FOLLOWS, UNIFORMS, OPERAND_COUNT, REDUCTION_COUNT = range(7)
GEOMETRY_COLUMN, PARTIALS_COLUMN, INDICES_COLUMN, ENABLED_COLUMN, SLOTS = range(7, 12)
ADDRESS_COLUMN, ITEM_BYTES, FLAGS, SLOT_WORDS = range(4)
READ, WRITTEN, PER_BLOCK, PER_LINE = (
    1,
    2,
    4,
    8,
)  # an operand's flags; the last points the body at its line's start
MAXIMUM, ALONG_LINES, ACROSS_LINES = 1, 2, 4  # a reduction's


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


def true_index(sweep: int, row: int, record: int, index: int) -> int:
    """A visited element's index in the whole tensor."""
    if not peek(record, LAZY):
        return index
    named = index // peek(record, ROW_SIZE)
    return index + (peek(peek(row, peek(sweep, INDICES_COLUMN)), named) - named) * peek(record, ROW_SIZE)


def _offset(pairs: int, index: int) -> int:
    offset = 0
    for axis in range(peek(pairs, 0)):
        offset += index % peek(pairs, 1 + 2 * axis) * peek(pairs, 2 + 2 * axis)
        index //= peek(pairs, 1 + 2 * axis)
    return offset


def _transfer(
    sweep: int, row: int, record: int, k: int, tile: int, index: int, count: int, outward: int
) -> int:
    """Moves elements between a mapped operand and a tile, or gives their address if they need none."""
    slot = sweep + 8 * (SLOTS + k * SLOT_WORDS)
    operand = record + 8 * (HEADER + k * OPERAND_WORDS)
    pairs = record + 8 * peek(operand, MAP)
    size = peek(slot, ITEM_BYTES)
    step = peek(pairs, 2) * size
    done = 0
    while done < count:
        own = index + done
        run = count - done
        if peek(operand, ACCESS) == _GATHERED:
            run = min(run, peek(record, ROW_SIZE) - own % peek(record, ROW_SIZE))
            own = true_index(sweep, row, record, own)
        run = min(run, peek(pairs, 1) - own % peek(pairs, 1))
        place = peek(row, peek(slot, ADDRESS_COLUMN)) + _offset(pairs, own) * size
        if run == count and step == size and count >= peek(sweep, LANES):
            return place
        if outward:
            _copy_strided(place, step, tile + done * size, size, run, size)
        elif peek(slot, FLAGS) & READ:
            _copy_strided(tile + done * size, size, place, step, run, size)
        done += run
    return tile


def _densify(tile: int, values: int, rows: int, record: int, index: int, count: int, size: int) -> None:
    """Fills a tile with part of the dense form of a row-sparse array."""
    width = peek(record, ROW_SIZE)
    clear(tile, count * size)
    low = 0
    high = peek(record, NAMED_COUNT)
    while low < high:
        middle = (low + high) >> 1
        if (peek(rows, middle) + 1) * width <= index:
            low = middle + 1
        else:
            high = middle
    while low < peek(record, NAMED_COUNT) and peek(rows, low) * width < index + count:
        start = peek(rows, low) * width
        first = max(start, index)
        source = values + (low * width + first - start) * size
        copy(tile + (first - index) * size, source, (min(start + width, index + count) - first) * size)
        low += 1


def stage(
    sweep: int,
    row: int,
    record: int,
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
    lanes = peek(sweep, LANES)
    indices = peek(row, peek(sweep, INDICES_COLUMN))
    index = (outer * peek(record, LINES) + line) * peek(record, WIDTH) + column
    for k in range(peek(sweep, OPERAND_COUNT)):
        slot = sweep + 8 * (SLOTS + k * SLOT_WORDS)
        operand = record + 8 * (HEADER + k * OPERAND_WORDS)
        flags = peek(slot, FLAGS)
        size = peek(slot, ITEM_BYTES)
        tile = tiles + k * TILE_BYTES
        if outward and not (flags & WRITTEN and peek(pointers, 2 * k) == tile):
            continue
        place = peek(row, peek(slot, ADDRESS_COLUMN))
        step = peek(operand, LINE_STEP) * size
        if count < lanes and not outward and not flags & PER_BLOCK:
            clear(tile, lines * lanes * size)
        if peek(operand, MAP) and not (peek(record, RUN) or flags & PER_LINE):
            place = _transfer(sweep, row, record, k, tile, index, count, outward)
        elif peek(operand, ACCESS) == _SCATTERED:
            _densify(tile, place, indices, record, index, count, size)
            place = tile
        else:
            is_named = peek(operand, ACCESS) == _GATHERED
            if peek(operand, MAP):
                start = true_index(sweep, row, record, index - column) if is_named else index - column
                place += _offset(record + 8 * peek(operand, MAP), start) * size
            else:
                place += outer * peek(operand, OUTER_STEP) * size
                place += (peek(indices, line) if is_named else line) * step
            if flags & PER_BLOCK:
                place += column // BLOCK * size
            elif not flags & PER_LINE:
                place += column * size
                if count < lanes:
                    for i in range(lines if outward or flags & READ else 0):
                        staged = tile + i * lanes * size
                        own = place + i * step
                        copy(own if outward else staged, staged if outward else own, count * size)
                    place = tile
                    step = lanes * size
        poke(pointers, 2 * k, place)
        poke(pointers, 2 * k + 1, step)


def prefetch_row(sweep: int, row: int, record: int, line: int) -> None:
    """Asks early for a named row that a later line will need."""
    if line + _ROWS_AHEAD >= peek(record, NAMED_COUNT):
        return
    later = peek(peek(row, peek(sweep, INDICES_COLUMN)), line + _ROWS_AHEAD)
    for k in range(peek(sweep, OPERAND_COUNT)):
        slot = sweep + 8 * (SLOTS + k * SLOT_WORDS)
        operand = record + 8 * (HEADER + k * OPERAND_WORDS)
        if peek(operand, ACCESS) == _GATHERED and not peek(operand, MAP):
            step = peek(operand, LINE_STEP) * peek(slot, ITEM_BYTES)
            for offset in range(0, min(step, 512), 64):
                prefetch(peek(row, peek(slot, ADDRESS_COLUMN)) + later * step + offset)


ROUTINES = (_copy_strided, true_index, _offset, _transfer, _densify, stage, prefetch_row)
