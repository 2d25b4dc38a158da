"""Sums over all the parameters of a step, and state that all of them share."""

import copy
import math

import numpy as np
import pytest
import torch
from support.optimizers import (
    assert_near,
    assert_same,
    each_storage,
    parameters,
    random,
    set_grads,
    through_a_file,
    train,
)
from support.rules import with_totals, with_totals_by_hand

import stepfuse as sf

SHAPES = [(5, 7), (67,), (), (3, 300)]
RATES = [0.5, 0.5, 2.0, 2.0]
Totals = sf.optim.from_rule(with_totals)


def in_two_groups(params, **keywords):
    return Totals([{"params": params[:2]}, {"params": params[2:], "lr": 2.0}], **keywords)


def gradients(step):
    """The first parameter starts late, and the last one rests at times."""
    grads = [random(shape, 100 * step + index) for index, shape in enumerate(SHAPES)]
    return [None if step == 0 else grads[0], *grads[1:3], None if step % 2 else grads[3]]


def take(optimizer, params, steps, scale=1.0):
    for step in steps:
        for param, grad in zip(params, gradients(step)):
            param.grad = None if grad is None else (grad * scale).to(param.dtype)
        optimizer.step()
    return [param.detach() for param in params]


@pytest.mark.parametrize("variable", ["STEPFUSE_BACKEND=llvm", "STEPFUSE_BACKEND=eager", "STEPFUSE_DEBUG=1"])
def test_totals_span_groups_and_one_another(variable, monkeypatch):
    monkeypatch.setenv(*variable.split("="))
    params = parameters(SHAPES)
    weights, reach = with_totals_by_hand(params, map(gradients, range(4)), RATES)
    optimizer = in_two_groups(params)
    assert_near(take(optimizer, params, range(4)), weights)
    for param in params:
        assert_near(optimizer.state[param]["reach"], reach)


@pytest.mark.parametrize("offload", [None, "cpu"])
def test_totals_see_the_clipped_gradient_and_skip_with_the_step(offload):
    params = parameters(SHAPES)
    steps = [gradients(step) for step in range(3)]
    norms = [math.sqrt(sum(g.square().sum() for g in grads if g is not None)) for grads in steps]
    clipped = [
        [g if g is None else g * 3 / (norm + 1e-6) for g in grads] for grads, norm in zip(steps, norms)
    ]
    weights, _ = with_totals_by_hand(params, clipped, RATES)
    optimizer = in_two_groups(params, max_grad_norm=3.0, loss_scale=8.0, skip_nonfinite=True, offload=offload)
    for step in range(3):
        take(optimizer, params, [1], scale=math.inf)
        assert optimizer.skipped and bool(optimizer.state) == (step > 0)
        found = take(optimizer, params, [step], scale=8.0)
    assert_near(found, weights)


@each_storage
def test_resuming_and_copying_are_exact(storage):
    dtype = torch.bfloat16 if storage.keys() & {"master_weights", "stochastic_rounding"} else torch.float32
    params = parameters(SHAPES, dtype)
    optimizer = in_two_groups(params, **storage)
    take(optimizer, params, range(1))
    (copies, copied), others = copy.deepcopy((params, optimizer)), copy.deepcopy(params)
    resumed = in_two_groups(others, **storage)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    expected = take(optimizer, params, range(1, 4))
    assert_same(take(resumed, others, range(1, 4)), expected)
    assert_same(take(copied, copies, range(1, 4)), expected)


def test_numpy_and_sparse_gradients():
    params = parameters([(6, 3), (4,)])
    dense = [torch.zeros(6, 3).index_copy(0, torch.tensor([1, 4]), random((2, 3), 5)), random((4,), 6)]
    weights, _ = with_totals_by_hand(params, [dense] * 2, RATES)
    arrays = [param.detach().numpy().copy() for param in params]
    stepper = sf.Stepper(with_totals, arrays)
    for _ in range(2):
        stepper.step([(np.array([1, 4]), random((2, 3), 5).numpy()), dense[1].numpy()])
    assert_near([torch.from_numpy(array) for array in arrays], weights)
    with pytest.raises(ValueError, match="lazily"):
        sf.Stepper(with_totals, arrays, lazy=True).step([(np.array([1]), np.ones((1, 3), "f")), None])


def test_a_parameter_adds_to_a_total_that_it_does_not_use():
    @sf.rule
    def matrices_only(param, grad, state):
        everything = sf.total(grad)
        return param - everything if param.ndim == 2 else param

    weights = [np.zeros((1, 1)), np.zeros(2)]
    sf.Stepper(matrices_only, weights).step([np.ones((1, 1)), np.full(2, 10.0)])
    assert weights[0].item() == -21


@sf.rule(state={"sum": sf.State(shared=True)})
def counted(param, grad, state, *, lr=1.0):
    if state.fresh("sum"):
        state.sum = 100.0
    state.sum = state.sum + lr * state.step
    return param - state.sum


def test_shared_state_may_read_what_all_parameters_agree_on():
    params = parameters([(2,), (3,)])
    optimizer = sf.optim.from_rule(counted)([{"params": [param]} for param in params], lr=2.0)
    train(optimizer, params, 2)
    params[0].grad = None
    optimizer.step()
    assert [optimizer.state[param]["sum"].item() for param in params] == [112, 112]
    before = [param.detach().clone() for param in params]
    set_grads(params, 0)
    with pytest.raises(ValueError, match="counts differ"):
        optimizer.step()
    optimizer.param_groups[1]["lr"] = 3.0
    with pytest.raises(ValueError, match=r"depends on lr, which is 2\.0 in one group and 3\.0"):
        optimizer.step()
    assert_same([param.detach() for param in params], before)
    optimizer.zero_grad()
    optimizer.step()
    assert optimizer.state[params[0]]["sum"] == 112


def test_what_cannot_be_one_number_is_refused():
    @sf.rule(state={"peak": sf.State(shared=True)})
    def own_maximum(param, grad, state):
        state.peak = sf.max(grad)
        return param

    @sf.rule
    def some(param, grad, state):
        return param - sf.total(grad) if param.ndim == 2 else param

    with pytest.raises(TypeError, match=r"state\.peak is shared.*sf\.total"):
        sf.Stepper(own_maximum, [np.ones(2)])
    with pytest.raises(ValueError, match="Only some parameters reach"):
        sf.Stepper(some, [np.ones(2), np.ones((2, 2))]).step([np.ones(2), np.ones((2, 2))])
    with pytest.raises(TypeError, match="only a rule"):
        sf.kernel(lambda x: sf.total(x))(np.ones(2))
    with pytest.raises(ValueError, match="axis=0 cannot be combined with shared=True"):
        sf.State(axis=0, shared=True)


def test_explain_shows_each_round():
    text = sf.explain(with_totals, code=False, max_grad_norm=1.0)
    assert text.startswith("with_totals on float32: 4 passes") and "reach (shared)" in text
