"""Cautious AdamW (Liang et al., 2024): move only the elements whose update agrees with the gradient."""

import stepfuse as sf


@sf.rule(state=("m", "v"))
def cautious_adamw(param, grad, state, *, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
    b1, b2 = betas
    state.m = b1 * state.m + (1 - b1) * grad
    state.v = b2 * state.v + (1 - b2) * grad * grad
    update = state.m / (1 - b1**state.step) / (sf.sqrt(state.v / (1 - b2**state.step)) + eps)
    agrees = state.m * grad > 0
    rate = lr * param.size / (sf.sum(agrees) + 1)
    return param * (1 - lr * weight_decay) - rate * agrees * update
