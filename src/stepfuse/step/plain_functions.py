"""The language's functions on real arrays, for a rule that runs as ordinary Python.

They are written afresh, from the array library's own operators, so that they can check the compiler. Only the
random numbers are the compiler's, so that a run can be reproduced.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from stepfuse.ir.dtypes import compute_dtype, dtype_name
from stepfuse.ir.graph import Callee
from stepfuse.ir.interpreter import Interpreter
from stepfuse.lang import bits
from stepfuse.lang.functions import Axis, from_the_end, plain_functions
from stepfuse.lang.state import STEP
from stepfuse.runtime.adapter import Adapter
from stepfuse.runtime.calls import checked_results
from stepfuse.runtime.tasks import Buffer

_SAME_NAME = ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "abs", "minimum", "maximum")


class Unfinished(BaseException):
    """Stops a rule at a total that other parameters have yet to add to."""

    def __init__(self, term: float) -> None:
        self.term = term


class _Size(int):
    """A number, as in a rule, and still a method for torch's own use."""

    shape: Any

    def __call__(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]


@functools.cache
def _as_in_a_rule(base: Any) -> type:
    """The library's array, except that conditions count as 0 or 1, and that `size` is a number."""

    def counting(name: str) -> Callable[..., Any]:
        def method(*values: Any) -> Any:
            numbers = [v * 1.0 if str(getattr(v, "dtype", "")).endswith("bool") else v for v in values]
            return getattr(base, name)(*numbers)

        return method

    def size(array: Any) -> int:
        number = _Size(math.prod(array.shape))
        number.shape = array.shape
        return number

    def truth(array: Any) -> bool:
        if (functions := plain_functions.get()) is not None:
            functions.has_branched = True
        return base.__bool__(array)

    members = {name: counting(name) for name in ("__add__", "__sub__", "__rsub__", "__neg__")}
    return type(base.__name__, (base,), {**members, "size": property(size), "__bool__": truth})


class PlainFunctions:
    """Has a method for each function that is marked `has_plain_form`, for one parameter."""

    def __init__(self, adapter: Adapter, param: Buffer, position: int, count: float) -> None:
        self._adapter, self._param, self.xp = adapter, param, adapter.xp
        self._base: Any = type(adapter.zeros((), "float32", "cpu"))
        self._where_and_when = {"position": position, "origin": 0, STEP.attr: count}
        self.compute = compute_dtype(param.dtype)

    def begin(self, totals: Sequence[float], group_norm: float) -> None:
        """Readies them for one run of the rule, with the totals that are known so far."""
        self._totals, self._group_norm, self._streams = iter(totals), group_norm, itertools.count()
        self.has_branched = False  # on an array, such as `state.step`, so that later steps may go another way

    def _viewed(self, array: Any, kind: type) -> Any:
        return array.as_subclass(kind) if hasattr(array, "as_subclass") else array.view(kind)

    def array(self, value: Any, dtype: str | None = None) -> Any:
        """A copy, in the type of element arithmetic unless another is given."""
        copy = self._adapter.convert(value, dtype or self.compute, self._param.device)
        return self._viewed(copy, _as_in_a_rule(self._base))

    def scalar(self, value: Any) -> Any:
        return self.array(value, "float64")

    def unwrapped(self, array: Any) -> Any:
        return self._viewed(array, self._base)

    def _real(self, value: Any) -> Any:
        return self.array(value) if getattr(value, "ndim", 0) else self.scalar(value)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _SAME_NAME:
            raise AttributeError(name)
        function = getattr(self.xp, name)
        return lambda *args, **named: self._real(function(*map(self._real, (*args, *named.values()))))

    def rsqrt(self, x: Any) -> Any:
        return self._real(x) ** -0.5

    def erf(self, x: Any) -> Any:
        return self._real(self._adapter.erf(self._real(x)))

    def atan2(self, y: Any, x: Any) -> Any:
        return self._real(self.xp.arctan2(self._real(y), self._real(x)))

    def lerp(self, start: Any, end: Any, weight: Any) -> Any:
        return self._real((1 - weight) * start + weight * end)

    def sign(self, x: Any) -> Any:
        return self._real(x > 0) - self._real(x < 0)

    def clip(self, x: Any, min: Any = None, max: Any = None) -> Any:
        x = self._real(x) if min is None else self.maximum(x, min)
        return x if max is None else self.minimum(x, max)

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        return self._real(self.xp.where(self._real(condition) != 0, self._real(a), self._real(b)))

    def _reduce(self, function: Callable[..., Any], x: Any, axis: Axis) -> Any:
        x = self.scalar(x)
        if axis is None or not x.ndim:
            return self.scalar(function(x))
        return self.array(function(x, tuple(from_the_end(axis, x.ndim)), keepdims=True))

    def sum(self, x: Any, axis: Axis = None) -> Any:
        return self._reduce(self.xp.sum, x, axis)

    def mean(self, x: Any, axis: Axis = None) -> Any:
        return self._reduce(self.xp.mean, x, axis)

    def max(self, x: Any, axis: Axis = None) -> Any:
        return self._reduce(self.xp.amax, x, axis) if self._real(x).size else self.sum(x, axis) - math.inf

    def min(self, x: Any, axis: Axis = None) -> Any:
        return -self.max(-self._real(x), axis)

    def norm(self, x: Any, axis: Axis = None) -> Any:
        return self.sum(self.scalar(x) ** 2, axis) ** 0.5

    def total(self, x: Any) -> Any:
        known = next(self._totals, None)
        if known is None:
            raise Unfinished(float(self.sum(x)))
        return self.scalar(known)

    def group_grad_norm(self) -> Any:
        return self.scalar(self._group_norm)

    def call(
        self,
        function: Callable[..., Any],
        /,
        *values: Any,
        results: int = 1,
        batched: bool = False,
        dtype: Any = None,
        **options: Any,
    ) -> Any:
        args = []
        for value in values:
            if getattr(value, "ndim", 0):
                own = dtype_name(value.dtype)
                wanted = dtype_name(dtype) if dtype and own == self.compute else own
                value = self.unwrapped(self.array(value, wanted))
                value = value[None] if batched else value
            elif hasattr(value, "shape"):
                value = float(value)
            args.append(value)
        callee = Callee(function, batched=batched, results=results)
        parts = checked_results(callee, function(*args, **options), 1, self._adapter, self._param.device)
        parts = [part[0] if batched else part for part in parts]
        parts = [part if "int" in str(getattr(part, "dtype", "")) else self._real(part) for part in parts]
        return tuple(parts) if results > 1 else parts[0]

    def rand(self, seed: Any = None) -> Any:
        drawn = bits.drawn(float(seed or 0), next(self._streams), in_rule=True)
        place = (self._param.shape, self.compute, self._param.device)
        return self.array(Interpreter(self._adapter, self._where_and_when, *place).run([drawn.node])[0])

    def randn(self, seed: Any = None) -> Any:
        return self.sqrt(-2 * self.log(1 - self.rand(seed))) * self.cos(2 * math.pi * self.rand(seed))
