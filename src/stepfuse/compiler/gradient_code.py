"""The 8-bit code for gradients, and the programs that write and read it.

A code `c` in -126..126 stands for `scale * c * abs(c)`. Squares are as accurate as even steps on ordinary
values, and reach 126 times lower beside a large one. The codes 127, -127 and -128 are inf, -inf and NaN. A
scale may have any sign, so multiplying the scales multiplies the gradient.

Rounding is stochastic and has no bias, so many small additions are not lost. A value that has a code keeps
it. The code is never stored in a file.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Container
from dataclasses import dataclass

from stepfuse.compiler.program import Program, program_for
from stepfuse.compiler.quantize import scales_shape
from stepfuse.compiler.storage import Format
from stepfuse.ir.extents import ELEMENT, TENSOR, Extent, Shape, shape_at, size_along
from stepfuse.ir.graph import BLOCK, Axes, Node, Slot, node
from stepfuse.lang.bits import GOLDEN, bits, from_bits, mix
from stepfuse.lang.expr import Expr, apply, leaf
from stepfuse.lang.functions import abs, maximum, sqrt, where
from stepfuse.lang.gradients import NORM

# The names of the arrays that come beside the codes, as `NORM` does. No rule's state or input can have one.
BLOCK_SCALES, ROW_SCALES = "<grad's block scales>", "<grad's row scales>"
BESIDE = (BLOCK_SCALES, ROW_SCALES, NORM)
_TOP = 126
_TINY = 2.0**-100  # dividing by a smaller peak could overflow


def _chance(value: Expr) -> Expr:
    """A number in (0, 1) for each element, from 12 random bits. float32's error is far below the last."""
    key = mix(apply("to_word", leaf("arg", "step")) * GOLDEN + apply("to_word", leaf("arg", "roundings")))
    word = (leaf("index") + key) * GOLDEN ^ bits(value)
    word = (word ^ (word >> 16)) * 0x85EBCA6B
    return from_bits((word >> 9) & 0x7FF800 | 0x3F800400) - 1


@dataclass(frozen=True)
class GradientCode(Format):
    """Codes with a scale for each block, or else for each row: the elements along the axes `row`."""

    name: str = "grad"
    dtype: str = "int8"
    row: Extent = ELEMENT

    @classmethod
    def for_shape(cls, shape: Shape, by_row: bool) -> GradientCode:
        """The code for a whole tensor, and for every rank's part of it.

        Blocks that would span rows give way to rows, or a rare row would share a common one's scale.
        """
        if len(shape) < 2 or (not by_row and len(scales_shape(shape, False)) > 1):
            return cls()
        row = frozenset({-1})
        while size_along(row, shape) < BLOCK and len(row) < len(shape) - 1:
            row |= {min(row) - 1}
        return cls(row=row)

    @classmethod
    def beside(cls, names: Container[str], shape: Shape) -> GradientCode | None:
        """The code of a gradient that comes with these arrays, if it has one."""
        if ROW_SCALES in names:
            return cls.for_shape(shape, by_row=True)
        return cls() if BLOCK_SCALES in names else None

    @property
    def slots(self) -> tuple[Slot, ...]:
        if self.row:
            return Slot(self.name, self.dtype), Slot(ROW_SCALES, "float32", self.row)
        return Slot(self.name, self.dtype), Slot(BLOCK_SCALES, "float32", per_block=1)

    def shape(self, slot: Slot, param_shape: Shape) -> Shape:
        return scales_shape(param_shape, True) if slot.per_block else shape_at(slot.extent, param_shape)

    def load(self) -> Expr:
        code = apply("to_real", leaf("load_bits", self.slots[0]))
        size = where(abs(code) > _TOP, (128 - abs(code)) * math.inf, abs(code))
        return code * size * leaf("load", self.slots[1])

    def encode(self, value: Expr) -> tuple[Expr, ...]:
        is_finite = abs(from_bits(bits(value))) < math.inf
        size = where(is_finite, abs(value), _TINY)  # a scale of zero would turn inf into NaN
        if self.row:
            peak = Expr(node("max", size.node, attr=Axes(self.row, len(self.row) + 1)))
        else:
            peak = from_bits(apply("block_max", bits(size)))
        square, chance = size * (_TOP**2 / maximum(peak, _TINY)), _chance(value)
        # This passes from `c` to `c + 1` just where `square` passes `c ** 2 + (1 - chance) * (2 * c + 1)`.
        level = sqrt(maximum(square - chance * (1 - chance), 0.0)) + chance
        level = where(is_finite, level, where(value == value, 127.0, 128.0))
        scale = where(peak > 0, maximum(peak, _TINY) * (1 / _TOP**2), 0.0)
        return apply("to_word", where(value < 0, -level, level)), scale


def _norm(value: Expr, dtype: str) -> dict[Slot, Node]:
    return {Slot(NORM, dtype, TENSOR): sqrt(Expr(node("sumsq", value.node, attr=Axes()))).node}


@functools.cache
def encoding(form: GradientCode, dtype: str, adds: bool) -> Program:
    """Codes the array "values", or its sum with what the codes hold. The norm is that before rounding."""
    value = Format("values", dtype).load()
    if adds:
        value = value + form.load()
    return program_for({**form.stores(value.node), **_norm(value, "float32")}, "float32", quick=True)


@functools.cache
def decoding(form: GradientCode, dtype: str) -> Program:
    """Writes the array "values"."""
    return program_for(Format("values", dtype).stores(form.load().node), "float32")


@functools.cache
def measuring(dtype: str, compute: str) -> Program:
    """Writes the norm of the array "values"."""
    return program_for(_norm(Format("values", dtype).load(), "float64"), compute)
