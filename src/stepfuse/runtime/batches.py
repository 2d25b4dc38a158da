"""A batch is a prepared launch: one program over tasks of known layouts, at any addresses."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from stepfuse import backends
from stepfuse.backends.work import Job
from stepfuse.compiler.program import Program
from stepfuse.compiler.stages import Call, Combine, Sweep
from stepfuse.ir.dtypes import ITEMSIZE
from stepfuse.ir.extents import ELEMENT, TENSOR, shape_at
from stepfuse.ir.graph import Slot
from stepfuse.runtime.adapter import Adapter
from stepfuse.runtime.offload import OffloadedJob
from stepfuse.runtime.tasks import Cuts, Entry

# Tasks that need full-size scratch share a batch up to this many elements, and later batches reuse the
# memory. A CPU wants it in cache. A GPU wants few launches, and stacks of matrices that fill it.
MOST_SCRATCH_ON_CPU, MOST_SCRATCH_ON_DEVICE = 1 << 22, 1 << 25

# A task's entry, and for each of its buffers the place of the array in a run's `Arrays`.
Placed = tuple[Entry, Mapping[str, int]]
# The arrays of one run, and their addresses.
Arrays = tuple[list[Any], np.ndarray]


@functools.lru_cache(maxsize=1024)
def shared_jobs(*description: Any) -> dict[int, Job]:
    """Where batches that last for one run leave their jobs for the next one like them."""
    return {}


@functools.lru_cache(maxsize=2048)
def _phases(program: Program, cut_axes: frozenset[int]) -> list[tuple[range | list[Call] | Combine, bool]]:
    """The stages that have work to do, each with whether it writes the caller's memory.

    Neighbouring sweeps go together, and so do neighbouring calls.
    """
    phases: list[tuple[Any, bool]] = []
    for kind, run in itertools.groupby(program.stages, type):
        stages: list[Any] = list(run)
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


class Batch:
    """Tasks with one program, back end, device and sharding. It holds neither arrays nor addresses.

    Args:
        lasting: It will run again and again. It then has jobs of its own, which remember its addresses.
    """

    def __init__(self, adapter: Adapter, members: Sequence[Placed], lasting: bool) -> None:
        self.adapter = adapter
        self.entries = entries = [entry for entry, _ in members]
        self.program, self.backend, self.device, self.cuts = entries[0].kind
        self.phases = _phases(self.program, frozenset(axis for _, axis in self.cuts))
        self.groups = list(dict.fromkeys(entry.layout.group for entry in entries))
        rows = {group: row for row, group in enumerate(self.groups)}
        self.layouts = tuple([entry.layout._replace(group=rows[entry.layout.group]) for entry in entries])
        # By stream, since a table on a device serves one. A job leaves while it runs, so no threads share it.
        self.jobs = {} if lasting else shared_jobs(adapter, *entries[0].kind[:3], self.layouts)
        blanks = [None] * len(self.program.scratch)  # columns that a run fills in
        self.places = np.array(
            [[0 if name is None else at[name] for name in (*entry.names, *blanks)] for entry, at in members]
        )
        self.constants = np.array([entry.constants for entry in entries], np.float64)
        self.owners: list[tuple[int, ...]] = []  # for library calls on shards, each task's rank in each group

        # Each scratch slot is one vector, in which the tasks' arrays follow one another.
        self.shapes: dict[Slot, list[tuple[int, ...]]] = {}
        self.starts: dict[Slot, list[int]] = {}
        self.scratch: list[tuple[Slot, int, str]] = []  # with its length and its device
        self.offsets = np.zeros((len(entries), len(self.program.scratch)), np.int64)
        for column, slot in enumerate(self.program.scratch):
            shapes = [() if slot.extent == TENSOR else shape_at(slot.extent, x.visited) for x in self.layouts]
            starts = list(itertools.accumulate(map(math.prod, shapes), initial=0))
            self.shapes[slot], self.starts[slot] = shapes, starts
            device = adapter.wide_device(self.device) if slot.dtype == "float64" else self.device
            self.scratch.append((slot, starts[-1], device))
            self.offsets[:, column] = np.multiply(starts[:-1], ITEMSIZE[slot.dtype])

    def stream(self) -> int | None:
        """The stream that work would go to now, or None while a CUDA graph is capturing."""
        if self.backend != "triton":
            return 0
        with self.adapter.queue(self.device) as queue:
            return None if queue.capturing else queue.stream

    def build(self) -> Job:
        """A new job. The program is compiled if it has not been."""
        if self.backend == "offload":
            return OffloadedJob(self.program, self.layouts, self.adapter)
        return backends.build(self.backend, self.program, self.layouts, self.adapter, self.device)

    def prepare(self) -> None:
        """Builds the job ahead of its run, so that a failure to compile comes before anything is written."""
        stream = self.stream()
        if self.program.sweeps and stream is not None and stream not in self.jobs:
            self.jobs[stream] = self.build()


def _parts(adapter: Adapter, members: list[Placed]) -> list[list[Placed]]:
    """Cuts tasks of one kind into batches whose scratch is bounded. Every rank cuts them alike."""
    program, _, device, cuts = members[0][0].kind
    is_large = any(slot.extent == ELEMENT for slot in program.scratch)
    if not (program.calls or (is_large and not cuts)):
        return [members]
    if program.calls:  # so that matrices of one shape meet
        members = sorted(members, key=lambda member: (-math.prod(member[0].whole), member[0].whole))
    ranks = math.prod(adapter.world_size(group) for group, _ in cuts)
    most = ranks * (MOST_SCRATCH_ON_CPU if device == "cpu" else MOST_SCRATCH_ON_DEVICE)
    parts: list[list[Placed]] = [[]]
    filled = 0
    for member in members:
        size = math.prod(member[0].whole)
        if len(parts[-1]) % ranks == 0 and parts[-1] and filled + size > most:
            parts.append([])
            filled = 0
        parts[-1].append(member)
        filled += size
    return parts


def _choose_owners(batch: Batch, loads: dict[tuple[int, ...], int]) -> None:
    """Gives each task to the rank that has the least to do, in this batch and then in all."""
    ranks = list(itertools.product(*(range(batch.adapter.world_size(group)) for group, _ in batch.cuts)))
    here = dict.fromkeys(ranks, 0)
    for entry in batch.entries:
        owner = min(ranks, key=lambda rank: (here[rank], loads.get(rank, 0)))
        cost = 1 + math.prod(entry.whole) * min(entry.whole, default=1)  # as for a matrix product
        here[owner] += cost
        loads[owner] = loads.get(owner, 0) + cost
        batch.owners.append(owner)


def batches_of(adapter: Adapter, members: Iterable[Placed], lasting: bool = False) -> list[Batch]:
    """The batches, in the order of their first members, so that ranks agree on it."""
    kinds: dict[Any, list[Placed]] = defaultdict(list)
    for member in members:
        kinds[member[0].kind].append(member)
    batches = [Batch(adapter, part, lasting) for own in kinds.values() for part in _parts(adapter, own)]
    loads: dict[Cuts, dict[tuple[int, ...], int]] = defaultdict(dict)
    for batch in batches:
        if batch.cuts and batch.program.calls:
            _choose_owners(batch, loads[batch.cuts])
    return batches


class BatchMemory:
    """Where a batch's arrays are for one run. It implements `backends.work.Memory`.

    Args:
        spare: Full-size scratch that earlier batches of the run have finished with. Reusing it saves its
            page faults.
    """

    def __init__(self, batch: Batch, arrays: Arrays, spare: dict[Any, Any]) -> None:
        self._adapter, self._batch = batch.adapter, batch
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
        place = int(self._batch.places[task, column])
        if place not in self._described:
            self._described[place] = self._adapter.describe(self._values[place], "", write=False).array
        return self._described[place]

    def indices(self, task: int) -> Any:
        return self._given(task, len(self._batch.program.slots))

    def array(self, task: int, slot: Slot) -> Any:
        batch = self._batch
        if slot in self.scratch:
            starts = batch.starts[slot]
            return self.scratch[slot][starts[task] : starts[task + 1]].reshape(batch.shapes[slot][task])
        array, order = self._given(task, batch.program.slots.index(slot)), batch.entries[task].order
        if slot.extent == TENSOR:
            return array[(*[0] * array.ndim, ...)]
        if order == tuple(range(len(order))):
            return array
        padded = array[(None,) * (len(order) - array.ndim)]
        return self._adapter.xp.moveaxis(padded, order, tuple(range(len(order))))

    def stack(self, tasks: list[int], slot: Slot) -> Any:
        """Some tasks' scratch as one view with an axis in front, or None unless it lies that way."""
        first, stop = tasks[0], tasks[-1] + 1
        shapes = set(self._batch.shapes[slot][first:stop]) if slot in self.scratch else set()
        if len(shapes) != 1 or stop - first != len(tasks) or self._batch.cuts:
            return None
        starts = self._batch.starts[slot]
        return self.scratch[slot][starts[first] : starts[stop]].reshape((len(tasks), *shapes.pop()))
