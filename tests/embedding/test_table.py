"""The table as a map: against a dict, and at the edges of its arguments."""

import collections
import random
import threading

import numpy as np
import pytest
import torch
from support.sampling import every

import stepfuse as sf
from stepfuse.nn.embedding import HashEmbedding
from stepfuse.nn.embedding.change import Change
from stepfuse.nn.embedding.index import NONE, KeyIndex

EDGES = [0, -1, 1, -(2**63), 2**63 - 1, 2**32, -(2**32), 2**31, 2**53 + 1, 2**53]


def contents(table):
    keys, values = table.items()
    return dict(zip(keys.tolist(), values.tolist()))


def first_row(key):
    return [float(key % 97), float(key % 89)]


def first_rows(keys):
    return torch.tensor([first_row(key) for key in keys.tolist()])


@pytest.mark.parametrize("admit_after, evict_after", [(1, None), (3, None), (1, 2), (2, 5)])
@pytest.mark.parametrize("seed", every(3, range(3)))
def test_behaves_as_a_dict(seed, admit_after, evict_after):
    rng = random.Random(seed)
    pool = EDGES + [rng.randrange(-(2**63), 2**63) for _ in range(100)] + [n << 32 for n in range(2, 100)]

    def build():
        table = HashEmbedding(2, initializer=first_rows, admit_after=admit_after, evict_after=evict_after)
        return table, sf.optim.SGD(table.parameters(), lr=1.0)

    table, optimizer = build()
    rows, seen, used, steps = {}, collections.Counter(), {}, 0
    for _ in range(250):
        keys = rng.choices(pool, k=rng.choice([0, 1, 5, 60]))
        action = rng.choice(["train", "train", "get", "peek", "put", "erase", "reload"])
        if action in ("train", "get"):
            for key in keys:
                seen[key] += 1
                used[key] = steps
                if seen[key] >= admit_after:
                    rows.setdefault(key, first_row(key))
        if action in ("train", "get", "peek"):
            found = table(keys) if action == "train" else table.get(keys, action == "get")
            assert found.tolist() == [rows.get(key, first_row(key)) for key in keys]
        if action == "train":
            optimizer.zero_grad()
            found.sum().backward()
            optimizer.step()
            steps += 1
            for key in (key for key in keys if key in rows):
                rows[key] = [value - 1 for value in rows[key]]
            keys = [key for key, step in used.items() if evict_after and steps - step > evict_after]
        elif action == "put":
            values = torch.randint(100, (len(keys), 2)).float()
            table.put(keys, values)
            rows.update(zip(keys, values.tolist()))
            used.update(dict.fromkeys(keys, steps))
        elif action == "erase":
            table.erase(keys)
        elif action == "reload":
            saved = table.state_dict()
            table, optimizer = build()
            table.load_state_dict(saved)
        for key in keys if action in ("train", "erase") else ():
            for record in (rows, seen, used):
                record.pop(key, None)
        assert len(table) == len(rows)
        assert contents(table) == rows


def exchange(index, leaving, arriving):
    change = Change()
    slots = index.exchange(change, leaving, arriving)
    for _ in range(2):  # as after an interrupt
        change.apply()
    return slots


def test_a_full_index_survives_churn():
    """Removal moves buckets round the end of a crowded array."""
    rng, index, slots = np.random.default_rng(0), KeyIndex.empty(), {}
    for _ in range(1500):
        new = np.setdiff1d(rng.integers(-40, 40, 16 - len(slots)), list(slots)).astype(np.int64)
        slots.update(zip(new.tolist(), exchange(index, NONE, new).tolist()))
        assert index.find(np.arange(-40, 40)).tolist() == [slots.get(key, -1) for key in range(-40, 40)]
        exchange(index, np.array([slots.pop(key) for key in rng.choice(list(slots), 3, replace=False)]), NONE)
    assert index.capacity == 16


def test_keys_that_share_a_tag_stay_apart():
    """Among this many keys, about ten pairs agree in all 32 bits that a bucket keeps."""
    keys, index = np.arange(300_000) * 7919, KeyIndex.empty(300_000)
    slots = exchange(index, NONE, keys)
    assert np.array_equal(index.find(keys), slots)
    assert (index.find(keys + 1) == -1).all()


@pytest.mark.parametrize("stride", [1, 2**16, 2**32, 2**47, 2**32 + 1, -(10**9)])
def test_patterned_keys_probe_no_further_than_random_ones(stride):
    index = KeyIndex.empty(20_000)
    exchange(index, NONE, np.arange(20_000) * stride)
    places = np.flatnonzero(index._buckets)
    size = len(index._buckets)
    homes = (index._buckets[places].view(np.uint64) >> np.uint64(32)).astype(np.int64) * size >> 32
    assert ((places - homes) % size).mean() < 1.6  # random keys average 1.25 at this load


@pytest.mark.parametrize("evict_after", [None, 5])
def test_the_index_takes_at_most_48_bytes_a_key(evict_after, tmp_path):
    table, worst = HashEmbedding(1, evict_after=evict_after), 0
    table.export_file(tmp_path / "base")  # from here on each key has a digest too
    while (count := len(table)) < 100_000:
        table.get(torch.arange(count, len(table.weight) + 1).repeat(2))  # one key more than fits
        worst = max(worst, table.index_bytes / len(table) if count > 500 else 0)
    assert 30 < worst <= 48


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (5,), (2, 3, 4)])
def test_keys_of_any_shape(shape):
    table = HashEmbedding(3)
    keys = torch.randint(-4, 4, shape)
    rows = table(keys)
    assert rows.shape == (*shape, 3)
    rows.mul_(2).sum().backward()
    assert table.weight.grad.to_dense().sum() == 6 * keys.numel()
    assert len(table) == len(keys.unique())


def test_keys_of_any_layout_and_integer_type():
    table, keys = HashEmbedding(3), torch.arange(12).reshape(3, 4)
    expected = table(keys)
    for same in (
        keys.int(),
        keys.byte(),
        keys.T.contiguous().T,
        (-keys)._neg_view(),
        keys.numpy(),
        keys.tolist(),
    ):
        assert torch.equal(table(same), expected)
    assert torch.equal(table(keys.numpy()[::-1]), expected.flip(0))
    assert torch.equal(table(keys[:1, 1:2].expand(2, 2)), expected[0, 1].expand(2, 2, 3))
    assert len(table) == 12


def test_evaluation_inserts_nothing_and_reads_initial_rows():
    table = HashEmbedding(4, admit_after=2).eval()
    keys = torch.tensor(EDGES)
    rows = table(keys)
    rows.sum().backward()
    assert torch.equal(table.get(keys), rows)
    assert not table.weight.grad.to_dense().any()
    assert torch.equal(table.train()(keys), rows)
    assert len(table) == 0  # that was the first sighting
    assert torch.equal(table(keys), rows)
    assert len(table) == len(EDGES)


def test_initial_rows_depend_on_key_and_seed_alone():
    keys = torch.arange(5000) << 32
    rows = HashEmbedding(7, seed=1, std=0.5).get(keys)
    other = HashEmbedding(7, seed=1, std=0.5)
    assert torch.equal(torch.cat([other.get(part) for part in keys.flip(0).split(333)]).flip(0), rows)
    assert abs(rows.mean()) < 0.01 and abs(rows.std() - 0.5) < 0.01
    assert abs((rows.abs() < 0.5).float().mean() - 0.6827) < 0.01
    columns = torch.cat([rows, HashEmbedding(7, seed=2).get(keys), other.get(keys + 1)], 1)
    assert (columns.T.corrcoef() - torch.eye(21)).abs().max() < 0.06


def test_torchs_generator_picks_the_seed():
    rows = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        rows += [HashEmbedding(2).get(5).tolist(), HashEmbedding(2).get(5).tolist()]
    assert rows[:2] == rows[2:4] and rows[0] != rows[1] and rows[0] != rows[4]


@pytest.mark.parametrize("initializer, value", [("zeros", 0.0), ("ones", 1.0), (0.25, 0.25), (-3, -3.0)])
def test_constant_initializers_and_clone(initializer, value):
    table = HashEmbedding(2, admit_after=2, dtype=torch.float64)
    table.put([1], [[0.1, 0.2]])
    assert table[1].tolist() == [0.1, 0.2]
    twin = table.clone(initializer)
    assert twin[1].tolist() == [value, value] and twin[1].dtype == torch.float64
    assert 1 in twin and len(twin) == 1 and 2 not in twin
    assert repr(twin) == f"HashEmbedding(2, initializer={initializer!r}, admit_after=2)"


def test_rows_given_and_taken_are_copies():
    table, values = HashEmbedding(2), torch.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True)
    table[[8, 9]] = values
    for tensor in (table.get([8, 9]), table.values(), table.keys(), values.detach()):
        assert not tensor.requires_grad
        tensor.zero_()
    table.put([9, 8], table.weight[:2])
    assert contents(table) == {8: [3.0, 4.0], 9: [1.0, 2.0]}


def test_an_empty_table_is_true_and_not_iterable():
    assert HashEmbedding(1)
    with pytest.raises(TypeError, match="not iterable"):
        list(HashEmbedding(1))


@pytest.mark.parametrize(
    "name, value, error",
    [
        *[("embedding_dim", value, ValueError) for value in (0, -1)],
        *[("embedding_dim", value, TypeError) for value in (2.0, True, None)],
        *[("initializer", value, ValueError) for value in ("uniform", float("nan"))],
        ("initializer", [1.0], TypeError),
        ("std", -1.0, ValueError),
        ("std", "1", TypeError),
        ("seed", 2**63, ValueError),
        ("admit_after", 0, ValueError),
        ("evict_after", 0, ValueError),
        ("capacity", -1, ValueError),
        ("dtype", torch.int64, TypeError),
    ],
)
def test_bad_settings_are_named(name, value, error):
    with pytest.raises(error, match=f"^{name}="):
        HashEmbedding(**{"embedding_dim": 2, name: value})


def test_bad_calls_change_nothing():
    table = HashEmbedding(2, initializer=lambda keys: torch.zeros(2))
    table.put([1], [[1.0, 2.0]])
    odd = [torch.ones(2, dtype=dtype) for dtype in (torch.float32, torch.bool, torch.uint64)]
    odd += [torch.ones(2, dtype=torch.int64).to_sparse(), torch.empty(2, dtype=torch.int64, device="meta")]
    for keys in (*odd, [1.5], [2**63], "ab", None, [[1], [2, 3]]):
        for call in (table, table.get, table.erase, lambda keys: table.put(keys, torch.ones(2, 2))):
            with pytest.raises(TypeError, match=r"^keys"):
                call(keys)
    for values in (torch.ones(2), torch.ones(2, 3), torch.ones(1, 2), torch.ones(2, 2) * 1j, None):
        with pytest.raises((TypeError, ValueError), match=r"^values"):
            table.put([1, 2], values)
    with pytest.raises(ValueError, match="initializer's result has shape"):
        table([5, 6])
    assert contents(table) == {1: [1.0, 2.0]}


def test_a_weight_that_no_longer_matches_is_refused():
    table, other = HashEmbedding(2), HashEmbedding(2)
    other.weight = table.weight
    with pytest.raises(RuntimeError, match="replaced"):
        other([1])
    table.weight.data = torch.zeros(3, 2)
    with pytest.raises(RuntimeError, match="resized"):
        table([1])


def test_threads_share_a_table():
    table, wrong = HashEmbedding(2, initializer=first_rows), []

    def work(start):
        for keys in torch.arange(start, start + 3000).split(100):
            wrong.append(not torch.equal(table.get(keys), first_rows(keys)))
            table.erase(keys[keys % 2 == 1])

    threads = [threading.Thread(target=work, args=(start,)) for start in range(0, 4000, 1000)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(wrong) == 120 and not any(wrong)
    assert contents(table) == {key: first_row(key) for key in range(0, 6000, 2)}
