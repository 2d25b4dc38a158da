"""MADGRAD (Defazio and Jelassi, 2021): dual averaging from the first weights, with a cube root."""

import stepfuse as sf


@sf.rule(state={"start": sf.State(lambda param: param), "s": sf.State(), "v": sf.State()})
def madgrad(param, grad, state, *, lr=1e-2, momentum=0.9, eps=1e-6):
    weight = lr * sf.sqrt(state.step)
    state.s = state.s + weight * grad
    state.v = state.v + weight * grad * grad
    z = state.start - state.s / (state.v ** (1 / 3) + eps)
    return momentum * param + (1 - momentum) * z
