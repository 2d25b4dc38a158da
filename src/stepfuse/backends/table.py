"""The work table: one row of 64-bit words for each task, which a kernel reads in place of arguments."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from stepfuse.backends.geometry import Chunking, Geometry, Header, geometry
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


columns_of = functools.lru_cache(maxsize=1024)(Columns)


class WorkTable:
    """The rows for some tasks, with `spare` more words in each for the back end's own use.

    Attributes:
        headers: For each sweep, the header of each task's geometry.
        records: The geometry of every sweep over every distinct layout.
        firsts: For each sweep, each task's first chunk, and then the number of chunks.
        elements: Likewise, the number of elements before each task.
        partials: How many float64 the reductions need while they run.
    """

    def __init__(self, program: Program, layouts: Sequence[Layout], chunking: Chunking, spare: int) -> None:
        self.columns = columns = columns_of(program)
        self.groups, self.partials = max(layout.group for layout in layouts) + 1, 0
        self.headers: list[list[Header]] = []
        rows = [[layout.group] + [0] * (columns.count + spare - 1) for layout in layouts]
        layouts = [layout._replace(group=0) if layout.group else layout for layout in layouts]
        records: list[int] = []
        firsts, elements = [], []
        for number in range(len(program.sweeps)):
            known: dict[Layout, tuple[int, Geometry]] = {}
            firsts.append(0)
            elements.append(0)
            self.headers.append([])
            for layout, row in zip(layouts, rows):
                if layout not in known:
                    known[layout] = len(records), geometry(program, number, layout, chunking)
                    records += known[layout][1].record
                offset, (header, _, chunks, partials) = known[layout]
                row[columns.geometry[number]], row[columns.partials[number]] = offset, self.partials
                self.partials += partials
                self.headers[-1].append(header)
                firsts.append(firsts[-1] + chunks)
                elements.append(elements[-1] + header.outer * header.lines * header.width)
        self.words, self.records = np.array(rows, np.int64), np.array(records, np.int64)
        self.firsts, self.elements = np.array([firsts, elements], np.int64).reshape(2, -1, len(rows) + 1)
        self.addresses = self.words[:, columns.first_address : columns.constants]
        self.constants = self.words.view(np.float64)[:, columns.constants : columns.count]

    def point(self, memory: Memory) -> None:
        """Takes one run's addresses and constants."""
        self.addresses[...], self.constants[...] = memory.addresses, memory.constants
