"""The expression graph: one immutable, interned node type, and walks over it.

A node is a *scalar* (one float64 per tensor) or an *element* (one value per element, in the program's
compute type). `spread` is the only way from the first to the second, and a reduction the only way back.

| operators | meaning |
|---|---|
| `const`, `arg`, `fact` | a literal; a number given at each step; a number fixed for one tensor |
| `input`, `cell` | a named array or per-tensor scalar, before its storage is chosen |
| `load`, `load_bits` | a `Slot`'s value as a real, or its sign-extended bits as a word |
| `index` | the element's position in its tensor, as a word |
| `add sub mul div pow neg abs sqrt floor exp expm1 log log1p tanh erf` | IEEE arithmetic |
| `minimum maximum` | these propagate NaN |
| `lt le eq ne`, `and or xor not`, `where` | comparison, logic, selection |
| `add sub mul and or xor shl shr lt le eq ne` on words | unsigned 32-bit arithmetic that wraps |
| `bits from_bits`, `half_bits from_half` | a real as the bits of a float32 or a float16, and back |
| `to_word to_real` | a real truncated to a signed integer, and back |
| `block_max` | the maximum of a non-negative value over the element's block of `BLOCK` elements |
| `sum sumsq max` | reductions over the tensor, accumulated in float64 |
| `outside` | an array that the array library computes between kernels |
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple
from weakref import WeakValueDictionary

Kind = Literal["real", "bool", "word"]

BLOCK = 64
REDUCTIONS = frozenset({"sum", "sumsq", "max"})
_ELEMENT_SOURCES = frozenset({"input", "index", "spread", "outside"})
_RESULT_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("lt", "le", "eq", "ne"), "bool"),
    **dict.fromkeys(("load_bits", "index", "bits", "half_bits", "to_word"), "word"),
    **dict.fromkeys(("from_bits", "from_half", "to_real"), "real"),
}


class Slot(NamedTuple):
    """An array that a program reads or writes, with one value per element, block or tensor."""

    name: str
    dtype: str
    per: Literal["element", "block", "tensor"] = "element"


class Node:
    """One operation. Equal expressions are the same object: build nodes with `node` and `const`."""

    __slots__ = ("__weakref__", "args", "attr", "depth", "element", "kind", "op")

    def __init__(self, op: str, args: tuple[Node, ...], attr: Any) -> None:
        self.op = op
        self.args = args
        self.attr = attr
        self.kind: Kind = _kind(op, args, attr)
        self.element: bool = _is_element(op, args, attr)
        # How many passes over the tensor must end before this value is known.
        self.depth: int = max((arg.depth for arg in args), default=0) + (op in REDUCTIONS)

    def __repr__(self) -> str:
        return f"<{self.op}>" if self.attr is None else f"<{self.op} {self.attr}>"


def _kind(op: str, args: tuple[Node, ...], attr: Any) -> Kind:
    if op == "const":
        return "bool" if isinstance(attr, bool) else "word" if isinstance(attr, int) else "real"
    return _RESULT_KINDS.get(op) or (args[-1].kind if args else "real")


def _is_element(op: str, args: tuple[Node, ...], attr: Any) -> bool:
    if isinstance(attr, Slot):
        return attr.per != "tensor"
    return op in _ELEMENT_SOURCES or (op not in REDUCTIONS and any(arg.element for arg in args))


_interned: WeakValueDictionary[tuple[Any, ...], Node] = WeakValueDictionary()
_interning = threading.RLock()


def node(op: str, *args: Node, attr: Any = None) -> Node:
    """The node for `op(*args)`. Scalars that meet elements are spread."""
    if op == "spread" and args[0].element:
        return args[0]
    if op == "where" and args[1] is args[2]:
        return node("spread", args[1]) if args[0].element else args[1]
    if op == "block_max" or (op != "outside" and any(arg.element for arg in args)):
        args = tuple(node("spread", arg) for arg in args)
    # repr tells 0.0 from -0.0 and 1 from True, and makes NaN equal to itself.
    key = (op, args, repr(attr) if op == "const" else attr)
    with _interning:
        found = _interned.get(key)
        if found is None:
            found = _interned[key] = Node(op, args, attr)
    return found


def const(value: float | int | bool) -> Node:
    """A literal: a float is a real, an int a word, and a bool a condition."""
    return node("const", attr=value)


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """Every node under `roots`, arguments first. Nodes for which `stop` holds are listed but not entered."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        current, entered = stack.pop()
        if entered:
            order.append(current)
        elif current not in seen:
            seen.add(current)
            stack.append((current, True))
            if stop is None or not stop(current):
                stack.extend((arg, False) for arg in reversed(current.args))
    return order


def rewrite(roots: Sequence[Node], change: Callable[[Node], Node]) -> list[Node]:
    """Rebuilds the graph bottom up, passing each rebuilt node through `change`."""
    done: dict[Node, Node] = {}
    for old in walk(roots):
        done[old] = change(node(old.op, *(done[arg] for arg in old.args), attr=old.attr))
    return [done[root] for root in roots]


def substitute(roots: Sequence[Node], leaves: Mapping[Node, Node]) -> list[Node]:
    """Replaces the given leaves."""
    return rewrite(roots, lambda current: leaves.get(current, current))


def attributes(roots: Iterable[Node], *ops: str) -> tuple[Any, ...]:
    """The distinct attributes of the nodes with these operators, in the order of first use."""
    return tuple(dict.fromkeys(current.attr for current in walk(roots) if current.op in ops))
