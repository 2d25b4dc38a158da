"""`table.bag`, against torch's `embedding_bag` on a plain matrix."""

import pytest
import torch
import torch.distributed as dist
from support import processes
from support.optimizers import random
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import stepfuse as sf
from stepfuse.distributed import ShardedEmbedding

KEYS = (torch.tensor([5, 3, 0, 7, 1, 6, 2, 4]) - 4) << 50
BATCHES = {
    "ragged": ([3, 1, 3, 3, 7, 0, 1, 5], [0, 0, 3, 4, 4, 8]),
    "matrix": ([[2, 6, 2], [6, 4, 0]], None),
    "only empty bags": ([], [0, 0]),
    "no bags": ([], []),
}


def filled(dtype=torch.float32, kind=sf.nn.HashEmbedding):
    table, weight = kind(5, dtype=dtype, seed=0), random((8, 5), 0, torch.float64).requires_grad_()
    table.put(KEYS, weight.detach())
    return table, weight


def integers(values):
    return None if values is None else torch.tensor(values, dtype=torch.int64)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted"])
@pytest.mark.parametrize("batch", BATCHES)
def test_values_and_gradients(batch, mode, dtype):
    (table, weight), (ids, offsets) = filled(dtype), map(integers, BATCHES[batch])
    ours = theirs = None
    if mode == "weighted":
        mode = "sum"
        ours, theirs = (random(ids.shape, 1, kind).requires_grad_() for kind in (dtype, torch.float64))
    found = table.bag(KEYS[ids], offsets, mode=mode, per_sample_weights=ours)
    expected = functional.embedding_bag(ids, weight, offsets, mode=mode, per_sample_weights=theirs)
    torch.testing.assert_close(found, expected.to(dtype))
    for result in (found, expected):
        result.backward(random(result.shape, 2, result.dtype))
    torch.testing.assert_close(
        table.weight.grad.to_dense()[table._store.index.find(KEYS.numpy())], weight.grad.to(dtype)
    )
    if ours is not None:
        torch.testing.assert_close(ours.grad, theirs.grad.to(dtype))


def trained_against_torch(kind, ranks=1, rank=0):
    table, weight = filled(torch.float64, kind)
    ours = sf.optim.SparseAdam(table.parameters(), lr=0.1, eps=0.1)
    theirs = torch.optim.SparseAdam([weight], lr=0.1, eps=0.1)
    for step in range(3):
        ours.zero_grad(), theirs.zero_grad()
        for sender in range(ranks):
            ids = (torch.tensor([0, 1, 1, 3]) * (step + 1) + sender)[: 0 if sender == step == 1 else 4] % 8
            offsets = torch.tensor([0, len(ids) // 4])
            (functional.embedding_bag(ids, weight, offsets, sparse=True).square().sum() / ranks).backward()
            if sender == rank:
                table.bag(KEYS[ids], offsets).square().sum().backward()
        ours.step(), theirs.step()
    torch.testing.assert_close(table.get(KEYS), weight.detach())


def test_training_follows_sparse_adam():
    trained_against_torch(sf.nn.HashEmbedding)


def on_shards():
    trained_against_torch(ShardedEmbedding, dist.get_world_size(), dist.get_rank())
    table = ShardedEmbedding(2, admit_after=4)
    table.bag([8, 8, 9], [0])
    return table.global_len()


def test_a_sharded_table_trains_alike_and_counts_repeats():
    assert processes.run(2, on_shards) == [1, 1]


def test_keys_are_admitted_as_in_a_lookup():
    table = sf.nn.HashEmbedding(2, admit_after=2, initializer="ones")
    scale = torch.ones((), requires_grad=True)
    bags = checkpoint(
        lambda x: x * table.bag([4, 9, 4], [0, 3], "sum", include_last_offset=True),
        scale,
        use_reentrant=False,
    )
    bags.sum().backward()
    assert (bags.tolist(), table.keys().tolist()) == ([[3, 3]], [4])
    assert table.weight.grad.to_dense().sum() == 4
    table.eval().bag([[9, 9]])
    assert len(table) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2],), "offsets is missing"),
        (([[1, 2]], [0]), "offsets is given"),
        (([1, 2], [1]), "starts at 0"),
        (([1, 2], []), "starts at 0"),
        (([1, 2], [0, 3]), "stays within 2"),
        (([1, 2], [0, 2, 1]), "never falls"),
        (([1, 2], [[0]]), "Give a vector"),
        (([1, 2], [0.0]), "offsets has dtype"),
        (([1, 2], [0], "min"), "mode='min'"),
        (([1, 2], [0], "mean", torch.ones(2)), 'mode="sum"'),
        (([1, 2], [0], "sum", torch.ones(3)), r"shape \(3,\)"),
        (([1, 2], [0], "sum", [1.0, 1.0]), "floating-point tensor"),
    ],
)
def test_bad_arguments_insert_nothing(arguments, message):
    table = sf.nn.HashEmbedding(2)
    with pytest.raises((TypeError, ValueError), match=message):
        table.bag(*arguments)
    assert len(table) == 0
