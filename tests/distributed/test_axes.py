"""Rules with axes on shards, cut along either axis, against the same rules on whole tensors."""

import pytest
import torch
from support import processes
from support.sampling import every
from support.sharding import drawn, mesh, snapshot
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import stepfuse as sf

SHAPES = [(161, 8), (1, 8), (5, 70), (4, 2, 3)]
CLIPPED = {"max_grad_norm": 1.0, "ema_decay": 0.5}


@sf.rule(
    state={"peak": sf.State(lambda param: sf.max(param, axis=0), axis=0), "size": sf.State(axis=(-2, -1))}
)
def nested(param, grad, state, *, lr):
    state.peak = sf.maximum(state.peak, sf.max(grad, axis=0))
    state.size = state.size + sf.norm(grad - sf.min(grad, axis=-1), axis=(-2, -1))
    return param - lr * grad * sf.sum(state.peak) / (state.size + param.shape[0] + 2 * param.shape[1])


def trained(name, place, keywords):
    make = sf.optim.from_rule(nested) if name == "nested" else getattr(sf.optim, name)
    params = [torch.nn.Parameter(place(weight)) for weight in drawn(SHAPES, torch.float32, 0)]
    optimizer = make(params, lr=0.05, **keywords)
    for step in range(4):
        if step == 2:
            saved, optimizer = optimizer.state_dict(), make(params, lr=1.0, **keywords)
            optimizer.load_state_dict(saved)
        for param, grad in zip(params, drawn(SHAPES, torch.float32, step + 1)):
            param.grad = place(grad)
        optimizer.step()
    return snapshot(params, optimizer)


def on_shards(shape, placements, keywords):
    def place(tensor):
        return distribute_tensor(tensor, mesh(*shape), placements, src_data_rank=None)

    return {name: trained(name, place, keywords) for name in ("nested", "Adafactor", "RowwiseAdagrad")}


def compare(size, shape, placements, keywords):
    """The whole tensors are trained here, so that the ranks need not all compile those kernels too."""
    results = processes.run(size, on_shards, shape, placements, keywords)
    expected = {name: trained(name, torch.clone, keywords) for name in results[0]}
    torch.testing.assert_close(results, [expected] * size)


@pytest.mark.parametrize("case", every(2, [(0, {}), (0, CLIPPED), (1, CLIPPED), (1, {})]), ids=str)
def test_cut_along_one_axis(case):
    axis, keywords = case
    compare(3, (), [Shard(axis)], keywords)


@pytest.mark.parametrize("placements", every(2, [[Shard(0), Shard(1)], [Replicate(), Shard(1)]]), ids=str)
@pytest.mark.parametrize("keywords", every(2, [CLIPPED, {}]), ids=str)
def test_two_dimensional_meshes(placements, keywords):
    compare(4, (2, 2), placements, keywords)
