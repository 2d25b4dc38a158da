"""The native loop round every kernel: sweeps, threads, chunks and the folding of partial results."""

import ctypes
from collections import namedtuple

from stepfuse.backends.geometry import Header, Operand, Partials
from stepfuse.backends.llvm import native, staging
from stepfuse.backends.llvm.native import (
    add_reals,
    at,
    call,
    clear,
    copy,
    fetch_add,
    larger_real,
    peek,
    poke,
    stack,
)
from stepfuse.backends.llvm.staging import TILE, TILE_BYTES, SweepCode, prefetch_row, stage, true_index
from stepfuse.backends.table import GROUP

CHUNK = 1 << 16  # elements
GIVEN = 5  # the words that `launch` is given before the numbers
# Elements that make another thread worth waking from a pool, and worth starting.
_POOLED_SHARE, _SPAWNED_SHARE = CHUNK, 4 * CHUNK
_HANDFUL = CHUNK // 4  # small chunks are handed out several at a time, up to about this many elements
_LINE_BYTES = 64  # each counter has a cache line to itself
_MINUS_INFINITY = 0xFFF0000000000000

Reduction = namedtuple("Reduction", "total_column is_maximum along_lines across_lines")


class Job(ctypes.Structure):
    """What the driver runs. Each line of fields is set: once, for `launch`, for a run and for a team."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for line in (
            "table row_bytes tasks records firsts elements sweeps arguments argument_bytes spawn join",
            "sweep_count first_address last_address stack_bytes",
            "partials thread_limit openmp thread_number",
            "first_sweep last_sweep first_chunk last_chunk backward threads grab counters",
        )
        for name in line.split()
    )


_JOB_BYTES = ctypes.sizeof(Job)


def _aim_reductions(
    job: Job, sweep: SweepCode, row: int, pointers: int, chunk: int, line: int, column: int, count: int
) -> None:
    """Points the body at the results for a line and a column. It first resets `count` lines of a chunk."""
    record = job.records + 8 * peek(row, sweep.geometry_column)
    for k in range(sweep.reduction_count):
        reduction = at(Reduction, sweep.reductions, k)
        partials = at(Partials, at(Operand, at(Header, record, 1), sweep.operand_count), k)
        place = job.partials + 8 * (peek(row, sweep.partials_column) + partials.start)
        length = 1
        if reduction.along_lines:
            place = peek(row, reduction.total_column) + 8 * line
            length = count
        elif reduction.across_lines:
            place += 8 * (chunk // record.column_blocks * partials.pitch + column)
            length = min(record.chunk_width, partials.length - column)
        else:
            place += 8 * chunk
        poke(pointers, 2 * (sweep.operand_count + k), place)
        for index in range(length if count >= 0 else 0):
            poke(place, index, _MINUS_INFINITY if reduction.is_maximum else 0)


def _run_chunk(job: Job, sweep: SweepCode, row: int, chunk: int, pointers: int, tiles: int) -> None:
    """Runs one of a task's chunks. Lines are numbered through all stacks."""
    record = job.records + 8 * peek(row, sweep.geometry_column)
    lanes = sweep.lanes
    part = chunk // record.column_blocks
    outer = part // record.line_blocks
    line = (part - outer * record.line_blocks) * record.chunk_lines
    last_line = min(line + record.chunk_lines, record.lines)
    above = outer * record.lines
    first_column = (chunk - part * record.column_blocks) * record.chunk_width
    last_column = min(first_column + record.chunk_width, record.width)
    at_once = last_line - line
    _aim_reductions(job, sweep, row, pointers, chunk, above + line, first_column, at_once)
    has_gaps = record.mapped and not record.run
    if has_gaps or record.lazy:
        at_once = 1
    elif (last_column - first_column) & (lanes - 1):
        at_once = TILE // lanes  # the ends of that many lines fit in a tile
    while line < last_line:
        lines = min(at_once, last_line - line)
        if record.run:
            lines = min(lines, record.run - line % record.run)
        if record.lazy:
            prefetch_row(sweep, row, record, line)
        column = first_column
        while column < last_column:
            count = min(last_column - column, TILE if has_gaps else CHUNK)
            if count > lanes:
                count &= -lanes
            if sweep.reduction_count:
                _aim_reductions(job, sweep, row, pointers, chunk, above + line, column, -1)
            stage(sweep, row, record, pointers, tiles, outer, line, column, lines, count, 0)
            index = true_index(sweep, row, record, (above + line) * record.width + column)
            call(
                sweep.body, pointers, row + 8 * (sweep.enabled_column + 1), index, count, lines, record.width
            )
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


def _work(job: Job) -> None:
    """One thread's share: its own part of the chunks, then whatever the other threads have left.

    A thread gets the same part in every sweep, since data in another core's cache is slower than memory.
    """
    slots = 0
    for number in range(job.first_sweep, job.last_sweep):
        sweep = at(SweepCode, job.sweeps, number)
        slots = max(slots, sweep.operand_count + sweep.reduction_count)
    pointers = stack(16 * slots)
    tiles = stack(TILE_BYTES * slots)
    firsts = job.firsts + 8 * job.first_sweep * (job.tasks + 1)
    count = job.last_chunk - job.first_chunk
    own = fetch_add(job.counters + _LINE_BYTES * job.threads, 1)
    if job.threads > 1 and job.openmp:
        own = call(job.thread_number) & 0xFFFF
    for turn in range(job.threads):
        part = (own + turn) % job.threads
        start = job.first_chunk + count * part // job.threads
        length = job.first_chunk + count * (part + 1) // job.threads - start
        while True:
            first = fetch_add(job.counters + _LINE_BYTES * part, job.grab)
            if first >= length:
                break
            for index in range(first, min(first + job.grab, length)):
                chunk = start + (length - 1 - index if job.backward else index)
                task = _owner(firsts, job.tasks, chunk)
                row = job.table + task * job.row_bytes
                for number in range(job.first_sweep, job.last_sweep):
                    sweep = at(SweepCode, job.sweeps, number)
                    if peek(row, sweep.enabled_column):
                        _run_chunk(job, sweep, row, chunk - peek(firsts, task), pointers, tiles)


def run_chunks(job: Job, first: int, last: int, first_chunk: int, last_chunk: int, elements: int) -> None:
    """Runs some chunks through sweeps `first` to `last`, on as many threads as their elements are worth."""
    chunks = last_chunk - first_chunk
    job.threads = 1
    if job.openmp:
        # A team of another size would make OpenMP stop or start threads, so it is all or one.
        if elements > _POOLED_SHARE and chunks > 1:
            job.threads = job.thread_limit
    elif job.spawn:
        job.threads = max(1, min(min(job.thread_limit, chunks), elements // _SPAWNED_SHARE))
    job.first_sweep = first
    job.last_sweep = last
    job.first_chunk = first_chunk
    job.last_chunk = last_chunk
    job.grab = max(1, _HANDFUL * chunks // max(elements, _HANDFUL))
    job.counters = stack(_LINE_BYTES * (job.threads + 1))  # of each part's chunks, and last of the threads
    clear(job.counters, _LINE_BYTES * (job.threads + 1))
    if job.threads > 1 and job.openmp:
        call(job.openmp, _work, job, job.threads, 0)
        return
    handles = stack(8 * job.threads)
    started = 0
    for _ in range(job.threads - 1):
        if not call(job.spawn, handles + 8 * started, 0, _work, job) & 0xFFFFFFFF:
            started += 1
    _work(job)
    for thread in range(started):
        call(job.join, peek(handles, thread), 0)


def prepare(job: Job, number: int, first_task: int, last_task: int) -> None:
    """Computes some tasks' scalars for one sweep, and stores their scalar state."""
    for task in range(first_task, last_task):
        row = job.table + task * job.row_bytes
        arguments = job.arguments + peek(row, GROUP) * job.argument_bytes
        call(at(SweepCode, job.sweeps, number).prepare, row, arguments)


def fold(job: Job, number: int, first_task: int, last_task: int) -> None:
    """Combines some tasks' partials into their totals, in a fixed order."""
    sweep = at(SweepCode, job.sweeps, number)
    for k in range(sweep.reduction_count):
        reduction = at(Reduction, sweep.reductions, k)
        for task in range(first_task, last_task):
            row = job.table + task * job.row_bytes
            record = job.records + 8 * peek(row, sweep.geometry_column)
            partials = at(Partials, at(Operand, at(Header, record, 1), sweep.operand_count), k)
            part = job.partials + 8 * (peek(row, sweep.partials_column) + partials.start)
            totals = peek(row, reduction.total_column)
            length = partials.length
            for _ in range(partials.results):
                for index in range(length):
                    poke(totals, index, _MINUS_INFINITY if reduction.is_maximum else 0)
                for __ in range(partials.parts):
                    for index in range(length if reduction.is_maximum else 0):
                        poke(totals, index, larger_real(peek(totals, index), peek(part, index)))
                    for index in range(0 if reduction.is_maximum else length):
                        poke(totals, index, add_reals(peek(totals, index), peek(part, index)))
                    part += 8 * partials.pitch
                totals += 8 * length


def run(job: Job, first: int, last: int, first_task: int, last_task: int) -> None:
    """Runs some sweeps over some tasks. Being one call, it cannot be interrupted.

    Each pass over the tasks starts where the last one ended, since that is what the cache holds.
    """
    job.backward = 0
    while first < last:
        stop = first + 1
        while stop < last and at(SweepCode, job.sweeps, stop).follows:
            stop += 1
        for number in range(first, stop):
            prepare(job, number, first_task, last_task)
        firsts = job.firsts + 8 * first * (job.tasks + 1)
        before = job.elements + 8 * first * (job.tasks + 1)
        elements = peek(before, last_task) - peek(before, first_task)
        run_chunks(job, first, stop, peek(firsts, first_task), peek(firsts, last_task), elements)
        for number in range(first, stop):
            fold(job, number, first_task, last_task)
        job.backward ^= elements > _POOLED_SHARE
        first = stop


def launch(given: int) -> None:
    """Runs a whole job of one task from a copy on the stack, so that threads may share the job.

    `given` has the job, the scratch or 0 and the three of `Threads`; the numbers; and the addresses. In place
    of each address, the row has its offset in the scratch, or else minus its place in `given`.
    """
    job = at(Job, stack(_JOB_BYTES), 0)
    copy(job, peek(given, 0), _JOB_BYTES)
    row = stack(job.row_bytes)
    copy(row, job.table, job.row_bytes)
    scratch = peek(given, 1) if peek(given, 1) else stack(job.stack_bytes)
    job.table = row
    job.arguments = given + 8 * GIVEN
    job.partials += scratch
    job.thread_limit = peek(given, 2)
    job.openmp = peek(given, 3)
    job.thread_number = peek(given, 4)
    for column in range(job.first_address, job.last_address):
        word = peek(row, column)
        poke(row, column, scratch + word if word >= 0 else peek(given, -word))
    run(job, 0, job.sweep_count, 0, 1)


ROUTINES = native.Native(
    *staging.ROUTINES,
    *(_aim_reductions, _run_chunk, _owner, _work, run_chunks, prepare, fold, run, launch),
    records=(Header, Operand, Partials, SweepCode, staging.Use, Reduction, Job),
)
