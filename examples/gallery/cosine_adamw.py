"""AdamW with its schedule inside: a linear warm-up, then half a cosine (Loshchilov and Hutter, 2017)."""

import math

import stepfuse as sf


@sf.rule(state=("exp_avg", "exp_avg_sq"))
def cosine_adamw(param, grad, state, *, lr=1e-3, warmup=100, steps=10_000, final_lr=0.0, weight_decay=0.01):
    if state.step <= warmup:
        rate = lr * state.step / warmup
    else:
        progress = sf.minimum((state.step - warmup) / (steps - warmup), 1)
        rate = final_lr + (lr - final_lr) * (1 + sf.cos(math.pi * progress)) / 2
    return sf.rules.adamw(param, grad, state, lr=rate, weight_decay=weight_decay)
