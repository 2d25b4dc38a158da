"""ADOPT (Taniguchi et al., 2024): divide by the previous second moment, and only then take the momentum."""

import stepfuse as sf


@sf.rule(state=("m", "v"))
def adopt(param, grad, state, *, lr=1e-3, betas=(0.9, 0.9999), eps=1e-6):
    if state.step == 1:
        state.v = grad * grad
        return param
    limit = (state.step - 1) ** 0.25
    normalized = sf.clip(grad / sf.maximum(sf.sqrt(state.v), eps), -limit, limit)
    state.m = betas[0] * state.m + (1 - betas[0]) * normalized
    state.v = betas[1] * state.v + (1 - betas[1]) * grad * grad
    return param - lr * state.m
