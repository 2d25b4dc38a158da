"""exp, log and their kin in float32, as branch-free expressions that vectorize.

Compilers turn the library versions into one call per element, which is ten to twenty times slower.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from stepfuse.lang.bits import bits, from_bits
from stepfuse.lang.expr import Expr, apply
from stepfuse.lang.functions import abs, clip, where

# ln 2 in two parts. The first has 12 significant bits, so its product with an exponent is exact.
_LN2_HIGH = round(math.log(2) * 4096) / 4096
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this leaves the nearest integer in the low bits of a float32.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
_SQRT_HALF_BITS = 0x3F3504F3

# Chebyshev interpolants, lowest power first: erf(x) / x - 1 in x**2 on [0, 1], and
# log(erfc(x)) in x - 1 on [1, 4]. Each puts erf within 2e-9.
_ERF_NEAR = (
    0.128379166,
    -0.376126267,
    0.112835947,
    -0.026854212,
    5.18908742e-3,
    -8.01686428e-4,
    7.87587504e-5,
)
_ERF_FAR = (
    *(-1.8496055, -2.63896807, -0.843100849, -0.0415904572, 0.0101048603),
    *(-2.0817321e-3, 3.36385937e-4, -3.8454646e-5, 2.63924396e-6, -7.58268783e-8),
)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def _with_sign(size: Expr, source: Expr) -> Expr:
    return from_bits(bits(size) | (bits(source) & 0x80000000))


def _reduce(x: Expr) -> tuple[Expr, Expr]:
    """The word n and the real p for which exp(x) = 2**n * (1 + p), with p small."""
    shifted = x * (1 / math.log(2)) + _ROUNDER
    whole = shifted - _ROUNDER
    rest = x - whole * _LN2_HIGH - whole * _LN2_LOW
    series = _polynomial(rest, [1 / math.factorial(power) for power in range(2, 8)])
    return bits(shifted) - _ROUNDER_BITS, rest + rest * rest * series


def exp(x: Expr) -> Expr:
    exponent, fraction = _reduce(clip(x, -104.0, 89.0))
    # Two factors, since 2**n alone may be out of range where the result is not.
    biased = exponent + 254
    half = biased >> 1
    return (1 + fraction) * from_bits(half << 23) * from_bits((biased - half) << 23)


def expm1(x: Expr) -> Expr:
    exponent, fraction = _reduce(clip(x, -30.0, 89.0))
    half = from_bits((exponent + 126) << 23)
    return where(abs(x) < 2.0**-25, x, 2 * (half * fraction + (half - 0.5)))


def log(x: Expr) -> Expr:
    subnormal = x < 2.0**-126
    word = bits(where(subnormal, x * 2.0**24, x)) + (0x3F800000 - _SQRT_HALF_BITS)
    exponent = apply("to_real", word >> 23) - where(subnormal, 151.0, 127.0)
    offset = from_bits((word & 0x7FFFFF) + _SQRT_HALF_BITS) - 1
    # log(1 + f) = 2 atanh(s) for s = f / (2 + f), and 2 s = f - s f.
    ratio = offset / (2 + offset)
    square = ratio * ratio
    series = square * _polynomial(square, [2 / 3, 2 / 5, 2 / 7, 2 / 9])
    result = exponent * _LN2_HIGH + (offset - (ratio * (offset - series) - exponent * _LN2_LOW))
    return where(x > 0, where(x < math.inf, result, x), where(x == 0, -math.inf, math.nan))


def log1p(x: Expr) -> Expr:
    rounded = 1 + x
    lost = (x - (rounded - 1)) / rounded
    return log(rounded) + where(lost == lost, lost, 0.0)


def tanh(x: Expr) -> Expr:
    grown = expm1(2 * clip(abs(x), max=10.0))
    return _with_sign(grown / (grown + 2), x)


def erf(x: Expr) -> Expr:
    size = clip(abs(x), max=4.0)
    near = size + size * _polynomial(size * size, _ERF_NEAR)
    return _with_sign(where(size < 1, near, 1 - exp(_polynomial(size - 1, _ERF_FAR))), x)


def power(base: Expr, exponent: Expr) -> Expr:
    size = where((exponent == 0) | (abs(base) == 1), 1.0, exp(exponent * log(abs(base))))
    # Every float32 from 2**24 up is even.
    limited = where(abs(exponent) < 2.0**24, exponent, 0.0)
    whole = apply("to_word", limited)
    signed = where((whole & 1) == 1, _with_sign(size, base), size)
    undefined = (apply("to_real", whole) != limited) & (base < 0) & (base > -math.inf)
    return where(undefined, math.nan, signed)


EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log1p": log1p,
    "tanh": tanh,
    "erf": erf,
    "pow": power,
}
