"""The 4-bit codes, for state that a step is divided by and for the moment that it divides.

Each block of up to 64 elements has a positive float32 scale, whose last bits name the block's code.

| last bits | an element's code | its value |
|---|---|---|
| 001 | c in 1..15 | the float32 whose bits are `bottom + (c - 1) * spacing` |
| | 0 | zero |
| 101 | the same, but for 15 | infinity, which stands for NaN too |
| 11 | c in -7..7 | `scale * c / 7 * unit` |

The first two are a divisor's *grid*. A float's bits are nearly its logarithm, so the levels rise by one ratio
from the block's least value to its largest. `bottom` is bits 15 to 30 of the scale, in their place, and
`spacing` is 4096 times bits 3 to 14. The ratio is at most 4, and smaller values are raised to the bottom.

The last is a moment's. `unit` is nearly the root of the same element's level on the grid: its bits are half
the sum of that level's and those of 1.0. So each element is kept as finely as its own step needs, however
large its neighbours' gradients are.

A block whose scale is negative or even comes from format 2, and is never written any more.

| scale | an element's code | its value |
|---|---|---|
| negative | c in -7..7 | `-scale * sign(c) * (c / 7) ** 2` |
| | -8 | infinity |
| positive or zero | c in 0..15 | `scale * 2 ** (c - 15)`, or zero for c = 0 |
"""

import math
from typing import NamedTuple

from stepfuse.compiler.quantize import LARGEST, SMALLEST, block_max, larger, likely, smaller
from stepfuse.ir.graph import const
from stepfuse.lang.bits import bits, even_noise, from_bits, step_key
from stepfuse.lang.expr import Expr, apply
from stepfuse.lang.functions import abs, where

_GRID, _RELATIVE, _HAS_INFINITY = 0b01, 0b11, 0b100
_SIGN, _BOTTOM, _SPACING = 0x80000000, 0x7FFF8000, 0x7FF8  # the fields of a grid's scale
_SPACING_SHIFT = 9
_OCTAVE = 1 << 23
_LEAST_SPACING, _MOST_SPACING = 1 << 12, 2 * _OCTAVE - (1 << 12)
_WIDEST = 28 * _OCTAVE
_HIGHEST_TOP, _ONE = 0x7F000000, 0x3F800000  # 2**127 and 1, as bits
_LEAST_SCALE, _MOST_SCALE = 0x0D800000, 0x71800000  # 2**-100 and 2**100
_ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in the low bits of a float32


class Coded(NamedTuple):
    """An element's code, and its block's scale."""

    code: Expr
    scale: Expr


def _level(coded: Coded) -> Expr:
    """The bits of an element's level on its grid."""
    word = bits(coded.scale)
    spacing = (word & _SPACING) << _SPACING_SHIFT
    return (coded.code & 0xF) * spacing + ((word & _BOTTOM) - spacing)


def _unit(word: Expr) -> Expr:
    """Nearly the root of the float32 with these bits, and never zero or infinite."""
    return from_bits((word + _ONE) >> 1)


def _decode_format_2(code: Expr, scale: Expr) -> Expr:
    root = apply("to_real", code) * (1 / 7)
    signed = where(code == -8, math.inf, root * abs(root) * abs(scale))
    unsigned = from_bits(where(code == 0, 0, ((code & 0xF) + (127 - 15)) << 23)) * scale
    return where(scale < 0, signed, unsigned)


def decode(own: Coded, partner: Coded | None, is_divisor: bool) -> Expr:
    """The value of a sign-extended code. `is_divisor` only says which kind of block to expect.

    Args:
        partner: The parameter's other 4-bit state. A moment that has lost its divisor starts again from zero.
    """
    code, scale = own
    kind = bits(scale) & (_SIGN | 0b11)
    has_infinity = (bits(scale) & _HAS_INFINITY) != 0
    on_grid = from_bits(where((code & 0xF) == 0, 0, _level(own)))
    relative = 0.0 if partner is None else apply("to_real", code) * (scale * (1 / 7)) * _unit(_level(partner))
    any_kind = where(
        kind == _GRID,
        where(has_infinity & ((code & 0xF) == 15), math.inf, on_grid),
        where(kind == _RELATIVE, relative, _decode_format_2(code, scale)),
    )
    if is_divisor:
        return where(likely((kind == _GRID) & ~has_infinity), on_grid, any_kind)
    return where(likely(kind == _RELATIVE), relative, any_kind)


def _is_usual(divisor: Expr) -> Expr:
    """Whether a block is finite and not negative. As words, other values are above all those."""
    return likely(block_max(bits(divisor)) <= LARGEST)


def _is_finite(x: Expr) -> Expr:
    return bits(abs(x)) <= LARGEST


def _span(x: Expr) -> tuple[Expr, Expr, Expr]:
    """A divisor's bits, or zero where it is not finite, and the least and largest that its grid spans."""
    word = where(_is_usual(x), bits(x), where(_is_finite(x), bits(abs(x)), 0))
    peak = smaller(where(_is_usual(x), block_max(bits(x)), block_max(word)), _HIGHEST_TOP)
    least = 0 - block_max(0 - word)  # of those that are not zero
    return word, larger(least, larger(peak, _WIDEST + SMALLEST) - _WIDEST), peak


def _leaning_noise(octaves: Expr) -> Expr:
    """Noise in (0, 1) for a grid whose levels are so far apart.

    On a fine grid it leans down, just enough to leave no bias in the root, which is what steps are divided
    by. On the coarsest it hardly leans, since a level that is too low there makes a step far too large.
    """
    lean, noise = smaller(octaves * (math.log(2) / 4), 0.5 * (2.1 - octaves)), even_noise()
    return noise * (lean * noise + (1 - lean))


def encode_divisor(x: Expr) -> Coded:
    """The code on a grid that spans the block. It is rounded stochastically."""
    usual, (word, least, peak) = _is_usual(x), _span(x)
    gaps = where(usual, 14, Expr(const(13)))  # an unusual block keeps its last code for infinity

    # The grid's ends are rounded stochastically too. Rounding them outwards would move every level at every
    # step, and each move adds noise to the whole block.
    bottom = (least + (step_key() & 0x7FFF)) & _BOTTOM
    exact = apply("to_real", larger(peak, bottom) - bottom) / apply("to_real", gaps)
    spacing = (apply("to_word", exact) + (step_key() >> 20)) & -_LEAST_SPACING
    spacing = smaller(larger(spacing, _LEAST_SPACING), _MOST_SPACING)
    scale = from_bits(bottom | (spacing >> _SPACING_SHIFT) | (14 - gaps) * _HAS_INFINITY | _GRID)

    # The extremes go with those ends, so that they follow their values however slowly these change.
    low, high = larger(least, bottom), smaller(peak, bottom + gaps * spacing - (spacing >> 16))
    place = apply("to_real", word - (bottom - spacing)) * (1 / apply("to_real", spacing))
    between = apply("to_word", place + _leaning_noise(apply("to_real", spacing) * (1 / _OCTAVE)))
    code = where(word <= low, smaller(word, 1), where(word >= high, gaps + 1, between))
    return Coded(where(usual, code, where(_is_finite(x), code, 15)), scale)


def encode_moment(x: Expr, divisor: Expr) -> Coded:
    """The code for `x` over the root of a divisor, rounded without bias, or zero if that is not finite.

    The divisor is taken before it is rounded, so that its rounding leaves the quotient as it is.
    """
    word, least, _ = _span(divisor)
    ratio = x / _unit(larger(word, least))
    ratio = where(_is_usual(divisor), ratio, where(_is_finite(divisor), ratio, 0.0))
    scale = from_bits(smaller(larger(block_max(bits(abs(ratio))), _LEAST_SCALE), _MOST_SCALE) | _RELATIVE)
    return Coded(bits(ratio * (7 / scale) + (even_noise() - 0.5) + _ROUNDER), scale)
