"""A function that would take too long to compile is refused."""

import itertools

import numpy as np
import pytest
import torch

import stepfuse as sf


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
@pytest.mark.parametrize("run", [as_rule, lambda function: sf.nn.pointwise(function)(torch.ones(4))])
def test_a_function_past_the_limit_is_refused(body, count, run):
    with pytest.raises(ValueError, match="10,000 operations"):
        run(repeated(body, lambda: range(count)))


def test_an_endless_loop_is_refused():
    with pytest.raises(ValueError, match="check their bounds"):
        as_rule(repeated(lambda x: -x, itertools.count))


def test_a_long_function_within_the_limit_runs():
    assert as_rule(repeated(lambda x: x + 1, lambda: range(1500))).tolist() == [1500] * 4
