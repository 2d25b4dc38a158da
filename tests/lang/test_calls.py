"""Library calls, and state of any shape."""

import copy

import numpy as np
import pytest
import torch
from support.optimizers import (
    assert_near,
    assert_same,
    each_storage,
    parameters,
    random,
    through_a_file,
    train,
)
from support.rules import with_calls, with_calls_by_hand

import stepfuse as sf

SHAPES = [(5, 7), (67, 3), (5, 7), (1, 1)]
Calls = sf.optim.from_rule(with_calls)


def by_hand(params, steps):
    grads = [[random(p.shape, 1000 * (step + 1) + i) for step in range(steps)] for i, p in enumerate(params)]
    return list(map(with_calls_by_hand, params, grads))


@pytest.mark.parametrize("variable", ["STEPFUSE_BACKEND=llvm", "STEPFUSE_BACKEND=eager", "STEPFUSE_DEBUG=1"])
def test_calls_mix_with_kernels(variable, monkeypatch):
    monkeypatch.setenv(*variable.split("="))
    params = parameters(SHAPES)
    params[1].data = params[1].data.T.contiguous().T
    expected = by_hand(params, 5)
    assert_near([param.detach() for param in train(Calls(params), params, 5)], expected)


@pytest.mark.parametrize("offload", [None, "cpu"])
@each_storage
def test_every_storage_resumes_exactly(storage, offload):
    dtype = torch.bfloat16 if storage.keys() & {"master_weights", "stochastic_rounding"} else torch.float32
    params = parameters(SHAPES, dtype)
    expected, optimizer = by_hand(params, 4), Calls(params, offload=offload, **storage)
    others = copy.deepcopy(train(optimizer, params, 1))
    resumed = Calls(others, **storage)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_same(train(resumed, others, range(1, 4)), train(optimizer, params, range(1, 4)))
    assert optimizer.state[params[1]]["gram"].dtype is torch.float32
    if dtype is torch.float32:
        assert_near([param.detach() for param in params], expected)


def test_a_call_runs_only_when_it_is_needed_and_once_for_each_shape():
    seen = []

    def double(stack, step, label):
        seen.append((tuple(stack.shape), step, label))
        stack *= 2  # its arguments are its own
        return stack

    @sf.rule
    def sometimes(param, grad, state, *, every=3):
        if state.step % every == 0 and param.shape[0] > 1:
            return param - sf.call(double, grad, state.step, "x", batched=True) - sf.call(np.copy, grad)
        return param

    weights = [np.zeros(shape) for shape in [(2, 3), (4,), (2, 3), (1, 3), (2, 3)]]
    stepper = sf.Stepper(sometimes, weights)
    for step in range(4):
        stepper.step([np.ones_like(w) for w in weights[:4]] + [np.ones((2, 3)) if step else None])
    assert sorted(seen) == [((1, 2, 3), 3, "x"), ((1, 4), 3, "x"), ((2, 2, 3), 3, "x")]
    assert [weight.flat[0] for weight in weights] == [-3, -3, -3, 0, -3]


def test_several_results_starts_and_swaps():
    def identity(param):
        return sf.call(lambda p: np.eye(p.shape[1]), param)

    square = {"shape": lambda shape: (shape[1], shape[1])}

    @sf.rule(state={"a": sf.State(identity, **square), "b": sf.State(3.0, **square), "c": sf.State(shape=2)})
    def factored(param, grad, state, *, rank=1):
        q, r = sf.call(np.linalg.qr, grad, results=2)
        state.a, state.b = state.b, state.a
        state.c = sf.where(state.c > 0, state.c + sf.max(r), sf.call(lambda x, k: x[0, k:], abs(r), rank))
        return param - q @ r @ state.b

    weight, grad = np.zeros((4, 3)), random((4, 3), 0, torch.float64).numpy()
    stepper = sf.Stepper(factored, [weight])
    stepper.step([grad])
    stepper.step([grad])
    r = np.linalg.qr(grad)[1]
    np.testing.assert_allclose(weight, -grad - grad @ np.full((3, 3), 3.0))
    np.testing.assert_allclose(stepper.state[0]["c"], abs(r)[0, 1:] + r.max())
    np.testing.assert_array_equal(stepper.state[0]["a"], np.eye(3))


def test_state_that_a_shape_rules_out_is_not_allocated():
    @sf.rule(state={"gram": sf.State(shape=lambda shape: (shape[0], shape[0]))})
    def bounded(param, grad, state, *, most=10):
        if param.ndim == 2 and param.shape[0] <= most:
            state.gram = state.gram + grad @ grad.T
        return param - grad

    weights = [np.zeros((3, 2)), np.zeros((1_000_000, 1)), np.zeros(())]
    stepper = sf.Stepper(bounded, weights)
    stepper.step([np.ones_like(weight) for weight in weights])
    assert [sorted(state) for state in stepper.state] == [["gram", "step"], ["step"], ["step"]]
    sf.Stepper(bounded, weights).load_state_dict(stepper.state_dict())


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda p, g, lr: p - g @ g.T, ValueError, r"gave shape \(2, 2\).*\(2, 3\)"),
        (lambda p, g, lr: p - sf.call(np.linalg.qr, g), TypeError, "results=1"),
        (lambda p, g, lr: p - sf.call(lambda x: None, g), TypeError, "NoneType"),
        (lambda p, g, lr: p - sf.call(lambda x: x[0], g, batched=True), ValueError, "keep the first axis"),
        (lambda p, g, lr: p - sf.call(lambda x: lr * x, g), TypeError, "argument of its own"),
        (lambda p, g, lr: p - sf.call(np.add, g, np.ones(3)), TypeError, "could change unseen"),
        (lambda p, g, lr: p - (g @ g.T).shape[0], TypeError, "not known until the step runs"),
        (lambda p, g, lr: p - sf.call(lambda x: 1 / 0, g), ZeroDivisionError, "division"),
        (lambda p, g, lr: p if sf.norm(g @ g.T) > 0 else g, TypeError, "cannot branch"),
    ],
)
def test_mistakes_are_named_before_any_write(body, error, message):
    weight = np.ones((2, 3))
    with pytest.raises(error, match=message):
        rule = sf.rule(lambda param, grad, state, *, lr=0.1: body(param, grad, lr))
        sf.Stepper(rule, [weight]).step([np.ones((2, 3))])
    assert (weight == 1).all()


def test_shaped_state_of_another_model_is_refused():
    params, others = parameters([(5, 7)]), parameters([(5, 6)])
    optimizer = Calls(params)
    train(optimizer, params, 1)
    with pytest.raises(ValueError, match=r"'gram' of parameter 0 has shape \(7, 7\)"):
        Calls(others).load_state_dict(optimizer.state_dict())


def test_explain_lists_the_calls():
    text = sf.explain(with_calls, code=False)
    assert "call matmul(" in text and "call inverse(" in text


@pytest.mark.parametrize("debug", ["0", "1"])
def test_a_function_may_take_keywords_and_return_numpys_arrays(debug, monkeypatch):
    monkeypatch.setenv("STEPFUSE_DEBUG", debug)

    @sf.rule
    def summed(param, grad, state):
        return sf.call(lambda x: x.numpy()[::-1], sf.call(torch.cumsum, grad, dim=1))

    param = torch.zeros(2, 2)
    param.grad = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    sf.optim.from_rule(summed)([param]).step()
    assert param.tolist() == [[3, 7], [1, 3]]
