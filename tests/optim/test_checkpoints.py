"""Saving, loading, copying, and exchanging checkpoints with torch."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from support.optimizers import (
    ADAMW,
    BY_NAME,
    CASES,
    STORAGE,
    assert_near,
    assert_same,
    each,
    each_storage,
    parameters,
    snapshot,
    through_a_file,
    train,
    trained,
)

import stepfuse as sf

SAVED = Path(__file__).parents[1] / "data" / "optimizer-format-1.pt"


def resumed(case, dtype, first, second, steps=5):
    """Trains with `first`, then carries the checkpoint and the weights over to `second`."""
    params = parameters(case.shapes, dtype)
    optimizer = first(params)
    train(optimizer, params, steps)
    params = [torch.nn.Parameter(param.detach().clone()) for param in params]
    successor = second(params)
    successor.load_state_dict(through_a_file(optimizer.state_dict()))
    return successor, params


def assert_resumes(case, dtype, storage):
    def make(params):
        return case.ours(params, **storage)

    optimizer, params = resumed(case, dtype, make, make)
    train(optimizer, params, range(5, 10))
    straight = parameters(case.shapes, dtype)
    train(reference := make(straight), straight, 10)
    assert_same(snapshot(optimizer), snapshot(reference))


@each()
@pytest.mark.parametrize("storage", ["plain", "master-int8-ema"])
def test_every_optimizer_resumes_bit_for_bit(case, storage):
    assert_resumes(case, torch.bfloat16, STORAGE[storage])


@each_storage
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_every_storage_resumes_bit_for_bit(name, dtype, storage):
    assert_resumes(BY_NAME[name], dtype, {**storage, "max_grad_norm": 3.0})


@each([case for case in CASES if hasattr(torch.optim, case.name)])
def test_checkpoints_cross_to_and_from_torch(case):
    for first, second in ((case.ours, case.oracle), (case.oracle, case.ours)):
        optimizer, params = resumed(case, torch.float32, first, second)
        assert_near(
            train(optimizer, params, range(5, 9)), trained(case.oracle, case.shapes, 9, torch.float64)
        )


def test_our_keywords_survive_torchs_checkpoint():
    def make(params):
        return ADAMW.ours([{"params": params, "ema_decay": 0.5}], max_grad_norm=0.1, master_weights=True)

    optimizer, params = resumed(ADAMW, torch.bfloat16, ADAMW.oracle, make)
    train(optimizer, params, 1)
    state = optimizer.state[params[0]]
    assert optimizer.grad_norm > 0.1 and state["step"] == 6
    assert state["exp_avg"].dtype == torch.float32 and {"sf_ema", "master_bits"} <= state.keys()


STATE_DTYPES = [torch.float32, torch.bfloat16, torch.int8]


@pytest.mark.parametrize("saved", STATE_DTYPES)
@pytest.mark.parametrize("loaded", STATE_DTYPES)
def test_state_converts_between_dtypes(saved, loaded):
    first, second = (
        lambda params, dtype=dtype: ADAMW.ours(params, state_dtype=dtype) for dtype in (saved, loaded)
    )
    optimizer, params = resumed(ADAMW, torch.float32, first, second)
    assert optimizer.state[params[0]]["exp_avg_codes" if loaded is torch.int8 else "exp_avg"].dtype == loaded
    # Dropping the state would be off by more than 0.1.
    expected = trained(ADAMW.oracle, ADAMW.shapes, 7)
    torch.testing.assert_close(train(optimizer, params, range(5, 7)), expected, atol=0.01, rtol=0)


def test_torch_cannot_mistake_int8_codes_for_moments():
    optimizer, params = resumed(
        ADAMW, torch.float32, lambda p: ADAMW.ours(p, state_dtype=torch.int8), ADAMW.oracle
    )
    with pytest.raises(KeyError):
        train(optimizer, params, 1)


@each_storage
def test_loading_a_live_state_dict_shares_nothing(storage):
    a, b = parameters(ADAMW.shapes, torch.bfloat16), parameters(ADAMW.shapes, torch.bfloat16)
    first, second = ADAMW.ours(a, **storage), ADAMW.ours(b, **storage)
    train(first, a, 3)
    before = snapshot(first)
    second.load_state_dict(first.state_dict())
    train(second, b, 2)
    assert_same(snapshot(first), before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("name", ["AdamW", "from_rule", "Adafactor"])
@pytest.mark.parametrize("steps", [0, 3])
def test_copies_are_independent_and_follow_the_same_path(duplicate, name, steps):
    case = BY_NAME[name]
    params = parameters(case.shapes, torch.bfloat16)
    optimizer = case.ours(params, stochastic_rounding=True, max_grad_norm=1.0)
    train(optimizer, params, steps)
    twins, twin = duplicate((params, optimizer))
    before = snapshot(optimizer)
    train(twin, twins, range(3, 6))
    assert_same(snapshot(optimizer), before)
    train(optimizer, params, range(3, 6))
    assert_same(snapshot(twin), snapshot(optimizer))


def test_loaded_state_takes_the_parameters_layout():
    (source,) = params = parameters([(2, 3, 4, 5)])
    train(first := ADAMW.oracle(params), params, 3)
    param = source.detach().contiguous(memory_format=torch.channels_last)
    optimizer = ADAMW.ours([param])
    optimizer.load_state_dict(first.state_dict())
    assert optimizer.state[param]["exp_avg"].stride() == param.stride()
    assert_near(train(optimizer, [param], range(3, 6)), train(first, params, range(3, 6)))


def test_an_old_checkpoint_with_plain_counts_and_fewer_flags_loads():
    params = parameters(ADAMW.shapes)
    train(first := ADAMW.oracle(params), params, 3)
    saved = through_a_file(first.state_dict())
    del saved["param_groups"][0]["maximize"]
    for state in saved["state"].values():
        state["step"] = 3
    optimizer = ADAMW.ours(params)
    optimizer.load_state_dict(saved)
    assert_near(train(optimizer, params, range(3, 6)), trained(ADAMW.oracle, ADAMW.shapes, 6, torch.float64))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda saved: saved["state"][2].update(exp_avg=torch.zeros(3)),
            "'exp_avg' of parameter 2 has shape",
        ),
        (lambda saved: saved["param_groups"][0].pop("betas"), "no 'betas'"),
        (lambda saved: saved["param_groups"][0]["params"].pop(), "doesn't match the size"),
        (lambda saved: saved["param_groups"][0].update(stepfuse_format=99), "99.*Upgrade"),
    ],
)
def test_a_wrong_checkpoint_changes_nothing(damage, message):
    params = parameters(ADAMW.shapes)
    optimizer = ADAMW.ours(params)
    train(optimizer, params, 1)
    saved = through_a_file(optimizer.state_dict())
    saved["param_groups"][0]["lr"] = 9.0
    damage(saved)
    train(optimizer, params, 2)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_same(snapshot(optimizer), before)
    assert optimizer.param_groups[0]["lr"] != 9.0


def test_the_users_load_hooks_see_the_whole_state():
    params, seen = parameters(ADAMW.shapes), []
    optimizer = ADAMW.ours(params)
    train(optimizer, params, 1)
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: seen.append(len(saved["state"])))
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [3, 3]


def format_1_optimizer(params):
    released = [storage for name, storage in STORAGE.items() if name != "int4"]
    groups = [{"params": [param], **storage} for param, storage in zip(params, 2 * released)]
    return sf.optim.AdamW(groups, **ADAMW.options, stochastic_rounding=False)  # as that release's default


@pytest.mark.filterwarnings("ignore:Low-bit state is used")
def test_a_saved_file_of_format_1_still_resumes():
    saved = torch.load(SAVED, weights_only=True)
    optimizer = format_1_optimizer(saved["weights"])
    optimizer.load_state_dict(saved["optimizer"])
    assert_same(optimizer.state_dict()["state"], saved["optimizer"]["state"])
    starts = [weight.detach().clone() for weight in saved["weights"]]
    train(optimizer, saved["weights"], range(3, 6))
    for group, start, later in zip(optimizer.param_groups, starts, saved["weights three steps later"]):
        (param,) = group["params"]
        if group.get("stochastic_rounding") or group.get("state_dtype") in (torch.bfloat16, torch.int8):
            # That release drew other rounding noise, so its later steps agree only to within the noise.
            assert (param - later).float().norm() < 0.15 * (later - start).float().norm()
        else:
            torch.testing.assert_close(param, later)


def test_torchs_sparse_momentum_loads():
    mine, theirs = parameters([(4, 2)]), parameters([(4, 2)])
    oracle, optimizer = torch.optim.SGD(theirs, lr=0.5, momentum=0.5), sf.optim.SGD(mine)
    mine[0].grad = theirs[0].grad = torch.eye(4, 2).to_sparse(1)
    oracle.step()
    mine[0].data.copy_(theirs[0])
    optimizer.load_state_dict(oracle.state_dict())
    oracle.step()
    optimizer.step()
    assert_same(mine, theirs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_masters_restart_from_the_weights_after_a_trip_through_torch(dtype):
    def make(params):
        return ADAMW.ours(params, master_weights=True)

    between, params = resumed(ADAMW, dtype, make, ADAMW.oracle)
    wide = [param.detach().float() for param in params]
    for optimizer, weights in ((make(params), params), (ADAMW.ours(wide), wide)):
        optimizer.load_state_dict(between.state_dict())
        train(optimizer, weights, 3)
    assert_same([(p - w).abs() for p, w in zip(params, wide)], [(w.to(dtype) - w).abs() for w in wide])


FOREIGN = {"count": 3, "notes": {"step": "warm-up", "sf_ema": None}, "seen": torch.ones(2)}


@pytest.mark.parametrize("name", ["SparseAdam", "Adagrad", "AdamW"])
def test_other_libraries_entries_in_the_state_are_left_alone(name):
    model = torch.nn.Embedding(3, 2, sparse=True)
    keywords = {"ema_decay": 0.5} if name == "AdamW" else {}
    optimizer = getattr(sf.optim, name)(model.parameters(), **keywords)
    optimizer.state.update(FOREIGN)
    optimizer.state[model.weight]["note"] = 7
    assert optimizer.state_dict()["state"][0]["note"] == 7
    model(torch.tensor([1])).sum().backward()
    optimizer.step()
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    optimizer.step()
    if name == "Adagrad":
        optimizer.share_memory()
    if name == "AdamW":
        assert_same(optimizer.averaged_state_dict(model)["weight"], optimizer.state[model.weight]["sf_ema"])
    saved = optimizer.state_dict()["state"]
    assert (saved[0]["step"], saved["count"], saved["notes"]) == (2, 3, FOREIGN["notes"])


def test_another_optimizers_checkpoint_is_refused():
    params = parameters([(3,)])
    train(theirs := torch.optim.Adamax(params), params, 2)
    with pytest.raises(ValueError, match="lacks state 'exp_avg_sq' of parameter 0"):
        sf.optim.Adam(params).load_state_dict(theirs.state_dict())


@pytest.mark.parametrize("state_dtype", [None, torch.int8])
@pytest.mark.parametrize("name", ["Adam", "NAdam", "ASGD", "Adadelta", "Rprop", "Adafactor"])
def test_any_missing_state_is_named(name, state_dtype):
    case, params = BY_NAME[name], parameters([(3, 4)])
    train(optimizer := case.ours(params, state_dtype=state_dtype), params, 2)
    for key in set(optimizer.state[params[0]]) - ({"step"} if name in ("Adadelta", "Rprop") else set()):
        saved = through_a_file(optimizer.state_dict())
        del saved["state"][0][key]
        with pytest.raises(ValueError, match=key.removesuffix("_codes")):
            case.ours(params, state_dtype=state_dtype).load_state_dict(saved)


def test_half_a_steppers_state_is_refused():
    stepper = sf.Stepper(sf.rules.adam, [torch.ones(3)])
    stepper.step([torch.ones(3)])
    saved = stepper.state_dict()
    del saved["state"][0]["exp_avg"]
    with pytest.raises(ValueError, match="lacks state 'exp_avg'"):
        stepper.load_state_dict(saved)


@pytest.mark.parametrize(("name", "change"), [("Adam", {"amsgrad": True}), ("RMSprop", {"momentum": 0.5})])
def test_state_that_a_changed_option_calls_for_may_be_saved_before_it_exists(name, change):
    params = parameters([(3, 4)])
    train(optimizer := getattr(sf.optim, name)(params), params, 2)
    optimizer.param_groups[0].update(change)
    twins = copy.deepcopy(params)
    resumed = getattr(sf.optim, name)(twins)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_same(train(resumed, twins, 2), train(optimizer, params, 2))


def test_torchs_checkpoint_from_just_before_a_schedule_raises_the_momentum_loads():
    params = parameters([(3,)])
    train(theirs := torch.optim.RMSprop(params), params, 1)
    theirs.param_groups[0]["momentum"] = 0.5
    with pytest.warns(UserWarning, match="'momentum_buffer' of parameter 0, which will start afresh"):
        sf.optim.RMSprop(params).load_state_dict(theirs.state_dict())
