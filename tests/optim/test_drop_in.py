"""Groups, closures, hooks, rates, schedulers and GradScaler behave as they do with torch.optim."""

import inspect

import pytest
import torch
from support.optimizers import (
    ADAMW,
    BY_NAME,
    assert_near,
    assert_same,
    each,
    home_made,
    parameters,
    set_grads,
    snapshot,
    train,
    trained,
)

import stepfuse as sf
from stepfuse.backends.llvm import jit

SHAPES = [(4, 5), (19,)]


def both(case=ADAMW, shapes=SHAPES):
    mine, theirs = parameters(shapes), parameters(shapes, torch.float64)
    return (mine, case.ours(mine)), (theirs, case.oracle(theirs))


@each()
def test_a_parameter_without_a_gradient_keeps_its_own_count(case):
    sides = both(case, case.shapes)
    for params, optimizer in sides:
        for step in range(7):
            set_grads(params, step)
            params[step % 2].grad = None
            optimizer.step()
    assert_near(sides[0][0], sides[1][0])


def test_a_frozen_parameter_gets_no_state_and_is_not_checked():
    params = [*parameters(SHAPES), torch.zeros(3, dtype=torch.int64)]
    optimizer = ADAMW.ours(params)
    train(optimizer, params[:1], 3)
    assert list(optimizer.state) == params[:1]


def test_groups_names_and_added_groups():
    results = []
    for make, dtype in ((sf.optim.AdamW, torch.float32), (torch.optim.AdamW, torch.float64)):
        a, b, c = params = parameters([(3,), (4,), (5,)], dtype)
        optimizer = make(
            [{"params": [("a", a)], "lr": 0.3}, {"params": [("b", b)], "weight_decay": 0}], lr=0.1
        )
        train(optimizer, params, 3)
        optimizer.add_param_group({"params": [("c", c)], "betas": (0.5, 0.6), "amsgrad": True})
        results.append(train(optimizer, params, range(3, 7)))
        assert optimizer.state_dict()["param_groups"][2]["param_names"] == ["c"]
    assert_near(*results)


def test_sgd_may_gain_and_lose_momentum():
    sides = both(BY_NAME["SGD"])
    for params, optimizer in sides:
        for step, momentum in enumerate([0, 0, 0.9, 0.9, 0.9, 0, 0.5]):
            optimizer.param_groups[0]["momentum"] = momentum
            train(optimizer, params, [step])
    assert_near(sides[0][0], sides[1][0])


def test_a_momentum_buffer_set_to_none_starts_again():
    sides = both(BY_NAME["SGD"])
    for params, optimizer in sides:
        train(optimizer, params, 3)
        optimizer.state[params[0]]["momentum_buffer"] = None
        train(optimizer, params, range(3, 6))
    assert_near(sides[0][0], sides[1][0])


@pytest.mark.parametrize(
    "betas", [[0.5, 0.75], torch.tensor([0.5, 0.75]), (torch.tensor([0.5]), torch.tensor([0.75]))]
)
def test_betas_come_in_torchs_forms(betas):
    assert_same(*(trained(ADAMW.ours, SHAPES, 3, betas=form) for form in (betas, (0.5, 0.75))))


def test_closure_and_hooks():
    (weight,) = parameters([(3,)])
    optimizer, calls = sf.optim.SGD([weight], lr=0.25), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
    optimizer.register_step_post_hook(lambda *_: calls.append("post"))
    start = weight.detach().clone()

    def closure():
        loss = weight.square().sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure) == start.square().sum()
    assert calls == ["pre", "post"]
    assert_same(weight.detach(), start / 2)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_a_tensor_rate_is_read_at_each_step_and_never_written(shape):
    (mine, optimizer), (theirs, oracle) = both()
    rate = optimizer.param_groups[0]["lr"] = torch.full(shape, 0.5, dtype=torch.float64)
    for step in range(4):
        rate.mul_(0.5)
        oracle.param_groups[0]["lr"] = 0.5 ** (step + 2)
        train(optimizer, mine, [step])
        train(oracle, theirs, [step])
        assert rate.item() == 0.5 ** (step + 2)
    assert_near(mine, theirs)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("plateau", [False, True])
def test_schedulers_act_without_compiling_again(plateau, monkeypatch):
    schedulers = torch.optim.lr_scheduler
    sides = both()
    for params, optimizer in sides:
        scheduler = (
            schedulers.ReduceLROnPlateau(optimizer, patience=0)
            if plateau
            else schedulers.OneCycleLR(optimizer, 0.1, 10)
        )
        for step in range(8):
            train(optimizer, params, [step])
            scheduler.step(*[1.0] * plateau)
            monkeypatch.setattr(jit, "load", lambda *_: pytest.fail("compiled again"))
    assert_near(sides[0][0], sides[1][0])


def test_an_old_graph_sees_the_update():
    (weight,) = params = parameters([(3,)])
    optimizer = ADAMW.ours(params)
    for step in range(3):
        loss = (weight * weight).sum()
        train(optimizer, params, [step])
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("name", ["SGD", "AdamW", "Adagrad"])
@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_unscales_once_and_skips_overflows(name, fused, unscale_first):
    case = BY_NAME[name]
    mine, theirs = parameters(SHAPES), parameters(SHAPES, torch.float64)
    optimizer, oracle = case.ours(mine, fused=fused), case.oracle(theirs)
    assert getattr(optimizer, "_step_supports_amp_scaling", False) == bool(fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    for step in range(6):
        set_grads(theirs, step)
        optimizer.zero_grad()
        scaler.scale(sum((param * other.grad.float()).sum() for param, other in zip(mine, theirs))).backward()
        if step in (0, 3):
            mine[1].grad[2] = torch.inf
        if unscale_first:
            scaler.unscale_(optimizer)
            for params in (mine, theirs):
                torch.nn.utils.clip_grad_norm_(params, 1.0)
        before = snapshot(optimizer)
        scaler.step(optimizer)
        scaler.update()
        if step in (0, 3):
            assert_same(snapshot(optimizer), before)
        else:
            oracle.step()
    assert_near(mine, theirs)


def test_adagrad_shares_its_state_before_any_step():
    optimizer = sf.optim.Adagrad(parameters(SHAPES))
    optimizer.share_memory()
    assert [state["sum"].is_shared() for state in optimizer.state.values()] == [True, True]


def test_from_rule_makes_one_ordinary_class():
    cls = sf.optim.from_rule(home_made)
    assert cls is sf.optim.from_rule(home_made) and issubclass(cls, torch.optim.Optimizer)
    assert inspect.signature(cls).parameters["decay"].default == 0.7
    assert cls(parameters(SHAPES), 0.3).defaults == {"lr": 0.3, "decay": 0.7}


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda p: sf.optim.Adam(p, learning_rate=0.1), TypeError, "'learning_rate'.*It takes: .*lr"),
        (lambda p: sf.optim.Adam(p, lr="1e-3"), TypeError, "lr='1e-3' is not a number"),
        (lambda p: sf.optim.Adam([{"params": p, "lr": "1e-3"}]), TypeError, "lr='1e-3' is not a number"),
        (lambda p: sf.optim.SGD(p, lr=float("nan")), ValueError, "Invalid learning rate: nan"),
        (lambda p: sf.optim.Lion(p, betas=(0.9,)), ValueError, "betas=.*2 numbers"),
        (lambda p: sf.optim.Adam([{"params": p, "max_grad_norm": 1.0}]), ValueError, "spans all groups"),
        (lambda p: sf.optim.from_rule(lambda w, g, s: w), TypeError, "@sf.rule"),
        (lambda p: sf.optim.from_rule(home_made)(p, momentum=0.9), TypeError, "'momentum'"),
    ],
)
def test_bad_arguments_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make(parameters(SHAPES))


def test_a_group_may_couple_adamws_decay_and_give_betas_as_an_array():
    results = []
    for make, dtype in ((sf.optim.AdamW, torch.float32), (torch.optim.AdamW, torch.float64)):
        params = parameters(SHAPES, dtype)
        group = {
            "params": params,
            "decoupled_weight_decay": False,
            "betas": torch.tensor([0.5, 0.75]).numpy(),
        }
        results.append(train(make([group], lr=0.1, weight_decay=0.5), params, 3))
    assert_near(*results)


def test_a_step_wide_keyword_set_on_a_group_is_not_ignored():
    params = parameters(SHAPES)
    optimizer = ADAMW.ours([{"params": params[:1]}, {"params": params[1:]}], max_grad_norm=1.0)
    optimizer.param_groups[0]["max_grad_norm"] = 0.1
    with pytest.raises(ValueError, match="spans all groups"):
        train(optimizer, params, 1)
    optimizer.param_groups[1]["max_grad_norm"] = float("0.1")
    assert_same(train(optimizer, params, 1), trained(ADAMW.ours, SHAPES, 1, max_grad_norm=0.1))


def test_the_users_own_entries_in_the_state_are_left_alone():
    params = parameters(SHAPES, torch.bfloat16)
    optimizer = ADAMW.ours(params, master_weights=True)
    own = {"ema": torch.ones(3), "master": torch.ones(2), "note": "kept"}
    train(optimizer, params, 1)
    optimizer.state[params[0]].update(own)
    train(optimizer, params, 2)
    assert all(optimizer.state[params[0]][name] is value for name, value in own.items())
