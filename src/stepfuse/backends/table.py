"""The work table: one row of 64-bit words for each task, which a kernel reads in place of arguments."""

import itertools
from collections.abc import Sequence

import numpy as np

from stepfuse.backends.geometry import Chunking, geometry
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
        headers: For each sweep, the header of each task's geometry.
        records: The geometry of every sweep over every distinct layout.
        firsts: For each sweep, each task's first chunk, and then the number of chunks.
        elements: Likewise, the number of elements before each task.
        partials: How many float64 the reductions need while they run.
    """

    def __init__(self, program: Program, layouts: Sequence[Layout], chunking: Chunking, spare: int) -> None:
        self.columns = columns = Columns(program)
        self.words = np.zeros((len(layouts), columns.count + spare), np.int64)
        self.words[:, GROUP] = groups = [layout.group for layout in layouts]
        self.groups, self.partials, self.headers = max(groups) + 1, 0, []
        distinct: dict[Layout, int] = {}
        kinds = [distinct.setdefault(layout._replace(group=0), len(distinct)) for layout in layouts]
        records, firsts, elements = list[int](), [], []
        for number in range(len(program.sweeps)):
            found = [geometry(program, number, layout, chunking) for layout in distinct]
            offsets = list(itertools.accumulate((len(own.record) for own in found), initial=len(records)))
            records += [word for own in found for word in own.record]
            headers, _, chunks, partials = zip(*[found[kind] for kind in kinds])
            *starts, self.partials = itertools.accumulate(partials, initial=self.partials)
            self.words[:, columns.geometry[number]] = [offsets[kind] for kind in kinds]
            self.words[:, columns.partials[number]] = starts
            self.headers.append(headers)
            firsts.append([0, *itertools.accumulate(chunks)])
            elements.append([0, *itertools.accumulate(own.outer * own.lines * own.width for own in headers)])
        self.records, self.firsts, self.elements = (
            np.array(x, np.int64) for x in (records, firsts, elements)
        )
        self.addresses = self.words[:, columns.first_address : columns.constants]
        self.constants = self.words.view(np.float64)[:, columns.constants : columns.count]

    def point(self, memory: Memory) -> None:
        """Takes one run's addresses and constants."""
        self.addresses[...], self.constants[...] = memory.addresses, memory.constants
