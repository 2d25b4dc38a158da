"""Sorts tasks into batches, each of which is one job, and finds a batch's memory for one run."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stepfuse.ir.dtypes import ITEMSIZE
from stepfuse.ir.extents import ELEMENT, TENSOR, shape_at
from stepfuse.ir.graph import Slot
from stepfuse.runtime.adapter import Adapter
from stepfuse.runtime.tasks import Cuts, Entry, Kind

# Tasks that need full-size scratch share a job up to this many elements. Later jobs reuse the memory.
_MOST_SCRATCH = 1 << 22

# A task's entry, and for each of its buffers the place of the array in a run's `Arrays`.
Placed = tuple[Entry, Mapping[str, int]]


class Arrays(NamedTuple):
    """The arrays of one run, and their addresses."""

    values: list[Any]
    addresses: np.ndarray


class JobKey:
    """All that a job depends on. Its hash is taken once."""

    def __init__(self, *parts: Any) -> None:
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, JobKey) and self._parts == other._parts


class Batch:
    """Tasks of one kind. It holds neither arrays nor addresses, so any run with their layouts can use it."""

    def __init__(self, adapter: Adapter, kind: Kind, members: Sequence[Placed]) -> None:
        self.program, self.backend, self.device, self.cuts = kind
        self.cut_axes = frozenset(axis for _, axis in self.cuts)
        self.entries = entries = [entry for entry, _ in members]
        self.groups = list(dict.fromkeys(entry.layout.group for entry in entries))
        rows = {group: row for row, group in enumerate(self.groups)}
        self.layouts = tuple([entry.layout._replace(group=rows[entry.layout.group]) for entry in entries])
        self.key = JobKey(type(adapter), self.program, self.backend, self.device, self.layouts)
        self.places = np.array(
            [[0 if name is None else places[name] for name in entry.names] for entry, places in members]
        )
        self.constants = np.array([entry.constants for entry in entries], np.float64)
        self.positions = np.array([entry.position for entry in entries], np.int64)
        self.positions_on: dict[str, Any] = {}  # the same, as an array on each device that has needed it
        # Each scratch slot is one vector, in which the tasks' arrays follow one another.
        self.starts = np.zeros((len(entries) + 1, len(self.program.scratch)), np.int64)
        for column, slot in enumerate(self.program.scratch):
            sizes = [math.prod(shape_at(slot.extent, layout.visited)) for layout in self.layouts]
            self.starts[1:, column] = np.cumsum(sizes)
        self.offsets = self.starts[:-1] * [ITEMSIZE[slot.dtype] for slot in self.program.scratch]
        self.lengths = self.starts[-1].tolist()
        self.owners: list[tuple[int, ...]] = []  # for library calls on shards, each task's rank in each group


def _parts(adapter: Adapter, kind: Kind, members: list[Placed]) -> list[list[Placed]]:
    """Cuts a kind's tasks into batches whose scratch is bounded. Every rank cuts them alike."""
    is_large = any(slot.extent == ELEMENT for slot in kind.program.scratch)
    if not (kind.program.calls or (is_large and not kind.cuts)):
        return [members]
    if kind.program.calls:  # so that matrices of one shape meet
        members = sorted(members, key=lambda member: (-math.prod(member[0].whole), member[0].whole))
    ranks = math.prod(adapter.world_size(group) for group, _ in kind.cuts)
    parts: list[list[Placed]] = [[]]
    filled = 0
    for member in members:
        size = math.prod(member[0].whole)
        if len(parts[-1]) % ranks == 0 and parts[-1] and filled + size > _MOST_SCRATCH * ranks:
            parts.append([])
            filled = 0
        parts[-1].append(member)
        filled += size
    return parts


def _choose_owners(adapter: Adapter, batch: Batch, loads: dict[tuple[int, ...], int]) -> None:
    """Gives each task to the rank that has the least to do, in this batch and then in all."""
    ranks = list(itertools.product(*(range(adapter.world_size(group)) for group, _ in batch.cuts)))
    here = dict.fromkeys(ranks, 0)
    for entry in batch.entries:
        owner = min(ranks, key=lambda rank: (here[rank], loads.get(rank, 0)))
        cost = 1 + math.prod(entry.whole) * min(entry.whole, default=1)  # as for a matrix product
        here[owner] += cost
        loads[owner] = loads.get(owner, 0) + cost
        batch.owners.append(owner)


def batches_of(adapter: Adapter, members: Iterable[Placed]) -> list[Batch]:
    """The batches, in the order of their first members, so that ranks agree on it."""
    kinds: dict[Kind, list[Placed]] = defaultdict(list)
    for member in members:
        kinds[member[0].kind].append(member)
    batches = [
        Batch(adapter, kind, part) for kind, own in kinds.items() for part in _parts(adapter, kind, own)
    ]
    loads: dict[Cuts, dict[tuple[int, ...], int]] = defaultdict(dict)
    for batch in batches:
        if batch.cuts and batch.program.calls:
            _choose_owners(adapter, batch, loads[batch.cuts])
    return batches


class BatchMemory:
    """Implements `backends.work.Memory`.

    Args:
        spare: Full-size scratch that earlier batches of the run have finished with. Reusing it saves its
            page faults.
    """

    def __init__(self, adapter: Adapter, batch: Batch, arrays: Arrays, spare: dict[Any, Any]) -> None:
        self._adapter, self._batch, self._values = adapter, batch, arrays.values
        self.addresses, self.constants = arrays.addresses[batch.places], batch.constants
        if not batch.lengths:
            return
        self.scratch: dict[Slot, Any] = {}
        bases = []
        for slot, length in zip(batch.program.scratch, batch.lengths):
            device = adapter.wide_device(batch.device) if slot.dtype == "float64" else batch.device
            found = spare.get((slot, device)) if slot.extent == ELEMENT else None
            if found is None or len(found[0]) < length:
                found = spare[slot, device] = adapter.empty(length, slot.dtype, device)
            self.scratch[slot] = found[0]
            bases.append(found[1])
        self.addresses = np.concatenate([self.addresses, batch.offsets + bases], axis=1)

    @functools.cached_property
    def _described(self) -> dict[int, Any]:
        return {}

    def _given(self, task: int, column: int) -> Any:
        place = int(self._batch.places[task, column])
        if place not in self._described:
            self._described[place] = self._adapter.describe(self._values[place], "", write=False).array
        return self._described[place]

    def indices(self, task: int) -> Any:
        return self._given(task, -1)

    def array(self, task: int, slot: Slot) -> Any:
        batch = self._batch
        if slot in batch.program.scratch:
            start, stop = batch.starts[task : task + 2, batch.program.scratch.index(slot)].tolist()
            shape = () if slot.extent == TENSOR else shape_at(slot.extent, batch.layouts[task].visited)
            return self.scratch[slot][start:stop].reshape(shape)
        array, order = self._given(task, batch.program.slots.index(slot)), batch.entries[task].order
        if slot.extent == TENSOR:
            return array[(*[0] * array.ndim, ...)]
        if order == tuple(range(len(order))):
            return array
        padded = array[(None,) * (len(order) - array.ndim)]
        return self._adapter.xp.moveaxis(padded, order, tuple(range(len(order))))
