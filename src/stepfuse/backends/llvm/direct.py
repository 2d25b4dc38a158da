"""Runs a program on one tensor in one native call, which lays out the driver's records on its own stack."""

from __future__ import annotations

import array
import ctypes
import functools
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from stepfuse.backends import geometry
from stepfuse.backends.llvm import driver, jit
from stepfuse.backends.llvm.driver import (
    ARGUMENTS,
    ELEMENTS,
    FIRSTS,
    JOB_WORDS,
    PARTIALS,
    RECORDS,
    TABLE,
    THREAD_LIMIT,
)
from stepfuse.backends.llvm.job import chunking, compiled
from stepfuse.backends.llvm.native import Native, call, copy, peek, poke, stack
from stepfuse.backends.table import Columns
from stepfuse.backends.work import Layout, Library, Threads
from stepfuse.compiler.program import Program
from stepfuse.ir.dtypes import ITEMSIZE
from stepfuse.ir.extents import shape_at

# The words of a launch begin with these. The job's record follows, and then the tensor's row of the table.
_RUN, _SWEEPS, _ROW_WORDS, _FIRST_ADDRESS, _SLOTS, _SCRATCH_SLOTS, _STACK_BYTES, _JOB = range(8)
_GIVEN = 5
_ALONE = tuple(Threads(1))
_MOST_ON_STACK = 1 << 15  # bytes of scratch


def _launch(given: int) -> None:
    """`given` has the words, the scratch or 0 and the three of `Threads`; the numbers; and the addresses."""
    words = peek(given, 0)
    scratch = peek(given, 1)
    size = 8 * (JOB_WORDS + peek(words, _ROW_WORDS))
    job = stack(size)
    copy(job, words + 8 * _JOB, size)
    poke(job, TABLE, job + 8 * JOB_WORDS)
    slots = peek(words, _SLOTS)
    poke(job, ARGUMENTS, given + 8 * _GIVEN)
    copy(job + 8 * THREAD_LIMIT, given + 16, 24)
    if not scratch:
        scratch = stack(peek(words, _STACK_BYTES))
    poke(job, PARTIALS, scratch + peek(job, PARTIALS))
    cells = peek(job, TABLE) + 8 * peek(words, _FIRST_ADDRESS)
    # The row has come with the place of each address, and the offset of each piece of scratch.
    for slot in range(slots):
        poke(cells, slot, peek(given, peek(cells, slot)))
    for slot in range(slots + 1, slots + 1 + peek(words, _SCRATCH_SLOTS)):
        poke(cells, slot, scratch + peek(cells, slot))
    call(peek(words, _RUN), job, 0, peek(words, _SWEEPS), 0, 1)


ROUTINES = Native(_launch)


@functools.lru_cache(maxsize=1024)
def _blank(program: Program) -> tuple[object, Columns, list[int]]:
    """The program's code, its columns, and those words of a launch that no layout changes."""
    kernel, columns = compiled(program), Columns(program)
    row = [0] * (columns.count + kernel.spare_words)
    header = [jit.address_of(driver.ROUTINES[driver.run]), len(program.sweeps), len(row)]
    header += [columns.first_address, len(program.slots), len(program.scratch), 0]
    job = [0] * JOB_WORDS
    job[driver.TASKS], job[driver.SWEEPS] = 1, kernel.sweeps.ctypes.data
    job[driver.SPAWN], job[driver.JOIN] = map(jit.process_symbol, ("pthread_create", "pthread_join"))
    return kernel, columns, header + job + row


class LlvmDirect:
    """Implements `work.Direct` on the CPU."""

    def __init__(
        self,
        program: Program,
        layout: Layout,
        constants: Sequence[float],
        places: Sequence[int],
        library: Library,
    ) -> None:
        self._kernel, columns, blank = _blank(program)
        self._library, self._names = library, program.arguments
        self._launch = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(jit.address_of(ROUTINES[_launch]))
        self._pack = struct.Struct(f"{_GIVEN}q{len(self._names)}d{max(places) + 1}q").pack
        self._words = words = array.array("q", blank)
        row = _JOB + JOB_WORDS
        records: list[int] = []
        firsts, elements, partials = [], [], 0
        for number in range(len(program.sweeps)):
            record, chunks, needed = geometry.geometry(program, number, layout, chunking)
            words[row + columns.geometry[number]] = len(records)
            words[row + columns.partials[number]] = partials
            firsts += [0, chunks]
            elements += [0, math.prod(record[: geometry.WIDTH + 1])]
            records += record
            partials += needed
        for slot, place in zip(program.slots, places):
            words[row + columns.address[slot]] = _GIVEN + len(self._names) + place
        struct.pack_into(f"{len(constants)}d", words, 8 * (row + columns.constants), *constants)
        size = 0
        for slot in program.scratch:
            words[row + columns.address[slot]] = size
            size += -(-math.prod(shape_at(slot.extent, layout.shape)) * ITEMSIZE[slot.dtype] // 64) * 64
        words[_JOB + PARTIALS] = size
        size += 8 * partials
        words[_STACK_BYTES], self._heap_bytes = (size, 0) if size <= _MOST_ON_STACK else (0, size)
        self._sizes = array.array("q", firsts + elements + records)
        for word, offset in ((FIRSTS, 0), (ELEMENTS, len(firsts)), (RECORDS, 2 * len(firsts))):
            words[_JOB + word] = self._sizes.buffer_info()[0] + 8 * offset
        self._address, self._is_large = words.buffer_info()[0], max(elements) > driver.CHUNK

    def run(self, addresses: Sequence[int], numbers: Mapping[Any, float]) -> None:
        threads, scratch = self._library.threads() if self._is_large else _ALONE, 0
        if self._heap_bytes:
            _memory, scratch = self._library.empty(self._heap_bytes, "int8", "cpu")
        reals = map(numbers.__getitem__, self._names) if self._names else ()
        self._launch(self._pack(self._address, scratch, *threads, *reals, *addresses))
