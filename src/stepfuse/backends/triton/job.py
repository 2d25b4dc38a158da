"""Binds a program's kernels to a work table on a device, and launches its sweeps. Nothing here waits."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from stepfuse.backends import geometry
from stepfuse.backends.table import Table
from stepfuse.backends.triton.compiler import Launcher
from stepfuse.backends.triton.image import Image
from stepfuse.backends.triton.launch import launcher
from stepfuse.backends.triton.render import ARGUMENT_KINDS, TASKS_AT_ONCE, lowered, sources
from stepfuse.backends.triton.sweep import chunking
from stepfuse.backends.work import ArgumentRows, Layout, Library, Memory, Queue
from stepfuse.compiler.program import Program

_NUMBERS = (float, int, np.generic)
_TOTALS_PER_SHARE, _MOST_SHARES = 256, 256  # how a task's fold along axes is spread over instances


class TritonJob:
    """Implements `work.Job` on a GPU, or in Triton's interpreter."""

    def __init__(self, program: Program, layouts: Sequence[Layout], library: Library, device: str) -> None:
        self._library, self._device = library, device
        self._table = Table(program, layouts, chunking)
        uniforms = max(len(sweep.uniforms) for sweep in lowered(program))
        self._image = Image(library, device, self._table, len(program.arguments), uniforms)
        with library.queue(device):
            self._launches = [self._launches_of(program, number) for number in range(len(program.sweeps))]

    def _launches_of(self, program: Program, number: int) -> list[tuple[Launcher, int]]:
        table, tasks = self._table, len(self._table.words)
        lines, width = table.header(number, geometry.LINES), table.header(number, geometry.WIDTH)
        odd = table.header(number, geometry.MAPPED) | table.header(number, geometry.LAZY) | (lines - 1)
        shares = 1
        if program.sweeps[number].needs_lines:
            totals = int((table.header(number, geometry.OUTER) * np.maximum(lines, width)).max())
            shares = min(1 + totals // _TOTALS_PER_SHARE, _MOST_SHARES)
        chunks = int(table.firsts[number, -1])
        instances = {"prepare": -(-tasks // TASKS_AT_ONCE), "sweep": chunks, "fold": tasks * shares}
        kernels = [source for source in sources(program, number, bool(odd.any())) if instances[source.kind]]
        return [(launcher(source, self._device), instances[source.kind]) for source in kernels]

    def run(self, sweeps: range, memory: Memory, arguments: ArgumentRows) -> None:
        table, image = self._table, self._image
        table.point(memory)
        with self._library.queue(self._device) as queue:
            kept: list[Any] = []  # until the kernels that use these arrays are queued
            words = b"".join([self._encode(queue, value, kept) for row in arguments for value in row])
            image.update(queue, np.frombuffer(words, np.int64))
            partials = 0
            if table.partials:
                array, partials = self._library.empty(table.partials, "float64", self._device)
                kept.append(array)
            for number in sweeps:
                firsts = image.firsts + number * table.firsts.strides[0]
                for launch, instances in self._launches[number]:
                    launch(instances, queue.stream, (firsts, *image.parts, partials, len(table.words)))

    def _encode(self, queue: Queue, value: Any, kept: list[Any]) -> bytes:
        """An argument's two words. An array is passed by address, so the host never reads it."""
        if isinstance(value, _NUMBERS):
            return struct.pack("=qd", 0, float(value))
        found = queue.locate(value)
        if found.device != self._device or found.dtype not in ARGUMENT_KINDS:
            kept.append(self._library.convert(value, "float64", self._device))
            found = queue.locate(kept[-1])
        return struct.pack("=qq", ARGUMENT_KINDS[found.dtype], found.address)
