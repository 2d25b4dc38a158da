"""Habits from torch and NumPy inside a rule give the expected result, or an error with the remedy."""

import numbers
import random

import numpy as np
import pytest
import torch

import stepfuse as sf


def stepped(function, steps=2, **hypers):
    param = np.array([1.0, 2.0])
    stepper = sf.Stepper(sf.rule(state=("m",))(function), [param], **hypers)
    for _ in range(steps):
        stepper.step([np.array([1.0, -3.0])])
    return param.tolist()


def through_an_alias(param, grad, state):
    m = state.m
    m *= 0.5
    m += grad
    return param - m


def through_a_helper(param, grad, state):
    def descend(weight):
        weight -= grad

    descend(param)
    return param


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (through_an_alias, r"assign `state\.m = \.\.\.`"),
        (through_a_helper, "return the new value"),
        (lambda p, g, s: p - np.mean(g), r"sf\.mean"),
        (lambda p, g, s: p - np.sum(g), r"sf\.sum"),
        (lambda p, g, s: p - np.linalg.norm(g), r"sf\.norm"),
        (lambda p, g, s: p - np.sqrt(g), r"sf\.sqrt"),
        (lambda p, g, s: p - np.clip(g, 0, 1), r"sf\.clip"),
        (lambda p, g, s: p - np.asarray(g).max(), "cannot become a NumPy array"),
        (lambda p, g, s: p - np.zeros_like(g), "0.0"),
        (lambda p, g, s: p - torch.sqrt(g), r"sf\.sqrt"),
        (lambda p, g, s: p - torch.ones(2) * g, "as an argument"),
        (lambda p, g, s: p - g.abs(), r"sf\.abs"),
        (lambda p, g, s: p - s.m.mul_(0.9), "nothing changes in place"),
        (lambda p, g, s: p - g[0], "cannot be indexed"),
    ],
)
def test_the_remedy_is_named(function, message):
    with pytest.raises((TypeError, AttributeError), match=message):
        stepped(function)


def test_augmented_assignment_that_is_kept_works():
    def rule(param, grad, state):
        state.m *= 0.5
        m = state["m"]
        m += grad
        state["m"] = m
        grad *= 2
        param -= m + grad
        return param

    assert stepped(rule) == [1 - 3 - 3.5, 2 + 9 + 10.5]


def test_a_changed_alias_of_assigned_state_keeps_its_meaning_and_warns():
    def rule(param, grad, state):
        state.m = state.m + grad
        update = state.m
        update *= 2
        return param - update

    with pytest.warns(UserWarning, match="leave state.m as it was"):
        assert stepped(rule) == [1 - 2 - 4, 2 + 6 + 12]


def test_numpys_numbers_are_numbers():
    rule = lambda p, g, s: np.float64(2) * p - np.sqrt(4.0) ** g * (np.float32(0) < g)  # noqa: E731
    assert stepped(rule, 1) == [0, 4]


@pytest.mark.parametrize(
    ("value", "kinds"),
    [
        (0.5, [1, 0, 1, 0]),
        (2, [0, 1, 1, 0]),
        (np.array([0.5]), [1, 0, 1, 0]),
        ((1, 2), [0, 0, 0, 1]),
        (None, [0] * 4),
    ],
)
def test_a_hyper_parameter_passes_for_what_it_is(value, kinds):
    @sf.rule
    def rule(param, grad, state, *, clip):
        found = [isinstance(clip, kind) for kind in (float, int, numbers.Real, tuple)]
        return sum(10**index * flag for index, flag in enumerate(found))

    param = np.zeros(1)
    stepper = sf.Stepper(rule, [param], clip=1.5)
    stepper.step([np.zeros(1)], clip=value)
    assert param[0] == sum(10**index * flag for index, flag in enumerate(kinds))


GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.randn(),
        lambda: np.random.default_rng().normal(),
        lambda: GENERATOR.normal(),
        lambda: random.random(),
        lambda: float(np.random.rand() < 0.5),
        lambda: torch.randn(()).item(),
    ],
)
def test_another_librarys_random_number_is_not_frozen(draw):
    for _ in range(3):
        with pytest.raises(TypeError, match=r"sf\.rand\(\)"):
            sf.Stepper(sf.rule(lambda param, grad, state: param + draw()), [np.ones(2)])


@pytest.mark.parametrize("draw", [lambda p: np.random.randn(*p.shape), lambda p: torch.randn_like(p)])
def test_an_array_of_them_names_the_remedy_too(draw):
    with pytest.raises(TypeError, match=r"sf\.randn\(\)"):
        sf.Stepper(sf.rule(lambda param, grad, state: param + draw(param)), [np.ones(2)])
