"""A checkpoint carries the keywords that shape training, and a load leaves the caller's memory alone."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate.optimizer import move_to_device
from support.optimizers import assert_same, parameters, snapshot, through_a_file, train

import stepfuse as sf
from stepfuse.compat import paddle

SHAPES = [(3, 70), (4, 2)]
SAVED = Path(__file__).parents[1] / "data" / "optimizer-keywords.pt"
MIXED = {"max_grad_norm": 0.5, "master_weights": True, "ema_decay": 0.9, "state_dtype": torch.int8}
CASES = [
    MIXED,
    {"max_tensor_norm": torch.tensor(0.25), "loss_scale": np.float32(4), "skip_nonfinite": np.True_},
    {"stochastic_rounding": False, "ema_decay": 0.9, "ema_warmup": False},
    {"lazy": True},
]


def groups(params, **own):
    return [{"params": params[:1], **own}, {"params": params[1:]}]


def stopped(own=(), **keywords):
    params = parameters(SHAPES, torch.bfloat16)
    train(optimizer := sf.optim.AdamW(groups(params, **dict(own)), lr=0.05, **keywords), params, 2)
    return optimizer, params


def resumed(optimizer, params, own=(), **keywords):
    params = copy.deepcopy(params)
    new = sf.optim.AdamW(groups(params, **dict(own)), **keywords)
    new.load_state_dict(through_a_file(optimizer.state_dict()))
    return new, params


def assert_go_on_alike(*runs):
    for optimizer, params in runs:
        train(optimizer, params, range(2, 4))
    assert_same(*(snapshot(optimizer) for optimizer, _ in runs))


@pytest.mark.parametrize("keywords", CASES, ids=list)
def test_a_bare_optimizer_resumes_exactly_and_passes_the_keywords_on(keywords):
    first = stopped(**keywords)
    assert_go_on_alike(first, resumed(*resumed(*first)))


def test_a_groups_own_keywords_and_assigned_ones_come_back():
    first = stopped({"ema_decay": None, "state_dtype": "float32"}, **MIXED)
    first[0].max_grad_norm = 0.125
    second = resumed(*first)
    assert (second[0].max_grad_norm, second[0].ema_decay, second[0].master_weights) == (0.125, 0.9, True)
    assert_go_on_alike(first, second)


def test_what_the_constructor_was_given_wins_even_if_it_is_the_default():
    first = stopped({"state_dtype": "int4", "max_tensor_norm": 1.0}, **MIXED)
    new, params = resumed(*first, {"max_tensor_norm": 2.0}, max_grad_norm=None, state_dtype=None)
    assert (new.max_grad_norm, new.param_groups[0]["max_tensor_norm"], new.ema_decay) == (None, 2.0, 0.9)
    assert [new.state[param]["exp_avg"].dtype for param in params] == [torch.float32] * 2


def test_each_load_brings_its_own_keywords_in_a_copy_too():
    new = copy.deepcopy(resumed(*stopped(master_weights=True, max_grad_norm=1.0), loss_scale=2.0)[0])
    new.load_state_dict(stopped(stochastic_rounding=True, max_grad_norm=3.0, loss_scale=8.0)[0].state_dict())
    assert (new.master_weights, new.max_grad_norm, new.loss_scale) == (False, 3.0, 2.0)


def test_choosing_the_rounding_declines_the_checkpoints_masters():
    with pytest.warns(UserWarning, match="master weights are dropped"):
        new, _ = resumed(*stopped(master_weights=True), stochastic_rounding=True)
    assert not new.master_weights


def test_where_things_are_kept_stays_the_constructors():
    new, _ = resumed(*stopped(offload="cpu", max_grad_norm=1.0))
    assert (new.offload, new.max_grad_norm) == (None, 1.0)


def test_the_callers_tensors_are_still_read_after_a_load():
    own, assigned = torch.tensor(1.0), torch.tensor(2.0)
    optimizer, _ = stopped({"max_tensor_norm": own})
    optimizer.max_grad_norm = assigned
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.max_grad_norm is assigned and optimizer.param_groups[0]["max_tensor_norm"] is own


@pytest.mark.parametrize("keywords", [{"in_backward": True}, {"differentiable": True}], ids=list)
def test_a_keyword_that_cannot_go_on_is_named_and_nothing_changes(keywords):
    saved = stopped(max_grad_norm=1.0)[0].state_dict()
    saved["param_groups"] = [{**group, **keywords} for group in saved["param_groups"]]
    new = sf.optim.AdamW(groups(parameters(SHAPES, torch.bfloat16)), **keywords)
    with pytest.raises(ValueError, match=r"trained with .*max_grad_norm"):
        new.load_state_dict(saved)
    assert new.max_grad_norm is None and not new.state


def test_torchs_optimizer_takes_a_checkpoint_with_keywords():
    params = parameters(SHAPES)
    train(ours := sf.optim.AdamW(groups(params, max_tensor_norm=1e9), max_grad_norm=1e9), params, 2)
    theirs = torch.optim.AdamW(groups(others := copy.deepcopy(params)))
    theirs.load_state_dict(through_a_file(ours.state_dict()))
    torch.testing.assert_close(train(theirs, others, 2), train(ours, params, 2))


def test_a_ported_class_and_a_stepper_resume_their_keywords():
    params = parameters(SHAPES, torch.bfloat16)
    new = paddle.AdamW(parameters=params)
    new.load_state_dict(paddle.AdamW(parameters=params, stochastic_rounding=True).state_dict())
    assert new.stochastic_rounding

    weight = np.zeros(1)
    stepper = sf.Stepper(sf.rules.sgd, [weight], loss_scale=2.0)
    stepper.load_state_dict(
        sf.Stepper(sf.rules.sgd, [weight], lr=1, max_grad_norm=4, loss_scale=8).state_dict()
    )
    stepper.step([np.full(1, 6.0)]), stepper.step([np.full(1, 60.0)])
    assert weight[0] == pytest.approx(-7)


def test_a_saved_file_with_keywords_loads():
    saved = torch.load(SAVED, weights_only=True)
    new = sf.optim.AdamW(groups(saved["weights"]))
    new.load_state_dict(saved["optimizer"])
    assert (new.max_grad_norm, new.master_weights, new.ema_decay, new.state_dtype) == (0.5, True, 0.9, "int8")
    assert new.param_groups[0]["max_tensor_norm"] == 0.25
    new.swap_out_average()  # it was saved with the average swapped in
    assert_same(saved["weights"], saved["live"])


def test_accelerate_leaves_offloaded_state_where_it_is():
    optimizer, params = stopped(offload="cpu", master_weights=True)
    held = optimizer.state[params[0]]["exp_avg"].data_ptr()
    optimizer.load_state_dict(move_to_device(optimizer.state_dict(), "meta"))  # as `prepare` does
    assert optimizer.state[params[0]]["exp_avg"].data_ptr() == held
    assert isinstance(through_a_file(optimizer.state_dict())["state"], dict)


def loaded_from(buffer):
    weight = torch.ones(buffer.shape)
    optimizer, weight.grad = sf.optim.SGD([weight], momentum=0.9), torch.ones(buffer.shape)
    saved_groups = optimizer.state_dict()["param_groups"]
    optimizer.load_state_dict({"state": {0: {"momentum_buffer": buffer}}, "param_groups": saved_groups})
    return optimizer


@pytest.mark.parametrize("owner", ["numpy", "a file", "a buffer", "torch.load's mapping"])
def test_a_load_leaves_the_callers_memory_under_its_tensors(owner, tmp_path):
    size, path = 1 << 15, str(tmp_path / "state")
    torch.save(torch.zeros(size), path)
    buffer = {
        "numpy": lambda: torch.from_numpy(np.zeros(size, np.float32)),
        "a file": lambda: torch.from_file(path + "2", shared=True, size=size),
        "a buffer": lambda: torch.frombuffer(bytearray(4 * size), dtype=torch.float32),
        "torch.load's mapping": lambda: torch.load(path, mmap=True),
    }[owner]()
    address = buffer.data_ptr()
    loaded_from(buffer).step()
    assert buffer.data_ptr() == address and not buffer.any()


def test_a_tensor_that_torch_has_read_is_in_memory_once_and_stays_independent():
    buffer = through_a_file(torch.zeros(1 << 15))
    optimizer = loaded_from(buffer)
    assert torch._C._is_cow_tensor(buffer)
    optimizer.step()
    assert not buffer.any()
