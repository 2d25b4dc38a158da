"""Second tensors for a rule, and the weights that it names for evaluation."""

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
    set_grads,
    through_a_file,
    train,
)

import stepfuse as sf

SHAPES = [(5, 70), (3,)]


@sf.rule(state={"h": sf.State(1.0)}, inputs=("hessian",))
def newton(param, grad, state, *, hessian=None, lr=0.1):
    if hessian is not None:
        state.h = 0.5 * state.h + hessian * hessian
    return param - lr * grad / state.h


@pytest.mark.parametrize("setting", ["plain", "offload", "debug"])
def test_an_input_lasts_for_one_step(setting, monkeypatch):
    monkeypatch.setenv("STEPFUSE_DEBUG", str(int(setting == "debug")))
    params = parameters(SHAPES)
    weights, h = [param.detach().double() for param in params], [1.0, 1.0]
    optimizer = sf.optim.from_rule(newton)(params, offload="cpu" if setting == "offload" else None)
    for step in range(6):
        set_grads(params, step)
        if step not in (0, 4):
            fed = [
                random(SHAPES[0][::-1], step).T.bfloat16(),
                params[1].detach(),
            ]  # the second is written too
            h = [0.5 * old + new.double() ** 2 for old, new in zip(h, fed)]
            optimizer.feed(hessian=dict(zip(params, fed)) if step % 2 else fed)
        weights = [weight - 0.1 * param.grad / old for weight, param, old in zip(weights, params, h)]
        optimizer.step()
    assert_near([param.detach() for param in params], weights)
    assert "hessian" not in optimizer.param_groups[0] and "hessian" not in optimizer.state[params[0]]


def test_inputs_are_checked():
    params = parameters(SHAPES)
    optimizer = sf.optim.from_rule(newton)(params)
    set_grads(params, 0)
    with pytest.raises(TypeError, match="no input 'hesian'"):
        optimizer.feed(hesian=params)
    with pytest.raises(ValueError, match="each of the 2 parameters"):
        optimizer.feed(hessian=params[:1])
    for wrong, message in ((None, "of parameter 1 is missing"), (torch.ones(4), r"has shape \(4,\)")):
        optimizer.feed(hessian=[torch.ones(SHAPES[0]), wrong])
        with pytest.raises(ValueError, match=message):
            optimizer.step()
    assert_same(params, parameters(SHAPES))
    with pytest.raises(ValueError, match="inputs names 'other'"):
        sf.rule(inputs="other")(lambda param, grad, state: param)


def test_a_stepper_takes_inputs_by_name():
    weight = np.zeros(2)
    stepper = sf.Stepper(sf.rule(inputs="mask")(lambda p, g, state, *, mask: p - g * mask), [weight])
    stepper.step([np.ones(2)], mask=[np.array([3.0, 0.0])])
    assert weight.tolist() == [-3, 0]
    with pytest.raises(ValueError, match="'mask' of parameter 0 is missing"):
        stepper.step([np.ones(2)])


@sf.rule(
    state={"sum": sf.State(exact=True)},
    evaluation=lambda param, state, lr: param + lr * state.sum / state.step,
)
def averaging(param, grad, state, *, lr=0.5):
    state.sum = state.sum + grad
    return param - lr * grad


Averaging = sf.optim.from_rule(averaging)


def test_evaluation_weights():
    params = parameters([*SHAPES, (2,)])
    optimizer = Averaging(params)
    train(optimizer, params[:2], 3)
    live = [param.detach().clone() for param in params]
    expected = [param.detach() + optimizer.state[param]["sum"] / 6 for param in params[:2]]
    for _ in range(2):
        optimizer.eval()
    assert_near([param.detach() for param in params], [*expected, live[2]])
    with pytest.raises(RuntimeError, match=r"optimizer\.train\(\)"):
        optimizer.step()
    for _ in range(2):
        optimizer.train()
    assert_same([param.detach() for param in params], live)
    assert not hasattr(sf.optim.from_rule(newton), "eval")  # trainers call it if it is there

    stepper = sf.Stepper(averaging, [np.zeros(2), np.ones(1)])
    stepper.step([np.array([1.0, 2.0]), None])
    assert [weights.tolist() for weights in stepper.evaluation_weights()] == [[0, 0], [1]]


@pytest.mark.parametrize("mode", ["train", "eval"])
@each_storage
def test_a_checkpoint_of_either_mode_resumes_exactly(storage, mode):
    dtype = torch.bfloat16 if storage.keys() & {"master_weights", "stochastic_rounding"} else torch.float32
    expected, params = parameters(SHAPES, dtype), parameters(SHAPES, dtype)
    train(Averaging(expected, **storage), expected, 4)
    optimizer = Averaging(params, **storage)
    train(optimizer, params, 2)
    getattr(optimizer, mode)()
    others = copy.deepcopy(params)
    resumed = Averaging(others, **storage)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    resumed.train()
    assert_same(train(resumed, others, range(2, 4)), expected)


def test_weights_that_are_loaded_in_evaluation_mode_survive():
    params = parameters(SHAPES)
    optimizer = Averaging(params)
    train(optimizer, params, 2)
    optimizer.eval()
    with torch.no_grad():
        params[0].fill_(7.0)
    with pytest.raises(RuntimeError, match="keep="):
        optimizer.train()
    optimizer.train(keep="model")
    assert (params[0] == 7).all()
