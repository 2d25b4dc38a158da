"""`pointwise`: your own formula as a fused, differentiable function."""

import functools
import sys
import uuid
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch

from stepfuse.lang.expr import Expr
from stepfuse.lang.formula import Formula
from stepfuse.nn.function import evaluate

_functions: WeakValueDictionary[str, "PointwiseFunction"] = WeakValueDictionary()


def _call_pointwise(handle: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo records this call without reading it, and the compiler's next stage sees torch's operators.

    The function comes by handle because Dynamo guards on a string's value, but takes any two closures of
    the same code for each other.
    """
    function = _functions[handle]
    if Expr in map(type, (*args, *kwargs.values()) if kwargs else args):
        return function._function(*args, **kwargs)  # inside another formula, whose kernel it joins
    formula = function._formula
    is_positional = not kwargs and len(args) == formula.arity
    return evaluate(formula, args if is_positional else formula.bind(args, kwargs))


class PointwiseFunction:
    """What `pointwise` returns. Call it like the function it wraps."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._formula = Formula(function, spread_numbers=True)
        self._handle = uuid.uuid4().hex
        _functions[self._handle] = self
        torch.compiler.allow_in_graph(_call_pointwise)  # not at import, since this loads Dynamo

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _call_pointwise(self._handle, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...] | str:
        # As a decorator this object has taken the function's name, under which pickle would look for that.
        name: str = getattr(self, "__qualname__", "")
        module = sys.modules.get(self.__module__)
        found = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)
        return name if found is self else (pointwise, (self._function,))


def pointwise(fn: Callable[..., Any]) -> PointwiseFunction:
    """Turns a formula into an autograd function with one fused kernel forward and one backward.

    The gradient is derived from the formula, and only the inputs are saved for it. Tensors broadcast and
    their types promote as in torch. Numbers are read at each call, and an `if` on one picks the kernel.

    Args:
        fn: A function of named arguments, written with operators and `sf.exp`, `sf.where` and their kin. It
            returns a value or a tuple of values.

    Example:
        >>> import torch, stepfuse as sf
        >>> @sf.nn.pointwise
        ... def swiglu(gate, up):
        ...     return gate * (0.5 + 0.5 * sf.tanh(gate / 2)) * up
        >>> gate = torch.zeros(2, requires_grad=True)
        >>> swiglu(gate, torch.tensor([1.0, 4.0])).sum().backward()
        >>> gate.grad.tolist()
        [0.5, 2.0]
    """
    if not callable(fn):
        raise TypeError(f"fn={fn!r} is not a function. Give a formula, such as lambda x: x * sf.tanh(x).")
    return PointwiseFunction(fn)
