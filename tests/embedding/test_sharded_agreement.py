"""Ranks of a ShardedEmbedding that part ways raise, and checkpoints of a HashEmbedding are cut or refused."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import processes
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.optim import ZeroRedundancyOptimizer

import stepfuse as sf
from stepfuse.distributed import ShardedEmbedding
from stepfuse.nn import HashEmbedding

KEYS = torch.arange(-10, 10) * 2**32


def use_different_lookups():
    table = ShardedEmbedding(2)
    first, second = table([1]), table([2])
    with pytest.raises(RuntimeError, match="called backward through call"):
        (second if dist.get_rank() else first).sum().backward()
    assert table.weight.grad is None


def test_a_gradient_never_returns_through_another_lookup():
    processes.run(3, use_different_lookups)


def use_different_tables():
    tables = [ShardedEmbedding(2), ShardedEmbedding(2)]
    for call in (lambda t: t(KEYS), lambda t: t.put(KEYS, torch.ones(20, 2)), lambda t: t.erase(KEYS)):
        with pytest.raises(RuntimeError, match="called something else"):
            call(tables[dist.get_rank()])
    assert not any(map(len, tables))


def test_keys_never_reach_another_table():
    processes.run(2, use_different_tables)


def overflow_in_one_row(scaler):
    """Only the row's owner gets the inf."""
    table = ShardedEmbedding(2, initializer="ones")
    optimizer = sf.optim.SGD(table.parameters(), lr=1.0)
    factors = torch.ones(20, 1)
    factors[0] = torch.inf
    scaler.scale((table(KEYS) * factors).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    return table


def scale_gradients():
    table = overflow_in_one_row(ShardedGradScaler("cpu"))
    assert table.get(KEYS).eq(1).all()
    table = overflow_in_one_row(torch.amp.GradScaler("cpu"))
    with pytest.raises(RuntimeError, match="ShardedGradScaler"):
        table(KEYS)


def test_a_step_that_only_some_ranks_skip_is_an_error():
    processes.run(3, scale_gradients)


def step_under_zero():
    table = ShardedEmbedding(2, capacity=32)
    optimizer = ZeroRedundancyOptimizer(table.parameters(), sf.optim.SGD, lr=0.1)
    table(KEYS).sum().backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="ZeroRedundancyOptimizer"):
        table(KEYS)


def test_a_table_that_zero_has_overwritten_is_an_error():
    processes.run(2, step_under_zero)


def trained(model, steps):
    optimizer = sf.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(KEYS).sin().sum().backward()
        optimizer.step()
    return optimizer


def load_a_whole_table():
    whole, sharded = (torch.nn.Sequential(kind(2)) for kind in (HashEmbedding, ShardedEmbedding))
    state, saved = trained(whole, 2).state_dict(), whole.state_dict()
    sharded.load_state_dict(saved)
    assert saved.keys() == whole.state_dict().keys()
    assert sharded[0].global_len() == len(KEYS)
    assert torch.equal(sharded.eval()(KEYS + KEYS % 3), whole.eval()(KEYS + KEYS % 3))
    with pytest.raises(ValueError, match="HashEmbedding's optimizer state"):
        sf.optim.Adam(sharded.parameters()).load_state_dict(state)


def test_a_hash_embeddings_rows_load_but_its_optimizer_state_is_refused():
    processes.run(3, load_a_whole_table)


def resumed(saved):
    table = ShardedEmbedding(2)
    optimizer = sf.optim.Adam(table.parameters())
    table.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    return table, optimizer


def next_rows(table, optimizer):
    optimizer.zero_grad()
    table(KEYS).sin().sum().backward()
    optimizer.step()
    return table.get(KEYS)


def resume_and_step(saved):
    return next_rows(*resumed(saved))


def test_a_hash_embeddings_optimizer_state_is_sharded_by_way_of_one_process():
    whole = HashEmbedding(2)
    optimizer = trained(whole, 2)
    saved = [part.state_dict() for part in resumed((whole.state_dict(), optimizer.state_dict()))]
    expected = next_rows(whole, optimizer)
    for rows in processes.run(2, resume_and_step, saved):
        torch.testing.assert_close(rows, expected)


def through_distributed_checkpoint(folder, load):
    table = ShardedEmbedding(2)
    both = {"table": table, "optimizer": trained(table, 1 if load else 5)}
    (dcp.load if load else dcp.save)(both, checkpoint_id=folder)
    assert len(both["optimizer"].state) == 1
    return next_rows(*both.values())


def test_an_optimizer_that_is_given_to_distributed_checkpoint_as_it_is_resumes(tmp_path):
    expected = processes.run(3, through_distributed_checkpoint, tmp_path, False)[0]
    for rows in processes.run(2, through_distributed_checkpoint, tmp_path, True):
        torch.testing.assert_close(rows, expected)


def test_a_sharded_tables_optimizer_state_is_refused_for_a_hash_embedding():
    table = ShardedEmbedding(2)
    saved = trained(table, 1).state_dict()
    with pytest.raises(ValueError, match="ShardedEmbedding's state"):
        sf.optim.Adam(HashEmbedding(2).parameters()).load_state_dict(saved)
