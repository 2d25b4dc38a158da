"""Gradients and optimizer state, while slots appear and change owner."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import stepfuse as sf
from stepfuse.nn.embedding import HashEmbedding

SETTINGS = {
    "SGD": {"momentum": 0.9, "weight_decay": 0.1},
    "Adagrad": {"initial_accumulator_value": 0.5},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Adam": {"amsgrad": True},
    "ASGD": {"t0": 1},
}
REFUSED = ("AdamWScheduleFree", "CAME", "Muon", "Prodigy", "SOAP")
OPTIMIZERS = [name for name in sf.optim.__all__ if name[0].isupper() and name not in ("Adafactor", *REFUSED)]
STORAGE = [
    (torch.float32, {"state_dtype": torch.int8}),
    (torch.float32, {"state_dtype": torch.bfloat16}),
    (torch.float32, {"max_grad_norm": 0.5, "skip_nonfinite": True, "loss_scale": 4.0}),
    (torch.bfloat16, {"master_weights": True}),
    (torch.float16, {"master_weights": True}),
    (torch.bfloat16, {"stochastic_rounding": True}),
    (torch.float64, {}),
]


def build(name, params, **options):
    return getattr(sf.optim, name)(params, lr=0.05, **SETTINGS.get(name, {}), **options)


def step(table, optimizer, keys, grads):
    optimizer.zero_grad()
    table(keys).backward(grads.to(table.weight.dtype))
    optimizer.step()


def grads_by_key(table):
    dense = table.weight.grad.to_dense()
    slots = table._store.index.slots()
    assert dense.count_nonzero() == dense[slots].count_nonzero()  # free slots have none
    return dict(zip(table.keys().tolist(), dense[slots, 0].tolist()))


def churn(table):
    """Steps of (keys, ids). A key gets a new id each time that it comes back after being erased."""
    ids, count = {}, 0
    for number in range(8):
        keys = (torch.randint(10 + 6 * number, (25,)) << 40).tolist()
        for key in keys:
            if key not in ids:
                ids[key], count = count, count + 1
        yield torch.tensor(keys), torch.tensor([ids[key] for key in keys])
        table.erase(gone := keys[:4])
        ids = {key: value for key, value in ids.items() if key not in gone}


def assert_matches_fixed_rows(optimizer_for, reference_for, dtype=torch.float32, **tolerance):
    """The reference has a row for every id from the start, so it never grows and never reuses one."""
    table, fixed = HashEmbedding(5, dtype=dtype), torch.nn.Embedding(200, 5, sparse=True, dtype=dtype)
    optimizer, reference, known = optimizer_for(table.parameters()), reference_for(fixed.parameters()), 0
    plan = []
    for keys, ids in churn(scout := table.clone()):
        fixed.weight.data[ids] = scout.get(keys)
        plan.append((keys, ids))
    for keys, ids in plan:
        grads = torch.randint(-8, 9, (25, 5)) / 8  # sums of these are exact in any order
        step(table, optimizer, keys, grads)
        step(fixed, reference, ids, grads)
        torch.testing.assert_close(table.get(keys), fixed.weight.detach()[ids], **tolerance)
        table.erase(keys[:4])
        known = max(known, int(ids.max()))
    assert 16 < len(table.weight) < known  # it grew, and it reused slots


def test_matches_torchs_sparse_adam():
    assert_matches_fixed_rows(
        lambda params: sf.optim.SparseAdam(params, lr=0.1),
        lambda params: torch.optim.SparseAdam(params, lr=0.1),
    )


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_matches_torchs_adagrad_whose_state_does_not_start_at_zero():
    assert_matches_fixed_rows(
        lambda params: build("Adagrad", params),
        lambda params: torch.optim.Adagrad(params, lr=0.05, **SETTINGS["Adagrad"]),
    )


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("name", ["SparseAdam", "Adagrad"])
def test_torchs_own_optimizers_start_new_rows_afresh(name):
    def theirs(params):
        return getattr(torch.optim, name)(params, lr=0.1, **SETTINGS.get(name, {}))

    assert_matches_fixed_rows(theirs, theirs)


@pytest.mark.parametrize("resumed_by", [torch.optim.SparseAdam, sf.optim.SparseAdam])
def test_a_key_from_a_closure_inherits_no_state_through_torchs_checkpoint(resumed_by):
    table = HashEmbedding(1, initializer="zeros")
    optimizer = torch.optim.SparseAdam(table.parameters(), lr=0.1)
    for _ in range(3):
        step(table, optimizer, [1], torch.full((1, 1), 100.0))
    table.erase([1])
    resumed = resumed_by(table.parameters(), lr=0.1)
    resumed.load_state_dict(optimizer.state_dict())
    resumed.zero_grad()
    resumed.step(closure=lambda: (-table([2])).sum().backward())
    assert table.get([2]) > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("reloaded", [False, True])
def test_none_of_many_new_keys_inherits_state_in_torchs_optimizer(dtype, reloaded):
    table, keys = HashEmbedding(1, initializer="zeros", dtype=dtype), torch.arange(5000)
    optimizer = torch.optim.SparseAdam(table.parameters(), lr=0.1)
    step(table, optimizer, keys, torch.full((5000, 1), 100.0, dtype=dtype))
    table.erase(keys[1:])
    if reloaded:
        optimizer.load_state_dict(optimizer.state_dict())
    keys[1:] += 5000
    step(table, optimizer, keys, -torch.ones(5000, 1, dtype=dtype))
    assert table.get([0]) < -0.12 and (table.get(keys[1:]) > 0).all()  # the key that stayed has its momentum


@pytest.mark.parametrize("change", [lambda table: table.erase([1]), lambda table: table.get(range(100))])
def test_other_state_is_refused_once_keys_have_come_or_gone(change):
    table = HashEmbedding(1)
    optimizer = torch.optim.SGD(table.parameters(), momentum=0.9)
    for _ in range(2):
        step(table, optimizer, [1, 2], torch.ones(2, 1))
    change(table)
    before = table.get([2])
    with pytest.raises(RuntimeError, match=r"SGD keeps state.*stepfuse\.optim"):
        step(table, optimizer, [2], torch.ones(1, 1))
    assert table.get([2]) == before


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.filterwarnings("ignore:MuonAdamW has no matrix")
def test_every_optimizer_starts_new_rows_afresh(name):
    twin, options = ("AdamW", {"weight_decay": 0.1}) if name == "MuonAdamW" else (name, {})
    assert_matches_fixed_rows(lambda p: build(name, p), lambda p: build(twin, p, lazy=True, **options))


@pytest.mark.parametrize("name", ["Adam", "Adagrad"])
@pytest.mark.parametrize("dtype, options", STORAGE)
def test_a_reused_slot_is_as_good_as_an_unused_one(name, dtype, options):
    """Both tables put key 2 in the same slot at the same step, so even rounding noise must agree."""
    results = []
    for used in (True, False):
        torch.manual_seed(0)
        table = HashEmbedding(70, dtype=dtype)
        optimizer = build(name, table.parameters(), **options)
        table.get([0, 1])
        for _ in range(3):
            step(table, optimizer, [1 if used else 0], torch.randn(1, 70))
        table.erase([1])
        table.get([2])
        for count in (3, 20, 40):
            step(table, optimizer, torch.arange(2, count), torch.randn(count - 2, 70))
        results.append(table.get(torch.arange(2, 40)))
    assert torch.equal(*results)
    assert (results[0] != table.clone().get(torch.arange(2, 40))).float().mean() > 0.5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_masters_survive_growth(dtype):
    options = {"master_weights": True}
    assert_matches_fixed_rows(
        lambda p: build("Adam", p, **options),
        lambda p: build("Adam", p, lazy=True, **options),
        dtype,
        rtol=0,
        atol=0,
    )


def test_state_that_starts_from_the_weight_sees_the_new_row():
    @sf.rule(state={"anchor": sf.State(lambda param: param)})
    def anchored(param, grad, state, *, lr=0.5):
        return param - lr * (grad + param - state.anchor)

    kind = sf.optim.from_rule(anchored)
    assert_matches_fixed_rows(kind, lambda params: kind(params, lazy=True))


@pytest.mark.parametrize("options", [{"ema_decay": 0.9}, {"offload": "cpu"}])
def test_keywords_that_cannot_be_lazy_are_refused(options):
    with pytest.raises(ValueError, match="hashed table"):
        sf.optim.Adam(HashEmbedding(2).parameters(), **options)


def test_muon_alone_refuses_a_table():
    with pytest.raises(ValueError, match="hashed table"):
        build("Muon", HashEmbedding(2).parameters())


def test_adafactor_treats_the_named_rows_as_one_vector():
    table, keys = HashEmbedding(3), torch.arange(40) << 40
    vector = table.get(keys).flatten()
    optimizer, oracle = build("Adafactor", table.parameters()), torch.optim.Adafactor([vector], lr=0.05)
    for _ in range(4):
        vector.grad = torch.randn(120)
        step(table, optimizer, keys, vector.grad.view(40, 3))
        oracle.step()
    torch.testing.assert_close(table.get(keys).flatten(), vector)


def test_rows_that_a_step_did_not_name_stay_put():
    table = HashEmbedding(3)
    optimizer = sf.optim.AdamW(table.parameters(), lr=0.1, weight_decay=0.5)
    step(table, optimizer, [1, 2], torch.randn(2, 3))
    before = table.get([1, 2])
    step(table, optimizer, [2], torch.randn(1, 3))
    assert (table.get([1, 2]) == before).all(1).tolist() == [True, False]


@pytest.mark.parametrize("when", ["before backward", "before step"])
@pytest.mark.parametrize("change", ["grow", "erase", "replace", "return", "load", "put"])
def test_a_gradient_reaches_its_own_key_or_none(when, change):
    table, other = HashEmbedding(1, initializer="zeros"), HashEmbedding(1, initializer="zeros")
    optimizer = sf.optim.SGD(table.parameters(), lr=1.0)
    other.get([7, 8, 9])
    keys = torch.tensor([1, 2, 2, 3])
    loss = (table(keys).flatten() * torch.tensor([1.0, 2.0, 4.0, 8.0])).sum()
    keys.fill_(7)  # a loader may reuse its buffer
    if when == "before step":
        loss.backward()
    expected = {1: -1.0, 2: -6.0, 3: -8.0}
    if change == "grow":
        table.get(torch.arange(1000))
    elif change == "put":
        table.put([2], [[10.0]])
        expected[2] = 4.0
    elif change == "load":
        table.load_state_dict(other.state_dict())
        expected = {}
    else:
        table.erase([2])
        table.get({"erase": [], "replace": [5], "return": [2]}[change])
        del expected[2]
    if when == "before backward":
        loss.backward()
    optimizer.step()
    assert {k: v for k, v in zip(table.keys().tolist(), table.values()[:, 0].tolist()) if v} == expected


def test_eviction_between_forward_and_backward_drops_the_gradient():
    table = HashEmbedding(1, evict_after=1)
    optimizer = sf.optim.SGD(table.parameters())
    late = table([1, 2]).sum()
    for _ in range(2):
        step(table, optimizer, [2], torch.ones(1, 1))
    table.get([3])
    optimizer.zero_grad()
    late.backward()
    assert grads_by_key(table) == {2: 1.0, 3: 0.0}


@pytest.mark.parametrize("set_to_none", [True, False])
def test_lookups_and_backward_passes_accumulate_across_growth(set_to_none):
    table = HashEmbedding(1)
    for round_ in range(1, 3):
        table.zero_grad(set_to_none)
        count = 50 * round_**2
        first = table([0, 1]).sum() + 2 * table(torch.arange(count // 2)).sum()
        first.backward(retain_graph=True)
        (4 * table(torch.arange(count)).sum()).backward()
        first.backward()
        assert grads_by_key(table) == {k: 2 * (k < 2) + 4 * (k < count // 2) + 4 for k in range(count)}


def test_a_dense_gradient_from_using_the_weight_directly():
    table = HashEmbedding(1)
    table.get([1, 2])
    table.weight.sum().backward()
    table.erase([1])
    table(torch.arange(2, 40)).sum().backward()
    assert grads_by_key(table) == {key: 1 + (key == 2) for key in range(2, 40)}


def test_the_gradient_has_memory_of_its_own():
    table, given = HashEmbedding(2), torch.ones(3, 2)
    table([1, 2, 3]).backward(given)
    table.weight.grad.mul_(5)
    assert (given == 1).all()


def test_autograd_grad_returns_the_gradient_and_leaves_the_table_alone():
    table = HashEmbedding(1)
    (grad,) = torch.autograd.grad(table([4, 4, 6]).sum(), table.weight)
    assert grad.to_dense()[:3, 0].tolist() == [2, 1, 0]
    assert table.weight.grad is None


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_is_no_new_sighting(reentrant):
    table, scale = HashEmbedding(1, initializer="ones", admit_after=2), torch.ones(1, requires_grad=True)
    checkpoint(lambda s: (table([1, 2, 2]) * s).square(), scale, use_reentrant=reentrant).sum().backward()
    assert grads_by_key(table) == {2: 4.0}


def test_a_skipped_step_does_not_age_keys_or_use_up_fresh_state():
    results = []
    for overflow in (False, True):
        table = HashEmbedding(1, seed=0, evict_after=2)
        optimizer = sf.optim.Adam(table.parameters(), lr=0.1, skip_nonfinite=True)
        step(table, optimizer, [1, 2], torch.tensor([[1.0], [2.0]]))
        table.erase([2])
        for _ in range(3 * overflow):
            step(table, optimizer, [3], torch.tensor([[torch.inf]]))
        step(table, optimizer, [3], torch.tensor([[-0.5]]))
        results.append([part.tolist() for part in table.items()])
    assert results[0] == results[1] and results[0][0] == [1, 3]


def test_eviction_counts_optimizer_steps_and_outlasts_a_32_bit_clock():
    table = HashEmbedding(1, evict_after=2)
    table._store.clock = 2**32 - 2
    optimizer, present = sf.optim.SGD(table.parameters()), []
    step(table, optimizer, [1], torch.ones(1, 1))
    for _ in range(3):
        optimizer.zero_grad()
        for _ in range(3):
            table([2]).sum().backward()
        table.eval()([1])  # evaluation is no use of a key
        table.train()
        optimizer.step()
        present.append(1 in table)
    assert present == [True, False, False]


def test_growth_in_inference_mode_leaves_the_table_trainable():
    table = HashEmbedding(1, initializer="zeros")
    with torch.inference_mode():
        table(torch.arange(100))
    step(table, sf.optim.SGD(table.parameters(), lr=1.0), [5], torch.ones(1, 1))
    assert table[5] == -1


def test_a_frozen_table_gets_no_gradient():
    assert not HashEmbedding(1).requires_grad_(False)([1]).requires_grad


def test_grad_scaler_and_a_dense_layer_in_one_optimizer():
    results = []
    for scaler in (
        torch.amp.GradScaler("cpu", init_scale=1024.0),
        torch.amp.GradScaler("cpu", enabled=False),
    ):
        torch.manual_seed(0)
        model = torch.nn.Sequential(HashEmbedding(3), torch.nn.Linear(3, 1))
        optimizer = sf.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        for count in (5, 30, 60):
            optimizer.zero_grad()
            scaler.scale(model(torch.arange(count)).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
        results.append(model[0].values())
    assert torch.equal(*results)


def test_runs_inside_a_compiled_model():
    model = torch.nn.Sequential(HashEmbedding(1, initializer="ones"), torch.nn.ReLU())
    compiled = torch.compile(model, backend="aot_eager")
    for start in (0, 10):
        compiled(torch.arange(start, start + 12)).sum().backward()
    assert grads_by_key(model[0]) == {key: 1 + (key in (10, 11)) for key in range(22)}


@pytest.mark.gpu
def test_rows_on_a_gpu_follow_the_cpu():
    tables = [HashEmbedding(5, seed=0, evict_after=2).to(device) for device in ("cpu", "cuda")]
    optimizers = [build("Adam", table.parameters()) for table in tables]
    for keys, _ in churn(tables[0].clone()):
        grads = torch.randn(25, 5)
        for table, optimizer in zip(tables, optimizers):
            step(table, optimizer, keys.to(table.weight.device), grads.to(table.weight.device))
            table.erase(keys[:4])
    torch.testing.assert_close(tables[1].items(), tables[0].items(), check_device=False)


@sf.rule(state={"first": sf.State(), "size": sf.State(axis=-1), "count": sf.State(scalar=True)})
def remembers_its_first(param, grad, state):
    state.count = state.count + 1
    if state.fresh("first"):
        state.first, state.size = grad, sf.sum(grad, axis=-1)
    return param - state.first - state.size


@pytest.mark.parametrize("backend", ["llvm", "eager"])
def test_state_is_fresh_for_each_new_key(backend, monkeypatch):
    monkeypatch.setenv("STEPFUSE_BACKEND", backend)
    makers = {
        lambda params: sf.optim.SGD(params, lr=1.0, momentum=0.9, dampening=0.9): [1 + 1.1, 2, 3],
        sf.optim.from_rule(remembers_its_first): [3 + 3, 6, 9],
    }
    for make, moves in makers.items():
        table = sf.nn.HashEmbedding(2, initializer="zeros", capacity=1)
        optimizer = make(table.parameters())
        for step, keys in enumerate(([1, 7], [1, 2], [3]), 1):
            optimizer.zero_grad()
            (step * table(keys)).sum().backward()
            optimizer.step()
            table.erase([7])
        torch.testing.assert_close(-table.get([1, 2, 3])[:, 0], torch.tensor(moves, dtype=torch.float32))
