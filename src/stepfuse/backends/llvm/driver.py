"""The native loop round every kernel: sweeps, threads, chunks and the folding of partial results."""

from __future__ import annotations

from stepfuse.backends.geometry import (
    CHUNK_LINES,
    CHUNK_WIDTH,
    COLUMN_BLOCKS,
    HEADER,
    LAZY,
    LENGTH,
    LINE_BLOCKS,
    LINES,
    MAPPED,
    OPERAND_WORDS,
    PARTS,
    PITCH,
    REDUCTION_WORDS,
    RESULTS,
    RUN,
    START,
    WIDTH,
)
from stepfuse.backends.llvm import staging
from stepfuse.backends.llvm.native import (
    Native,
    add_reals,
    call,
    clear,
    entry,
    fetch_add,
    larger_real,
    peek,
    poke,
    stack,
)
from stepfuse.backends.llvm.staging import (
    ACROSS_LINES,
    ADDRESS_COLUMN,
    ALONG_LINES,
    BODY,
    ENABLED_COLUMN,
    FLAGS,
    FOLLOWS,
    GEOMETRY_COLUMN,
    LANES,
    MAXIMUM,
    OPERAND_COUNT,
    PARTIALS_COLUMN,
    PREPARE,
    REDUCTION_COUNT,
    SLOT_WORDS,
    SLOTS,
    TILE,
    TILE_BYTES,
    UNIFORMS,
    prefetch_row,
    stage,
    true_index,
)
from stepfuse.backends.table import GROUP

CHUNK = 1 << 16  # elements
# Elements that make another thread worth waking from a pool, and worth starting.
_POOLED_SHARE, _SPAWNED_SHARE = CHUNK, 4 * CHUNK
_HANDFUL = CHUNK // 4  # small chunks are handed out several at a time, up to about this many elements
_LINE_BYTES = 64  # each counter of chunks taken has a cache line to itself
_MINUS_INFINITY = 0xFFF0000000000000

# The words of a job's record: those that the host sets once, those for one run, and those for one team.
TABLE, ROW_BYTES, TASKS, RECORDS, FIRSTS, ELEMENTS, SWEEPS, ARGUMENTS, ARGUMENT_BYTES, SPAWN, JOIN = range(11)
PARTIALS, THREAD_LIMIT, OPENMP, THREAD_NUMBER = range(11, 15)
_FIRST_SWEEP, _LAST_SWEEP, _FIRST_CHUNK, _LAST_CHUNK, _BACKWARD = range(15, 20)
_THREADS, _GRAB, _ARRIVALS, _COUNTERS, JOB_WORDS = range(20, 25)


def _reduction_slot(sweep: int, k: int) -> int:
    return sweep + 8 * (SLOTS + (peek(sweep, OPERAND_COUNT) + k) * SLOT_WORDS)


def _reduction_entry(sweep: int, record: int, k: int) -> int:
    return record + 8 * (HEADER + peek(sweep, OPERAND_COUNT) * OPERAND_WORDS + k * REDUCTION_WORDS)


def _partials(job: int, sweep: int, row: int, reduction: int) -> int:
    return peek(job, PARTIALS) + 8 * (peek(row, peek(sweep, PARTIALS_COLUMN)) + peek(reduction, START))


def _aim_reductions(
    job: int, sweep: int, row: int, record: int, pointers: int, chunk: int, line: int, column: int, count: int
) -> None:
    """Points the body at the results for a line and a column. It first resets `count` lines of a chunk."""
    for k in range(peek(sweep, REDUCTION_COUNT)):
        slot = _reduction_slot(sweep, k)
        reduction = _reduction_entry(sweep, record, k)
        flags = peek(slot, FLAGS)
        place = _partials(job, sweep, row, reduction) + 8 * chunk
        length = 1
        if flags & ALONG_LINES:
            place = peek(row, peek(slot, ADDRESS_COLUMN)) + 8 * line
            length = count
        elif flags & ACROSS_LINES:
            part = chunk // peek(record, COLUMN_BLOCKS)
            place = _partials(job, sweep, row, reduction) + 8 * (part * peek(reduction, PITCH) + column)
            length = min(peek(record, CHUNK_WIDTH), peek(reduction, LENGTH) - column)
        poke(pointers, 2 * (peek(sweep, OPERAND_COUNT) + k), place)
        for index in range(length if count >= 0 else 0):
            poke(place, index, _MINUS_INFINITY if flags & MAXIMUM else 0)


def _run_chunk(job: int, sweep: int, row: int, chunk: int, pointers: int, tiles: int) -> None:
    """Runs one of a task's chunks. Lines are numbered through all stacks."""
    record = peek(job, RECORDS) + 8 * peek(row, peek(sweep, GEOMETRY_COLUMN))
    lanes = peek(sweep, LANES)
    width = peek(record, WIDTH)
    part = chunk // peek(record, COLUMN_BLOCKS)
    outer = part // peek(record, LINE_BLOCKS)
    line = (part - outer * peek(record, LINE_BLOCKS)) * peek(record, CHUNK_LINES)
    last_line = min(line + peek(record, CHUNK_LINES), peek(record, LINES))
    above = outer * peek(record, LINES)
    first_column = (chunk - part * peek(record, COLUMN_BLOCKS)) * peek(record, CHUNK_WIDTH)
    last_column = min(first_column + peek(record, CHUNK_WIDTH), width)
    _aim_reductions(job, sweep, row, record, pointers, chunk, above + line, first_column, last_line - line)
    at_once = last_line - line
    has_gaps = peek(record, MAPPED) and not peek(record, RUN)
    if has_gaps or peek(record, LAZY):
        at_once = 1
    elif (last_column - first_column) & (lanes - 1):
        at_once = TILE // lanes  # the ends of that many lines fit in a tile
    while line < last_line:
        lines = min(at_once, last_line - line)
        if peek(record, RUN):
            lines = min(lines, peek(record, RUN) - line % peek(record, RUN))
        column = first_column
        if peek(record, LAZY):
            prefetch_row(sweep, row, record, line)
        while column < last_column:
            count = min(last_column - column, TILE if has_gaps else CHUNK)
            if count > lanes:
                count &= -lanes
            if peek(sweep, REDUCTION_COUNT):
                _aim_reductions(job, sweep, row, record, pointers, chunk, above + line, column, -1)
            stage(sweep, row, record, pointers, tiles, outer, line, column, lines, count, 0)
            index = true_index(sweep, row, record, (above + line) * width + column)
            call(peek(sweep, BODY), pointers, row + peek(sweep, UNIFORMS), index, count, lines, width)
            if has_gaps or count < lanes:
                stage(sweep, row, record, pointers, tiles, outer, line, column, lines, count, 1)
            column += count
        line += lines


def _owner(firsts: int, tasks: int, chunk: int) -> int:
    """The task that a chunk belongs to."""
    task = 0
    while tasks > 1:
        half = tasks >> 1
        if peek(firsts, task + half) <= chunk:
            task += half
        tasks -= half
    return task


def _work(job: int) -> None:
    """One thread's share: its own part of the chunks, then whatever the other threads have left.

    A thread gets the same part in every sweep, since data in another core's cache is slower than memory.
    """
    slots = 0
    for number in range(peek(job, _FIRST_SWEEP), peek(job, _LAST_SWEEP)):
        sweep = peek(peek(job, SWEEPS), number)
        slots = max(slots, peek(sweep, OPERAND_COUNT) + peek(sweep, REDUCTION_COUNT))
    pointers = stack(16 * slots)
    tiles = stack(TILE_BYTES * slots)
    firsts = peek(job, FIRSTS) + 8 * peek(job, _FIRST_SWEEP) * (peek(job, TASKS) + 1)
    parts = peek(job, _THREADS)
    grab = peek(job, _GRAB)
    count = peek(job, _LAST_CHUNK) - peek(job, _FIRST_CHUNK)
    own = fetch_add(job + 8 * _ARRIVALS, 1)
    if parts > 1 and peek(job, OPENMP):
        own = call(peek(job, THREAD_NUMBER)) & 0xFFFF
    for turn in range(parts):
        part = (own + turn) % parts
        start = peek(job, _FIRST_CHUNK) + count * part // parts
        length = peek(job, _FIRST_CHUNK) + count * (part + 1) // parts - start
        while True:
            first = fetch_add(peek(job, _COUNTERS) + _LINE_BYTES * part, grab)
            if first >= length:
                break
            for index in range(first, min(first + grab, length)):
                chunk = start + (length - 1 - index if peek(job, _BACKWARD) else index)
                task = _owner(firsts, peek(job, TASKS), chunk)
                row = peek(job, TABLE) + task * peek(job, ROW_BYTES)
                for number in range(peek(job, _FIRST_SWEEP), peek(job, _LAST_SWEEP)):
                    sweep = peek(peek(job, SWEEPS), number)
                    if peek(row, peek(sweep, ENABLED_COLUMN)):
                        _run_chunk(job, sweep, row, chunk - peek(firsts, task), pointers, tiles)


def run_chunks(job: int, first: int, last: int, first_chunk: int, last_chunk: int, elements: int) -> None:
    """Runs some chunks through sweeps `first` to `last`, on as many threads as their elements are worth."""
    chunks = last_chunk - first_chunk
    threads = 1
    if peek(job, OPENMP):
        # A team of another size would make OpenMP stop or start threads, so it is all or one.
        if elements > _POOLED_SHARE and chunks > 1:
            threads = peek(job, THREAD_LIMIT)
    elif peek(job, SPAWN):
        threads = max(1, min(min(peek(job, THREAD_LIMIT), chunks), elements // _SPAWNED_SHARE))
    poke(job, _FIRST_SWEEP, first)
    poke(job, _LAST_SWEEP, last)
    poke(job, _FIRST_CHUNK, first_chunk)
    poke(job, _LAST_CHUNK, last_chunk)
    poke(job, _THREADS, threads)
    poke(job, _GRAB, max(1, _HANDFUL * chunks // max(elements, _HANDFUL)))
    poke(job, _COUNTERS, stack(_LINE_BYTES * threads))
    clear(peek(job, _COUNTERS), _LINE_BYTES * threads)
    if threads > 1 and peek(job, OPENMP):
        call(peek(job, OPENMP), entry(_work), job, threads, 0)
        return
    handles = stack(8 * threads)
    started = 0
    for _ in range(threads - 1):
        if not call(peek(job, SPAWN), handles + 8 * started, 0, entry(_work), job) & 0xFFFFFFFF:
            started += 1
    _work(job)
    for thread in range(started):
        call(peek(job, JOIN), peek(handles, thread), 0)


def prepare(job: int, number: int, first_task: int, last_task: int) -> None:
    """Computes some tasks' scalars for one sweep, and stores their scalar state."""
    for task in range(first_task, last_task):
        row = peek(job, TABLE) + task * peek(job, ROW_BYTES)
        arguments = peek(job, ARGUMENTS) + peek(row, GROUP) * peek(job, ARGUMENT_BYTES)
        call(peek(peek(peek(job, SWEEPS), number), PREPARE), row, arguments)


def fold(job: int, number: int, first_task: int, last_task: int) -> None:
    """Combines some tasks' partials into their totals, in a fixed order."""
    sweep = peek(peek(job, SWEEPS), number)
    for k in range(peek(sweep, REDUCTION_COUNT)):
        slot = _reduction_slot(sweep, k)
        is_maximum = peek(slot, FLAGS) & MAXIMUM
        for task in range(first_task, last_task):
            row = peek(job, TABLE) + task * peek(job, ROW_BYTES)
            record = peek(job, RECORDS) + 8 * peek(row, peek(sweep, GEOMETRY_COLUMN))
            reduction = _reduction_entry(sweep, record, k)
            parts = _partials(job, sweep, row, reduction)
            totals = peek(row, peek(slot, ADDRESS_COLUMN))
            length = peek(reduction, LENGTH)
            for _ in range(peek(reduction, RESULTS)):
                for index in range(length):
                    poke(totals, index, _MINUS_INFINITY if is_maximum else 0)
                for __ in range(peek(reduction, PARTS)):
                    for index in range(length if is_maximum else 0):
                        poke(totals, index, larger_real(peek(totals, index), peek(parts, index)))
                    for index in range(0 if is_maximum else length):
                        poke(totals, index, add_reals(peek(totals, index), peek(parts, index)))
                    parts += 8 * peek(reduction, PITCH)
                totals += 8 * length


def run(job: int, first: int, last: int, first_task: int, last_task: int) -> None:
    """Runs some sweeps over some tasks. Being one call, it cannot be interrupted.

    Each pass over the tasks starts where the last one ended, since that is what the cache holds.
    """
    poke(job, _BACKWARD, 0)
    while first < last:
        stop = first + 1
        while stop < last and peek(peek(peek(job, SWEEPS), stop), FOLLOWS):
            stop += 1
        for number in range(first, stop):
            prepare(job, number, first_task, last_task)
        firsts = peek(job, FIRSTS) + 8 * first * (peek(job, TASKS) + 1)
        before = peek(job, ELEMENTS) + 8 * first * (peek(job, TASKS) + 1)
        elements = peek(before, last_task) - peek(before, first_task)
        run_chunks(job, first, stop, peek(firsts, first_task), peek(firsts, last_task), elements)
        for number in range(first, stop):
            fold(job, number, first_task, last_task)
        poke(job, _BACKWARD, peek(job, _BACKWARD) ^ (elements > _POOLED_SHARE))
        first = stop


ROUTINES = Native(
    *staging.ROUTINES,
    *(_reduction_slot, _reduction_entry, _partials, _aim_reductions, _run_chunk, _owner, _work),
    *(run_chunks, prepare, fold, run),
)
