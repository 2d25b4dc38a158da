"""Binds a program's kernels to a work table on a device, and launches its sweeps. Nothing here waits."""

from __future__ import annotations

import array
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from stepfuse.backends import geometry
from stepfuse.backends.table import WorkTable
from stepfuse.backends.triton import scalars
from stepfuse.backends.triton.compiler import Launcher
from stepfuse.backends.triton.image import Image
from stepfuse.backends.triton.launch import launcher
from stepfuse.backends.triton.operators import PASSED
from stepfuse.backends.triton.render import lowered, sources
from stepfuse.backends.triton.sweep import chunking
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
        self._table = WorkTable(program, layouts, chunking)
        uniforms = max(len(sweep.uniforms) for sweep in lowered(program))
        self._image = Image(library, device, self._table, len(program.arguments), uniforms)
        self._passed = len(program.arguments) * min(self._table.groups, scalars.passed_groups(program))
        self._sent: object = None  # all that the image was last made from
        with library.queue(device):
            self._launches = [self._launches_of(program, number) for number in range(len(program.sweeps))]

    def _launches_of(self, program: Program, number: int) -> list[tuple[Launcher, int, int]]:
        """Each launch of one sweep, with its instances and its duty."""
        table, tasks = self._table, len(self._table.words)
        lines, width = table.header(number, geometry.LINES), table.header(number, geometry.WIDTH)
        odd = table.header(number, geometry.MAPPED) | table.header(number, geometry.LAZY) | (lines - 1)
        shares = 1
        if program.sweeps[number].needs_lines:
            totals = int((table.header(number, geometry.OUTER) * np.maximum(lines, width)).max())
            shares = min(1 + totals // _TOTALS_PER_SHARE, _MOST_SHARES)
        chunks = int(table.firsts[number, -1])
        sweep, *folds = (
            launcher(source, self._device) for source in sources(program, number, bool(odd.any()))
        )
        launches = [(sweep, chunks, scalars.BOTH)]
        has_idle_task = not np.diff(table.firsts[number]).all()
        if scalars.are_needed(program, lowered(program)[number]) and (
            has_idle_task or chunks > MOST_CHUNKS_IN_ONE
        ):
            launches = [(sweep, tasks, scalars.SCALARS), (sweep, chunks, scalars.ELEMENTS)]
        return [launch for launch in launches if launch[1]] + [(fold, tasks * shares, 0) for fold in folds]

    def run(self, sweeps: range, memory: Memory, arguments: ArgumentRows) -> None:
        table, image = self._table, self._image
        values = list(itertools.chain.from_iterable(arguments))
        kinds = [0] * len(values)
        kept: list[Any] = []  # until the kernels that use these arrays are queued
        with self._library.queue(self._device) as queue:
            for index, value in enumerate(values):
                if not isinstance(value, _NUMBERS):
                    kinds[index], values[index] = self._locate(queue, value, kept)
            numbers = array.array("d", map(float, values))
            latest = (
                memory.addresses.tobytes(),
                memory.constants.tobytes(),
                kinds,
                numbers[self._passed :].tobytes(),
            )
            if latest != self._sent:
                self._sent = None
                table.point(memory)
                words = np.stack([np.array(kinds, np.int64), np.array(numbers).view(np.int64)], axis=1)
                words[: self._passed, 1] = 0
                image.update(queue, words.reshape(-1))
                self._sent = latest
            partials = 0
            if table.partials:
                vector, partials = self._library.empty(table.partials, "float64", self._device)
                kept.append(vector)
            passed = [*numbers[: self._passed], *[0.0] * (PASSED - self._passed)]
            for number in sweeps:
                shared = (
                    image.firsts + number * table.firsts.strides[0],
                    *image.parts,
                    partials,
                    len(table.words),
                )
                for launch, instances, duty in self._launches[number]:
                    launch(instances, queue.stream, (*shared, duty, *passed))

    def _locate(self, queue: Queue, value: Any, kept: list[Any]) -> tuple[int, int]:
        """An array's kind, and its address, which a float64 holds exactly. The host never reads it."""
        found = queue.locate(value)
        if found.device != self._device or found.dtype not in scalars.ARGUMENT_KINDS:
            kept.append(self._library.convert(value, "float64", self._device))
            found = queue.locate(kept[-1])
        return scalars.ARGUMENT_KINDS[found.dtype], found.address
