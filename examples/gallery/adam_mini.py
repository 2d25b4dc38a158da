"""Adam-mini (Zhang et al., 2024): one second moment for each block of the Hessian.

A block is a row of a matrix, or a whole vector. Give queries and keys a group with their number of `heads`.
"""

import stepfuse as sf


def mean_by_head(rows, heads):
    return rows.view(heads, -1).mean(1).repeat_interleave(len(rows) // heads).view_as(rows)


@sf.rule(state={"m": sf.State(), "v": sf.State(axis=-1)})
def adam_mini(param, grad, state, *, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0, heads=None):
    b1, b2 = betas
    squares = sf.mean(grad * grad, axis=-1)
    if heads is not None:
        squares = sf.call(mean_by_head, squares, heads)
    state.m = b1 * state.m + (1 - b1) * grad
    state.v = b2 * state.v + (1 - b2) * squares
    m, v = state.m / (1 - b1**state.step), state.v / (1 - b2**state.step)
    return param * (1 - lr * weight_decay) - lr * m / (sf.sqrt(v) + eps)
