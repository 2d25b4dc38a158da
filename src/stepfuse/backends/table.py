"""The work table: one row of 64-bit words per tensor, which a kernel reads in place of arguments.

A tensor is visited as `LINE_COUNT` lines of `WIDTH` elements. There is one line, unless 8-bit blocks or a
lazy gradient make rows matter. Lines are numbered at intervals of `PITCH`, a whole number of vectors, and
chunks are cut from that numbering, so neither a vector nor a block straddles two lines.

After the header come each slot's address, each slot's map, the facts, the totals and the uniforms. The last
three are float64. A map says how an element's index becomes an offset:

| map | offset |
|---|---|
| `FLAT` | the index |
| `PACKED` | the position among the visited elements (a lazy gradient) |
| `m > 0`, `maps[m] = n > 0` | by the n (size, stride) pairs that follow, fastest first |
| `m > 0`, `maps[m] = SPARSE` | by the address of row indices, their count and the row width; others read 0 |
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from stepfuse.backends.work import Task
from stepfuse.lang.graph import Slot
from stepfuse.lang.program import Program
from stepfuse.lang.quantize import row_width

ACTIVE = 0  # set by the host: the tensor takes part in this step
ENABLED = 1  # set with the uniforms: active, and the step is not skipped
GROUP = 2  # the row of arguments
WIDTH = 3
PITCH = 4
LINE_COUNT = 5
LINES = 6  # the address of the indices of the lines to visit, or 0 for all
MAPPED = 7  # some slot has a map in `maps`
_HEADER = 8

FLAT = 0
PACKED = -1
SPARSE = -1


class Columns:
    """Where a program's values lie in a row."""

    def __init__(self, program: Program) -> None:
        count = len(program.slots)
        self.address = {slot: _HEADER + index for index, slot in enumerate(program.slots)}
        self.map = {slot: column + count for slot, column in self.address.items()}
        self.facts = _HEADER + 2 * count
        self.totals = self.facts + len(program.facts)
        self.uniforms = self.totals + len(program.reductions)
        self.count = self.uniforms + max(len(stage.uniforms) for stage in program.passes)


@functools.lru_cache(maxsize=4096)
def strided_map(shape: tuple[int, ...], strides: tuple[int, ...], axes: tuple[int, ...]) -> tuple[int, ...]:
    """Sizes and strides in turn, fastest first, with neighbours merged. Empty for flat memory."""
    pairs: list[int] = []
    for axis in reversed(axes):
        if shape[axis] == 1:
            continue
        if pairs and strides[axis] == pairs[-2] * pairs[-1]:
            pairs[-2] *= shape[axis]
        else:
            pairs += [shape[axis], strides[axis]]
    return () if 0 in shape or pairs[1:] == [1] else tuple(pairs)


class Table:
    """The rows for some tasks, and their chunks: (task, first position) pairs, at least one per task."""

    def __init__(self, program: Program, tasks: Sequence[Task], lanes: int, chunk: int) -> None:
        self.columns = columns = Columns(program)
        self._program = program
        self._lanes = lanes
        self._maps = [0]
        self.words = np.zeros((len(tasks), columns.count), np.int64)
        self.words[:, : columns.facts] = [self._row(task) for task in tasks]
        self.reals = self.words.view(np.float64)
        self.reals[:, columns.facts : columns.totals] = [[t.facts[f] for f in program.facts] for t in tasks]
        self.maps = np.array(self._maps, np.int64)
        self.extents = self.words[:, LINE_COUNT] * self.words[:, PITCH]
        counts = np.maximum(1, -(-self.extents // chunk))
        self.first_chunks = np.cumsum(counts) - counts
        owners = np.repeat(np.arange(len(tasks)), counts)
        self.chunks = np.stack([owners, (np.arange(len(owners)) - self.first_chunks[owners]) * chunk], axis=1)

    def repoint(self, name: str, addresses: np.ndarray, active: np.ndarray) -> None:
        self.words[:, ACTIVE] = active
        for slot, column in self.columns.address.items():
            if slot.name == name:
                self.words[:, column] = addresses

    def rebase(self, tasks: Sequence[Task]) -> None:
        """Takes the addresses of tasks that are laid out as this table's own were."""
        slots = self._program.slots
        addresses = [[task.buffers[slot.name].address for slot in slots] for task in tasks]
        self.words[:, _HEADER : _HEADER + len(slots)] = addresses

    def _row(self, task: Task) -> list[int]:
        width, count, lines = math.prod(task.shape), 1, 0
        if task.rows is not None and task.rows.lazy:
            width = math.prod(task.shape[task.rows.dims :])
            count, lines = task.rows.indices.size, task.rows.indices.address
        elif self._program.blocked and width and row_width(task.shape) % self._lanes:
            count, width = width // row_width(task.shape), row_width(task.shape)
        pitch = max(1, -(-width // self._lanes)) * self._lanes
        axes = task.axes(self._program)
        slots = self._program.slots
        maps = [self._map(task, slot, axes) for slot in slots]
        header = [1, 0, task.group, width, pitch, count if width else 0, lines, max(maps, default=0) > 0]
        return [*header, *(task.buffers[slot.name].address for slot in slots), *maps]

    def _map(self, task: Task, slot: Slot, axes: tuple[int, ...]) -> int:
        if slot.per != "element":
            return FLAT
        if task.rows is not None and slot.name == "grad":
            if task.rows.lazy:
                return PACKED
            indices = task.rows.indices
            record = [SPARSE, indices.address, indices.size, math.prod(task.shape[task.rows.dims :])]
        else:
            pairs = strided_map(task.shape, task.buffers[slot.name].strides, axes)
            if not pairs:
                return FLAT
            record = [len(pairs) // 2, *pairs]
        self._maps += record
        return len(self._maps) - len(record)
