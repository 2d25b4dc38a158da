"""Reductions along axes, and random numbers, on Triton against torch and the CPU back end."""

import pytest
import torch
from support.gpu import assert_same_as_llvm, give_gradients, randn, snapshot, tensors
from support.sampling import every

import stepfuse as sf

CASES = [
    ((70, 130), -1),
    ((70, 130), 0),
    ((3, 5, 67), 1),
    ((3, 5, 67), (1, 2)),
    ((2, 0, 3), 0),
    ((300, 1), -1),
]


@sf.kernel
def summaries(x, axis):
    return sf.sum(x, axis=axis), sf.max(x, axis=axis), x - sf.mean(x, axis=axis)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("shape", "axis"), CASES, ids=str)
def test_reductions_follow_torch(device, shape, axis, transposed):
    x = randn(shape, 0, torch.float64, device)
    if transposed:
        x = x.mT.contiguous().mT
    expected = x.sum(axis, keepdim=True), x.amax(axis, keepdim=True), x - x.mean(axis, keepdim=True)
    torch.testing.assert_close(summaries(x, axis), expected, rtol=1e-12, atol=1e-12)


@sf.rule(state={"rows": sf.State(axis=-1), "m": sf.State()})
def noisy(param, grad, state, *, lr=0.1):
    state.rows = state.rows + sf.norm(grad, axis=-1)
    state.m = sf.lerp(state.m, sf.atan2(grad, sf.cos(param)), 0.3)
    return param - lr * state.m / state.rows + 0.01 * sf.randn() * sf.sin(sf.rand())


@pytest.mark.parametrize("state_dtype", every(2, ["int8", None]))
def test_a_rule_with_rows_and_noise(device, state_dtype):
    def scenario(device):
        params = tensors([(9, 130), (2, 3, 40), (70,)], 0, device=device)
        optimizer = sf.optim.from_rule(noisy)(params, state_dtype=state_dtype)
        for step in range(2):
            give_gradients(params, step)
            optimizer.step()
        return [own["param"] for own in snapshot(optimizer)]

    assert_same_as_llvm(scenario, device, tolerance=1e-6, low_bit=bool(state_dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("shape", [(50_257, 768), (3, 1_000_003), (1_000_003, 3)], ids=str)
def test_large_reductions(shape, axis):
    x = torch.randn(shape, device="cuda", dtype=torch.float64)
    expected = x.sum(axis, keepdim=True), x.amax(axis, keepdim=True), x - x.mean(axis, keepdim=True)
    torch.testing.assert_close(summaries(x, axis), expected, rtol=1e-10, atol=1e-10)
