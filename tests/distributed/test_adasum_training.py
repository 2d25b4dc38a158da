"""AdaSum over several steps: optimizer state, storage options, overflow and checkpoints."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from support import processes
from support.adasum import assert_identical, drawn, oracle
from support.optimizers import ready

import stepfuse as sf
from stepfuse.distributed import AdaSum

SHAPES = [(9, 70), (5,), (3, 3)]
MODES = ["grad", "delta"]


def start(dtype=torch.float32):
    return [weight.to(dtype).requires_grad_() for weight in drawn(SHAPES, 0, torch.bfloat16, step=99)]


def gradients(rank, step, dtype):
    """The last parameter has a gradient on odd steps only, and then not on rank 0."""
    grads = [grad.to(dtype) for grad in drawn(SHAPES, rank, torch.bfloat16, step)]
    return [*grads[:-1], grads[-1] if step % 2 and rank else None]


def master(optimizer, param):
    state = optimizer.state.get(param, {})
    if "master_bits" in state:
        return (param.detach().float().view(torch.int32) + state["master_bits"]).view(torch.float32)
    return state.get("sf_master", param.detach())


def train(
    kind, options, mode, dtype=torch.float32, steps=range(4), overflows=(), resume_at=None, scaled=False
):
    """The weights in full precision, and their averages."""
    rank, params = dist.get_rank(), start(dtype)
    optimizer = AdaSum(kind(params, **options), mode)
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0, enabled=scaled)
    for step in steps:
        if step == resume_at:
            saved, params = copy.deepcopy((optimizer.state_dict(), params))
            optimizer = AdaSum(kind(params, **options), mode)
            optimizer.load_state_dict(saved)
        factor = float(scaler.scale(torch.tensor(1.0)))
        for param, grad in zip(params, gradients(rank, step, dtype)):
            param.grad = None if grad is None else grad * factor
        if step in overflows and rank == dist.get_world_size() - 1:
            params[1].grad[2] = math.inf if step else math.nan
        scaler.step(optimizer)
        scaler.update()
        assert optimizer.skipped == (step in overflows)
        assert getattr(optimizer.optimizer, "skipped", optimizer.skipped) == optimizer.skipped
        optimizer.zero_grad()
    assert not any("ema_decay" in group for group in optimizer.param_groups)
    averages = [state["sf_ema"] for param in params if "sf_ema" in (state := optimizer.state[param])]
    return [master(optimizer, param) for param in params], averages


def serial(kind, options, mode, size, decay=None):
    """The same training in float64, with one torch optimizer for each rank."""
    replicas = [start(torch.float64) for _ in range(size if mode == "delta" else 1)]
    optimizers = [kind(params, **options) for params in replicas]
    weights = [param.detach().clone() for param in replicas[0]]
    averages = [weight.clone() for weight in weights]
    counts = [0] * len(weights)  # of each average's updates, which start with the first gradient
    for step in range(4):
        grads = [gradients(rank, step, torch.float64) for rank in range(size)]
        moved = [any(grad is not None for grad in column) for column in zip(*grads)]
        counts = [count + bool(count or moves) for count, moves in zip(counts, moved)]
        if mode == "grad":
            filled = [
                [torch.zeros_like(w) if g is None else g for g, w in zip(own, weights)] for own in grads
            ]
            grads = [[oracle(column) if moves else None for column, moves in zip(zip(*filled), moved)]]
        for params, optimizer, own in zip(replicas, optimizers, grads):
            for param, weight, grad in zip(params, weights, own):
                param.data, param.grad = weight.clone(), grad
            optimizer.step()
        for weight, average, count, column in zip(weights, averages, counts, zip(*replicas)):
            weight += oracle([param.detach() - weight for param in column])
            if decay is not None:
                average.lerp_(weight, 1 - min(decay, count / (9 + count)))
    return weights, averages if decay is not None else []


def assert_near(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=4e-6, check_dtype=False)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [1, 3, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 4, 5))])
@pytest.mark.parametrize("kind", [sf.optim.AdamW, torch.optim.AdamW])
def test_follows_the_serial_run(kind, size, mode):
    results = processes.run(size, train, kind, {"lr": 0.05}, mode)
    assert_identical(results)
    assert_near(results[0], serial(torch.optim.AdamW, {"lr": 0.05}, mode, size))


@pytest.mark.parametrize("offload", [None, "cpu"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_masters_and_the_average_follow_the_combined_update(dtype, offload):
    hypers = {"lr": 1e-3, "momentum": 0.9}  # steps of less than one bfloat16 spacing
    options = {**hypers, "master_weights": True, "ema_decay": 0.7, "offload": offload}
    results = processes.run(3, train, sf.optim.SGD, options, "delta", dtype)
    assert_identical(results)
    assert_near(results[0], serial(torch.optim.SGD, hypers, "delta", 3, decay=0.7))


def test_the_average_follows_combined_gradients():
    results = processes.run(3, train, sf.optim.Adam, {"lr": 0.05, "ema_decay": 0.7}, "grad")
    assert_near(results[0], serial(torch.optim.Adam, {"lr": 0.05}, "grad", 3, decay=0.7))


def rounded_descent():
    """Two ranks whose steps are far below one bfloat16 spacing."""
    weight = torch.full((100_000,), 1.5, dtype=torch.bfloat16, requires_grad=True)
    optimizer = AdaSum(sf.optim.SGD([weight], lr=2**-7, stochastic_rounding=True))
    weight.grad = torch.full_like(weight, [0.5, 0.125][dist.get_rank()])
    alone = weight.detach().clone().requires_grad_()
    alone.grad = weight.grad
    sf.optim.SGD([alone], lr=2**-7, stochastic_rounding=True).step()
    optimizer.step()
    return weight.detach().double() - 1.5, alone.detach().double() - 1.5


def test_the_combined_update_is_rounded_without_bias():
    (first, first_alone), (second, second_alone) = processes.run(2, rounded_descent)
    assert torch.equal(first, second)
    assert float(first.mean()) == pytest.approx(float(oracle([first_alone, second_alone]).mean()), rel=0.02)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("scaled", [False, True], ids=["plain", "GradScaler"])
@pytest.mark.parametrize(
    ("size", "kind", "options"),
    [(3, sf.optim.Adam, {"skip_nonfinite": True, "ema_decay": 0.5}), (2, torch.optim.SGD, {"momentum": 0.9})],
)
def test_an_overflow_on_one_rank_makes_all_skip(size, kind, options, scaled, mode):
    results = processes.run(size, train, kind, options, mode, steps=range(6), overflows=(0, 3), scaled=scaled)
    assert_identical([*results, processes.run(size, train, kind, options, mode, steps=(1, 2, 4, 5))[0]])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "options",
    [{"master_weights": True, "ema_decay": 0.9}, {"stochastic_rounding": True, "state_dtype": torch.int8}],
)
def test_a_resumed_run_is_bit_identical(options, mode):
    arguments = (3, train, sf.optim.Adam, options, mode, torch.bfloat16)
    assert_identical([*processes.run(*arguments, resume_at=2), *processes.run(*arguments)])


def sparse_step(mode):
    rank, table = dist.get_rank(), torch.zeros(6, 2, requires_grad=True)
    optimizer = AdaSum(sf.optim.SGD([table], lr=1.0, lazy=True), mode)
    if rank:
        rows = torch.tensor([[rank, 4, 4]])
        table.grad = torch.sparse_coo_tensor(rows, drawn([(3, 2)], rank)[0], (6, 2), check_invariants=True)
    given = torch.zeros(6, 2) if table.grad is None else table.grad.to_dense()
    optimizer.step()
    if mode == "grad":
        assert table.grad.indices().tolist() == [[1, 2, 4]]
    return -table.detach(), given


@pytest.mark.parametrize("mode", MODES)
def test_sparse_gradients(mode):
    results, given = zip(*processes.run(3, sparse_step, mode))
    assert_identical(results)
    assert_near(results[0], oracle(given))


def every_optimizer(mode):
    weights = {}
    for name in sorted(set(sf.optim.__all__) - {"from_rule", "muon_groups", "SparseAdam"}):
        params = start()[:1]
        optimizer = AdaSum(ready(getattr(sf.optim, name)(params, lr=0.1)), mode)
        for step in range(2):
            params[0].grad = gradients(dist.get_rank(), step, torch.float32)[0]
            optimizer.step()
        weights[name] = params[0].detach()
        assert not torch.equal(weights[name], start()[0]), name
    return weights


@pytest.mark.parametrize("mode", MODES)
def test_ranks_agree_under_every_optimizer(mode):
    assert_identical(processes.run(2, every_optimizer, mode))
