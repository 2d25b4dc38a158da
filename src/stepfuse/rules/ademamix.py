"""AdEMAMix."""

from __future__ import annotations

from typing import Any

from stepfuse.lang.expr import Expr, Value
from stepfuse.lang.functions import exp, lerp, log, maximum, mean, minimum, sqrt, sum, where
from stepfuse.lang.rule import rule
from stepfuse.rules.moments import MOMENTS
from stepfuse.rules.steps import average, bias_corrections, decay, update_moments


@rule(state=(*MOMENTS, "exp_avg_slow"), count_steps=False)
def ademamix(
    param: Expr,
    grad: Expr,
    state: Any,
    *,
    lr: Value = 1e-3,
    betas: tuple[Value, Value, Value] = (0.9, 0.999, 0.9999),
    weight_decay: Value = 0.0,
    weight_decouple: bool = False,
    fixed_decay: bool = False,
    alpha: Value = 5.0,
    t_alpha_beta3: Value | None = None,
    eps: Value = 1e-8,
    maximize: bool = False,
    cautious: bool = False,
    stable_adamw: bool = False,
) -> Expr:
    """Adam with a second, much slower momentum (Pagliardini et al., 2024)."""
    param, grad = decay(param, grad, 1.0 if fixed_decay else lr, weight_decay, weight_decouple, maximize)
    beta1, beta2, beta3 = betas
    if t_alpha_beta3 is not None:  # alpha and the slow average's half-life both grow linearly
        progress = state.step / t_alpha_beta3
        alpha = minimum(progress * alpha, alpha)
        beta3 = minimum(exp(log(beta1) * log(beta3) / lerp(log(beta3), log(beta1), progress)), beta3)
    update_moments(state, grad, (beta1, beta2))
    state.exp_avg_slow = average(state.exp_avg_slow, grad, beta3)
    first, second = bias_corrections(state, (beta1, beta2))
    fast = state.exp_avg * (1 / first)
    if cautious:
        agrees = state.exp_avg * grad > 0
        fast = where(agrees, fast * (param.size / (sum(agrees) + 1)), 0.0)
    if stable_adamw:
        lr = lr / maximum(1, sqrt(mean(grad * grad / maximum(state.exp_avg_sq, 1e-16))))
    scale = sqrt(state.exp_avg_sq) * (1 / sqrt(second)) + eps
    return param - lr * (fast + alpha * state.exp_avg_slow) / scale
