"""Which gradients a Paddle step uses, when zeros may mean that there are none."""

import pytest
import torch
from torch.nn import Parameter
from torch.utils.checkpoint import checkpoint

from stepfuse.compat import paddle as pd


@pytest.mark.parametrize("compiled", [False, True])
def test_a_parameter_frozen_midway_rests_and_then_resumes(compiled):
    torch.compiler.reset()
    ours, theirs = ([Parameter(torch.tensor([1.0, -2.0])) for _ in range(2)] for _ in range(2))
    optimizer = pd.AdamW(0.1, parameters=ours, weight_decay=0.5)
    oracle = torch.optim.AdamW(theirs, 0.1, weight_decay=0.5, foreach=False)
    step = torch.compile(optimizer.step, backend="aot_eager") if compiled else optimizer.step
    for trainable in (True, False, False, True):
        for first, second in (ours, theirs):
            second.requires_grad_(trainable)
            (first * second).sum().backward()
        step()
        oracle.step()
        optimizer.clear_grad()
        oracle.zero_grad()
        torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-6)


def test_a_plain_tensor_is_not_taken_for_a_frozen_parameter():
    weight = torch.ones(1)
    weight.grad = torch.ones(1)
    pd.Momentum(0.25, 0.0, [weight]).step()
    assert weight.item() == 0.75


@pytest.mark.parametrize("sparse", [False, True])
def test_minimize_differentiates_after_the_model_has_zeroed_its_gradients(sparse):
    model = torch.nn.Embedding.from_pretrained(torch.ones(2, 1), freeze=False, sparse=sparse)
    optimizer, row = pd.Momentum(0.25, 0.0, model.parameters()), torch.tensor([0])
    loss = model(row).sum()
    loss.backward()
    optimizer.minimize(loss)
    model.zero_grad(set_to_none=False)
    optimizer.minimize(2 * model(row).sum())
    assert model.weight.tolist() == [[0.25], [1.0]]


def test_minimize_steps_on_a_gradient_that_really_is_zero():
    weight = Parameter(torch.full((1,), -1.0))
    optimizer = pd.Momentum(0.5, 0.0, [weight], weight_decay=0.5)
    loss = weight.relu().sum()
    loss.backward()
    optimizer.minimize(loss)
    assert (weight.item(), weight.grad.item()) == (-0.75, 0.0)


def test_minimize_is_not_misled_by_a_frozen_parameters_old_gradient():
    weight, frozen = Parameter(torch.ones(1)), Parameter(torch.ones(1), requires_grad=False)
    frozen.grad = torch.ones(1)
    pd.Momentum(0.25, 0.0, [weight, frozen]).minimize((weight * frozen).sum())
    assert (weight.item(), frozen.item()) == (0.75, 1.0)


def test_a_group_without_params_says_so():
    with pytest.raises(KeyError, match="no 'params'"):
        pd.Adam(parameters=[{"learning_rate": 0.5}])


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo's own, after any graph break
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_minimize_reaches_checkpointed_parameters_and_leaves_other_tensors_alone(reentrant, compiled):
    torch.compiler.reset()
    inner, outer, other = (Parameter(torch.tensor([value])) for value in (2.0, 3.0, 4.0))
    other.grad = torch.tensor([9.0])
    loss = outer * checkpoint(lambda x: x * inner, other, use_reentrant=reentrant)
    minimize = pd.Momentum(0.125, 0.0, [inner, outer]).minimize
    torch.compile(minimize, backend="aot_eager", disable=not compiled)(loss.sum())
    assert (inner.item(), outer.item(), other.grad.item()) == (0.5, 2.0, 9.0)


def test_minimize_sees_a_gradient_written_behind_autograds_back():
    weight = Parameter(torch.ones(1))
    optimizer, weight.grad = pd.Momentum(0.25, 0.0, [weight]), torch.ones(1)
    optimizer.clear_grad()
    weight.grad.data.add_(2)
    optimizer.minimize(weight.sum())
    assert weight.item() == 0.5


def test_clear_gradients_is_clear_grad():
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer, weight.grad = pd.Adam(parameters=[weight]), torch.ones(2)
    optimizer.clear_gradients()
    assert weight.grad.tolist() == [0, 0]
    optimizer.clear_gradients(set_to_zero=False)
    assert weight.grad is None
