"""A job's one allocation on its device, and the host's image of the part that the host writes.

| part | holds | written by |
|---|---|---|
| `table` | the work table up to its facts, column by column | the host |
| `firsts` | each task's first chunk, then the number of chunks | the host |
| `maps` | the table's maps | the host |
| `arguments` | two words for each group and argument | the host |
| `uniforms` | whether each task runs, then its scalars | `prepare` |
| `partials` | each chunk's part of each reduction | `sweep` |
| `totals` | each task's reductions | `fold` |
"""

from __future__ import annotations

import itertools

import numpy as np

from stepfuse.backends.table import Table
from stepfuse.backends.triton.launch import send
from stepfuse.backends.work import Queue
from stepfuse.lang.program import Program


class Memory:
    """Sends the image only when it has changed, or when a CUDA graph may have changed the device's copy."""

    def __init__(self, queue: Queue, program: Program, table: Table, groups: int) -> None:
        self._tasks = tasks = len(table.words)
        parts = [
            table.words[:, : table.columns.totals].T.reshape(-1),
            np.append(table.first_chunks, len(table.chunks)),
            table.maps,
            np.zeros(2 * groups * len(program.arguments), np.int64),
        ]
        scratch = [
            tasks * (1 + max(len(stage.uniforms) for stage in program.passes)),
            len(table.chunks) * max(len(stage.reductions) for stage in program.passes),
            tasks * len(program.reductions),
        ]
        *starts, size = itertools.accumulate([0, *map(len, parts), *scratch])
        self._image = np.concatenate(parts)
        self._words = queue.allocate(size)
        self.totals = self._words[starts[-1] :]
        address = queue.locate(self._words).address
        self.parameters = (*(address + 8 * start for start in starts), tasks)  # as `operators.SIGNATURE`

        self._arguments = range(starts[3], len(self._image))
        self._varying = {self._arguments}
        self._stale_from = 0
        self._streams = {queue.stream}
        # Memory from a graph's pool may be reused by whatever replays before this job does.
        self._borrowed = queue.capturing
        self._resident = False  # the device holds all that never varies
        self._captured = False

    def set_column(self, column: int, values: np.ndarray) -> None:
        self._set(range(column * self._tasks, (column + 1) * self._tasks), values)

    def set_arguments(self, words: np.ndarray) -> None:
        self._set(self._arguments, words)

    def _set(self, span: range, values: np.ndarray) -> None:
        self._varying.add(span)
        held = self._image[span.start : span.stop]
        if (held != values).any():
            held[:] = values
            self._stale_from = min(self._stale_from, span.start)

    def flush(self, queue: Queue, first_pass: bool) -> None:
        """Brings the device's copy up to date, in stream order."""
        end = len(self._image)
        if queue.stream not in self._streams:
            self._streams.add(queue.stream)
            queue.share(self._words)
        self._captured |= queue.capturing
        # Replays and plain steps take turns unseen, so after a capture each must write what it relies on.
        if self._captured and first_pass:
            partial = queue.capturing and self._resident
            spans = sorted(self._varying, key=lambda span: span.start) if partial else [range(end)]
        else:
            spans = [range(self._stale_from, end)]
        for span in filter(None, spans):
            send(queue, self._words[span.start : span.stop], self._image[span.start : span.stop])
        self._stale_from = end
        self._resident |= not (queue.capturing or self._borrowed)
