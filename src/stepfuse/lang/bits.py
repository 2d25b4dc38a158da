"""16-bit floats and random numbers, as integer expressions that every back end can run.

A random number is a hash of where and when it is drawn, so kernels keep no generator.
"""

import math

from stepfuse.ir.graph import LOGICAL
from stepfuse.lang.expr import Expr, Value, apply, as_node, leaf, tracing
from stepfuse.lang.functions import abs, cos, has_plain_form, log, sqrt, where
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


def _word(constant: str) -> Expr:
    """The parameter's "position", or the "origin" that a shard adds to its elements' indices."""
    return apply("to_word", leaf("tensor_constant", constant))


def step_key() -> Expr:
    """A word for the parameter and its step."""
    return mix(mix(_word("position") + GOLDEN) + apply("to_word", Expr(STEP)))


def _element_word() -> Expr:
    """A hash of the parameter's position, its step and the element. Replicas agree on all of those."""
    key = step_key()
    word = (leaf("index") + (_word("origin") + key)) * GOLDEN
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
    start = mix(_word("position")) + _word("origin") * _PLASTIC
    return uniform((leaf("index") * _PLASTIC + (start + apply("to_word", Expr(STEP)) * GOLDEN)) >> 16)


def drawn(seed: Value, stream: int, in_rule: bool) -> Expr:
    """One stream's number for each element."""
    given = Expr(as_node(seed))
    if not given.node.is_scalar:
        raise TypeError(
            "A seed is one number for the whole tensor. Give a whole number, or a 0-d integer array."
        )
    key = mix(apply("to_word", given) + GOLDEN * (stream + 1))
    key = mix(key ^ apply("to_word", given * 2.0**-32))
    index = leaf("index", LOGICAL)
    if in_rule:
        key, index = mix(mix(key) + step_key()), index + _word("origin")
    word = mix((index + key) * GOLDEN ^ mix(key ^ apply("to_word", given)))
    return apply("to_real", word >> 8) * 2.0**-24


@has_plain_form
def rand(seed: Value | None = None) -> Expr:
    """A number from [0, 1) for each element. Each call is a stream of its own.

    In a rule the numbers are fresh for every parameter and step. They do not come from torch's generator, so
    replicas and resumed runs agree; give a `seed` to tell runs apart. Outside a rule the seed is required.
    """
    paths = tracing.get()
    if seed is None and not paths.counts_steps:
        raise TypeError(
            "Outside a rule there is no step to make random numbers fresh. Write sf.rand(seed), and pass a "
            "new whole number at each call."
        )
    return drawn(0.0 if seed is None else seed, next(paths.streams), paths.counts_steps)


@has_plain_form
def randn(seed: Value | None = None) -> Expr:
    """A standard normal number for each element, drawn as in `rand`."""
    return sqrt(-2 * log(1 - rand(seed))) * cos(2 * math.pi * rand(seed))
