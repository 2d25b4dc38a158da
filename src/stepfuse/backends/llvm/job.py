"""Binds a compiled program to a work table, and launches its passes."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from stepfuse.backends.llvm import driver, forks, jit
from stepfuse.backends.llvm.render import lanes_of, render
from stepfuse.backends.table import Columns, Table
from stepfuse.backends.work import ArgumentRows, Library, Task
from stepfuse.lang.dtypes import ITEMSIZE
from stepfuse.lang.lowering import lower
from stepfuse.lang.program import Program

# Elements that make another thread worth waking from a pool, and worth starting.
_POOLED_SHARE = driver.CHUNK
_SPAWNED_SHARE = 4 * driver.CHUNK
# Small tensors are handed out several at a time, up to about this many elements.
_HANDFUL = driver.CHUNK // 4
# Rules with several passes finish whole tensors of at least this many elements together, while in cache.
_WAVE = 8 * driver.CHUNK


def source(program: Program, target: jit.Target | None = None) -> str:
    """The LLVM text of a program."""
    return render(lower(program, (target or jit.host()).native_half))


class _Kernel:
    """A program's machine code, and the part of each pass's launch record that never changes."""

    def __init__(self, program: Program) -> None:
        self.lowered = lowered = lower(program, jit.host().native_half)
        names = [f"{kind}{index}" for index in range(len(lowered.passes)) for kind in ("prepare", "body")]
        self._library = jit.load(render(lowered), names)
        columns = Columns(lowered)
        self.records = []
        for index, stage in enumerate(lowered.passes):
            record = np.zeros(driver.OPERANDS + driver.OPERAND_WORDS * len(stage.slots), np.int64)
            record[driver.PREPARE] = self._library[f"prepare{index}"]
            record[driver.BODY] = self._library[f"body{index}"]
            record[driver.ROW_BYTES] = 8 * columns.count
            record[driver.ARGUMENT_BYTES] = 8 * len(lowered.arguments)
            record[driver.UNIFORMS] = 8 * columns.uniforms
            record[driver.PARTIAL_BYTES] = 8 * len(stage.reductions)
            record[driver.LANES] = lanes_of(lowered)
            record[driver.OPERAND_COUNT] = len(stage.slots)
            record[driver.SPAWN] = jit.process_symbol("pthread_create")
            record[driver.JOIN] = jit.process_symbol("pthread_join")
            operands = record[driver.OPERANDS :].reshape(-1, driver.OPERAND_WORDS)
            for operand, slot in zip(operands, stage.slots):
                flags = driver.READ * (slot in stage.reads) + driver.WRITTEN * (slot in stage.stores)
                flags += driver.PER_BLOCK * (slot.per == "block")
                operand[:] = columns.address[slot], columns.map[slot], ITEMSIZE[slot.dtype], flags
            self.records.append(record)


_compile = functools.lru_cache(maxsize=1024)(_Kernel)


class LlvmJob:
    """A job on the CPU. It holds addresses alone, so it keeps no tensor alive."""

    def __init__(self, program: Program, tasks: Sequence[Task], library: Library) -> None:
        self._kernel = _compile(program)
        self._library = library
        self.program = lowered = self._kernel.lowered
        self.table = table = Table(lowered, tasks, lanes_of(lowered), driver.CHUNK)
        self.totals = table.reals[:, table.columns.totals : table.columns.uniforms]
        self._elements = int(table.extents.sum())
        self._arguments = np.zeros((max(task.group for task in tasks) + 1, len(lowered.arguments)))
        self._partials = [np.empty((len(table.chunks), len(stage.reductions))) for stage in lowered.passes]
        self._records = [record.copy() for record in self._kernel.records]
        self._addresses = [record.ctypes.data for record in self._records]
        for record, partials in zip(self._records, self._partials):
            record[driver.TABLE] = table.words.ctypes.data
            record[driver.MAPS] = table.maps.ctypes.data
            record[driver.CHUNKS] = table.chunks.ctypes.data
            record[driver.ARGUMENTS] = self._arguments.ctypes.data
            record[driver.PARTIALS] = partials.ctypes.data
            record[driver.GRAB] = max(1, _HANDFUL * len(table.chunks) // max(self._elements, _HANDFUL))

    def repoint(self, name: str, addresses: np.ndarray, active: np.ndarray) -> None:
        self.table.repoint(name, addresses, active)

    def run(self, index: int, arguments: ArgumentRows) -> None:
        tasks, chunks = range(len(self.totals)), range(len(self.table.chunks))
        self.begin(arguments)
        self.sweep(index, tasks, chunks)
        self.fold(index, tasks, chunks)

    def run_all(self, arguments: ArgumentRows) -> None:
        """Runs every pass, a few tensors at a time. Each pass starts where the last one ended."""
        self.begin(arguments)
        for tasks, chunks in self._waves:
            for index in range(len(self._records)):
                self.sweep(index, tasks, chunks, backward=index % 2 == 1)
                self.fold(index, tasks, chunks)

    @functools.cached_property
    def _waves(self) -> list[tuple[range, range]]:
        count, starts = len(self.totals), [0]
        if len(self._records) > 1:
            filled = 0
            for task, extent in enumerate(self.table.extents.tolist()):
                if filled >= _WAVE:
                    starts.append(task)
                    filled = 0
                filled += extent
        firsts = [*self.table.first_chunks.tolist(), len(self.table.chunks)]
        return [(range(a, b), range(firsts[a], firsts[b])) for a, b in zip(starts, [*starts[1:], count])]

    def begin(self, arguments: ArgumentRows) -> None:
        """Readies the job for passes that the caller will sweep in parts."""
        self._arguments[...] = [[float(value) for value in row] for row in arguments]
        for stage, partials in zip(self.program.passes, self._partials):
            for column, reduction in enumerate(stage.reductions):
                partials[:, column] = -np.inf if reduction.op == "max" else 0.0

    def sweep(self, index: int, tasks: range, chunks: range, backward: bool = False) -> None:
        """Computes these tasks' scalars, which must happen once per pass, then runs these chunks."""
        record, threads = self._records[index], self._library.threads()
        if not self.program.passes[index].body:
            chunks = range(0)
        openmp = 0 if forks.is_child() else threads.openmp
        if openmp:
            # A team of another size would make OpenMP stop or start threads, so it is all or one.
            count = threads.limit if self._elements > _POOLED_SHARE and len(chunks) > 1 else 1
        else:
            count = max(1, min(threads.limit, len(chunks), self._elements // _SPAWNED_SHARE))
        record[driver.FIRST_TASK], record[driver.LAST_TASK] = tasks.start, tasks.stop
        record[driver.FIRST_CHUNK], record[driver.LAST_CHUNK] = chunks.start, chunks.stop
        record[driver.THREADS], record[driver.OPENMP] = count, openmp
        record[driver.THREAD_NUMBER], record[driver.BACKWARD] = threads.thread_number, backward
        driver.ROUTINES[driver.run](self._addresses[index])

    def fold(self, index: int, tasks: range, chunks: range) -> None:
        """Combines the chunks of each of these tasks, in a fixed order, into its totals."""
        rows = slice(tasks.start, tasks.stop)
        for column, reduction in enumerate(self.program.passes[index].reductions):
            combine = np.maximum if reduction.op == "max" else np.add
            with np.errstate(all="ignore"):
                totals = combine.reduceat(
                    self._partials[index][: chunks.stop, column], self.table.first_chunks[rows]
                )
            self.totals[rows, self.program.reductions.index(reduction)] = totals
