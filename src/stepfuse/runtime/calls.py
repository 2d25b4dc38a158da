"""Runs the stages of a program that belong to the array library."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from stepfuse.compiler.program import Program
from stepfuse.compiler.stages import Call
from stepfuse.ir.extents import ARRAY, TENSOR, Shape
from stepfuse.ir.graph import Callee, Node, Slot, attributes
from stepfuse.ir.interpreter import Interpreter, evaluate
from stepfuse.lang.calls import NEVER_WRITES
from stepfuse.runtime.adapter import Adapter
from stepfuse.runtime.owners import Pieces

if TYPE_CHECKING:
    from stepfuse.runtime.batches import Batch, BatchMemory

# On a CPU a stack has up to this many elements, so that its copy is still in the cache when it is used.
_CACHED_STACK = 1 << 19
_looks = attrgetter("shape", "dtype")

# Memory, and the value to write there.
Results = list[tuple[Any, Any]]


@functools.lru_cache(maxsize=1024)
def _reads(program: Program) -> tuple[dict[Call, tuple[Slot, ...]], dict[Slot, Call]]:
    """The slots that each call reads, and the last call to read each slot."""
    reads = {call: attributes([call.value], "load") for call in program.calls}
    return reads, {slot: call for call in program.calls for slot in reads[call]}


@functools.lru_cache(maxsize=1024)
def _lendable(program: Program) -> set[Slot]:
    """The scratch that a kernel writes and that is read just once, by a call, which may so overwrite it."""
    roots = [v for sweep in program.sweeps for v in (*sweep.stores.values(), *sweep.reductions.values())]
    readers = [[arg] for call in program.calls for arg in call.value.args or [call.value]]
    reads = Counter(slot for values in readers for slot in attributes(values, "load"))
    stored = {slot for sweep in program.sweeps for slot in sweep.stores if reads[slot] == 1}
    return stored.difference(program.stores, attributes(roots, "load", "load_bits"))


def _shape(value: Any) -> Shape:
    return tuple(getattr(value, "shape", ()))


def _broadcasts(shape: Shape, target: Shape) -> bool:
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(reversed(shape), reversed(target)))


def _stacks(columns: Sequence[list[Any]], count: int) -> Iterator[list[int]]:
    """The indices that share each call: their arrays have one shape, and their numbers are equal."""
    looks = [map(_looks, column) if column and hasattr(column[0], "shape") else column for column in columns]
    alike: dict[Any, list[int]] = {}
    for index, *look in zip(range(count), *looks):
        alike.setdefault(tuple(look), []).append(index)
    for indices in alike.values():
        arrays = [column[indices[0]] for column in columns if hasattr(column[0], "shape")]
        on_cpu = all(str(getattr(array, "device", "cpu")) == "cpu" for array in arrays)
        size = max([1, *(math.prod(array.shape) for array in arrays)])
        most = max(1, _CACHED_STACK // size) if on_cpu else len(indices)
        for start in range(0, len(indices), most):
            yield indices[start : start + most]


class LibraryCalls:
    """The calls of one run of a batch. Results wait here until a later call or a kernel takes them.

    A value is a list with an entry for each of this rank's tasks. Neighbours of one shape lie in scratch as a
    stack does, so a batched function takes them, and gives its results back, without a copy for each.
    """

    def __init__(self, batch: Batch, memory: BatchMemory, numbers: Any) -> None:
        self._adapter, self._batch, self._memory, self._numbers = batch.adapter, batch, memory, numbers
        self._program, self._owners = batch.program, batch.owners
        self._reads, self._last_reader = _reads(batch.program)
        self._tasks = self._owners.own_tasks if self._owners else list(range(len(batch.tasks)))
        self._values: dict[Slot, list[Any]] = {}
        self._stacked: dict[Slot, list[tuple[list[int], Any]]] = {}  # the same, as a batched function gave it

    def compute(self, stages: Sequence[Call]) -> Results:
        """Runs neighbouring stages. Nothing is written until all have succeeded, and `store` is called."""
        in_memory = {*self._program.slots, *self._program.scratch}
        read = dict.fromkeys(slot for stage in stages for slot in self._reads[stage] if slot in in_memory)
        written = [stage.result for stage in stages if stage.result in in_memory]
        everyone, array = range(len(self._batch.tasks)), self._memory.array
        given = {(task, slot): array(task, slot) for slot in read for task in everyone}
        if self._owners is not None:
            given = self._owners.gather(given)
        self._values.update({slot: [given[task, slot] for task in self._tasks] for slot in read})
        if self._owners is None:
            results, pieces = self._compute(stages, written)
        else:
            with self._owners.failing_together():
                results, pieces = self._compute(stages, written)
            pieces = self._owners.scatter(pieces, written)
        return results + [(array(task, slot), value) for (task, slot), value in pieces.items()]

    def store(self, results: Results) -> None:
        for target, value in results:
            target[...] = value

    def _compute(self, stages: Sequence[Call], written: Sequence[Slot]) -> tuple[Results, Pieces]:
        """What goes to memory: whole stacks where they fit, and the rest a task at a time."""
        results: Results = []
        pieces: Pieces = {}
        for stage in stages:
            values = self._operate(stage)
            if stage.result in written:
                left = dict(enumerate(self._tasks))
                source = stage.value.attr if stage.value.op == "load" else stage.result
                for indices, stack in self._stacked.get(source, ()):
                    target = self._memory.stack(indices, stage.result)
                    if target is not None and target.shape == stack.shape:
                        results.append((target, stack))
                        for index in indices:
                            del left[index]
                values = list(values)
                for index, task in left.items():
                    values[index] = pieces[task, stage.result] = self._fitted(task, stage, values[index])
            if stage.result not in self._program.slots:  # later stages still read the old state
                self._values[stage.result] = values
            for slot in self._reads[stage]:
                if self._last_reader[slot] is stage:
                    del self._values[slot]
                    self._stacked.pop(slot, None)
        return results, pieces

    def _fitted(self, task: int, stage: Call, value: Any) -> Any:
        """A result with the shape of the memory that it goes to."""
        slot, position = stage.result, self._batch.tasks[task].position
        shape = self._batch.tasks[task].whole_shape(slot)
        if not _broadcasts(_shape(value), shape):
            target = f"state.{slot.name} has" if slot.extent == ARRAY else "the rule uses it at"
            raise ValueError(
                f"For parameter {position}, a library call gave shape {_shape(value)}, but {target} "
                f"shape {shape}. Return that shape, or combine the arrays inside sf.call."
            )
        is_state = stage.value.op == "load" and stage.value.attr in self._program.slots
        if is_state or self._owners is not None or not hasattr(value, "shape"):
            value = self._adapter.convert(value, slot.dtype, self._batch.device)
        if slot.extent == TENSOR:
            return value.reshape(())
        return self._adapter.xp.broadcast_to(value, shape)

    def _column(self, arg: Node) -> list[Any]:
        """An argument for each task: an array, or for a scalar a Python number."""
        value = arg.args[0] if arg.op == "whole" else arg
        if value.op == "load":
            return list(map(float, self._values[value.attr])) if value.is_scalar else self._values[value.attr]
        column = []
        for task in map(self._batch.tasks.__getitem__, self._tasks):
            numbers = self._numbers[task.group]
            if value.op == "arg":
                found = numbers[value.attr]
                column.append(found if type(found) is int else float(found))
            else:
                known = {name: float(numbers[name]) for name in attributes([value], "arg")}
                known.update(zip(self._program.constants, task.constants))
                column.append(evaluate(value, known))
        return column

    def _operate(self, stage: Call) -> list[Any]:
        value = stage.value
        if value.op in ("load", "whole"):
            return self._column(value)
        columns = list(map(self._column, value.args))
        if value.op == "call":
            return self._call(stage, columns)
        if value.op == "item":
            return [results[value.attr] for results in columns[0]]
        with np.errstate(all="ignore"):
            return [self._arithmetic(value, args) for args in zip(*columns)]

    def _arithmetic(self, value: Node, given: Sequence[Any]) -> Any:
        adapter, compute, device = self._adapter, self._program.compute, self._batch.device
        args = [
            arg if str(getattr(arg, "dtype", "")).endswith(compute) else adapter.convert(arg, compute, device)
            for arg in given
        ]
        if value.op == "reduce":
            return _reduce(adapter.xp, args[0], *value.attr)
        conditions = {"where": 1, "not": 1, "and": 2, "or": 2, "xor": 2}.get(value.op, 0)
        interpreter = Interpreter(adapter, {}, compute=compute, device=device)
        return interpreter.apply(value, *(arg != 0 for arg in args[:conditions]), *args[conditions:])

    def _stack(self, callee: Callee, arg: Node, column: list[Any], indices: list[int]) -> Any:
        """Some tasks' arrays as one. It is a copy, unless nobody will see whether the function writes it."""
        slot = (arg.args[0] if arg.op == "whole" else arg).attr
        if slot in _lendable(self._program) and (view := self._memory.stack(indices, slot)) is not None:
            return view
        if len(indices) == 1 and getattr(callee.function, NEVER_WRITES, False):
            return column[indices[0]][None]
        return self._adapter.xp.stack(list(map(column.__getitem__, indices)))

    def _call(self, stage: Call, columns: Sequence[list[Any]]) -> list[Any]:
        callee, count = stage.value.attr, len(self._tasks)
        adapter, device = self._adapter, self._batch.device
        results: list[Any] = [None] * count
        for indices in _stacks(columns, count) if callee.batched else [[index] for index in range(count)]:
            args = []
            for arg, column in zip(stage.value.args, columns):
                if hasattr(column[indices[0]], "shape"):
                    stack = self._stack(callee, arg, column, indices)
                    args.append(stack if callee.batched else stack[0])
                else:
                    args.append(column[indices[0]])
            for place, _, constant in callee.constants:
                args.insert(place, constant)
            parts = checked_results(callee, callee.function(*args), len(indices), adapter, device)
            if callee.batched and callee.results == 1:
                self._stacked.setdefault(stage.result, []).append((indices, parts[0]))
            for index, own in zip(indices, zip(*parts) if callee.batched else [parts]):
                results[index] = own if callee.results > 1 else own[0]
        return results


def checked_results(callee: Callee, returned: Any, count: int, adapter: Adapter, device: str) -> list[Any]:
    """What a function returned, as a list of the parameters' kind of array."""
    parts = returned if isinstance(returned, (tuple, list)) else (returned,)
    are_arrays = all(hasattr(part, "shape") or isinstance(part, (int, float)) for part in parts)
    if len(parts) != callee.results or not are_arrays:
        kinds = ", ".join(type(part).__name__ for part in parts)
        raise TypeError(
            f"{callee.name} returned ({kinds}), but sf.call has results={callee.results}. Return that many "
            "arrays, or change `results`."
        )
    for part in parts if callee.batched else ():
        if _shape(part)[:1] != (count,):
            raise ValueError(
                f"{callee.name} was given stacks of {count}, and returned shape {_shape(part)}. With "
                "batched=True, keep the first axis."
            )
    # The function may have gone through NumPy, as SciPy's do.
    foreign = () if adapter.xp is np else (np.ndarray, np.generic)
    return [adapter.xp.asarray(np.array(p), device=device) if isinstance(p, foreign) else p for p in parts]


def _reduce(xp: Any, array: Any, op: str, axes: tuple[int, ...] | None) -> Any:
    if op == "size":
        return float(np.prod(array.shape))
    if op == "sumsq":
        array = array * array
    function = getattr(xp, {"sumsq": "sum", "max": "amax"}.get(op, op))
    return function(array) if axes is None else function(array, axes, keepdims=True)
