"""The work table: one row of 64-bit words for each task, which a kernel reads in place of arguments."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from stepfuse.backends import geometry
from stepfuse.backends.work import Layout, Memory
from stepfuse.compiler.program import Program

GROUP = 0  # the task's row of arguments


class Columns:
    """Where a program's values lie in a row.

    Attributes:
        geometry: For each sweep, the offset of the task's record among the table's `records`.
        partials: For each sweep, the offset of the task's partials.
        address: For each slot. `indices` is that of a sparse array's named rows.
        constants: The first of the per-tensor constants, which are float64.
    """

    def __init__(self, program: Program) -> None:
        count = len(program.sweeps)
        self.geometry, self.partials = range(1, 1 + count), range(1 + count, 1 + 2 * count)
        self.first_address = self.partials.stop
        self.indices = self.first_address + len(program.slots)
        self.address = dict(zip(program.slots, itertools.count(self.first_address)))
        self.address.update(zip(program.scratch, itertools.count(self.indices + 1)))
        self.constants = self.indices + 1 + len(program.scratch)
        self.count = self.constants + len(program.constants)


class WorkTable:
    """The rows for some tasks, with `spare` more words in each for the back end's own use.

    Attributes:
        records: The geometry of every sweep over every distinct layout.
        firsts: For each sweep, each task's first chunk, and then the number of chunks.
        elements: Likewise, the number of elements before each task.
        partials: How many float64 the reductions need while they run.
    """

    def __init__(
        self, program: Program, layouts: Sequence[Layout], chunking: geometry.Chunking, spare: int = 0
    ) -> None:
        self.columns = columns = Columns(program)
        kinds = {layout: kind for kind, layout in enumerate(dict.fromkeys(layouts))}
        records: list[int] = []
        found = np.zeros((len(kinds), len(program.sweeps), 4), np.int64)
        for layout, kind in kinds.items():
            for number in range(len(program.sweeps)):
                record, chunks, partials = geometry.geometry(
                    program, number, layout._replace(group=0), chunking
                )
                elements = record[geometry.OUTER] * record[geometry.LINES] * record[geometry.WIDTH]
                found[kind, number] = len(records), chunks, elements, partials
                records += record
        self.records = np.array(records, np.int64)
        offsets, *counts, sizes = found[[kinds[layout] for layout in layouts]].T
        self.firsts, self.elements = totals = np.zeros((2, len(program.sweeps), len(layouts) + 1), np.int64)
        np.cumsum(counts, axis=2, out=totals[:, :, 1:])
        self.partials = int(sizes.sum())

        self.words = np.zeros((len(layouts), columns.count + spare), np.int64)
        self.words[:, GROUP] = [layout.group for layout in layouts]
        self.words[:, columns.geometry] = offsets.T
        self.words[:, columns.partials] = (np.cumsum(sizes).reshape(sizes.shape) - sizes).T
        self.groups = int(self.words[:, GROUP].max()) + 1
        self.addresses = self.words[:, columns.first_address : columns.constants]
        self.constants = self.words.view(np.float64)[:, columns.constants : columns.count]

    def point(self, memory: Memory) -> None:
        """Takes one run's addresses and constants."""
        self.addresses[...] = memory.addresses
        self.constants[...] = memory.constants

    def header(self, sweep: int, word: int) -> np.ndarray:
        """One word of each task's record."""
        return self.records[self.words[:, self.columns.geometry[sweep]] + word]
