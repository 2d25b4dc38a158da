"""Repeats a small CPU kernel in one native call, which checks the tensors, takes their addresses and runs it.

On a few thousand elements the kernel takes a microsecond, and the Python on the way to it takes forty.
"""

from __future__ import annotations

import array
import ctypes
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepfuse.backends.llvm import driver, jit
from stepfuse.backends.llvm.driver import ARGUMENTS
from stepfuse.backends.llvm.job import LlvmJob
from stepfuse.backends.llvm.native import Native, call, peek, poke, stack
from stepfuse.bridge.tensors import fingerprints
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.runtime.batches import Arrays, Batch, BatchMemory

MOST_ELEMENTS = 1 << 14  # one thread runs that many, and others can wait for the interpreter's lock

# The words of a record. The expected fingerprints follow, and then the place of each of the program's arrays.
_GETENV, _VARIABLE, _SCAN, _SCAN_RECORD, _RUN, _JOB, _SWEEPS, _ADDRESSES, _ARRAYS, _SLOTS, _HEADER = range(11)
_BACKEND_VARIABLE = ctypes.create_string_buffer(b"STEPFUSE_BACKEND")


def _launch(record: int, items: int, count: int, arguments: int) -> int:
    """Runs the job if a list's tensors are as expected, and says whether it did."""
    if count != peek(record, _ARRAYS) or call(peek(record, _GETENV), peek(record, _VARIABLE)):
        return 0
    found = stack(16 * count)
    call(peek(record, _SCAN), peek(record, _SCAN_RECORD), items, count, found)
    for index in range(count):
        if peek(found, count + index) != peek(record, _HEADER + index):
            return 0
    for slot in range(peek(record, _SLOTS)):
        poke(peek(record, _ADDRESSES), slot, peek(found, peek(record, _HEADER + count + slot)))
    poke(peek(record, _JOB), ARGUMENTS, arguments)
    call(peek(record, _RUN), peek(record, _JOB), 0, peek(record, _SWEEPS), 0, 1)
    return 1


ROUTINES = Native(_launch, hold_gil=True)  # which keeps threads from sharing the job


class Repeat:
    """A job of its own, for tensors like these. It holds none of them."""

    def __init__(self, batch: Batch, tensors: list[Tensor], inputs: int) -> None:
        scan, program = fingerprints.native_scan(), batch.program
        assert scan is not None
        addresses, expected = TORCH.fingerprints(tensors)
        self._inputs, self._names = inputs, program.arguments
        self._makers = [
            functools.partial(torch.empty_strided, t.shape, t.stride(), dtype=t.dtype, device=t.device)
            for t in tensors[inputs:]
        ]
        self._job = job = LlvmJob(program, batch.layouts, TORCH, "cpu")
        self._memory = BatchMemory(TORCH, batch, Arrays([], addresses), {})
        self._partials = job.begin(self._memory, [[0.0] * len(self._names)])
        header = [jit.process_symbol("getenv"), ctypes.addressof(_BACKEND_VARIABLE), *scan]
        header += [jit.address_of(driver.ROUTINES[driver.run]), job.address, len(program.sweeps)]
        header += [job.table.words[0, job.table.columns.first_address :].ctypes.data]
        header += [len(tensors), len(program.slots)]
        self._record = np.array([*header, *expected, *batch.places[0, : len(program.slots)]], np.int64)
        self._launch = functools.partial(ROUTINES[_launch], self._record.ctypes.data)

    def run(self, tensors: Sequence[Tensor], numbers: Mapping[str, Any]) -> list[Tensor] | None:
        """The outputs, or None if these inputs are not like the first ones."""
        items = list(tensors)
        for make in self._makers:
            items.append(make())
        arguments = array.array("d", [numbers[name] for name in self._names]) if self._names else None
        place = 0 if arguments is None else arguments.buffer_info()[0]
        return items[self._inputs :] if self._launch(id(items), len(items), place) else None
