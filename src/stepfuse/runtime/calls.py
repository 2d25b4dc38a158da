"""Runs the stages of a program that belong to the array library."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stepfuse.compiler.program import Program
from stepfuse.compiler.stages import Call
from stepfuse.ir.extents import ARRAY, TENSOR, Shape, shape_at
from stepfuse.ir.graph import Callee, Node, Slot, attributes
from stepfuse.ir.interpreter import Interpreter, evaluate
from stepfuse.lang.calls import NEVER_WRITES
from stepfuse.runtime.adapter import Adapter
from stepfuse.runtime.batches import Batch, BatchMemory
from stepfuse.runtime.owners import Owners, Pieces

# On a CPU a stack has up to this many elements, so that its copy is still in the cache when it is used.
_CACHED_STACK = 1 << 19


@functools.lru_cache(maxsize=1024)
def _last_uses(program: Program) -> dict[Call, list[Slot]]:
    """The slots that no call reads after each one."""
    last = {slot: call for call in program.calls for slot in attributes([call.value], "load")}
    return {call: [slot for slot in last if last[slot] is call] for call in program.calls}


def _shape(value: Any) -> Shape:
    return tuple(getattr(value, "shape", ()))


def _broadcasts(shape: Shape, target: Shape) -> bool:
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(reversed(shape), reversed(target)))


def _stacks(arguments: Mapping[int, list[Any]]) -> Iterator[list[int]]:
    """The tasks that share each call: their arrays have one shape, and their numbers are equal."""
    alike: dict[Any, list[int]] = {}
    for task, args in arguments.items():
        looks = tuple([(arg.shape, arg.dtype) if hasattr(arg, "shape") else arg for arg in args])
        alike.setdefault(looks, []).append(task)
    for tasks in alike.values():
        args = arguments[tasks[0]]
        on_cpu = all(str(getattr(arg, "device", "cpu")) == "cpu" for arg in args)
        size = max([1, *(math.prod(_shape(arg)) for arg in args)])
        count = max(1, _CACHED_STACK // size) if on_cpu else len(tasks)
        yield from (tasks[start : start + count] for start in range(0, len(tasks), count))


class LibraryCalls:
    """The calls of one run of a batch. Results wait here until a later call or a kernel takes them."""

    def __init__(self, adapter: Adapter, batch: Batch, memory: BatchMemory, numbers: Any) -> None:
        self._adapter, self._batch, self._memory, self._numbers = adapter, batch, memory, numbers
        self._program = batch.program
        self._owners = Owners(adapter, batch) if batch.cuts else None
        self._tasks = self._owners.own_tasks if self._owners else list(range(len(batch.entries)))
        self._values: dict[Slot, dict[int, Any]] = {}
        self._interpreter = Interpreter(adapter, {}, compute=batch.program.compute, device=batch.device)

    def run(self, stages: Sequence[Call]) -> None:
        """Runs neighbouring stages. Memory is written only once all of them have succeeded."""
        in_memory = {*self._program.slots, *self._program.scratch}
        read = [slot for slot in attributes([stage.value for stage in stages], "load") if slot in in_memory]
        written = [stage.result for stage in stages if stage.result in in_memory]
        everyone = range(len(self._batch.entries))
        given = {(task, slot): self._memory.array(task, slot) for slot in read for task in everyone}
        if self._owners is not None:
            given = self._owners.gather(given)
        self._values.update({slot: {task: given[task, slot] for task in self._tasks} for slot in read})
        if self._owners is None:
            results = self._compute(stages, written)
        else:
            with self._owners.failing_together():
                results = self._compute(stages, written)
            results = self._owners.scatter(results, written)
        for (task, slot), value in results.items():
            self._memory.array(task, slot)[...] = value

    def _compute(self, stages: Sequence[Call], written: Sequence[Slot]) -> Pieces:
        results: Pieces = {}
        for stage in stages:
            values = self._operate(stage.value)
            if stage.result in written:
                values = {task: self._fitted(task, stage, value) for task, value in values.items()}
                results.update({(task, stage.result): value for task, value in values.items()})
            if stage.result not in self._program.slots:  # later stages still read the old state
                self._values[stage.result] = values
            for slot in _last_uses(self._program)[stage]:
                del self._values[slot]
        return results

    def _fitted(self, task: int, stage: Call, value: Any) -> Any:
        """A result with the shape of the memory that it goes to."""
        entry, slot = self._batch.entries[task], stage.result
        shape = entry.shaped[slot] if slot.extent == ARRAY else shape_at(slot.extent, entry.whole)
        if not _broadcasts(_shape(value), shape):
            target = f"state.{slot.name} has" if slot.extent == ARRAY else "the rule uses it at"
            raise ValueError(
                f"For parameter {entry.position}, a library call gave shape {_shape(value)}, but {target} "
                f"shape {shape}. Return that shape, or combine the arrays inside sf.call."
            )
        is_state = stage.value.op == "load" and stage.value.attr in self._program.slots
        if is_state or self._owners is not None or not hasattr(value, "shape"):
            value = self._adapter.convert(value, slot.dtype, self._batch.device)
        if slot.extent == TENSOR:
            return value.reshape(())
        return self._adapter.xp.broadcast_to(value, shape)

    def _argument(self, arg: Node, task: int) -> Any:
        """An array, or for a scalar a Python number."""
        value, entry = arg.args[0] if arg.op == "whole" else arg, self._batch.entries[task]
        if value.op == "load":
            found = self._values[value.attr][task]
            return float(found) if value.is_scalar else found
        numbers = self._numbers[entry.layout.group]
        if value.op == "arg":
            found = numbers[value.attr]
            return found if type(found) is int else float(found)
        known = {name: float(numbers[name]) for name in attributes([value], "arg")}
        return evaluate(value, {**known, **dict(zip(self._program.constants, entry.constants))})

    def _operate(self, value: Node) -> dict[int, Any]:
        if value.op in ("load", "whole"):
            return {task: self._argument(value, task) for task in self._tasks}
        arguments = {task: [self._argument(arg, task) for arg in value.args] for task in self._tasks}
        if value.op == "call":
            return self._call(value.attr, arguments)
        if value.op == "item":
            return {task: results[value.attr] for task, (results,) in arguments.items()}
        with np.errstate(all="ignore"):
            return {task: self._arithmetic(value, args) for task, args in arguments.items()}

    def _arithmetic(self, value: Node, args: list[Any]) -> Any:
        compute, xp = self._program.compute, self._adapter.xp
        args = [
            arg
            if str(getattr(arg, "dtype", "")).endswith(compute)
            else self._adapter.convert(arg, compute, self._batch.device)
            for arg in args
        ]
        if value.op == "reduce":
            return _reduce(xp, args[0], *value.attr)
        conditions = {"where": 1, "not": 1, "and": 2, "or": 2, "xor": 2}.get(value.op, 0)
        return self._interpreter.apply(value, *(arg != 0 for arg in args[:conditions]), *args[conditions:])

    def _call(self, callee: Callee, arguments: Mapping[int, list[Any]]) -> dict[int, Any]:
        """Arrays are copied, unless the function is known to leave them alone."""
        never_writes = getattr(callee.function, NEVER_WRITES, False)
        results = {}
        for tasks in _stacks(arguments) if callee.batched else [[task] for task in arguments]:
            args = []
            for column in zip(*(arguments[task] for task in tasks)):
                if not hasattr(column[0], "shape"):
                    args.append(column[0])
                    continue
                stack = (
                    column[0][None] if never_writes and len(column) == 1 else self._adapter.xp.stack(column)
                )
                args.append(stack if callee.batched else stack[0])
            for place, _, constant in callee.constants:
                args.insert(place, constant)
            parts = checked_results(callee, callee.function(*args), len(tasks))
            parts = [own_array(self._adapter, part, self._batch.device) for part in parts]
            own = zip(*parts) if callee.batched else [parts]
            results.update({task: part if callee.results > 1 else part[0] for task, part in zip(tasks, own)})
        return results


def own_array(adapter: Adapter, result: Any, device: Any) -> Any:
    """A result as the parameters' kind of array. The function may have gone through NumPy, as SciPy's do."""
    if not isinstance(result, (np.ndarray, np.generic)) or adapter.xp is np:
        return result
    return adapter.xp.asarray(np.array(result), device=device)


def checked_results(callee: Callee, returned: Any, count: int) -> Sequence[Any]:
    """What a function returned, as a sequence of arrays."""
    parts = returned if isinstance(returned, (tuple, list)) else (returned,)
    if len(parts) != callee.results or not all(
        hasattr(part, "shape") or isinstance(part, (int, float)) for part in parts
    ):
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
    return parts


def _reduce(xp: Any, array: Any, op: str, axes: tuple[int, ...] | None) -> Any:
    if op == "size":
        return float(np.prod(array.shape))
    if op == "sumsq":
        array = array * array
    function = getattr(xp, {"sumsq": "sum", "max": "amax"}.get(op, op))
    return function(array) if axes is None else function(array, axes, keepdims=True)
