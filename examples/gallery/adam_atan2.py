"""Adam-atan2 (Everett et al., 2024): an angle in place of the quotient, so there is no epsilon to tune."""

import stepfuse as sf


@sf.rule(state=("m", "v"))
def adam_atan2(param, grad, state, *, lr=1e-3, betas=(0.9, 0.99), a=1.27, b=1.0, weight_decay=0.0):
    b1, b2 = betas
    state.m = b1 * state.m + (1 - b1) * grad
    state.v = b2 * state.v + (1 - b2) * grad * grad
    m, v = state.m / (1 - b1**state.step), state.v / (1 - b2**state.step)
    return param * (1 - lr * weight_decay) - lr * a * sf.atan2(m, b * sf.sqrt(v))
