"""The expression graph: one immutable, interned node type, and walks over it.

Every node has an extent. Values with one number per element are computed in the program's compute type, and
all others in float64. `spread` is the only way to a larger extent, and a reduction the only way back.

| operators | meaning |
|---|---|
| `const`, `arg` | a literal; a number given at each step |
| `tensor_constant` | a number fixed for one tensor, such as its `Size` |
| `input` | a `Slot`'s value, before its storage is chosen |
| `load`, `load_bits` | a `Slot`'s value as a real, or its sign-extended bits as a word |
| `index` | the element's place in the order of the visit, as a word |
| `add sub mul div pow neg abs sqrt floor exp expm1 log log1p tanh erf sin cos atan2` | IEEE arithmetic |
| `fma` | `a * b + c`, rounded once; only lowering makes it |
| `shift` | a value at other columns; in a program, the slots are shifted instead |
| `round` | the nearest number of a narrower float type |
| `minimum maximum` | these propagate NaN |
| `lt le eq ne`, `and or xor not`, `where` | comparison, logic, selection |
| `add sub mul and or xor shl shr lt le eq ne` on words | unsigned 32-bit arithmetic that wraps |
| `bits from_bits`, `half_bits from_half` | a real as the bits of a float32 or a float16, and back |
| `bfloat_bits` | a real as the bits of a bfloat16; only lowering makes it |
| `to_word to_real` | a real truncated to a signed integer, and back |
| `block_max` | the largest word in the element's block of `BLOCK` elements |
| `likely` | the same condition, which holds for nearly every whole block |
| `spread` | the same value, repeated to fill a larger extent |
| `sum sumsq max` | reductions along some `Axes`, accumulated in float64 |
| `total` | a tensor's sum, added up over all the tensors of a step or a group |
| `call`, `item` | what the array library computes between kernels; one of its several results |
| `reduce` | a reduction of such an array, by the library |
| `whole`, `fit` | a value as such an array; such an array, broadcast to an extent |
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple
from weakref import WeakValueDictionary

from stepfuse import forks
from stepfuse.ir.extents import ARRAY, ELEMENT, TENSOR, Extent, lacking

Kind = Literal["real", "bool", "word"]

BLOCK = 64
LOGICAL = "logical"  # marks an `index` that counts in row-major order, whatever the strides
COLUMN = "<column>"  # the name of the input that counts along the last axis
REDUCTIONS = frozenset({"sum", "sumsq", "max"})
MATH_FUNCTIONS = ("exp", "expm1", "log", "log1p", "tanh", "erf", "pow", "sin", "cos", "atan2")  # as in C
LIBRARY_OPS = frozenset({"call", "item", "reduce"})
_RESULT_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("lt", "le", "eq", "ne"), "bool"),
    **dict.fromkeys(("load_bits", "index", "bits", "half_bits", "bfloat_bits", "to_word"), "word"),
    **dict.fromkeys(("from_bits", "from_half", "to_real", *LIBRARY_OPS), "real"),
}


class Shift(NamedTuple):
    """A permutation of the last axis. `source` says which column each one takes its value from."""

    sign: int = 1
    offset: int = 0
    swap: int = 0
    halves: int = 0  # how often half the width is added to the offset
    width: int = 0  # 0 until it is known

    def within(self, width: int) -> Shift:
        """The same, for an axis of this length."""
        if self.swap and width % 2:
            raise ValueError(f"The last axis has length {width}, so it has no pairs. Give it an even length.")
        width = max(width, 1)
        return Shift(self.sign, (self.offset + self.halves * (width // 2)) % width, self.swap, 0, width)

    def source(self, columns: Any) -> Any:
        return ((self.sign * columns + (self.offset + self.width)) % self.width) ^ self.swap

    def inverse(self) -> Shift:
        """A reversal and a swap undo themselves."""
        return self if self.sign < 0 else self._replace(offset=-self.offset, halves=-self.halves)


class Slot(NamedTuple):
    """An array that a program reads or writes."""

    name: str
    dtype: str
    extent: Extent = ELEMENT
    # If not 0, it holds this many numbers for each block. All the block's elements see a single one.
    per_block: int = 0
    shifts: tuple[Shift, ...] = ()  # a column is passed through each of these, and the array is read there

    @property
    def array(self) -> str:
        """The name of the array that it reads. A shifted slot's own name has a line more for each shift."""
        return self.name.partition("\n")[0]

    @property
    def is_packed(self) -> bool:
        """Whether byte `k` of a block holds four bits for element `k`, below four for element `k + 32`."""
        return self.per_block > 1


class Axes(NamedTuple):
    """What a reduction runs along. The default is the whole tensor, whatever its number of axes."""

    reduced: Extent = TENSOR
    ndim: int = 0


class Size(NamedTuple):
    """The per-tensor constant that is the product of the sizes of some axes."""

    axes: Extent = TENSOR


class Fresh(NamedTuple):
    """The per-tensor constant that is 1 during the update that creates some state."""

    state: str


class Total(NamedTuple):
    """Names a sum over many tensors. Programs that use one name add to one sum."""

    name: str
    scope: Literal["step", "group"] = "step"


class Shared(NamedTuple):
    """The argument that holds some shared state's old value, or else is 1 during the step that creates it."""

    state: str
    fresh: bool = False


class Callee(NamedTuple):
    """What a `call` runs."""

    function: Callable[..., Any]
    constants: tuple[tuple[int, type, Any], ...] = ()  # the arguments that are not traced, by position
    dtype: str | None = None  # in which kernels write its arguments and read its result
    batched: bool = False
    results: int = 1

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", repr(self.function))


class Node:
    """One operation. Equal expressions are the same object: build nodes with `node` and `const`."""

    __slots__ = ("__weakref__", "args", "attr", "depth", "extent", "kind", "op")

    def __init__(self, op: str, args: tuple[Node, ...], attr: Any) -> None:
        self.op = op
        self.args = args
        self.attr = attr
        self.kind: Kind = _kind(op, args, attr)
        self.extent: Extent = _extent(op, args, attr)
        # How many reductions and library calls must end, one after another, before this value is known.
        self.depth: int = max((arg.depth for arg in args), default=0) + (op in REDUCTIONS or op == "fit")

    @property
    def is_scalar(self) -> bool:
        return self.extent == TENSOR

    def __repr__(self) -> str:
        return f"<{self.op}>" if self.attr is None else f"<{self.op} {self.attr}>"


def _kind(op: str, args: tuple[Node, ...], attr: Any) -> Kind:
    if op == "const":
        return "bool" if isinstance(attr, bool) else "word" if isinstance(attr, int) else "real"
    return _RESULT_KINDS.get(op) or (args[-1].kind if args else "real")


def _extent(op: str, args: tuple[Node, ...], attr: Any) -> Extent:
    if isinstance(attr, Slot):
        return attr.extent
    if op in ("spread", "fit"):
        return attr
    if op == "index":
        return ELEMENT
    if op == "whole" or op in LIBRARY_OPS:
        return ARRAY
    if op in REDUCTIONS:
        return lacking(args[0].extent | attr.reduced, attr.ndim)
    return args[0].extent if args else TENSOR


_interned: WeakValueDictionary[tuple[Any, ...], Node] = WeakValueDictionary()
_interning = forks.Lock()


def _intern(op: str, args: tuple[Node, ...], attr: Any) -> Node:
    # repr tells 0.0 from -0.0 and 1 from True, and makes NaN equal to itself.
    key = (op, args, type(attr), repr(attr) if op == "const" else attr)
    with _interning:
        found = _interned.get(key)
        if found is None:
            found = _interned[key] = Node(op, args, attr)
    return found


def _fit(array: Node, extent: Extent) -> Node:
    """A whole array at an extent. Arithmetic on its way to the elements moves into their kernel."""

    def is_opaque(current: Node) -> bool:
        return extent != ELEMENT or not current.args or current.op == "whole" or current.op in LIBRARY_OPS

    def fitted(leaf: Node) -> Node:
        is_direct = leaf.op == "whole" and extent <= leaf.args[0].extent
        return spread(leaf.args[0], extent) if is_direct else _intern("fit", (leaf,), extent)

    return rewrite([array], stop=is_opaque, at_stop=fitted)[0]


def spread(value: Node, extent: Extent = ELEMENT) -> Node:
    """The value, repeated along the axes that it lacks and `extent` has."""
    if ARRAY in (value.extent, extent) and value.extent != extent:
        return _intern("whole", (value,), None) if extent == ARRAY else _fit(value, extent)
    extent = extent & value.extent
    if extent == value.extent:
        return value
    return _intern("spread", value.args if value.op == "spread" else (value,), extent)


def node(op: str, *args: Node, attr: Any = None) -> Node:
    """The node for `op(*args)`. Arguments of different extents are spread to a common one."""
    if op == "spread":
        return spread(args[0], attr)
    if op == "where" and args[1] is args[2]:
        return args[1] if args[1].extent == ARRAY else spread(args[1], args[0].extent)
    if op == "block_max":
        args = (spread(args[0]),)
    elif op == "call":
        args = tuple([spread(arg, ARRAY) for arg in args])
    elif any(arg.extent != args[0].extent for arg in args):
        extents = [arg.extent for arg in args]
        common = ARRAY if ARRAY in extents and ELEMENT not in extents else TENSOR.intersection(*extents)
        args = tuple([spread(arg, common) for arg in args])
    return _intern(op, args, attr)


def const(value: float | int | bool) -> Node:
    """A literal: a float is a real, an int a word, and a bool a condition."""
    return node("const", attr=value)


def source(name: str, extent: Extent = ELEMENT) -> Node:
    """The `input` that stands for a named value until its storage is chosen."""
    return node("input", attr=Slot(name, "", extent))


def unspread(value: Node) -> Node:
    """What a spread repeats, or else the value itself."""
    return value.args[0] if value.op == "spread" else value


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


def _same(value: Node) -> Node:
    return value


def rewrite(
    roots: Sequence[Node],
    change: Callable[[Node], Node] = _same,
    stop: Callable[[Node], bool] | None = None,
    at_stop: Callable[[Node], Node] = _same,
) -> list[Node]:
    """Rebuilds the graph bottom up. Each node passes through `change`, or `at_stop` where `stop` holds."""
    done: dict[Node, Node] = {}
    for old in walk(roots, stop):
        if stop is not None and stop(old):
            done[old] = at_stop(old)
            continue
        args = tuple([done[arg] for arg in old.args])
        done[old] = change(old if args == old.args else node(old.op, *args, attr=old.attr))
    return [done[root] for root in roots]


def substitute(roots: Sequence[Node], leaves: Mapping[Node, Node]) -> list[Node]:
    """Replaces the given leaves."""
    return rewrite(roots, lambda current: leaves.get(current, current))


def at_full_extent(roots: Sequence[Node]) -> list[Node]:
    """Moves spreads down to the arrays, so that arithmetic on a broadcast array joins that on elements.

    Scalars, and what depends on a reduction along axes, are still computed once.
    """

    def is_leaf(value: Node) -> bool:
        return value.is_scalar or not value.args

    def change(current: Node) -> Node:
        if current.op != "spread" or current.args[0].is_scalar:
            return current
        if any(value.op in REDUCTIONS and not value.is_scalar for value in walk(current.args, is_leaf)):
            return current
        return rewrite(current.args, stop=is_leaf, at_stop=lambda leaf: spread(leaf, current.extent))[0]

    return rewrite(roots, change)


def attributes(roots: Iterable[Node], *ops: str) -> tuple[Any, ...]:
    """The distinct attributes of the nodes with these operators, in the order of first use."""
    return tuple(dict.fromkeys(current.attr for current in walk(roots) if current.op in ops))
