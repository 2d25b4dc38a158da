"""4-bit state: which state gets it, its codes, how it trains, and its saved forms."""

import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from support import gallery
from support.optimizers import assert_same, parameters, random, through_a_file, train

import stepfuse as sf
from stepfuse.explanation import recipe_for

DATA = Path(__file__).parents[1] / "data"
SAVED_RULES = {"AdamW": {}, "Adam": {"amsgrad": True}, "Lion": {}, "Adamax": {}}
MOMENTS = {"exp_avg", "exp_avg_sq"}


@sf.rule(state=("a", "b"))
def own_adam(param, grad, state, *, lr=1e-3):
    grad = grad + 0.1 * param
    state.b = state.b + 0.1 * (grad - state.b)
    state.a = sf.lerp(state.a, grad**2, 0.001)
    return param - lr * state.b * sf.rsqrt(state.a + 1e-16)


@sf.rule(state={"a": sf.State(exact=True), "b": sf.State()})
def exact_divisor(param, grad, state):
    return own_adam(param, grad, state)


@sf.rule(state=("a", "b"))
def with_a_total(param, grad, state):
    return own_adam(param, grad, state, lr=1 / sf.total(grad * grad))


@pytest.mark.parametrize(
    ("rule", "options", "narrow"),
    [
        (sf.rules.adamw, {}, MOMENTS),
        (sf.rules.adam, {"weight_decay": 0.1, "maximize": True}, MOMENTS),
        (sf.rules.lamb, {}, MOMENTS),
        (own_adam, {}, {"a", "b"}),
        (gallery.rule("lookahead"), {}, MOMENTS),
        (sf.rules.rmsprop, {}, {"square_avg"}),
        (sf.rules.adamax, {}, set()),  # no root softens its divisor's errors
        (sf.rules.ademamix, {}, {"exp_avg_sq"}),  # one moment is slow
        (gallery.rule("adabelief"), {}, {"s"}),  # its moment feeds its divisor
        (sf.rules.adamw, {"amsgrad": True}, set()),  # a maximum would collect the errors
        (sf.rules.adagrad, {}, set()),  # errors in a sum never fade
        (sf.rules.lion, {}, set()),
        (sf.rules.sgd, {"momentum": 0.9}, set()),
        (sf.rules.prodigy, {}, set()),
        (gallery.rule("normuon"), {}, set()),
        (exact_divisor, {}, set()),
        (with_a_total, {}, set()),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_graph_decides_which_state_takes_four_bits(rule, options, narrow):
    formats = recipe_for(rule, "float32", {**options, "state_dtype": "int4"}).state
    assert {name for name, form in formats.items() if form.dtype == "int4"} == narrow


def stepped(grads, state_dtype="int4", **options):
    """AdamW after some gradients, and its weights."""
    param = torch.zeros_like(grads[0])
    optimizer = sf.optim.AdamW([param], weight_decay=0, state_dtype=state_dtype, **options)
    for param.grad in grads:
        optimizer.step()
    return optimizer, param


def test_the_codes_are_as_documented():
    grad = random((3, 128), 0) * torch.tensor([[1.0], [1e-9], [1e9]])
    grad[0, 7], grad[2, 70] = 0, 1e30
    optimizer, param = stepped([grad])
    held = {name: value.numpy() for name, value in optimizer.state[param].items()}
    moment, square = (
        np.concatenate([held[key] & 15, held[key] >> 4 & 15], -1).astype(np.int64)
        for key in ("exp_avg_nibbles", "exp_avg_sq_nibbles")
    )
    word = held["exp_avg_sq_scales"].view(np.int32)[..., None].astype(np.int64)
    level = (word & 0x7FFF8000) + (square - 1) * 4096 * (word >> 3 & 0xFFF)
    unit = ((level + 0x3F800000) // 2).astype(np.int32).view(np.float32)
    squares = np.where(square == 0, 0, level).astype(np.int32).view(np.float32)
    squares[(word & 7 == 0b101) & (square == 15)] = np.inf
    moments = held["exp_avg_scales"][..., None] * np.where(moment > 7, moment - 16, moment) / 7 * unit

    assert (word & 3 == 1).all() and (held["exp_avg_scales"].view(np.int32) & 3 == 3).all()
    found = optimizer.state_of(param)
    np.testing.assert_array_equal(found["exp_avg_sq"], squares.reshape(3, 128))
    np.testing.assert_allclose(found["exp_avg"], moments.reshape(3, 128), rtol=1e-6)
    assert found["exp_avg_sq"][0, 7] == 0 and found["exp_avg_sq"][2, 70] == math.inf
    usual = (grad != 0) & (grad < 1e30)
    ratio = (found["exp_avg_sq"] / (0.001 * grad**2))[usual]
    assert ratio.min() > 1 / 4 and ratio.max() < 4
    quotient = (found["exp_avg"] / found["exp_avg_sq"].sqrt())[usual]
    torch.testing.assert_close(quotient, 0.1 / 0.001**0.5 * grad[usual].sign(), rtol=0.2, atol=0)


def test_the_quotient_and_the_root_of_the_divisor_are_right_on_average():
    sizes = torch.tensor([1.0, -0.3, 0.55, 0.0012, 0.021, -0.07, 0.11, 0.9])
    optimizer, param = stepped([sizes.repeat(8 * 1001)])
    found = {name: value.reshape(-1, 8) for name, value in optimizer.state_of(param).items() if value.ndim}
    quotient = found["exp_avg"] / found["exp_avg_sq"].sqrt()
    torch.testing.assert_close(quotient.mean(0), 0.1 / 0.001**0.5 * sizes.sign(), rtol=0.06, atol=0)
    torch.testing.assert_close(found["exp_avg_sq"].sqrt().mean(0), 0.001**0.5 * abs(sizes), rtol=0.02, atol=0)


@pytest.mark.parametrize("beta", [0.999, 0.9999])
def test_a_slow_divisor_decays_at_its_own_rate(beta):
    first = torch.logspace(0, -1, 64).repeat(64)
    optimizer, param = stepped([first, *[torch.zeros_like(first)] * 700], betas=(0.9, beta))
    ratio = optimizer.state_of(param)["exp_avg_sq"] / ((1 - beta) * first**2)
    assert ratio.sqrt().mean().item() == pytest.approx(beta**350, rel=0.02)


@pytest.mark.parametrize("bad", [math.inf, math.nan, -1e30, 3e38])
def test_a_wild_gradient_spoils_only_its_own_weight(bad):
    grads = [torch.ones(64) for _ in range(20)]
    grads[2][0] = bad
    found, expected = (stepped(grads, state_dtype)[1] for state_dtype in ("int4", None))
    torch.testing.assert_close(found[1:], expected[1:], rtol=0.1, atol=0)
    torch.testing.assert_close(found[0], expected[0], rtol=0.1, atol=0, equal_nan=True)


@pytest.mark.parametrize("rule", [sf.rules.adamw, sf.rules.nadam], ids=lambda r: r.__name__)
def test_one_large_input_does_not_stop_its_neighbours_from_learning(rule):
    def error(state_dtype):
        generator = np.random.default_rng(0)
        goal, weight = generator.standard_normal((16, 64), np.float32), np.zeros((16, 64), np.float32)
        stepper = sf.Stepper(rule, [weight], weight_decay=0, state_dtype=state_dtype)
        inputs = np.float32([30] + [1] * 63) * generator.standard_normal((4096, 64), np.float32)
        for step in range(1000):
            batch = inputs[generator.integers(4096, size=64)]
            stepper.hypers["lr"] = 0.02 * (1 + math.cos(math.pi * step / 1000))
            stepper.step([(weight - goal) @ batch.T @ batch / 512])
        return np.linalg.norm(weight - goal) / np.linalg.norm(goal)

    assert error("int4") < error(None) + 0.01


@pytest.mark.parametrize("smallest", [-1, -3, -8])
def test_no_step_is_four_times_the_rate(smallest):
    generator, weight = np.random.default_rng(0), np.zeros((64, 64), np.float32)
    stepper = sf.Stepper(sf.rules.adamw, [weight], lr=1.0, weight_decay=0, state_dtype="int4")
    for _ in range(800):
        weight[:] = 0
        stepper.step(
            [np.logspace(0, smallest, 64, dtype=np.float32) * generator.standard_normal((64, 64), "f")]
        )
        assert abs(weight).max() < 4


@pytest.mark.parametrize("name", SAVED_RULES)
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("state_dtype", ["int4", None])
def test_a_saved_file_loads_exactly_and_goes_on(name, version, state_dtype):
    saved = torch.load(DATA / f"int4-format-{version}.pt")[name]
    params = [saved["weight"].clone() for _ in range(2)]
    optimizer = getattr(sf.optim, name)(params[:1], state_dtype=state_dtype, **SAVED_RULES[name])
    optimizer.load_state_dict(saved["optimizer"])
    assert_same(optimizer.state_of(params[0]), saved["decoded"])

    wide = getattr(sf.optim, name)(params[1:], **SAVED_RULES[name])
    wide.state[params[1]] = saved["decoded"]
    for param, own in zip(params, (optimizer, wide)):
        param.grad = random((2, 70), 0) * torch.logspace(0, -2, 70)
        own.step()
    moves = [(param - saved["weight"])[0] for param in params]
    assert (moves[0] - moves[1]).norm() <= 0.1 * moves[1].norm()


def test_a_pickle_with_the_older_code_opens():
    optimizer = pickle.loads((DATA / "pickles_v2" / "int4.pkl").read_bytes())
    (param,) = optimizer.param_groups[0]["params"]
    assert_same(optimizer.state_of(param), torch.load(DATA / "int4-format-2.pt")["AdamW"]["decoded"])


@pytest.mark.parametrize(("before", "after"), [(None, "int4"), ("int8", "int4"), ("int4", "int8")])
def test_the_moments_keep_their_quotient_across_a_change_of_width(before, after):
    optimizer, param = stepped(
        [random((4, 70), step) * torch.logspace(0, -1, 70) for step in range(3)], before
    )
    other = sf.optim.AdamW([param], state_dtype=after)
    other.load_state_dict(through_a_file(optimizer.state_dict()))
    expected, found = (
        own["exp_avg"] / own["exp_avg_sq"].sqrt() for own in (o.state_of(param) for o in (optimizer, other))
    )
    assert (found - expected).norm() < 0.2 * expected.norm()


def test_a_moment_survives_when_its_divisor_stops_fitting():
    params = parameters([(4, 70)])
    train(optimizer := sf.optim.AdamW(params, state_dtype="int4"), params, 3)
    before = optimizer.state_of(params[0])["exp_avg"]
    optimizer.param_groups[0]["amsgrad"], params[0].grad = True, torch.zeros(4, 70)
    optimizer.step()
    assert "exp_avg_codes" in optimizer.state[params[0]]
    assert (optimizer.state_of(params[0])["exp_avg"] - 0.9 * before).norm() < 0.03 * before.norm()
