"""`Expr`, the value that a traced function computes with: Python's operators build graph nodes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextvars import ContextVar
from numbers import Real
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np

from stepfuse.ir.extents import ARRAY, TENSOR
from stepfuse.ir.graph import Callee, Kind, Node, Size, const, node, spread

if TYPE_CHECKING:
    from stepfuse.lang.tracing import Paths

# While a function is traced, this answers the questions that Python asks of its values.
tracing: ContextVar[Paths] = ContextVar("tracing")

_LARGEST_UNROLLED_POWER = 8
# NumPy calls these for the operators of its own numbers, as in `np.float64(2) * grad`.
_NUMPY_OPERATORS: dict[Any, Any] = {
    **{np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul, np.power: operator.pow},
    **{np.divide: operator.truediv, np.floor_divide: operator.floordiv, np.remainder: operator.mod},
    **{np.less: operator.lt, np.less_equal: operator.le, np.equal: operator.eq, np.not_equal: operator.ne},
    **{np.greater: operator.gt, np.greater_equal: operator.ge},
    **{np.bitwise_and: operator.and_, np.bitwise_or: operator.or_, np.bitwise_xor: operator.xor},
}
# What to tell someone who treats a traced value as an array of NumPy's or torch's.
_SAME_NAME = ("abs", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "sign", "sin", "cos")
_REDUCTIONS = ("sum", "mean", "max", "min", "norm")
_SPELLINGS = {
    **{name: f"sf.{name}(x)" for name in _SAME_NAME},
    **{name: f"sf.{name}(x), or sf.{name}(x, axis=...)" for name in _REDUCTIONS},
    **{name: f"sf.{name}(x, y)" for name in ("minimum", "maximum", "atan2")},
    **{"arctan2": "sf.atan2(y, x)", "lerp": "sf.lerp(start, end, weight)"},
    **{"rand_like": "sf.rand()", "randn_like": "sf.randn()"},
    **dict.fromkeys(("clip", "clamp", "clamp_min", "clamp_max"), "sf.clip(x, min, max)"),
    **dict.fromkeys(("pow", "power"), "x ** y"),
    **dict.fromkeys(("mul", "multiply"), "x * y"),
    **dict.fromkeys(("div", "divide"), "x / y"),
    **dict.fromkeys(("sub", "subtract"), "x - y"),
    **dict.fromkeys(("vector_norm", "linalg_norm", "linalg_vector_norm"), "sf.norm(x)"),
    **dict.fromkeys(("clone", "copy", "detach", "float", "data"), "x itself"),
    **{"absolute": "sf.abs(x)", "amax": "sf.max(x, axis=...)", "amin": "sf.min(x, axis=...)"},
    **{"add": "x + y", "square": "x * x", "reciprocal": "1 / x", "where": "sf.where(condition, x, y)"},
    **dict.fromkeys(("matmul", "mm", "dot"), "x @ y"),
    **dict.fromkeys(("t", "mT", "transpose"), "x.T"),
    **{"numel": "x.size", "dim": "x.ndim", "zeros_like": "0.0", "ones_like": "1.0"},
}


def _remedy(name: str) -> str:
    """How to write a function or a method of this name in a formula."""
    spelling = _SPELLINGS.get(name.removesuffix("_"))
    if spelling is None:
        return "Use operators and sf's functions, such as sf.sqrt(x), or in a rule sf.call(function, x)."
    if name.endswith("_"):
        return f"Write {spelling}, and assign the result: nothing changes in place."
    return f"Write {spelling}."


def _foreign_call(library: str, function: Any) -> TypeError:
    name = getattr(function, "__name__", str(function))
    return TypeError(
        f"{library}.{name} cannot take a traced value, which holds no numbers. {_remedy(name)} "
        "Pass any array that the formula needs as an argument."
    )


def _operator(op: str, reflected: bool = False, kind: Kind = "real") -> Callable[[Expr, Value], Expr]:
    """The method for a binary operator. If it is reflected, `self` is the right operand."""

    def method(self: Expr, other: Value) -> Expr:
        return apply(op, other, self, kind=kind) if reflected else apply(op, self, other, kind=kind)

    return method


class Expr:
    """A number or a tensor inside a rule. It records what is done to it and holds no values."""

    __slots__ = ("node",)

    def __init__(self, node: Node) -> None:
        self.node = node
        if (paths := tracing.get(None)) is not None:
            paths.count_value()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks this, so that a traced number passes for the number that it stands for."""
        paths, value = tracing.get(None), self.node
        if paths is not None and value.is_scalar and value.kind == "real" and not value.depth:
            return paths.number_type(value)
        return type(self)

    @property
    def ndim(self) -> int:
        """The number of axes. It picks the kernel."""
        if self.node.extent == ARRAY:
            raise TypeError(
                "The shape of a call's result, or of shaped state, is not known until the step runs. Ask "
                "`param` for its shape, or ask inside the function that you give to sf.call."
            )
        return tracing.get().ndim(self.node)

    @property
    def shape(self) -> tuple[Expr, ...]:
        """The size of each axis, as a per-tensor number."""
        axes = range(-self.ndim, 0)
        return tuple(leaf("tensor_constant", Size(frozenset({axis}) - self.node.extent)) for axis in axes)

    @property
    def size(self) -> Expr:
        """The number of elements, as a per-tensor number."""
        if self.node.extent == ARRAY:
            return Expr(spread(node("reduce", self.node, attr=("size", None)), TENSOR))
        return leaf("tensor_constant", Size(TENSOR - self.node.extent))

    @property
    def T(self) -> Expr:
        """A matrix's transpose, for use with `@`."""
        return library_call(Callee(transpose), self)

    def __matmul__(self, other: Expr) -> Expr:
        return library_call(Callee(operator.matmul), self, other)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", reflected=True)
    __le__, __ge__ = _operator("le"), _operator("le", reflected=True)
    __and__ = __rand__ = _operator("and", kind="bool")
    __or__ = __ror__ = _operator("or", kind="bool")
    __xor__ = __rxor__ = _operator("xor", kind="bool")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __rpow__ = _operator("pow", reflected=True)

    def __floordiv__(self, other: Value) -> Expr:
        return apply("floor", self / other)

    def __rfloordiv__(self, other: Value) -> Expr:
        return apply("floor", other / self)

    def __mod__(self, other: Value) -> Expr:
        return self - self // other * other

    def __rmod__(self, other: Value) -> Expr:
        return other - other // self * self

    def __pow__(self, exponent: Value) -> Expr:
        if not isinstance(exponent, Expr) and isinstance(exponent, Real):
            size = abs(float(exponent))
            if size == 0.5 or (size.is_integer() and 0 < size <= _LARGEST_UNROLLED_POWER):
                result = apply("sqrt", self) if size == 0.5 else +self
                for _ in range(int(size) - 1):
                    result = result * self
                return 1 / result if exponent < 0 else result
        return apply("pow", self, exponent)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __pos__(self) -> Expr:
        return Expr(as_node(self))

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __eq__(self, other: Any) -> Any:
        return apply("eq", self, other) if _is_comparable(other) else NotImplemented

    def __ne__(self, other: Any) -> Any:
        return apply("ne", self, other) if _is_comparable(other) else NotImplemented

    def __invert__(self) -> Expr:
        return apply("not", self, kind="bool")

    def __bool__(self) -> bool:
        if not self.node.is_scalar or self.node.depth or tracing.get(None) is None:
            raise TypeError(
                "`if`, `and`, `or`, `min` and `max` cannot branch on a tensor's values, which are unknown "
                "when the kernel is compiled. Use sf.where(condition, a, b), with & and | between "
                "conditions, or sf.minimum and sf.maximum."
            )
        return tracing.get().decide(as_node(self, "bool"))

    def __index__(self) -> int:
        if tracing.get(None) is None:
            self.__float__()
        return tracing.get().pin(as_node(self))

    def __float__(self) -> NoReturn:
        raise TypeError(
            "A traced value is read when the kernel runs, so it cannot become a Python number. Use "
            "operators and stepfuse's functions (sf.sqrt, sf.exp, sf.log, ...) in place of math's."
        )

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"A traced value has no attribute {name!r}. {_remedy(name)}")

    def __getitem__(self, *index: Any) -> NoReturn:
        raise TypeError(
            "A traced value cannot be indexed or sliced. Assign the whole of it, as in `state.m = ...`, "
            "choose elements with sf.where, or reduce along an axis with sf.mean(x, axis=...)."
        )

    __setitem__ = __getitem__
    __iter__ = None

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"A traced value cannot become a NumPy array. {_remedy('')}")

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if ufunc not in _NUMPY_OPERATORS or method != "__call__" or kwargs:
            raise _foreign_call("np", ufunc)
        numbers = [x.item() if type(x) is np.ndarray and not x.ndim else x for x in inputs]
        return _NUMPY_OPERATORS[ufunc](*(x if isinstance(x, Expr) else Expr(as_node(x)) for x in numbers))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> NoReturn:
        raise _foreign_call("np", function)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        raise _foreign_call("torch", function)

    def __repr__(self) -> str:
        return f"Expr({self.node!r})"


Value: TypeAlias = Expr | float


def _is_comparable(other: Any) -> bool:
    return isinstance(other, Expr) or not (other is None or isinstance(other, str))


def as_node(value: Value, kind: Kind = "real") -> Node:
    """The node for a value. Conditions count as 0 or 1, and numbers are true unless zero."""
    if isinstance(value, Expr):
        found = value.node
        if found.kind == "bool" and kind == "real":
            return node("where", found, const(1.0), const(0.0))
        if found.kind == "real" and kind == "bool":
            return node("ne", found, const(0.0))
        return found
    if not isinstance(value, (Real, np.bool_)):
        raise TypeError(
            f"A formula can compute with its arguments and with real numbers, not with {value!r} "
            f"({type(value).__name__}). Pass the value in as an argument."
        )
    if kind == "word":
        return const(int(value) & 0xFFFFFFFF)
    return const(bool(value) if kind == "bool" else float(value))


def apply(op: str, *values: Value, kind: Kind = "real") -> Expr:
    """`op(*values)`, with the values taken as `kind`, or as words if one of them is a word."""
    if any(isinstance(value, Expr) and value.node.kind == "word" for value in values):
        kind = "word"
    elif op in ("shl", "shr"):
        raise TypeError("<< and >> do not apply to real numbers. Multiply by a power of two.")
    return Expr(node(op, *(as_node(value, kind) for value in values)))


def leaf(op: str, attr: Any = None) -> Expr:
    """An expression with no arguments."""
    return Expr(node(op, attr=attr))


def transpose(matrix: Any) -> Any:
    if matrix.ndim != 2:
        raise ValueError(f".T is for matrices, and was given shape {tuple(matrix.shape)}. Branch on `ndim`.")
    return matrix.T


def library_call(callee: Callee, *values: Value) -> Expr:
    """What the array library makes of some values, each of which it is given whole."""
    paths = tracing.get(None)
    if paths is None or not paths.counts_steps:
        raise TypeError(
            f"{callee.name} would be a library call, and only a rule can make one. Compute it outside the "
            "formula, and pass the result in."
        )
    return Expr(node("call", *map(as_node, values), attr=callee))
