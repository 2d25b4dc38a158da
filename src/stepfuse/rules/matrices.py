"""Rules that treat a parameter as a matrix: Adafactor and Muon."""

from __future__ import annotations

from typing import Any

from stepfuse.lang.expr import Expr, Value, leaf
from stepfuse.lang.functions import maximum, minimum, norm, sqrt
from stepfuse.lang.outside import outside
from stepfuse.lang.rule import Shaped, State, rule
from stepfuse.rules.steps import objective_grad, shrink

_TINY = 2.0**-126  # a smaller floor would be zero in float32, and a zero gradient would give 0 / 0


def _toward(old: Any, new: Any, share: Any) -> Any:
    return old + share * (new - old)


def _rms(x: Expr) -> Expr:
    return norm(x) / sqrt(leaf("fact", "size"))


def _factors(_: Any, squares: Any, share: Any, floor: Any, rows: Any, columns: Any) -> tuple[Any, Any]:
    """Updates the averages along both axes, and returns two factors whose product is the variance."""
    new_rows = _toward(rows, squares.mean(-1, keepdims=True), share)
    new_columns = _toward(columns, squares.mean(-2, keepdims=True), share)
    rows[...], columns[...] = new_rows, new_columns
    return new_rows / new_rows.mean(-2, keepdims=True).clip(min=floor), new_columns


@rule(
    state={
        "row_var": Shaped(shape=lambda shape: (*shape[:-1], 1)),
        "col_var": Shaped(shape=lambda shape: (*shape[:-2], 1, shape[-1])),
        "variance": State(),
    }
)
def adafactor(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value,
    beta2_decay: Value,
    eps: tuple[Value, Value],
    d: Value,
    weight_decay: Value,
    maximize: bool,
    factored: bool,
) -> Expr:
    """Adafactor (Shazeer and Stern, 2018), as torch computes it."""
    grad = objective_grad(param, grad, maximize=maximize)
    share = state.step**beta2_decay
    if factored:
        rows, columns = outside(_factors, grad * grad, share, eps[0], state=("row_var", "col_var"), results=2)
        variance = rows * columns
    else:
        variance = state.variance = _toward(state.variance, grad * grad, share)
    update = grad / sqrt(maximum(variance, maximum(eps[0] * eps[0], _TINY)))
    rate = maximum(eps[1], _rms(param)) * minimum(lr, 1 / sqrt(state.step))
    return shrink(param, lr, weight_decay) - rate / maximum(1, _rms(update) / d) * update


def _orthogonalized(xp: Any, matrix: Any, a: Any, b: Any, c: Any, steps: Any, eps: Any) -> tuple[Any]:
    """The quintic Newton-Schulz iteration, on whichever side has the smaller Gram matrix."""
    a, b, c = float(a), float(b), float(c)
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    x /= x.norm().clamp(min=float(eps))
    for _ in range(int(steps)):
        gram = x @ x.T
        x = xp.addmm(x, xp.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.T if tall else x,)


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
    (direction,) = outside(_orthogonalized, update, *ns_coefficients, ns_steps, eps, dtype="bfloat16")
    rows = leaf("fact", "rows")
    columns = leaf("fact", "size") / rows
    if adjust_lr_fn == "match_rms_adamw":
        scale = 0.2 * sqrt(maximum(rows, columns))
    elif adjust_lr_fn == "spectral_unclamped":
        scale = sqrt(rows / columns)
    else:
        scale = sqrt(maximum(1, rows / columns))
    return shrink(param, lr, weight_decay) - lr * scale * direction
