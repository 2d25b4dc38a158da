"""Builds the text of one LLVM function. Each of Python's operators on a `Value` emits an instruction.

Those operators may fuse a product with a sum. `apply` and `operate` never do, and carry no fast-math flag, so
a program's results do not depend on the processor or on nearby code.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Iterable, Iterator
from functools import partialmethod
from typing import Any

import numpy as np

from stepfuse.ir.dtypes import ITEMSIZE
from stepfuse.ir.graph import MATH_FUNCTIONS, Node

LANES = 16  # the same on every processor, so that reductions are too; LLVM splits vectors to fit
# Lowered programs see 16-bit floats as their bits.
TYPES = {dtype: f"i{8 * size}" for dtype, size in ITEMSIZE.items()} | {
    "float32": "float",
    "float64": "double",
}
_SUFFIXES = {"float": "f32", "double": "f64"}  # of the reals, in an intrinsic's name
_ON_REALS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_ON_REALS |= {"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une"}
_ON_WORDS = {"shr": "lshr", "lt": "icmp ult", "le": "icmp ule", "eq": "icmp eq", "ne": "icmp ne"}
# LLVM declares its own intrinsics where they are called.
DECLARATIONS = [
    f"declare double @{name}(double{', double' if name in ('pow', 'atan2') else ''})"
    for name in MATH_FUNCTIONS
]
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor"}
# Chains of (instruction, resulting type). "real" is the compute type, and `resize` widens or narrows a float.
_CONVERSIONS = {
    "likely": (),
    "bits": (("resize", "float"), ("bitcast", "i32")),
    "from_bits": (("bitcast", "float"), ("resize", "real")),
    "half_bits": (("resize", "float"), ("fptrunc", "half"), ("bitcast", "i16"), ("sext", "i32")),
    "from_half": (("trunc", "i16"), ("bitcast", "half"), ("fpext", "float"), ("resize", "real")),
    "to_real": (("sitofp", "real"),),
}


def _shaped(item: str, lanes: int) -> str:
    return f"<{lanes} x {item}>" if lanes else item


def item_of(current: Node, real: str) -> str:
    return {"real": real, "word": "i32", "bool": "i1"}[current.kind]


class Value:
    """A register or a literal, with its item's type and its lanes (0 for a scalar). Integers are unsigned."""

    def __init__(self, code: Function, name: str, item: str, lanes: int = 0) -> None:
        self.code, self._name, self.item, self.lanes = code, name, item, lanes
        self.type = _shaped(item, lanes)

    @property
    def name(self) -> str:
        return self._name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def apply(self, instruction: str, other: Any, reflected: bool = False) -> Value:
        a, b = self.code.alike(other, self) if reflected else self.code.alike(self, other)
        return self.code.emit(
            f"{instruction} {a}, {b.name}", "i1" if "cmp" in instruction else a.item, a.lanes
        )

    def _either(self, on_reals: str, on_integers: str, other: Any) -> Value:
        return self.apply(on_reals if self.item in _SUFFIXES else on_integers, other)

    __add__ = __radd__ = partialmethod(_either, "fadd contract", "add")
    __sub__ = partialmethod(_either, "fsub contract", "sub")
    __mul__ = __rmul__ = partialmethod(_either, "fmul contract", "mul")
    __lt__ = partialmethod(_either, "fcmp olt", "icmp ult")
    __rtruediv__ = partialmethod(apply, "fdiv", reflected=True)
    __floordiv__ = partialmethod(apply, "udiv")
    __mod__ = partialmethod(apply, "urem")
    __and__ = partialmethod(apply, "and")
    __or__ = partialmethod(apply, "or")
    __xor__ = partialmethod(apply, "xor")
    __lshift__ = partialmethod(apply, "shl")
    __rshift__ = partialmethod(apply, "lshr")

    def cast(self, instruction: str, item: str) -> Value:
        item = self.code.real if item == "real" else item
        if item == self.item:
            return self
        if instruction == "resize":
            instruction = "fpext" if item == "double" else "fptrunc"
        return self.code.emit(f"{instruction} {self} to {_shaped(item, self.lanes)}", item, self.lanes)

    def lane(self, number: int) -> Value:
        return self.code.emit(f"extractelement {self}, i32 {number}", self.item)

    def splat(self) -> Value:
        """A scalar, in every lane."""
        blank = Value(self.code, "poison", self.item, LANES)
        first = self.code.emit(f"insertelement {blank}, {self}, i32 0", self.item, LANES)
        return self.code.shuffle(first, blank, [0] * LANES)


class Array:
    """Memory that holds one type of item. Indexing reads or writes the vector that starts there."""

    def __init__(self, code: Function, pointer: Value, item: str = "float") -> None:
        self.code, self.pointer, self.item = code, pointer, item

    def __add__(self, offset: Value | int) -> Array:
        index = offset if isinstance(offset, int) else offset.name
        pointer = self.code.emit(f"getelementptr {self.item}, {self.pointer}, i64 {index}", "ptr")
        return Array(self.code, pointer, self.item)

    def viewed(self, item: str) -> Array:
        return Array(self.code, self.pointer, item)

    def load(self, lanes: int = 0) -> Value:
        return self.code.emit(f"load {_shaped(self.item, lanes)}, {self.pointer}, align 1", self.item, lanes)

    def store(self, value: Value) -> None:
        """Stores a value, narrowed to the array's type."""
        narrowed = value.cast("resize" if value.item in _SUFFIXES else "trunc", self.item)
        self.code.write(f"store {narrowed}, {self.pointer}, align 1")

    def __getitem__(self, index: Value | int) -> Value:
        found = (self + index).load(LANES)
        return found.cast("fpext", "float") if self.item == "bfloat" else found

    def __setitem__(self, index: Value | int, value: Value) -> None:
        (self + index).store(value)

    def prefetch(self, bytes_ahead: Value | int) -> None:
        place = self.viewed("i8") + bytes_ahead
        self.code.write(f"call void @llvm.prefetch.p0({place.pointer}, i32 0, i32 3, i32 1)")


class Function:
    """The instructions of one function, and the value of each node that it has computed."""

    def __init__(self, real: str) -> None:
        self.real = real
        self.values: dict[Node, Value] = {}
        self.lines: list[str] = []
        self._allocations: list[str] = []
        self.lane_numbers = Value(
            self, f"<{', '.join(f'i32 {lane}' for lane in range(LANES))}>", "i32", LANES
        )

    def text(self, signature: str) -> str:
        return "\n".join(
            [f"define i64 @{signature} {{", *self._allocations, *self.lines, "  ret i64 0", "}", ""]
        )

    def write(self, *lines: str) -> None:
        self.lines += [line if line.endswith(":") else f"  {line}" for line in lines]

    def emit(self, text: str, item: str, lanes: int = 0) -> Value:
        name = f"%v{len(self.lines)}"
        self.write(f"{name} = {text}")
        return Value(self, name, item, lanes)

    def literal(self, number: float, item: str, lanes: int = 0) -> Value:
        if item in _SUFFIXES:
            with np.errstate(over="ignore"):
                text = "0x" + struct.pack(">d", np.float32(number) if item == "float" else number).hex()
        else:
            text = str(int(number))
        return Value(self, f"splat ({item} {text})" if lanes else text, item, lanes)

    def alike(self, *values: Any) -> list[Value]:
        """Values and Python numbers, in one type and with as many lanes as the widest."""
        model = max((value for value in values if isinstance(value, Value)), key=lambda value: value.lanes)
        given = [v if isinstance(v, Value) else self.literal(v, model.item, model.lanes) for v in values]
        return [value if value.lanes == model.lanes else value.splat() for value in given]

    def reserve(self, kind: str) -> Value:
        """A pointer to memory on the stack."""
        name = f"%stack{len(self._allocations)}"
        self._allocations.append(f"  {name} = alloca {kind}, align 64")
        return Value(self, name, "ptr")

    def word(self, parameter: str, index: int, item: str) -> Array:
        """One of the 64-bit words that a parameter points to, as the place of an item."""
        return (Array(self, Value(self, parameter, "ptr"), "i64") + index).viewed(item)

    def label(self) -> str:
        """Starts a basic block, and returns its name."""
        name = f"b{len(self.lines)}"
        self.write(f"br label %{name}", f"{name}:")
        return name

    @contextlib.contextmanager
    def loop(self, stop: Value, step: int = 1, carried: dict[Any, Value] | None = None) -> Iterator[Value]:
        """A loop that runs at least once. Each turn finds in `carried` what the last one left there."""
        carried = {} if carried is None else carried
        starts = [self.literal(0, "i64"), *carried.values()]
        before, head, first_phi = self.label(), self.label(), len(self.lines)
        counter, *phis = [self.emit(f"phi {start.type}", start.item, start.lanes) for start in starts]
        carried.update(zip(carried, phis))
        yield counter
        end, following = self.label(), counter + step
        for line, (start, later) in enumerate(zip(starts, [following, *carried.values()]), first_phi):
            self.lines[line] += f" [{start.name}, %{before}], [{later.name}, %{end}]"
        self.write(
            f"br {following.apply('icmp slt', stop)}, label %{head}, label %{head}.done", f"{head}.done:"
        )

    def call(self, name: str, item: str, lanes: int, *args: Value) -> Value:
        return self.emit(f"call {_shaped(item, lanes)} @{name}({', '.join(map(str, args))})", item, lanes)

    def intrinsic(self, name: str, *args: Value) -> Value:
        item, lanes = args[0].item, args[0].lanes
        suffix = f"v{lanes}" * bool(lanes) + _SUFFIXES.get(item, item)
        return self.call(f"llvm.{name}.{suffix}", item, 0 if "reduce" in name else lanes, *args)

    def where(self, condition: Value, a: Any, b: Any) -> Value:
        a, b = self.alike(a, b)
        return self.emit(f"select {condition}, {a}, {b}", a.item, a.lanes)

    def shuffle(self, a: Value, b: Value, picks: Iterable[int]) -> Value:
        """Some lanes of two vectors, numbered through both."""
        order = [f"i32 {pick}" for pick in picks]
        return self.emit(
            f"shufflevector {a}, {b}, <{len(order)} x i32> <{', '.join(order)}>", a.item, len(order)
        )

    def by_lane(self, function: Callable[..., Value], item: str, *args: Value) -> Value:
        """A function of scalars, applied to scalars or to each lane of some vectors."""
        if not args[0].lanes:
            return function(*args)
        result = Value(self, "poison", item, LANES)
        for lane in range(LANES):
            value = function(*(arg.lane(lane) for arg in args))
            result = self.emit(f"insertelement {result}, {value}, i32 {lane}", item, LANES)
        return result

    def typed(self, load: Node, value: Value) -> Value:
        """What a `load` or a `load_bits` makes of the items that it has read."""
        if load.op == "load_bits":
            return value.cast("trunc" if value.item == "i64" else "sext", "i32")
        if value.item in _SUFFIXES:
            return value.cast("resize", "real")
        return value.cast("uitofp" if load.attr.dtype == "uint8" else "sitofp", "real")

    def operate(self, current: Node, args: list[Value]) -> Value:
        op, first = current.op, args[0]
        if op == "where":
            return self.where(*args)
        if op == "neg":
            return self.emit(f"fneg {first}", first.item, first.lanes)
        if op == "not":
            return first ^ 1
        if op in _INTRINSICS:
            return self.intrinsic(_INTRINSICS[op], first)
        if op in MATH_FUNCTIONS:
            return self.by_lane(lambda *scalars: self.call(op, "double", 0, *scalars), "double", *args)
        if op == "to_word":
            return first.cast("fptosi", "i32" if first.lanes else "i64").cast("trunc", "i32")
        if op in _CONVERSIONS:
            for instruction, item in _CONVERSIONS[op]:
                first = first.cast(instruction, item)
            return first
        return first.apply(_ON_REALS[op] if first.item in _SUFFIXES else _ON_WORDS.get(op, op), args[1])
