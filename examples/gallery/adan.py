"""Adan (Xie et al., 2022): Nesterov's momentum, estimated from the difference of successive gradients."""

import stepfuse as sf


@sf.rule(state=("m", "v", "n", "previous"))
def adan(param, grad, state, *, lr=1e-3, betas=(0.98, 0.92, 0.99), eps=1e-8, weight_decay=0.0):
    b1, b2, b3 = betas
    change = 0.0 if state.step == 1 else grad - state.previous
    state.previous = grad
    state.m = b1 * state.m + (1 - b1) * grad
    state.v = b2 * state.v + (1 - b2) * change
    state.n = b3 * state.n + (1 - b3) * (grad + b2 * change) ** 2
    m, v, n = (x / (1 - b**state.step) for x, b in zip((state.m, state.v, state.n), betas))
    return (param - lr * (m + b2 * v) / (sf.sqrt(n) + eps)) / (1 + lr * weight_decay)
