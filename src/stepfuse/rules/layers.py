"""Layers and losses. Their gradients are derived, so each comparison says which side owns a kink."""

import math
from collections.abc import Callable

from stepfuse.lang.bits import rand
from stepfuse.lang.expr import Expr, Value
from stepfuse.lang.formula import log_softmax
from stepfuse.lang.functions import abs, clip, column, erf, exp, expm1, log1p, mean, rsqrt, sum, where

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _decay(x: Expr) -> Expr:
    """`exp(-|x|)`, which cannot overflow. `abs` has slope 0 at zero, and would lose the derivatives there."""
    return exp(where(x < 0, x, -x))


def sigmoid(x: Expr) -> Expr:
    return where(x < 0, _decay(x), 1.0) / (1 + _decay(x))


def _flat(x: Expr, level: Expr | float) -> Expr:
    """A constant, or NaN where `x` is NaN, with no gradient in either case."""
    return where(x != x, math.nan, level)


def relu(x: Expr) -> Expr:
    return where(x <= 0, 0.0, x)


def selu(x: Expr) -> Expr:
    # At zero torch takes the slope from the left, and the curvature from the right.
    return where(x > 0, _SELU_SCALE * x, _SELU_SCALE * _SELU_ALPHA * where(x == 0, x, expm1(x)))


def gelu(x: Expr) -> Expr:
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


def gelu_tanh(x: Expr) -> Expr:
    # (1 + tanh(u)) / 2 is sigmoid(2 u).
    return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


def silu(x: Expr) -> Expr:
    return x * sigmoid(x)


def mish(x: Expr) -> Expr:
    # tanh(log(1 + e)) is n / (n + 2) for n = e (e + 2). Above 20 that is 1, even in float64.
    # The clip keeps a huge x, times a huge gradient, from meeting the zero that exp gives there.
    grown = exp(clip(x, min=-750.0))
    ratio = grown * (grown + 2)
    return where(x > 20, x, x * (ratio / (ratio + 2)))


def log_sigmoid(x: Expr) -> Expr:
    return where(x < 0, x, 0.0) - log1p(_decay(x))


def softshrink(x: Expr, lambd: Expr) -> Expr:
    return where(x > lambd, x - lambd, where(x < -lambd, x + lambd, _flat(x, 0.0)))


def hardshrink(x: Expr, lambd: Expr) -> Expr:
    return where(abs(x) > lambd, x, _flat(x, 0.0))


def hardsigmoid(x: Expr) -> Expr:
    return where(abs(x) < 3, (x + 3) / 6, _flat(x, x > 0))


def hardswish(x: Expr) -> Expr:
    return where(x <= -3, 0.0, where(x >= 3, x, x * (x + 3) / 6))


def gated(x: Expr, up: Expr, activation: Callable[[Expr], Expr]) -> Expr:
    return activation(x) * up


def rms_norm(x: Expr, weight: Expr | None, eps: Expr) -> Expr:
    scaled = x * rsqrt(mean(x * x, axis=-1) + eps)
    return scaled if weight is None else scaled * weight


def layer_norm(x: Expr, weight: Expr | None, bias: Expr | None, eps: Expr) -> Expr:
    scaled = rms_norm(x - mean(x, axis=-1), weight, eps)
    return scaled if bias is None else scaled + bias


def softmax(x: Expr, log: bool) -> Expr:
    return log_softmax(x, axis=-1) if log else exp(log_softmax(x, axis=-1))


def dropout(x: Expr, p: Value, seed: Value) -> Expr:
    return x * where(rand(seed) < p, 0.0, 1 / (1 - p))


def cross_entropy(x: Expr, target: Expr, hit: Expr, smoothing: Expr | None) -> Expr:
    """Each row's loss, for a label of `hit` at the target and `smoothing` everywhere. -1 is ignored."""
    logarithms = log_softmax(x, axis=-1)
    expected = hit * sum(where(column(x) == target, logarithms, 0.0), axis=-1)
    if smoothing is not None:
        expected = expected + sum(smoothing * logarithms, axis=-1)
    return where(target < 0, 0.0, -expected)


def _reduced(loss: Expr, reduction: str) -> Expr:
    return loss if reduction == "none" else mean(loss) if reduction == "mean" else sum(loss)


def l1_loss(x: Expr, target: Expr, reduction: str) -> Expr:
    return _reduced(abs(x - target), reduction)


def mse_loss(x: Expr, target: Expr, reduction: str) -> Expr:
    return _reduced((x - target) ** 2, reduction)


def bce_with_logits(
    x: Expr, target: Expr, weight: Expr | None, pos_weight: Expr | None, reduction: str
) -> Expr:
    # -positive * log_sigmoid(x) - negative * log_sigmoid(-x), with the logarithm that both have taken once.
    positive, negative = target if pos_weight is None else pos_weight * target, 1 - target
    softness = log1p(_decay(x)) if pos_weight is None else (positive + negative) * log1p(_decay(x))
    loss = where(x < 0, -positive, negative) * x + softness
    return _reduced(loss if weight is None else weight * loss, reduction)
