"""`STEPFUSE_DEBUG=1` runs a rule as ordinary Python, apart from the compiler, so each checks the other."""

import numpy as np
import pytest
import torch
from support.optimizers import assert_near, each, parameters, train

import stepfuse as sf


def both_ways(monkeypatch, run):
    results = []
    for setting in "01":
        monkeypatch.setenv("STEPFUSE_DEBUG", setting)
        results.append(run())
    return results


@each()
def test_every_optimizer_agrees_with_its_plain_run(case, monkeypatch):
    def run():
        params = parameters(case.shapes, torch.float64)
        optimizer = case.ours(params, max_grad_norm=5.0, loss_scale=2.0)
        return train(optimizer, params, 7), optimizer.grad_norm

    tolerance = 1e-6 if case.name != "Muon" else 1e-2  # scalar state is float32, and Muon's products bfloat16
    torch.testing.assert_close(*both_ways(monkeypatch, run), rtol=tolerance, atol=tolerance)


@sf.rule(
    state={"m": sf.State(lambda param: param / 2), "rows": sf.State(axis=-1), "n": sf.State(2, scalar=True)}
)
def everything(param, grad, state, *, lr=0.1):
    x = sf.abs(grad) + 0.5
    smooth = sf.sqrt(x) + sf.rsqrt(x) + sf.exp(-x) + sf.expm1(-x) + sf.log(x) + sf.log1p(x) + sf.tanh(x)
    smooth = smooth + sf.erf(x) + sf.sin(x) * sf.cos(x) + sf.atan2(grad, param) + sf.lerp(x, param, 0.3)
    rough = sf.sign(grad) + sf.clip(grad, -1, max=0.5) + sf.minimum(grad, 0) + sf.maximum(param, grad)
    masks = (grad > 0) + (param > 0) - (1 - (grad > param)) + sf.where((grad > 1) | ~(param > 0), 2, x)
    state["m"] = state.m + sf.rand() + sf.randn(seed=3) + state.fresh("m")
    state.rows += sf.mean(x, axis=-1) + sf.norm(x, axis=1) - sf.min(x, axis=-1)
    state.n = state.n + sf.sum(x) / param.size + sf.max(x) / param.shape[0] + state.step
    return param - lr * (smooth + rough + masks + state.m + state.rows) / state.n


@pytest.mark.parametrize("library", [np.array, torch.tensor])
def test_every_function_has_a_plain_form(library, monkeypatch):
    def run():
        numbers = np.random.default_rng(0).normal(size=(4, 3, 5)).astype(np.float32)
        stepper = sf.Stepper(everything, [library(numbers[0])])
        for grad in numbers[1:]:
            stepper.step([library(grad)])
        return stepper.params, stepper.state

    assert_near(*both_ways(monkeypatch, run))


def test_print_shows_numbers_and_a_run_can_go_on_compiled(monkeypatch, capsys):
    @sf.rule(state=("m",))
    def chatty(param, grad, state):
        state.m = state.m + grad
        print(state.m, float(sf.norm(grad)) if isinstance(grad, torch.Tensor) else None)
        return param - state.m

    monkeypatch.setenv("STEPFUSE_DEBUG", "1")
    weight = torch.zeros(2, requires_grad=True)
    optimizer = sf.optim.from_rule(chatty)([weight])
    weight.grad = torch.tensor([3.0, 4.0])
    optimizer.step()
    assert capsys.readouterr().out == "Tensor([3., 4.]) 5.0\n"
    monkeypatch.delenv("STEPFUSE_DEBUG")
    optimizer.step()
    assert weight.tolist() == [-9, -12] and type(optimizer.state[weight]["m"]) is torch.Tensor


def test_storage_keywords_are_refused(monkeypatch):
    monkeypatch.setenv("STEPFUSE_DEBUG", "1")
    params = parameters([(3,)])
    with pytest.raises(ValueError, match=r"STEPFUSE_DEBUG=1 .* storage"):
        train(sf.optim.AdamW(params, state_dtype=torch.int8), params, 1)


@sf.rule(state={"anchor": sf.State(lambda param: param)})
def returns_to_its_anchor(param, grad, state, *, every=None):
    if every is not None and state.step % every == 0:
        return (param + state.anchor) / 2
    return param - grad


@pytest.mark.parametrize(("first", "end"), [(3, -1.0), (None, -1.5)])
def test_state_starts_when_it_would_in_a_compiled_run(first, end, monkeypatch):
    """That is at the first step for a branch on the count, and at the switch for a hyper-parameter."""

    def run():
        stepper = sf.Stepper(returns_to_its_anchor, [np.zeros(1)])
        for every in (first, 3, 3):
            stepper.step([np.ones(1)], every=every)
        return stepper.params[0].item()

    assert both_ways(monkeypatch, run) == [end, end]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_weights_run_with_their_default_storage(dtype, monkeypatch):
    def run():
        params = parameters([(4, 6)], dtype)
        optimizer = sf.optim.SGD(params, lr=0.1, momentum=0.5)
        return train(optimizer, params, 2), optimizer.state[params[0]]["momentum_buffer"]

    torch.testing.assert_close(*both_ways(monkeypatch, run), rtol=0.03, atol=0.03)


def test_state_may_have_any_name(monkeypatch):
    @sf.rule(state=("values", "held"))
    def summing(param, grad, state):
        state.values, state.held = state.values + grad, state.values
        return param - state.values - state.held

    def run():
        stepper = sf.Stepper(summing, [np.zeros(1)])
        stepper.step([np.ones(1)]), stepper.step([np.ones(1)])
        return stepper.params[0].item()

    assert both_ways(monkeypatch, run) == [-4, -4]
