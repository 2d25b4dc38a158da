"""What a user can see of an optimizer, its warnings, and the average's warm-up."""

import warnings

import pytest
import torch
from support.optimizers import STORAGE, assert_same, each, parameters, set_grads, through_a_file, train
from torch._subclasses import FakeTensorMode

import stepfuse as sf
from stepfuse.compat import paddle
from stepfuse.optim.core.inspection import state_bytes

SHAPES = [(40, 70), (5,)]


@pytest.mark.parametrize(("state_dtype", "error"), [(None, 0), ("int8", 0.02), ("int4", 0.6)])
@pytest.mark.parametrize("offload", [None, "cpu"])
def test_state_of_gives_decoded_copies(state_dtype, error, offload):
    params, theirs = parameters(SHAPES), parameters(SHAPES)
    optimizer = sf.optim.AdamW(params, state_dtype=state_dtype, offload=offload, ema_decay=0.5)
    assert optimizer.state_of(params[0]) == {}
    train(optimizer, params, 1)
    train(oracle := torch.optim.AdamW(theirs), theirs, 1)
    found = optimizer.state_of(params[0])
    assert found.keys() == {"step", "exp_avg", "exp_avg_sq"}
    for name, value in oracle.state[theirs[0]].items():
        torch.testing.assert_close(found[name], value, rtol=1e-5, atol=error * value.abs().max())
    found["exp_avg"].zero_()
    assert optimizer.state_of(params[0])["exp_avg"].any()
    with pytest.raises(ValueError, match="not in this optimizer"):
        optimizer.state_of(theirs[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_master_state_dict_is_the_float32_trajectory(dtype):
    model, wide = (torch.nn.ParameterList(parameters(SHAPES, own)) for own in (dtype, torch.float32))
    optimizer = sf.optim.AdamW(model, master_weights=True)
    assert_same(optimizer.master_state_dict(model), wide.state_dict())
    train(optimizer, model, 3)
    train(sf.optim.AdamW(wide), wide, 3)
    assert_same(optimizer.master_state_dict(model), wide.state_dict())


def test_printing_and_the_summary():
    model = torch.nn.Linear(64, 100, dtype=torch.bfloat16)
    optimizer = sf.optim.AdamW(model.named_parameters(), master_weights=True, state_dtype="int8")
    assert "master_weights: True" in repr(optimizer) and "state_dtype: int8" in str(optimizer)
    assert "no state yet" not in optimizer.summary()
    train(optimizer, list(model.parameters()), 1)
    weight, _, total = optimizer.summary().splitlines()[1:]
    assert " ".join(weight.split()) == "weight 100 x 64 bfloat16 adamw int8 state, masters 26,404"
    assert total.split()[:2] == ["total", "6,500"] and total.endswith("26,824")


@each()
def test_the_summary_forecasts_the_state(case, monkeypatch):
    monkeypatch.setenv("STEPFUSE_BACKEND", "eager")  # the state is the same, and nothing need be compiled
    params = parameters([(40, 70), (40, 3)], torch.bfloat16)
    storage = [{"state_dtype": "int4", "master_weights": True}, STORAGE["master-int8-ema"]]
    if case.name == "AdamWScheduleFree":
        storage[1] = STORAGE["stochastic"]
    optimizer = case.ours([{"params": [param], **own} for param, own in zip(params, storage)])
    forecast = optimizer.summary()
    assert not any(optimizer.state.get(param) for param in params)
    train(optimizer, params, 2)
    for before, after in zip(forecast.splitlines()[1:3], optimizer.summary().splitlines()[1:3]):
        assert before.replace(", not made yet", "").split() == after.split()


def test_the_summary_names_the_state_that_keeps_eight_bits():
    params = parameters([(64,), (64,)])
    params[1].requires_grad_(False)
    trained, frozen = sf.optim.AdEMAMix(params, state_dtype="int4").summary().splitlines()[1:3]
    assert "int4 and int8 state (8 bits for exp_avg and exp_avg_slow)" in trained and frozen.split()[-2:] == [
        "frozen",
        "0",
    ]


@pytest.mark.parametrize("place", [torch.device("meta"), FakeTensorMode()], ids=["meta", "fake"])
def test_state_bytes_need_no_memory(place):
    with place:
        param = torch.nn.Parameter(torch.empty(1 << 20, 1 << 20, dtype=torch.bfloat16))
        (member,) = sf.optim.AdamW([param], state_dtype="int4", master_weights=True)._members()
        assert state_bytes(*member) == (2 + 1 + 8 / 64) * param.numel() + 4


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda model, **k: sf.optim.SGD(model.named_parameters(), **k), ["1"]),
        (lambda model, **k: sf.optim.SGD(model.parameters(), **k), [1]),
        (lambda model, **k: paddle.Adam(parameters=model.named_parameters(), **k), ["1"]),
    ],
)
def test_bad_gradients_are_named_and_skips_are_counted(make, expected):
    model = torch.nn.ParameterList(parameters([(3,), (4,), (5,)]))
    optimizer = make(model, skip_nonfinite=True)
    assert (optimizer.nonfinite, optimizer.skipped_steps) == ([], 0)
    for step in range(5):
        set_grads(model, step)
        model[1].grad[0] = torch.nan if step % 2 else 0
        optimizer.step()
        assert optimizer.nonfinite == (expected if step % 2 else [])
    assert optimizer.skipped_steps == 2


def warnings_of(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(warning.message) for warning in caught]


def test_many_skips_in_a_row_warn_once():
    optimizer = sf.optim.SGD([param := torch.ones(1)], skip_nonfinite=True)

    def steps(*values):
        for value in values:
            param.grad = torch.tensor([value])
            optimizer.step()

    assert not warnings_of(lambda: steps(*[torch.inf, torch.inf, 0.0] * 10))
    (message,) = warnings_of(lambda: steps(*[torch.inf] * 30))
    assert "10 steps were all skipped" in message


@pytest.mark.parametrize(
    ("keywords", "word"), [({"master_weights": True}, "master"), ({"ema_decay": 0.5}, "average")]
)
def test_a_load_that_drops_something_warns(keywords, word):
    params = parameters([(3,)], torch.bfloat16)
    train(optimizer := sf.optim.AdamW(params, **keywords), params, 1)
    declined = sf.optim.AdamW(params, master_weights=False, ema_decay=None)
    (message,) = warnings_of(lambda: declined.load_state_dict(optimizer.state_dict()))
    assert word in message
    assert not warnings_of(lambda: sf.optim.AdamW(params, **keywords).load_state_dict(optimizer.state_dict()))


@pytest.mark.parametrize("keywords", [{}, {"stochastic_rounding": False}, {"master_weights": True}], ids=list)
def test_low_bit_state_warns_on_weights_that_lose_small_updates(keywords):
    params = parameters(SHAPES, torch.bfloat16)
    caught = warnings_of(lambda: train(sf.optim.AdamW(params, state_dtype="int8", **keywords), params, 2))
    assert ["stochastic_rounding" in message for message in caught] == [True] * (
        "stochastic_rounding" in keywords
    )


def test_the_average_warms_up_resumes_and_resets():
    def make():
        return sf.optim.SGD([param], lr=1.0, ema_decay=0.7, ema_warmup=True)

    param = torch.zeros(1, dtype=torch.float64)
    param.grad, optimizer = -torch.ones_like(param), make()
    for _ in range(2):
        average = param.item()
        for count in range(30):
            optimizer.step()
            decay = min(0.7, (1 + count) / (10 + count))
            average = decay * average + (1 - decay) * param.item()
            saved, optimizer = through_a_file(optimizer.state_dict()), make()
            optimizer.load_state_dict(saved)
            with optimizer.averaged():
                assert param.item() == pytest.approx(average, rel=1e-12)
        optimizer.reset_average()


def test_a_checkpoint_taken_with_the_average_swapped_in_resumes_or_raises():
    params, straight = parameters(SHAPES), parameters(SHAPES)
    train(optimizer := sf.optim.AdamW(params, ema_decay=0.5), params, 2)
    optimizer.swap_in_average()
    assert_same(params[0].detach(), optimizer.state[params[0]]["sf_ema"])
    saved, optimizer = through_a_file(optimizer.state_dict()), sf.optim.AdamW(params, ema_decay=0.5)
    optimizer.load_state_dict(saved)
    with pytest.raises(RuntimeError, match="swap_out_average"):
        optimizer.step()
    optimizer.swap_out_average()
    assert_same(train(optimizer, params, [2]), train(sf.optim.AdamW(straight), straight, 3))
