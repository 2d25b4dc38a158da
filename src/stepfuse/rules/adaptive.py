"""Rules that divide by a root of accumulated squared gradients, kept for each element or by rows."""

from typing import Any

from stepfuse.lang.expr import Expr, Value
from stepfuse.lang.functions import maximum, mean, minimum, norm, rsqrt, sqrt
from stepfuse.lang.rule import rule
from stepfuse.lang.state import State
from stepfuse.rules.steps import average, average_square, objective_grad, shrink, toward

_TINY = 2.0**-126  # a smaller floor would be zero in float32, and a zero gradient would give 0 / 0


@rule(state={"sum": State(lambda initial_accumulator_value: initial_accumulator_value)})
def adagrad(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value = 1e-2,
    lr_decay: Value = 0.0,
    weight_decay: Value = 0.0,
    initial_accumulator_value: Value = 0.0,
    eps: Value = 1e-10,
    maximize: bool = False,
) -> Expr:
    """Adagrad (Duchi et al., 2011)."""
    grad = objective_grad(param, grad, weight_decay, maximize)
    state.sum = state.sum + grad * grad
    return param - lr / (1 + (state.step - 1) * lr_decay) * grad / (sqrt(state.sum) + eps)


@rule(state={"sum": State(axis=-1)})
def rowwise_adagrad(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value = 1e-2,
    eps: Value = 1e-10,
    weight_decay: Value = 0.0,
    maximize: bool = False,
) -> Expr:
    """Adagrad with one accumulator for each row, as large embedding tables are trained."""
    grad = objective_grad(param, grad, weight_decay, maximize)
    state.sum = state.sum + mean(grad * grad, axis=-1)
    return param - lr / (sqrt(state.sum) + eps) * grad


@rule(state=("square_avg", "acc_delta"))
def adadelta(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value = 1.0,
    rho: Value = 0.9,
    eps: Value = 1e-6,
    weight_decay: Value = 0.0,
    maximize: bool = False,
) -> Expr:
    """Adadelta (Zeiler, 2012)."""
    grad = objective_grad(param, grad, weight_decay, maximize)
    state.square_avg = average_square(state.square_avg, grad, rho)
    delta = sqrt(state.acc_delta + eps) / sqrt(state.square_avg + eps) * grad
    state.acc_delta = average_square(state.acc_delta, delta, rho)
    return param - lr * delta


@rule(state=("square_avg", "momentum_buffer", "grad_avg"))
def rmsprop(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value = 1e-2,
    alpha: Value = 0.99,
    eps: Value = 1e-8,
    weight_decay: Value = 0.0,
    momentum: Value = 0.0,
    centered: bool = False,
    maximize: bool = False,
) -> Expr:
    """RMSprop (Tieleman and Hinton, 2012), and its centered form (Graves, 2013)."""
    grad = objective_grad(param, grad, weight_decay, maximize)
    variance = state.square_avg = average_square(state.square_avg, grad, alpha)
    if centered:
        state.grad_avg = state.grad_avg + (1 - alpha) * (grad - state.grad_avg)
        variance = variance - state.grad_avg * state.grad_avg
    update = grad / (sqrt(variance) + eps)
    if momentum > 0:
        update = state.momentum_buffer = momentum * state.momentum_buffer + update
    return param - lr * update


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
