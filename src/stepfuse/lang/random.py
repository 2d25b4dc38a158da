"""Random numbers. Each is a hash of where and when it is drawn, so kernels keep no generator."""

from __future__ import annotations

import math

from stepfuse.ir.graph import LOGICAL
from stepfuse.lang import bits
from stepfuse.lang.expr import Expr, Value, apply, as_node, leaf, tracing
from stepfuse.lang.functions import cos, log, sqrt
from stepfuse.lang.plain import has_plain_form


def uniform(seed: Value, stream: int, in_rule: bool) -> Expr:
    """One stream's number for each element."""
    given = Expr(as_node(seed))
    if not given.node.is_scalar:
        raise TypeError(
            "A seed is one number for the whole tensor. Give a whole number, or a 0-d integer array."
        )
    key = bits.mix(apply("to_word", given) + bits.GOLDEN * (stream + 1))
    key = bits.mix(key ^ apply("to_word", given * 2.0**-32))
    index = leaf("index", LOGICAL)
    if in_rule:
        key, index = bits.mix(bits.mix(key) + bits.step_key()), index + bits.origin()
    word = bits.mix((index + key) * bits.GOLDEN ^ bits.mix(key ^ apply("to_word", given)))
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
    return uniform(0.0 if seed is None else seed, paths.new_stream(), paths.counts_steps)


@has_plain_form
def randn(seed: Value | None = None) -> Expr:
    """A standard normal number for each element, drawn as in `rand`."""
    return sqrt(-2 * log(1 - rand(seed))) * cos(2 * math.pi * rand(seed))
