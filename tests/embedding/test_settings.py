"""Settings travel with the rows, in every kind of file."""

import pathlib

import pytest
import torch
from support import processes

import stepfuse as sf
from stepfuse.distributed import ShardedEmbedding
from stepfuse.nn import HashEmbedding

DATA = pathlib.Path(__file__).parents[1] / "data"
UNKNOWN = torch.arange(100, 110)


def by_export(source, target, folder):
    source.export_file(folder / "full")
    target.import_file(folder / "full")


def by_state_dict(source, target, folder):
    target.load_state_dict(source.state_dict())


def by_directory(source, target, folder):
    source.save(folder / "shards")
    target.load(folder / "shards")


each_way = pytest.mark.parametrize(
    "kind, move",
    [
        (HashEmbedding, by_export),
        (HashEmbedding, by_state_dict),
        (ShardedEmbedding, by_export),
        (ShardedEmbedding, by_state_dict),
        (ShardedEmbedding, by_directory),
    ],
)


def policy(table):
    """How many sightings admit a key, and how many idle steps evict it."""
    optimizer, sightings = sf.optim.SGD(table.parameters()), 0
    while 77 not in table:
        table.get([77])
        sightings += 1
    for steps in range(1, 9):
        optimizer.zero_grad()
        table([78]).sum().backward()
        optimizer.step()
        if 77 not in table:
            return sightings, steps - 1
    return sightings, None


def halves(keys):
    return keys[:, None].expand(-1, 2) / 2


@each_way
@pytest.mark.parametrize(
    "options", [{"initializer": "zeros"}, {"initializer": "ones"}, {"initializer": -0.1}, {"std": 0.01}]
)
def test_unknown_keys_read_as_they_did(kind, move, options, tmp_path):
    source, target = kind(2, dtype=torch.float64, **options), kind(2, dtype=torch.float64)
    source.get([1])
    move(source, target, tmp_path)
    for table in (target, target.clone()):
        assert torch.equal(table.get(UNKNOWN), source.get(UNKNOWN))


@each_way
@pytest.mark.parametrize(
    "given, expected",
    [({}, (3, 2)), ({"evict_after": 5}, (3, 5)), ({"admit_after": 1, "evict_after": None}, (1, None))],
)
def test_admission_and_eviction_travel_unless_the_constructor_chose_them(
    kind, move, given, expected, tmp_path
):
    target = kind(2, **given).clone()
    move(kind(2, admit_after=2, evict_after=4), target, tmp_path)
    move(kind(2, admit_after=3, evict_after=2), target, tmp_path)
    assert policy(target) == expected


@each_way
def test_keys_that_begin_to_age_start_young(kind, move, tmp_path):
    source, target = kind(2, evict_after=3), kind(2, admit_after=2)
    policy(target)  # its clock moves on
    source.get([1])
    move(source, target, tmp_path)
    optimizer, present = sf.optim.SGD(target.parameters()), []
    for _ in range(4):
        target([2]).sum().backward()
        optimizer.step()
        present.append(1 in target)
    assert present == [True, True, True, False]


def test_an_increment_brings_them_to_a_replica_of_a_format_1_export(tmp_path):
    source, replica = HashEmbedding(3, initializer=0.25, evict_after=2), HashEmbedding(3)
    for table in (source, replica):
        table.import_file(DATA / "table_v1" / "full.safetensors")  # it holds no settings, and changes none
    source.export_file(tmp_path / "next", incremental=True)
    replica.import_file(tmp_path / "next")
    assert replica.get(UNKNOWN).eq(0.25).all() and policy(replica) == (1, 2)


@each_way
def test_another_initializer_gives_way_with_a_warning(kind, move, tmp_path):
    target = kind(2, initializer="ones")
    with pytest.warns(UserWarning, match="initializer='zeros'"):
        move(kind(2, initializer="zeros"), target, tmp_path)
    assert not target.get(UNKNOWN).any()


@each_way
def test_a_function_must_be_given_again_and_is_never_replaced(kind, move, tmp_path):
    source, plain, target = kind(2, initializer=halves), kind(2), kind(2, initializer=halves)
    source.put([1], [[7.0, 8.0]])
    with pytest.raises((ValueError, RuntimeError), match="Build the table with that function"):
        move(source, plain, tmp_path)
    assert len(plain) == 0
    move(source, target, tmp_path)
    assert target.get([1, 4]).tolist() == [[7, 8], [2, 2]]
    move(plain, target, tmp_path)
    assert target.get([1]).tolist() == [[0.5, 0.5]]


def save_samples(folder):
    """At two ranks, this made the files in `data/table_v2`."""
    table = ShardedEmbedding(2, initializer=0.25, admit_after=2, evict_after=3)
    table.put([1, 2, 3], [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
    table.export_file(folder / "full.safetensors")
    table.save(folder / "shards")
    whole, saved = HashEmbedding(2), table.state_dict()
    whole.import_file(folder / "full.safetensors")
    if sf.distributed.get_rank() == 0:
        torch.save({"sharded": saved, "whole": whole.state_dict()}, folder / "checkpoints.pt")


@pytest.mark.parametrize("fresh", [False, True])
def test_files_of_format_2_load_at_another_world_size(fresh, tmp_path):
    folder = tmp_path if fresh else DATA / "table_v2"
    if fresh:
        processes.run(2, save_samples, folder)
    tables = [HashEmbedding(2), HashEmbedding(2), ShardedEmbedding(2), ShardedEmbedding(2)]
    saved = torch.load(folder / "checkpoints.pt", weights_only=True)
    tables[0].import_file(folder / "full.safetensors")
    tables[1].load_state_dict(saved["whole"])
    tables[2].load_state_dict(saved["sharded"])
    tables[3].load(folder / "shards")
    for table in tables:
        assert table.get([1, 2, 3, 4]).tolist() == [[1, 2], [3, 4], [5, 6], [0.25, 0.25]]
        assert policy(table) == (2, 3)


def differ_in_initializer():
    with pytest.raises(RuntimeError, match="called something else"):
        ShardedEmbedding(2, initializer=sf.distributed.get_rank())


def test_ranks_must_agree_on_the_initializer():
    processes.run(2, differ_in_initializer)
