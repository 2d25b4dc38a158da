"""Blocks of low-bit state, and their 8-bit code.

Each block of up to 64 elements has a float32 scale, whose size is the block's largest finite magnitude.

| scale | an element's code | its value |
|---|---|---|
| negative | c in -127..127 | `-scale * sign(c) * (c / 127) ** 2` |
| | -128, if the scale's last bit is set | infinity, which stands for NaN too |
| positive or zero | c in 0..255 | `scale * (c / 255) ** 4` |

The unsigned form spans at least the square of the signed one's range, as a second moment does against a
first. State that is expected to be non-negative takes it, in every block that is.

Rounding is stochastic, and a value that has a code keeps it. Among the lowest, coarsest codes it errs toward
a smaller step, and state that the rule divides by never falls to zero.
"""

import math

from stepfuse.ir.extents import Shape
from stepfuse.ir.graph import BLOCK, node
from stepfuse.lang.bits import bits, common_noise, from_bits
from stepfuse.lang.expr import Expr, Value, apply
from stepfuse.lang.functions import abs, sqrt, where

SMALLEST, LARGEST = 0x00800000, 0x7F7FFFFF  # the bits of float32's normal range
_NOISE_BITS = 12  # float32's error is below half of their last place, so it cannot move a code
_FEW_ROWS = 16
_ONE = 1 << _NOISE_BITS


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


def likely(condition: Expr) -> Expr:
    """The same condition, marked as one that holds for nearly every block."""
    return Expr(node("likely", condition.node))


def block_max(word: Expr) -> Expr:
    return apply("block_max", word)


def smaller(a: Expr, b: Value) -> Expr:
    return where(a < b, a, b)


def larger(a: Expr, b: Value) -> Expr:
    return where(a > b, a, b)


def decode(code: Expr, scale: Expr, nonnegative: bool) -> Expr:
    """The value of a sign-extended code. `nonnegative` only says which form to expect."""
    root = apply("to_real", code) * (1 / 127)
    signed = root * abs(root) * abs(scale)
    root = apply("to_real", code & 0xFF) * (1 / 255)
    unsigned = root * root * (root * root) * scale
    any_signed = where(code == -128, math.inf, signed)
    if nonnegative:
        return where(likely(scale >= 0), unsigned, any_signed)
    return where(
        likely((scale <= 0) & ((bits(scale) & 1) == 0)), signed, where(scale < 0, any_signed, unsigned)
    )


def _round_root(root: Expr, size: Expr, is_divisor: bool) -> Expr:
    """A level, from its exact value in units of the noise.

    Rounding the root is cheaper than rounding the value, and its bias is a small part of each step's change.
    """
    exact, noise = apply("to_word", root + 0.5), common_noise(_NOISE_BITS)
    if is_divisor:
        one_unless_zero = smaller(bits(size), _ONE)
        return larger(exact + noise, exact - (exact >> 3) + one_unless_zero) >> _NOISE_BITS
    return (exact + smaller(noise, exact >> 2)) >> _NOISE_BITS


def encode(x: Expr, nonnegative: bool, is_divisor: bool) -> tuple[Expr, Expr]:
    """The code and the block's scale for `x`."""
    x = from_bits(bits(x))
    # As words, negative numbers and NaNs are above all the others.
    plain = x if nonnegative else abs(x)
    peak = block_max(bits(plain))
    usual = likely(peak < LARGEST)
    is_finite = bits(abs(x)) <= LARGEST
    finite_size = where(is_finite, abs(x), 0.0)
    size = where(usual, plain, finite_size)
    word = larger(where(usual, (peak + 1) & ~1, block_max(bits(finite_size))), SMALLEST)
    largest = from_bits(where(usual, word, word | 1))

    level = _round_root(sqrt(size) * (127 * _ONE / sqrt(largest)), size, is_divisor)
    signed = where(x < 0, 0 - level, level)
    any_signed = where(is_finite, signed, -128)
    if not nonnegative:
        return where(usual, signed, any_signed), -largest
    unsigned = _round_root(sqrt(sqrt(size)) * (255 * _ONE / sqrt(sqrt(largest))), size, is_divisor)
    return where(usual, unsigned, any_signed), where(usual, largest, -largest)
