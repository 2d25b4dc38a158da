"""What happens between the matrix products of attention, to one block of scores."""

from __future__ import annotations

from stepfuse.lang.derivatives import derivative
from stepfuse.lang.expr import Expr
from stepfuse.lang.functions import clip, exp, where
from stepfuse.lang.reductions import max, sum
from stepfuse.rules.layers import dropout

_LOWEST = -3.4028234e38  # stands for the maximum of a row that is masked whole
# A weight below exp(-60) is lost beside the largest, which is 1. Subnormal ones would be slow.
_NEGLIGIBLE = -60.0


def _weights(x: Expr, top: Expr) -> Expr:
    return where(x - top < _NEGLIGIBLE, 0.0, exp(clip(x - top, min=_NEGLIGIBLE)))


def attention(x: Expr, p: Expr, seed: Expr) -> tuple[Expr, Expr, Expr]:
    """The weights after dropout; and for each row, the top score and one over the weights' sum.

    That factor is left for the product with the values, which is smaller.
    """
    top = clip(max(x, axis=-1), min=_LOWEST)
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
