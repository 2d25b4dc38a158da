"""NorMuon (Li et al., 2025), for matrices: Muon's update, with a second moment for each neuron."""

import stepfuse as sf


def newton_schulz(x):
    if x.shape[-2] > x.shape[-1]:
        return newton_schulz(x.mT).mT
    x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x


@sf.rule(state={"m": sf.State(), "v": sf.State(axis=-1)})
def normuon(param, grad, state, *, lr=1e-3, betas=(0.95, 0.95), eps=1e-8, weight_decay=0.0):
    state.m = betas[0] * state.m + (1 - betas[0]) * grad
    orthogonal = sf.call(newton_schulz, state.m, batched=True)
    state.v = betas[1] * state.v + (1 - betas[1]) * sf.mean(orthogonal * orthogonal, axis=-1)
    update = orthogonal / (sf.sqrt(state.v) + eps)
    rate = 0.2 * lr * sf.sqrt(param.size) / (sf.norm(update) + eps)
    return param * (1 - lr * weight_decay) - rate * update
