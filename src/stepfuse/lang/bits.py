"""16-bit floats and random bits, as integer expressions that every back end can run."""

from __future__ import annotations

from stepfuse.lang.expr import Expr, Value, apply, leaf
from stepfuse.lang.functions import abs, where
from stepfuse.lang.state import STEP

_QUIET_NAN = 0x7FC00000
GOLDEN = 0x9E3779B1  # 2**32 divided by the golden ratio
_PLASTIC = 0xC13FA9A9  # and by the plastic ratio, whose multiples keep clear of those


def bits(x: Value) -> Expr:
    """The bits of `x` as a float32."""
    return apply("bits", x)


def from_bits(word: Expr) -> Expr:
    """The float32 with these bits."""
    return apply("from_bits", word)


def carry_safe_bits(x: Expr) -> Expr:
    """The bits of `x`, with a NaN that stays NaN when its low half carries."""
    return where(x != x, _QUIET_NAN, bits(x))


def widen(word: Expr, dtype: str) -> Expr:
    """The value of the 16-bit float in the low half of `word`."""
    return from_bits(word << 16) if dtype == "bfloat16" else apply("from_half", word)


def round_nearest(x: Expr, dtype: str) -> Expr:
    """The bits of the nearest 16-bit float, ties to even."""
    if dtype == "float16":
        return apply("half_bits", x)
    word = carry_safe_bits(x)
    return (word + 0x7FFF + ((word >> 16) & 1)) >> 16


def round_stochastic(x: Expr, dtype: str, noise: Expr) -> Expr:
    """The bits of one of the two neighbouring 16-bit floats, chosen so that the mean is `x`."""
    if dtype == "bfloat16":
        return (carry_safe_bits(x) + noise) >> 16
    # float16's spacing stops shrinking at its subnormals, so dropping a fixed number of bits would be biased.
    binade = from_bits(bits(x) & 0x7F800000)
    spacing = where(binade < 2.0**-14, 2.0**-14, where(binade < 2.0**16, binade, 2.0**16)) * 2.0**-10
    steps = x / spacing
    below = apply("floor", steps)
    return apply("half_bits", where(uniform(noise) < steps - below, below + 1, below) * spacing)


def mix(word: Expr) -> Expr:
    """A bijection in which every bit reaches every other."""
    word = (word ^ (word >> 16)) * 0x7FEB352D
    word = (word ^ (word >> 15)) * 0x846CA68B
    return word ^ (word >> 16)


def step_key() -> Expr:
    """A word for the parameter and its step."""
    return mix(
        mix(apply("to_word", leaf("tensor_constant", "position")) + GOLDEN) + apply("to_word", Expr(STEP))
    )


def origin() -> Expr:
    """What a shard adds to its elements' indices."""
    return apply("to_word", leaf("tensor_constant", "origin"))


def _element_word() -> Expr:
    """A hash of the parameter's position, its step and the element. Replicas agree on all of those."""
    key = step_key()
    word = (leaf("index") + (origin() + key)) * GOLDEN
    return (word ^ (word >> 15) ^ mix(key)) * 0x85EBCA6B


def noise(stream: int, rounded: Expr) -> Expr:
    """16 random bits per element, for rounding a value. Streams share the hash, and differ in one multiplier.

    The value is mixed in, or a new optimizer would repeat the last one's noise.
    """
    return ((_element_word() ^ bits(rounded)) * pow(0xC2B2AE35, stream + 1, 2**32)) >> 16


def common_noise(count: int) -> Expr:
    """Random bits that all of an element's low-bit state shares, so that its moments round the same way."""
    return _element_word() >> (32 - count)


def uniform(noise: Expr) -> Expr:
    """16 random bits as a real in (0, 1)."""
    return (apply("to_real", noise) + 0.5) * 2.0**-16


def emulated_from_half(word: Expr) -> Expr:
    """`from_half` for processors that have no instruction for it."""
    magnitude = word & 0x7FFF
    rebiased = (magnitude << 13) + ((127 - 15) << 23)
    large = where(magnitude >= 0x7C00, rebiased | 0x7F800000, rebiased)
    subnormal = bits(apply("to_real", magnitude) * 2.0**-24)
    return from_bits(where(magnitude < 0x400, subnormal, large) | ((word & 0x8000) << 16))


def emulated_half_bits(x: Expr) -> Expr:
    """`half_bits` for processors that have no instruction for it."""
    size = abs(from_bits(bits(x)))
    word = bits(size)
    normal = (word - ((127 - 15) << 23) + 0xFFF + ((word >> 13) & 1)) >> 13
    # Next to 0.5, float32's spacing is that of float16's subnormals, so the addition does the rounding.
    subnormal = bits(size + 0.5) - 0x3F000000
    finite = where(size < 2.0**-14, subnormal, where(size < 2.0**16, normal, 0x7C00))
    return where(x != x, 0x7E00, finite) | ((bits(x) >> 16) & 0x8000)


def even_noise() -> Expr:
    """A real in (0, 1) per element, which covers that range evenly over the steps: it adds the golden ratio.

    The errors of successive roundings then cancel, where those of independent noise would add up.
    """
    start = mix(apply("to_word", leaf("tensor_constant", "position"))) + origin() * _PLASTIC
    return uniform((leaf("index") * _PLASTIC + (start + apply("to_word", Expr(STEP)) * GOLDEN)) >> 16)
