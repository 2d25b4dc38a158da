"""Writing rules: tracing, guards, declared state, the limit on size, notebooks and the errors on the way."""

import itertools
import math
import subprocess
import sys

import numpy as np
import pytest
import torch

import stepfuse as sf


def run(rule, steps, start=(1.0, -2.0, 3.0), **hypers):
    param = np.array(start)
    stepper = sf.Stepper(rule, [param], **hypers)
    for step in range(steps):
        stepper.step([np.array([0.5, 1.5, -1.0]) * (step + 1)])
    return param, stepper


def test_a_schedule_traces_again_only_when_a_branch_flips():
    traces = []

    @sf.rule
    def rule(param, grad, state, *, lr, decay):
        traces.append(1)
        return param * (1 - decay) - lr if decay > 0 else param + lr

    param = np.zeros(1)
    stepper = sf.Stepper(rule, [param], lr=1.0, decay=0.0)
    for lr, decay in ((1, 0), (3.0, 0.0), (1.0, 0.5), (np.array([0.25]), np.float32(0.75)), (5.0, 0.0)):
        stepper.step([np.zeros(1)], lr=lr, decay=decay)
    assert len(traces) == 2 and param[0] == 5.0


def test_a_branch_on_the_step_is_taken_per_tensor():
    @sf.rule(state=("seen",))
    def rule(param, grad, state, *, warmup=2):
        if state.step <= warmup:
            return param + (10 if state.step == 1 else 1)
        if state.step % 2 == 0:
            state.seen = state.seen + 1
        return param + max(100, 25 * state.step)

    often, rarely = np.zeros(2), np.zeros(2)
    stepper = sf.Stepper(rule, [often, rarely])
    for step in range(6):
        stepper.step([np.zeros(2), np.zeros(2) if step > 3 else None])
    assert (often[0], rarely[0]) == (10 + 1 + 100 + 100 + 125 + 150, 11)
    assert [state["seen"][0] for state in stepper.state] == [2, 0]


def test_flags_strings_none_and_loop_counts_pick_the_kernel():
    @sf.rule
    def rule(param, grad, state, *, mode="add", bound=None, repeats=1):
        for _ in range(repeats):
            param = param + 1 if mode == "add" else param * 2
        return param if bound is None else sf.clip(param, max=bound)

    param, stepper = run(rule, 1, repeats=2)
    stepper.step([param.copy()], mode="double", repeats=3, bound=30.0)
    assert param.tolist() == [24, 0, 30]


def test_start_values_scalars_and_freshness():
    declared = {
        "anchor": sf.State(lambda param, lr: lr * param),
        "size": sf.State(lambda param: sf.norm(param), scalar=True),
        "first": sf.State(),
    }

    @sf.rule(state=declared)
    def rule(param, grad, state, *, lr):
        state.first = grad if state.fresh("first") else state.first
        state.size = 2 * state.size
        return param + state.anchor + state.first

    param, stepper = run(rule, 3, lr=2.0)
    assert param.tolist() == [1 + 6 + 1.5, -2 - 12 + 4.5, 3 + 18 - 3]
    assert stepper.state[0]["size"] == pytest.approx(8 * math.sqrt(14))


def test_unused_state_is_never_allocated():
    assert run(sf.rules.adam, 1)[1].state[0].keys() == {"step", "exp_avg", "exp_avg_sq"}
    assert run(sf.rules.sgd, 1)[1].state[0] == {}


def test_nested_reductions_see_the_state_before_the_step():
    @sf.rule(state=("total",))
    def rule(param, grad, state):
        state.total = state.total + grad
        centered = state.total - sf.mean(state.total)
        return param - centered / sf.max(sf.abs(centered)) + sf.sum(param > 0)

    expected = np.array([1.0, -2.0, 3.0])
    for _ in range(3):
        expected = expected - np.array([1, 7, -8]) / 8 + (expected > 0).sum()
    np.testing.assert_allclose(run(rule, 3)[0], expected, rtol=1e-14)
    assert "3 passes" in sf.explain(rule)


def test_scalars_are_computed_in_float64():
    @sf.rule
    def rule(param, grad, state, *, tiny=1e-12):
        return param * (((1 + tiny) - 1) / tiny)

    param = np.ones(1, np.float32)
    sf.Stepper(rule, [param]).step([param.copy()])
    assert param[0] == np.float32(((1 + 1e-12) - 1) / 1e-12)


def endless(param, grad, state):
    count = 0
    while count < state.step:
        count += 1
    return param


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda p, g, s: p if g > 0 else -p, TypeError, "sf.where"),
        (lambda p, g, s: p if sf.norm(g) > 0 else -p, TypeError, "sf.where"),
        (lambda p, g, s: max(p, g), TypeError, "sf.maximum"),
        (lambda p, g, s: p * math.sqrt(s.step), TypeError, "sf.sqrt"),
        (lambda p, g, s: p.sqrt(), AttributeError, "sf.sqrt"),
        (lambda p, g, s: p * np.ones(3), TypeError, "as an argument"),
        (lambda p, g, s: p + s.momentum, AttributeError, "state.momentum is not declared"),
        (lambda p, g, s: setattr(s, "typo", g), AttributeError, "state.typo is not declared"),
        (lambda p, g, s: setattr(s, "step", 1), AttributeError, "counted for you"),
        (lambda p, g, s: setattr(s, "scale", g), TypeError, "one number per tensor"),
        (lambda p, g, s: None, TypeError, "returns the parameter's new value"),
        (lambda p, g: p, TypeError, "signature"),
        (lambda p, g, s, *, lr: p, TypeError, "no default for 'lr'"),
        (endless, TypeError, "loops"),
    ],
)
def test_mistakes_in_a_rule_name_the_remedy(function, error, message):
    with pytest.raises(error, match=message):
        run(sf.rule(state={"scale": sf.State(scalar=True)})(function), 1)


@pytest.mark.parametrize("name", ["step", "sf_ema", "m_codes", "two words"])
def test_reserved_state_names_are_refused(name):
    with pytest.raises(ValueError, match=name):
        sf.rule(state=("m", name))(lambda param, grad, state: param)


@pytest.mark.parametrize(
    ("rule", "options", "summary"),
    [
        (sf.rules.adamw, {}, "1 pass, 28 bytes"),
        (sf.rules.sgd, {"momentum": 0.9}, "1 pass, 20 bytes"),
        (sf.rules.lars, {}, "2 passes, 28 bytes"),
        (sf.rules.lamb, {}, "2 passes, 44 bytes"),
        (
            sf.rules.adamw,
            {"dtype": "bfloat16", "master_weights": True, "max_grad_norm": 1.0},
            "2 passes, 28 bytes",
        ),
    ],
)
def test_explain_counts_passes_and_bytes(rule, options, summary):
    text = sf.explain(rule, **options)
    assert summary in text.splitlines()[0] and "define i64 @body0" in text


def repeated(body, turns):
    def function(x):
        for _ in turns():
            x = body(x)
        return x

    return function


def as_rule(function):
    weight = np.ones(4)
    sf.Stepper(sf.rule(lambda param, grad, state: function(grad)), [weight]).step([np.zeros(4)])
    return weight


@pytest.mark.parametrize(
    ("body", "count"), [(lambda x: x + 1, 10_001), (sf.tanh, 501), (lambda x: x - sf.sum(x), 120)]
)
@pytest.mark.parametrize("trace", [as_rule, lambda function: sf.nn.pointwise(function)(torch.ones(4))])
def test_a_function_past_the_limit_is_refused(body, count, trace):
    with pytest.raises(ValueError, match="10,000 operations"):
        trace(repeated(body, lambda: range(count)))


def test_an_endless_loop_is_refused():
    with pytest.raises(ValueError, match="check their bounds"):
        as_rule(repeated(lambda x: -x, itertools.count))


def test_a_long_function_within_the_limit_runs():
    assert as_rule(repeated(lambda x: x + 1, lambda: range(1500))).tolist() == [1500] * 4


NOTEBOOK = """
import copy, pickle, sys, cloudpickle, torch, stepfuse as sf

def helper(x):
    return 2 * x

@sf.rule(state={"anchor": sf.State(start=lambda param: param)}, evaluation=lambda state: state.anchor)
def inner(param, grad, state, *, lr=0.25):
    return param - lr * helper(grad) + 0 * state.anchor

weight = torch.ones(2, requires_grad=True)
weight.grad = torch.ones(2)
Optimizer = sf.optim.from_rule(inner)
optimizer = Optimizer([weight], max_grad_norm=100.0)
optimizer.step()
assert pickle.loads(pickle.dumps(inner)) is inner and copy.deepcopy(inner) is inner
assert type(pickle.loads(pickle.dumps(optimizer))) is Optimizer
sys.stdout.buffer.write(cloudpickle.dumps((inner, Optimizer, optimizer)))
"""


def test_a_notebooks_rule_reaches_another_process():
    cloudpickle = pytest.importorskip("cloudpickle")
    sent = subprocess.run([sys.executable, "-c", NOTEBOOK], capture_output=True, check=True).stdout
    rule, kind, optimizer = cloudpickle.loads(sent)
    (weight,) = optimizer.param_groups[0]["params"]
    for stepping in (optimizer, kind([weight]), sf.optim.from_rule(rule)([weight])):
        weight.grad = torch.ones(2)
        stepping.step()
    assert weight.tolist() == [-1, -1] and optimizer.max_grad_norm == 100
    optimizer.eval()
    assert weight.tolist() == [1, 1]
