"""Library calls and totals on shards, against the same rules on whole tensors."""

import pytest
import torch
import torch.distributed as dist
from support import processes
from support.rules import with_calls, with_totals
from support.sampling import every
from support.sharding import drawn, mesh, snapshot
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import stepfuse as sf

SHAPES = [(161, 8), (1, 8), (5, 70), (5, 70), (2, 1)]
CLIPPED = {"max_grad_norm": 1.0, "ema_decay": 0.5}
OPTIMIZERS = {"calls": sf.optim.from_rule(with_calls), "totals": sf.optim.from_rule(with_totals)}
OPTIMIZERS |= {"Muon": sf.optim.Muon, "MuonAdamW": sf.optim.MuonAdamW}


def trained(name, place, keywords):
    params = [torch.nn.Parameter(place(weight)) for weight in drawn(SHAPES, torch.float32, 0)]
    optimizer = OPTIMIZERS[name](params, lr=0.05, **keywords)
    for step in range(4):
        if step == 2:
            saved, optimizer = optimizer.state_dict(), OPTIMIZERS[name](params, lr=1.0, **keywords)
            optimizer.load_state_dict(saved)
        for param, grad in zip(params, drawn(SHAPES, torch.float32, step + 1)):
            param.grad = place(grad)
        optimizer.step()
    return snapshot(params, optimizer)


def on_shards(shape, placements, keywords):
    def place(tensor):
        return distribute_tensor(tensor, mesh(*shape), placements, src_data_rank=None)

    return {name: trained(name, place, keywords) for name in OPTIMIZERS}


def compare(size, shape, placements, keywords):
    """The whole tensors are trained here, so that the ranks need not all compile those kernels too."""
    results = processes.run(size, on_shards, shape, placements, keywords)
    expected = {name: trained(name, torch.clone, keywords) for name in results[0]}
    torch.testing.assert_close(results, [expected] * size)


@pytest.mark.parametrize("case", every(2, [(0, {}), (0, CLIPPED), (1, CLIPPED), (1, {})]), ids=str)
def test_cut_along_one_axis(case):
    axis, keywords = case
    compare(3, (), [Shard(axis)], keywords)


@pytest.mark.parametrize(
    "placements", every(3, [[Shard(0), Shard(1)], [Shard(0), Shard(0)], [Replicate(), Shard(0)]]), ids=str
)
@pytest.mark.parametrize("keywords", every(2, [CLIPPED, {}]), ids=str)
def test_two_dimensional_meshes(placements, keywords):
    compare(4, (2, 2), placements, keywords)


def worked_on(fail):
    seen = []

    def note(matrix):
        if fail:
            raise ArithmeticError("no")
        seen.append(int(matrix[0, 0]))
        return matrix

    params = [
        distribute_tensor(torch.zeros(5 + index % 2, 4), mesh(), [Shard(0)]) for index in range(fail or 6)
    ]
    for index, param in enumerate(params):
        param.grad = torch.full_like(param, index)
    optimizer = sf.optim.from_rule(sf.rule(lambda param, grad, state: param - sf.call(note, grad)))(params)
    try:
        optimizer.step()
    except (ArithmeticError, RuntimeError) as error:
        return type(error).__name__
    return seen


def test_each_matrix_has_one_owner():
    seen = processes.run(3, worked_on, 0)
    assert sorted(index for own in seen for index in own) == list(range(6))
    assert list(map(len, seen)) == [2, 2, 2]


def test_an_owners_error_reaches_every_rank():
    assert processes.run(3, worked_on, 1) == ["ArithmeticError", "RuntimeError", "RuntimeError"]


def under_zero():
    results = []
    for partitioned in (False, True):
        params = [torch.nn.Parameter(weight) for weight in drawn(SHAPES[:2], torch.float32, 0)]
        optimizer = OPTIMIZERS["totals"](params)
        if partitioned:  # one rank has no parameter, and another no gradient at first
            optimizer = ZeroRedundancyOptimizer(params, OPTIMIZERS["totals"], norm_group=dist.group.WORLD)
        for step in range(3):
            for param, grad in zip(params[: step + 1], drawn(SHAPES, torch.float32, step + 1)):
                param.grad = grad
            optimizer.step()
        results.append(params)
    torch.testing.assert_close(*results)


def test_totals_span_a_norm_group():
    processes.run(3, under_zero)
