"""Low-bit state at its edges: roles, outliers, state that must stay exact, and the code itself."""

import warnings

import numpy as np
import pytest
import torch
from support.optimizers import assert_same, each, parameters, random, train

import stepfuse as sf


def run(make, grads, start=None):
    """The weights after some (gradient, number of steps) pairs."""
    param = torch.zeros(len(grads[0][0])) if start is None else start.clone()
    optimizer = make([param])
    for grad, steps in grads:
        param.grad = torch.as_tensor(grad).to(param.dtype)
        for _ in range(steps):
            optimizer.step()
    return param


@sf.rule(state=("a", "b"))
def undeclared(param, grad, state, *, lr=1e-3, eps=1e-12):
    """Adam as a user might write it, with nothing to say which state is which."""
    state.b = state.b + 0.1 * (grad - state.b)
    state.a = 0.999 * state.a + 0.001 * grad**2
    return param - lr * state.b * (state.a + eps**2) ** -0.5


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("make", "first"),
    [
        (sf.optim.Adamax, 1.0),
        (lambda params, **keywords: sf.optim.Adam(params, eps=1e-12, **keywords), 1e-25),
        (lambda params, **keywords: sf.optim.SGD(params, momentum=0.9, **keywords), 1.0),
        (sf.optim.from_rule(undeclared), 1e-25),
        (sf.optim.from_rule(undeclared), 1.0),
    ],
)
def test_a_weight_whose_gradient_stops_comes_to_rest(make, first, sign):
    early, late = [([sign, sign * first], 1), ([sign, 0.0], 400)], [([sign, 0.0], 400)]
    rested, later = (
        run(lambda p: make(p, state_dtype=torch.int8), grads)[1] for grads in (early, early + late)
    )
    assert rested == later
    assert rested.item() == pytest.approx(run(make, early)[1].item(), rel=0.1, abs=1e-6)


@pytest.mark.parametrize(
    ("rule", "divisors"),
    [
        (sf.rules.adam, {"exp_avg_sq"}),
        (sf.rules.adamax, {"exp_inf"}),
        (sf.rules.adadelta, {"square_avg"}),
        (sf.rules.lamb, {"exp_avg_sq"}),
        (sf.rules.lion, set()),
        (undeclared, {"a"}),
    ],
)
def test_divisors_are_read_off_the_graph(rule, divisors):
    from stepfuse.explanation import recipe_for

    formats = recipe_for(rule, "float32", {"state_dtype": "int8"}).state
    assert {name for name, form in formats.items() if getattr(form, "is_divisor", False)} == divisors


@pytest.mark.parametrize("outlier", [2e19, -2e19, 1e30, 3e38])
@pytest.mark.parametrize("name", ["Adam", "NAdam", "RMSprop", "Adagrad", "Adadelta", "Adamax"])
def test_one_huge_gradient_spares_its_block(name, outlier):
    first = torch.tensor([outlier, 0.0, *[1.0] * 62])
    grads = [(first, 1), (first.clamp(-1, 1), 5)]
    found = run(lambda p: getattr(sf.optim, name)(p, state_dtype=torch.int8, skip_nonfinite=True), grads)
    expected = run(lambda p: getattr(torch.optim, name)(p, foreach=False), grads)
    assert found[1:].isfinite().all() and found[1] == 0
    assert (found[expected.isfinite()].abs() <= 2 * expected[expected.isfinite()].abs() + 1e-12).all()


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_gradient_that_is_not_finite_ruins_only_its_own_weight(bad):
    grads = [([bad, *[1.0] * 63], 1), ([1.0] * 64, 20)]
    found = run(lambda params: sf.optim.Adam(params, state_dtype=torch.int8), grads)
    torch.testing.assert_close(found[1:], run(torch.optim.Adam, grads)[1:], rtol=0.02, atol=0)


@sf.rule(state=("square", "mean"))
def own_centered(param, grad, state, *, lr=0.01):
    state.square = state.square + 0.01 * (grad * grad - state.square)
    state.mean = 0.99 * state.mean + 0.01 * grad
    return param - lr * grad / (sf.sqrt(state.square + -(state.mean**2)) + 1e-8)


@pytest.mark.parametrize("state_dtype", ["int8", "bfloat16"])
@pytest.mark.parametrize("route", ["Stepper", "class", "from_rule", "switched on", "own rule"])
def test_a_centered_variance_is_never_narrowed(route, state_dtype):
    results = []
    for keywords in ({"state_dtype": state_dtype}, {}):
        param = torch.zeros(256)
        if route in ("Stepper", "own rule"):
            rule, hypers = (
                (own_centered, {}) if route == "own rule" else (sf.rules.rmsprop, {"centered": True})
            )
            stepper = sf.Stepper(rule, [param], **hypers, **keywords)
            step = lambda stepper=stepper, param=param: stepper.step([param.grad])  # noqa: E731
        else:
            make = sf.optim.from_rule(sf.rules.rmsprop) if route == "from_rule" else sf.optim.RMSprop
            optimizer = make([param], centered=route != "switched on", **keywords)
            optimizer.param_groups[0]["centered"], step = True, optimizer.step
        for index in range(300):
            param.grad = 1 + 0.1 * random((256,), index)
            step()
        results.append(param)
    assert_same(*results)
    assert results[0].isfinite().all()


def anchored(**declared):
    @sf.rule(state={"anchor": sf.State(**declared)})
    def rule(param, grad, state):
        if not callable(declared.get("start")):
            state.anchor = sf.where(state.fresh("anchor"), param, state.anchor) - grad
        return 0.5 * (param + state.anchor) - grad

    return rule


@pytest.mark.parametrize("state_dtype", ["int8", "bfloat16"])
@pytest.mark.parametrize("declared", [{"start": lambda param: param}, {"exact": True}, {}], ids=list)
def test_state_that_holds_the_weights_keeps_them_still(declared, state_dtype):
    start, make = torch.randn(200), sf.optim.from_rule(anchored(**declared))
    assert_same(run(lambda p: make(p, state_dtype=state_dtype), [([0.0] * 200, 5)], start), start)


def test_exactness_can_be_declined_and_an_average_of_the_weights_has_it():
    stepper = sf.Stepper(anchored(start=lambda param: param, exact=False), [np.ones(9)], state_dtype="int8")
    stepper.step([np.ones(9)])
    assert "anchor_codes" in stepper.state[0]
    params = parameters([(70,)])
    train(optimizer := sf.optim.ASGD(params, state_dtype=torch.int8), params, 1)
    assert_same(optimizer.state[params[0]]["ax"], params[0].detach())


@each()
def test_weight_decay_does_not_keep_other_state_wide(case):
    params = parameters([(4, 70)])
    train(optimizer := case.ours(params, state_dtype=torch.int8), params, 1)
    wide = [name for name, value in optimizer.state[params[0]].items() if value.shape == (4, 70)]
    holds_weights = {"ASGD": ["ax"], "AdamWScheduleFree": ["z"], "Prodigy": ["p0"]}
    assert [name for name in wide if not name.endswith("_codes")] == holds_weights.get(case.name, [])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_new_optimizer_does_not_repeat_the_noise_of_the_last(dtype):
    replicas = [torch.ones(2000, dtype=dtype) for _ in range(2)]
    rate = 1e-4 if dtype is torch.bfloat16 else 1.25e-5
    for step in range(1000):
        if step % 10 == 0:
            optimizers = [sf.optim.SGD([param], lr=rate, stochastic_rounding=True) for param in replicas]
        grad = (1 + 0.3 * torch.randn(2000)).to(dtype)
        for param, optimizer in zip(replicas, optimizers):
            param.grad = grad
            optimizer.step()
    assert_same(*replicas)
    assert (replicas[0] == 1).float().mean() < 0.01
    assert replicas[0].float().mean().item() == pytest.approx(1 - 1000 * rate, abs=20 * rate)


def decoded(codes, scales):
    """The 8-bit code, from the table in compiler/quantize.py."""
    values = np.zeros(codes.shape)
    for (row, column), code in np.ndenumerate(codes):
        scale = float(scales[row, column // 64])
        if scale >= 0:
            values[row, column] = scale * (int(code) % 256 / 255) ** 4
        else:
            values[row, column] = np.inf if code == -128 else -scale * np.sign(code) * (int(code) / 127) ** 2
    return values


def test_the_code_is_as_documented():
    remember = sf.rule(state=("last",))(lambda param, grad, state: setattr(state, "last", grad) or param)
    values = np.random.default_rng(0).normal(size=(4, 128)).astype(np.float32) * [[1], [1e-9], [1e9], [1]]
    values[1], values[3, 70] = abs(values[1]), np.inf
    weights = np.zeros((4, 128), np.float32)
    narrow, wide = (
        sf.Stepper(remember, [weights], state_dtype="int8"),
        sf.Stepper(remember, [weights], state_dtype=None),
    )
    narrow.step([values])
    wide.load_state_dict(narrow.state_dict())
    found = decoded(narrow.state[0]["last_codes"], narrow.state[0]["last_scales"])
    np.testing.assert_allclose(wide.state[0]["last"], found, rtol=1e-6)
    finite = np.where(np.isfinite(values), values, 0).reshape(4, 2, 64)
    assert found[3, 70] == np.inf
    found[3, 70] = 0
    assert (abs(found.reshape(4, 2, 64) - finite) <= 0.016 * abs(finite).max(-1, keepdims=True)).all()


@pytest.mark.parametrize(
    ("name", "keywords", "count"),
    [
        ("Adam", {"stochastic_rounding": False}, 1),
        ("RMSprop", {"stochastic_rounding": False}, 1),
        ("Adam", {}, 0),
        ("Adam", {"master_weights": True}, 0),
        ("SGD", {"momentum": 0.9, "stochastic_rounding": False}, 0),
    ],
)
def test_dividing_by_float16_state_warns_once(name, keywords, count):
    params = parameters([(3,), (4,)], torch.float16)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(getattr(sf.optim, name)(params, **keywords), params, 3)
    assert ["state_dtype" in str(warning.message) for warning in caught] == [True] * count
