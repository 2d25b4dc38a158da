"""Runs a program with an array library's own operators, one tensor and one operator at a time.

On float64 NumPy arrays this is the oracle for the compiled back ends. On torch it serves
`differentiable=True` and devices that have no compiled back end. Words are held in int64.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from stepfuse.backends.work import ArgumentRows, Library, Task
from stepfuse.lang.dtypes import ITEMSIZE
from stepfuse.lang.graph import BLOCK, REDUCTIONS, Node, Slot, walk
from stepfuse.lang.program import ALWAYS, Pass, Program
from stepfuse.lang.quantize import row_width
from stepfuse.lang.scalars import LIBRARY_FUNCTIONS, OPERATORS

_WORD = 0xFFFFFFFF


def _integer_dtype(dtype: str) -> str:
    return f"int{8 * ITEMSIZE[dtype]}"


class _Sweep:
    """One pass over one task."""

    def __init__(self, job: EagerJob, number: int, arguments: Sequence[Any]) -> None:
        self.library, self.xp, self.program = job.library, job.library.xp, job.program
        self.task = task = job.tasks[number]
        self.totals = job.totals[number]
        self.numbers = {**task.facts, **dict(zip(job.program.arguments, arguments))}
        self.device = task.lead.device
        self.wide = self.library.wide_device(self.device)
        self.shape = task.shape
        self.named: Any = ...  # the index of the sparse gradient's rows
        self.visited: Any = ...
        if task.rows is not None:
            flat, leading = task.rows.indices.array, task.shape[: task.rows.dims]
            self.named = tuple(flat // math.prod(leading[d + 1 :]) % size for d, size in enumerate(leading))
            if task.rows.lazy:
                self.visited = self.named
                self.shape = (len(flat), *task.shape[task.rows.dims :])

    def run(self, stage: Pass) -> None:
        stores = {**stage.stores, **stage.cells}
        roots = [self.program.enabled, *(r.args[0] for r in stage.reductions), *stores.values()]
        enabled, *values = self._evaluate(roots)
        for reduction, value in zip(stage.reductions, values):
            self.totals[self.program.reductions.index(reduction)] = self._reduce(reduction.op, value)
        for (slot, source), value in zip(stores.items(), values):
            self._store(slot, source, value, None if self.program.enabled is ALWAYS else enabled)

    def _evaluate(self, roots: list[Node]) -> list[Any]:
        order = walk(roots, stop=lambda current: current.op in REDUCTIONS)
        uses = Counter([*roots, *(arg for current in order for arg in current.args)])
        values: dict[Node, Any] = {}
        for current in order:
            args = () if current.op in REDUCTIONS else current.args
            value = self._apply(current, *(values[arg] for arg in args))
            values[current] = value & _WORD if current.kind == "word" else value
            for arg in args:
                uses[arg] -= 1
                if not uses[arg]:
                    del values[arg]
        return [values[root] for root in roots]

    def _as(self, value: Any, current: Node) -> Any:
        real = self.program.compute if current.element else "float64"
        dtype = {"real": real, "word": "int64", "bool": "bool"}[current.kind]
        return self.library.convert(value, dtype, self.device if current.element else self.wide)

    def _apply(self, current: Node, *args: Any) -> Any:
        op = current.op
        if op == "where" and args[0].ndim == 0 and self.device == "cpu":
            return args[1] if args[0] else args[2]  # keeps the other side's NaNs out of derivatives
        if op in OPERATORS:
            return OPERATORS[op](*args)
        if op in LIBRARY_FUNCTIONS:
            return getattr(self.xp, op)(*args)
        if op == "erf":
            return self.library.erf(*args)
        return self._as(self._source(current, *args), current)

    def _source(self, current: Node, value: Any = None) -> Any:
        """The result of any other operator, before it takes the node's type."""
        op, library = current.op, self.library
        if op in ("load", "load_bits"):
            return self._load(current.attr, raw=op == "load_bits")
        if op in ("const", "arg", "fact"):
            return current.attr if op == "const" else self.numbers[current.attr]
        if op in REDUCTIONS:
            return self.totals[self.program.reductions.index(current)]
        if op in ("bits", "half_bits"):
            single = library.convert(value, "float32", self.device)
            real = single if op == "bits" else library.convert(single, "float16", self.device)
            return library.reinterpret(real, "int32" if op == "bits" else "int16")
        if op in ("from_bits", "from_half"):
            dtype = "float32" if op == "from_bits" else "float16"
            return library.reinterpret(library.convert(value, _integer_dtype(dtype), self.device), dtype)
        if op == "to_real":
            return library.convert(value, "int32", self.device)
        if op == "block_max":
            lines = self._lines(value)
            count, width = lines.shape
            blocks = -(-width // BLOCK)
            padded = library.zeros((count, blocks * BLOCK), self.program.compute, self.device)
            padded[:, :width] = lines
            return self._repeat(self.xp.amax(padded.reshape(count, blocks, BLOCK), -1))
        if op == "index":
            return self._index()
        assert op in ("spread", "to_word"), op
        return value

    def _index(self) -> Any:
        rows = self.task.rows
        if rows is not None and rows.lazy:
            width = math.prod(self.shape[1:])
            within = self.library.arange(width, self.device)
            return (rows.indices.array[:, None] * width + within).reshape(self.shape)
        axes = self.task.axes(self.program)
        index = self.library.arange(math.prod(self.shape), self.device).reshape([self.shape[a] for a in axes])
        return self.xp.moveaxis(index, tuple(range(len(axes))), axes)

    def _lines(self, value: Any) -> Any:
        count = self.shape[0] if len(self.shape) > 1 else 1
        return self.xp.broadcast_to(value, self.shape).reshape(count, row_width(self.shape))

    def _repeat(self, blocks: Any) -> Any:
        return blocks[..., self.library.arange(row_width(self.shape), self.device) // BLOCK].reshape(
            self.shape
        )

    def _load(self, slot: Slot, raw: bool) -> Any:
        array, rows = self.task.buffers[slot.name].array, self.task.rows
        if slot.per == "tensor":
            return array.reshape(())
        if rows is None or slot.name != "grad":
            array = array[self.visited]
        elif not rows.lazy:
            values, array = array, self.library.zeros(self.shape, slot.dtype, self.device)
            array[self.named] = values
        if raw:
            return self.library.reinterpret(array, _integer_dtype(slot.dtype))
        return self._repeat(array) if slot.per == "block" else array

    def _reduce(self, op: str, value: Any) -> Any:
        if 0 in self.shape:
            return -math.inf if op == "max" else 0.0
        wide = self.xp.broadcast_to(self.library.convert(value, "float64", self.wide), self.shape)
        return wide.max() if op == "max" else (wide * wide if op == "sumsq" else wide).sum()

    def _store(self, slot: Slot, source: Node, value: Any, enabled: Any) -> None:
        array, dtype = self.task.buffers[slot.name].array, slot.dtype
        if source.kind == "word":
            dtype = _integer_dtype(dtype)
            array = self.library.reinterpret(array, dtype)
        visited = ... if slot.per == "tensor" else self.visited
        if slot.per == "block":
            value = self._lines(value)[:, ::BLOCK].reshape(array[visited].shape)
        value = self.library.convert(value, dtype, self.device)
        if enabled is not None:
            value = self.xp.where(self.library.convert(enabled, "bool", self.device), value, array[visited])
        array[visited] = value


class EagerJob:
    """A job that holds its tasks' arrays, and so lasts one step."""

    def __init__(self, program: Program, tasks: Sequence[Task], library: Library) -> None:
        self.program = program
        self.tasks = tasks
        self.library = library
        device = library.wide_device(tasks[0].lead.device)
        self.totals = library.zeros((len(tasks), len(program.reductions)), "float64", device)

    def run(self, index: int, arguments: ArgumentRows) -> None:
        with np.errstate(all="ignore"):
            for number, task in enumerate(self.tasks):
                _Sweep(self, number, arguments[task.group]).run(self.program.passes[index])

    def repoint(self, name: str, addresses: np.ndarray, active: np.ndarray) -> None:
        raise AssertionError("eager jobs are not kept between steps")
