"""ShardedEmbedding on real processes, against one process that sees every rank's batch."""

import copy
import io
import os
import pathlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import processes
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.nn.parallel import DistributedDataParallel

import stepfuse as sf
from stepfuse.distributed.embedding import ShardedEmbedding
from stepfuse.nn.embedding import HashEmbedding, files

DIM, BATCH = 3, 12
KEYS = torch.tensor([-(2**63), 2**63 - 1, 0, -1, *range(2**32, 60 * 2**32, 2**32)])
DATA = pathlib.Path(__file__).parents[1] / "data"


@sf.rule(state=())
def centred(param, grad, state, *, lr=0.1):
    return param - lr * (grad - sf.mean(grad))


def place():
    return sf.distributed.get_rank(), sf.distributed.get_world_size()


def batch(step):
    generator = torch.Generator().manual_seed(step)
    keys = KEYS[torch.randint(min(8 * step + 4, len(KEYS)), (BATCH,), generator=generator)]
    return keys, torch.randn(BATCH, DIM, generator=generator)


def share(step, rank, size):
    """An uneven part of the batch. On odd steps the first rank has nothing."""
    ranks = torch.arange(BATCH) ** 2 % 5 % size
    return (ranks.clamp(min=size - 1) if step % 2 else ranks) == rank


def train(model, optimizer, steps, whole=False):
    rank, size = (0, 1) if whole else place()
    for step in steps:
        keys, targets = (part[share(step, rank, size)] for part in batch(step))
        optimizer.zero_grad()
        ((model(keys) - targets).square().sum() * size / BATCH).backward()
        optimizer.step()


def assert_same_table(sharded, single):
    assert sharded.global_len() == len(single)
    assert torch.isin(sharded.keys(), single.keys()).all()
    torch.testing.assert_close(sharded.get(KEYS, False), single.get(KEYS, False), rtol=1e-5, atol=1e-6)


RECIPES = {
    "sgd": lambda p: sf.optim.SGD(p, lr=0.3, momentum=0.9),  # unlike Adam, it shows a sum from a mean
    "adamw": lambda p: sf.optim.AdamW(p, lr=0.1, weight_decay=0.1),
    "clipped": lambda p: sf.optim.SGD(p, lr=0.3, max_grad_norm=0.1),
    "lamb": lambda p: sf.optim.LAMB(p, lr=0.1),
    "mean": lambda p: sf.optim.from_rule(centred)(p),
}


def matches_one_process(recipe, options):
    torch.manual_seed(place()[0])  # the first rank's seed must count
    sharded = ShardedEmbedding(DIM, **options)
    torch.manual_seed(0)
    single = HashEmbedding(DIM, **options)
    train(sharded, RECIPES[recipe](sharded.parameters()), range(8))
    train(single, RECIPES[recipe](single.parameters()), range(8), whole=True)
    assert_same_table(sharded, single)
    return len(sharded)


@pytest.mark.parametrize("recipe", RECIPES)
def test_matches_one_process(recipe):
    assert min(processes.run(3, matches_one_process, recipe, {})) > 0


def test_admission_and_eviction_match_one_process():
    processes.run(2, matches_one_process, "adamw", {"admit_after": 2, "evict_after": 2})


def test_a_world_of_one_needs_no_process_group():
    assert not dist.is_initialized()
    assert matches_one_process("adamw", {}) > 0


def norm_group_counts_the_table_once():
    sharded, single = ShardedEmbedding(DIM, seed=1), HashEmbedding(DIM, seed=1)
    ours = sf.optim.SGD(sharded.parameters(), max_grad_norm=0.1, norm_group=dist.group.WORLD)
    theirs = sf.optim.SGD(single.parameters(), max_grad_norm=0.1)
    train(sharded, ours, [0])
    train(single, theirs, [0], whole=True)
    torch.testing.assert_close(ours.grad_norm, theirs.grad_norm)


def test_norm_group_counts_the_table_once():
    processes.run(2, norm_group_counts_the_table_once)


def overflow_on_one_rank():
    table = ShardedEmbedding(DIM)
    optimizer = sf.optim.SGD(table.parameters(), lr=1.0, skip_nonfinite=True)
    before = table.get(KEYS)
    rows = table(KEYS)
    (rows.sum() + rows[0, 0] * (1.0 if place()[0] else torch.inf)).backward()
    optimizer.step()
    return optimizer.skipped and torch.equal(table.get(KEYS), before)


def test_an_overflow_on_one_rank_makes_all_skip():
    assert all(processes.run(3, overflow_on_one_rank))


def with_ddp(inside):
    def build(kind):
        torch.manual_seed(0)
        return torch.nn.Sequential(kind(DIM), torch.nn.Linear(DIM, DIM))

    model, single = build(ShardedEmbedding), build(HashEmbedding)
    if inside:
        ShardedEmbedding.exclude_from_ddp(model)
        wrapped = DistributedDataParallel(model)
    else:
        wrapped = torch.nn.Sequential(model[0], DistributedDataParallel(model[1]))
    train(wrapped, RECIPES["clipped"](model.parameters()), range(6))
    train(single, RECIPES["clipped"](single.parameters()), range(6), whole=True)
    assert_same_table(model[0], single[0])
    torch.testing.assert_close(model[1].weight, single[1].weight)
    set_model_state_dict(wrapped, get_model_state_dict(wrapped))
    assert_same_table(model[0], single[0])
    return model[1].weight.tolist()


@pytest.mark.parametrize("inside", [False, True])
def test_trains_with_a_ddp_model(inside):
    first, second = processes.run(2, with_ddp, inside)
    assert first == second


def inside_ddp(kind, trained, excluded):
    model = torch.nn.Sequential(kind(DIM).requires_grad_(trained), torch.nn.Linear(DIM, 1))
    if excluded:
        ShardedEmbedding.exclude_from_ddp(model)
    try:
        DistributedDataParallel(model)(KEYS).sum().backward()
    except RuntimeError as error:
        return str(error)
    return "works"


@pytest.mark.parametrize("kind", [ShardedEmbedding, HashEmbedding])
@pytest.mark.parametrize("trained", [True, False])
@pytest.mark.parametrize("excluded", [True, False])
def test_a_table_that_ddp_would_mix_up_is_refused(kind, trained, excluded):
    safe = excluded and (kind is ShardedEmbedding or not trained)
    for outcome in processes.run(2, inside_ddp, kind, trained, excluded):
        assert ("works" if safe else "exclude_from_ddp") in outcome


def put_get_erase():
    rank, size = place()
    table = ShardedEmbedding(1, initializer="zeros")
    table.put([5, 100 + rank, 5], [[-1.0], [rank + 0.5], [rank]])
    assert table.get([5, 100, 101, 102]).flatten().tolist() == [size - 1, 0.5, 1.5, 2.5]
    table.erase([101] if rank == 0 else [])
    assert table.eval()(torch.tensor([[101, 102]])).tolist() == [[[0.0], [2.5]]]
    assert table.global_len() == 3
    twin = copy.deepcopy(table)
    twin.erase([5])
    assert (table.global_len(), twin.global_len(), table.clone().global_len()) == (3, 2, 0)
    with pytest.raises(RuntimeError, match="called something else"):
        table.train(rank == 0)(KEYS)
    with pytest.raises(RuntimeError, match="called something else"):
        ShardedEmbedding(1 + rank)


def test_put_get_erase_and_calls_that_disagree():
    processes.run(3, put_get_erase)


def in_a_subgroup():
    group = dist.new_group([1, 2])
    if place()[0] == 0:
        with pytest.raises(ValueError, match="does not hold this process"):
            ShardedEmbedding(DIM, group)
        return 0
    table = ShardedEmbedding(DIM, group, initializer="zeros")
    optimizer = sf.optim.SGD(table.parameters(), lr=1.0, max_grad_norm=1e6)
    (table(KEYS).sum() * place()[0]).backward()
    optimizer.step()
    assert (table.get(KEYS) == -1.5).all()
    return len(table)


def test_a_subgroup_shares_the_table():
    assert sum(processes.run(3, in_a_subgroup)) == len(KEYS)


def build(seed, kind=ShardedEmbedding, **storage):
    model = torch.nn.Sequential(kind(DIM, seed=seed, admit_after=2, evict_after=3))
    return model, sf.optim.Adam(model.parameters(), lr=0.1, **storage)


def first_half(folder, **storage):
    """Saves in all three ways, and returns where training goes on to."""
    model, optimizer = build(1, **storage)
    train(model, optimizer, range(6))
    saved = {"optimizer": optimizer.state_dict(), "model": model.state_dict()}
    if place()[0] == 0:
        torch.save(saved, folder / "whole.pt")
    model[0].save(folder / "shards", optimizer)
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer))), checkpoint_id=folder / "dcp")
    train(model, optimizer, range(6, 10))
    return model[0].get(KEYS, False)


def second_half(folder, way, **storage):
    model, optimizer = build(2, **storage)
    if way == "shards":
        model[0].load(folder / "shards", optimizer)
    elif way == "dcp":
        state = dict(zip("mo", get_state_dict(model, optimizer)))
        dcp.load(state, checkpoint_id=folder / "dcp")
        set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    else:
        saved = torch.load(folder / "whole.pt", weights_only=True)
        for name in way.split(" then "):
            {"model": model, "optimizer": optimizer}[name].load_state_dict(saved[name])
    train(model, optimizer, range(6, 10))
    return model[0].get(KEYS, False)


WAYS = ["model then optimizer", "optimizer then model", "shards", "dcp"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_checkpoints_resume_at_any_world_size(tmp_path):
    expected = processes.run(3, first_half, tmp_path)[0]
    for way in WAYS:
        assert torch.equal(processes.run(3, second_half, tmp_path, way)[0], expected), way
        torch.testing.assert_close(processes.run(2, second_half, tmp_path, way)[1], expected)
        torch.testing.assert_close(second_half(tmp_path, way), expected)


def state_by_key(folder, way):
    model, optimizer = build(2, state_dtype=torch.int8)
    if way == "shards":
        model[0].load(folder / "shards", optimizer)
    else:
        saved = torch.load(folder / "whole.pt", weights_only=True)
        optimizer.load_state_dict(saved["optimizer"])
        model.load_state_dict(saved["model"])
    slots, state = model[0]._store.index.slots(), optimizer.state[model[0].weight]
    rows = torch.cat([state[name][slots].float() for name in sorted(state) if state[name].ndim == 2], 1)
    return dict(zip(model[0].keys().tolist(), rows.tolist()))


def test_int8_state_follows_its_keys_to_another_world_size(tmp_path):
    processes.run(2, first_half, tmp_path, state_dtype=torch.int8)
    found = [
        {key: row for part in processes.run(size, state_by_key, tmp_path, way) for key, row in part.items()}
        for size, way in ((2, "shards"), (3, "shards"), (3, "whole"))
    ]
    assert found[0] == found[1] == found[2]
    assert len({tuple(row) for row in found[0].values()}) == len(found[0]) > 3


def damaged_directory(folder):
    model, optimizer = build(1)
    table = model[0]
    for _ in range(2):
        train(model, optimizer, range(4))
        table.save(folder, optimizer)
    assert len(os.listdir(folder)) == 3  # the older shards are gone
    with pytest.raises(ValueError, match="state of Adam, not of SGD"):
        table.load(folder, sf.optim.SGD(table.parameters()))
    train(model, optimizer, range(2))
    before = table.get(KEYS, False)
    if place()[0] == 1:
        (path,) = folder.glob("shard-1-*")
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises((ValueError, RuntimeError), match="damaged"):
        table.load(folder, optimizer)
    assert torch.equal(table.get(KEYS, False), before)


def test_one_damaged_shard_leaves_every_rank_as_it_was(tmp_path):
    processes.run(2, damaged_directory, tmp_path)


def save_that_fails(folder, kind, rank):
    table, write = ShardedEmbedding(4), files.write
    table(torch.arange(50))
    table.save(folder)
    before = sorted(os.listdir(folder))

    def failing(path, given, *args):
        if given == kind and place()[0] == rank:
            raise OSError("No space left on device")
        return write(path, given, *args)

    with mock.patch.object(files, "write", failing), pytest.raises((OSError, RuntimeError), match="No space"):
        table.save(folder)
    table.load(folder)
    return before, sorted(os.listdir(folder))


@pytest.mark.parametrize(("kind", "rank"), [("table shard", 1), ("sharded table", 0)])
def test_a_failed_save_leaves_no_shards(kind, rank, tmp_path):
    for before, after in processes.run(2, save_that_fails, tmp_path, kind, rank):
        assert after == before and len(before) == 3


def die_while_saving(folder):
    model, optimizer = build(1)
    train(model, optimizer, range(6))
    model[0].save(folder / "shards", optimizer)
    train(model, optimizer, range(6, 8))
    if place()[0] == 1:
        os.replace = lambda *paths: os._exit(1)  # this rank's process ends halfway through its file
    model[0].save(folder / "shards", optimizer)


def test_when_a_rank_dies_the_other_raises_and_the_last_checkpoint_resumes(tmp_path):
    with processes.Ranks(2, collective_timeout=60) as ranks:
        survivor, victim = ranks.attempt(die_while_saving, tmp_path)
    assert victim.died and survivor.error and not survivor.died
    model, optimizer = build(1, HashEmbedding)
    train(model, optimizer, range(10))
    torch.testing.assert_close(second_half(tmp_path, "shards"), model[0].get(KEYS, False))


def exports(folder):
    table, single, other = ShardedEmbedding(DIM), HashEmbedding(DIM), ShardedEmbedding(DIM)
    optimizer = RECIPES["sgd"](table.parameters())
    for step in range(3):
        train(table, optimizer, [step])
        table.erase(KEYS[step : step + 2])
        table.export_file(folder / f"{step}", incremental=True)
        single.import_file(folder / f"{step}")
        other.import_file(folder / f"{step}")
        assert_same_table(table, single)
        assert_same_table(other, single)


def test_exports_cover_the_whole_table(tmp_path):
    processes.run(2, exports, tmp_path)


def test_pickles_in_a_world_of_one():
    model, optimizer = build(1)
    train(model, optimizer, range(3))
    torch.save((optimizer, model), buffer := io.BytesIO())
    twin_optimizer, twin = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    train(model, optimizer, range(3, 6))
    train(twin, twin_optimizer, range(3, 6))
    assert torch.equal(twin[0].values(), model[0].values())
    assert "shards" in twin_optimizer.state_dict()["state"][0]


@pytest.mark.parametrize("way", ["model then optimizer", "shards"])
def test_checkpoints_of_format_1_still_load(way):
    """They hold `first_half` at two ranks."""
    model, optimizer = build(1, HashEmbedding)
    train(model, optimizer, range(10))
    torch.testing.assert_close(second_half(DATA / "sharded_table_v1", way), model[0].get(KEYS, False))
