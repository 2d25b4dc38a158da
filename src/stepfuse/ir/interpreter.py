"""The one interpreter: it computes a graph with an array library's own operators, a node at a time.

It decides branches on hyper-parameters, serves the eager back end, and gives `torch.compile` operators to
trace. It writes nothing in place. Words are held in int64.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from stepfuse.ir.dtypes import integer_dtype, numpy_dtype
from stepfuse.ir.extents import ELEMENT, Shape, shape_at
from stepfuse.ir.graph import MATH_FUNCTIONS, REDUCTIONS, Node, Shift, walk

# Operators that Python spells, and functions that NumPy and torch give one name.
_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "pow", "neg", "abs", "xor")},
    **{name: getattr(operator, name) for name in ("lt", "le", "eq", "ne")},
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "likely": lambda condition: condition,
    "shl": operator.lshift,
    "shr": operator.rshift,
}
_FUNCTIONS = ("sqrt", "floor", "minimum", "maximum", "where", *MATH_FUNCTIONS)
_WORD = 0xFFFFFFFF


class Arrays(Protocol):
    """An array library, as the interpreter needs it. Devices and dtypes go by name."""

    xp: Any  # its module, for the functions that NumPy and torch spell alike

    def zeros(self, shape: Shape, dtype: str, device: str) -> Any: ...

    def arange(self, count: int, device: str) -> Any: ...

    def convert(self, value: Any, dtype: str, device: str) -> Any:
        """A copy of a number or an array, of this type and on this device."""

    def reinterpret(self, array: Any, dtype: str) -> Any:
        """The same bytes, seen as another type of the same size."""

    def erf(self, array: Any) -> Any: ...

    def wide_device(self, device: str) -> str:
        """The nearest device that is sure to have float64."""


class NumpyArrays:
    """Implements `Arrays`."""

    xp: Any = np

    def zeros(self, shape: Shape, dtype: str, device: str) -> Any:
        return np.zeros(shape, numpy_dtype(dtype))

    def arange(self, count: int, device: str) -> Any:
        return np.arange(count, dtype=np.int64)

    def convert(self, value: Any, dtype: str, device: str) -> Any:
        return np.asarray(value).astype(numpy_dtype(dtype))

    def reinterpret(self, array: Any, dtype: str) -> Any:
        return array.view(numpy_dtype(dtype))

    def erf(self, array: Any) -> Any:
        return np.vectorize(math.erf, otypes=[array.dtype])(array)

    def wide_device(self, device: str) -> str:
        return device


HOST = NumpyArrays()


class Interpreter:
    """Computes nodes for one tensor. A subclass says where the leaves that are arrays come from.

    Args:
        numbers: The arguments and the per-tensor constants.
        shape: The tensor's. Results broadcast to it.
        compute: The type of element arithmetic.
    """

    def __init__(
        self,
        library: Arrays,
        numbers: Mapping[Any, Any],
        shape: Shape = (),
        compute: str = "float64",
        device: str = "cpu",
    ) -> None:
        self.library, self.xp = library, library.xp
        self.numbers, self.shape, self.compute, self.device = numbers, shape, compute, device
        self.wide = library.wide_device(device)

    def run(self, roots: Sequence[Node]) -> list[Any]:
        """The roots' values. Other values are dropped after their last use."""
        order = walk(roots)
        uses = Counter([*roots, *(arg for current in order for arg in current.args)])
        values: dict[Node, Any] = {}
        for current in order:
            value = self.apply(current, *(values[arg] for arg in current.args))
            values[current] = value & _WORD if current.kind == "word" else value
            for arg in current.args:
                uses[arg] -= 1
                if not uses[arg]:
                    del values[arg]
        return [values[root] for root in roots]

    def apply(self, current: Node, *args: Any) -> Any:
        op = current.op
        if op in _OPERATORS:
            return _OPERATORS[op](*args)
        if op == "erf":
            return self.library.erf(*args)
        if op in _FUNCTIONS:
            return getattr(self.xp, "arctan2" if op == "atan2" else op)(*args)
        if current.extent == ELEMENT:
            real, device = self.compute, self.device
        else:
            real, device = "float64", self.wide
        dtype = {"real": real, "word": "int64", "bool": "bool"}[current.kind]
        return self.library.convert(self.untyped(current, *args), dtype, device)

    def untyped(self, current: Node, value: Any = None) -> Any:
        """The result of any other operator, before it takes the node's type."""
        op, library = current.op, self.library
        device = self.device if current.extent == ELEMENT else self.wide
        if op == "const":
            return current.attr
        if op in ("arg", "tensor_constant", "input"):
            return self.numbers[current.attr]
        if op in REDUCTIONS:
            return self._reduce(current, value)
        if op == "index":
            return library.arange(math.prod(self.shape), device).reshape(self.shape)
        if op in ("bits", "half_bits"):
            single = library.convert(value, "float32", device)
            real = single if op == "bits" else library.convert(single, "float16", device)
            return library.reinterpret(real, "int32" if op == "bits" else "int16")
        if op in ("from_bits", "from_half"):
            dtype = "float32" if op == "from_bits" else "float16"
            return library.reinterpret(library.convert(value, integer_dtype(dtype), device), dtype)
        if op == "round":
            return library.convert(value, current.attr, device)
        if op == "shift":
            return self.shifted(value, [current.attr.within(int(self.shape[-1]))], device)
        if op == "to_real":
            return library.convert(value, "int32", device)
        assert op in ("spread", "to_word"), op
        return value

    def shifted(self, array: Any, shifts: Sequence[Shift], device: str) -> Any:
        """An array, read at other columns."""
        if not (shifts and array.ndim and array.shape[-1] > 1):
            return array
        columns = self.library.arange(array.shape[-1], device)
        for shift in shifts:
            columns = shift.source(columns)
        return array[..., columns]

    def _reduce(self, reduction: Node, value: Any) -> Any:
        shape = shape_at(reduction.args[0].extent, self.shape)
        wide = self.library.convert(value, "float64", self.wide)
        if tuple(wide.shape) != shape:  # torch's batched gradients have no `broadcast_to`
            wide = wide + self.library.zeros(shape, "float64", self.wide)
        axes = tuple(axis for axis in range(-len(shape), 0) if axis in reduction.extent)
        if reduction.op == "sumsq":
            wide = wide * wide
        if not axes:
            result = wide
        elif reduction.op != "max":
            result = wide.sum(axes, keepdims=True)
        elif 0 in shape:
            result = wide.sum(axes, keepdims=True) - math.inf
        else:
            result = self.xp.amax(wide, axes, keepdims=True)
        return result.reshape(()) if reduction.is_scalar else result


def evaluate(root: Node, numbers: Mapping[Any, Any]) -> Any:
    """The value of a scalar that depends on readable arguments alone."""
    with np.errstate(all="ignore"):
        return Interpreter(HOST, numbers).run([root])[0].item()
