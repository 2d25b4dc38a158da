"""Lookahead (Zhang et al., 2019) round AdamW: every `k` steps, go part of the way and start again there."""

import stepfuse as sf


@sf.rule(state={"exp_avg": sf.State(), "exp_avg_sq": sf.State(), "slow": sf.State(lambda param: param)})
def lookahead(param, grad, state, *, lr=1e-3, betas=(0.9, 0.999), weight_decay=0.01, k=5, alpha=0.5):
    fast = sf.rules.adamw(param, grad, state, lr=lr, betas=betas, weight_decay=weight_decay)
    if state.step % k != 0:
        return fast
    state.slow = state.slow + alpha * (fast - state.slow)
    return state.slow
