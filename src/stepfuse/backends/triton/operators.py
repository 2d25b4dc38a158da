"""The table of operators, and the text of one Triton function.

Every value is a tensor of a stated type, literals too, so Triton's promotion rules never decide anything.
Words are uint32. In strict programs, division and square roots name their correctly rounded forms.
"""

from __future__ import annotations

import contextlib
import math
import textwrap
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from stepfuse.backends.geometry import HEADER, OPERAND_WORDS, REDUCTION_WORDS
from stepfuse.compiler.stages import Sweep
from stepfuse.ir.graph import Node

THREADS = 128
PASSED = 32  # how many of a job's numbers can travel with its launch
# What a job's kernels are given: the parts of `image.Image`, the partials, and that launch's own values.
SIGNATURE = {
    **dict.fromkeys(("firsts", "records", "arrivals", "table", "arguments"), "*i64"),
    **dict.fromkeys(("uniforms", "partials"), "*fp64"),
    **dict.fromkeys(("tasks", "duty"), "i64"),
    **{f"number{k}": "fp64" for k in range(PASSED)},
}
LIBRARY_FUNCTIONS = ("exp", "expm1", "log", "log1p", "tanh", "erf", "pow", "sin", "cos", "atan2")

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
        **{name: f"libdevice.{name}({{0}})" for name in LIBRARY_FUNCTIONS},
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
    """One kernel."""

    name: str
    kind: str  # "sweep", "rows", "fold" or "carry"
    text: str
    signature: tuple[tuple[str, str], ...] = tuple(SIGNATURE.items())
    threads: int = THREADS
    tile: int = 0  # the elements that an instance takes at a time
    most_registers: int | None = None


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


def identity(reduction: Node) -> float:
    """The reduction of no elements."""
    return -math.inf if reduction.op == "max" else 0.0


def combine(reduction: Node, total: str, value: str) -> str:
    """Two partial results as one. A NaN wins a maximum."""
    if reduction.op == "max":
        return f"tl.where(({value} > {total}) | ({value} != {value}), {value}, {total})"
    return f"{total} + {value}"


class Function:
    """The lines of one kernel, and the variable that holds each node."""

    def __init__(
        self, name: str, real: str, quick: bool = False, parameters: Iterable[str] = SIGNATURE
    ) -> None:
        self.real, self._quick = real, quick
        self.values: dict[Node, str] = {}
        self._lines = ["@jit", f"def {name}({', '.join(parameters)}):"]
        self._depth = 1

    def __str__(self) -> str:
        return "\n".join(self._lines)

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

    def operate(self, current: Node, real: str | None = None) -> str:
        """An operator on the variables of its arguments, in the function's type or in another."""
        real = real or self.real
        template = (_QUICK if self._quick and real == "float32" else _OPERATORS[real])[current.op]
        return template.format(*(self.values[arg] for arg in current.args), real=real)

    def collapse(self, reduction: Node, lanes: str, axis: int = 0) -> str:
        """Partial results, combined along one axis."""
        if reduction.op != "max":
            return self.emit(f"tl.reduce({lanes}, {axis}, add)")
        # Triton's maximum drops NaNs, so a sum carries them.
        floor = literal(-math.inf, "float32", "[]")  # it widens to the type of the lanes
        largest = self.emit(f"tl.reduce(tl.where({lanes} != {lanes}, {floor}, {lanes}), {axis}, larger)")
        nan = self.emit(f"tl.reduce(tl.where({lanes} != {lanes}, {lanes}, 0.0), {axis}, add)")
        return self.emit(f"tl.where({nan} != {nan}, {nan}, {largest})")


def cell(column: int) -> str:
    """A word of the task's row. The table lies column by column."""
    return f"tl.load(row + {column} * tasks)"


def reduction_word(sweep: Sweep, number: int, word: int) -> str:
    """A word of a reduction's entry in the task's record."""
    place = HEADER + OPERAND_WORDS * len(sweep.operands) + REDUCTION_WORDS * number + word
    return f"tl.load(record + {place})"
