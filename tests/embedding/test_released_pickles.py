"""Pickles of releases 0.1.0 and 0.2.0. To make them again, run this file with the release on the path."""

import pathlib
import pickle
import tempfile

import pytest
import torch

import stepfuse as sf

DATA = pathlib.Path(__file__).parents[1] / "data"
PICKLES = {
    "hashed": (sf.nn.HashEmbedding, DATA / "table_v1" / "table_then_optimizer.pickle"),
    "optimizer first": (sf.nn.HashEmbedding, DATA / "table_v1" / "optimizer_then_table.pickle"),
    "sharded": (sf.distributed.ShardedEmbedding, DATA / "sharded_table_v1" / "table_then_optimizer.pickle"),
    "hashed 0.2.0": (sf.nn.HashEmbedding, DATA / "table_v2" / "table_then_optimizer.pickle"),
    "sharded 0.2.0": (sf.distributed.ShardedEmbedding, DATA / "table_v2" / "sharded.pickle"),
}
EXPORT = "before_pickle.safetensors"


def exports_of(name):
    return DATA / ("table_v2" if "0.2.0" in name else "table_v1")


def train(table, optimizer, steps):
    for step in steps:
        keys = (torch.arange(60) ** 2 * (step + 1) % (11 + 9 * step) - 5) << 33
        optimizer.zero_grad()
        (table(keys) - torch.arange(180).reshape(60, 3).cos()).square().sum().backward()
        optimizer.step()
        table.erase(keys[:3])


def first_half(kind, folder):
    """It ends with rows, sightings, erased exported keys, and more slots than the optimizer has seen."""
    table = kind(3, std=0.5, seed=1, admit_after=3, evict_after=3)
    optimizer = sf.optim.Adam(table.parameters(), lr=0.1)
    train(table, optimizer, range(4))
    table.export_file(folder / EXPORT)
    train(table, optimizer, range(4, 6))
    table.put(torch.arange(1, 41), torch.ones(40, 3))
    return table, optimizer


def contents(table):
    keys, values = table.items()
    return dict(zip(keys.tolist(), values.tolist()))


def unpickled(name):
    return pickle.loads(PICKLES[name][1].read_bytes())


@pytest.mark.parametrize("name", PICKLES)
def test_a_released_pickle_loads_whole_and_trains_on(name):
    saved = unpickled(name)
    table, optimizer = saved["table"], saved["optimizer"]
    assert type(table) is PICKLES[name][0]
    assert optimizer.param_groups[0]["params"][0] is table.weight
    assert contents(table) == saved["contents"]
    train(table, optimizer, range(6, 12))
    torch.testing.assert_close(contents(table), saved["later"], rtol=1e-5, atol=1e-6)
    assert ("shards" in optimizer.state_dict()["state"][0]) == ("sharded" in name)


@pytest.mark.parametrize("name", PICKLES)
def test_a_released_pickle_goes_on_with_its_chain_of_exports(name, tmp_path):
    table, replica = unpickled(name)["table"], sf.nn.HashEmbedding(3)
    table.export_file(tmp_path / "next", incremental=True)
    with pytest.raises(ValueError, match="in order"):
        replica.import_file(tmp_path / "next")
    replica.import_file(exports_of(name) / EXPORT)
    replica.import_file(tmp_path / "next")
    assert contents(replica) == contents(table)


def test_a_released_pickle_remembers_which_settings_were_chosen():
    for name in PICKLES:
        table = unpickled(name)["table"]
        table.load_state_dict(PICKLES[name][0](3, std=0.5, admit_after=9).state_dict())
        assert "admit_after=3, evict_after=3" in repr(table)


def make_pickles():
    for name, (kind, path) in PICKLES.items():
        if ("0.2.0" in name) != (sf.__version__ == "0.2.0"):
            continue
        table, optimizer = first_half(kind, exports_of(name))
        with tempfile.TemporaryDirectory() as folder:
            twin = first_half(kind, pathlib.Path(folder))
        train(*twin, range(6, 12))
        saved = {"optimizer": optimizer} if name == "optimizer first" else {}
        saved.update(table=table, optimizer=optimizer, contents=contents(table), later=contents(twin[0]))
        path.write_bytes(pickle.dumps(saved))


if __name__ == "__main__":
    make_pickles()
