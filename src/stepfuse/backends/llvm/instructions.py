"""Builds the text of one LLVM function, and renders the operators that scalars and vectors share.

No instruction carries a fast-math flag, so results do not depend on the processor or on nearby code.
"""

from __future__ import annotations

import struct

import numpy as np

from stepfuse.backends.llvm.jit import MATH_FUNCTIONS
from stepfuse.ir.graph import Node

TYPES = {
    **dict.fromkeys(("bool", "uint8", "int8"), "i8"),
    "int16": "i16",
    "int32": "i32",
    "int64": "i64",
    "float16": "i16",
    "bfloat16": "i16",
    "float32": "float",
    "float64": "double",
}
_LOGIC = {"and": "and", "or": "or", "xor": "xor"}
_BINARY = {
    "real": {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
    | {"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une"},
    "word": {"add": "add", "sub": "sub", "mul": "mul", "shl": "shl", "shr": "lshr", **_LOGIC}
    | {"lt": "icmp ult", "le": "icmp ule", "eq": "icmp eq", "ne": "icmp ne"},
    "bool": _LOGIC,
}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor"}
# Chains of (instruction, resulting type). "real" is the compute type, and `resize` widens or narrows a float.
_CONVERSIONS = {
    "bits": (("resize", "float"), ("bitcast", "i32")),
    "from_bits": (("bitcast", "float"), ("resize", "real")),
    "half_bits": (("resize", "float"), ("fptrunc", "half"), ("bitcast", "i16"), ("sext", "i32")),
    "from_half": (("trunc", "i16"), ("bitcast", "half"), ("fpext", "float"), ("resize", "real")),
    "to_real": (("sitofp", "real"),),
}
_SUFFIXES = {"float": "f32", "double": "f64", "i32": "i32", "i64": "i64"}


class Register:
    """A register or literal, with its element type and its number of lanes (0 for a scalar)."""

    def __init__(self, name: str, item: str, lanes: int = 0) -> None:
        self.name, self.item, self.lanes = name, item, lanes
        self.type = _shaped(item, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def item_of(current: Node, real: str) -> str:
    return {"real": real, "word": "i32", "bool": "i1"}[current.kind]


def _shaped(item: str, lanes: int) -> str:
    return f"<{lanes} x {item}>" if lanes else item


def literal(value: float, item: str, lanes: int = 0) -> Register:
    if item in ("float", "double"):
        with np.errstate(over="ignore"):
            exact = float(np.float32(value)) if item == "float" else value
        text = "0x" + struct.pack(">d", exact).hex()
    else:
        text = str(int(value))
    return Register(f"splat ({item} {text})" if lanes else text, item, lanes)


class Function:
    """The instructions of one function, and the operators that scalars and vectors share."""

    def __init__(self, declarations: set[str], real: str) -> None:
        self.lines: list[str] = []
        self.allocations: list[str] = []  # on the stack; they come first
        self.declarations = declarations
        self.real = real
        self.values: dict[Node, Register] = {}

    def emit(self, text: str, item: str, lanes: int = 0) -> Register:
        value = Register(f"%v{len(self.lines)}", item, lanes)
        self.lines.append(f"  {value.name} = {text}")
        return value

    def call(self, name: str, item: str, lanes: int, *args: Register) -> Register:
        result = _shaped(item, lanes)
        self.declarations.add(f"declare {result} @{name}({', '.join(arg.type for arg in args)})")
        return self.emit(f"call {result} @{name}({', '.join(map(str, args))})", item, lanes)

    def intrinsic(self, name: str, *args: Register, reduces: bool = False) -> Register:
        item, lanes = args[-1].item, args[-1].lanes
        suffix = f"v{lanes}" * bool(lanes) + _SUFFIXES[item]
        return self.call(f"llvm.{name}.{suffix}", item, 0 if reduces else lanes, *args)

    def binary(self, instruction: str, a: Register, b: Register) -> Register:
        return self.emit(f"{instruction} {a}, {b.name}", "i1" if "cmp" in instruction else a.item, a.lanes)

    def select(self, condition: Register, a: Register, b: Register) -> Register:
        return self.emit(f"select {condition}, {a}, {b}", a.item, a.lanes)

    def cast(self, instruction: str, value: Register, item: str) -> Register:
        item = self.real if item == "real" else item
        if item == value.item:
            return value
        if instruction == "resize":
            instruction = "fpext" if item == "double" else "fptrunc"
        return self.emit(f"{instruction} {value} to {_shaped(item, value.lanes)}", item, value.lanes)

    def splat(self, value: Register, lanes: int) -> Register:
        vector = _shaped(value.item, lanes)
        first = self.emit(f"insertelement {vector} poison, {value}, i32 0", value.item, lanes)
        return self.emit(
            f"shufflevector {first}, {vector} poison, <{lanes} x i32> zeroinitializer", value.item, lanes
        )

    def place(self, base: str, item: str, index: int | str) -> Register:
        return self.emit(f"getelementptr {item}, ptr {base}, i64 {index}", "ptr")

    def load(self, place: Register, item: str, lanes: int = 0) -> Register:
        return self.emit(f"load {_shaped(item, lanes)}, {place}, align 1", item, lanes)

    def typed(self, load: Node, value: Register) -> Register:
        """What a `load` or a `load_bits` makes of the items that it has read."""
        if load.op == "load_bits":
            return self.cast("trunc" if value.item == "i64" else "sext", value, "i32")
        if value.item in ("float", "double"):
            return self.cast("resize", value, "real")
        return self.cast("uitofp" if load.attr.dtype == "uint8" else "sitofp", value, "real")

    def narrowed(self, source: Node, dtype: str) -> Register:
        """A node's value, as the items that are stored."""
        return self.cast("trunc" if source.kind == "word" else "resize", self.values[source], TYPES[dtype])

    def word(self, base: str, index: int, item: str) -> Register:
        return self.load(self.place(base, "i64", index), item)

    def store(self, value: Register, place: Register) -> None:
        self.lines.append(f"  store {value}, {place}, align 1")

    def library_call(self, name: str, *args: Register) -> Register:
        if not args[0].lanes:
            return self.call(name, "double", 0, *args)
        result = Register("poison", "double", args[0].lanes)
        for lane in range(result.lanes):
            value = self.library_call(
                name, *(self.emit(f"extractelement {a}, i32 {lane}", a.item) for a in args)
            )
            result = self.emit(f"insertelement {result}, {value}, i32 {lane}", "double", result.lanes)
        return result

    def operate(self, current: Node, args: list[Register]) -> Register:
        op, first = current.op, args[0]
        if op == "likely":
            return first
        if op == "where":
            return self.select(*args)
        if op == "neg":
            return self.emit(f"fneg {first}", first.item, first.lanes)
        if op == "not":
            return self.binary("xor", first, literal(1, "i1", first.lanes))
        if op in _INTRINSICS:
            return self.intrinsic(_INTRINSICS[op], first)
        if op in MATH_FUNCTIONS:
            return self.library_call(op, *args)
        if op == "to_word":
            return self.cast("trunc", self.cast("fptosi", first, "i32" if first.lanes else "i64"), "i32")
        if op in _CONVERSIONS:
            for instruction, item in _CONVERSIONS[op]:
                first = self.cast(instruction, first, item)
            return first
        return self.binary(_BINARY[current.args[0].kind][op], *args)
