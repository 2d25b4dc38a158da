"""The average and a rule's evaluation weights go into the parameters, and the live weights come back."""

import copy
import itertools

import pytest
import torch
from support.optimizers import assert_same, parameters, ready, through_a_file, train

import stepfuse as sf

SHAPES = [(3, 5), (4,)]
CALLS = ("swap_in_average", "swap_out_average", "eval", "train")
PAIRS = [CALLS[:2], CALLS[2:]]
WRITES = {
    "in place": lambda param: param.detach().fill_(3),
    "through data": lambda param: param.data.fill_(3),
    "new data": lambda param: setattr(param, "data", torch.full_like(param, 3)),
}


def make(params):
    return sf.optim.AdamWScheduleFree(params, lr=0.1, ema_decay=0.5)


def values(params):
    return [param.detach().clone() for param in params]


def stepped(dtype=torch.float32):
    params = parameters(SHAPES, dtype)
    train(optimizer := ready(make(params)), params, 3)
    return optimizer, params


def test_any_order_of_calls_gives_the_weights_that_the_two_switches_name():
    optimizer, params = stepped()
    live, states = values(params), [optimizer.state[param] for param in params]
    average = [state["sf_ema"].clone() for state in states]
    evaluation = [y.lerp(state["z"], 1 - 1 / 0.9) for y, state in zip(live, states)]
    for order in itertools.product(CALLS, repeat=4):
        is_average = is_evaluation = False
        for name in order:
            getattr(optimizer, name)()
            is_average = {"swap_in_average": True, "swap_out_average": False}.get(name, is_average)
            is_evaluation = {"eval": True, "train": False}.get(name, is_evaluation)
        torch.testing.assert_close(
            values(params), average if is_average else evaluation if is_evaluation else live
        )
        optimizer.train(), optimizer.swap_out_average()
        assert_same(values(params), live)


def test_a_block_undoes_what_a_forward_pass_writes():
    table = torch.nn.Embedding(4, 8, max_norm=0.1)
    train(optimizer := sf.optim.SGD(table.parameters(), ema_decay=0.5), [table.weight], 2)
    live = values([table.weight])
    with optimizer.averaged(), optimizer.averaged():
        table(torch.arange(4))
    assert_same(values([table.weight]), live)


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize(("enter", "leave"), PAIRS)
def test_after_a_write_the_caller_says_which_weights_to_keep(enter, leave, write):
    optimizer, params = stepped()
    live, z = values(params), optimizer.state[params[0]]["z"]
    enter, leave = getattr(optimizer, enter), getattr(optimizer, leave)
    for keep in ("live", "model"):
        enter()
        write(params[0])
        with pytest.raises(RuntimeError, match=rf"{leave.__name__}\(keep='model'\)"):
            leave()
        with pytest.raises(ValueError, match="keep='both'"):
            leave(keep="both")
        leave(keep=keep)
        if keep == "live":
            assert_same(values(params), live)
    loaded = torch.full_like(z, 3)
    torch.testing.assert_close(
        params[0].detach(), loaded.lerp(z, 0.1) if leave.__name__ == "train" else loaded
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_move_is_no_write(dtype):
    optimizer, params = stepped()
    live = values(params)
    optimizer.swap_in_average()
    params[0].data = params[0].data.t().to(dtype).contiguous().t()
    optimizer.swap_out_average()
    assert_same(values(params), [live[0].to(dtype), live[1]])


@pytest.mark.parametrize("model_first", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("calls", [("swap_in_average",), ("eval",), ("eval", "swap_in_average")])
def test_a_resume_in_any_dtype_finds_the_live_weights(calls, dtype, model_first):
    optimizer, params = stepped()
    live = values(params)
    for name in calls:
        getattr(optimizer, name)()
    others = parameters(SHAPES, dtype)
    new = make(others)
    loads = [
        lambda: [other.detach().copy_(param.detach()) for other, param in zip(others, params)],
        lambda: new.load_state_dict(through_a_file(optimizer.state_dict())),
    ]
    for load in loads if model_first else loads[::-1]:
        load()
    with pytest.raises(RuntimeError, match=r"live weights|evaluation mode"):
        new.step()
    new.swap_out_average(), new.train()
    assert_same(values(others), [value.to(dtype) for value in live])


def test_a_state_dict_from_inside_the_block_keeps_the_live_weights_after_it():
    optimizer, params = stepped()
    with optimizer.averaged():
        saved, others = optimizer.state_dict(), copy.deepcopy(params)
    (new := make(others)).load_state_dict(saved)
    new.swap_out_average()
    assert_same(values(others), values(params))


def test_a_checkpoint_that_has_lost_its_live_weights_is_refused():
    optimizer, params = stepped()
    with optimizer.averaged():
        saved = optimizer.state_dict()
    for state in saved["state"].values():
        del state["sf_live"]
    with pytest.raises(ValueError, match="live weights have not been read"):
        make(params).load_state_dict(saved)


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("enter", ["swap_in_average", "eval"])
def test_a_load_during_a_swap_keeps_loaded_weights_and_gives_back_the_others(enter, write):
    optimizer, params = stepped()
    live, saved = values(params), through_a_file(optimizer.state_dict())
    getattr(optimizer, enter)()
    write(params[0])
    optimizer.load_state_dict(saved)
    optimizer.swap_out_average(), optimizer.train()
    assert_same(values(params), [torch.full_like(live[0], 3), live[1]])


def test_an_earlier_releases_checkpoint_with_both_swaps_resumes():
    optimizer, params = stepped()
    live = values(params)
    optimizer.eval()
    saved = through_a_file(optimizer.state_dict())
    for state, param in zip(saved["state"].values(), params):
        state.update(sf_live=param.detach().clone(), sf_checksum=torch.tensor(0))
    (new := make(params)).load_state_dict(saved)
    new.swap_out_average(), new.train()
    assert_same(values(params), live)
    assert not {"sf_live", "sf_training", "sf_checksum"} & new.state[params[0]].keys()


class Failing(torch.overrides.TorchFunctionMode):
    """Raises in place of one write to a parameter."""

    def __init__(self, count):
        self.count = count

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.copy_ and isinstance(args[0], torch.nn.Parameter):
            self.count -= 1
            if self.count == 0:
                raise KeyboardInterrupt
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("going_in", [True, False])
@pytest.mark.parametrize(("enter", "leave"), PAIRS)
def test_a_swap_that_stops_halfway_refuses_a_step_and_can_be_undone(enter, leave, going_in, count):
    optimizer, params = stepped()
    live = values(params)
    if not going_in:
        getattr(optimizer, enter)()
    with pytest.raises(KeyboardInterrupt), Failing(count):
        getattr(optimizer, enter if going_in else leave)()
    with pytest.raises(RuntimeError, match=r"live weights|evaluation mode"):
        optimizer.step()
    getattr(optimizer, leave)()
    assert_same(train(optimizer, params, 0), live)
    optimizer.step()


@pytest.mark.parametrize(("enter", "leave"), PAIRS)
def test_a_swap_is_seen_inside_autocast(enter, leave):
    layer, inputs = torch.nn.Linear(1, 1, bias=False), torch.ones(1)
    train(
        optimizer := ready(sf.optim.AdamWScheduleFree([layer.weight], 5.0, ema_decay=0.5)), [layer.weight], 3
    )
    with torch.autocast("cpu", torch.bfloat16):
        seen = [layer(inputs).item()]
        for name in (enter, leave):
            getattr(optimizer, name)()
            seen.append(layer(inputs).item())
            assert seen[-1] == layer.weight.bfloat16().item()
    assert seen[0] == seen[2] != seen[1]


def test_a_swap_in_inference_mode_leaves_ordinary_tensors():
    optimizer, params = stepped()
    with torch.inference_mode():
        optimizer.eval()
    assert not optimizer.state[params[0]]["sf_training"].is_inference()
