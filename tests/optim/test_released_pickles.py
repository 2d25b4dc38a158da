"""Optimizers that releases 0.1.0 and 0.2.0 pickled, with their models, still load and go on training."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from support.optimizers import assert_same
from support.pickled import EXACT, RUNS, STEPS_BEFORE, train, weights

DATA = Path(__file__).parents[1] / "data"
LATER = range(STEPS_BEFORE, STEPS_BEFORE + 3)


@pytest.fixture(params=["pickles_v1", "pickles_v2"])
def load(request):
    return lambda name: pickle.loads((DATA / request.param / f"{name}.pkl").read_bytes())


@pytest.mark.parametrize("name", RUNS)
def test_a_pickle_goes_on_like_a_new_optimizer_that_loads_its_checkpoint(load, name):
    saved = load(name)
    model, optimizer = RUNS[name]()
    for weight, value in zip(weights(model), saved["weights"]):
        weight.copy_(value)
    optimizer.load_state_dict(saved["state_dict"])

    assert type(saved["optimizer"]) is type(optimizer)
    assert_same(weights(saved["model"]), saved["weights"])
    assert_same(train(saved["model"], saved["optimizer"], LATER), train(model, optimizer, LATER))
    assert_same(saved["optimizer"].state_dict()["state"], optimizer.state_dict()["state"])
    assert not torch.equal(weights(model)[0], saved["weights"][0])


@pytest.mark.parametrize("name", RUNS)
def test_a_pickle_goes_on_like_a_run_that_never_stopped(load, name):
    saved = load(name)
    found = train(saved["model"], saved["optimizer"], LATER)
    expected = train(*RUNS[name](), range(LATER.stop))
    if name in EXACT:
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)
        return
    # The noise may differ from the release's. Losing the state would make this 0.01 to 0.05.
    assert (found[0] - expected[0]).abs().mean() < 0.008


@pytest.mark.parametrize("name", RUNS)
def test_a_loaded_pickle_can_be_copied_and_pickled_again(load, name):
    saved = load(name)
    pair = saved["model"], saved["optimizer"]
    copies = [copy.deepcopy(pair), pickle.loads(pickle.dumps(pair))]
    expected = train(*pair, LATER)
    for other in copies:
        assert_same(train(*other, LATER), expected)


def test_a_pickle_keeps_its_step_keywords(load):
    saved = load("clipped")
    model, optimizer = saved["model"], saved["optimizer"]
    assert (optimizer.max_grad_norm, optimizer.loss_scale) == (2.0, 4.0)
    assert_same(optimizer.averaged_state_dict(model)["weight"], saved["state_dict"]["state"][0]["sf_ema"])
    model.bias.grad = torch.tensor([1.0, torch.inf])
    optimizer.step()
    assert optimizer.skipped


def test_a_pickle_keeps_mindspores_order_of_parameters(load):
    saved = load("mindspore_ordered")
    assert list(map(id, saved["optimizer"].parameters)) == list(map(id, saved["model"].parameters()))
