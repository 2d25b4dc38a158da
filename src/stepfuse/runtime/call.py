"""One call of a fused operator: checks its arguments, and makes its outputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stepfuse.backends.work import Buffer, Task
from stepfuse.lang.dtypes import compute_dtype
from stepfuse.lang.formula import Formula, Graph, fact_value, without_repeats
from stepfuse.lang.graph import Slot, node, substitute
from stepfuse.lang.program import Program
from stepfuse.lang.tracing import split
from stepfuse.runtime.adapter import Adapter
from stepfuse.runtime.gradients import describe_floats
from stepfuse.runtime.launch import broadcast
from stepfuse.runtime.overlap import Footprint, require_distinct_elements


def is_array(value: Any) -> bool:
    """Whether a value is some library's array, and not a number."""
    return hasattr(value, "shape") and not isinstance(value, np.generic)


@functools.lru_cache(maxsize=1024)
def _program(graph: Graph, inputs: tuple[Slot, ...], outputs: tuple[Slot, ...]) -> Program:
    loads = {node("input", attr=slot.name): node("load", attr=slot) for slot in inputs}
    values = substitute(without_repeats(graph.outputs), loads)
    stores = {
        slot: value if slot.per == "tensor" else node("spread", value) for slot, value in zip(outputs, values)
    }
    return Program(stores, compute_dtype(*(slot.dtype for slot in inputs)))


class Request(NamedTuple):
    """What one call is given."""

    formula: Formula
    values: Mapping[str, Any]
    bound: Mapping[int, str]  # for each output that is written in place, the name of its input
    scalars: Collection[str]  # the arguments that must be numbers
    alike: Collection[str]  # the arguments that must be arrays of one shape
    mixed_dtypes: bool
    labels: Mapping[str, str]  # how errors refer to an argument, if not by its name

    @property
    def arrays(self) -> dict[str, Any]:
        """The arguments that may be swept."""
        return {name: v for name, v in self.values.items() if is_array(v) and name not in self.scalars}

    def label(self, name: str) -> str:
        return self.labels.get(name, name)

    def swept(self) -> list[str]:
        """The arguments that are read element by element. The rest are scalars."""
        if self.alike:
            return list(self.alike)
        arrays = self.arrays
        if not arrays:
            raise TypeError(f"{self.formula.name} was given no array. Pass at least one.")
        larger = [name for name, array in arrays.items() if math.prod(array.shape) != 1]
        if larger:
            return larger
        # Every array could be a scalar. Those that look like the main one are taken for arrays.
        looks = {name: (tuple(v.shape), str(getattr(v, "dtype", "")).lower()) for name, v in arrays.items()}
        main = max(
            self.bound.values() or arrays, key=lambda name: ("float" in looks[name][1], len(looks[name][0]))
        )
        return [name for name in arrays if looks[name] == looks[main]]


class Call:
    """Checked arguments, with the program and task that compute the outputs."""

    def __init__(self, adapter: Adapter, request: Request) -> None:
        self._adapter, self._request = adapter, request
        formula, bound, label = request.formula, request.bound, request.label
        self._label = label
        self.destinations = {name: self._describe(name, write=True) for name in bound.values()}
        swept = request.swept()
        self.inputs = {
            name: self.destinations.get(name) or self._describe(name, write=False) for name in swept
        }
        self._require_alike()
        # A scalar's rank counts towards a new array's shape, as in NumPy, but never widens a destination.
        shaping = self.inputs if bound else request.arrays
        shape = self._common_shape({name: tuple(array.shape) for name, array in shaping.items()})

        others = {name: value for name, value in request.values.items() if name not in self.inputs}
        arguments, self.numbers = split(others, lambda name, value: adapter.number(label(name), value))
        self._graph = formula.trace(tuple(swept), arguments, self.numbers)
        if max(bound, default=0) >= len(self._graph.outputs):
            raise ValueError(
                f"inplace binds output {max(bound)}, which is out of range: {formula.name} returns "
                f"{len(self._graph.outputs)}. Count outputs from 0."
            )
        dtypes = {buffer.dtype for buffer in self.inputs.values()}
        self._dtype = dtypes.pop() if len(dtypes) == 1 else compute_dtype(*dtypes)
        outputs = [self._output(index, shape) for index in range(len(self._graph.outputs))]
        self._outputs = outputs
        loads = tuple(Slot(name, buffer.dtype) for name, buffer in self.inputs.items())
        self.program = _program(self._graph, loads, tuple(slot for slot, _ in outputs))
        # Elements are visited in the memory order of the first buffer, so an output goes first.
        buffers = {slot.name: buffer for slot, buffer in outputs if slot.per == "element"}
        buffers.update({name: broadcast(buffer, shape) for name, buffer in self.inputs.items()})
        buffers.update({slot.name: buffer for slot, buffer in outputs if slot.per == "tensor"})
        facts = {name: fact_value(name, math.prod(shape), self._size_of) for name in self.program.facts}
        self.task = Task(shape, buffers, facts)

    def _describe(self, name: str, write: bool) -> Buffer:
        value, label = self._request.values[name], self._label(name)
        if not is_array(value):
            raise TypeError(f"{label} is a {type(value).__name__}, where an array is needed. Give an array.")
        buffer = describe_floats(self._adapter, value, label, write)
        if buffer.shard is not None or len(buffer.shape) != len(value.shape):
            raise TypeError(f"{label} is complex or sharded. Give its real view, or its local part.")
        if write:
            require_distinct_elements(buffer, label)
        return buffer

    def _require_alike(self) -> None:
        (first, lead), *rest = self.inputs.items()
        shared = {"device": True, "shape": bool(self._request.alike), "dtype": not self._request.mixed_dtypes}
        for what in filter(shared.get, shared):
            for name, buffer in rest:
                if getattr(buffer, what) != getattr(lead, what):
                    raise (TypeError if what == "dtype" else ValueError)(
                        f"{self._label(name)} has {what} {getattr(buffer, what)}, but {self._label(first)} "
                        f"has {getattr(lead, what)}. Make them agree."
                    )

    def _common_shape(self, shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
        try:
            return np.broadcast_shapes(*shapes.values())
        except ValueError:
            listed = ", ".join(f"{self._label(name)} {shape}" for name, shape in shapes.items())
            raise ValueError(
                f"The shapes of {listed} do not broadcast together. Reshape one of them."
            ) from None

    def _size_of(self, names: list[str]) -> int:
        return math.prod(np.broadcast_shapes(*(self.inputs[name].shape for name in names)))

    def _output(self, index: int, shape: tuple[int, ...]) -> tuple[Slot, Buffer]:
        adapter, lead, name = self._adapter, next(iter(self.inputs.values())), self._request.bound.get(index)
        key = f"output {index}"
        if not self._graph.outputs[index].element and name not in self.inputs:
            return Slot(key, "float64", "tensor"), adapter.describe(
                adapter.zeros((), "float64", lead.device), key
            )
        if name is None:
            full = [buffer.array for buffer in self.inputs.values() if buffer.shape == shape]
            like = full[0] if full else adapter.xp.broadcast_to(lead.array, shape)
            return Slot(key, self._dtype), adapter.describe(adapter.empty_like(like, self._dtype), key)
        buffer = self.destinations[name]
        if buffer.shape != shape:
            raise ValueError(
                f"{self._label(name)} has shape {buffer.shape} and is written in place, so it cannot "
                f"broadcast to {shape}. Give it that shape, or reduce the other arguments."
            )
        return Slot(key, buffer.dtype), buffer

    def named(self, buffers: Mapping[str, Buffer]) -> list[tuple[str, Buffer]]:
        return [(self._label(name), buffer) for name, buffer in buffers.items()]

    def finish(self) -> Any:
        """What the call returns, once its program has run."""
        results = []
        for index, (slot, buffer) in enumerate(self._outputs):
            name, result = self._request.bound.get(index), buffer.array
            if slot.per == "tensor" and name is None:
                result = self._adapter.convert(result, self._dtype, buffer.device)
            elif slot.per == "tensor" and name is not None:
                with self._adapter.recording(False):
                    self.destinations[name].array[...] = result
            results.append(result if name is None else self._request.values[name])
        return tuple(results) if self._graph.is_tuple else results[0]


def _view(buffer: Buffer) -> tuple[Any, ...]:
    """Which elements a buffer visits, and in what order. An axis of length one has no say."""
    axes = [(size, stride) for size, stride in zip(buffer.shape, buffer.strides) if size != 1]
    return buffer.address, buffer.dtype, buffer.device, *axes


def require_independent(calls: Sequence[Call]) -> None:
    """Refuses destinations that overlap each other or an input, unless that input is the very same view."""
    if not any(call.destinations for call in calls):
        return
    footprint = Footprint([item for call in calls for item in call.named(call.destinations)])
    for call in calls:
        own = set(map(_view, call.destinations.values()))
        for label, buffer in call.named(call.inputs):
            if _view(buffer) not in own:
                footprint.require_clear(label, buffer)
