"""What MindSpore could not record on a CPU, against its formulas in float64, and its errors."""

import threading

import numpy as np
import pytest
import torch
from torch.nn import Parameter

from stepfuse.compat import mindspore as ms

MOMENTS = {"learning_rate": 0.1, "beta1": 0.7, "beta2": 0.8, "eps": 0.02}


def parameters(*shapes):
    return [Parameter(torch.randn(shape, dtype=torch.float64)) for shape in shapes]


def adam(w, m, v, g, t):
    m, v = 0.7 * m + 0.3 * g, 0.8 * v + 0.2 * g * g
    return w - 0.1 * (1 - 0.8**t) ** 0.5 / (1 - 0.7**t) * m / (v**0.5 + 0.02), m, v


@pytest.mark.parametrize(
    ("kind", "options", "applies"),
    [
        (ms.Adam, MOMENTS, True),
        (ms.LazyAdam, MOMENTS, True),
        (ms.AdaMax, MOMENTS, True),
        (ms.ASGD, {}, True),
        (ms.Momentum, {"learning_rate": 0.1, "momentum": 0.5}, True),
        (ms.AdamOffload, MOMENTS, False),
        (ms.Adam, {**MOMENTS, "use_offload": True}, False),
        (ms.AdamWeightDecay, MOMENTS, False),
    ],
)
def test_centralization_follows_decay_where_the_shape_allows(kind, options, applies):
    params = parameters((3, 16), (2, 32, 3), (16, 3), (16,))
    twins = [Parameter(param.detach().clone()) for param in params]
    ours = kind([{"params": params, "grad_centralization": True}], weight_decay=0.3, **options)
    plain = kind(twins, weight_decay=0.0 if applies else 0.3, **options)
    for _ in range(3):
        grads = [torch.randn_like(param) + 1 for param in params]
        ours(grads)
        if applies:
            grads = [grad + 0.3 * twin.detach() for grad, twin in zip(grads, twins)]
            grads[0] -= grads[0].mean(1, keepdim=True)
            grads[1] -= grads[1].mean((1, 2), keepdim=True)
        plain(grads)
    torch.testing.assert_close(params, twins, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("centralize", [False, True])
def test_each_listed_row_brings_its_decay_and_the_count_is_global(lazy, centralize):
    table, dense = parameters((5, 16), (3,))
    groups = [{"params": [table, dense], "grad_centralization": centralize}]
    optimizer = ms.Adam(groups, weight_decay=0.3, loss_scale=8.0, use_lazy=lazy, **MOMENTS)
    state = np.stack([table.detach().numpy(), np.zeros((5, 16)), np.zeros((5, 16))])
    other = dense.detach().numpy().copy(), 0, 0
    for t, rows in enumerate([[3, 0, 3, 3], None, [1], [], [4, 0, 0]], 1):
        grad, values = torch.randn_like(dense), torch.randn(len(rows or ()), 16, dtype=torch.float64)
        optimizer((None if rows is None else (torch.tensor(rows, dtype=torch.int64), values), grad))
        other = adam(*other, grad.numpy() / 8 + 0.3 * other[0], t)
        if rows is not None:
            g = np.zeros((5, 16))
            np.add.at(g, rows, values.numpy() / 8 + 0.3 * state[0, rows])
            g -= centralize * g.mean(1, keepdims=True)
            moved = rows if lazy else slice(None)
            state[:, moved] = np.stack(adam(*state, g, t))[:, moved]
        np.testing.assert_allclose(table.detach(), state[0], rtol=1e-11)
        np.testing.assert_allclose(dense.detach(), other[0], rtol=1e-11)


@pytest.mark.parametrize("weight_decay", [0.0, 0.3])
def test_a_hashed_tables_gradient_is_not_unscaled(weight_decay):
    from stepfuse.nn import HashEmbedding

    table, keys, grad = HashEmbedding(4), torch.tensor([7, 2**40]), torch.randn(2, 4) * 0.02
    optimizer = ms.LazyAdam(table.parameters(), weight_decay=weight_decay, loss_scale=64.0, **MOMENTS)
    rows = table(keys)
    before = rows.detach().clone()
    rows.backward(grad)
    optimizer.step()
    torch.testing.assert_close(table.get(keys), adam(before, 0, 0, grad + weight_decay * before, 1)[0])


@pytest.mark.parametrize(
    ("rows", "keywords", "error"), [([9], {}, IndexError), ([1], {"max_grad_norm": 1.0}, ValueError)]
)
def test_a_refused_sparse_step_changes_nothing(rows, keywords, error):
    table = Parameter(torch.ones(3, 2))
    optimizer = ms.Adam([table], weight_decay=0.1, **keywords)
    with pytest.raises(error):
        optimizer([(torch.tensor(rows), torch.ones(1, 2))])
    assert table.eq(1).all() and optimizer.global_step == 0


def test_order_params_orders_the_gradients_and_grad_is_left_alone():
    a, b, c, d = (Parameter(torch.zeros(1)) for _ in range(4))
    groups = [{"order_params": [("c", c), a, b]}, {"params": [a, ("b", b)], "lr": 10}, {"params": [c]}]
    optimizer, calls = ms.Momentum(groups, 1.0, 0.0), []
    optimizer.add_param_group({"params": [d]})
    optimizer.register_step_post_hook(lambda *_: calls.append(optimizer.global_step))
    optimizer(torch.tensor([float(value)]) for value in (1, 2, 3, 4))
    assert [param.item() for param in (a, b, c, d)] == [-20, -30, -1, -4]
    assert a.grad is None and calls == [1]
    with pytest.raises(ValueError, match="1 entries for 4"):
        optimizer([torch.ones(1)])


def test_the_name_rule_holds_only_without_groups():
    for grouped, expected in ((False, [1, 1, 0.5, 0.5]), (True, [0.5] * 4)):
        pairs = [(name, Parameter(torch.ones(1))) for name in ("a.beta_b", "gamma", "Beta", "bias")]
        optimizer = ms.Momentum([{"params": pairs}] if grouped else pairs, 1.0, 0.0, weight_decay=0.5)
        optimizer([torch.zeros(1)] * 4)
        assert [param.item() for _, param in pairs] == expected


class Halving(ms.LearningRateSchedule):
    def construct(self, global_step):
        return 0.5**global_step


def test_every_form_of_rate():
    live = torch.tensor(1.0)
    rates = [1, live, torch.tensor([1.0, 2.0]), np.array([1.0, 3.0]), iter([1, 4]), Halving()]
    params = [Parameter(torch.zeros(1)) for _ in rates]
    optimizer = ms.Momentum([{"params": [param], "lr": rate} for param, rate in zip(params, rates)], 9.0, 0.0)
    optimizer([torch.ones(1)] * 6)
    live.fill_(7)
    optimizer([torch.ones(1)] * 6)
    with pytest.raises(RuntimeError, match="2 entries, and this is step 3"):
        optimizer([torch.ones(1)] * 6)
    assert [-param.item() for param in params] == [2, 8, 3, 4, 5, 1.5]


def test_a_scheduled_decay():
    weight = Parameter(torch.ones(1))
    optimizer = ms.Momentum([weight], 0.5, 0.0, weight_decay=Halving())
    for _ in range(2):
        optimizer([torch.zeros(1)])
    assert weight.item() == 0.5 * 0.75


def test_a_skipped_step_is_not_counted():
    weight, twin = Parameter(torch.ones(2)), Parameter(torch.ones(2))
    ours, plain = ms.Adam([weight], [0.1, 0.3], skip_nonfinite=True), ms.Adam([twin], [0.1, 0.3])
    for grad in (torch.randn(2), torch.randn(2)):
        ours([grad / 0])
        ours([grad])
        plain([grad])
    assert torch.equal(weight, twin) and ours.global_step == 2


def test_concurrent_steps_take_turns():
    inside, overlaps, barrier = [], [], threading.Barrier(4)

    class Watching(ms.LearningRateSchedule):
        def construct(self, global_step):
            inside.append(global_step)
            threading.Event().wait(0.001)  # invites another thread in
            overlaps.append(len(inside) > 1)
            inside.pop()
            return 0.01 * (global_step + 1)

    weight, twin, grad = Parameter(torch.ones(9)), Parameter(torch.ones(9)), torch.randn(9)
    shared, alone = ms.Adam([weight], Watching(), use_locking=True), ms.Adam([twin], Watching())
    weight.grad = grad

    def work(step):
        barrier.wait(60)
        for _ in range(5):
            step()

    threads = [
        threading.Thread(target=work, args=[step]) for step in [shared.step, lambda: shared([grad])] * 2
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    for _ in range(20):
        alone([grad])
    assert torch.equal(weight, twin) and not any(overlaps)


P, Q = parameters((2,), (2,))
REFUSED = {
    TypeError: [
        lambda: ms.Adam([P], beta1=1),
        lambda: ms.AdaMax([P], beta2=torch.tensor(0.5)),
        lambda: ms.AdamWeightDecay([P], eps=1),
        lambda: ms.Momentum([P], 0.1, 0),
        lambda: ms.ASGD([P], t0=100),
        lambda: ms.ASGD([P], lambd=1),
        lambda: ms.ASGD([P], alpha=1),
        lambda: ms.Adam([P], use_locking=1),
        lambda: ms.Adam([P], use_lazy="yes"),
        lambda: ms.Momentum([P], 0.1, 0.9, use_nesterov=0),
        lambda: ms.Adam([{"params": [P], "grad_centralization": 1}]),
        lambda: ms.Adam([P, {"params": [Q]}]),
        lambda: ms.Adam([{"params": [Q]}, P]),
        lambda: ms.Adam([1.0]),
        lambda: ms.Adam([torch.ones(2)]),
        lambda: ms.Adam(P),
        lambda: ms.Adam([P], "0.1"),
        lambda: ms.Adam([P], None),
        lambda: ms.Adam([P], lambda step: 0.1),
        lambda: ms.Adam([P], weight_decay=[0.1]),
        lambda: ms.Adam([P], loss_scale="2"),
        lambda: ms.AdaMax([P], lr=0.1),
        lambda: ms.LazyAdam([P], use_amsgrad=True),
        lambda: ms.WarmUpLR(0.1, 2.0),
        lambda: ms.InverseDecayLR(0.1, 0.5, 2, is_stair=1),
    ],
    ValueError: [
        lambda: ms.Adam(None),
        lambda: ms.Adam([]),
        lambda: ms.Adam([{"params": []}]),
        lambda: ms.Adam([P], beta1=0.0),
        lambda: ms.AdamOffload([P], beta2=1.0),
        lambda: ms.AdaMax([P], eps=0.0),
        lambda: ms.Momentum([P], 0.1, 0.9, loss_scale=0.0),
        lambda: ms.Adam([P], -0.1),
        lambda: ms.Adam([P], torch.tensor(-0.1)),
        lambda: ms.Adam([{"params": [P], "lr": -1}]),
        lambda: ms.Adam([P], weight_decay=-0.1),
        lambda: ms.Adam([{"params": [P], "weight_decay": -0.1}]),
        lambda: ms.Momentum([P], 0.1, -0.9),
        lambda: ms.Adam([P], torch.ones(2, 2)),
        lambda: ms.Adam([{"params": [P], "lr": [0.1]}], [0.1, 0.2]),
        lambda: ms.Adam([{"params": [P], "lr": [0.1]}, {"params": [Q], "lr": [0.1, 0.2]}]),
        lambda: ms.Adam([P], use_lazy=True, use_offload=True),
        lambda: ms.Adam([P], use_lazy=True, use_amsgrad=True),
        lambda: ms.Adam([P], use_offload=True, use_amsgrad=True),
        lambda: ms.Adam([{"params": [P], "order_params": [P]}]),
        lambda: ms.Adam([{"params": [P, Q]}, {"order_params": [P, P]}]),
        lambda: ms.ExponentialDecayLR(0.1, 0.0, 2),
        lambda: ms.NaturalExpDecayLR(0.1, 0.5, 0),
        lambda: ms.PolynomialDecayLR(0.1, 0.0, 2, 0.0),
        lambda: ms.CosineDecayLR(0.1, 0.1, 2),
        lambda: ms.WarmUpLR(0.1, 0),
    ],
    KeyError: [lambda: ms.Adam([P], lr=0.1), lambda: ms.ASGD([{"params": [P], "learning_rate": 0.1}])],
    RuntimeError: [lambda: ms.Adam([{"params": [P]}, {"params": [Q, ("p", P)]}])],
}


@pytest.mark.parametrize(("error", "make"), [(error, make) for error in REFUSED for make in REFUSED[error]])
def test_mindspores_error_types(error, make):
    with pytest.raises(error):
        make()


def test_schedules_take_whole_numbers():
    assert ms.PolynomialDecayLR(1, 0, 4, 2)(2) == 0.25
    assert ms.CosineDecayLR(0, 1, 4)(2) == pytest.approx(0.5)
    with pytest.raises(ValueError, match="decay_rate=0"):
        ms.ExponentialDecayLR(0.1, 0, 4)


def test_adam_with_decay_takes_a_numpy_gradient():
    (weight,), grad = parameters(3), np.array([0.5, -1.0, 2.0])
    start = weight.detach().clone()
    ms.Adam([weight], weight_decay=0.5, **MOMENTS)([grad])
    expected, _, _ = adam(start, 0, 0, torch.from_numpy(grad) + 0.5 * start, 1)
    torch.testing.assert_close(weight.data, expected, rtol=1e-12, atol=1e-12)
