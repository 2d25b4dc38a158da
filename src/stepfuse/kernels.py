"""`@kernel`: fused element-wise and reducing operators, whose outputs may be written into their inputs."""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, overload

import numpy as np

from stepfuse.bridge import adapter_for
from stepfuse.bridge.arrays import NUMPY
from stepfuse.ir.dtypes import compute_dtype
from stepfuse.ir.extents import Shape, extent_within
from stepfuse.lang.formula import Formula, Signature
from stepfuse.lang.tracing import split
from stepfuse.runtime import formulas
from stepfuse.runtime.adapter import Adapter
from stepfuse.runtime.gradients import describe_floats
from stepfuse.runtime.overlap import Footprint, Use, require_distinct_elements, shared_memory_error
from stepfuse.runtime.tasks import Buffer


def is_array(value: Any) -> bool:
    """Whether a value is some library's array, and not a number."""
    return hasattr(value, "shape") and not isinstance(value, np.generic)


def _destinations(names: Sequence[str], inplace: Iterable[tuple[int, int]]) -> dict[int, str]:
    """The name of the input that each bound output is written into."""
    bound: dict[int, str] = {}
    for pair in inplace if isinstance(inplace, Iterable) else [inplace]:
        if not (isinstance(pair, Sequence) and len(pair) == 2 and all(isinstance(i, Integral) for i in pair)):
            raise TypeError(f"inplace holds {pair!r}. Give (input, output) pairs, such as inplace=((0, 0),).")
        source, output = pair
        if not 0 <= source < len(names) or output < 0:
            raise ValueError(
                f"inplace pair {pair} is out of range for the inputs {tuple(names)}. Count from 0."
            )
        if output in bound or names[source] in bound.values():
            raise ValueError(f"inplace pair {pair} repeats an input or an output. Bind each at most once.")
        bound[output] = names[source]
    return bound


class Kernel:
    """A fused operator, made by `@sf.kernel`. Call it like the function it wraps."""

    __name__: str
    __qualname__: str

    def __init__(
        self, function: Callable[..., Any], inplace: Iterable[tuple[int, int]], mixed_dtypes: bool
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._formula = Formula(function)
        parameters = inspect.signature(function).parameters.values()
        self._scalars = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
        self._bound = _destinations([p.name for p in parameters if p.name not in self._scalars], inplace)
        self._mixed_dtypes = mixed_dtypes

    def __reduce__(self) -> tuple[Any, ...] | str:
        return self.__qualname__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return run_together([self._request(self._formula.bind(args, kwargs))])[0]

    def _request(
        self, values: Mapping[str, Any], alike: Collection[str] = (), labels: Mapping[str, str] = {}
    ) -> KernelCall:
        return KernelCall(self, values, alike, labels)


class KernelCall:
    """One call of a kernel, for `run_together`.

    Args:
        alike: The arguments that must be arrays of one shape.
        labels: How errors refer to an argument, if not by its name.

    Attributes:
        arrays: The arguments that may be swept, which is to say read element by element.
        written: Those that outputs are written into.
    """

    def __init__(
        self, kernel: Kernel, values: Mapping[str, Any], alike: Collection[str], labels: Mapping[str, str]
    ) -> None:
        self._kernel, self._values, self._alike = kernel, values, alike
        self.labels = {**{name: name for name in values}, **labels}
        self.arrays = {name: v for name, v in values.items() if is_array(v) and name not in kernel._scalars}
        self.written = [values[name] for name in kernel._bound.values()]

    def _swept(self) -> list[str]:
        if self._alike:
            return list(self._alike)
        if not self.arrays:
            raise TypeError(f"{self._kernel._formula.name} was given no array. Pass at least one.")
        if larger := [name for name, array in self.arrays.items() if math.prod(array.shape) != 1]:
            return larger
        # Every array could be a scalar. Those that look like the main one are taken for arrays.
        looks = {n: (tuple(v.shape), str(getattr(v, "dtype", "")).lower()) for n, v in self.arrays.items()}
        candidates = self._kernel._bound.values() or looks
        main = max(candidates, key=lambda name: ("float" in looks[name][1], len(looks[name][0])))
        return [name for name in looks if looks[name] == looks[main]]

    def check(self, adapter: Adapter) -> formulas.Work:
        """Checks the arguments, and makes the arrays for the outputs."""
        self._adapter, labels = adapter, self.labels
        formula, bound = self._kernel._formula, self._kernel._bound
        self.destinations = {name: self._describe(name, write=True) for name in bound.values()}
        self.inputs = {n: self.destinations.get(n) or self._describe(n, write=False) for n in self._swept()}
        self._require_alike()
        # A scalar's rank counts towards a new array's shape, as in NumPy, but never widens a destination.
        shaping = self.inputs if bound else self.arrays
        shape = formulas.common_shape({labels[name]: tuple(array.shape) for name, array in shaping.items()})
        signature = Signature.of({name: buffer.shape for name, buffer in self.inputs.items()}, shape)

        others = {name: value for name, value in self._values.items() if name not in self.inputs}
        arguments, self.numbers = split(others, lambda name, v: adapter.number(labels.get(name, name), v))
        self._operator = operator = formula.trace(signature, arguments, self.numbers)
        if max(bound, default=0) >= len(operator.outputs):
            raise ValueError(
                f"inplace binds output {max(bound)}, which is out of range: {formula.name} returns "
                f"{len(operator.outputs)}. Count outputs from 0."
            )
        dtypes = {buffer.dtype for buffer in self.inputs.values()}
        compute = compute_dtype(*dtypes)
        dtype = dtypes.pop() if len(dtypes) == 1 else compute
        self._results = [self._output(index, signature, dtype) for index in range(len(operator.outputs))]
        inputs = [self._readable(index, buffer) for index, buffer in enumerate(self.inputs.values())]
        return formulas.Work(operator, shape, compute, [*inputs, *self._results])

    def _describe(self, name: str, write: bool) -> Buffer:
        value, label = self._values[name], self.labels[name]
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
        shared = {"device": True, "shape": bool(self._alike), "dtype": not self._kernel._mixed_dtypes}
        for what in filter(shared.get, shared):
            for name, buffer in rest:
                if getattr(buffer, what) != getattr(lead, what):
                    raise (TypeError if what == "dtype" else ValueError)(
                        f"{self.labels[name]} has {what} {getattr(buffer, what)}, but {self.labels[first]} "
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

    def _output(self, index: int, signature: Signature, dtype: str) -> Buffer:
        value, name = self._operator.outputs[index], self._kernel._bound.get(index)
        if name is None:
            return self._new(signature.output_shape(value), dtype)
        buffer = self.destinations[name]
        if value.is_scalar and name not in self.inputs:
            return self._new((), "float64")  # `finish` copies it
        if name not in self.inputs or not extent_within(buffer.shape, signature.shape) <= value.extent:
            raise ValueError(
                f"{self.labels[name]} has shape {buffer.shape} and is written in place, so it cannot "
                f"broadcast to {signature.output_shape(value)}. Give it that shape, or reduce the others."
            )
        return buffer

    def finish(self) -> Any:
        """What the call returns, once its program has run."""
        results = []
        for index, buffer in enumerate(self._results):
            name = self._kernel._bound.get(index)
            if name is not None and name not in self.inputs:
                with self._adapter.recording(False):
                    self.destinations[name].array[...] = buffer.array
            results.append(buffer.array if name is None else self._values[name])
        return tuple(results) if self._operator.is_tuple else results[0]


def _view(buffer: Buffer) -> tuple[Any, ...]:
    """Which elements a buffer visits, and in what order. An axis of length one has no say."""
    axes = [(size, stride) for size, stride in zip(buffer.shape, buffer.strides) if size != 1]
    return buffer.address, buffer.dtype, buffer.device, *axes


def _require_independent(calls: Sequence[KernelCall]) -> None:
    """Refuses destinations that overlap each other or an input, unless that input is the very same view."""
    uses: list[tuple[Use, int]] = []
    addresses: list[int] = []
    for call in calls:
        own = set(map(_view, call.destinations.values()))
        for name, buffer in (call.destinations | call.inputs).items():
            if name in call.destinations or _view(buffer) not in own:
                uses.append((Use(call.labels[name], buffer, name in call.destinations), len(addresses)))
                addresses.append(buffer.address)
    for reader, writer in Footprint(uses).endangered(np.array(addresses, np.int64)).items():
        raise shared_memory_error(writer, reader)


def _run(calls: Sequence[KernelCall]) -> list[Any]:
    written = [array for call in calls for array in call.written]
    # torch's adapter takes other libraries' arrays too, and it alone tells torch's autograd of a write.
    leading = [array for array in written if adapter_for([array]) is not NUMPY] or written
    adapter = adapter_for(leading or (array for call in calls for array in call.arrays.values()))
    works = [call.check(adapter) for call in calls]
    if written:
        _require_independent(calls)
    run = formulas.prepare_together(adapter, works, [call.numbers for call in calls])
    adapter.mark_written(written)
    run()
    return [call.finish() for call in calls]


def run_together(calls: Sequence[KernelCall]) -> list[Any]:
    """Checks every call, and only then runs them, with one launch for all calls of a kind."""
    if "torch._dynamo" in sys.modules:  # torch.compile may be tracing, and must not follow raw addresses
        return sys.modules["torch"].compiler.disable(_run)(calls)
    return _run(calls)


@overload
def kernel(function: Callable[..., Any], /) -> Kernel: ...


@overload
def kernel(
    *, inplace: Iterable[tuple[int, int]] = (), mixed_dtypes: bool = False
) -> Callable[[Callable[..., Any]], Kernel]: ...


def kernel(
    function: Callable[..., Any] | None = None,
    /,
    *,
    inplace: Iterable[tuple[int, int]] = (),
    mixed_dtypes: bool = False,
) -> Kernel | Callable[[Callable[..., Any]], Kernel]:
    """Turns a formula into one fused operator on NumPy, torch, Paddle or MindSpore arrays.

    Array arguments broadcast together. Numbers and one-element arrays are scalars, read at each call, and a
    keyword-only argument must be one. Autograd does not see the operator: `sf.nn.pointwise` is for that.

    Args:
        inplace: (input, output) pairs. That output is written into that input, which is also returned.
            Other outputs are new arrays: of the common shape, or 0-d for a reduction or a scalar.
        mixed_dtypes: Allow arrays of different float types. New outputs then take the widest.

    Example:
        >>> import numpy as np, stepfuse as sf
        >>> @sf.kernel(inplace=((0, 0),))
        ... def axpy(y, x, a):
        ...     return y + a * x, sf.norm(x)
        >>> y = np.zeros(2)
        >>> _, length = axpy(y, np.array([3.0, 4.0]), 2.0)
        >>> y.tolist(), float(length)
        ([6.0, 8.0], 5.0)
    """
    if function is None:
        return lambda function: Kernel(function, inplace, mixed_dtypes)
    if not callable(function):
        raise TypeError(f"sf.kernel was given {function!r}. Bind by keyword: @sf.kernel(inplace=...).")
    return Kernel(function, inplace, mixed_dtypes)
