"""One call of a `@kernel`: which arguments are arrays, and which outputs are written into them."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stepfuse.ir.dtypes import compute_dtype
from stepfuse.ir.extents import Shape, extent_within
from stepfuse.lang.formula import Formula, Signature
from stepfuse.lang.tracing import split
from stepfuse.runtime import formulas
from stepfuse.runtime.adapter import Adapter
from stepfuse.runtime.gradients import describe_floats
from stepfuse.runtime.overlap import Footprint, require_distinct_elements, shared_memory_error
from stepfuse.runtime.tasks import Buffer


def is_array(value: Any) -> bool:
    """Whether a value is some library's array, and not a number."""
    return hasattr(value, "shape") and not isinstance(value, np.generic)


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


class KernelCall:
    """Checked arguments, and the arrays for the outputs."""

    def __init__(self, adapter: Adapter, request: Request) -> None:
        self._adapter, self._request, self.label = adapter, request, request.label
        formula, bound, label = request.formula, request.bound, request.label
        self.destinations = {name: self._describe(name, write=True) for name in bound.values()}
        self.inputs = {
            name: self.destinations.get(name) or self._describe(name, write=False) for name in request.swept()
        }
        self._require_alike()
        # A scalar's rank counts towards a new array's shape, as in NumPy, but never widens a destination.
        shaping = self.inputs if bound else request.arrays
        shape = formulas.common_shape({label(name): tuple(array.shape) for name, array in shaping.items()})
        signature = Signature.of({name: buffer.shape for name, buffer in self.inputs.items()}, shape)

        others = {name: value for name, value in request.values.items() if name not in self.inputs}
        arguments, self.numbers = split(others, lambda name, value: adapter.number(label(name), value))
        self._operator = operator = formula.trace(signature, arguments, self.numbers)
        if max(bound, default=0) >= len(operator.outputs):
            raise ValueError(
                f"inplace binds output {max(bound)}, which is out of range: {formula.name} returns "
                f"{len(operator.outputs)}. Count outputs from 0."
            )
        dtypes = {buffer.dtype for buffer in self.inputs.values()}
        compute = compute_dtype(*dtypes)
        self._dtype = dtypes.pop() if len(dtypes) == 1 else compute
        self._results = [self._output(index, signature) for index in range(len(operator.outputs))]
        inputs = [self._readable(index, buffer) for index, buffer in enumerate(self.inputs.values())]
        self.work = formulas.Work(operator, shape, compute, [*inputs, *self._results])

    def _describe(self, name: str, write: bool) -> Buffer:
        value, label = self._request.values[name], self.label(name)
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
                        f"{self.label(name)} has {what} {getattr(buffer, what)}, but {self.label(first)} "
                        f"has {getattr(lead, what)}. Make them agree."
                    )

    def _new(self, shape: Shape, dtype: str, is_contiguous: bool = False) -> Buffer:
        """An array, by default laid out as the first input of its shape is."""
        adapter, inputs = self._adapter, self.inputs.values()
        like = next((buffer for buffer in inputs if buffer.shape == shape and not is_contiguous), None)
        if like is None:
            array = adapter.empty(math.prod(shape), dtype, next(iter(inputs)).device)[0].reshape(shape)
        else:
            array = adapter.empty_like(like.array, dtype)
        return adapter.describe(array, "an output")

    def _readable(self, index: int, buffer: Buffer) -> Buffer:
        if not formulas.needs_copy(self._operator, index, buffer.strides, bool(self.destinations)):
            return buffer
        copy = self._new(buffer.shape, buffer.dtype, is_contiguous=True)
        with self._adapter.recording(False):
            copy.array[...] = buffer.array
        return copy

    def _output(self, index: int, signature: Signature) -> Buffer:
        value, name = self._operator.outputs[index], self._request.bound.get(index)
        if name is None:
            return self._new(signature.output_shape(value), self._dtype)
        buffer = self.destinations[name]
        if value.is_scalar and name not in self.inputs:
            return self._new((), "float64")  # `finish` copies it
        if name not in self.inputs or not extent_within(buffer.shape, signature.shape) <= value.extent:
            raise ValueError(
                f"{self.label(name)} has shape {buffer.shape} and is written in place, so it cannot "
                f"broadcast to {signature.output_shape(value)}. Give it that shape, or reduce the other "
                "arguments."
            )
        return buffer

    def finish(self) -> Any:
        """What the call returns, once its program has run."""
        results = []
        for index, buffer in enumerate(self._results):
            name, result = self._request.bound.get(index), buffer.array
            if name is not None and name not in self.inputs:
                with self._adapter.recording(False):
                    self.destinations[name].array[...] = result
            results.append(result if name is None else self._request.values[name])
        return tuple(results) if self._operator.is_tuple else results[0]


def _view(buffer: Buffer) -> tuple[Any, ...]:
    """Which elements a buffer visits, and in what order. An axis of length one has no say."""
    axes = [(size, stride) for size, stride in zip(buffer.shape, buffer.strides) if size != 1]
    return buffer.address, buffer.dtype, buffer.device, *axes


def require_independent(calls: Sequence[KernelCall]) -> None:
    """Refuses destinations that overlap each other or an input, unless that input is the very same view."""
    written: list[tuple[str, Buffer]] = []
    read: list[tuple[str, Buffer]] = []
    for call in calls:
        own = set(map(_view, call.destinations.values()))
        written += [(call.label(name), buffer) for name, buffer in call.destinations.items()]
        read += [
            (call.label(name), buffer) for name, buffer in call.inputs.items() if _view(buffer) not in own
        ]
    if not written:
        return
    items = [(label, buffer, place) for place, (label, buffer) in enumerate(written + read)]
    addresses = np.array([buffer.address for _, buffer, _ in items], np.int64)
    for reader, writer in (
        Footprint(items[: len(written)], items[len(written) :]).endangered(addresses).items()
    ):
        raise shared_memory_error(writer, reader)
