"""Runs one scenario on Triton and on the CPU back end, from the same numbers."""

import os
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

import stepfuse as sf
from support.optimizers import ready

# More than a chunk with a ragged end, rows that are not whole blocks, one element and none.
SHAPES = [(9300,), (5, 70), (), (0, 4)]


def on_llvm():
    return mock.patch.dict(os.environ, STEPFUSE_BACKEND="llvm")


def randn(shape, seed, dtype=torch.float32, device="cpu"):
    """The same numbers on every device."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype).to(device)


def tensors(shapes, seed, dtype=torch.float32, device="cpu"):
    return [randn(shape, 1000 * seed + index, dtype, device) for index, shape in enumerate(shapes)]


def give_gradients(params, seed):
    for index, param in enumerate(params):
        param.grad = randn(param.shape, 1000 * (seed + 1) + index, param.dtype, param.device)


def snapshot(optimizer):
    """Every parameter and state tensor, on the host."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    found = [{"param": param, **optimizer.state.get(param, {})} for param in params]
    return [{name: value.detach().to("cpu", copy=True) for name, value in own.items()} for own in found]


def train(name, device, dtype=torch.float32, shapes=SHAPES, steps=3, module=sf.optim, **options):
    params = tensors(shapes, 0, dtype, device)
    optimizer = ready(getattr(module, name)(params, **options))
    for step in range(steps):
        give_gradients(params, step)
        optimizer.step()
    return snapshot(optimizer)


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def assert_same_as_llvm(scenario, device, tolerance=0.0, low_bit=False):
    """`scenario(device)` returns tensors. Only float64 needs a tolerance, for the order of its sums.

    Low-bit state takes a real GPU's quick arithmetic, whose last bits now and then tip a code.
    """
    found = scenario(device)
    with on_llvm():
        expected = scenario("cpu")
    if low_bit and device != "cpu":
        for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
            close = torch.isclose(ours.cpu(), theirs.cpu(), rtol=1e-4, atol=1e-6, equal_nan=True)
            assert (~close).sum() <= 0.02 * close.numel()
        return
    torch.testing.assert_close(
        found, expected, rtol=tolerance, atol=tolerance, equal_nan=True, check_device=False
    )
