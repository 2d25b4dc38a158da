"""A job's one allocation on its device, and the host's image of the part that the host writes.

| part | holds | written by |
|---|---|---|
| `firsts` | for each sweep, each task's first chunk and then the number of chunks | the host, once |
| `records` | the geometry of each sweep over each layout | the host, once |
| `arrivals` | how many of each task's instances have read its scalars | the kernels, back to zero |
| `table` | the work table, column by column | the host, where it has changed |
| `arguments` | the arguments' kinds, and the values that launches cannot pass | the host, likewise |
| `uniforms` | whether each task runs, then its scalars | a large job's first launch |
"""

from __future__ import annotations

import itertools

import numpy as np

from stepfuse.backends.table import WorkTable
from stepfuse.backends.triton.launch import send
from stepfuse.backends.work import Library, Queue


class Image:
    """Sends the device only what has changed. A job runs on one stream, which keeps those copies in order."""

    def __init__(
        self, library: Library, device: str, table: WorkTable, arguments: int, uniforms: int
    ) -> None:
        self._table, tasks = table, len(table.words)
        arrivals, given = np.zeros(tasks, np.int64), np.zeros(2 * table.groups * arguments, np.int64)
        parts = [table.firsts, table.records, arrivals, table.words.T, given]
        *starts, size = itertools.accumulate([0, *(part.size for part in parts), tasks * (1 + uniforms)])
        self._sent = np.concatenate([part.reshape(-1) for part in parts])
        self._words, address = library.empty(size, "int64", device)
        self.firsts, *self.parts = [address + 8 * start for start in starts]
        self._varying = starts[3] + tasks * table.columns.first_address
        self._is_blank = True

    def update(self, queue: Queue, arguments: np.ndarray) -> None:
        """Brings the device's copy up to date with the table and these arguments."""
        columns = self._table.words.T[self._table.columns.first_address :]
        latest = np.concatenate([columns.reshape(-1), arguments])
        changed = np.flatnonzero(latest != self._sent[self._varying :])
        if self._is_blank:
            span = slice(len(self._sent))
        elif len(changed):
            span = slice(self._varying + int(changed[0]), self._varying + int(changed[-1]) + 1)
        else:
            return
        self._is_blank = True  # until the copy is queued
        self._sent[self._varying :] = latest
        send(queue, self._words[span], self._sent[span])
        self._is_blank = False
