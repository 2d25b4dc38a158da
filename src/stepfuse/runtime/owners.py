"""Brings each sharded tensor whole to the one rank that makes its library calls, and the results back.

A tensor is cut once for each process group, as `torch.chunk` cuts. Pieces travel one cut at a time, and all
of a batch's pieces travel together.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from stepfuse.backends.geometry import row_major
from stepfuse.ir.extents import ARRAY, TENSOR, Shape
from stepfuse.ir.graph import Slot
from stepfuse.runtime.adapter import Adapter
from stepfuse.runtime.tasks import Buffer, Task, chunk

Key: TypeAlias = tuple[int, Slot]  # a task's number, and one of its slots
Pieces: TypeAlias = dict[Key, Any]


def _cut(shape: Shape, axis: int | None, rank: int, size: int) -> Shape:
    sizes = list(shape)
    if axis is not None:
        sizes[axis] = len(chunk(shape[axis], rank, size))
    return tuple(sizes)


def require_chunks(adapter: Adapter, buffer: Buffer, name: str) -> None:
    """Refuses a shard that is cut in any other way."""
    assert buffer.shard is not None
    shape, origin = buffer.shard.shape, 0
    for group, axis in buffer.shard.cuts:
        rank, size = adapter.rank(group), adapter.world_size(group)
        origin += chunk(shape[axis], rank, size).start * row_major(buffer.shard.shape)[axis]
        shape = _cut(shape, axis, rank, size)
    if shape != buffer.shape or (buffer.size and origin != buffer.shard.origin):
        raise ValueError(
            f"{name} has a local part of shape {buffer.shape} that is not one of torch.chunk's pieces, so it "
            "cannot be gathered for a library call. Redistribute it to plain Shard placements."
        )


class Owners:
    """Shares out one batch's tasks, and moves their arrays. Every rank makes the same calls, in one order.

    Args:
        loads: The work that earlier batches gave each rank. A task goes to the rank that has the least to
            do in this batch, and then in all.
    """

    def __init__(self, adapter: Adapter, tasks: Sequence[Task], loads: dict[tuple[int, ...], int]) -> None:
        self._adapter, self._tasks, self._device = adapter, tasks, tasks[0].device
        self._groups, self._axes = zip(*tasks[0].cuts)
        self._ranks = tuple(map(adapter.rank, self._groups))
        self._sizes = tuple(map(adapter.world_size, self._groups))
        self._owners: list[tuple[int, ...]] = []  # each task's rank in each group
        here = dict.fromkeys(itertools.product(*map(range, self._sizes)), 0)
        for task in tasks:
            owner = min(here, key=lambda rank: (here[rank], loads.get(rank, 0)))
            cost = 1 + math.prod(task.whole) * min(task.whole, default=1)  # as for a matrix product
            here[owner] += cost
            loads[owner] = loads.get(owner, 0) + cost
            self._owners.append(owner)
        self.own_tasks = [number for number, owner in enumerate(self._owners) if owner == self._ranks]

    def _axis(self, key: Key, level: int) -> int | None:
        """The axis along which one cut divides an array, or None if the ranks hold copies."""
        number, slot = key
        if slot.extent == ARRAY:
            return 0 if level == 0 and self._tasks[number].whole_shape(slot) else None
        return None if self._axes[level] in slot.extent else self._axes[level]

    def _shape(self, key: Key, level: int, rank: int) -> Shape:
        """The shape of a rank's piece after the cuts up to `level`."""
        number, slot = key
        shape = () if slot.extent == TENSOR else self._tasks[number].whole_shape(slot)
        for earlier, own in enumerate((*self._ranks[:level], rank)):
            shape = _cut(shape, self._axis(key, earlier), own, self._sizes[earlier])
        return shape

    def _exchange(self, level: int, sent: list[list[Any]], wanted: list[list[tuple[Key, int]]]) -> list[Any]:
        forms = [[(self._shape(key, level, rank), key[1].dtype) for key, rank in own] for own in wanted]
        return self._adapter.all_to_all(sent, forms, self._groups[level], self._device)

    def gather(self, pieces: Pieces) -> Pieces:
        """From this rank's part of every array, the whole of those that it owns."""
        for level in reversed(range(len(self._groups))):
            ranks, owner = range(self._sizes[level]), {key: self._owners[key[0]][level] for key in pieces}
            cut = [key for key in pieces if self._axis(key, level) is not None]
            mine = [key for key in cut if owner[key] == self._ranks[level]]
            sent = [[pieces[key] for key in cut if owner[key] == rank] for rank in ranks]
            received = self._exchange(level, sent, [[(key, rank) for key in mine] for rank in ranks])
            pieces = {key: piece for key, piece in pieces.items() if owner[key] == self._ranks[level]}
            for key, parts in zip(mine, zip(*received)):
                pieces[key] = self._adapter.xp.concatenate(parts, self._axis(key, level))
        return pieces

    def scatter(self, pieces: Pieces, slots: Sequence[Slot]) -> Pieces:
        """From the whole of the arrays that this rank owns, its part of all of them."""
        owners, ranks = self._owners, self._ranks
        for level, size in enumerate(self._sizes):
            tasks = [t for t, owner in enumerate(owners) if owner[level + 1 :] == ranks[level + 1 :]]
            keys = [[(t, s) for t in tasks if owners[t][level] == r for s in slots] for r in range(size)]
            sent = [[self._piece(pieces, key, level, r) for key in keys[ranks[level]]] for r in range(size)]
            received = self._exchange(level, sent, [[(key, ranks[level]) for key in own] for own in keys])
            pieces = {key: piece for own, parts in zip(keys, received) for key, piece in zip(own, parts)}
        return pieces

    def _piece(self, pieces: Pieces, key: Key, level: int, rank: int) -> Any:
        array, axis = pieces[key], self._axis(key, level)
        if axis is None:
            return array
        span = chunk(array.shape[axis], rank, self._sizes[level])
        return array[(*[slice(None)] * (axis % array.ndim), slice(span.start, span.stop))]

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """An error on the owner becomes one on every rank, where the others would wait for its results."""

        def count(failures: int) -> float:
            own = self._adapter.convert(failures, "float32", self._device)
            return float(self._adapter.all_reduce(own, "sum", self._groups))

        try:
            yield
        except Exception:
            count(1)
            raise
        if count(0):
            raise RuntimeError(
                "A library call of the rule has failed on another rank. See that rank's error."
            )
