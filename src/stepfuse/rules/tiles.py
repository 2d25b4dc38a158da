"""What happens between the matrix products of a loss head, to one tile of tokens and words.

`x` is the tile of the product. The logits are `scale * x`, or `cap * tanh(scale * x)`. `target` counts from
the tile's first word.
"""

from stepfuse.lang.derivatives import derivative
from stepfuse.lang.expr import Expr
from stepfuse.lang.functions import clip, column, exp, max, min, sum, tanh, where

_LOWEST = -3.4028234e38  # stands for the maximum of a row that is masked whole
_BEYOND = float(1 << 24)  # the last word


def _logits(x: Expr, scale: Expr, cap: Expr | None) -> Expr:
    scaled = x if scale == 1 else x * scale
    return scaled if cap is None else cap * tanh(scaled)


def head_sums(
    x: Expr, target: Expr, class_weights: Expr | None, scale: Expr, cap: Expr | None, count: int
) -> tuple[Expr, ...]:
    """The first `count` of six numbers for each token.

    They are the top logit, the sum of `exp(logit - top)`, the target's logit, the sum of the logits, the sum
    of `exp(logit - top) * (logit - top)`, and the first word that has the top logit.
    """
    logits = _logits(x, scale, cap)
    top = clip(max(logits, axis=-1), min=_LOWEST)
    odds = exp(logits - top)
    sums = top, sum(odds, axis=-1), sum(where(column(x) == target, logits, 0.0), axis=-1)
    if count == 3:
        return sums
    total = sum(logits if class_weights is None else class_weights * logits, axis=-1)
    if count == 4:
        return *sums, total
    moment = sum(odds * clip(logits - top, min=_LOWEST), axis=-1)
    is_top = (logits == max(logits, axis=-1)) | (logits != logits)
    return *sums, total, moment, min(where(is_top, column(x), _BEYOND), axis=-1)


def head_gradient(
    x: Expr,
    target: Expr,
    class_weights: Expr | None,
    scale: Expr,
    cap: Expr | None,
    top: Expr,
    of_odds: Expr,
    of_target: Expr,
    of_total: Expr | None,
    of_moment: Expr | None,
) -> Expr:
    """The tile's gradient, from those of four of `head_sums`' numbers. Nothing depends on the top logit."""
    logits = _logits(x, scale, cap)
    if of_moment is not None:
        of_odds = of_odds + of_moment * (1 + clip(logits - top, min=-1000.0))  # below that, the odds are zero
    gradient = of_odds * exp(logits - top) + where(column(x) == target, of_target, 0.0)
    if of_total is not None:
        gradient = gradient + (of_total if class_weights is None else of_total * class_weights)
    return derivative(logits, x, gradient)


def head_row(
    x: Expr,
    target: Expr,
    class_weights: Expr | None,
    scale: Expr,
    cap: Expr | None,
    count: int,
    of_logsum: Expr,
    of_target: Expr,
    of_total: Expr | None,
) -> tuple[Expr, ...]:
    """The gradient and then the sums, in one kernel, for a tile that has all the words."""
    sums = head_sums(x, target, class_weights, scale, cap, count)
    of_odds = of_logsum / sums[1]
    return head_gradient(
        x, target, class_weights, scale, cap, sums[0], of_odds, of_target, of_total, None
    ), *sums
