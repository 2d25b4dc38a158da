"""Rules that treat a parameter as a matrix: Adafactor and Muon."""

from __future__ import annotations

from typing import Any

from stepfuse.lang.calls import call
from stepfuse.lang.expr import Expr, Value
from stepfuse.lang.functions import maximum, minimum, sqrt
from stepfuse.lang.reductions import mean, norm
from stepfuse.lang.rule import rule
from stepfuse.lang.state import State
from stepfuse.rules.steps import objective_grad, shrink

_TINY = 2.0**-126  # a smaller floor would be zero in float32, and a zero gradient would give 0 / 0


def _toward(old: Expr, new: Expr, share: Value) -> Expr:
    return old + share * (new - old)


def _rms(x: Expr) -> Expr:
    return norm(x) / sqrt(x.size)


@rule(state={"row_var": State(axis=-1), "col_var": State(axis=-2), "variance": State()})
def adafactor(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value = 1e-2,
    beta2_decay: Value = -0.8,
    eps: tuple[Value, Value] = (2.0**-23, 1e-3),
    d: Value = 1.0,
    weight_decay: Value = 0.0,
    maximize: bool = False,
    factored: bool = True,
) -> Expr:
    """Adafactor (Shazeer and Stern, 2018), as torch computes it."""
    grad = objective_grad(param, grad, maximize=maximize)
    share = state.step**beta2_decay
    if factored and param.ndim > 1:
        state.row_var = _toward(state.row_var, mean(grad * grad, axis=-1), share)
        state.col_var = _toward(state.col_var, mean(grad * grad, axis=-2), share)
        variance = state.row_var / maximum(mean(state.row_var, axis=-2), eps[0]) * state.col_var
    else:
        variance = state.variance = _toward(state.variance, grad * grad, share)
    update = grad / sqrt(maximum(variance, maximum(eps[0] * eps[0], _TINY)))
    rate = maximum(eps[1], _rms(param)) * minimum(lr, 1 / sqrt(state.step))
    return shrink(param, lr, weight_decay) - rate / maximum(1, _rms(update) / d) * update


def _orthogonalized(matrices: Any, a: float, b: float, c: float, steps: int, eps: float) -> Any:
    """The quintic Newton-Schulz iteration on a stack, on whichever side has the smaller Gram matrix."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x /= x.norm(dim=(1, 2), keepdim=True).clamp(min=eps)
    for _ in range(int(steps)):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


@rule(state=("momentum_buffer",), count_steps=False)
def muon(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value,
    weight_decay: Value,
    momentum: Value,
    nesterov: bool,
    ns_coefficients: tuple[Value, Value, Value],
    eps: Value,
    ns_steps: Value,
    adjust_lr_fn: str | None,
) -> Expr:
    """Muon (Jordan et al., 2024), with the rate scaled by shape as there or as in Liu et al. (2025)."""
    update = state.momentum_buffer = _toward(state.momentum_buffer, grad, 1 - momentum)
    if nesterov:
        update = _toward(update, grad, 1 - momentum)
    direction = call(_orthogonalized, update, *ns_coefficients, ns_steps, eps, batched=True, dtype="bfloat16")
    rows, columns = param.shape
    if adjust_lr_fn == "match_rms_adamw":
        scale = 0.2 * sqrt(maximum(rows, columns))
    elif adjust_lr_fn == "spectral_unclamped":
        scale = sqrt(rows / columns)
    else:
        scale = sqrt(maximum(1, rows / columns))
    return shrink(param, lr, weight_decay) - lr * scale * direction
