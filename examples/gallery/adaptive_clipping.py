"""Adaptive gradient clipping (Brock et al., 2021) before SGD: no row's gradient far outgrows its weights."""

import stepfuse as sf


@sf.rule(state=("velocity",))
def adaptive_clipping(param, grad, state, *, lr=0.1, momentum=0.9, clipping=0.01, eps=1e-3):
    row = tuple(range(1, param.ndim)) if param.ndim > 1 else None
    limit, size = clipping * sf.maximum(sf.norm(param, row), eps), sf.norm(grad, row)
    state.velocity = momentum * state.velocity + sf.where(size > limit, limit / size, 1) * grad
    return param - lr * state.velocity
