"""MARS (Yuan et al., 2024), in its approximate form: AdamW on a variance-reduced, clipped gradient."""

import stepfuse as sf


@sf.rule(state=("exp_avg", "exp_avg_sq", "previous"))
def mars(param, grad, state, *, lr=3e-3, betas=(0.95, 0.99), gamma=0.025, eps=1e-8, weight_decay=0.0):
    corrected = grad + gamma * betas[0] / (1 - betas[0]) * (grad - state.previous)
    corrected = corrected / sf.maximum(1, sf.norm(corrected))
    state.previous = grad
    return sf.rules.adamw(param, corrected, state, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
