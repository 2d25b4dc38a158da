"""StableAdamW (Wortsman et al., 2023): lower a tensor's rate while its second moment is out of date."""

import stepfuse as sf


@sf.rule(state=("m", "v"))
def stable_adamw(param, grad, state, *, lr=1e-3, betas=(0.9, 0.99), eps=1e-8, weight_decay=0.01):
    b1, b2 = (b * (1 - b ** (state.step - 1)) / (1 - b**state.step) for b in betas)
    state.m = b1 * state.m + (1 - b1) * grad
    state.v = b2 * state.v + (1 - b2) * grad * grad
    rms = sf.sqrt(sf.mean(grad * grad / sf.maximum(state.v, eps**2)))
    rate = lr / sf.maximum(1, rms)
    return param * (1 - rate * weight_decay) - rate * state.m / (sf.sqrt(state.v) + eps)
