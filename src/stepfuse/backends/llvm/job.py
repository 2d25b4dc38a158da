"""Binds a compiled program to a work table, and runs its sweeps."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from stepfuse.backends import geometry
from stepfuse.backends.llvm import driver, jit, staging
from stepfuse.backends.llvm.render import lanes_of, own_columns, render
from stepfuse.backends.table import Columns, WorkTable
from stepfuse.backends.work import ArgumentRows, Layout, Library, Memory, Threads
from stepfuse.compiler.lowering import lower
from stepfuse.compiler.program import Program
from stepfuse.compiler.stages import Sweep, direction
from stepfuse.ir.dtypes import ITEMSIZE
from stepfuse.ir.extents import ELEMENT
from stepfuse.ir.graph import BLOCK

# Rules with several passes finish whole tensors of at least this many elements together, while in cache.
_WAVE = 8 * driver.CHUNK
_CACHED_ROWS = 1 << 14  # the elements in a chunk that several sweeps visit in turn
_FEWEST_LINES = 32  # in a chunk that reduces across lines, or its partials would rival the tensor
_MOST_KEPT_PARTIALS = 1 << 12  # between runs
_DIRECTIONS = {"all": 0, "along lines": staging.ALONG_LINES, "across lines": staging.ACROSS_LINES}


def source(program: Program, target: jit.Target | None = None) -> str:
    """The LLVM text of a program."""
    return render(program, [lower(sweep, (target or jit.host()).native_half) for sweep in program.sweeps])


def chunking(program: Program, number: int, layout: Layout) -> tuple[int, int]:
    """Sweeps that run together get chunks of the same lines. No chunk splits a line that is reduced."""
    first = next(index for index in range(number, -1, -1) if not program.sweeps[index].follows)
    head, *later = program.sweeps[first:]
    together = [head, *itertools.takewhile(lambda sweep: sweep.follows, later)]
    directions = {direction(value) for sweep in together for value in sweep.reductions.values()}
    if directions <= {"all"}:
        return geometry.plain_chunk(head, layout, driver.CHUNK)
    seen = geometry.view(head, layout)
    width = max(1, seen.width)
    lines = (_CACHED_ROWS if len(together) > 1 else driver.CHUNK) // width
    lines = max(lines, _FEWEST_LINES if "across lines" in directions else 1)
    if "across lines" in directions and all(sweep.extent != head.extent for sweep in together[1:]):
        # No element is read again, so a chunk may outgrow the cache, and leave fewer partials to add up.
        lines = max(lines, min(4 * _FEWEST_LINES, seen.lines // 8))
    if program.sweeps[number].extent != head.extent:
        return 1, lines
    if "along lines" not in directions:
        width = min(width, -(-driver.CHUNK // (BLOCK * max(1, min(lines, seen.lines)))) * BLOCK)
    return lines, width


def _slot_words(sweep: Sweep, columns: Columns) -> list[int]:
    words = []
    for slot in sweep.operands:
        flags = staging.READ * (slot in sweep.reads) + staging.WRITTEN * (slot in sweep.stores)
        flags += staging.PER_BLOCK * bool(slot.per_block)
        flags += staging.PER_LINE * (sweep.is_per_line(slot) or bool(slot.shifts))
        words += [columns.address[slot], ITEMSIZE[slot.dtype] * (slot.per_block or 1), flags]
    for slot, reduction in sweep.reductions.items():
        flags = staging.MAXIMUM * (reduction.op == "max") + _DIRECTIONS[direction(reduction)]
        words += [columns.address[slot], ITEMSIZE[slot.dtype], flags]
    return words


class _Kernel:
    """A program's machine code, and the record that describes each sweep to the driver."""

    def __init__(self, program: Program) -> None:
        lowered = [lower(sweep, jit.host().native_half) for sweep in program.sweeps]
        names = [f"{kind}{index}" for index in range(len(lowered)) for kind in ("prepare", "body")]
        self._library = jit.load(render(program, lowered), names)
        columns, own = Columns(program), own_columns(program, lowered)
        self.spare_words = own[-1] - columns.count
        self._records = []
        for index, sweep in enumerate(lowered):
            record = np.array([0] * staging.SLOTS + _slot_words(sweep, columns), np.int64)
            record[staging.PREPARE] = self._library[f"prepare{index}"]
            record[staging.BODY] = self._library[f"body{index}"]
            record[staging.LANES], record[staging.FOLLOWS] = lanes_of(sweep), sweep.follows
            record[staging.ENABLED_COLUMN], record[staging.UNIFORMS] = own[index], 8 * (own[index] + 1)
            record[staging.OPERAND_COUNT] = len(sweep.operands)
            record[staging.REDUCTION_COUNT] = len(sweep.reductions)
            record[staging.GEOMETRY_COLUMN] = columns.geometry[index]
            record[staging.PARTIALS_COLUMN] = columns.partials[index]
            record[staging.INDICES_COLUMN] = columns.indices
            self._records.append(record)
        self.sweeps = np.array([record.ctypes.data for record in self._records], np.int64)


compiled = functools.lru_cache(maxsize=1024)(_Kernel)


class LlvmJob:
    """Implements `work.Job` on the CPU."""

    def __init__(self, program: Program, layouts: Sequence[Layout], library: Library, device: str) -> None:
        self._kernel = kernel = compiled(program)
        self._library = library
        self.table = table = WorkTable(program, layouts, chunking, kernel.spare_words)
        self._arguments = np.zeros(table.groups * len(program.arguments))
        self._record = record = np.zeros(driver.JOB_WORDS, np.int64)
        self.address = record.ctypes.data
        record[driver.TABLE], record[driver.ROW_BYTES] = table.words.ctypes.data, 8 * table.words.shape[1]
        record[driver.TASKS], record[driver.RECORDS] = len(layouts), table.records.ctypes.data
        record[driver.FIRSTS], record[driver.ELEMENTS] = table.firsts.ctypes.data, table.elements.ctypes.data
        record[driver.SWEEPS], record[driver.ARGUMENTS] = (
            kernel.sweeps.ctypes.data,
            self._arguments.ctypes.data,
        )
        record[driver.ARGUMENT_BYTES] = 8 * len(program.arguments)
        record[driver.SPAWN] = jit.process_symbol("pthread_create")
        record[driver.JOIN] = jit.process_symbol("pthread_join")
        self._few_partials = np.empty(table.partials if table.partials <= _MOST_KEPT_PARTIALS else 0)
        record[driver.PARTIALS] = self._few_partials.ctypes.data
        self._threads: Threads | None = None
        self._run = driver.ROUTINES[driver.run]
        passes = sum(sweep.extent == ELEMENT and not sweep.follows for sweep in program.sweeps)
        self._waves = _waves(table) if passes > 1 else [(0, len(layouts))]

    def run(self, sweeps: range, memory: Memory, arguments: ArgumentRows) -> Any:
        """The result is the reductions' working memory. Keep it to go on through the driver's routines."""
        table = self.table
        table.addresses[...], table.constants[...] = memory.addresses, memory.constants
        self._arguments[:] = list(map(float, itertools.chain.from_iterable(arguments)))
        threads = self._library.threads()
        if threads != self._threads:
            self._record[driver.THREAD_LIMIT : driver.THREAD_NUMBER + 1] = self._threads = threads
        partials = self._few_partials
        if table.partials > len(partials):
            partials, self._record[driver.PARTIALS] = self._library.empty(table.partials, "float64", "cpu")
        for first, last in self._waves if len(sweeps) > 1 else [(0, len(table.words))]:
            self._run(self.address, sweeps.start, sweeps.stop, first, last)
        return partials


def _waves(table: WorkTable) -> list[tuple[int, int]]:
    """Runs of tasks that are each finished before the next begins."""
    before, starts = table.elements.max(axis=0).tolist(), [0]
    for task in range(1, len(table.words)):
        if before[task] - before[starts[-1]] >= _WAVE:
            starts.append(task)
    return list(itertools.pairwise([*starts, len(table.words)]))
