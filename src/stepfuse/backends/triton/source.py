"""The table of operators, and the text of one Triton function.

Every value is a tensor of a stated type, literals too, so Triton's promotion rules never decide anything.
Words are uint32. In strict programs, division and square roots name their correctly rounded forms.
"""

import contextlib
import math
import textwrap
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from stepfuse.ir.graph import MATH_FUNCTIONS, Node, Slot

THREADS = 128
_ITEMS = {"float16": "int16", "bfloat16": "int16", "bool": "int8"}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_SHARED = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in (_INFIX | _COMPARISONS).items()},
    "not": "~{0}",
    "likely": "{0}",
    "where": "tl.where({0}, {1}, {2})",
    "neg": "{0} * -1.0",  # Triton 3.6 subtracts from zero, which loses the sign of a zero
    "abs": "tl.abs({0})",
    "floor": "tl.floor({0})",
    "bits": "{0}.to(tl.float32).to(tl.uint32, bitcast=True)",
    "from_bits": "{0}.to(tl.float32, bitcast=True).to(tl.{real})",
    "half_bits": "{0}.to(tl.float32).to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32).to(tl.uint32)",
    "bfloat_bits": "bfloat_bits({0}.to(tl.float32))",
    "from_half": "{0}.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32).to(tl.{real})",
    "to_real": "{0}.to(tl.int32).to(tl.{real})",
}
_OPERATORS = {
    "float32": {
        **_SHARED,
        "div": "tl.div_rn({0}, {1})",
        "sqrt": "tl.sqrt_rn({0})",
        "to_word": "{0}.to(tl.int32).to(tl.uint32)",
    },
    "float64": {
        **_SHARED,
        **{name: f"libdevice.{name}({{0}})" for name in MATH_FUNCTIONS},
        **{name: f"libdevice.{name}({{0}}, {{1}})" for name in ("pow", "atan2")},
        "div": "{0} / {1}",
        "sqrt": "tl.sqrt({0})",
        "to_word": "{0}.to(tl.int64).to(tl.uint32)",
    },
}
_QUICK = {
    **_OPERATORS["float32"],
    "div": "{0} / {1}",
    "sqrt": "tl.sqrt({0})",
    "exp": "tl.exp({0})",
    "fma": "tl.fma({0}, {1}, {2})",
}


class Source(NamedTuple):
    """One kernel. Its text uses `jit`, `tl`, `libdevice` and the helpers that `launch` gives it."""

    name: str
    text: str
    signature: tuple[tuple[str, str], ...]
    threads: int = THREADS
    tile: int = 0  # the elements that an instance takes at a time
    most_registers: int | None = None


class Place(NamedTuple):
    """A tile's pointers and, unless all are good, its mask."""

    pointers: str
    mask: str | None = None

    def load(self) -> str:
        return f"tl.load({self.pointers}, {self.mask}, 0)" if self.mask else f"tl.load({self.pointers})"

    def store(self, value: str, dtype: str) -> str:
        return f"tl.store({self.pointers}, {value}.to(tl.{_ITEMS.get(dtype, dtype)}), {self.mask})"


def literal(value: float | int | bool, real: str, shape: str) -> str:
    """A tensor filled with a condition, a word or a real."""
    if isinstance(value, bool):
        return f"(tl.full({shape}, {int(value)}, tl.int32) != 0)"
    if isinstance(value, int):
        return f"tl.full({shape}, {value}, tl.uint32)"
    with np.errstate(over="ignore"):
        exact = np.array(value, real)
    if math.isfinite(exact) and (exact != 0 or not np.signbit(exact)):
        return f"tl.full({shape}, {float(exact)!r}, tl.{real})"
    word = f"uint{8 * exact.itemsize}"
    return f"tl.full({shape}, {int(exact.view(word)):#x}, tl.{word}).to(tl.{real}, bitcast=True)"


def pointer(address: str, dtype: str) -> str:
    """An int64 as a pointer. Lowered programs see 16-bit floats as their bits."""
    return f"{address}.to(tl.pointer_type(tl.{_ITEMS.get(dtype, dtype)}))"


def shifted(slot: Slot, columns: str) -> str:
    """The columns at which a slot is read."""
    for sign, start, swap, _, width in slot.shifts:
        if sign < 0 or start:
            columns = f"(({start + width} {'-' if sign < 0 else '+'} {columns}) % {width})"
        if swap:
            columns = f"({columns} ^ {swap})"
    return columns


class Function:
    """The lines of one kernel, and the variable that holds each node."""

    def __init__(self, name: str, signature: Mapping[str, str], real: str, quick: bool = False) -> None:
        self.name, self.real, self._signature = name, real, tuple(signature.items())
        self.operators = _OPERATORS | {"float32": _QUICK} if quick else dict(_OPERATORS)
        self.values: dict[Node, str] = {}
        self._lines, self._depth = ["@jit", f"def {name}({', '.join(signature)}):"], 1

    def source(self, threads: int = THREADS, tile: int = 0, most_registers: int | None = None) -> Source:
        return Source(self.name, "\n".join(self._lines), self._signature, threads, tile, most_registers)

    def write(self, text: str) -> None:
        self._lines += textwrap.indent(textwrap.dedent(text).strip(), "    " * self._depth).splitlines()

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.write(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    def emit(self, expression: str) -> str:
        """A new variable. Names are never reused, since Triton would carry one from loop to loop."""
        name = f"v{len(self._lines)}"
        self.write(f"{name} = {expression}")
        return name

    def operate(self, current: Node, real: str) -> str:
        """An operator on the variables of its arguments."""
        return self.operators[real][current.op].format(*(self.values[arg] for arg in current.args), real=real)

    def typed(self, load: Node, loaded: str, real: str) -> str:
        """What has been loaded, as a real or as a word."""
        return f"{loaded}.to(tl.{real})" if load.kind == "real" else f"{loaded}.to(tl.int32).to(tl.uint32)"

    def identity(self, reduction: Node, real: str, shape: str = "[]") -> str:
        """A new variable with the reduction of no elements."""
        return self.emit(literal(-math.inf if reduction.op == "max" else 0.0, real, shape))

    def term(self, reduction: Node, value: str, real: str, mask: str | None, is_partial: bool = False) -> str:
        """What some values, or some partial results, add to a reduction."""
        term = self.emit(f"{value}.to(tl.{real})")
        if reduction.op == "sumsq" and not is_partial:
            term = self.emit(f"{term} * {term}")
        return self.emit(f"tl.where({mask}, {term}, {self.identity(reduction, real)})") if mask else term

    def accumulate(self, reduction: Node, total: str, term: str) -> None:
        """Adds to a partial result. A NaN wins a maximum."""
        larger = f"tl.maximum({total}, {term}, tl.PropagateNan.ALL)"
        self.write(f"{total} = {larger}" if reduction.op == "max" else f"{total} += {term}")

    def collapse(self, reduction: Node, lanes: str, axis: int = 0) -> str:
        """Partial results, combined along one axis."""
        return f"largest({lanes}, {axis})" if reduction.op == "max" else f"tl.reduce({lanes}, {axis}, add)"
