"""The 8-bit code for optimizer state.

Each block of up to 64 elements in one row has a float32 scale, whose size is the block's largest finite
magnitude.

| the block | scale | an element's byte | its value |
|---|---|---|---|
| holds a negative or non-finite value | negative | c in -127..127 | `-scale * sign(c) * (c / 127) ** 2` |
| | | -128 | infinity, which stands for NaN too |
| holds neither | positive or zero | c in 0..255 | `scale * (c / 255) ** 4` |

The second form spans the square of the first one's range, as a second moment does against a first.
Rounding is stochastic and unbiased, except among the lowest, coarsest codes, where it errs toward a smaller
step. State that the rule multiplies by never rises to the farther of two such codes. State that it divides
by never falls to the farther one, nor to zero.
"""

from __future__ import annotations

import math

from stepfuse.lang.bits import bits, from_bits, uniform
from stepfuse.lang.expr import Expr, apply
from stepfuse.lang.functions import abs, sqrt, where
from stepfuse.lang.graph import BLOCK

# In each form, neighbouring codes below this one are more than a factor of 2 apart.
_FIRST_FINE_CODES = (3.0, 6.0)
_NOT_FINITE = -128.0
_SMALLEST, _LARGEST = 2.0**-126, (2 - 2.0**-23) * 2.0**127  # float32's normal range


def row_width(shape: tuple[int, ...]) -> int:
    """The run of elements that is cut into blocks: a row, or all of a vector."""
    return math.prod(shape[1:] if len(shape) > 1 else shape)


def scales_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the scales of a tensor."""
    blocks = -(-row_width(shape) // BLOCK)
    return (shape[0], blocks) if len(shape) > 1 else (blocks,)


def _fraction(level: Expr, signed: Expr) -> Expr:
    root = level * where(signed, 1 / 127, 1 / 255)
    square = root * root
    return where(signed, square, square * square)


def decode(code: Expr, scale: Expr) -> Expr:
    """The value of a sign-extended byte."""
    signed = scale < 0
    level = apply("to_real", where(signed, code, code & 0xFF))
    size = _fraction(level, signed) * abs(scale)
    return where(level < 0, where(level == _NOT_FINITE, math.inf, -size), size)


def encode(x: Expr, noise: Expr, is_divisor: bool) -> tuple[Expr, Expr]:
    """The byte and the block's scale for `x`."""
    finite = abs(x) <= _LARGEST
    size = where(finite, abs(x), 0.0)
    signed = apply("block_max", where((x < 0) | ~finite, 1.0, 0.0)) > 0
    largest = from_bits(bits(apply("block_max", size)))
    largest = where(signed & (largest < _SMALLEST), _SMALLEST, largest)  # -0.0 would not mark the form
    fraction = size / largest
    fraction = where(fraction > 0, where(fraction < 1, fraction, 1.0), 0.0)  # 0 / 0 gives 0
    root = sqrt(fraction)
    top = where(signed, 127.0, 255.0)
    below = apply("to_real", apply("to_word", where(signed, root, sqrt(root)) * top))
    low, high = _fraction(below, signed), _fraction(below + 1, signed)
    up = low + uniform(noise) * (high - low) < fraction
    nearer_high = low + high <= 2 * fraction
    cautious = up | nearer_high | ((below == 0) & (size > 0)) if is_divisor else up & nearer_high
    up = where(below < where(signed, *_FIRST_FINE_CODES), cautious, up)
    level = where(up & (below < top), below + 1, below)
    level = where(finite, where(x < 0, -level, level), _NOT_FINITE)
    return apply("to_word", level), where(signed, -largest, largest)
