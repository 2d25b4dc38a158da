"""Binds a compiled program to a work table: a job for many tensors, or a direct launch for one."""

import ctypes
import functools
import itertools
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stepfuse.backends import geometry
from stepfuse.backends.llvm import driver, jit
from stepfuse.backends.llvm.kernel import compiled
from stepfuse.backends.table import WorkTable
from stepfuse.backends.work import ArgumentRows, Layout, Library, Memory, Threads
from stepfuse.compiler.program import Program
from stepfuse.compiler.stages import direction
from stepfuse.ir.dtypes import ITEMSIZE
from stepfuse.ir.extents import ELEMENT, shape_at
from stepfuse.ir.graph import BLOCK

# Rules with several passes finish whole tensors of at least this many elements together, while in cache.
_WAVE = 8 * driver.CHUNK
_CACHED_ROWS = 1 << 14  # the elements in a chunk that several sweeps visit in turn
_FEWEST_LINES = 32  # in a chunk that reduces across lines, or its partials would rival the tensor
_MOST_KEPT_PARTIALS = 1 << 12  # between runs
_MOST_ON_STACK = 1 << 15  # bytes of scratch
_ALONE = tuple(Threads(1))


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


def _waves(table: WorkTable) -> list[tuple[int, int]]:
    """Runs of tasks that are each finished before the next begins."""
    before, starts = table.elements.max(axis=0).tolist(), [0]
    for task in range(1, len(table.words)):
        if before[task] - before[starts[-1]] >= _WAVE:
            starts.append(task)
    return list(itertools.pairwise([*starts, len(table.words)]))


class _Bound:
    """A program's code, its table for some layouts, and at `address`, the driver's record of both."""

    def __init__(self, program: Program, layouts: Sequence[Layout], library: Library) -> None:
        self._kernel, self._library = compiled(program), library
        self.table = table = WorkTable(program, layouts, chunking, self._kernel.spare_words)
        self._job = job = driver.Job(sweeps=self._kernel.sweeps, tasks=len(layouts))
        job.table, job.row_bytes = table.words.ctypes.data, 8 * table.words.shape[1]
        job.records, job.firsts = table.records.ctypes.data, table.firsts.ctypes.data
        job.elements = table.elements.ctypes.data
        job.spawn, job.join = map(jit.process_symbol, ("pthread_create", "pthread_join"))
        self.address = ctypes.addressof(job)


class LlvmJob(_Bound):
    """Implements `work.Job` on the CPU."""

    def __init__(self, program: Program, layouts: Sequence[Layout], library: Library, device: str) -> None:
        super().__init__(program, layouts, library)
        job, table = self._job, self.table
        self._arguments = np.zeros(table.groups * len(program.arguments))
        self._few_partials = np.empty(table.partials if table.partials <= _MOST_KEPT_PARTIALS else 0)
        job.arguments, job.argument_bytes = self._arguments.ctypes.data, 8 * len(program.arguments)
        job.partials, self._run = self._few_partials.ctypes.data, driver.ROUTINES[driver.run]
        passes = sum(sweep.extent == ELEMENT and not sweep.follows for sweep in program.sweeps)
        self._waves = _waves(table) if passes > 1 else [(0, len(layouts))]

    def run(self, sweeps: range, memory: Memory, arguments: ArgumentRows) -> Any:
        """The result is the reductions' working memory. Keep it to go on through the driver's routines."""
        job, table, partials = self._job, self.table, self._few_partials
        table.addresses[...], table.constants[...] = memory.addresses, memory.constants
        self._arguments[:] = list(map(float, itertools.chain.from_iterable(arguments)))
        job.thread_limit, job.openmp, job.thread_number = self._library.threads()
        if table.partials > len(partials):
            partials, job.partials = self._library.empty(table.partials, "float64", "cpu")
        for first, last in self._waves if len(sweeps) > 1 else [(0, len(table.words))]:
            self._run(self.address, sweeps.start, sweeps.stop, first, last)
        return partials


@functools.cache
def _launch() -> Any:
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p)(jit.address_of(driver.ROUTINES[driver.launch]))


class LlvmDirect(_Bound):
    """Implements `work.Direct` on the CPU, as one call of `driver.launch`."""

    def __init__(
        self,
        program: Program,
        layout: Layout,
        constants: Sequence[float],
        places: Sequence[int],
        library: Library,
    ) -> None:
        super().__init__(program, [layout], library)
        job, table, self._names = self._job, self.table, program.arguments
        sizes = [math.prod(shape_at(s.extent, layout.shape)) * ITEMSIZE[s.dtype] for s in program.scratch]
        *offsets, job.partials = itertools.accumulate((-(-size // 64) * 64 for size in sizes), initial=0)
        table.addresses[0] = [*(-(driver.GIVEN + len(self._names) + place) for place in places), 0, *offsets]
        table.constants[0] = constants
        job.first_address, job.last_address = table.columns.first_address, table.columns.constants
        job.sweep_count, size = len(program.sweeps), job.partials + 8 * table.partials
        self._heap_bytes: int = size if size > _MOST_ON_STACK else 0
        job.stack_bytes = size - self._heap_bytes
        self._is_large = math.prod(layout.shape) > driver.CHUNK
        self._launch = _launch()
        self._pack = struct.Struct(f"{driver.GIVEN}q{len(self._names)}d{max(places) + 1}q").pack

    def run(self, addresses: Sequence[int], numbers: Mapping[Any, float]) -> None:
        threads, scratch = self._library.threads() if self._is_large else _ALONE, 0
        if self._heap_bytes:
            _memory, scratch = self._library.empty(self._heap_bytes, "int8", "cpu")
        reals = map(numbers.__getitem__, self._names) if self._names else ()
        self._launch(self._pack(self.address, scratch, *threads, *reals, *addresses))
