"""Shampoo (Gupta et al., 2018): a preconditioner on each side of a matrix. Other tensors get Adagrad."""

import torch

import stepfuse as sf


def inverse_fourth_root(matrix, eps):
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * (values.clamp(min=0) + eps) ** -0.25 @ vectors.T


left = sf.State(shape=lambda shape: (shape[0], shape[0]))
right = sf.State(shape=lambda shape: (shape[1], shape[1]))


@sf.rule(state={"left": left, "right": right, "left_root": left, "right_root": right, "sum": sf.State()})
def shampoo(param, grad, state, *, lr=1e-3, eps=1e-6, every=1):
    if param.ndim != 2:
        return sf.rules.adagrad(param, grad, state, lr=lr, eps=eps)
    state.left = state.left + grad @ grad.T
    state.right = state.right + grad.T @ grad
    if (state.step - 1) % every == 0:
        state.left_root = sf.call(inverse_fourth_root, state.left, eps)
        state.right_root = sf.call(inverse_fourth_root, state.right, eps)
    return param - lr * (state.left_root @ grad @ state.right_root)
