"""Sophia (Liu et al., 2023): clipped Newton steps, from an estimate of the Hessian's diagonal.

Every few steps, call `optimizer.feed(hessian=estimates)` before `optimizer.step()`.
"""

import stepfuse as sf


@sf.rule(state=("m", "h"), inputs=("hessian",))
def sophia(param, grad, state, *, hessian=None, lr=1e-4, betas=(0.96, 0.99), gamma=0.01, weight_decay=0.1):
    state.m = betas[0] * state.m + (1 - betas[0]) * grad
    if hessian is not None:
        state.h = betas[1] * state.h + (1 - betas[1]) * hessian
    update = sf.clip(state.m / sf.maximum(gamma * state.h, 1e-12), -1, 1)
    return param * (1 - lr * weight_decay) - lr * update
