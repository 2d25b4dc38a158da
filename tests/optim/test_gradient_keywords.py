"""`max_grad_norm`, `loss_scale`, `skip_nonfinite` and `ema_decay`."""

import pytest
import torch
from support.optimizers import (
    ADAMW,
    assert_near,
    assert_same,
    each,
    each_storage,
    parameters,
    set_grads,
    snapshot,
    train,
    trained,
)

import stepfuse as sf


@each()
def test_unscaling_and_clipping_match_torchs(case):
    mine, theirs = parameters(case.shapes), parameters(case.shapes, torch.float64)
    groups = [{"params": mine[:1]}, {"params": mine[1:]}]
    optimizer, oracle = case.ours(groups, max_grad_norm=16.0, loss_scale=8.0), case.oracle(theirs)
    for step, size in enumerate([2.0, 0.25, 1.0, 4.0]):
        set_grads(theirs, step)
        for param, other in zip(mine, theirs):
            param.grad = other.grad.mul_(size).float() * 8
        given = [param.grad.clone() for param in mine]
        norm = torch.nn.utils.clip_grad_norm_(theirs, 16.0)
        optimizer.step()
        oracle.step()
        assert_near(optimizer.grad_norm, norm)
        assert_same([param.grad for param in mine], given)
    assert_near(mine, theirs)


def test_the_norm_spans_dtypes_and_leaves_out_missing_gradients():
    params = [
        torch.zeros(2, dtype=dtype)
        for dtype in (torch.float16, torch.float64, torch.complex64, torch.float32)
    ]
    optimizer = sf.optim.SGD(params, max_grad_norm=1.0)
    assert optimizer.grad_norm is None
    train(optimizer, params, 2)
    for param, value in zip(params, (1, 1, 2j + 1, None)):
        param.grad = value and torch.full_like(param, value)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(14**0.5)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e30), (torch.float64, 1e200)])
def test_a_huge_finite_gradient_is_not_an_overflow(dtype, size):
    param = torch.zeros(4, dtype=dtype)
    param.grad = torch.full_like(param, size)
    optimizer = sf.optim.SGD([param], lr=1 / size, skip_nonfinite=True)
    optimizer.step()
    assert not optimizer.skipped
    torch.testing.assert_close(param, -torch.ones_like(param))


def assert_overflows_leave_no_trace(case, dtype, **keywords):
    params = parameters(case.shapes, dtype)
    optimizer = case.ours(params, skip_nonfinite=True, **keywords)
    for step, poison in enumerate([torch.inf, None, torch.nan, -torch.inf]):
        if poison is not None:
            set_grads(params, 99)
            params[-1].grad.view(-1)[-1] = poison
            before = snapshot(optimizer)
            optimizer.step()
            assert optimizer.skipped is True
            assert_same(snapshot(optimizer), before)
        train(optimizer, params, [step])
        assert optimizer.skipped is False
    clean = parameters(case.shapes, dtype)
    train(reference := case.ours(clean, **keywords), clean, 4)
    assert_same(snapshot(optimizer), snapshot(reference))


@each()
def test_a_skipped_step_never_happened(case):
    assert_overflows_leave_no_trace(case, torch.float32, ema_decay=0.5)


@each_storage
def test_a_skipped_step_never_happened_in_any_storage(storage):
    assert_overflows_leave_no_trace(ADAMW, torch.bfloat16, max_grad_norm=1.0, **storage)


def test_the_threshold_and_the_scale_may_change_between_steps():
    param = torch.zeros(1)
    param.grad = torch.full((1,), 8.0)
    optimizer = sf.optim.SGD([param], lr=1.0, loss_scale=(scale := torch.tensor(2.0)))
    optimizer.step()
    scale.fill_(4.0)
    optimizer.step()
    optimizer.loss_scale, optimizer.max_grad_norm = 1.0, 0.5
    optimizer.step()
    assert param.item() == pytest.approx(-6.5)


@each()
def test_the_average_starts_at_the_weights_and_follows_them(case):
    params = parameters(case.shapes)
    for param in params:
        param.data.neg_()
    optimizer = case.ours(params, ema_decay=0.75, ema_warmup=False)
    for param in params:  # weights that are loaded after the optimizer is made
        param.data.neg_()
    expected = [param.detach().double() for param in params]
    for step in range(4):
        train(optimizer, params, [step])
        expected = [0.75 * old + 0.25 * param.detach().double() for old, param in zip(expected, params)]
    with optimizer.averaged():
        assert_near(params, expected)
    assert_same(train(optimizer, params, range(4, 6)), trained(case.ours, case.shapes, 6))


@pytest.mark.parametrize("master_weights", [False, True])
def test_the_average_of_16_bit_weights_is_float32(master_weights):
    (param,), (wide,) = parameters([(50,)], torch.bfloat16), parameters([(50,)])
    optimizer, oracle = (
        ADAMW.ours([param], ema_decay=0.999, ema_warmup=False, master_weights=master_weights),
        ADAMW.oracle([wide]),
    )
    expected = param.detach().double()
    for step in range(4):
        train(optimizer, [param], [step])
        train(oracle, [wide], [step])
        expected.lerp_((wide if master_weights else param).detach().double(), 0.001)
    torch.testing.assert_close(optimizer.state[param]["sf_ema"], expected.float(), rtol=3e-7, atol=1e-8)


def test_the_average_exports_as_a_models_state():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3))
    model[2].weight = model[0].weight
    params = list(model.parameters())
    optimizer = ADAMW.ours(params, ema_decay=0.5)
    train(optimizer, params[:-1], 3)
    exported = optimizer.averaged_state_dict(model)
    assert not torch.equal(exported["2.weight"], model[2].weight)
    with optimizer.averaged():
        assert_same(exported, model.state_dict())


def test_weights_come_back_when_the_block_fails_and_no_step_runs_inside():
    params = parameters(ADAMW.shapes)
    optimizer = ADAMW.ours(params, ema_decay=0.5)
    train(optimizer, params, 2)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="inside"), optimizer.averaged():
        optimizer.step()
    assert_same(snapshot(optimizer), before)
    with pytest.raises(RuntimeError, match="ema_decay=None"), ADAMW.ours(params).averaged():
        pass


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("max_grad_norm", value) for value in (0, -1.0, float("nan"), "1", True)),
        *(("loss_scale", value) for value in (0, float("inf"), None)),
        ("ema_decay", 1.5),
        ("state_dtype", torch.float16),
        ("offload", "disk"),
        ("lazy", "yes"),
    ],
)
def test_a_bad_keyword_is_named_with_its_value(name, value):
    with pytest.raises((TypeError, ValueError), match=f"{name}={value!r}.*Give"):
        ADAMW.ours(parameters([(2,)]), **{name: value})
