"""Binds a program's kernels to a work table on a device, and launches its passes. Nothing here waits."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from stepfuse.backends.table import ACTIVE, LINE_COUNT, LINES, MAPPED, Table
from stepfuse.backends.triton.launch import launcher
from stepfuse.backends.triton.memory import Memory
from stepfuse.backends.triton.render import ARGUMENT_KINDS, TASKS_AT_ONCE, Source, render
from stepfuse.backends.triton.sweep import CHUNK
from stepfuse.backends.work import ArgumentRows, Library, Queue, Task
from stepfuse.lang.graph import BLOCK
from stepfuse.lang.lowering import lower
from stepfuse.lang.program import Program

_NUMBERS = (float, int, np.generic)


@functools.lru_cache(maxsize=1024)
def _lowered(program: Program) -> Program:
    return lower(program, native_half=True)


@functools.lru_cache(maxsize=1024)
def sources(program: Program, mapped: bool) -> list[list[Source]]:
    """Each pass's kernels. Those for `mapped` tensors need more registers, so flat jobs go without them."""
    return render(_lowered(program), mapped)


class TritonJob:
    """A job on a GPU, or in Triton's interpreter. It holds addresses alone, so it keeps no tensor alive."""

    def __init__(self, program: Program, tasks: Sequence[Task], library: Library) -> None:
        self.program = lowered = _lowered(program)
        self._library, self._device = library, tasks[0].lead.device
        table = Table(lowered, tasks, BLOCK if lowered.blocked else 1, CHUNK)
        self._columns = table.columns
        mapped = bool(table.words[:, [MAPPED, LINES]].any() or (table.words[:, LINE_COUNT] > 1).any())
        instances = {
            "prepare": -(-len(tasks) // TASKS_AT_ONCE),
            "sweep": len(table.chunks),
            "fold": len(tasks),
        }
        with library.queue(self._device) as queue:
            self._launches = [
                [(launcher(source, self._device), instances[source.kind]) for source in stage]
                for stage in sources(program, mapped)
            ]
            self._memory = Memory(queue, lowered, table, max(task.group for task in tasks) + 1)
        totals = library.reinterpret(self._memory.totals, "float64")
        self.totals = totals.reshape(len(tasks), len(lowered.reductions))

    def repoint(self, name: str, addresses: np.ndarray, active: np.ndarray) -> None:
        self._memory.set_column(ACTIVE, active)
        for slot, column in self._columns.address.items():
            if slot.name == name:
                self._memory.set_column(column, addresses)

    def run(self, index: int, arguments: ArgumentRows) -> None:
        with self._library.queue(self._device) as queue:
            copies: list[Any] = []  # kept until the kernels that read them are queued
            words = b"".join([self._encode(queue, value, copies) for row in arguments for value in row])
            self._memory.set_arguments(np.frombuffer(words, np.int64))
            self._memory.flush(queue, first_pass=index == 0)
            for launch, instances in self._launches[index]:
                launch(instances, queue.stream, self._memory.parameters)

    def _encode(self, queue: Queue, value: Any, copies: list[Any]) -> bytes:
        """An argument's two words. An array is passed by address, so the host never reads it."""
        if isinstance(value, _NUMBERS):
            return struct.pack("=qd", 0, float(value))
        found = queue.locate(value)
        if found.device != self._device or found.dtype not in ARGUMENT_KINDS:
            copies.append(self._library.convert(value, "float64", self._device))
            found = queue.locate(copies[-1])
        return struct.pack("=qq", ARGUMENT_KINDS[found.dtype], found.address)
