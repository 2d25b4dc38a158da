"""Master weights, stochastic rounding, and 16-bit and 8-bit state."""

import pytest
import torch
from support.optimizers import ADAMW, BY_NAME, assert_same, each, parameters, random, train, trained

import stepfuse as sf

each_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def master_of(optimizer, param):
    state = optimizer.state[param]
    if "sf_master" in state:
        return state["sf_master"]
    return (param.detach().float().view(torch.int32) + state["master_bits"]).view(torch.float32)


def constant_steps(optimizer, param, grad, steps):
    param.grad = torch.as_tensor(grad).to(param.dtype).expand_as(param)
    for _ in range(steps):
        optimizer.step()


@each()
@each_half
def test_masters_follow_the_float32_trajectory_exactly(case, dtype):
    params = parameters(case.shapes, dtype)
    optimizer = case.ours(params, master_weights=True)
    train(optimizer, params, 6)
    for param, wide in zip(params, trained(case.ours, case.shapes, 6)):
        assert_same(master_of(optimizer, param), wide.detach())
        assert_same((param - wide).abs(), (wide.to(dtype) - wide).abs())


@each_half
@pytest.mark.parametrize("values", [random((500,), 7), torch.zeros(500), torch.full((500,), -0.0)])
def test_weights_loaded_after_a_step_survive(dtype, values):
    (param,) = parameters([(500,)], dtype)
    optimizer = sf.optim.SGD([param], lr=0.0123, master_weights=True)
    train(optimizer, [param], 3)
    param.data.copy_(values)
    constant_steps(optimizer, param, 0.0, 2)
    assert_same(param.detach(), values.to(dtype))


@each_half
@pytest.mark.parametrize("keywords", [{}, {"master_weights": True}, {"stochastic_rounding": True}])
def test_infinities_and_nans_stay_what_they_are(dtype, keywords):
    param = torch.tensor([torch.inf, -torch.inf, torch.nan, 1.0], dtype=dtype).repeat(50)
    param.grad_dtype = None
    param.grad = torch.tensor([0, 0, 0, 0x7FFFFFFF], dtype=torch.int32).repeat(50).view(torch.float32)
    sf.optim.SGD([param], **keywords).step()
    assert_same(param, torch.tensor([torch.inf, -torch.inf, torch.nan, torch.nan], dtype=dtype).repeat(50))


@pytest.mark.parametrize(
    ("dtype", "start", "spacing"),
    [
        (torch.bfloat16, 1.0, 2**-7),
        (torch.bfloat16, -3.0, 2**-6),
        (torch.float16, 1.0, 2**-10),
        (torch.float16, 0.0, 2**-24),
    ],
)
def test_stochastic_rounding_is_unbiased_and_independent_between_steps(dtype, start, spacing):
    param = torch.full((100_000,), start, dtype=dtype)
    optimizer = sf.optim.SGD([param], lr=0.1 * spacing, stochastic_rounding=True)
    constant_steps(optimizer, param, -1.0, 20)
    moves = (param.double() - start) / spacing
    assert moves.mean().item() == pytest.approx(2.0, abs=0.02)
    assert moves.var().item() == pytest.approx(20 * 0.1 * 0.9, rel=0.03)
    assert abs(torch.corrcoef(torch.stack([moves[1:], moves[:-1]]))[0, 1]) < 0.02


@each_half
def test_stochastic_rounding_keeps_exact_values(dtype):
    param = torch.randn(200_000).to(dtype)
    start = param.clone()
    constant_steps(sf.optim.SGD([param], stochastic_rounding=True), param, 0.0, 3)
    assert_same(param, start)


def test_noise_differs_between_tensors_and_ignores_the_global_seed():
    runs = []
    for seed in (1, 2):
        generator = torch.manual_seed(seed).get_state()
        params = [torch.ones(5000, dtype=torch.bfloat16) for _ in range(2)]
        for param in params:
            param.grad = torch.ones_like(param)
        sf.optim.SGD(params, lr=2**-9, stochastic_rounding=True).step()
        assert torch.equal(generator, torch.get_rng_state())
        runs.append(params)
    assert_same(*runs)
    assert (runs[0][0] == runs[0][1]).float().mean().item() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("state_dtype", [torch.bfloat16, torch.int8])
def test_a_slow_second_moment_still_decays(state_dtype):
    param = torch.zeros(4096)
    optimizer = sf.optim.Adam([param], state_dtype=state_dtype)
    first = torch.rand(4096) + 0.5
    constant_steps(optimizer, param, first, 1)
    # One live element in each block holds its scale up, so the others must decay through their codes.
    live = torch.arange(4096) % 64 == 0
    constant_steps(optimizer, param, 0.05 * live, 700)
    reader = sf.optim.Adam([param], state_dtype=None)
    reader.load_state_dict(optimizer.state_dict())
    ratio = reader.state[param]["exp_avg_sq"] / (0.001 * first**2)
    assert ratio[~live].mean().item() == pytest.approx(0.999**700, rel=0.02)


@pytest.mark.parametrize("name", ["Adam", "RMSprop", "Adagrad", "Adamax", "NAdam"])
def test_tiny_gradients_in_an_8_bit_block_never_blow_up(name):
    sizes = torch.tensor([1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-8, 0]).repeat(64)
    param = torch.zeros(len(sizes))
    optimizer = getattr(sf.optim, name)([param], lr=0.01, state_dtype=torch.int8)
    for step in range(40):
        before = param.clone()
        constant_steps(optimizer, param, sizes * torch.randn(len(sizes)).sign() * (step % 5 < 2), 1)
        assert (param - before).abs().max() < (0.11 if name == "RMSprop" else 0.04)  # RMSprop starts at 10 lr
    assert not param[sizes == 0].any() and param[sizes == 1].all()


@each()
@pytest.mark.parametrize("state_dtype", [torch.bfloat16, torch.int8])
def test_low_bit_state_stays_near_float32(case, state_dtype):
    start, exact, narrow = (
        torch.cat([param.detach().flatten() for param in params])
        for params in (
            parameters(case.shapes),
            trained(case.ours, case.shapes, 8),
            trained(case.ours, case.shapes, 8, state_dtype=state_dtype),
        )
    )
    assert (narrow - exact).norm() < 0.08 * (exact - start).norm()


def test_blocks_never_straddle_rows():
    params = [torch.zeros(3, 70) for _ in range(2)]
    for param, size in zip(params, (1.0, 1e6)):
        optimizer = BY_NAME["SGD"].ours([param], state_dtype=torch.int8)
        constant_steps(optimizer, param, random((3, 70), 0) * torch.tensor([[size], [1], [size]]), 4)
    assert_same(params[0][1], params[1][1])


@pytest.mark.parametrize(
    ("keywords", "limit"), [({"master_weights": True}, 8.2), ({"stochastic_rounding": True}, 6.2)]
)
def test_bytes_per_parameter(keywords, limit):
    params = parameters([(96, 768), (768,)], torch.bfloat16)
    optimizer = ADAMW.ours(params, state_dtype=torch.int8, **keywords)
    train(optimizer, params, 1)
    held = [tensor for p in params for tensor in (p, p.grad, *optimizer.state[p].values())]
    assert sum(tensor.untyped_storage().nbytes() for tensor in held) <= limit * sum(p.numel() for p in params)


def test_groups_choose_their_own_storage():
    a, b = params = parameters([(70,), (70,)], torch.bfloat16)
    optimizer = ADAMW.ours([{"params": [a], "state_dtype": None}, {"params": [b]}], state_dtype=torch.int8)
    train(optimizer, params, 1)
    assert "exp_avg" in optimizer.state[a] and "exp_avg_codes" in optimizer.state[b]


@each_half
def test_adafactor_with_masters_does_not_damp_small_gradients(dtype):
    params = [random((9, 9), 0, kind) for kind in (dtype, torch.float32)]
    optimizer = sf.optim.Adafactor(params, master_weights=True)
    for param in params:
        param.grad = random((9, 9), 1, param.dtype) * 2**-13
    optimizer.step()
    assert_same(master_of(optimizer, params[0]), params[1])


def test_8_bit_steps_stay_bounded_over_a_long_run_at_every_gradient_size():
    param, worst = torch.zeros(64, 64), 0.0
    optimizer = sf.optim.Adam([param], lr=1.0, state_dtype=torch.int8)
    for _ in range(600):
        constant_steps(optimizer, param.zero_(), torch.randn(64, 64) * torch.logspace(-6, 0, 64), 1)
        worst = max(worst, param.abs().max().item())
    assert worst < 5
