"""Row-sparse gradients, for every rule."""

import pytest
import torch
from support.optimizers import (
    ADAMW,
    BY_NAME,
    CASES,
    NEED_ALL_ROWS,
    assert_near,
    assert_same,
    each,
    each_storage,
    parameters,
    random,
    snapshot,
    through_a_file,
)

import stepfuse as sf

ROWS = [[7, 2, 7, 0, 7], [], [3, 2, 2], [8, 7]]


def sparse(rows, shape, seed, dtype=torch.float32):
    indices = torch.tensor([rows], dtype=torch.int64)
    return torch.sparse_coo_tensor(
        indices, random((len(rows), *shape[1:]), seed, dtype), shape, check_invariants=False
    )


def run(make, shape, dtype=torch.float32, dense=False, steps=ROWS, **keywords):
    table, bias = params = parameters([shape, (2, 3)], dtype)
    optimizer = make(params, **keywords)
    for step, rows in enumerate(steps):
        table.grad, bias.grad = sparse(rows, shape, step, dtype), random((2, 3), step, dtype)
        if dense:
            table.grad = table.grad.to_dense()
        optimizer.step()
    return params, optimizer


@each()
@pytest.mark.parametrize("backend", ["llvm", "eager"])
def test_the_default_is_the_dense_result(case, backend, monkeypatch):
    monkeypatch.setenv("STEPFUSE_BACKEND", backend)
    # A few rows leave most of SOAP's bases to rounding errors, so its oracle must round as it does.
    dtype = torch.float32 if case.name == "SOAP" else torch.float64
    assert_near(run(case.ours, (9, 70))[0], run(case.oracle, (9, 70), dtype, dense=True)[0])


@each_storage
@pytest.mark.parametrize("shape", [(9,), (9, 1), (9, 3, 50), (9, 20_000)])
def test_the_default_is_the_dense_result_in_any_storage(storage, shape):
    steps = [[8, 1, 4], [], [4, 5]]
    sides = (
        run(ADAMW.ours, shape, torch.bfloat16, dense, steps, max_grad_norm=2.0, **storage)
        for dense in (False, True)
    )
    assert_same(*(snapshot(optimizer) for _, optimizer in sides))


@each([case for case in CASES if case.name not in NEED_ALL_ROWS])
@pytest.mark.parametrize("backend", ["llvm", "eager"])
def test_lazy_is_the_rule_on_the_named_rows_alone(case, backend, monkeypatch):
    monkeypatch.setenv("STEPFUSE_BACKEND", backend)
    steps, named = [[7, 2, 7], [2, 7], [2, 2, 7, 2]], [2, 7]
    (table, _), _ = run(case.ours, (9, 21), steps=steps, lazy=True)
    expected = random((9, 21), 0, torch.float64)
    part = expected[named]
    oracle = case.oracle([part])
    for step, rows in enumerate(steps):
        part.grad = sparse(rows, (9, 21), step, torch.float64).to_dense()[named]
        oracle.step()
    expected[named] = part
    assert_near(table, expected)


@each_storage
@pytest.mark.parametrize("width", [5, 64, 100])
def test_lazy_touches_only_the_named_rows_and_their_state(storage, width):
    storage = {**storage, "ema_decay": None}
    if storage.get("state_dtype") == "int4":
        width += 32  # shorter lazy rows keep 8 bits
    (table, _), lazy = run(ADAMW.ours, (9, width), torch.bfloat16, lazy=True, **storage)
    (_, _), full = run(ADAMW.ours, (9, width), torch.bfloat16, lazy=True, **storage)
    full.param_groups[0]["lazy"] = False
    before = snapshot(lazy)
    for optimizer in (lazy, full):
        optimizer.param_groups[0]["params"][0].grad = sparse([3, 8], (9, width), 9, torch.bfloat16)
        optimizer.step()
    arrays = [{"table": params[0], **state[0]} for params, state in (before, snapshot(lazy), snapshot(full))]
    for name in arrays[0].keys() - {"step"}:
        expected = arrays[0][name].clone()
        expected[[3, 8]] = arrays[2][name][[3, 8]]
        assert_same(arrays[1][name], expected)
    assert not torch.equal(table, before[0][0])


@pytest.mark.parametrize("lazy", [False, True])
def test_repeated_rows_are_summed_before_the_norm_and_the_finite_check(lazy):
    table = torch.zeros(4, 1)
    optimizer = sf.optim.SGD([table], lr=1.0, max_grad_norm=2.5, skip_nonfinite=True, lazy=lazy)
    for values in ([1.0, 4.0, 2.0], [3e38, 0.0, 3e38]):
        table.grad = torch.sparse_coo_tensor(
            [[1, 3, 1]], torch.tensor(values)[:, None], (4, 1), check_invariants=True
        )
        optimizer.step()
        assert optimizer.skipped == (values[0] > 1)
        assert table.flatten().tolist() == pytest.approx([0, -1.5, 0, -2])


@pytest.mark.parametrize("form", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_gradients_that_name_single_elements(form):
    param, grad = random((6, 5), 0).t(), random((5, 6), 1).relu()
    expected = param * (1 - 0.25 * (grad != 0)) - 0.5 * grad
    stepper = sf.Stepper(sf.rules.sgd, [param], lr=0.5, weight_decay=0.5, lazy=True)
    stepper.step([form(grad)])
    assert_same(param, expected)


@pytest.mark.parametrize("index", [9, -1, 2**40])
@pytest.mark.parametrize("lazy", [False, True])
def test_an_index_out_of_range_is_an_error_before_any_write(index, lazy):
    (table, _), optimizer = run(ADAMW.ours, (9, 4), lazy=lazy)
    before = snapshot(optimizer)
    table.grad = sparse([1, index], (9, 4), 0)
    with pytest.raises(IndexError, match=f"parameter 0 names index {index}"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


def test_a_false_claim_to_be_coalesced_does_no_harm():
    table = torch.zeros(3, 1)
    table.grad = sparse([2, 2], (3, 1), 0)._coalesced_(True)
    sf.optim.Adagrad([table], lr=1.0, lazy=True).step()
    assert table.abs().flatten().tolist() == [0, 0, 1]


def test_sparse_adam_trains_an_embedding_as_torchs_does_across_checkpoints():
    weights = []
    for makers in ((sf.optim.SparseAdam, torch.optim.SparseAdam) * 2, (torch.optim.SparseAdam,) * 4):
        layer, saved = torch.nn.Embedding.from_pretrained(random((9, 5), 0), freeze=False, sparse=True), None
        for make, rows in zip(makers, ROWS):
            optimizer = make(layer.parameters(), lr=0.1, eps=0.05, betas=(0.6, 0.7))
            optimizer.load_state_dict(saved or optimizer.state_dict())
            optimizer.zero_grad()
            layer(torch.tensor(rows, dtype=torch.int64)).square().sum().backward()
            optimizer.step()
            saved = through_a_file(optimizer.state_dict())
        weights.append(layer.weight)
    torch.testing.assert_close(*weights)


def test_what_cannot_be_lazy_is_refused():
    with pytest.raises(RuntimeError, match="does not support dense"):
        run(sf.optim.SparseAdam, (9, 2))
    with pytest.raises(ValueError, match="less than whole rows"):
        run(ADAMW.ours, (9,), lazy=True, state_dtype=torch.int8)
    with pytest.raises(ValueError, match="lazy=True"):
        run(BY_NAME["Adafactor"].ours, (9, 2), lazy=True)
