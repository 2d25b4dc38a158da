"""The native loop round every kernel: threads, chunks, lines, strides and tails.

A kernel's body only ever sees whole vectors of contiguous memory. Whatever is not (a strided or sparse
array, or the last few elements) is staged through a tile on the stack, so every element of every layout
goes through the same instructions.
"""

from __future__ import annotations

from stepfuse.backends.llvm.native import (
    Native,
    call,
    clear,
    copy,
    entry,
    fetch_add,
    peek,
    poke,
    prefetch,
    stack,
)
from stepfuse.backends.table import (
    ACTIVE,
    ENABLED,
    GROUP,
    LINE_COUNT,
    LINES,
    MAPPED,
    PACKED,
    PITCH,
    SPARSE,
    WIDTH,
)
from stepfuse.lang.graph import BLOCK

CHUNK = 1 << 16  # elements; fixed, so that reductions add in one order at any thread count
_TILE = 512
_TILE_BYTES = 8 * _TILE
_LINES_AHEAD = 6
_LINE_BYTES = 64  # each counter of chunks taken has a cache line to itself

# The words of a launch record.
TABLE, ROW_BYTES, FIRST_TASK, LAST_TASK, MAPS, CHUNKS, LAST_CHUNK, GRAB = range(8)
PREPARE, BODY, ARGUMENTS, ARGUMENT_BYTES, UNIFORMS, PARTIALS, PARTIAL_BYTES, LANES = range(8, 16)
OPERAND_COUNT, THREADS, OPENMP, THREAD_NUMBER, SPAWN, JOIN, ARRIVALS, COUNTERS = range(16, 24)
FIRST_CHUNK, BACKWARD, OPERANDS = range(24, 27)
# The words of each operand's record, and its flags.
ADDRESS_COLUMN, MAP_COLUMN, ITEM_BYTES, FLAGS, OPERAND_WORDS = range(5)
READ, WRITTEN, PER_BLOCK = 1, 2, 4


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


def _transfer(tile: int, base: int, layout: int, index: int, count: int, size: int, outward: int) -> None:
    """Moves elements `index` to `index + count` between a strided array and a tile."""
    while count > 0:
        rest = index
        place = base
        for axis in range(peek(layout, 0)):
            place += rest % peek(layout, 1 + 2 * axis) * peek(layout, 2 + 2 * axis) * size
            rest //= peek(layout, 1 + 2 * axis)
        run = min(count, peek(layout, 1) - index % peek(layout, 1))
        if outward:
            _copy_strided(place, peek(layout, 2) * size, tile, size, run, size)
        else:
            _copy_strided(tile, size, place, peek(layout, 2) * size, run, size)
        tile += run * size
        index += run
        count -= run


def _densify(tile: int, values: int, layout: int, index: int, count: int, size: int) -> None:
    """Fills a tile with part of the dense form of a row-sparse array."""
    rows = peek(layout, 1)
    width = peek(layout, 3)
    clear(tile, count * size)
    low = 0
    high = peek(layout, 2)
    while low < high:
        middle = (low + high) >> 1
        if (peek(rows, middle) + 1) * width <= index:
            low = middle + 1
        else:
            high = middle
    while low < peek(layout, 2) and peek(rows, low) * width < index + count:
        start = peek(rows, low) * width
        first = max(start, index)
        source = values + (low * width + first - start) * size
        copy(tile + (first - index) * size, source, (min(start + width, index + count) - first) * size)
        low += 1


def _stage(launch: int, row: int, space: int, element: int, packed: int, count: int, outward: int) -> None:
    """Points each operand at its memory or at a filled tile; or, `outward`, writes the tiles back."""
    operands = peek(launch, OPERAND_COUNT)
    lanes = peek(launch, LANES)
    for k in range(operands):
        operand = launch + 8 * (OPERANDS + k * OPERAND_WORDS)
        flags = peek(operand, FLAGS)
        if flags & PER_BLOCK or (outward and not flags & WRITTEN):
            continue
        size = peek(operand, ITEM_BYTES)
        base = peek(row, peek(operand, ADDRESS_COLUMN))
        mapping = peek(row, peek(operand, MAP_COLUMN))
        place = base + (packed if mapping == PACKED else element) * size
        if mapping <= 0 and count >= lanes:
            poke(space, k, place)
            continue
        tile = space + (k + 1) * _TILE_BYTES
        poke(space, k, tile)
        if not outward and count < lanes:
            clear(tile, lanes * size)
        if not outward and not flags & READ:
            continue
        layout = peek(launch, MAPS) + 8 * mapping
        if mapping <= 0:
            copy(place if outward else tile, tile if outward else place, count * size)
        elif peek(layout, 0) == SPARSE:
            _densify(tile, base, layout, element, count, size)
        else:
            _transfer(tile, base, layout, element, count, size, outward)


def _prefetch_line(launch: int, row: int, line: int) -> None:
    for k in range(peek(launch, OPERAND_COUNT)):
        operand = launch + 8 * (OPERANDS + k * OPERAND_WORDS)
        if not peek(operand, FLAGS) & PER_BLOCK and not peek(row, peek(operand, MAP_COLUMN)):
            length = peek(row, WIDTH) * peek(operand, ITEM_BYTES)
            for offset in range(0, min(length, 512), 64):
                prefetch(peek(row, peek(operand, ADDRESS_COLUMN)) + line * length + offset)


def _run_chunk(launch: int, chunk: int, space: int) -> None:
    row = peek(launch, TABLE) + peek(peek(launch, CHUNKS), 2 * chunk) * peek(launch, ROW_BYTES)
    if not peek(row, ENABLED):
        return
    lanes = peek(launch, LANES)
    width = peek(row, WIDTH)
    pitch = peek(row, PITCH)
    lines = peek(row, LINES)
    partial = peek(launch, PARTIALS) + chunk * peek(launch, PARTIAL_BYTES)
    position = peek(peek(launch, CHUNKS), 2 * chunk + 1)
    end = min(position + CHUNK, peek(row, LINE_COUNT) * pitch)
    while position < end:
        visit = position // pitch
        column = position - visit * pitch
        line = peek(lines, visit) if lines else visit
        if lines and visit + _LINES_AHEAD < peek(row, LINE_COUNT):
            _prefetch_line(launch, row, peek(lines, visit + _LINES_AHEAD))
        count = min(min(width - column, end - position), _TILE if peek(row, MAPPED) else CHUNK)
        if count > lanes:
            count &= -lanes
        for k in range(peek(launch, OPERAND_COUNT) if lanes == BLOCK else 0):
            operand = launch + 8 * (OPERANDS + k * OPERAND_WORDS)
            block = (line * pitch + column) // BLOCK
            poke(space, k, peek(row, peek(operand, ADDRESS_COLUMN)) + block * peek(operand, ITEM_BYTES))
        element = line * width + column
        _stage(launch, row, space, element, visit * width + column, count, 0)
        call(peek(launch, BODY), space, row + peek(launch, UNIFORMS), element, count, partial)
        if peek(row, MAPPED) or count < lanes:
            _stage(launch, row, space, element, visit * width + column, count, 1)
        position += max(count, lanes)


def _work(launch: int) -> None:
    """One thread's share: its own part of the chunks, then whatever the other threads have left.

    A thread gets the same part in every pass, since data in another core's cache is slower than memory.
    """
    space = stack((peek(launch, OPERAND_COUNT) + 1) * _TILE_BYTES)
    parts = peek(launch, THREADS)
    grab = peek(launch, GRAB)
    count = peek(launch, LAST_CHUNK) - peek(launch, FIRST_CHUNK)
    own = (
        call(peek(launch, THREAD_NUMBER)) & 0xFFFF
        if peek(launch, OPENMP)
        else fetch_add(launch + 8 * ARRIVALS, 1)
    )
    for turn in range(parts):
        part = (own + turn) % parts
        start = peek(launch, FIRST_CHUNK) + count * part // parts
        length = peek(launch, FIRST_CHUNK) + count * (part + 1) // parts - start
        while True:
            first = fetch_add(peek(launch, COUNTERS) + _LINE_BYTES * part, grab)
            if first >= length:
                break
            for index in range(first, min(first + grab, length)):
                _run_chunk(launch, start + (length - 1 - index if peek(launch, BACKWARD) else index), space)


def run(launch: int) -> None:
    """Computes the tasks' scalars, then sweeps the chunks. Being one call, it cannot be interrupted."""
    for task in range(peek(launch, FIRST_TASK), peek(launch, LAST_TASK)):
        row = peek(launch, TABLE) + task * peek(launch, ROW_BYTES)
        poke(row, ENABLED, 0)
        if peek(row, ACTIVE):
            arguments = peek(launch, ARGUMENTS) + peek(row, GROUP) * peek(launch, ARGUMENT_BYTES)
            call(peek(launch, PREPARE), row, arguments)
    threads = peek(launch, THREADS)
    poke(launch, COUNTERS, stack(_LINE_BYTES * threads))
    clear(peek(launch, COUNTERS), _LINE_BYTES * threads)
    if threads > 1 and peek(launch, OPENMP):
        call(peek(launch, OPENMP), entry(_work), launch, threads, 0)
        return
    handles = stack(8 * threads)
    started = 0
    for _ in range(threads - 1):
        if not call(peek(launch, SPAWN), handles + 8 * started, 0, entry(_work), launch) & 0xFFFFFFFF:
            started += 1
    _work(launch)
    for thread in range(started):
        call(peek(launch, JOIN), peek(handles, thread), 0)


ROUTINES = Native(_copy_strided, _transfer, _densify, _stage, _prefetch_line, _run_chunk, _work, run)
