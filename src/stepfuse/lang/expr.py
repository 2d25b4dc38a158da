"""`Expr`, the value that a traced function computes with: Python's operators build graph nodes."""

from __future__ import annotations

from contextvars import ContextVar
from numbers import Real
from typing import Any, NoReturn, Protocol, TypeAlias

import numpy as np

from stepfuse.lang.graph import Kind, Node, const, node


class Branches(Protocol):
    """Answers the questions that Python's control flow asks of a traced value."""

    def decide(self, condition: Node) -> bool: ...

    def pin(self, value: Node) -> int: ...


branches: ContextVar[Branches] = ContextVar("branches")

_LARGEST_UNROLLED_POWER = 8


class Expr:
    """A number or a tensor inside a rule. It records what is done to it and holds no values."""

    __slots__ = ("node",)
    __array_ufunc__ = None

    def __init__(self, node: Node) -> None:
        self.node = node

    def __add__(self, other: Value) -> Expr:
        return apply("add", self, other)

    def __radd__(self, other: Value) -> Expr:
        return apply("add", other, self)

    def __sub__(self, other: Value) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: Value) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Value) -> Expr:
        return apply("mul", self, other)

    def __rmul__(self, other: Value) -> Expr:
        return apply("mul", other, self)

    def __truediv__(self, other: Value) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: Value) -> Expr:
        return apply("div", other, self)

    def __floordiv__(self, other: Value) -> Expr:
        return apply("floor", self / other)

    def __rfloordiv__(self, other: Value) -> Expr:
        return apply("floor", other / self)

    def __mod__(self, other: Value) -> Expr:
        return self - self // other * other

    def __rmod__(self, other: Value) -> Expr:
        return other - other // self * self

    def __pow__(self, exponent: Value) -> Expr:
        if isinstance(exponent, Real):
            size = abs(float(exponent))
            if size == 0.5 or (size.is_integer() and 0 < size <= _LARGEST_UNROLLED_POWER):
                result = apply("sqrt", self) if size == 0.5 else +self
                for _ in range(int(size) - 1):
                    result = result * self
                return 1 / result if exponent < 0 else result
        return apply("pow", self, exponent)

    def __rpow__(self, base: Value) -> Expr:
        return apply("pow", base, self)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __pos__(self) -> Expr:
        return Expr(as_node(self))

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __lt__(self, other: Value) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: Value) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: Value) -> Expr:
        return apply("lt", other, self)

    def __ge__(self, other: Value) -> Expr:
        return apply("le", other, self)

    def __eq__(self, other: Any) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else apply("eq", self, other)

    def __ne__(self, other: Any) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else apply("ne", self, other)

    def __and__(self, other: Value) -> Expr:
        return apply("and", self, other, kind="bool")

    def __or__(self, other: Value) -> Expr:
        return apply("or", self, other, kind="bool")

    def __xor__(self, other: Value) -> Expr:
        return apply("xor", self, other, kind="bool")

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __invert__(self) -> Expr:
        return apply("not", self, kind="bool")

    def __lshift__(self, count: Value) -> Expr:
        return apply("shl", self, count)

    def __rshift__(self, count: Value) -> Expr:
        return apply("shr", self, count)

    def __bool__(self) -> bool:
        if self.node.element or self.node.depth or branches.get(None) is None:
            raise TypeError(
                "`if`, `and`, `or`, `min` and `max` cannot branch on a tensor's values, which are unknown "
                "when the kernel is compiled. Use sf.where(condition, a, b), with & and | between "
                "conditions, or sf.minimum and sf.maximum."
            )
        return branches.get().decide(as_node(self, "bool"))

    def __index__(self) -> int:
        if branches.get(None) is None:
            self.__float__()
        return branches.get().pin(as_node(self))

    def __float__(self) -> NoReturn:
        raise TypeError(
            "A traced value is read when the kernel runs, so it cannot become a Python number. Use "
            "operators and stepfuse's functions (sf.sqrt, sf.exp, sf.log, ...) in place of math's."
        )

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"A traced value has no attribute {name!r}. Use operators and stepfuse's functions, "
            "such as sf.sqrt(x) and sf.norm(x)."
        )

    def __repr__(self) -> str:
        return f"Expr({self.node!r})"


Value: TypeAlias = Expr | float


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
