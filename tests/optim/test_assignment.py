"""Every step keyword can be read, and assigning one works or raises."""

import numpy as np
import pytest
import torch
from support.optimizers import ADAMW, assert_same, parameters, snapshot, train

import stepfuse as sf
from stepfuse.compat import mindspore, paddle
from stepfuse.step.keywords import NAMES, Keywords

ASSIGNABLE = {
    "max_grad_norm": 0.5,
    "max_tensor_norm": 0.5,
    "skip_nonfinite": True,
    "loss_scale": 4.0,
    "ema_decay": 0.5,
}
FIXED = {
    "master_weights": True,
    "stochastic_rounding": False,
    "state_dtype": "int8",
    "lazy": True,
    "offload": "cpu",
    "norm_group": object(),
    "ema_warmup": False,
}
MAKERS = {
    "AdamW": ADAMW.ours,
    "from_rule": sf.optim.from_rule(sf.rules.sgd),
    "paddle": lambda params, **keywords: paddle.Momentum(0.1, parameters=params, **keywords),
    "mindspore": lambda params, **keywords: mindspore.Momentum(params, 0.1, 0.5, **keywords),
    "AdaSum": lambda params, **keywords: sf.distributed.AdaSum(ADAMW.ours(params, **keywords)),
}
ALL = {**MAKERS, "Stepper": lambda params, **keywords: sf.Stepper(sf.rules.sgd, params, **keywords)}


def defaults_of(make):
    is_ported = make in (MAKERS["paddle"], MAKERS["mindspore"])
    return Keywords(stochastic_rounding=not is_ported)


@pytest.mark.parametrize("make", ALL.values(), ids=ALL)
def test_every_keyword_can_be_read(make):
    assert {*ASSIGNABLE, *FIXED, "in_backward", "offload_dir", "grad_dtype"} == set(NAMES)
    for name, value in {**ASSIGNABLE, **FIXED}.items():
        assert getattr(make(parameters([(2,)])), name) == getattr(defaults_of(make), name)
        assert getattr(make(parameters([(2,)]), **{name: value}), name) == value


@pytest.mark.parametrize("name", ASSIGNABLE)
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_an_assigned_keyword_acts_as_a_constructed_one(make, name):
    results = []
    for keywords in ({}, {name: ASSIGNABLE[name]}):
        params = parameters([(5, 3)])
        optimizer = make(params, **keywords)
        if not keywords:
            setattr(optimizer, name, ASSIGNABLE[name])
        train(optimizer, params, 3)
        params[0].grad[0, 0] = torch.nan
        optimizer.step()
        results.append(snapshot(optimizer))
    assert_same(*results)


def test_keywords_change_a_warm_stepper():
    weight = np.zeros(1)
    stepper = sf.Stepper(sf.rules.sgd, [weight], lr=1.0)
    for _ in range(2):
        stepper.step([np.ones(1)])
    stepper.skip_nonfinite = True
    stepper.step([np.full(1, np.nan)])
    stepper.loss_scale = 4.0
    stepper.step([np.ones(1)])
    stepper.max_grad_norm = 0.5
    stepper.step([np.full(1, 40.0)])
    assert weight[0] == pytest.approx(-2.75)
    with pytest.raises(AttributeError, match=r"hypers\['lr'\]"):
        stepper.lr = 0.5


def test_the_average_follows_a_decay_that_is_assigned_between_steps():
    param = torch.zeros(1)
    optimizer, param.grad = sf.optim.SGD([param], lr=1.0, ema_decay=0.5, ema_warmup=False), torch.ones(1)
    optimizer.step()
    optimizer.ema_decay = 0.75
    optimizer.step()
    assert optimizer.state[param]["sf_ema"].item() == 0.75 * -0.5 + 0.25 * -2


@pytest.mark.parametrize("make", ALL.values(), ids=ALL)
def test_other_keywords_and_bad_values_are_refused(make):
    optimizer = make(parameters([(2,)]))
    for name, value in FIXED.items():
        with pytest.raises(AttributeError, match=f"{name}=.*new optimizer"):
            setattr(optimizer, name, not getattr(optimizer, name) if isinstance(value, bool) else value)
    with pytest.raises(ValueError, match="max_grad_norm=-1"):
        optimizer.max_grad_norm = -1
    with pytest.raises(TypeError, match="skip_nonfinite='yes'"):
        optimizer.skip_nonfinite = "yes"
    assert [getattr(optimizer, name) for name in NAMES] == [
        getattr(defaults_of(make), name) for name in NAMES
    ]


@sf.rule
def own_clip(param, grad, state, *, max_grad_norm=1.0):
    return param - sf.clip(grad, -max_grad_norm, max_grad_norm)


@pytest.mark.parametrize(
    ("make", "name", "error", "message"),
    [
        (lambda p: sf.optim.SGD(p, differentiable=True), "max_grad_norm", ValueError, "differentiable"),
        (lambda p: sf.optim.SparseAdam(p), "ema_decay", ValueError, "lazy"),
        (lambda p: sf.optim.SGD([{"params": p, "lazy": True}]), "ema_decay", ValueError, "lazy"),
        (lambda p: sf.optim.SGD(sf.nn.HashEmbedding(2).parameters()), "ema_decay", ValueError, "table"),
        (lambda p: sf.optim.SGD([{"params": p, "ema_decay": 0.9}]), "ema_decay", AttributeError, "group"),
        (lambda p: sf.optim.from_rule(own_clip)(p), "max_grad_norm", AttributeError, "hyper-parameter"),
    ],
)
def test_an_assignment_that_could_not_take_effect_changes_nothing(make, name, error, message):
    optimizer = make(parameters([(2,)]))
    with pytest.raises(error, match=message):
        setattr(optimizer, name, 0.5)
    assert getattr(optimizer, name) is None


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo cannot set an optimizer's attributes")
def test_an_assignment_inside_a_compiled_function_applies_to_that_step():
    param = torch.zeros(1)
    optimizer, param.grad = sf.optim.SGD([param], lr=1.0), torch.full((1,), 10.0)

    @torch.compile(backend="aot_eager")
    def step():
        optimizer.loss_scale = optimizer.loss_scale * 2
        optimizer.step()

    step(), step()
    assert param.item() == -7.5
