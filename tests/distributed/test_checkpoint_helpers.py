"""torch's `get_state_dict` and its kin: the step that they take, and the forms that they save in."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import processes
from support.optimizers import CASES, assert_same, parameters, snapshot, train
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import stepfuse as sf
from stepfuse.compat import mindspore, paddle

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
SHAPES = [(3, 70), (4, 2)]


def network(dtype=torch.float32):
    params = parameters(SHAPES, dtype)
    return torch.nn.ParameterList(params), params


@sf.rule(state=("velocity",))
def always_decays(param, grad, state, *, lr=0.1, decay=0.1):
    state.velocity = 0.5 * state.velocity + grad
    return param * (1 - decay) - lr * state.velocity


def past_its_start(params):
    """The schedule has left the rate of 0 that the optimizer saw."""
    scheduler = paddle.lr.LinearWarmup(0.1, 4, 0.0, 0.1)
    optimizer = paddle.AdamW(scheduler, parameters=params)
    scheduler.step()
    return optimizer


def paddle_adam(params):
    return paddle.Adam(paddle.lr.ExponentialDecay(0.1, 0.5), parameters=params, weight_decay=1e-4)


SCHEDULED = {
    "paddle.Adam": paddle_adam,
    "paddle.Momentum": lambda p: paddle.Momentum(paddle.lr.StepDecay(0.1, 2), 0.9, p, weight_decay=0.1),
    "mindspore.Adam": lambda p: mindspore.Adam(
        p, mindspore.ExponentialDecayLR(0.1, 0.5, 2), weight_decay=1e-4
    ),
    "mindspore.ASGD": lambda p: mindspore.ASGD(p, [0.1, 0.2], weight_decay=0.1),
    "mindspore.AdamWeightDecay": lambda p: mindspore.AdamWeightDecay(p, [0.1], weight_decay=0.1),
}
FRESH = {
    **SCHEDULED,
    **{case.name: case.ours for case in CASES},
    "warm-up": past_its_start,
    "a decay without the rate": sf.optim.from_rule(always_decays),
    "AdaSum": lambda params: sf.distributed.AdaSum(paddle_adam(params)),
}


@pytest.mark.parametrize("make", FRESH.values(), ids=FRESH)
def test_creating_the_state_moves_no_weight(make):
    model, params = network()
    optimizer = make(params)
    assert get_optimizer_state_dict(model, optimizer)["state"].keys() == {"0", "1"}
    assert_same(params, parameters(SHAPES))


@pytest.mark.parametrize("make", SCHEDULED.values(), ids=SCHEDULED)
def test_a_rate_of_zero_holds_against_a_schedule(make):
    optimizer = make(params := parameters(SHAPES))
    optimizer.param_groups[0]["lr"] = 0.0
    assert_same(train(optimizer, params, 1), parameters(SHAPES))


def test_a_schedule_starts_from_its_first_rate_after_the_state_is_created():
    model = torch.nn.ParameterList([weight := torch.nn.Parameter(torch.zeros(1))])
    optimizer = mindspore.Momentum([weight], [0.0, 1.0, 0.0, 0.25], 0.0)
    get_optimizer_state_dict(model, optimizer)
    for _ in range(4):
        optimizer([torch.ones(1)])
    assert weight.item() == -1.25


def own_keywords(params):
    groups = [{"params": params[:1], "state_dtype": torch.int8}, {"params": params[1:], "ema_decay": 0.5}]
    return sf.optim.AdamW(groups, lr=0.05, master_weights=True)


def adagrad(params, **keywords):
    optimizer = sf.optim.Adagrad(params[:1], lr=0.1)
    optimizer.add_param_group({"params": params[1:], **keywords})
    return optimizer


def adagrad_with_an_assigned_average(params):
    optimizer = adagrad(params)
    optimizer.ema_decay = 0.5
    return optimizer


RESUMED = {
    "own keywords": own_keywords,
    "added group": adagrad,
    "added group with an average": lambda params: adagrad(params, ema_decay=0.5),
    "assigned average": adagrad_with_an_assigned_average,
    "paddle.Adam": paddle_adam,
    "mindspore.Adam": SCHEDULED["mindspore.Adam"],
}


def advance(optimizer, params, steps):
    for step in steps:
        train(optimizer, params, [step])
        optimizer.zero_grad()
        if isinstance(optimizer, paddle.Adam):
            optimizer._scheduler.step()
    return snapshot(optimizer)


def stopped_and_new(make):
    (model, params), (other, others) = network(torch.bfloat16), network(torch.bfloat16)
    advance(optimizer := make(params), params, range(3))
    other.load_state_dict(model.state_dict())
    return (model, optimizer), (other, make(others))


def assert_go_on_alike(*runs):
    assert_same(*(advance(optimizer, list(model.parameters()), range(3, 6)) for model, optimizer in runs))


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("make", RESUMED.values(), ids=RESUMED)
def test_a_resume_is_exact(make, flatten, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    stopped, new = stopped_and_new(make)
    dcp.save(get_optimizer_state_dict(*stopped, options=options), checkpoint_id=tmp_path)
    dcp.load(state := get_optimizer_state_dict(*new, options=options), checkpoint_id=tmp_path)
    set_optimizer_state_dict(*new, state, options=options)
    assert_go_on_alike(stopped, new)


def test_a_checkpoint_of_the_first_release_needs_no_new_key(tmp_path):
    """That release saved no step keyword, and a whole tensor's master bits as int16."""
    stopped, new = stopped_and_new(own_keywords)
    saved = stopped[1].state_dict()
    for group in saved["param_groups"]:
        for name in group.keys() & {"state_dtype", "ema_decay", "stepfuse_keywords"}:
            del group[name]
        group["params"] = list(map(str, group["params"]))
    assert saved["state"][0]["master_bits"].dtype == torch.int16
    dcp.save(saved, checkpoint_id=tmp_path)
    dcp.load(state := get_optimizer_state_dict(*new), checkpoint_id=tmp_path)
    set_optimizer_state_dict(*new, state)
    assert_go_on_alike(stopped, new)


def test_a_flattened_checkpoint_may_lack_a_parameter_that_never_had_a_gradient():
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    (model, params), (other, others) = network(), network()
    train(optimizer := sf.optim.AdamW(params), params[:1], 2)
    other.load_state_dict(model.state_dict())
    saved, new = get_optimizer_state_dict(model, optimizer, options=options), sf.optim.AdamW(others)
    set_optimizer_state_dict(other, new, saved, options=options)
    assert_go_on_alike((model, optimizer), (other, new))


def test_the_helpers_are_given_the_same_layout_as_anyone():
    model = torch.nn.ParameterList(params := parameters([(40, 3)], torch.bfloat16))
    optimizer = sf.optim.AdamW([{"params": params, "state_dtype": "int8"}], master_weights=True)
    train(optimizer, params, 1)
    ours, theirs = optimizer.state_dict(), get_optimizer_state_dict(model, optimizer)
    assert_same(ours["state"][0], theirs["state"]["0"])
    assert {**ours["param_groups"][0], "params": ["0"]} == theirs["param_groups"][0]


def test_a_first_step_at_a_rate_of_zero_counts_if_it_has_gradients():
    train(optimizer := sf.optim.AdEMAMix(params := parameters(SHAPES), lr=0.0), params, 1)
    assert optimizer.param_groups[0]["step"] == 1


def test_a_file_saved_with_the_average_swapped_in_needs_a_loader_that_has_it_too(tmp_path):
    stopped, new = stopped_and_new(own_keywords)
    with stopped[1].averaged():
        dcp.save(get_optimizer_state_dict(*stopped), checkpoint_id=tmp_path)
    dcp.load(state := get_optimizer_state_dict(*new), checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match="swap_in_average"):
        set_optimizer_state_dict(*new, state)
    new[1].swap_in_average()
    dcp.load(state := get_optimizer_state_dict(*new), checkpoint_id=tmp_path)
    set_optimizer_state_dict(*new, state)
    new[1].swap_out_average()
    assert_go_on_alike(stopped, new)


def broadcast(name):
    runs = [(torch.nn.parallel.DistributedDataParallel(m), o) for m, o in stopped_and_new(RESUMED[name])]
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    saved = copy.deepcopy(get_optimizer_state_dict(*runs[0], options=options))
    options.cpu_offload, options.broadcast_from_rank0 = False, True
    set_optimizer_state_dict(*runs[1], saved if dist.get_rank() == 0 else {}, options=options)
    assert_go_on_alike(*runs)


@pytest.mark.parametrize("name", RESUMED)
def test_a_checkpoint_saved_under_ddp_is_broadcast_from_the_first_rank(name):
    processes.run(2, broadcast, name)
