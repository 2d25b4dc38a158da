"""The one executor: it takes batches through their programs' stages, on any back end."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stepfuse.compiler.program import Program
from stepfuse.compiler.stages import Combine
from stepfuse.ir.graph import Total
from stepfuse.runtime.adapter import Adapter
from stepfuse.runtime.batches import Arrays, Batch, BatchMemory, batches_of
from stepfuse.runtime.calls import LibraryCalls
from stepfuse.runtime.tasks import Buffer, Task

# For each group of tasks, the arguments by name.
Numbers = Mapping[int, Mapping[Any, Any]] | Sequence[Mapping[Any, Any]]
# From an array, "sum" or "max", and some process groups: the array combined over each group in turn.
AllReduce = Callable[[Any, str, tuple[Any, ...]], Any]
# What batches add to sums over the step: a number for each of their tasks.
Terms = dict[tuple[Total, Batch], Any]
# Reductions that wait for those of other ranks.
_Unfinished = tuple[Batch, Combine, BatchMemory]


def _combine(adapter: Adapter, waiting: Iterable[_Unfinished], all_reduce: AllReduce) -> None:
    """Completes reductions across ranks. Those of one kind travel together, whichever batch they are from."""
    kinds: dict[tuple[str, tuple[Any, ...], str], list[Any]] = {}
    for batch, stage, memory in waiting:
        for slot, reduction in stage.reductions.items():
            if groups := tuple(group for group, axis in batch.cuts if axis in stage.axes[slot]):
                op = "max" if reduction.op == "max" else "sum"
                kinds.setdefault((op, groups, batch.device), []).append(memory.scratch[slot])
    for (op, groups, _), vectors in kinds.items():
        combined, start = all_reduce(adapter.xp.concatenate(vectors), op, groups), 0
        for vector in vectors:
            vector[...] = combined[start : start + len(vector)]
            start += len(vector)


def _stages(
    batch: Batch, memory: BatchMemory, numbers: Numbers, terms: Terms, writers: list[Batch]
) -> Iterator[_Unfinished]:
    """Runs one batch's stages, and pauses wherever it needs other ranks."""
    program = batch.program
    stream = batch.stream() if batch.backend == "triton" else 0
    job = (batch.jobs.pop(stream, None) or batch.build()) if program.sweeps else None  # type: ignore[arg-type]
    calls = LibraryCalls(batch, memory, numbers) if program.calls else None
    arguments = []
    for group in batch.groups:
        arguments.append(list(map(numbers[group].__getitem__, program.arguments)))
    for phase, writes in batch.phases:
        if isinstance(phase, range):
            assert job is not None
            writers += [batch] * writes
            job.run(phase, memory, arguments)
        elif isinstance(phase, list):
            assert calls is not None
            results = calls.compute(phase)
            writers += [batch] * writes
            calls.store(results)
            del results
        elif phase.totals:
            for total, slot in phase.totals.items():
                terms[total, batch] = memory.scratch[slot]
        else:
            yield batch, phase, memory
    if stream is not None and job is not None:  # else a CUDA graph owns its table
        batch.jobs[stream] = job


def run(
    adapter: Adapter,
    batches: Iterable[Batch],
    arrays: Arrays,
    numbers: Numbers,
    all_reduce: AllReduce | None = None,
    writers: list[Batch] | None = None,
) -> Terms:
    """Runs every stage of some batches, and returns what they add to sums over the step.

    Args:
        writers: A batch is appended just before it writes the caller's memory. So after an exception, an
            empty list means that nothing has changed.
    """
    terms: Terms = {}
    spare: dict[Any, Any] = {}
    paused = []
    for batch in batches:
        # Shards wait for one another's reductions, unless their scratch is too large to keep that long.
        waits = batch.cuts and not batch.program.calls
        memory = BatchMemory(batch, arrays, {} if waits else spare)
        stages = _stages(batch, memory, numbers, terms, [] if writers is None else writers)
        for unfinished in stages:
            if waits:
                paused.append((stages, unfinished))
                break
            _combine(adapter, [unfinished], all_reduce or adapter.all_reduce)
    while paused:
        _combine(adapter, [unfinished for _, unfinished in paused], all_reduce or adapter.all_reduce)
        paused = [(stages, later) for stages, _ in paused if (later := next(stages, None))]
    return terms


def place(buffers: Mapping[str, Buffer], found: list[Buffer], first: int = 0) -> dict[str, int]:
    """Appends some buffers to a list that will follow `first` other arrays, and returns their places."""
    places = {name: first + len(found) + index for index, name in enumerate(buffers)}
    found.extend(buffers.values())
    return places


def arrays_of(buffers: Sequence[Buffer]) -> Arrays:
    return [buffer.array for buffer in buffers], np.array([buffer.address for buffer in buffers], np.int64)


class Launch:
    """Some programs over some tasks, ready to run as often as needed.

    Attributes:
        arrays: The tasks' arrays, in the order of their buffers. A run may be given others like them.
    """

    def __init__(
        self,
        adapter: Adapter,
        work: Iterable[tuple[Program, Task]],
        differentiable: bool = False,
        lasting: bool = False,
    ) -> None:
        buffers: list[Buffer] = []
        members = [
            (task.entry(program, adapter, differentiable), place(task.buffers, buffers))
            for program, task in work
        ]
        self._adapter, self._differentiable = adapter, differentiable
        self.batches, self.arrays = batches_of(adapter, members, lasting), arrays_of(buffers)

    def run(
        self, numbers: Numbers = ({},), all_reduce: AllReduce | None = None, arrays: Arrays | None = None
    ) -> None:
        with self._adapter.recording(self._differentiable):
            run(self._adapter, self.batches, arrays or self.arrays, numbers, all_reduce)
