"""Checkpoints, copies and exports."""

import copy
import io
import os
import pathlib
import pickle

import pytest
import safetensors.torch
import torch

import stepfuse as sf
from stepfuse.nn.embedding import HashEmbedding, files

DATA = pathlib.Path(__file__).parents[1] / "data"
STORAGE = [
    (torch.float32, {}),
    (torch.float32, {"state_dtype": torch.int8}),
    (torch.bfloat16, {"master_weights": True}),
    (torch.bfloat16, {"stochastic_rounding": True}),
]


def build(dtype=torch.float32, seed=None, **options):
    model = torch.nn.Sequential(HashEmbedding(3, seed=seed, admit_after=2, evict_after=3, dtype=dtype))
    return model, sf.optim.Adam(model.parameters(), lr=0.1, **options)


def train(model, optimizer, steps):
    for step in steps:
        keys = (torch.arange(60) ** 2 * (step + 1) % (11 + 9 * step) - 5) << 33
        optimizer.zero_grad()
        (model(keys).float() - torch.arange(180).reshape(60, 3).cos()).square().sum().backward()
        optimizer.step()
        model[0].erase(keys[:3])


def contents(table):
    keys, values = table.items()
    return dict(zip(keys.tolist(), values.tolist()))


def stored(value):
    torch.save(value, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("target", ["fresh", "further on"])
@pytest.mark.parametrize("dtype, options", STORAGE)
def test_a_checkpoint_resumes_bit_for_bit(order, target, dtype, options):
    first, second = build(dtype, **options), build(dtype, **options)
    train(*first, range(5))
    first[0][0].put(torch.arange(40), torch.ones(40, 3))  # the table is now longer than its state
    saved = stored([part.state_dict() for part in first])
    if target == "further on":
        second[0][0].put(torch.arange(500), torch.ones(500, 3))
        train(*second, range(3))
    for which in order:
        second[which].load_state_dict(saved[which])
    for pair in (first, second):
        train(*pair, range(5, 10))
    assert contents(second[0][0]) == contents(first[0][0])


def test_another_tables_rows_do_not_inherit_optimizer_state():
    results = []
    for grad in (1.0, -50.0):
        table, other = HashEmbedding(1, seed=0), HashEmbedding(1, seed=0)
        optimizer = sf.optim.Adam(table.parameters())
        other.get([2])
        table([1]).backward(torch.tensor([[grad]]))
        optimizer.step()
        table.load_state_dict(other.state_dict())
        table([2]).sum().backward()
        optimizer.step()
        results.append(contents(table))
    assert results[0] == results[1]


def test_a_state_dict_shares_nothing():
    model, optimizer = build()
    train(model, optimizer, range(3))
    saved, before, (twin, twin_optimizer) = model.state_dict(), contents(model[0]), build()
    train(model, optimizer, range(3, 5))
    twin.load_state_dict(saved)
    train(twin, twin_optimizer, range(3, 5))
    twin.load_state_dict(safetensors.torch.load(safetensors.torch.save(saved)))
    assert contents(twin[0]) == before


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
@pytest.mark.parametrize("steps", [0, 4])
@pytest.mark.parametrize("direction", [1, -1])
def test_copies_are_independent_and_follow_the_same_path(duplicate, steps, direction):
    pair = build()
    train(*pair, range(steps))
    twin = duplicate(pair[::direction])[::direction]
    before = contents(twin[0][0])
    train(*pair, range(steps, 9))
    assert contents(twin[0][0]) == before
    train(*twin, range(steps, 9))
    assert contents(twin[0][0]) == contents(pair[0][0])


@pytest.mark.parametrize("swap", [False, True])
def test_conversion_keeps_the_table_lazy_and_growing(swap):
    converted, plain = build(seed=1), build(torch.float64, seed=1)
    torch.__future__.set_swap_module_params_on_conversion(swap)
    try:
        converted[0].double()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    for pair in (converted, plain):
        train(*pair, range(6))
    assert contents(converted[0][0]) == contents(plain[0][0])


@pytest.mark.parametrize("assign", [False, True])
def test_a_table_built_on_the_meta_device_loads(assign):
    model, optimizer = build(seed=1)
    train(model, optimizer, range(3))
    with torch.device("meta"):
        twin, _ = build()
    (twin if assign else twin.to_empty(device="cpu")).load_state_dict(model.state_dict(), assign=assign)
    for each in (model, twin):
        train(each, sf.optim.Adam(each.parameters()), range(3, 6))
    assert contents(twin[0]) == contents(model[0])


def test_loading_into_a_table_that_evicts_starts_its_keys_clocks():
    source, table = HashEmbedding(1), HashEmbedding(1, evict_after=2)
    source._store.clock = 100
    source.get([1, 2])
    table.load_state_dict(source.state_dict())
    optimizer, sizes = sf.optim.SGD(table.parameters()), []
    for _ in range(3):
        table([2]).sum().backward()
        optimizer.step()
        sizes.append(len(table))
    assert sizes == [2, 2, 1]


def changed(tensor, place, value):
    return tensor.index_fill(0, torch.tensor(place), value)


DAMAGE = {
    "newer": ("header", lambda t: changed(t, 0, 3), "Upgrade"),
    "short header": ("header", lambda t: t[:2], "damaged"),
    "unknown initializer": ("header", lambda t: changed(t, 5, 9), "initializer"),
    "negative std": ("header", lambda t: changed(t, 7, -(2**62)), "std="),
    "no admission": ("header", lambda t: changed(t, 8, 0), "admit_after=0"),
    "free slot out of range": ("header", lambda t: changed(t, 3, 2**40), "free slots"),
    "free slot in use": ("header", lambda t: changed(t, 3, 0), "free slots"),
    "free slots in a loop": ("keys", lambda t: changed(t, 9, 5), "free slots"),
    "repeated key": ("keys", lambda t: changed(t, 1, 10), "two slots"),
    "cast keys": ("keys", torch.Tensor.float, "dtype"),
    "short generations": ("generations", lambda t: t[:-1], "shape"),
    "short column": ("last_used", lambda t: t[:-1], "length"),
    "short weight": ("weight", lambda t: t[:-1], "rows"),
    "other width": ("weight", lambda t: t[:, :1], "embedding_dim=2"),
    "no tensor": ("erased", lambda t: None, "not a dense tensor"),
}


@pytest.mark.parametrize("name, damage, message", DAMAGE.values(), ids=DAMAGE)
def test_a_bad_state_dict_changes_nothing(name, damage, message):
    source, table = HashEmbedding(2, evict_after=9), HashEmbedding(2)
    source.get([10, 11, 12])
    before = {1: table.get(1).tolist()}
    saved = source.state_dict()
    with pytest.raises(RuntimeError, match=message):
        table.load_state_dict({**saved, name: damage(saved[name])})
    assert contents(table) == before


def test_a_partial_state_dict_loads_nothing():
    table = HashEmbedding(2)
    before = {1: table.get(1).tolist()}
    report = table.load_state_dict({"weight": torch.ones(16, 2), "bias": torch.ones(1)}, strict=False)
    assert "keys" in report.missing_keys and report.unexpected_keys == ["bias"]
    assert contents(table) == before


def exported(table, path, incremental=True):
    table.export_file(path, incremental)
    tensors = safetensors.torch.load_file(path)
    return sorted(tensors["keys"].tolist()), tensors["erased"].tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_chain_of_exports_keeps_a_replica_equal(tmp_path, dtype):
    (model, optimizer), replica = build(dtype), HashEmbedding(3, dtype=dtype).eval()
    replica.put([77], torch.ones(1, 3))
    for step in range(0, 12, 2):
        before = contents(model[0])
        train(model, optimizer, [step, step + 1])
        if step == 6:  # a checkpoint remembers what has been exported
            saved, (model, optimizer) = model.state_dict(), build(dtype)
            model.load_state_dict(saved)
        after = contents(model[0])
        keys, erased = exported(model[0], tmp_path / "next")
        assert keys == sorted(key for key in after if after[key] != before.get(key))
        assert erased == sorted(before.keys() - after.keys())
        replica.import_file(tmp_path / "next")
        assert contents(replica) == after
    assert torch.equal(replica([123]), model.eval()([123]))  # the seed travels too


def test_an_incremental_export_sees_every_kind_of_change(tmp_path):
    table, path = HashEmbedding(2), tmp_path / "table.safetensors"
    optimizer = sf.optim.SGD(table.parameters(), lr=0.1)
    table.get([1, 2, 3, 4, 5])
    assert exported(table, path, incremental=False) == ([1, 2, 3, 4, 5], [])
    table([2]).sum().backward()
    assert exported(table, path) == ([], [])
    optimizer.step()
    table.weight.data[2] = table.weight.data[2].flip(0)
    table.erase([4, 5])
    table.get([5, 6])
    table.erase([6])
    assert exported(table, path) == ([2, 3, 5], [4])
    assert exported(table, path, incremental=False) == ([1, 2, 3, 5], [])


def test_increments_must_come_in_order(tmp_path):
    table, replica = HashEmbedding(1), HashEmbedding(1)
    for number in range(3):
        table.get([number])
        table.export_file(tmp_path / str(number), incremental=number > 0)
    for good, bad in ((None, "1"), ("0", "2"), ("1", "1")):
        if good:
            replica.import_file(tmp_path / good)
        with pytest.raises(ValueError, match="in order"):
            replica.import_file(tmp_path / bad)
    assert sorted(contents(replica)) == [0, 1]


def test_any_damage_is_an_error_that_changes_nothing(tmp_path):
    source, table, path = HashEmbedding(2), HashEmbedding(2), tmp_path / "table"
    source.get([1, 2])
    source.export_file(path)
    before, good = {9: table.get(9).tolist()}, path.read_bytes()
    flipped = [good[:i] + bytes([good[i] ^ 1 << i % 8]) + good[i + 1 :] for i in range(len(good))]
    cut = [good[:length] for length in range(0, len(good), 7)]
    for bad in (*flipped, *cut, good + b"\0", safetensors.torch.save({"keys": torch.ones(1)})):
        path.write_bytes(bad)
        with pytest.raises(ValueError, match="damaged"):
            table.import_file(path)
    with pytest.raises(FileNotFoundError):
        table.import_file(tmp_path / "absent")
    HashEmbedding(3).export_file(path)
    with pytest.raises(ValueError, match="embedding_dim=2"):
        table.import_file(path)
    assert contents(table) == before


def test_a_newer_export_asks_for_an_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(files, "FORMAT", "3")
        HashEmbedding(1).export_file(tmp_path / "table")
    with pytest.raises(ValueError, match="upgrade stepfuse"):
        HashEmbedding(1).import_file(tmp_path / "table")


def test_a_failed_export_keeps_the_old_file_and_the_changes(tmp_path, monkeypatch):
    def disk_full(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    table, path = HashEmbedding(1), tmp_path / "table"
    table.get([1, 2])
    table.export_file(path)
    good = path.read_bytes()
    table.erase([1])
    table.get([3])
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(safetensors.torch, "save_file", disk_full)
        table.export_file(path, incremental=True)
    assert path.read_bytes() == good and os.listdir(tmp_path) == ["table"]
    assert exported(table, path) == ([3], [1])


def test_files_of_format_1_still_load():
    """They hold `build(seed=1)` after 4 steps (the full export) and after 5 (the others)."""
    model, optimizer = build(seed=1)
    train(model, optimizer, range(5))
    replica, resumed = HashEmbedding(3), build()
    for name in ("full", "incremental"):
        replica.import_file(DATA / "table_v1" / f"{name}.safetensors")
    torch.testing.assert_close(contents(replica), contents(model[0]), rtol=1e-5, atol=1e-6)
    for part, saved in zip(resumed, torch.load(DATA / "table_v1" / "checkpoint.pt", weights_only=True)):
        part.load_state_dict(saved)
    for pair in ((model, optimizer), resumed):
        train(*pair, range(5, 8))
    torch.testing.assert_close(contents(resumed[0][0]), contents(model[0]), rtol=1e-5, atol=1e-6)
