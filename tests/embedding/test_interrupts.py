"""Ctrl-C, or a signal handler, at every point at which Python can run one."""

import copy
import itertools
import signal
import sys
import threading

import pytest
import torch

import stepfuse as sf
from stepfuse.distributed import ShardedEmbedding
from stepfuse.nn import HashEmbedding
from stepfuse.nn.embedding.change import Change

KEYS = torch.arange(120)
each_stride = pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])


def trained(kind, folder):
    """A table with rows of two ages, sightings, a gradient and an export, and files for it to load."""
    other = kind(2, initializer=0.5, admit_after=3)
    other.put(KEYS[8:50], torch.randn(42, 2))
    other.export_file(folder / "full")
    torch.save(other.state_dict(), folder / "checkpoint")
    if kind is ShardedEmbedding:
        other.save(folder / "shards")
    table = kind(2, seed=1, admit_after=2, evict_after=2)
    optimizer = sf.optim.SGD(table.parameters(), lr=0.5)
    for keys in (KEYS[:12], KEYS[6:14]):
        table(torch.cat([keys, keys, keys + 60])).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    table.export_file(folder / "base")
    exporter = copy.deepcopy(table)
    exporter.erase(KEYS[:5])
    exporter.put(KEYS[10:30], torch.randn(20, 2))
    exporter.export_file(folder / "increment", incremental=True)
    return table


def seen(table):
    """All that a user or a later call can tell of a table, by key. A checkpoint of it must load."""
    twin = HashEmbedding(2)
    saved = table.state_dict()
    saved = saved["_extra_state"][0] if "_extra_state" in saved else saved
    twin.load_state_dict(saved)
    used, grad = saved["generations"] > 0, table.weight.grad
    grad = torch.zeros_like(table.weight) if grad is None else grad.to_dense()
    columns = [saved["weight"], grad, saved["last_used"], saved["digests"]]
    waiting = [saved[f"waiting_{name}"].tolist() for name in ("keys", "sightings", "last_used")]
    assert not saved["weight"][~used].any() and len(table) == len(twin)
    return (
        sorted(zip(saved["keys"][used].tolist(), *(c[used].tolist() for c in columns if len(c)))),
        sorted(zip(*waiting)),
        [word for place, word in enumerate(saved["header"].tolist()) if place != 3],  # 3: the first free slot
        saved["erased"].tolist(),
        HashEmbedding.forward(table.eval(), KEYS).tolist(),
    )


def backward_pass(table, folder):
    return table(KEYS[4:9]).sum().backward


def eviction(table, folder):
    return lambda: table.weight._stepfuse_table.after_step(None)


CALLS = {
    "lookup with growth": lambda table, _: lambda: table(torch.cat([KEYS[10:100], KEYS[10:40]])),
    "get": lambda table, _: lambda: table.get(KEYS[60:80]),
    "put": lambda table, _: lambda: table.put(KEYS[10:70], torch.ones(60, 2)),
    "erase": lambda table, _: lambda: table.erase(KEYS[5:65]),
    "backward": backward_pass,
    "eviction": eviction,
    "full import": lambda table, folder: lambda: table.import_file(folder / "full"),
    "incremental import": lambda table, folder: lambda: table.import_file(folder / "increment"),
    "load": lambda table, folder: lambda: table.load_state_dict(SAVED[folder]),
    "assign": lambda table, folder: lambda: table.load_state_dict(SAVED[folder], assign=True),
    "sharded load": lambda table, folder: lambda: table.load(folder / "shards"),
}
SAVED = {}


def cut_in(call, point, handler):
    """Runs `handler` at the call's nth chance for a signal in the table's code. False if there are fewer."""
    chances = itertools.count()

    def profile(frame, event, argument):
        code = frame.f_code
        # An exception in a generator's clean-up would only be printed.
        ours = "embedding" in code.co_filename and code.co_name != "<genexpr>"
        if ours and event in ("call", "c_return") and next(chances) == point:
            handler()

    sys.setprofile(profile)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return next(chances) > point


def interrupt():
    raise KeyboardInterrupt


def prepared(name, folder):
    """A function that makes a table and the call on it, and how the table looks before and after."""
    original = trained(ShardedEmbedding if "sharded" in name else HashEmbedding, folder)
    SAVED[folder] = torch.load(folder / "checkpoint")

    def start():
        table = copy.deepcopy(original)
        table(KEYS[7:11]).sum().backward()
        return table, CALLS[name](table, folder)

    table, call = start()
    before, (table, call) = seen(table), start()
    call()
    assert seen(table) != before
    return start, [before, seen(table)]


@each_stride
@pytest.mark.parametrize("name", CALLS)
def test_an_interrupted_change_is_whole_or_absent(name, stride, tmp_path):
    start, allowed = prepared(name, tmp_path)
    outcomes = set()
    for point in itertools.count(0, stride):
        table, call = start()
        if not cut_in(call, point, interrupt):
            break
        assert torch.is_grad_enabled()
        # An optimizer reads these without asking the table first.
        assert len(table.weight) == len(table.weight._stepfuse_table.generations), point
        outcomes.add(allowed.index(seen(table)))
    assert outcomes == {0, 1}


@each_stride
@pytest.mark.parametrize("name", ["lookup with growth", "incremental import", "eviction"])
def test_a_signal_handler_saves_a_whole_table_and_the_call_goes_on(name, stride, tmp_path):
    start, allowed = prepared(name, tmp_path)
    for point in itertools.count(0, stride):
        (table, call), saved = start(), []

        def save(table=table, saved=saved):
            saved.append(seen(table))
            table.train()

        if not cut_in(call, point, save):
            break
        assert saved[0] in allowed and seen(table) == allowed[1], point
    assert point > 20


def test_after_a_second_interrupt_the_next_step_finishes_the_change(monkeypatch):
    def cut_short(change):
        function, arguments = change._writes[0]
        function(*arguments)
        raise KeyboardInterrupt

    table = HashEmbedding(1, initializer="ones")
    optimizer = sf.optim.Adam(table.parameters(), lr=0.25)
    table([1]).sum().backward()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Change, "apply", cut_short)
        table(KEYS)
    optimizer.step()
    torch.testing.assert_close(table.get([1, 2]), torch.tensor([[0.75], [1.0]]))


@each_stride
def test_an_interrupted_export_and_the_next_one_keep_a_replica_equal(stride, tmp_path):
    original, path = trained(HashEmbedding, tmp_path), tmp_path / "next"
    written = set()
    for point in itertools.count(0, stride):
        table, replica = copy.deepcopy(original), HashEmbedding(2)
        replica.import_file(tmp_path / "base")
        table.erase([7])
        table.put([200], torch.ones(1, 2))
        path.unlink(missing_ok=True)
        if not cut_in(lambda table=table: table.export_file(path, incremental=True), point, interrupt):
            break
        written.add(path.exists())
        if path.exists():
            replica.import_file(path)
        table.export_file(path, incremental=True)
        replica.import_file(path)
        assert torch.equal(replica.eval()([7, 8, 200]), table.eval()([7, 8, 200])) and 7 not in replica
    assert written == {False, True}


def test_a_real_sigint_leaves_no_key_without_its_row_and_no_lock_held():
    def late_signal(frame, event, argument):
        if event == "call" and frame.f_code.co_name == "run" and frame.f_back.f_code.co_name == "apply":
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    table, sizes = HashEmbedding(4, initializer="ones"), []
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as kept:  # its frames stay alive, as in a notebook
            sys.setprofile(late_signal)
            table(torch.arange(50_000))
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, previous)
    reader = threading.Thread(target=lambda: sizes.append(len(table)), daemon=True)
    reader.start()
    reader.join(60)
    assert sizes == [50_000] and table.values().eq(1).all() and kept.traceback
