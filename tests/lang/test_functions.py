"""Trigonometry, `lerp` and random numbers."""

import numpy as np
import pytest
import torch
from support.optimizers import assert_same, through_a_file

import stepfuse as sf


@pytest.mark.parametrize("name", ["sin", "cos"])
@pytest.mark.parametrize(("reach", "error"), [(1e-3, 1e-7), (7, 1.5e-7), (1e5, 2e-7), (1e7, 1.0)])
def test_sines_in_float32(name, reach, error):
    x = np.random.default_rng(0).uniform(-reach, reach, 200_000).astype(np.float32)
    found = sf.kernel(lambda x: getattr(sf, name)(x))(x)
    assert abs(found - getattr(np, name)(x.astype(float))).max() <= error


def test_sines_at_their_edges():
    x = np.array([0.0, -0.0, 1e-30, np.inf, np.nan, 1e30], np.float32)
    sine, cosine = sf.kernel(lambda x: (sf.sin(x), sf.cos(x)))(x)
    assert sine[:3].tobytes() == x[:3].tobytes() and cosine[:3].tolist() == [1] * 3
    assert np.isnan([sine[3:5], cosine[3:5]]).all() and abs(sine[5]) <= 1


def test_atan2_in_float32():
    generator = np.random.default_rng(0)
    y, x = (generator.normal(size=(2, 200_000)) * 10.0 ** generator.uniform(-6, 6, (2, 200_000))).astype("f4")
    found = sf.kernel(lambda y, x: sf.atan2(y, x))(y, x)
    np.testing.assert_allclose(found, np.arctan2(y.astype(float), x), rtol=3e-7)


@pytest.mark.parametrize("weight", [0.0, 0.3, 0.8, 1.0])
def test_values_and_derivatives_are_torchs(weight):
    def formula(f, a, b):
        return f.sin(a) * f.cos(b) + f.atan2(a, b), f.lerp(a, b, weight)

    ours = sf.nn.pointwise(lambda a, b: formula(sf, a, b))
    inputs = [torch.randn(9, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    torch.testing.assert_close(ours(*inputs), formula(torch, *inputs))
    assert torch.autograd.gradcheck(ours, inputs)
    assert weight != 1 or torch.equal(ours(*inputs)[1], inputs[1])


@sf.rule(state=("first", "second", "normal"), count_steps=False)
def draws(param, grad, state, *, seed=None):
    state.first, state.second, state.normal = sf.rand(seed), sf.rand(seed), sf.randn(seed)
    return param + state.first - sf.mean(state.first)


def drawn(steps, param=None, **hypers):
    params = [torch.zeros(300, 200) if param is None else param, torch.zeros(300, 200)]
    optimizer = sf.optim.from_rule(draws)(params, **hypers)
    history = []
    for _ in range(steps):
        for each in params:
            each.grad = torch.zeros_like(each)
        optimizer.step()
        history += [
            value.clone() for each in params for value in optimizer.state[each].values() if value.ndim
        ]
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    return history, params


def test_every_call_step_tensor_and_seed_is_a_stream_of_its_own():
    before = torch.get_rng_state()
    history, params = drawn(2)
    streams = torch.stack([*history, *drawn(1, seed=1)[0], *drawn(1, seed=2**32)[0]]).flatten(1).double()
    streams = torch.cat([streams, streams[:3].roll(1, 1)])
    assert (torch.corrcoef(streams) - torch.eye(len(streams))).abs().max() < 0.02
    uniform, normal = history[0], history[2]
    assert (
        uniform.min() >= 0 and uniform.max() < 1 and (torch.histc(uniform, 10, 0, 1) - 6000).abs().max() < 300
    )
    moments = [normal.double().pow(power).mean().item() for power in (1, 2, 3, 4)]
    assert moments == pytest.approx([0, 1, 0, 3], abs=0.1)
    assert params[0].mean().abs() < 1e-6  # both passes saw the same numbers
    assert torch.equal(before, torch.get_rng_state())


def test_the_numbers_depend_on_no_layout_and_no_back_end(monkeypatch):
    expected = drawn(1)[0][:2]
    assert_same(drawn(1, torch.zeros(200, 300).T)[0][:2], expected)
    monkeypatch.setenv("STEPFUSE_BACKEND", "eager")
    assert_same(drawn(1)[0][:2], expected)


def test_a_formula_needs_a_seed():
    with pytest.raises(TypeError, match=r"sf\.rand\(seed\)"):
        sf.kernel(lambda x: x * sf.rand())(np.ones(3))
    noisy = sf.nn.pointwise(lambda x, seed: x * sf.rand(seed))
    x = torch.ones(5, 4).T.requires_grad_()
    output = noisy(x, 7)
    output.backward(torch.ones(4, 5))
    assert torch.equal(output, x.grad) and not torch.equal(output, noisy(x, 8))
