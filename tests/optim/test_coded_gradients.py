"""`grad_dtype="int8"` gives the ordinary step to within its rounding, which has no bias."""

import copy
import math

import pytest
import torch
from support.optimizers import CASES, assert_same, each, parameters, random, snapshot
from torch import nn

import stepfuse as sf
from stepfuse.optim.gradients import coded

SHAPES = [(), (1,), (0, 4), (63,), (4099,), (3, 70), (40, 128), (40, 70), (20, 3), (18, 5, 3, 3), (2, 20, 64)]


def backward(params, grads):
    torch.autograd.backward(params, list(grads))


def coded_sum(grads, param=None):
    param = nn.Parameter(torch.zeros_like(grads[0])) if param is None else param
    optimizer = sf.optim.SGD([param], grad_dtype="int8")
    for grad in grads:
        param.backward(grad)
    assert param.grad.gradient.plain is None
    del optimizer
    return param.grad


def relative_error(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-300))


@pytest.mark.parametrize("backend", ["llvm", "eager", "triton"])
def test_every_shape_is_within_its_rounding_and_has_its_norm(backend, monkeypatch):
    monkeypatch.setenv("STEPFUSE_BACKEND", backend)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    shapes = SHAPES if backend != "triton" else [(3, 70), (20, 3)]
    params = parameters(shapes)
    optimizer = sf.optim.SGD(params, lr=1.0, max_grad_norm=1e9, grad_dtype=torch.int8)
    first, second = ([random(shape, seed) * 1e-3 for shape in shapes] for seed in (1, 2))
    backward(params, first)
    for param, grad in zip(params, first):
        torch.testing.assert_close(param.grad.norm(), grad.norm(), rtol=1e-6, atol=0)
    backward(params, second)
    sums, start = [param.grad.clone() for param in params], [param.detach().clone() for param in params]
    norm = torch.nn.utils.get_total_norm([param.grad for param in params])
    optimizer.step()
    torch.testing.assert_close(optimizer.grad_norm, norm, rtol=1e-6, atol=0)
    for param, old, found, one, other in zip(params, start, sums, first, second):
        assert relative_error(found, one + other) < 0.02
        torch.testing.assert_close(param.detach(), old - found, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_types(dtype):
    grads = [random((8, 128), seed, dtype) for seed in (0, 1)]
    found = coded_sum(grads)
    assert found.dtype is dtype and found.norm().dtype is dtype and relative_error(found, sum(grads)) < 0.02


def test_a_channels_last_weight():
    param = nn.Parameter(torch.zeros(8, 16, 3, 3).to(memory_format=torch.channels_last))
    grads = [random(param.shape, seed) for seed in (0, 1)]
    found = coded_sum(grads, param)
    assert found.stride() == param.stride() and relative_error(found, sum(grads)) < 0.02


@pytest.mark.parametrize("size", [1e-28, 1e30])
def test_the_ends_of_the_range(size):
    grad = random((4, 64), 0) * size
    assert relative_error(coded_sum([grad]), grad) < 0.015


@pytest.mark.parametrize("shape", [(2, 64), (32, 4)])
def test_zeros_infinities_and_nans_are_exact_and_spoil_no_neighbour(shape):
    grad = torch.zeros(128)
    grad[:4], grad[64] = torch.tensor([math.inf, math.nan, -2.0, 0.0]), -math.inf
    found = coded_sum([grad.view(shape), torch.zeros(shape)])
    torch.testing.assert_close(found.clone(), grad.view(shape), equal_nan=True)
    assert found.norm().isnan()


def test_a_product_changes_only_the_scales_and_adding_zeros_changes_nothing():
    grad = random((64, 128), 0)
    once, found = coded_sum([grad]).clone(), coded_sum([grad, *[torch.zeros_like(grad)] * 20])
    torch.testing.assert_close(found.clone(), once, rtol=1e-5, atol=0)
    torch.testing.assert_close(found.mul_(0.3).div_(torch.tensor(-7.0)).clone(), once * (0.3 / -7))


@pytest.mark.parametrize("width", [8, 48, 64, 100, 768])
def test_rare_rows_beside_common_ones(width):
    sizes = torch.tensor([1.0, 1e-7]).repeat(50)[:, None]
    grad = random((100, width), 0) * sizes
    assert relative_error(coded_sum([grad])[1::2], grad[1::2]) < 0.015


def test_64_passes_keep_what_each_adds():
    large, small = random((16, 256), 0), torch.full((16, 256), 1e-3)  # a tenth of a step between codes
    assert float((coded_sum([large, *[small] * 63]) - large).mean()) == pytest.approx(0.063, rel=0.05)
    grads = [random((16, 256), seed) + 0.2 for seed in range(64)]
    assert relative_error(coded_sum(grads), sum(grads)) < 0.06


def test_a_steady_small_gradient_beside_a_large_one_arrives_over_the_steps():
    param = nn.Parameter(torch.zeros(64))
    optimizer = sf.optim.SGD([param], lr=1.0, grad_dtype="int8")
    for _ in range(200):
        param.backward(torch.tensor([1.0, *[2e-5] * 63]))  # a third of the least code
        optimizer.step()
        optimizer.zero_grad()
    moved = param.detach()[1:] / (-200 * 2e-5)
    assert abs(moved.mean() - 1) < 0.05 and (moved - 1).abs().max() < 0.4


def test_large_gradients_are_added_at_once(monkeypatch):
    monkeypatch.setattr(coded, "_SMALL", 0)
    grads = [random((8, 128), seed) for seed in range(3)]
    found = coded_sum(grads).clone()
    monkeypatch.undo()
    assert torch.equal(found, coded_sum(grads))


def run(optimizer, params, steps, decodes=False):
    for step in steps:
        for number in range(2):
            backward(params, (random(p.shape, 10 * step + number, p.dtype) for p in params))
        for param in params if decodes else ():
            param.grad = param.grad.clone()
        optimizer.step()
        optimizer.zero_grad(set_to_none=step % 2)
    return params


@each([case for case in CASES if case.name != "SparseAdam"])
def test_every_rule_reads_the_codes_as_it_would_their_values(case, monkeypatch):
    ours, theirs = parameters(case.shapes), parameters(case.shapes)
    optimizer, oracle = case.ours(ours, grad_dtype="int8"), case.ours(theirs)
    for step in range(2):
        backward(ours, (random(param.shape, step) for param in ours))
        for own, other in zip(ours, theirs):
            other.grad = own.grad.clone()
        with monkeypatch.context() as patch:
            patch.delattr(coded.CodedGradient, "read")
            optimizer.step()
        oracle.step()
        optimizer.zero_grad()
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def test_a_rule_that_reduces_along_axes_makes_no_copy():
    params = parameters([(32, 128)])
    optimizer = sf.optim.Adafactor(params, grad_dtype="int8")
    run(optimizer, params, range(2))
    plans = optimizer._updater._planner._plans.values()
    scratch = [slot for plan in plans for batch in plan.updates for slot in batch.program.scratch]
    assert scratch and all(slot.extent for slot in scratch)


@pytest.mark.parametrize(
    "storage", [{"master_weights": True}, {"stochastic_rounding": True, "state_dtype": "int4"}]
)
def test_a_resume_is_exact(storage):
    shapes, keywords = [(20, 8), (3, 70), (67,)], {"grad_dtype": "int8", "max_grad_norm": 1.0, **storage}
    params = parameters(shapes, torch.bfloat16)
    whole = sf.optim.AdamW(params, **keywords)
    run(whole, params, range(1))
    copies = [nn.Parameter(param.detach().clone()) for param in params]
    resumed = sf.optim.AdamW(copies, **keywords)
    resumed.load_state_dict(copy.deepcopy(whole.state_dict()))
    run(whole, params, range(1, 3))
    run(resumed, copies, range(1, 3))
    assert_same(snapshot(resumed), snapshot(whole))


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_offloading_the_state_changes_no_bit(state_dtype):
    results = []
    for offload in (None, "cpu"):
        params = parameters([(20, 8), (3, 70), (67,)])
        keywords = {"state_dtype": state_dtype, "offload": offload, "max_grad_norm": 1.0}
        run(optimizer := sf.optim.AdamW(params, grad_dtype="int8", **keywords), params, range(2))
        results.append(snapshot(optimizer))
    assert_same(*results)


def test_a_gradient_that_is_not_finite_skips_the_step_and_is_named():
    params = parameters([(3, 70), (67,)])
    optimizer = sf.optim.AdamW(params, grad_dtype="int8", skip_nonfinite=True)
    backward(params, [torch.ones(3, 70), torch.full((67,), math.inf)])
    optimizer.step()
    assert optimizer.skipped and optimizer.nonfinite == [1]
    assert_same(params, parameters([(3, 70), (67,)]))


def test_sparse_and_complex_gradients_stay_as_they_are():
    table, wave = nn.Embedding(9, 4, sparse=True), nn.Parameter(torch.ones(3, dtype=torch.complex64))
    optimizer = sf.optim.SGD([table.weight, wave], grad_dtype="int8")
    (table(torch.tensor([1, 1])).sum() + wave.abs().sum()).backward()
    assert table.weight.grad.is_sparse and type(wave.grad) is torch.Tensor
    optimizer.step()


def test_it_does_not_combine_with_in_backward():
    with pytest.raises(ValueError, match="grad_dtype='int8' cannot be combined with in_backward=True"):
        sf.optim.AdamW(parameters([(3,)]), grad_dtype="int8", in_backward=True)
