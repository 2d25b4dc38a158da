"""What happens between the matrix products of a loss head, and of attention, to one tile of scores.

Both hold a softmax whose gradient is wanted a tile at a time. A row's maximum `top`, and the sum of
`exp(x - top)`, are known by then, so the gradient is one sweep: that of the tile's own part in each sum.
"""

from __future__ import annotations

from stepfuse.lang.derivatives import derivative
from stepfuse.lang.expr import Expr
from stepfuse.lang.functions import clip, exp, tanh, where
from stepfuse.lang.reductions import max, sum
from stepfuse.rules.layers import dropout, expectation

_LOWEST = -3.4028234e38  # stands for the maximum of a row that is masked whole
# A weight below exp(-60) is lost beside the largest, which is 1. Subnormal ones would be slow.
_NEGLIGIBLE = -60.0


def _top(x: Expr) -> Expr:
    return clip(max(x, axis=-1), min=_LOWEST)


def _logits(x: Expr, scale: Expr, cap: Expr | None) -> Expr:
    scaled = x if scale == 1 else x * scale
    return scaled if cap is None else cap * tanh(scaled)


def head_sums(
    x: Expr, column: Expr, target: Expr, hit: Expr, smoothing: Expr | None, scale: Expr, cap: Expr | None
) -> tuple[Expr, Expr, Expr]:
    """For each token, over this tile's words: the top logit, the sum, and the label's share."""
    logits = _logits(x, scale, cap)
    top = _top(logits)
    return top, sum(exp(logits - top), axis=-1), expectation(logits, column, target, hit, smoothing)


def head_gradient(
    x: Expr,
    column: Expr,
    target: Expr,
    hit: Expr,
    smoothing: Expr | None,
    scale: Expr,
    cap: Expr | None,
    top: Expr,
    slope: Expr,
    upstream: Expr,
) -> Expr:
    """The tile's gradient. `slope` is the derivative of a token's loss in its sum."""
    logits = _logits(x, scale, cap)
    part = slope * sum(exp(logits - top), axis=-1) - expectation(logits, column, target, hit, smoothing)
    return derivative(part, x, upstream)


def _weights(x: Expr, top: Expr) -> Expr:
    return where(x - top < _NEGLIGIBLE, 0.0, exp(clip(x - top, min=_NEGLIGIBLE)))


def attention(x: Expr, p: Expr, seed: Expr) -> tuple[Expr, Expr, Expr]:
    """The weights after dropout; and for each row, the top score and one over the weights' sum.

    That factor is left for the product with the values, which is smaller.
    """
    top = _top(x)
    total = sum(_weights(x, top), axis=-1)
    scale = where(total == 0, 0.0, 1 / total)  # as in torch, a row that is masked whole gives zeros
    return dropout(_weights(x, top), p, seed), top, scale


def attention_gradient(
    x: Expr, upstream: Expr, top: Expr, scale: Expr, level: Expr, p: Expr, seed: Expr
) -> tuple[Expr, Expr]:
    """The probabilities after dropout, and the scores' gradient.

    `level` is each row's sum of probability times `upstream`: what the loss loses as the row's sum grows.
    """
    probabilities = _weights(x, top) * scale
    kept = dropout(probabilities, p, seed)
    return kept, derivative(upstream * kept - level * probabilities, x, 1.0)
