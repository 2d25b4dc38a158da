"""Gradient centralization (Yong et al., 2020) before AdamW: each output's gradient loses its mean."""

import stepfuse as sf


@sf.rule(state=("exp_avg", "exp_avg_sq"))
def centralized_adamw(param, grad, state, *, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
    if param.ndim > 1:
        grad = grad - sf.mean(grad, axis=tuple(range(1, param.ndim)))
    return sf.rules.adamw(param, grad, state, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
