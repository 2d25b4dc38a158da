"""What an optimizer does when it is given no step keyword but the ones named."""

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16
from support.optimizers import assert_same, parameters, through_a_file, train, trained

import stepfuse as sf
from stepfuse.compat import mindspore, paddle

RATE, STEPS = 2.0**-14, 64  # in all a step of 2 ** -8, and each less than half the spacing of 16 bits at 1


def distance(make, dtype=torch.bfloat16):
    """How far equal gradients move weights of 1, as a share of the exact distance."""
    weight = torch.nn.Parameter(torch.ones(1 << 12, dtype=dtype))
    optimizer = make([weight])
    for _ in range(STEPS):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    return (1 - weight.detach().double()).mean().item() / (RATE * STEPS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_follow_small_updates(dtype):
    assert distance(lambda p: sf.optim.SGD(p, RATE), dtype) == pytest.approx(1, abs=0.06)
    assert distance(lambda p: sf.optim.SGD(p, RATE, stochastic_rounding=False), dtype) == 0


def test_a_steppers_weights_follow_small_updates():
    weight = np.ones(1 << 12, bfloat16)
    stepper = sf.Stepper(sf.rules.sgd, [weight], lr=RATE)
    for _ in range(STEPS):
        stepper.step([np.ones_like(weight)])
    assert (1 - weight.astype(float)).mean() / (RATE * STEPS) == pytest.approx(1, abs=0.06)


def test_the_ported_classes_round_to_nearest_unless_asked():
    assert distance(lambda p: paddle.Momentum(RATE, 0.0, p)) == 0
    assert distance(lambda p: mindspore.Momentum(p, RATE, 0.0)) == 0
    assert distance(lambda p: mindspore.Momentum(p, RATE, 0.0, stochastic_rounding=True)) > 0.9


def test_masters_take_the_place_of_the_rounding_group_by_group():
    assert distance(lambda p: sf.optim.SGD([{"params": p, "master_weights": True}], RATE)) == 1
    without = lambda p: sf.optim.SGD([{"params": p, "master_weights": False}], RATE, master_weights=True)  # noqa: E731
    assert distance(without) == pytest.approx(1, abs=0.06)


def test_a_differentiable_step_on_16_bit_weights_has_derivatives():
    start = torch.ones(3, dtype=torch.bfloat16, requires_grad=True)
    weight = start.clone()
    weight.retain_grad()
    weight.grad = torch.ones_like(weight)
    sf.optim.SGD([weight], lr=0.5, weight_decay=1.0, differentiable=True).step()
    assert torch.autograd.grad(weight.sum(), start)[0].tolist() == [0.5] * 3


@pytest.mark.filterwarnings("ignore:ComplexHalf support")
def test_complex_halves_follow_small_updates():
    weight = torch.view_as_complex(torch.ones(1 << 11, 2, dtype=torch.float16))
    optimizer, weight.grad = sf.optim.Adam([weight], RATE), weight.clone()
    for _ in range(STEPS):
        optimizer.step()
    moved = 1 - torch.view_as_real(weight).double()
    assert moved.mean().item() / (RATE * STEPS) == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_default_leaves_torchs_checkpoint_layout(dtype):
    saved = []
    for kind in (sf.optim.AdamW, torch.optim.AdamW):
        train(optimizer := kind(params := parameters([(3,)], dtype)), params, 1)
        saved.append(optimizer.state_dict())
    assert saved[0]["param_groups"] == saved[1]["param_groups"]
    assert {n: v.dtype for n, v in saved[0]["state"][0].items()} == {
        n: v.dtype for n, v in saved[1]["state"][0].items()
    }


def test_came_keeps_float32_state_beside_16_bit_weights():
    train(optimizer := sf.optim.CAME(params := parameters([(3, 4)], torch.bfloat16), lr=0.1), params, 1)
    assert optimizer.state[params[0]]["exp_avg"].dtype == torch.float32


def test_wider_weights_are_not_touched_by_the_rounding():
    assert_same(*(trained(sf.optim.AdamW, [(70,)], 3, stochastic_rounding=flag) for flag in (None, False)))


def counting(**keywords):
    """An optimizer whose one weight counts the steps."""
    weight = torch.zeros(1, dtype=torch.float64)
    weight.grad = -torch.ones_like(weight)
    return weight, sf.optim.SGD([weight], lr=1.0, ema_decay=0.99, **keywords)


def test_the_average_warms_up():
    (weight, optimizer), expected = counting(), 0.0
    for count in range(20):
        optimizer.step()
        expected += (1 - (1 + count) / (10 + count)) * (count + 1 - expected)
    assert optimizer.state[weight]["sf_ema"].item() == pytest.approx(expected, rel=1e-12)


def test_an_older_checkpoints_average_goes_on_without_a_warm_up_until_it_is_reset():
    weight, old = counting(ema_warmup=False)
    old.step()
    saved = through_a_file(old.state_dict())
    del saved["param_groups"][0]["stepfuse_keywords"]
    for _ in range(3):
        other, new = counting()
        other.copy_(weight), new.load_state_dict(saved)
        old.step(), new.step()
        assert_same(new.state[other]["sf_ema"], old.state[weight]["sf_ema"])
        saved = through_a_file(new.state_dict())
    new.reset_average()
    new.step()
    assert new.state[other]["sf_ema"].item() == pytest.approx(4.9)


def test_torchs_other_names_are_there():
    from stepfuse.optim.lr_scheduler import StepLR

    assert StepLR is sf.optim.lr_scheduler.StepLR is torch.optim.lr_scheduler.StepLR
    assert isinstance(counting()[1], sf.optim.Optimizer)
