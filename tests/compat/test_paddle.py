"""What Paddle could not record on a CPU, against its formulas or torch's optimizers, and its errors."""

import pickle

import pytest
import torch
from torch.nn import Parameter

from stepfuse.compat import paddle as pd


def twins(*shapes, dtype=torch.float64):
    values = [torch.randn(shape).to(dtype) for shape in shapes]
    return [Parameter(v) for v in values], [
        Parameter(v.to(torch.promote_types(dtype, torch.float32), copy=True)) for v in values
    ]


def run(ours, theirs, params, others, steps=3, scale=1.0):
    for _ in range(steps):
        for param, other in zip(params, others):
            param.grad = torch.randn_like(param)
            other.grad = param.grad.to(other.dtype) * scale
        ours.step()
        theirs.step()


def test_lr_ratio_multiplies_the_groups_rate_for_decay_and_update():
    params, others = twins(3, 4, 5)
    groups = [{"params": params[:2], "learning_rate": 0.5}, {"params": params[2]}]
    ours = pd.AdamW(0.1, parameters=groups, weight_decay=0.3, lr_ratio=lambda param: len(param))
    groups = [{"params": [other], "lr": rate} for other, rate in zip(others, (0.15, 0.2, 0.5))]
    run(ours, torch.optim.AdamW(groups, weight_decay=0.3, foreach=False), params, others)
    torch.testing.assert_close(params, others, rtol=1e-12, atol=1e-12)
    with pytest.raises(RuntimeError, match="lr_ratio could not be pickled"):
        pickle.loads(pickle.dumps(ours)).add_param_group({"params": [Parameter(torch.ones(1))]})


def test_momentum_rescales_before_it_adds_decay():
    params, others = twins(7)
    ours = pd.Momentum(0.1, 0.8, params, weight_decay=0.3, rescale_grad=0.25)
    run(ours, torch.optim.SGD(others, 0.1, 0.8, weight_decay=0.3, foreach=False), params, others, scale=0.25)
    torch.testing.assert_close(params, others, rtol=1e-12, atol=1e-12)


MAKERS = {
    "AdamW": lambda params, **options: pd.AdamW(1e-4, parameters=params, **options),
    "Momentum": lambda params, **options: pd.Momentum(1e-4, parameters=params, **options),
    "LarsMomentum": lambda params, **options: pd.LarsMomentum(0.1, 0.9, parameter_list=params, **options),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", MAKERS)
def test_multi_precision_follows_the_float32_run(name, dtype):
    params, others = twins(200, dtype=dtype)
    start = params[0].detach().clone()
    run(MAKERS[name](params, multi_precision=True), MAKERS[name](others), params, others, steps=30)
    assert torch.equal(params[0], others[0].to(dtype)) and not torch.equal(params[0], start)


@pytest.mark.parametrize(("low", "expected"), [(False, torch.float32), (True, torch.bfloat16)])
def test_moments_of_16_bit_parameters_are_float32_unless_told(low, expected):
    params = [Parameter(torch.ones(2, dtype=dtype)) for dtype in (torch.bfloat16, torch.float64)]
    optimizer = pd.AdamW(parameters=params, use_lowprecision_moment=low)
    optimizer.minimize(params[0].sum() + params[1].sum())
    assert [optimizer.state[param]["exp_avg_sq"].dtype for param in params] == [expected, torch.float64]


def test_a_tensor_beta_is_read_at_every_step_and_a_tensor_decay_once():
    weight, beta, decay = Parameter(torch.ones(1, dtype=torch.float64)), torch.tensor(0.5), torch.tensor(0.25)
    optimizer = pd.AdamW(0.5, beta, 0.75, 0.125, [weight], decay)
    w, m, v, power = 1.0, 0.0, 0.0, 0.9
    for t, (b, g) in enumerate([(0.5, 1.0), (0.25, -2.0), (0.75, 3.0)], 1):
        beta.fill_(b)
        decay.fill_(9)
        optimizer.minimize(weight.sum() * g)
        m, v = b * m + (1 - b) * g, 0.75 * v + 0.25 * g * g
        w = w * 0.875 - 0.5 * m / (1 - power) / ((v / (1 - 0.75**t)) ** 0.5 + 0.125)
        power *= b
        assert weight.item() == pytest.approx(w, 1e-12)


@pytest.mark.parametrize("kind", [pd.Adam, pd.AdamW])
@pytest.mark.parametrize("in_group", [False, True])
def test_lazy_mode_moves_the_listed_rows_alone(kind, in_group):
    (table, *_), (dense,) = twins((4, 3))
    options = {"weight_decay": 0.2, "grad_clip": pd.ClipGradByGlobalNorm(0.1), "epsilon": 0.01}
    given = [{"params": [table], "lazy_mode": True}] if in_group else [table]
    ours = kind(0.1, parameters=given, lazy_mode=not in_group, **options)
    before, values = table.detach().clone(), torch.randn(3, 3, dtype=torch.float64)
    table.grad = torch.sparse_coo_tensor([[2, 0, 2]], values, (4, 3), check_invariants=True)
    dense.grad = table.grad.to_dense()
    ours.step()
    kind(0.1, parameters=[dense], **options).step()
    torch.testing.assert_close(table[::2], dense[::2], rtol=1e-12, atol=1e-12)
    assert torch.equal(table[1::2], before[1::2])


def test_the_global_norm_spans_a_group_however_its_members_differ():
    a, b, c = (Parameter(torch.zeros(1)) for _ in range(3))
    groups = [{"params": [("bias", a), ("weight", b)]}, {"params": [("other", c)]}]
    clip = pd.ClipGradByGlobalNorm(1.0)
    optimizer = pd.LarsMomentum(
        1.0, 0.0, 1.0, 1.0, groups, grad_clip=clip, exclude_from_weight_decay=["bias"], loss_scale=4
    )
    a.grad, b.grad, c.grad = torch.tensor([[12.0], [16.0], [2.0]])
    optimizer.step()
    assert [a.item(), b.item(), c.item(), a.grad.item()] == pytest.approx([-0.6, -0.8, -0.5, 12])


@pytest.mark.parametrize("clear", ["clear_grad", "zero_grad"])
def test_minimize_differentiates_only_when_backward_has_not(clear):
    (weight,), (other,) = twins(5)
    ours, theirs = pd.Momentum(0.1, 0.5, [weight]), torch.optim.SGD([other], 0.1, 0.5, foreach=False)
    for backward in (False, False, True, True, False, True):
        loss = weight.sin().sum()
        if backward:
            loss.backward()
        _, [(param, grad)] = ours.minimize(loss)
        theirs.zero_grad()
        other.sin().sum().backward()
        theirs.step()
        torch.testing.assert_close((param, grad), (other, other.grad), rtol=1e-12, atol=1e-12)
        if backward:
            getattr(ours, clear)()


def test_clear_grad_leaves_zeros_so_momentum_carries_on():
    weight = Parameter(torch.zeros(1))
    optimizer = pd.Momentum(1.0, 0.5, [weight])
    weight.grad = torch.ones(1)
    for set_to_zero in (True, False, True):
        optimizer.step()
        optimizer.clear_grad(set_to_zero)
    assert weight.item() == -1.5 and weight.grad is None


def test_rates_can_be_read_and_set():
    weight = Parameter(torch.zeros(1))
    optimizer = pd.Momentum(1.0, 0.0, [Parameter(torch.zeros(1))])
    optimizer.set_lr(0.25)
    optimizer.add_param_group({"params": [weight], "learning_rate": 3})
    optimizer.minimize(weight.sum())
    assert (optimizer.get_lr(), weight.item()) == (0.25, -0.75)
    with pytest.raises(RuntimeError, match="scheduler"):
        pd.Adam(pd.lr.StepDecay(0.1, 2), parameters=[weight]).set_lr(0.1)


P = Parameter(torch.ones(2))
REFUSED = {
    TypeError: [
        lambda: pd.AdamW(1, parameters=[P]),
        lambda: pd.Adam(torch.tensor(0.1), parameters=[P]),
        lambda: pd.LarsMomentum("0.1", 0.9, parameter_list=[P]),
        lambda: pd.Adam(parameters=P),
        lambda: pd.Momentum(parameters={"params": [P]}),
        lambda: pd.AdamW(parameters=[{"params": {P}}]),
        lambda: pd.AdamW(parameters=[P], grad_clip=1.0),
        lambda: pd.Adam(parameters=[{"params": [P], "grad_clip": 1.0}]),
        lambda: pd.AdamW(parameters=[P], weight_decay="0.1"),
        lambda: pd.AdamW(parameters=[P], weight_decay=None),
        lambda: pd.AdamW(parameters=[P], lr_ratio=0.5),
        lambda: pd.AdamW(parameters=[P], lr=0.5),
        lambda: pd.AdamW(parameters=[P]).minimize(1.0),
        lambda: pd.LarsMomentum(0.1, 0.9, parameter_list=[("p", P)], exclude_from_weight_decay="bias"),
        lambda: pd.StepDecay(0.1, 2.0),
    ],
    AttributeError: [pd.AdamW, pd.Adam, pd.Momentum, lambda: pd.LarsMomentum(0.1, 0.9)],
    ValueError: [
        lambda: pd.AdamW(beta1=1.0, parameters=[P]),
        lambda: pd.Adam(beta2=-0.1, parameters=[P]),
        lambda: pd.Adam(parameters=[{"params": [P], "beta1": 1.5}]),
        lambda: pd.AdamW(epsilon=-1e-8, parameters=[P]),
        lambda: pd.AdamW(parameters=[{"params": [P]}, {"params": [("p", P)]}]),
        lambda: pd.AdamW(parameters=[{"params": [P], "lr": 0.1}]),
        lambda: pd.AdamW(parameters=[P], apply_decay_param_fun=bool),
        lambda: pd.LarsMomentum(0.1, 0.9, parameter_list=[P], exclude_from_weight_decay=["bias"]),
        lambda: pd.Momentum(None, parameters=[P]),
        lambda: pd.Momentum(0.1, None, [P]),
        lambda: pd.ClipGradByNorm(-1),
        lambda: pd.ClipGradByValue(-1, 1),
        lambda: pd.ExponentialDecay(-0.1, 0.5),
        lambda: pd.StepDecay(0.1, 2, gamma=1.0),
        lambda: pd.MultiStepDecay(0.1, [1, 2], gamma=1.0),
        lambda: pd.MultiStepDecay(0.1, [2, 2]),
        lambda: pd.PiecewiseDecay([1, 2], [0.1, 0.2]),
    ],
    AssertionError: [
        lambda: pd.ExponentialDecay(0.1, 1.0),
        lambda: pd.NaturalExpDecay(0.1, 0.0),
        lambda: pd.StepDecay(0.1, 0),
        lambda: pd.CosineAnnealingDecay(0.1, 0),
        lambda: pd.PolynomialDecay(0.1, 2, power=0.0),
        lambda: pd.LinearWarmup(0.1, 2, 0.1, 0.1),
    ],
}


@pytest.mark.parametrize(("error", "make"), [(error, make) for error in REFUSED for make in REFUSED[error]])
def test_paddles_error_types(error, make):
    with pytest.raises(error):
        make()


def test_a_beta_and_an_epsilon_of_zero_are_accepted():
    weight = Parameter(torch.zeros(2))
    pd.Adam(0.5, 0.0, 0, 0.0, [weight]).minimize(weight @ torch.tensor([3.0, -2.0]))
    assert weight.tolist() == [-0.5, 0.5]
