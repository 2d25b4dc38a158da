"""`@kernel`: fused element-wise and reducing operators, whose outputs may be written into their inputs."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, overload

from stepfuse.bridge import adapter_for
from stepfuse.bridge.arrays import NUMPY
from stepfuse.lang.formula import Formula
from stepfuse.runtime import formulas
from stepfuse.runtime.kernel_call import KernelCall, Request, require_independent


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
        self, values: Mapping[str, Any], alike: Collection[str] = (), labels: Mapping[str, str] | None = None
    ) -> Request:
        """One call, for `run_together`."""
        return Request(
            self._formula, values, self._bound, self._scalars, alike, self._mixed_dtypes, labels or {}
        )


def _run(requests: Sequence[Request]) -> list[Any]:
    written = [request.values[name] for request in requests for name in request.bound.values()]
    # torch's adapter takes other libraries' arrays too, and it alone tells torch's autograd of a write.
    leading = [value for value in written if adapter_for([value]) is not NUMPY] or written
    adapter = adapter_for(leading or (value for request in requests for value in request.arrays.values()))
    calls = [KernelCall(adapter, request) for request in requests]
    require_independent(calls)
    run = formulas.prepare_together(adapter, [call.work for call in calls], [call.numbers for call in calls])
    adapter.mark_written(written)
    run()
    return [call.finish() for call in calls]


def run_together(requests: Sequence[Request]) -> list[Any]:
    """Checks every call, and only then runs them, with one launch for all calls of a kind."""
    if "torch._dynamo" in sys.modules:  # torch.compile may be tracing, and must not follow raw addresses
        return sys.modules["torch"].compiler.disable(_run)(requests)
    return _run(requests)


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
