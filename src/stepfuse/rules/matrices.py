"""Rules that treat a parameter as a matrix: Adafactor and CAME."""

from __future__ import annotations

from typing import Any

from stepfuse.lang.expr import Expr, Value
from stepfuse.lang.functions import maximum, mean, minimum, norm, rsqrt, sqrt
from stepfuse.lang.rule import rule
from stepfuse.lang.state import State
from stepfuse.rules.steps import average, objective_grad, shrink, toward

_TINY = 2.0**-126  # a smaller floor would be zero in float32, and a zero gradient would give 0 / 0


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
        state.row_var = toward(state.row_var, mean(grad * grad, axis=-1), share)
        state.col_var = toward(state.col_var, mean(grad * grad, axis=-2), share)
        # Roots are taken for each row and each column, and none for an element.
        scale = rsqrt(state.row_var / maximum(mean(state.row_var, axis=-2), eps[0])) * rsqrt(state.col_var)
    else:
        state.variance = toward(state.variance, grad * grad, share)
        scale = rsqrt(state.variance)
    update = grad * minimum(scale, rsqrt(maximum(eps[0] * eps[0], _TINY)))
    rate = maximum(eps[1], _rms(param)) * minimum(lr, 1 / sqrt(state.step))
    return shrink(param, lr, weight_decay) - rate / maximum(1, _rms(update) / d) * update


def _factored_rsqrt(state: Any, name: str, squares: Expr, beta: Value, eps: Value) -> Expr:
    """Averages `squares + eps` by rows and by columns, and gives the inverse root of their outer product."""
    row, col = f"{name}_row", f"{name}_col"
    state[row] = average(state[row], mean(squares, axis=-1) + eps, beta)
    state[col] = average(state[col], mean(squares, axis=-2) + eps, beta)
    return rsqrt(state[row] / mean(state[row], axis=-2)) * rsqrt(state[col])


@rule(
    state={
        **dict.fromkeys(("exp_avg", "exp_avg_sq"), State()),
        **dict.fromkeys(("exp_avg_sq_row", "exp_avg_res_row"), State(axis=-1)),
        **dict.fromkeys(("exp_avg_sq_col", "exp_avg_res_col"), State(axis=-2)),
    }
)
def came(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value = 2e-4,
    eps: tuple[Value, Value] = (1e-30, 1e-16),
    clip_threshold: Value = 1.0,
    betas: tuple[Value, Value, Value] = (0.9, 0.999, 0.9999),
    weight_decay: Value = 0.0,
) -> Expr:
    """CAME (Luo et al., 2023): Adafactor's momentum, divided by how far the updates stray from it."""
    if param.ndim > 1:
        update = grad * _factored_rsqrt(state, "exp_avg_sq", grad * grad, betas[1], eps[0])
    else:
        state.exp_avg_sq = average(state.exp_avg_sq, grad * grad + eps[0], betas[1])
        update = grad / sqrt(state.exp_avg_sq)
    update = update * (1 / maximum(1, _rms(update) / clip_threshold))
    step = state.exp_avg = average(state.exp_avg, update, betas[0])
    if param.ndim > 1:
        step = step * _factored_rsqrt(state, "exp_avg_res", (update - step) ** 2, betas[2], eps[1])
    return shrink(param, lr, weight_decay) - lr * step
