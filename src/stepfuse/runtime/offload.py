"""Runs an update on the host for parameters that live elsewhere, through two buckets of bounded size.

Buckets are runs of the CPU back end's own chunks, so the result has the same bits as without offloading.
While one bucket is computed, the next is fetched and the previous one is sent back.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from stepfuse.backends.llvm.driver import CHUNK
from stepfuse.backends.llvm.job import LlvmJob
from stepfuse.backends.table import LINE_COUNT, PITCH, WIDTH
from stepfuse.backends.work import ArgumentRows, Buffer, Task
from stepfuse.lang.dtypes import ITEMSIZE
from stepfuse.lang.graph import Slot
from stepfuse.lang.program import Program
from stepfuse.runtime.adapter import Adapter, Courier

BUCKET = 32 * CHUNK  # elements
_REMOTE = ("param", "grad")


class _Piece(NamedTuple):
    task: int
    start: int  # in the order in which the task's elements are visited
    stop: int
    offset: int  # in the bucket


class Buckets:
    """The host memory and copy streams that one optimizer reuses at every step."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._couriers: dict[str, Courier] = {}
        self._arrays: dict[tuple[str, Slot, int], Buffer] = {}

    def courier(self, device: str) -> Courier:
        if device not in self._couriers:
            self._couriers[device] = self._adapter.courier(device)
        return self._couriers[device]

    def buffer(self, device: str, slot: Slot, turn: int, count: int) -> Buffer:
        key = (device, slot, turn % 2)
        if key not in self._arrays or self._arrays[key].size < count:
            array = self.courier(device).host_array(count, slot.dtype)
            self._arrays[key] = self._adapter.describe(array, "bucket")
        return self._arrays[key]

    def job(self, backend: str, program: Program, tasks: Sequence[Task], adapter: Adapter) -> OffloadedJob:
        return OffloadedJob(program, tasks, adapter, self)


def _dense(adapter: Adapter, task: Task) -> Task:
    """The task with a sparse gradient written out, since buckets are cut from dense memory."""
    if task.rows is None:
        return task
    values, dims = task.buffers["grad"], task.rows.dims
    dense = adapter.zeros((math.prod(task.shape[:dims]), *task.shape[dims:]), values.dtype, values.device)
    dense[task.rows.indices.array] = values.array
    grad = adapter.describe(dense.reshape(task.shape), "gradient")
    return replace(task, buffers={**task.buffers, "grad": grad}, rows=None)


def _on_host(task: Task, axes: tuple[int, ...]) -> Task:
    """The task with its remote arrays as flat host memory, whose address each bucket will set."""
    sizes = [task.shape[axis] for axis in axes]
    strides = tuple(math.prod(sizes[axes.index(axis) + 1 :]) for axis in range(len(axes)))
    flat = {name: task.buffers[name]._replace(address=0, strides=strides, device="cpu") for name in _REMOTE}
    return replace(task, buffers={**task.buffers, **flat})


class OffloadedJob:
    """A CPU job whose parameters and gradients pass through buckets."""

    def __init__(self, program: Program, tasks: Sequence[Task], adapter: Adapter, buckets: Buckets) -> None:
        self._adapter, self._buckets = adapter, buckets
        self._tasks = [_dense(adapter, task) for task in tasks]
        self._axes = [task.axes(program) for task in self._tasks]
        self._device = tasks[0].lead.device
        self._job = LlvmJob(program, list(map(_on_host, self._tasks, self._axes)), adapter)
        self.program, self.totals = self._job.program, self._job.totals
        self._cuts = self._cut()
        self._size = max(pieces[-1].offset + pieces[-1].stop - pieces[-1].start for _, pieces in self._cuts)

    def _cut(self) -> list[tuple[range, list[_Piece]]]:
        table = self._job.table
        cuts: list[tuple[range, list[_Piece]]] = []
        first, filled = 0, 0
        pieces: list[_Piece] = []
        for chunk, (task, position) in enumerate(table.chunks.tolist()):
            width, pitch, lines = table.words[task, [WIDTH, PITCH, LINE_COUNT]].tolist()
            ends = (position, min(position + CHUNK, lines * pitch))
            start, stop = (end // pitch * width + min(end % pitch, width) for end in ends)
            if filled + stop - start > BUCKET:
                cuts.append((range(first, chunk), pieces))
                first, filled, pieces = chunk, 0, []
            if pieces and pieces[-1].task == task:
                pieces[-1] = pieces[-1]._replace(stop=stop)
            else:
                pieces.append(_Piece(task, start, stop, filled))
            filled += stop - start
        return [*cuts, (range(first, len(table.chunks)), pieces)]

    def _ordered(self, task: int, name: str) -> Any:
        axes = self._axes[task]
        return self._adapter.xp.moveaxis(self._tasks[task].buffers[name].array, axes, tuple(range(len(axes))))

    def _pairs(self, turn: int, slot: Slot) -> list[tuple[Any, Any]]:
        """Matching (host, remote) views for one bucket."""
        bucket = self._buckets.buffer(self._device, slot, turn, self._size).array
        pairs = []
        for piece in self._cuts[turn][1]:
            offset = piece.offset
            for remote in _views(self._ordered(piece.task, slot.name), piece.start, piece.stop):
                count = math.prod(remote.shape)
                pairs.append((bucket[offset : offset + count].reshape(remote.shape), remote))
                offset += count
        return pairs

    def run(self, index: int, arguments: ArgumentRows) -> None:
        job, stage, courier = self._job, self.program.passes[index], self._buckets.courier(self._device)
        staged = [slot for slot in stage.slots if slot.name in _REMOTE]

        def fetch(turn: int) -> Any:
            return courier.send(
                [pair for slot in staged if slot in stage.reads for pair in self._pairs(turn, slot)]
            )

        job.begin(arguments)
        ticket = fetch(0)
        job.sweep(index, range(len(self._tasks)), range(0))
        for turn, (chunks, pieces) in enumerate(self._cuts):
            courier.wait(ticket)
            if turn + 1 < len(self._cuts):
                ticket = fetch(turn + 1)
            for slot in staged:
                base = self._buckets.buffer(self._device, slot, turn, self._size).address
                for piece in pieces:
                    address = base + (piece.offset - piece.start) * ITEMSIZE[slot.dtype]
                    job.table.words[piece.task, job.table.columns.address[slot]] = address
            job.sweep(index, range(0), chunks)
            courier.send(
                [pair[::-1] for slot in staged if slot in stage.stores for pair in self._pairs(turn, slot)]
            )
        courier.finish()
        job.fold(index, range(len(self._tasks)), range(len(job.table.chunks)))

    def repoint(self, name: str, addresses: np.ndarray, active: np.ndarray) -> None:
        raise AssertionError("offloaded jobs are not kept between steps")


def _views(array: Any, start: int, stop: int) -> list[Any]:
    """Views that hold the elements from `start` to `stop` in row-major order, whatever the strides."""
    if start >= stop:
        return []
    if stop - start == math.prod(array.shape):
        return [array]
    inner = math.prod(array.shape[1:])
    first, last = -(-start // inner), stop // inner
    if first > last:
        return _views(array[last], start - last * inner, stop - last * inner)
    head = _views(array[first - 1], start % inner, inner) if start % inner else []
    tail = _views(array[last], 0, stop % inner) if stop % inner else []
    return [*head, *([array[first:last]] if last > first else []), *tail]
