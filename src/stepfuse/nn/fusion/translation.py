"""Compiles a small module, such as a norm or an activation, from the operators that its `forward` calls.

`forward` runs at every call, on a symbol that records. So the kernel is always that of today's attributes and
branches, and whatever the module does that is not in the table below sends it back to torch.
"""

from __future__ import annotations

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stepfuse.bridge.tensors import private
from stepfuse.lang import functions, reductions
from stepfuse.lang.expr import Expr
from stepfuse.nn.fusion.deferred import METADATA
from stepfuse.nn.routing import Route, is_eager
from stepfuse.rules import layers

# A function, and each operand's kind ("value", "tensor", "number" or "literal") with an index or a value.
Step = tuple[Callable[..., Expr], tuple[tuple[str, Any], ...]]

_MOST_TENSORS, _MOST_STEPS = 4, 64


def _square(x: Expr) -> Expr:
    return x * x


def _variance(x: Expr) -> Expr:
    return reductions.mean(_square(x - reductions.mean(x, -1)), -1)


def _spelled(table: dict[str, Any]) -> dict[Any, Any]:
    """A table by names, as one by each of torch's functions that has such a name."""
    owners = (torch, Tensor, functional)
    names = [(name, value) for words, value in table.items() for name in words.split()]
    return {getattr(owner, name): value for name, value in names for owner in owners if hasattr(owner, name)}


_UNARY = _spelled(
    {
        **{
            name: getattr(functions, name) for name in ("sqrt", "rsqrt", "exp", "log", "log1p", "tanh", "erf")
        },
        **{name: getattr(layers, name) for name in ("sigmoid", "relu", "silu", "gelu")},
        **{"neg": operator.neg, "abs": operator.abs, "square": _square},
    }
)
_BINARY = _spelled(
    {
        "add __add__ __radd__": operator.add,
        "mul __mul__ __rmul__": operator.mul,
        "sub __sub__": operator.sub,
        "div __truediv__": operator.truediv,
        "__rsub__": lambda a, b: b - a,
        "__rtruediv__": lambda a, b: b / a,
    }
)
_POWERS = _spelled({"pow __pow__": None})
_ALONG_ROWS = _spelled(
    {"mean": lambda x: reductions.mean(x, -1), "sum": lambda x: reductions.sum(x, -1), "var": _variance}
)
_CASTS = _spelled({"to type_as": None}).keys() | {Tensor.float, Tensor.bfloat16, Tensor.half}


class Untranslatable(BaseException):
    """Says why. It is no `Exception`, so that the module's own handlers let it through."""


class _Symbol(Tensor):
    tape: Tape
    index: Any

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with private.without_subclass_dispatch():
            if func in METADATA:
                return func(*args, **(kwargs or {}))
            for arg in args:
                if isinstance(arg, _Symbol):
                    return arg.tape.record(func, args, dict(kwargs or {}))
        raise Untranslatable(f"it calls {func.__name__}")

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise Untranslatable(f"it calls {func.__name__}")


class Tape:
    """What one call of `forward` does to its input."""

    def __init__(self, forward: Callable[[Tensor], Any], input: Tensor) -> None:
        self.steps: list[Step] = []
        self.tensors: list[Tensor] = []
        self.numbers: list[float] = []
        self._shape, self._device, self._is_recording = input.shape, input.device, torch.is_grad_enabled()
        self._needs_grad = self._is_recording and input.requires_grad
        self._dtypes: set[torch.dtype] = set()
        self._symbols: list[weakref.ref[_Symbol]] = []
        result = forward(self._symbol(0, input.shape, input.dtype))
        if not (isinstance(result, _Symbol) and result.tape is self and result.shape == input.shape):
            raise Untranslatable("its output is not one tensor of its input's shape")
        self.last, self.dtype = result.index, result.dtype
        del result
        if any(symbol() is not None for symbol in self._symbols):
            raise Untranslatable("it keeps what it computes")
        # A kernel computes in float32 throughout, which would undo a rounding that is there on purpose.
        if not self._dtypes <= {input.dtype, self.dtype, torch.float32} or torch.float64 in self._dtypes:
            raise Untranslatable("it computes in a type of its own")
        if self.last < 2:
            raise Untranslatable("torch has it as one operator")

    def _symbol(self, index: int, shape: Sequence[int], dtype: torch.dtype) -> _Symbol:
        if not dtype.is_floating_point or dtype.itemsize < 2:
            raise Untranslatable("it computes in a type of its own")
        symbol = private.hollow_tensor(
            _Symbol, shape, dtype=dtype, device=self._device, requires_grad=self._needs_grad
        )
        symbol.tape, symbol.index = self, index
        self._dtypes.add(dtype)
        self._symbols.append(weakref.ref(symbol))
        return symbol

    def _operand(self, value: Any) -> tuple[str, Any]:
        if isinstance(value, _Symbol) and value.tape is self:
            return "value", value.index
        if type(value) in (int, float):
            self.numbers.append(float(value))
            return "number", len(self.numbers) - 1
        if isinstance(value, Tensor) and is_eager(value) and value.device == self._device:
            pairs = zip(reversed(value.shape), reversed(self._shape))
            fits = value.ndim <= len(self._shape) and all(own in (1, full) for own, full in pairs)
            if fits and len(self.tensors) < _MOST_TENSORS:
                self.tensors.append(value)
                return "tensor", len(self.tensors) - 1
        raise Untranslatable("it has an operand that no kernel takes")

    def _step(
        self, function: Callable[..., Expr], operands: Sequence[Any], *literals: Any, width: int = 0
    ) -> _Symbol:
        self.steps.append((function, (*map(self._operand, operands), *(("literal", x) for x in literals))))
        arrays = [value for value in operands if isinstance(value, Tensor) and value.ndim]
        dtype = functools.reduce(torch.promote_types, [array.dtype for array in arrays])
        width = width or max(array.shape[-1] for array in arrays)
        return self._symbol(len(self.steps), (*self._shape[:-1], width), dtype)

    def record(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> _Symbol:
        if torch.is_grad_enabled() != self._is_recording:  # as in `no_grad`, or a custom autograd function
            raise Untranslatable("it has a gradient of its own")
        if len(self.steps) >= _MOST_STEPS:
            raise Untranslatable("it is too long")
        if kwargs.get("inplace") is False:
            del kwargs["inplace"]
        first = args[0]
        if func in _BINARY and len(args) == 2 and not kwargs:
            return self._step(_BINARY[func], args)
        if isinstance(first, _Symbol):
            if func in _UNARY and len(args) == 1 and not kwargs:
                return self._step(_UNARY[func], args)
            if func is functional.gelu and kwargs == {"approximate": "tanh"}:
                return self._step(layers.gelu_tanh, args)
            is_power = func in _POWERS and len(args) == 2 and not kwargs and type(args[1]) in (int, float)
            if is_power and args[1] in (-2, -1, -0.5, 0.5, 2, 3, 4):
                return self._step(operator.pow, args[:1], args[1])
            if (
                func in _ALONG_ROWS
                and self._is_along_rows(func, args[1:], kwargs)
                and first.shape == self._shape
            ):
                return self._step(_ALONG_ROWS[func], args[:1], width=1)
            if func in _CASTS:
                samples = [
                    torch.empty(0, dtype=a.dtype, device=a.device) if isinstance(a, Tensor) else a
                    for a in args
                ]
                if (
                    "memory_format" not in kwargs
                    and (found := func(*samples, **kwargs)).device == self._device
                ):
                    return self._symbol(first.index, first.shape, found.dtype)
        raise Untranslatable(f"it calls {func.__name__}")

    def _is_along_rows(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        is_variance = _ALONG_ROWS[func] is _variance
        if len(args) > (1 if is_variance else 2):
            return False
        given = {**dict(zip(("dim", "keepdim"), args)), **kwargs}
        if given.pop("dim", None) not in (-1, (-1,), [-1], len(self._shape) - 1) or not given.pop(
            "keepdim", 0
        ):
            return False
        return given in ({"unbiased": False}, {"correction": 0}) if is_variance else not given


@functools.lru_cache(maxsize=256)
def _program(steps: tuple[Step, ...]) -> Callable[..., Expr]:
    def run(x: Expr, tensors: Sequence[Expr], numbers: Sequence[Expr]) -> Expr:
        known: dict[str, Any] = {"value": [x], "tensor": tensors, "number": numbers}
        for function, operands in steps:
            known["value"].append(
                function(*[key if kind == "literal" else known[kind][key] for kind, key in operands])
            )
        return known["value"][-1]

    return run


def _formula(x: Expr, program: Any, numbers: Any, a: Any, b: Any, c: Any, d: Any) -> Expr:
    return program(x, (a, b, c, d), numbers)


ROUTE = Route(_formula, decisive=True, float32=1, bfloat16=1, float16=1)


@torch.overrides.wrap_torch_function(lambda forward, input: (input,))  # so it runs outside the scope's mode
def translated(forward: Callable[[Tensor], Any], input: Tensor) -> Tensor | None:
    """`forward(input)` as one kernel, or None if this call is for torch."""
    if not (ROUTE.takes(input) and input.ndim and input.numel()):
        return None
    if input.is_cuda and torch.is_autocast_enabled("cuda"):  # which changes the types of several operators
        return None
    try:
        tape = Tape(forward, input)
    except Untranslatable:
        return None
    program, tensors = (
        _program(tuple(tape.steps[: tape.last])),
        dict(itertools.zip_longest("abcd", tape.tensors)),
    )
    return ROUTE.run(input, tape.dtype, program=program, numbers=tape.numbers, **tensors)
