"""AdamP (Heo et al., 2021): where the loss ignores the weights' scale, drop the step's radial part."""

import stepfuse as sf


@sf.rule(state=("m", "v"))
def adamp(param, grad, state, *, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, delta=0.1):
    b1, b2 = betas
    state.m = b1 * state.m + (1 - b1) * grad
    state.v = b2 * state.v + (1 - b2) * grad * grad
    update = adam = state.m / (1 - b1**state.step) / (sf.sqrt(state.v / (1 - b2**state.step)) + eps)
    if param.ndim > 1:
        # The whole layer may be scale-invariant. If each channel is, that comes first.
        for axis, size in ((None, param.size), (tuple(range(1, param.ndim)), param.size / param.shape[0])):
            unit = param / (sf.norm(param, axis) + eps)
            cosine = abs(sf.sum(unit * grad, axis)) / (sf.norm(grad, axis) + eps)
            tangent = adam - unit * sf.sum(unit * adam, axis)
            update = sf.where(sf.max(cosine) < delta / sf.sqrt(size), tangent, update)
    return param - lr * update
