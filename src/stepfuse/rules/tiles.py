"""What happens between the matrix products of a loss head to one tile of scores.

It holds a softmax whose gradient is wanted a tile at a time. A row's maximum `top`, and the sum of
`exp(x - top)`, are known by then, so the gradient is one sweep: that of the tile's own part in each sum.
"""

from __future__ import annotations

from stepfuse.lang.derivatives import derivative
from stepfuse.lang.expr import Expr
from stepfuse.lang.functions import clip, exp, tanh
from stepfuse.lang.reductions import max, sum
from stepfuse.rules.layers import expectation

_LOWEST = -3.4028234e38  # stands for the maximum of a row that is masked whole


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
