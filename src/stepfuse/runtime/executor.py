"""The one executor: it runs programs' stages over batches of tasks, on any back end, with one job cache."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stepfuse import backends
from stepfuse.backends.work import Job
from stepfuse.compiler.program import Program
from stepfuse.compiler.stages import Call, Combine, Sweep
from stepfuse.ir.graph import Total
from stepfuse.runtime.adapter import Adapter
from stepfuse.runtime.batches import Arrays, Batch, BatchMemory, batches_of
from stepfuse.runtime.cache import Cache
from stepfuse.runtime.calls import LibraryCalls
from stepfuse.runtime.offload import OffloadedJob
from stepfuse.runtime.tasks import Buffer, Task

# For each group of tasks, the arguments by name.
Numbers = Mapping[int, Mapping[Any, Any]] | Sequence[Mapping[Any, Any]]
# From an array, "sum" or "max", and some process groups: the array combined over each group in turn.
AllReduce = Callable[[Any, str, tuple[Any, ...]], Any]

jobs: Cache[Job] = Cache(1024)


class Terms(NamedTuple):
    """What one batch adds to a sum over the step: a number for each of its tasks."""

    total: Total
    batch: Batch
    values: Any


class _Unfinished(NamedTuple):
    """Reductions that wait for those of other ranks."""

    batch: Batch
    stage: Combine
    memory: BatchMemory


def _build(adapter: Adapter, batch: Batch) -> Job:
    if batch.backend == "offload":
        return OffloadedJob(batch.program, batch.layouts, adapter)
    return backends.build(batch.backend, batch.program, batch.layouts, adapter, batch.device)


def _key(adapter: Adapter, batch: Batch) -> Any:
    """The job's key in the cache, or None for a job that a CUDA graph will own."""
    if batch.backend != "triton":
        return batch.key
    with adapter.queue(batch.device) as queue:  # a table on a device serves one stream
        return None if queue.capturing else (batch.key, queue.stream)


def prepare(adapter: Adapter, batches: Iterable[Batch]) -> None:
    """Builds jobs ahead of their run, so that a failure to compile comes before anything is written."""
    for batch in batches:
        if batch.program.sweeps and (key := _key(adapter, batch)) is not None:
            jobs.put(key, jobs.take(key) or _build(adapter, batch))


@functools.lru_cache(maxsize=2048)
def _steps(program: Program, cut_axes: frozenset[int]) -> list[range | Combine | list[Call]]:
    """The stages that have work to do. Neighbouring sweeps go together, and so do neighbouring calls."""
    steps: list[Any] = []
    for stage in program.stages:
        if isinstance(stage, Sweep):
            number = program.sweeps.index(stage)
            first = steps.pop().start if steps and isinstance(steps[-1], range) else number
            steps.append(range(first, number + 1))
        elif isinstance(stage, Call):
            calls = steps.pop() if steps and isinstance(steps[-1], list) else []
            steps.append([*calls, stage])
        elif stage.totals or any(cut_axes & axes for axes in stage.axes.values()):
            steps.append(stage)
    return steps


def _combine(adapter: Adapter, waiting: Sequence[_Unfinished], all_reduce: AllReduce) -> None:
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
    adapter: Adapter,
    batch: Batch,
    memory: BatchMemory,
    numbers: Numbers,
    terms: list[Terms],
    before_write: Callable[[], None] | None,
) -> Iterator[_Unfinished]:
    """Runs one batch's stages, and pauses wherever it needs other ranks."""
    program, key = batch.program, _key(adapter, batch)
    job = (jobs.take(key) or _build(adapter, batch)) if program.sweeps else None
    calls = LibraryCalls(adapter, batch, memory, numbers) if program.calls else None
    arguments = [[numbers[group][name] for name in program.arguments] for group in batch.groups]
    for step in _steps(program, batch.cut_axes):
        if isinstance(step, range):
            assert job is not None
            if before_write and any(
                slot in program.stores for n in step for slot in program.sweeps[n].stores
            ):
                before_write()
            job.run(step, memory, arguments)
        elif isinstance(step, list):
            assert calls is not None
            calls.run(step)
            if before_write and any(call.result in program.stores for call in step):
                before_write()
        elif step.totals:
            terms += [Terms(total, batch, memory.scratch[slot]) for total, slot in step.totals.items()]
        else:
            yield _Unfinished(batch, step, memory)
    if key is not None and job is not None:
        jobs.put(key, job)


def run(
    adapter: Adapter,
    batches: Iterable[Batch],
    arrays: Arrays,
    numbers: Numbers,
    all_reduce: AllReduce | None = None,
    before_write: Callable[[], None] | None = None,
) -> list[Terms]:
    """Runs every stage of some batches, and returns what they add to sums over the step."""
    terms: list[Terms] = []
    spare: dict[Any, Any] = {}
    paused = []
    for batch in batches:
        # Shards wait for one another's reductions, unless their scratch is too large to keep that long.
        waits = batch.cuts and not batch.program.calls
        memory = BatchMemory(adapter, batch, arrays, {} if waits else spare)
        stages = _stages(adapter, batch, memory, numbers, terms, before_write)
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
    return Arrays([buffer.array for buffer in buffers], np.array([b.address for b in buffers], np.int64))


class Launch:
    """Some programs over some tasks, ready to run as often as needed. It holds the tasks' arrays."""

    def __init__(
        self, adapter: Adapter, work: Iterable[tuple[Program, Task]], differentiable: bool = False
    ) -> None:
        buffers: list[Buffer] = []
        members = [
            (task.entry(program, adapter, differentiable), place(task.buffers, buffers))
            for program, task in work
        ]
        self._adapter, self._differentiable = adapter, differentiable
        self.batches, self.arrays = batches_of(adapter, members), arrays_of(buffers)

    def run(self, numbers: Numbers = ({},), all_reduce: AllReduce | None = None) -> None:
        with self._adapter.recording(self._differentiable):
            run(self._adapter, self.batches, self.arrays, numbers, all_reduce)
