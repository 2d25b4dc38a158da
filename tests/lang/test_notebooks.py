"""Rules as researchers write them: in `__main__`, and with the random numbers that they are used to."""

import random
import subprocess
import sys

import numpy as np
import pytest
import torch

import stepfuse as sf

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
