"""What is kept between steps never changes a result: a warm optimizer is as good as a fresh one."""

import copy
import random as python_random

import pytest
import torch
from support.optimizers import BY_NAME, assert_near, assert_same, each, parameters, random, set_grads, train

import stepfuse as sf
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.runtime import batches
from stepfuse.step import plan
from stepfuse.step.request import StepOptions
from stepfuse.step.updater import Updater

SHAPES = [(5, 70), (5, 70), (3, 64), (2, 3, 4), (5, 70)]
STORAGE = [
    {},
    {"state_dtype": torch.int8},
    {"state_dtype": torch.bfloat16},
    {"stochastic_rounding": True},
    {"master_weights": True},
    {"ema_decay": 0.5},
]


def relaid(tensor, generator):
    """The same numbers at another address, perhaps transposed in memory or with gaps."""
    kind = generator.choice(["clone", "transposed", "gaps"]) if tensor.ndim > 1 else "clone"
    if kind == "transposed":
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)
    return tensor.clone() if kind == "clone" else torch.stack([tensor, tensor], -1)[..., 0]


def edit(optimizer, params, generator):
    param, group = generator.choice(params), generator.choice(optimizer.param_groups)
    state = optimizer.state.get(param, {})
    action = generator.randrange(9)
    if action == 0:
        param.data = relaid(param.data, generator)
    elif action == 1 and state:
        name = generator.choice(sorted(state))
        state[name] = relaid(state[name], generator)
    elif action == 2:
        optimizer.state.pop(param, None)
    elif action == 3:
        group["weight_decay"] = generator.choice([0.0, 0.1, 0.3])
    elif action == 4:
        for name in ("state_dtype", "stochastic_rounding", "master_weights", "ema_decay"):
            group.pop(name, None)
        group.update(generator.choice(STORAGE))
    elif action == 5:
        optimizer.max_grad_norm = generator.choice([None, 1.0])
    elif action == 6:
        param.grad, param.data = None, param.data.to(generator.choice([torch.float32, torch.bfloat16]))
    elif action == 7:
        group["params"].reverse()
    else:
        optimizer.loss_scale = generator.choice([1.0, 4.0])


def arrays(optimizer):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return [{"param": param.detach(), **optimizer.state.get(param, {})} for param in params]


@pytest.mark.filterwarnings("ignore:Low-bit state is used on")
@pytest.mark.parametrize("seed", range(8))
def test_random_edits_between_steps(seed):
    generator = python_random.Random(seed)
    params = parameters(SHAPES, torch.bfloat16)
    case = BY_NAME[["AdamW", "SGD", "LAMB", "RowwiseAdagrad"][seed % 4]]
    warm = case.ours([{"params": params[:2]}, {"params": params[2:]}])
    for step in range(14):
        for _ in range(generator.randrange(3)):
            edit(warm, params, generator)
        set_grads(params, step)
        for param in params:
            param.grad = None if generator.random() < 0.15 else relaid(param.grad, generator)
        fresh = copy.deepcopy(warm)
        for ours, theirs in zip(warm.param_groups, fresh.param_groups):
            for param, twin in zip(ours["params"], theirs["params"]):
                twin.data = torch.empty_strided(param.shape, param.stride(), dtype=param.dtype).copy_(
                    param.data
                )
                twin.grad = param.grad
        warm.step()
        batches.shared_jobs.cache_clear()
        fresh.step()
        assert_same(arrays(warm), arrays(fresh))


def test_tensors_of_one_layout_keep_their_own_constants():
    """One job serves both, but each has its own position, and so its own noise."""
    results = []
    for turns in ([(0, 1)], [(0,), (1,)]):
        params = [torch.ones(500, dtype=torch.bfloat16) for _ in range(2)]
        optimizer = sf.optim.SGD(params, lr=2**-9, stochastic_rounding=True)
        for turn in turns:
            for position, param in enumerate(params):
                param.grad = torch.ones_like(param) if position in turn else None
            optimizer.step()
        results.append(params)
    assert_same(*results)
    assert not torch.equal(*results[0])


def test_a_groups_storage_may_change_while_its_state_does_not():
    param = torch.ones(4000, dtype=torch.bfloat16)
    optimizer = sf.optim.Lion([param], lr=2**-10, state_dtype=torch.float32, stochastic_rounding=False)
    param.grad = torch.ones_like(param)
    for _ in range(3):
        optimizer.step()
    assert (param == 1).all()
    optimizer.param_groups[0]["stochastic_rounding"] = True
    optimizer.step()
    assert (param < 1).float().mean().item() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("how", ["joins late", "is rebound", "shares state"])
def test_overlap_that_appears_later_is_found(how):
    params = parameters([(8,), (8,)])
    if how == "joins late":
        params[1].data = params[0].data
    optimizer = sf.optim.Adam(params)
    train(optimizer, params[:1] if how == "joins late" else params, 3)
    if how == "is rebound":
        params[1].data = params[0].data
    elif how == "shares state":
        optimizer.state[params[1]]["exp_avg"] = optimizer.state[params[0]]["exp_avg"]
    before = params[0].detach().clone()
    with pytest.raises(ValueError, match="share memory"):
        train(optimizer, params, 1)
    assert_same(params[0].detach(), before)


def test_strided_scales_are_read_by_their_strides():
    results = []
    for strided in (False, True):
        params = parameters([(4, 192)])
        train(optimizer := sf.optim.Adam(params, state_dtype=torch.int8), params, 3)
        if strided:
            state = optimizer.state[params[0]]
            state["exp_avg_scales"] = state["exp_avg_scales"].T.contiguous().T
        results.append(train(optimizer, params, range(3, 6)))
    assert_same(*results)


@each()
def test_zero_gradients(case):
    results = []
    for make, dtype in ((case.ours, torch.float32), (case.oracle, torch.float64)):
        params = parameters(case.shapes, dtype)
        optimizer = make(params)
        for step in range(4):
            set_grads(params, step)
            params[0].grad[0] = 0
            for param in params if step != 2 else ():
                param.grad.zero_()
            optimizer.step()
        results.append(params)
    torch.testing.assert_close(
        *results, rtol=2e-5, atol=2e-3 if case.name == "Muon" else 2e-6, check_dtype=False
    )


def test_adafactor_floors_the_mean_of_its_rows():
    results = []
    for module in (sf.optim, torch.optim):
        params = parameters([(4, 6)])
        optimizer = module.Adafactor(params, lr=0.1, eps=(1e-2, 1e-3), d=1e3)
        params[0].grad = random((4, 6), 1) * 0.05
        optimizer.step()
        results.append(params)
    assert_near(*results)


@pytest.fixture
def counts(monkeypatch):
    """How many jobs have been built, and how many parameters have gone through the full checks."""
    found = {"jobs": 0, "bindings": 0}

    def counting(name, function):
        def counted(*args, **kwargs):
            found[name] += 1
            return function(*args, **kwargs)

        return counted

    monkeypatch.setattr(batches.Batch, "build", counting("jobs", batches.Batch.build))
    monkeypatch.setattr(plan, "Binding", counting("bindings", plan.Binding))
    return found


@each()
@pytest.mark.parametrize("offload", [None, "cpu"])
def test_a_warm_step_builds_and_checks_nothing(case, offload, counts):
    params = parameters(case.shapes)
    optimizer = case.ours(params, max_grad_norm=1.0, offload=offload)
    train(optimizer, params, 5 if case.name == "SOAP" else 2)  # past its first refresh
    counts.update(jobs=0, bindings=0)
    params[0].data = params[0].data.clone()
    train(optimizer, params, 2)
    assert counts == {"jobs": 0, "bindings": 0}


def test_a_change_checks_only_what_it_touches(counts):
    params = parameters([(4, 3)] * 20)
    optimizer = sf.optim.AdamW([{"params": params[:2]}, {"params": params[2:]}])
    train(optimizer, params, 2)
    counts.update(bindings=0)
    params[7].data = params[7].data.T.contiguous().T
    optimizer.param_groups[0]["weight_decay"] = 0.0
    train(optimizer, params, 1)
    optimizer.param_groups[0]["weight_decay"] = 0.1
    train(optimizer, params[:15], 1)
    assert counts["bindings"] == 5


def test_applying_one_parameter_at_a_time_gives_the_steps_bits():
    results = []
    for parts in ([[0, 1, 3]], [[3], [0], [1]]):
        params = parameters(SHAPES[:4], torch.bfloat16)
        keywords = sf.optim.LAMB(params, stochastic_rounding=True, ema_decay=0.5)._keywords
        groups = [keywords.group(sf.rules.lamb, params, sf.rules.lamb._complete({"lr": 0.1}))]
        states, updater = [{} for _ in params], Updater(TORCH)
        for step in range(3):
            set_grads(params, step)
            updater.begin(groups, states, states.__setitem__, StepOptions())
            for positions in parts if step else [[0, 1, 2, 3]]:
                updater.apply(positions, [params[position].grad for position in positions])
            updater.end()
        results.append((params, states))
    assert_same(*results)


@pytest.mark.parametrize("keywords", [{}, {"skip_nonfinite": True}, {"offload": "cpu"}], ids=list)
def test_the_average_follows_a_weight_that_has_no_gradient(keywords):
    resting, busy = params = [torch.zeros(3), torch.zeros(3)]
    optimizer = sf.optim.SGD(params, lr=1.0, momentum=1e-9, ema_decay=0.9, ema_warmup=False, **keywords)
    resting.grad = -torch.ones(3)
    optimizer.step()
    resting.grad, version = None, resting._version
    for step in range(20):
        busy.grad = None if step < 5 else torch.full((3,), torch.inf if step >= 15 else 1.0)
        optimizer.step()
    taken = 16 if keywords.get("skip_nonfinite") else 21
    assert_near(optimizer.state[resting]["sf_ema"], torch.full((3,), 1 - 0.9**taken))
    assert resting._version == version and optimizer.state[resting]["momentum_buffer"].tolist() == [-1] * 3


def test_plans_for_ever_new_sets_of_gradients_are_bounded():
    params, generator = [torch.zeros(2) for _ in range(8)], python_random.Random(0)
    optimizer, counts = sf.optim.SGD(params, lr=1.0), torch.zeros(8)
    for _ in range(120):
        for position, param in enumerate(params):
            param.grad = torch.ones(2) if generator.random() < 0.6 else None
            counts[position] += param.grad is not None
        optimizer.step()
    assert_same(-torch.stack(params)[:, 0], counts)
    assert len(set(optimizer._updater._planner._plans.values())) < 25
