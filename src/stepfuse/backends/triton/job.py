"""Binds a program's kernels to a work table on a device, and launches its sweeps. Nothing here waits.

A job has one allocation on its device, and runs on one stream, which keeps the copies to it in order.

| part | holds | written by |
|---|---|---|
| `table` | the work table | the host, when it or the next part has changed |
| `arguments` | the arguments' kinds, and the values that launches cannot pass | likewise |
| `records` | the geometry of each sweep over each layout | the host, once |
| `firsts` | for each sweep, each task's first chunk and then the number of chunks | likewise |
| `uniforms` | whether each task runs, then its scalars | a large job's first launch |
"""

import array
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from stepfuse.backends.table import WorkTable
from stepfuse.backends.triton import tasks
from stepfuse.backends.triton.launch import Launcher, launcher, send
from stepfuse.backends.triton.sweep import chunking, lowered, sources
from stepfuse.backends.work import ArgumentRows, Layout, Library, Memory, Queue
from stepfuse.compiler.program import Program

_NUMBERS = (float, int, np.generic)
# Beyond this, a launch for the scalars costs less than computing them in float64 for every chunk.
MOST_CHUNKS_IN_ONE = 2048
_TOTALS_PER_SHARE, _MOST_SHARES = 256, 256  # how a task's fold along axes is spread over instances


class TritonJob:
    """Implements `work.Job` on a GPU, or in Triton's interpreter."""

    def __init__(self, program: Program, layouts: Sequence[Layout], library: Library, device: str) -> None:
        self._library, self._device = library, device
        self._table = table = WorkTable(program, layouts, chunking, spare=1)
        arguments = len(program.arguments)
        sizes = [table.words.size, 2 * table.groups * arguments, table.records.size, table.firsts.size]
        uniforms = len(layouts) * (1 + max(len(sweep.uniforms) for sweep in lowered(program)))
        self._words, address = library.empty(sum(sizes) + uniforms, "int64", device)
        self._parts = [address + 8 * start for start in itertools.accumulate(sizes, initial=0)]
        self._firsts = self._parts.pop(3)  # each sweep is given its own row of these
        self._passed = arguments * min(table.groups, tasks.passed_groups(program))
        self._sent: object = None  # all that the device's copy was last made from
        with library.queue(device):
            self._launches = [self._launches_of(program, number) for number in range(len(program.sweeps))]

    def _launches_of(self, program: Program, number: int) -> list[tuple[Launcher, int, int]]:
        """Each launch of one sweep, with its instances and its duty."""
        sweep, headers = lowered(program)[number], self._table.headers[number]
        mapped = any(own.mapped or own.lazy or (own.lines != 1 and not sweep.needs_lines) for own in headers)
        kernel, *folds = (launcher(source, self._device) for source in sources(program, number, mapped))
        count, chunks = len(headers), int(self._table.firsts[number, -1])
        launches = [(kernel, chunks, tasks.BOTH)]
        has_idle_task = not np.diff(self._table.firsts[number]).all()
        if tasks.has_scalars(program, sweep) and (has_idle_task or chunks > MOST_CHUNKS_IN_ONE):
            launches = [(kernel, count, tasks.SCALARS), (kernel, chunks, tasks.ELEMENTS)]
        totals = max(own.outer * max(own.lines, own.width) for own in headers) if sweep.needs_lines else 1
        shares = min(1 + totals // _TOTALS_PER_SHARE, _MOST_SHARES)
        return [launch for launch in launches if launch[1]] + [(fold, count * shares, 0) for fold in folds]

    def run(self, sweeps: range, memory: Memory, arguments: ArgumentRows) -> None:
        table, values = self._table, list(itertools.chain.from_iterable(arguments))
        kinds = [0] * len(values)
        kept: list[Any] = []  # until the kernels that use these arrays are queued
        with self._library.queue(self._device) as queue:
            for index, value in enumerate(values):
                if not isinstance(value, _NUMBERS):
                    kinds[index], values[index] = self._locate(queue, value, kept)
            numbers = array.array("d", map(float, values))
            not_passed = numbers[self._passed :].tobytes()
            latest = memory.addresses.tobytes(), memory.constants.tobytes(), kinds, not_passed
            if latest != self._sent:
                table.point(memory)
                given = np.stack([np.array(kinds, np.int64), np.array(numbers).view(np.int64)], axis=1)
                fixed = [table.records, table.firsts] if self._sent is None else []
                self._sent, words = None, np.concatenate([table.words, given, *fixed], axis=None)
                send(queue, self._words[: len(words)], words)
                self._sent = latest
            partials = 0
            if table.partials:
                _vector, partials = self._library.empty(table.partials, "float64", self._device)
            shared = *self._parts, partials, len(table.words)
            passed = [*numbers[: self._passed], *[0.0] * (tasks.PASSED - self._passed)]
            for number in sweeps:
                firsts = self._firsts + number * table.firsts.strides[0]
                for launch, instances, duty in self._launches[number]:
                    launch(instances, queue.stream, (firsts, *shared, duty, *passed))

    def _locate(self, queue: Queue, value: Any, kept: list[Any]) -> tuple[int, int]:
        """An array's kind, and its address, which a float64 holds exactly. The host never reads it."""
        found = queue.locate(value)
        if found.device != self._device or found.dtype not in tasks.ARGUMENT_KINDS:
            kept.append(self._library.convert(value, "float64", self._device))
            found = queue.locate(kept[-1])
        return tasks.ARGUMENT_KINDS[found.dtype], found.address
