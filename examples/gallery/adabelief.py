"""AdaBelief (Zhuang et al., 2020): divide by how far gradients stray from their average."""

import stepfuse as sf


@sf.rule(state=("m", "s"))
def adabelief(param, grad, state, *, lr=1e-3, betas=(0.9, 0.999), eps=1e-16, weight_decay=0.0):
    b1, b2 = betas
    state.m = b1 * state.m + (1 - b1) * grad
    state.s = b2 * state.s + (1 - b2) * (grad - state.m) ** 2 + eps
    m, s = state.m / (1 - b1**state.step), state.s / (1 - b2**state.step)
    return param * (1 - lr * weight_decay) - lr * m / (sf.sqrt(s) + eps)
