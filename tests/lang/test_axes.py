"""Axes: reductions along them, state that lacks them, sizes, derivatives, and their errors."""

import numpy as np
import pytest
import torch
from support.optimizers import STORAGE, assert_near, assert_same, each_storage, parameters, random, train
from support.sampling import every
from torch.autograd import gradcheck, gradgradcheck

import stepfuse as sf
from stepfuse.compat import mindspore
from stepfuse.runtime import offload


@sf.rule(state={"m": sf.State(), "rows": sf.State(1.0, axis=-1), "columns": sf.State(axis=-2)})
def both_ways(param, grad, state, *, lr=0.1):
    state.m = 0.5 * state.m + grad
    state.rows = state.rows + sf.mean(state.m * state.m, axis=-1)
    state.columns = sf.maximum(state.columns, sf.max(sf.abs(grad), axis=-2))
    return (
        param - lr * state.m / (sf.sqrt(state.rows) + state.columns) * (param.shape[-1] / param.size) ** 0.1
    )


def both_ways_by_hand(param, steps):
    weight, m, rows, columns = param.detach().double(), 0.0, 1.0, torch.tensor(0.0)
    for step in range(steps):
        grad = random(param.shape, 1000 * (step + 1), torch.float64)
        m = 0.5 * m + grad
        rows = rows + m.square().mean(-1, keepdim=True)
        columns = torch.maximum(columns, grad.abs().amax(-2, keepdim=True))
        weight = weight - 0.1 * m / (rows.sqrt() + columns) * (weight.shape[-1] / weight.numel()) ** 0.1
    return weight


@each_storage
@pytest.mark.parametrize("shape", [(70, 130), (3, 5, 67)])
def test_every_storage_keyword(storage, shape):
    dtype = torch.bfloat16 if storage.keys() & {"master_weights", "stochastic_rounding"} else torch.float32
    (param,) = parameters([shape], dtype)
    start, expected = param.detach().double(), both_ways_by_hand(param, 4)
    optimizer = sf.optim.from_rule(both_ways)([param], **storage)
    train(optimizer, [param], 4)
    if dtype is torch.float32 and storage.get("state_dtype") in (None, torch.float32):
        assert_near(param.detach(), expected)
    assert (param - expected).norm() < 0.15 * (expected - start).norm()
    rows, columns = (optimizer.state[param][name] for name in ("rows", "columns"))
    assert (rows.shape, columns.shape) == ((*shape[:-1], 1), (*shape[:-2], 1, shape[-1]))
    assert rows.dtype is columns.dtype is torch.float32


@pytest.mark.parametrize("storage", ["plain", "master-int8-ema"])
@pytest.mark.parametrize("name", ["both_ways", "RowwiseAdagrad", "Adafactor"])
def test_threads_and_offloading_change_no_bit(name, storage, monkeypatch):
    monkeypatch.setattr(offload, "BUCKET", 70_000)
    make = sf.optim.from_rule(both_ways) if name == "both_ways" else getattr(sf.optim, name)
    results, before = [], torch.get_num_threads()
    for threads, where in ((1, None), (2, None), (3, None), (2, "cpu")):
        params = parameters([(900, 300), (3, 70_001), (2, 300, 257), (40, 5000)], torch.float64)
        params[3].data = params[3].data.T.contiguous().T
        torch.set_num_threads(threads)
        try:
            results.append(train(make(params, offload=where, **STORAGE[storage]), params, 2))
        finally:
            torch.set_num_threads(before)
    for other in results[1:3]:
        assert_same(other, results[0])
    assert_same(results[3][:3], results[0][:3])
    torch.testing.assert_close(results[3][3], results[0][3], rtol=1e-13, atol=1e-13)


@pytest.mark.parametrize("backend", ["llvm", "eager"])
@pytest.mark.parametrize("shape", [(50, 3), (50, 64), (50, 100), (50, 4, 20)])
def test_lazy_rows_keep_the_others(shape, backend, monkeypatch):
    monkeypatch.setenv("STEPFUSE_BACKEND", backend)
    (param,) = parameters([shape])
    weight, total = param.detach().double(), torch.zeros(*shape[:-1], 1, dtype=torch.float64)
    optimizer = sf.optim.RowwiseAdagrad([param], lr=0.1, weight_decay=0.5, lazy=True)
    for step, rows in enumerate(([7, 3, 49], list(range(0, 40)), [], [3])):
        values = random((len(rows), *shape[1:]), step)
        indices = torch.tensor([rows], dtype=torch.int64)
        param.grad = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
        optimizer.step()
        grad = values + 0.5 * weight[rows]
        total[rows] += grad.square().mean(-1, keepdim=True)
        weight[rows] -= 0.1 * grad / total[rows].sqrt()
    assert_near([param.detach(), optimizer.state[param]["sum"]], [weight, total])


def test_a_hashed_table_keeps_a_number_for_each_key():
    table = sf.nn.HashEmbedding(20, initializer="zeros", capacity=1)
    optimizer = sf.optim.RowwiseAdagrad(table.parameters(), lr=1.0)
    scale = torch.arange(20.0)
    for keys in ([5], [5, 9], [5, 11, 12]):
        if 11 in keys:
            table.erase([9])  # its slot passes to a new key, which must start afresh
        optimizer.zero_grad()
        (table(keys) * scale).sum().backward()
        optimizer.step()
    unit = -scale / scale.square().mean().sqrt()
    assert_near(table.get([5, 11, 12]), torch.stack([unit * (1 + 2**-0.5 + 3**-0.5), unit, unit]))


@pytest.mark.parametrize("rule", [both_ways, sf.rule(lambda p, g, s: p - sf.sum(g, axis=0))])
def test_lazy_rows_refuse_a_reduction_across_them(rule):
    param, table = torch.ones(4, 3), sf.nn.HashEmbedding(3)
    param.grad = torch.ones(4, 3).to_sparse(1)
    table([1]).sum().backward()
    for weight in (param, table.weight):
        before, optimizer = weight.detach().clone(), sf.optim.from_rule(rule)([weight], lazy=True)
        with pytest.raises(ValueError, match=r"across rows, along axis 0 of parameter 0.*only the rows"):
            optimizer.step()
        assert torch.equal(weight, before) and not optimizer.state


def test_ndim_picks_the_kernel_and_sizes_do_not():
    traced = []

    @sf.rule
    def rule(param, grad, state):
        traced.append(param.ndim)
        if param.ndim < 2:
            return param + param.size
        return param + (100 * param.shape[0] + param.shape[-1] if param.size > 10 else -1)

    params = [np.zeros(shape) for shape in [(), (7,), (9,), (2, 3), (4, 5), (6, 7), (2, 3, 4)]]
    stepper = sf.Stepper(rule, params)
    stepper.step(params)
    assert [param.flat[0] for param in params] == [1, 7, 9, -1, 405, 607, 204]
    assert traced == [0, 1, 2, 2, 3, 3]


@pytest.mark.parametrize(
    ("state", "axis", "message"),
    [
        ({}, 1, "axis=1"),
        ({}, (-2, -1), r"axis=\(-2, -1\)"),
        ({"s": sf.State(axis=-2)}, 0, "state.s: axis=-2"),
    ],
)
def test_a_bad_axis_names_the_parameter_and_its_shape(state, axis, message):
    rule = sf.rule(state=state)(lambda p, g, s: p - sf.sum(g, axis=axis) * (s.s if state else 1))
    with pytest.raises(
        ValueError, match=rf"parameter 1 \(bias\) has shape \(2,\): {message} is out of range"
    ):
        sf.optim.from_rule(rule)(torch.nn.Linear(3, 2).named_parameters())


@pytest.mark.parametrize(
    ("axis", "error", "message"),
    [
        (3, ValueError, r"x has shape \(2, 3, 4\): axis=3"),
        ((0, 2), ValueError, "neighbouring"),
        ((1, -2), ValueError, "distinct"),
        ((), TypeError, "names no axis"),
        (1.0, TypeError, "names no axis"),
        (True, TypeError, "names no axis"),
    ],
)
def test_bad_axes_in_a_kernel(axis, error, message):
    with pytest.raises(error, match=message):
        sf.kernel(lambda x: sf.sum(x, axis=axis))(np.ones((2, 3, 4)))


def test_state_of_the_wrong_extent_is_refused():
    rule = sf.rule(state={"s": sf.State(axis=-1)})(lambda p, g, s: setattr(s, "s", sf.sum(g, axis=0)) or p)
    with pytest.raises(TypeError, match="one number per row, but was given one per column"):
        sf.Stepper(rule, [np.ones((2, 3))])


def test_complex_parameters_have_no_axes_to_reduce():
    (param,) = parameters([(3, 4)], torch.complex64)
    with pytest.raises(ValueError, match="complex"):
        train(sf.optim.RowwiseAdagrad([param]), [param], 1)


def test_outputs_have_numpys_shapes():
    @sf.kernel
    def shapes(x, b, *, axis):
        return sf.sum(x, axis=axis), sf.min(b, axis=0), sf.mean(x, axis=(0, 1)), sf.min(x), b + x.shape[0]

    x, b = np.arange(6.0).reshape(2, 3), np.array([4.0, 2.0, 3.0])
    assert [a.tolist() for a in shapes(x, b, axis=0)] == [[[3, 5, 7]], [2], [[2.5]], 0, [[6, 4, 5]] * 2]
    assert shapes(x, b, axis=1)[0].tolist() == [[3], [12]]


def test_a_destination_may_take_a_reduction_along_axes():
    track = sf.kernel(inplace=((0, 0),))(lambda mean, x: (mean + sf.mean(x, axis=0), x - mean))
    mean = np.array([1.0, 2.0])
    _, centred = track(mean, np.array([[1.0, 2.0], [3.0, 6.0]]))
    assert (mean.tolist(), centred.tolist()) == ([3, 6], [[0, 0], [2, 4]])


@pytest.mark.parametrize("backend", ["llvm", "eager"])
def test_empty_axes(backend, monkeypatch):
    monkeypatch.setenv("STEPFUSE_BACKEND", backend)
    reduce = sf.kernel(lambda x: (sf.sum(x, axis=0), sf.max(x, axis=1)))
    assert [a.tolist() for a in reduce(np.ones((0, 2)))] == [[[0, 0]], []]
    assert [a.tolist() for a in reduce(np.ones((2, 0)))] == [[[]], [[-np.inf]] * 2]


FORMULAS = {
    "softmax": (
        lambda x, w: (e := sf.exp(x * w - sf.max(x * w, axis=-1))) / sf.sum(e, axis=-1),
        lambda x, w: (x * w).softmax(-1),
    ),
    "norms": (
        lambda x, w: (x - sf.mean(x, axis=(1, 2))) / sf.norm(x + w, axis=0) * sf.exp(w),
        lambda x, w: (x - x.mean((1, 2), keepdim=True)) / (x + w).norm(dim=0, keepdim=True) * w.exp(),
    ),
    "reduced": (
        lambda x, w: sf.min(x * w, axis=1) * sf.sum(w),
        lambda x, w: (x * w).amin(1, keepdim=True) * w.sum(),
    ),
}


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("other", every(3, [(3, 1), (5,), (2, 1, 1), (2, 1, 5), (2, 3, 5), ()]), ids=str)
def test_derivatives(name, other):
    ours, theirs = sf.nn.pointwise(FORMULAS[name][0]), FORMULAS[name][1]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 3, 5), other)]
    torch.testing.assert_close(ours(*inputs), theirs(*inputs))
    torch.testing.assert_close(torch.func.vmap(ours)(*(x[None] for x in inputs))[0], theirs(*inputs))
    assert gradcheck(ours, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(ours, inputs, fast_mode=True)


@pytest.mark.parametrize("other", [(256,), (64, 1, 1), (1, 32, 1), ()], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "permuted"])
def test_a_broadcast_input_gets_its_gradient_without_a_full_size_array(other, layout):
    x, bias = torch.randn(64, 32, 256), torch.randn(other, requires_grad=True)
    x = x if layout == "contiguous" else x.permute(2, 0, 1).contiguous().permute(1, 2, 0)
    output, seed = sf.nn.pointwise(lambda x, bias: sf.tanh(x + bias))(x, bias), torch.randn_like(x)
    assert output.stride() == x.stride()
    with torch.profiler.profile(profile_memory=True) as profile:
        output.backward(seed)
    assert max(event.cpu_memory_usage for event in profile.events()) < x.nbytes / 8
    expected = (seed * (1 - output.detach().double() ** 2)).sum_to_size(other)
    torch.testing.assert_close(bias.grad, expected, rtol=1e-5, atol=1e-4, check_dtype=False)


def test_centralization_can_be_offloaded():
    (param,) = parameters([(3, 16, 2)])
    start, grad = param.detach().clone(), random(param.shape, 1)
    mindspore.Momentum([{"params": [param], "grad_centralization": True}], 0.5, 0.0, offload="cpu")([grad])
    assert_near(param.detach(), start - 0.5 * (grad - grad.mean((1, 2), keepdim=True)))


def test_explain_shows_every_stage():
    text = sf.explain(sf.rules.adafactor, max_grad_norm=1.0, code=False)
    assert text.startswith("adafactor on float32: 4 passes, 28 bytes")
    for part in ("row_var (float32 per row)", "over the step", "axis=(-2,)", "sweep per column", "ranks"):
        assert part in text
    assert "variance (float32 per element)" in sf.explain(sf.rules.adafactor, ndim=1)
    assert sf.explain(sf.rules.rowwise_adagrad).startswith("rowwise_adagrad on float32: 1 pass, 12 bytes")
    assert "call orthogonalized" in sf.explain(
        sf.optim.Muon._rule, **sf.optim.Muon([torch.ones(2, 2)]).defaults
    )
