"""A batch is a prepared launch: one program over tasks of known layouts, at any addresses.

`run` is the one executor. It takes batches through their programs' stages, on any back end.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stepfuse import backends
from stepfuse.backends.work import Job
from stepfuse.compiler.program import Program
from stepfuse.compiler.stages import Call, Combine, Sweep
from stepfuse.ir.dtypes import ITEMSIZE
from stepfuse.ir.extents import ELEMENT, TENSOR, Shape, shape_at
from stepfuse.ir.graph import Slot, Total
from stepfuse.runtime.adapter import Adapter
from stepfuse.runtime.calls import LibraryCalls
from stepfuse.runtime.offload import OffloadedJob
from stepfuse.runtime.owners import Owners
from stepfuse.runtime.tasks import Buffer, Cuts, Task

# Tasks that need full-size scratch share a batch up to this many elements, and later batches reuse the
# memory. A CPU wants it in cache. A GPU wants few launches, and stacks of matrices that fill it.
MOST_SCRATCH_ON_CPU, MOST_SCRATCH_ON_DEVICE = 1 << 22, 1 << 25

# The arrays of one run, and their addresses.
Arrays = tuple[list[Any], np.ndarray]
# For each of a task's buffers, the place of its array among those.
Places = Mapping[str, int]
# For each group of tasks, the arguments by name.
Numbers = Mapping[int, Mapping[Any, Any]] | Sequence[Mapping[Any, Any]]
# What batches add to sums over the step: a number for each of their tasks.
Terms = dict[tuple[Total, "Batch"], Any]
# From an array, "sum" or "max", and some process groups: the array combined over each group in turn.
AllReduce = Callable[[Any, str, tuple[Any, ...]], Any]


@functools.lru_cache(maxsize=1024)
def shared_jobs(*description: Any) -> dict[int | None, Job]:
    """Where batches that last for one run leave their jobs for the next one like them."""
    return {}


@functools.lru_cache(maxsize=2048)
def _phases(program: Program, cut_axes: frozenset[int]) -> list[tuple[Any, bool]]:
    """Each run of sweeps or of calls, and each needed `Combine`, with whether it writes the given arrays."""
    phases: list[tuple[Any, bool]] = []
    for kind, neighbours in itertools.groupby(program.stages, type):
        stages: list[Any] = list(neighbours)
        if kind is Combine:
            needed = [s for s in stages if s.totals or any(cut_axes & axes for axes in s.axes.values())]
            phases += [(stage, False) for stage in needed]
        elif kind is Call:
            phases.append((stages, any(call.result in program.stores for call in stages)))
        elif kind is Sweep:
            sweeps = range(program.sweeps.index(stages[0]), program.sweeps.index(stages[-1]) + 1)
            if phases and isinstance(phases[-1][0], range):
                sweeps = range(phases.pop()[0].start, sweeps.stop)
            stored = [slot for number in sweeps for slot in program.sweeps[number].stores]
            phases.append((sweeps, any(slot in program.stores for slot in stored)))
    return phases


def _backend(adapter: Adapter, tasks: Sequence[Task]) -> str:
    device = tasks[0].device
    name = "eager" if tasks[0].differentiable else backends.choose(device, adapter)
    if name == "eager":
        return name
    for task in tasks:  # kernels follow raw pointers, so memory on another device would crash them
        for other in task.devices.keys() - {device}:
            raise ValueError(
                f"{task.devices[other]} is on {other}, but is needed on {device}. Move it there."
            )
    return "offload" if tasks[0].is_remote else name


class Batch:
    """Tasks of one kind. Its job is built at once, so a failure to compile comes before any write.

    Args:
        lasting: It will run again and again. It then has jobs of its own, which remember its addresses.
    """

    def __init__(self, adapter: Adapter, members: Sequence[tuple[Task, Places]], lasting: bool) -> None:
        self.adapter, self.tasks = adapter, [task for task, _ in members]
        tasks, first = self.tasks, self.tasks[0]
        self.program, self.device, self.cuts = first.program, first.device, first.cuts
        self.backend = _backend(adapter, tasks)
        self.owners: Owners | None = None  # for library calls on shards
        self._phases = _phases(self.program, frozenset(axis for _, axis in self.cuts))
        self._groups = list(dict.fromkeys([task.group for task in tasks]))
        rows = {group: row for row, group in enumerate(self._groups)}
        self._layouts = tuple([task.layout._replace(group=rows[task.group]) for task in tasks])
        blanks = [None] * len(self.program.scratch)  # columns that a run fills in
        self.places = np.array(
            [[0 if name is None else at[name] for name in (*task.names, *blanks)] for task, at in members]
        )
        self.constants = np.array([task.constants for task in tasks], np.float64)

        # Each scratch slot is one vector, in which the tasks' arrays follow one another.
        self.shapes: dict[Slot, list[Shape]] = {}
        self.starts: dict[Slot, list[int]] = {}
        self.scratch: list[tuple[Slot, int, str]] = []  # with its length and its device
        self.offsets = np.zeros((len(tasks), len(self.program.scratch)), np.int64)
        for column, slot in enumerate(self.program.scratch):
            shapes = [() if slot.extent == TENSOR else shape_at(slot.extent, t.layout.visited) for t in tasks]
            starts = list(itertools.accumulate(map(math.prod, shapes), initial=0))
            self.shapes[slot], self.starts[slot] = shapes, starts
            device = adapter.wide_device(self.device) if slot.dtype == "float64" else self.device
            self.scratch.append((slot, starts[-1], device))
            self.offsets[:, column] = np.multiply(starts[:-1], ITEMSIZE[slot.dtype])

        # By stream, since a table on a device serves one. A job leaves while it runs, so no threads share it.
        description = (adapter, self.program, self.backend, self.device, self._layouts)
        self._jobs = {} if lasting else shared_jobs(*description)
        stream = self._stream() if self.backend == "triton" else 0
        if self.program.sweeps and stream is not None and stream not in self._jobs:
            self._jobs[stream] = self.build()

    def _stream(self) -> int | None:
        """The stream that work would go to now, or None while a CUDA graph is capturing."""
        with self.adapter.queue(self.device) as queue:
            return None if queue.capturing else queue.stream

    def build(self) -> Job:
        """A new job. The program is compiled if it has not been."""
        if self.backend == "offload":
            return OffloadedJob(self.program, self._layouts, self.adapter)
        return backends.build(self.backend, self.program, self._layouts, self.adapter, self.device)

    def stages(
        self, memory: "BatchMemory", numbers: Numbers, terms: Terms, before_write: Callable[[], None] | None
    ) -> Iterator[Combine]:
        """Runs the program, and pauses wherever it needs the reductions of other ranks."""
        program, stream = self.program, self._stream() if self.backend == "triton" else 0
        job: Any = (self._jobs.pop(stream, None) or self.build()) if program.sweeps else None
        calls: Any = LibraryCalls(self, memory, numbers) if program.calls else None
        arguments = []
        for group in self._groups:
            arguments.append(list(map(numbers[group].__getitem__, program.arguments)))
        for phase, writes in self._phases:
            results = calls.compute(phase) if isinstance(phase, list) else []
            if writes and before_write is not None:
                before_write()
            if isinstance(phase, range):
                job.run(phase, memory, arguments)
            elif isinstance(phase, list):
                calls.store(results)
            elif phase.totals:
                for total, slot in phase.totals.items():
                    terms[total, self] = memory.scratch[slot]
            else:
                yield phase
        if stream is not None and job is not None:  # else a CUDA graph owns its table
            self._jobs[stream] = job


class BatchMemory:
    """Where a batch's arrays are for one run. It implements `backends.work.Memory`.

    Args:
        spare: Full-size scratch that earlier batches of the run have finished with. Reusing it saves its
            page faults.
    """

    def __init__(self, batch: Batch, arrays: Arrays, spare: dict[Any, Any]) -> None:
        self.batch = batch
        self._values, addresses = arrays
        self._described: dict[int, Any] = {}
        self.addresses, self.constants = addresses[batch.places], batch.constants
        self.scratch: dict[Slot, Any] = {}
        bases = []
        for slot, length, device in batch.scratch:
            room, vector, address = spare.get((slot, device), (-1, None, 0))
            if room < length:
                vector, address = batch.adapter.empty(length, slot.dtype, device)
                if slot.extent == ELEMENT:
                    spare[slot, device] = length, vector, address
            self.scratch[slot] = vector
            bases.append(address)
        if bases and batch.backend != "eager":  # which uses no address, and may be given any number for one
            self.addresses[:, -len(bases) :] = batch.offsets + bases

    def _given(self, task: int, column: int) -> Any:
        place = int(self.batch.places[task, column])
        if place not in self._described:
            self._described[place] = self.batch.adapter.describe(self._values[place], "", write=False).array
        return self._described[place]

    def indices(self, task: int) -> Any:
        return self._given(task, len(self.batch.program.slots))

    def array(self, task: int, slot: Slot) -> Any:
        batch = self.batch
        if slot in self.scratch:
            starts = batch.starts[slot]
            return self.scratch[slot][starts[task] : starts[task + 1]].reshape(batch.shapes[slot][task])
        array, order = self._given(task, batch.program.slots.index(slot)), batch.tasks[task].order
        if slot.extent == TENSOR:
            return array[(*[0] * array.ndim, ...)]
        if order == tuple(range(len(order))):
            return array
        padded = array[(None,) * (len(order) - array.ndim)]
        return batch.adapter.xp.moveaxis(padded, order, tuple(range(len(order))))

    def stack(self, tasks: list[int], slot: Slot) -> Any:
        """Some tasks' scratch as one view with an axis in front, or None unless it lies that way."""
        first, stop = tasks[0], tasks[-1] + 1
        shapes = set(self.batch.shapes[slot][first:stop]) if slot in self.scratch else set()
        if len(shapes) != 1 or stop - first != len(tasks) or self.batch.cuts:
            return None
        starts = self.batch.starts[slot]
        return self.scratch[slot][starts[first] : starts[stop]].reshape((len(tasks), *shapes.pop()))


def _parts(adapter: Adapter, members: list[tuple[Task, Places]]) -> list[list[tuple[Task, Places]]]:
    """Cuts tasks of one kind into batches whose scratch is bounded. Every rank cuts them alike."""
    first, _ = members[0]
    if first.program.calls:  # so that matrices of one shape meet
        members = sorted(members, key=lambda member: (-math.prod(member[0].whole), member[0].whole))
    elif first.cuts or not any(slot.extent == ELEMENT for slot in first.program.scratch):
        return [members]
    ranks = math.prod(adapter.world_size(group) for group, _ in first.cuts)
    most = ranks * (MOST_SCRATCH_ON_CPU if first.device == "cpu" else MOST_SCRATCH_ON_DEVICE)
    parts: list[list[tuple[Task, Places]]] = [[]]
    filled = 0
    for task, places in members:
        if len(parts[-1]) % ranks == 0 and parts[-1] and filled + math.prod(task.whole) > most:
            parts.append([])
            filled = 0
        parts[-1].append((task, places))
        filled += math.prod(task.whole)
    return parts


def batches_of(adapter: Adapter, members: Iterable[tuple[Task, Places]], lasting: bool) -> list[Batch]:
    """The batches, in the order of their first members, so that ranks agree on it."""
    kinds: dict[Any, list[tuple[Task, Places]]] = defaultdict(list)
    for task, places in members:
        kinds[task.kind].append((task, places))
    batches = [Batch(adapter, part, lasting) for own in kinds.values() for part in _parts(adapter, own)]
    loads: dict[Cuts, dict[tuple[int, ...], int]] = defaultdict(dict)
    for batch in batches:
        if batch.cuts and batch.program.calls:
            batch.owners = Owners(adapter, batch.tasks, loads[batch.cuts])
    return batches


def _combine(waiting: Sequence[tuple[BatchMemory, Combine]], all_reduce: AllReduce | None) -> None:
    """Completes reductions across ranks. Those of one kind travel together, whichever batch they are from."""
    adapter, kinds = waiting[0][0].batch.adapter, defaultdict(list)
    for memory, stage in waiting:
        for slot, reduction in stage.reductions.items():
            if groups := tuple(group for group, axis in memory.batch.cuts if axis in stage.axes[slot]):
                op = "max" if reduction.op == "max" else "sum"
                kinds[op, groups, memory.batch.device].append(memory.scratch[slot])
    for (op, groups, _), vectors in kinds.items():
        combined = (all_reduce or adapter.all_reduce)(adapter.xp.concatenate(vectors), op, groups)
        for vector in vectors:
            vector[...], combined = combined[: len(vector)], combined[len(vector) :]


def run(
    batches: Iterable[Batch],
    arrays: Arrays,
    numbers: Numbers,
    all_reduce: AllReduce | None = None,
    before_write: Callable[[], None] | None = None,
) -> Terms:
    """Runs every stage of some batches, and returns what they add to sums over the step.

    Args:
        before_write: Called before each stage that writes the given arrays.
    """
    terms: Terms = {}
    spare: dict[Any, Any] = {}
    paused = []
    for batch in batches:
        # Shards wait for one another's reductions, unless their scratch is too large to keep that long.
        waits = batch.cuts and not batch.program.calls
        memory = BatchMemory(batch, arrays, {} if waits else spare)
        stages = batch.stages(memory, numbers, terms, before_write)
        for stage in stages:
            if waits:
                paused.append((stages, memory, stage))
                break
            _combine([(memory, stage)], all_reduce)
    while paused:
        _combine([(memory, stage) for _, memory, stage in paused], all_reduce)
        paused = [(stages, memory, later) for stages, memory, _ in paused if (later := next(stages, None))]
    return terms


def placed(buffers: Sequence[Mapping[str, Buffer]], arrays: Arrays) -> tuple[list[Places], Arrays]:
    """The places of several tasks' buffers, and some arrays with theirs appended."""
    values, addresses = arrays
    numbers = itertools.count(len(values))
    found = [buffer for own in buffers for buffer in own.values()]
    addresses = np.concatenate([addresses, np.array([buffer.address for buffer in found], np.int64)])
    return [dict(zip(own, numbers)) for own in buffers], (values + [b.array for b in found], addresses)


class Launch:
    """Some tasks in batches, for work outside a step's plan.

    Attributes:
        arrays: The tasks' arrays, in the order of their buffers. A run may be given others like them.
            Nothing else here holds any, so delete these to keep the launch without them.
    """

    def __init__(self, adapter: Adapter, tasks: Sequence[Task], lasting: bool = False) -> None:
        places, self.arrays = placed([task.buffers for task in tasks], ([], np.zeros(0, np.int64)))
        self._adapter, self._differentiable = adapter, any(task.differentiable for task in tasks)
        self._batches = batches_of(adapter, zip(tasks, places), lasting)
        for task in tasks:
            task.drop_arrays()

    def run(
        self, numbers: Numbers = ({},), all_reduce: AllReduce | None = None, arrays: Arrays | None = None
    ) -> None:
        with self._adapter.recording(self._differentiable):
            run(self._batches, arrays or self.arrays, numbers, all_reduce)
