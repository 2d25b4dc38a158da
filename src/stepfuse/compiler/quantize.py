"""The 8-bit and 4-bit codes for optimizer state.

Each block of up to 64 elements has a float32 scale, whose size is the block's largest finite magnitude.

| scale | bits | an element's code | its value |
|---|---|---|---|
| negative | 8 | c in -127..127 | `-scale * sign(c) * (c / 127) ** 2` |
| | 4 | c in -7..7 | `-scale * sign(c) * (c / 7) ** 2` |
| | | -128 or -8, if the scale's last bit is set | infinity, which stands for NaN too |
| positive or zero | 8 | c in 0..255 | `scale * (c / 255) ** 4` |
| | 4 | c in 0..15 | `scale * 2 ** (c - 15)`, or zero for c = 0 |

The unsigned form spans at least the square of the signed one's range, as a second moment does against a
first. State that is expected to be non-negative takes it, in every block that is.

Rounding is stochastic, and a value that has a code keeps it. Among the lowest, coarsest codes it errs toward
a smaller step, and state that the rule divides by never falls to zero. With 4 bits, other state also has
a `ceiling`.
"""

from __future__ import annotations

import math

from stepfuse.ir.extents import Shape
from stepfuse.ir.graph import BLOCK, node
from stepfuse.lang.bits import bits, from_bits
from stepfuse.lang.expr import Expr, Value, apply
from stepfuse.lang.functions import abs, sqrt, where

NOISE_BITS = 12  # float32's error is below half of their last place, so it cannot move a code
_FEW_ROWS = 16
_ONE = 1 << NOISE_BITS
_SMALLEST, _LARGEST = 0x00800000, 0x7F7FFFFF  # the bits of float32's normal range


def scales_shape(shape: Shape, by_row: bool) -> Shape:
    """The shape of a tensor's scales.

    Each row starts a new block. Many short rows would leave many blocks part empty, so there the blocks run
    on through the whole tensor, as a vector's do, unless rows must stay apart.
    """
    flat = -(-math.prod(shape) // BLOCK)
    if len(shape) < 2:
        return (flat,)
    row = math.prod(shape[1:])
    per_row = -(-row // BLOCK)
    if by_row or shape[0] <= _FEW_ROWS or row >= 8 * BLOCK or shape[0] * per_row <= flat:
        return (shape[0], per_row)
    return (flat,)


def _likely(condition: Expr) -> Expr:
    return Expr(node("likely", condition.node))


def _block_max(word: Expr) -> Expr:
    return apply("block_max", word)


def _smaller(a: Expr, b: Value) -> Expr:
    return where(a < b, a, b)


def _larger(a: Expr, b: Value) -> Expr:
    return where(a > b, a, b)


def decode(code: Expr, scale: Expr, width: int, nonnegative: bool) -> Expr:
    """The value of a sign-extended code. `nonnegative` only says which form to expect."""
    top = 2 ** (width - 1) - 1
    root = apply("to_real", code) * (1 / top)
    signed = root * abs(root) * abs(scale)
    if width == 8:
        root = apply("to_real", code & 0xFF) * (1 / 255)
        unsigned = root * root * (root * root) * scale
    else:
        unsigned = from_bits(where(code == 0, 0, ((code & 0xF) + (127 - 15)) << 23)) * scale
    any_signed = where(code == -top - 1, math.inf, signed)
    if nonnegative:
        return where(_likely(scale >= 0), unsigned, any_signed)
    return where(
        _likely((scale <= 0) & ((bits(scale) & 1) == 0)), signed, where(scale < 0, any_signed, unsigned)
    )


def _round_root(root: Expr, size: Expr, noise: Expr, is_divisor: bool) -> Expr:
    """An 8-bit level, from its exact value in units of the noise.

    Rounding the root is cheaper than rounding the value, and its bias is a small part of each step's change.
    """
    exact = apply("to_word", root + 0.5)
    if is_divisor:
        one_unless_zero = _smaller(bits(size), _ONE)
        return _larger(exact + noise, exact - (exact >> 3) + one_unless_zero) >> NOISE_BITS
    return (exact + _smaller(noise, exact >> 2)) >> NOISE_BITS


def ceiling(x: Expr, old: Expr, grad: Expr) -> Expr:
    """The most that a signed 4-bit code is rounded up to.

    Unbiased rounding would now and then lift a small moment far above any gradient that it has seen, and its
    weight would jump. State that fades for want of a gradient must not grow at all.
    """
    is_fading = (grad == 0) & (abs(x) <= abs(old))
    return where(is_fading, abs(old), _larger(abs(x) * (9 / 4), abs(grad)))  # 9 / 4 is from level 2 to 3


def _round_square(root: Expr, noise: Expr, is_divisor: bool, most: Expr) -> Expr:
    """A signed 4-bit level, from its exact value. They are too few to round anything but the value."""
    below = apply("floor", root)
    chance = (apply("to_real", noise) + 0.5) * (1 / _ONE)
    is_up = below * below + chance * (2 * below + 1) < root * root
    if is_divisor:
        return apply("to_word", where(is_up | ((below == 0) & (root > 0)), below + 1, below))
    return apply("to_word", where(is_up & ((below + 1) * (below + 1) <= most), below + 1, below))


def _round_exponent(size: Expr, largest: Expr, noise: Expr) -> Expr:
    """An unsigned 4-bit level. Noise in the mantissa carries into the exponent without bias."""
    dropped = 23 - NOISE_BITS
    exponent = (bits(size * (1 / largest)) + (noise << dropped) + (1 << (dropped - 1))) >> 23
    return where(size > 0, _larger(exponent, 127 - 14) - (127 - 15), 0)


def encode(
    x: Expr, noise: Expr, width: int, nonnegative: bool, is_divisor: bool, most: Expr
) -> tuple[Expr, Expr]:
    """The code and the block's scale for `x`. A signed 4-bit code is not rounded up past `most`."""
    x, top = from_bits(bits(x)), 2 ** (width - 1) - 1
    # As words, negative numbers and NaNs are above all the others.
    plain = x if nonnegative else abs(x)
    peak = _block_max(bits(plain))
    usual = _likely(peak < _LARGEST)
    is_finite = bits(abs(x)) <= _LARGEST
    finite_size = where(is_finite, abs(x), 0.0)
    size = where(usual, plain, finite_size)
    word = _larger(where(usual, (peak + 1) & ~1, _block_max(bits(finite_size))), _SMALLEST)
    word = where(usual, word, word | 1)
    largest = from_bits(word)

    if width == 8:
        level = _round_root(sqrt(size) * (top * _ONE / sqrt(largest)), size, noise, is_divisor)
    else:
        root, slack = sqrt(size) * (top / sqrt(largest)), 1.001
        level = _round_square(root, noise, is_divisor, most * (1 / largest) * (top * top * slack))
    signed = where(x < 0, 0 - level, level)
    any_signed = where(is_finite, signed, -top - 1)
    if not nonnegative:
        return where(usual, signed, any_signed), -largest
    if width == 8:
        root = sqrt(sqrt(size)) * (255 * _ONE / sqrt(sqrt(largest)))
        unsigned = _round_root(root, size, noise, is_divisor)
    else:
        unsigned = _round_exponent(size, largest, noise)
    return where(usual, unsigned, any_signed), where(usual, largest, -largest)
