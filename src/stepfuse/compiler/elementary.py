"""exp, log and their kin in float32, as branch-free expressions that vectorize.

Compilers turn the library versions into one call per element, which is ten to twenty times slower.
"""

import math
from collections.abc import Callable, Sequence

from stepfuse.ir.graph import node
from stepfuse.lang.bits import bits, from_bits
from stepfuse.lang.expr import Expr, Value, apply
from stepfuse.lang.functions import abs, clip, where

# ln 2 in two parts. The first has 12 significant bits, so its product with an exponent is exact.
_LN2_HIGH = round(math.log(2) * 4096) / 4096
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this leaves the nearest integer in the low bits of a float32.
_ROUNDER = 1.5 * 2**23
_SQRT_HALF_BITS = 0x3F3504F3
# Marks a value that is NaN or lies in [0, 1].
_UNIT = "unit"

# Fits with the least relative error, lowest power first: (exp(x) - 1 - x) / x**2 for |x| <= ln(2) / 2, and
# (2 atanh(s) - 2 s) / s**3 in s**2, for |s| <= 0.172 and for |s| <= 1 / 3.
_EXP = (0.499999982, 0.166665437, 0.0416671997, 0.00836651516, 0.00138825222)
_ATANH_NARROW = (0.666667761, 0.399775739, 0.298709393)
_ATANH_WIDE = (0.666664163, 0.400215272, 0.280018057, 0.28011985)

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

# Likewise in x**2: (sin(x) / x - 1) / x**2 and (cos(x) - 1) / x**2 for |x| <= 0.8, and
# (atan(x) / x - 1) / x**2 for |x| <= 1.
_SIN = (-0.166666667, 0.0083333317, -0.000198399966, 2.7238454e-06)
_COS = (-0.5, 0.0416666488, -0.00138874902, 2.44511954e-05)
_ATAN = (
    *(-0.333333317, 0.199997393, -0.142785687, 0.110337641, -0.0865688042),
    *(0.0625016943, -0.0358715389, 0.0135077714, -0.0023869973),
)
# pi / 2 in four parts. The first three have 8 significant bits, so their products with a count are exact.
_HALF_PI_PARTS: tuple[float, ...] = (201 / 2**7, 253 / 2**19, 170 / 2**27)
_HALF_PI_PARTS += (math.pi / 2 - sum(_HALF_PI_PARTS),)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Horner's rule in x**2, over pairs of terms: half the latency, which is what limits these kernels."""
    pairs: list[Value] = [low + high * x for low, high in zip(coefficients[::2], coefficients[1::2])]
    pairs += coefficients[2 * len(pairs) :]
    *lower, total = pairs
    for pair in reversed(lower):
        total = total * (x * x) + pair
    assert isinstance(total, Expr)
    return total


def _with_sign(size: Expr, source: Expr) -> Expr:
    return from_bits(bits(size) | (bits(source) & 0x80000000))


def _reduce(x: Expr, bias: int) -> tuple[Expr, Expr]:
    """For exp(x) = 2**n * (1 + p), with p small: a word whose low bits hold n + bias, and p."""
    shifted = x * (1 / math.log(2)) + (_ROUNDER + bias)
    whole = shifted - (_ROUNDER + bias)
    rest = x - whole * _LN2_HIGH - whole * _LN2_LOW
    return bits(shifted), rest + rest * rest * _polynomial(rest, _EXP)


def _is_never_positive(x: Expr) -> bool:
    """Whether `x` is -|y|, in either of the spellings that sigmoids and softplus use."""
    op, args = x.node.op, x.node.args
    if op == "where":
        return x.node is where(Expr(args[1]) < 0, Expr(args[1]), -Expr(args[1])).node
    return op == "neg" and args[0].op == "abs"


def exp(x: Expr) -> Expr:
    # Two factors, since 2**n alone may be out of range where the result is not.
    if _is_never_positive(x):
        exponent, fraction = _reduce(clip(x, min=-104.0), 127 + 32)
        scaled = (1 + fraction) * from_bits(exponent << 23) * 2.0**-32
        return Expr(node("mul", *scaled.node.args, attr=_UNIT))
    exponent, fraction = _reduce(clip(x, -104.0, 89.0), 2 * 127)
    half = exponent >> 1
    return (1 + fraction) * from_bits(half << 23) * from_bits((exponent - half) << 23)


def expm1(x: Expr) -> Expr:
    exponent, fraction = _reduce(clip(x, -30.0, 89.0), 127 - 1)
    half = from_bits(exponent << 23)
    return where(abs(x) < 2.0**-25, x, 2 * (half * fraction + (half - 0.5)))


def _shortfall(offset: Expr, coefficients: Sequence[float]) -> Expr:
    """f - log(1 + f), from log(1 + f) = 2 atanh(s) for s = f / (2 + f), and 2 s = f - s f."""
    ratio = offset / (2 + offset)
    square = ratio * ratio
    return ratio * (offset - square * _polynomial(square, coefficients))


def log(x: Expr) -> Expr:
    subnormal = x < 2.0**-126
    word = bits(where(subnormal, x * 2.0**24, x)) + (0x3F800000 - _SQRT_HALF_BITS)
    exponent = apply("to_real", word >> 23) - where(subnormal, 151.0, 127.0)
    offset = from_bits((word & 0x7FFFFF) + _SQRT_HALF_BITS) - 1
    result = exponent * _LN2_HIGH + (offset - (_shortfall(offset, _ATANH_NARROW) - exponent * _LN2_LOW))
    return where(x > 0, where(x < math.inf, result, x), where(x == 0, -math.inf, math.nan))


def log1p(x: Expr) -> Expr:
    if (x.node.op, x.node.attr) == ("mul", _UNIT):
        return x - _shortfall(x, _ATANH_WIDE)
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
    is_one = (exponent == 0) | (base == 1) | ((base == -1) & (exponent == exponent))
    size = where(is_one, 1.0, exp(exponent * log(abs(base))))
    # Every float32 from 2**24 up is even.
    limited = where(abs(exponent) < 2.0**24, exponent, 0.0)
    whole = apply("to_word", limited)
    signed = where((whole & 1) == 1, _with_sign(size, base), size)
    undefined = (apply("to_real", whole) != limited) & (base < 0) & (base > -math.inf)
    return where(undefined, math.nan, signed)


def _sine(x: Expr, quarter_turns: int) -> Expr:
    """sin(x + quarter_turns * pi / 2). Beyond 100,000 or so, the error grows with `x`, to its own spacing."""
    whole = apply("floor", x * (2 / math.pi) + 0.5)
    rest = x
    for part in _HALF_PI_PARTS:
        rest = rest - whole * part
    rest = clip(rest, -1.0, 1.0)  # it is larger only where `x` has no digits left
    square = rest * rest
    turns = apply("to_word", where(abs(whole) < 2.0**30, whole, 0.0)) + quarter_turns
    sine, cosine = rest + rest * square * _polynomial(square, _SIN), 1 + square * _polynomial(square, _COS)
    return from_bits(bits(where((turns & 1) == 1, cosine, sine)) ^ ((turns & 2) << 30))


def sin(x: Expr) -> Expr:
    return where(x == 0, x, _sine(x, 0))


def cos(x: Expr) -> Expr:
    return _sine(x, 1)


def atan2(y: Expr, x: Expr) -> Expr:
    steep = abs(y) > abs(x)
    low, high = where(steep, abs(x), abs(y)), where(steep, abs(y), abs(x))
    ratio = where(low == high, where(high == 0, 0.0, 1.0), low / high)  # two zeros, or two infinities
    angle = ratio + ratio * (ratio * ratio) * _polynomial(ratio * ratio, _ATAN)
    angle = where(steep, math.pi / 2 - angle, angle)
    return _with_sign(where((bits(x) >> 31) == 1, math.pi - angle, angle), y)


EXPANSIONS: dict[str, Callable[..., Expr]] = {
    function.__name__: function for function in (exp, expm1, log, log1p, tanh, erf, sin, cos, atan2)
} | {"pow": power}
