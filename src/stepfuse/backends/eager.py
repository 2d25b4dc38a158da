"""Runs sweeps in the interpreter, one tensor and one operator at a time.

On float64 NumPy arrays this is the oracle for the compiled back ends. On torch it serves
`differentiable=True` and devices that have no compiled back end. It never uses an address.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stepfuse.backends.work import Access, ArgumentRows, Layout, Library, Memory
from stepfuse.compiler.program import ALWAYS, Program
from stepfuse.compiler.stages import Sweep
from stepfuse.ir.dtypes import integer_dtype
from stepfuse.ir.graph import BLOCK, Node, Slot
from stepfuse.ir.interpreter import Interpreter


class _Task(Interpreter):
    """The interpreter, with one task's arrays behind its loads."""

    library: Library

    def __init__(self, job: EagerJob, memory: Memory, number: int, numbers: Mapping[Any, Any]) -> None:
        self.layout = layout = job.layouts[number]
        super().__init__(job.library, numbers, layout.visited, job.program.compute, job.device)
        self.memory, self.number, self.enabled = memory, number, job.program.enabled
        self.access = dict(zip(job.program.slots, layout.access))
        if layout.named_dims:
            flat, leading = memory.indices(number), layout.shape[: layout.named_dims]
            self.named = tuple(flat // math.prod(leading[d + 1 :]) % size for d, size in enumerate(leading))

    def sweep(self, sweep: Sweep) -> None:
        stores = {**sweep.reductions, **sweep.stores}
        enabled, *values = self.run([self.enabled, *stores.values()])
        for (slot, source), value in zip(stores.items(), values):
            self._store(slot, source, value, enabled if self.enabled is not ALWAYS else None)

    def apply(self, current: Node, *args: Any) -> Any:
        if current.op == "where" and args[0].ndim == 0 and self.device == "cpu":
            return args[1] if args[0] else args[2]  # keeps the other side's NaNs out of derivatives
        return super().apply(current, *args)

    def untyped(self, current: Node, value: Any = None) -> Any:
        if current.op in ("load", "load_bits"):
            return self._load(current.attr, raw=current.op == "load_bits")
        if current.op == "block_max":
            return self._repeat(self.xp.amax(self._blocks(value), -1))
        if current.op == "index" and self.layout.lazy:
            width = math.prod(self.shape[1:])
            starts = self.memory.indices(self.number)[:, None] * width
            return (starts + self.library.arange(width, self.device)).reshape(self.shape)
        return super().untyped(current, value)

    @property
    def _block_rows(self) -> tuple[int, int]:
        """The number and the length of the runs that are cut into blocks."""
        if self.layout.blocks_by_row:
            return self.shape[0], math.prod(self.shape[1:])
        return 1, math.prod(self.shape)

    def _lines(self, value: Any) -> Any:
        return self.xp.broadcast_to(value, self.shape).reshape(self._block_rows)

    def _blocks(self, words: Any) -> Any:
        """Words with an axis for the runs, one for their blocks, and one within those. Padding is zero."""
        count, width = self._block_rows
        blocks = -(-width // BLOCK)
        padded = self.library.zeros((count, blocks * BLOCK), "int64", self.device)
        padded[:, :width] = self._lines(words)
        return padded.reshape(count, blocks, BLOCK)

    def _unpacked(self, packed: Any) -> Any:
        (count, width), wide = self._block_rows, self.library.convert(packed, "int64", self.device)
        codes = self.xp.concatenate([((wide & 0xF) ^ 8) - 8, wide >> 4], -1)
        return codes.reshape(count, -(-width // BLOCK) * BLOCK)[:, :width].reshape(self.shape)

    def _repeat(self, blocks: Any) -> Any:
        return blocks[..., self.library.arange(self._block_rows[1], self.device) // BLOCK].reshape(self.shape)

    def _load(self, slot: Slot, raw: bool) -> Any:
        array, access = self.memory.array(self.number, slot), self.access.get(slot)
        if access == Access.GATHERED:
            array = array[self.named]
        elif access == Access.SCATTERED:
            values, array = array, self.library.zeros(self.shape, slot.dtype, self.device)
            array[self.named] = values
        if slot.is_packed:
            return self._unpacked(array)
        array = self.shifted(array, slot.shifts, self.device)
        if raw:
            return self.library.reinterpret(array, integer_dtype(slot.dtype))
        return self._repeat(array) if slot.per_block else array

    def _store(self, slot: Slot, source: Node, value: Any, enabled: Any) -> None:
        array, dtype = self.memory.array(self.number, slot), slot.dtype
        device = str(getattr(array, "device", "cpu"))
        if source.kind == "word":
            dtype = integer_dtype(dtype)
            array = self.library.reinterpret(array, dtype)
        visited = self.named if self.access.get(slot) == Access.GATHERED else ...
        if slot.is_packed:
            codes = self._blocks(value) & 0xF
            value = (codes[..., : BLOCK // 2] | codes[..., BLOCK // 2 :] << 4).reshape(array[visited].shape)
        elif slot.per_block:
            value = self._lines(value)[:, ::BLOCK].reshape(array[visited].shape)
        value = self.library.convert(value, dtype, device)
        if enabled is not None and slot in self.access:
            value = self.xp.where(self.library.convert(enabled, "bool", device), value, array[visited])
        array[visited] = value


class EagerJob:
    """Implements `work.Job`."""

    def __init__(self, program: Program, layouts: Sequence[Layout], library: Library, device: str) -> None:
        self.program, self.layouts, self.library, self.device = program, layouts, library, device

    def run(self, sweeps: range, memory: Memory, arguments: ArgumentRows) -> None:
        program, tasks = self.program, []
        for number, layout in enumerate(self.layouts):
            numbers = dict(zip(program.arguments, arguments[layout.group]))
            numbers.update(zip(program.constants, memory.constants[number].tolist()))
            tasks.append(_Task(self, memory, number, numbers))
        with np.errstate(all="ignore"):
            for task in tasks:
                for sweep in sweeps:
                    task.sweep(program.sweeps[sweep])
