"""GaLore (Zhao et al., 2024), for matrices: Adam in the span of the gradient's first singular vectors."""

import torch

import stepfuse as sf


def singular_vectors(matrix, rank):
    u, _, vt = torch.linalg.svd(matrix, full_matrices=False)
    return u[:, :rank] if matrix.shape[0] < matrix.shape[1] else vt[:rank].T


basis = sf.State(shape=lambda shape, rank: (min(shape), min(rank, *shape)))
moment = sf.State(shape=lambda shape, rank: (min(rank, *shape), max(shape)))


@sf.rule(state={"basis": basis, "m": moment, "v": moment})
def galore(param, grad, state, *, lr=1e-3, betas=(0.9, 0.999), eps=1e-6, rank=128, every=200, scale=0.25):
    (b1, b2), is_wide = betas, param.shape[0] < param.shape[1]
    if state.step == 1 or state.step % every == 0:
        state.basis = sf.call(singular_vectors, grad, rank)
    small = state.basis.T @ (grad if is_wide else grad.T)
    state.m = b1 * state.m + (1 - b1) * small
    state.v = b2 * state.v + (1 - b2) * small * small
    update = state.basis @ (state.m / (sf.sqrt(state.v) + eps))
    rate = lr * scale * sf.sqrt(1 - b2**state.step) / (1 - b1**state.step)
    return param - rate * (update if is_wide else update.T)
