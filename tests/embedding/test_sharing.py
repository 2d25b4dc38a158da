"""A table that reaches another process is a whole copy there, or is refused."""

import contextlib
import io
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from support import processes

import stepfuse as sf
from stepfuse.distributed import ShardedEmbedding
from stepfuse.nn import HashEmbedding
from stepfuse.nn.embedding.change import Change

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def contents(table):
    keys, values = table.items()
    return dict(zip(keys.tolist(), values.tolist()))


def step(table, optimizer, keys):
    optimizer.zero_grad()
    table(keys).sin().sum().backward()
    optimizer.step()


def stepped(kind=HashEmbedding):
    table = kind(2, seed=1)
    optimizer = sf.optim.Adam(table.parameters(), lr=0.1)
    step(table, optimizer, [1, 2])
    return table, optimizer


def in_a_fork(function):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(function()), daemon=True)
    child.start()
    theirs.close()
    try:
        assert ours.poll(60), "the child hangs"
        return ours.recv()
    finally:
        child.kill()
        child.join()


@pytest.mark.parametrize("kind", [HashEmbedding, ShardedEmbedding])
@pytest.mark.parametrize("direction", [1, -1])
def test_a_sent_table_and_its_optimizer_go_their_own_way(kind, direction):
    sender, alone = stepped(kind), [stepped(kind), stepped(kind)]
    message = ForkingPickler.dumps(sender[::direction])
    for pair in (sender, alone[0]):  # before the other side has read the message
        step(*pair, [1, 7])
    receiver = pickle.loads(message)[::direction]
    for pair in (receiver, alone[1]):
        step(*pair, [9, 2, 1])
    for pair in (sender, receiver, *alone):
        step(*pair, [1, 2, 7, 9])
    assert [contents(sender[0]), contents(receiver[0])] == [contents(table) for table, _ in alone]


SPAWN = """
import torch, stepfuse as sf

def work(rank, table, pipe):
    pipe.recv()
    pipe.send(table([1, 9]).tolist())

if __name__ == "__main__":
    table, (ours, theirs) = sf.nn.HashEmbedding(1, initializer="zeros"), torch.multiprocessing.Pipe()
    table.put([1], [[1.0]])
    children = torch.multiprocessing.spawn(work, (table, theirs), join=False)
    table.put([1, 2], [[3.0], [2.0]])
    ours.send("go")
    children.join()
    print(ours.recv(), table.values().tolist())
"""


@pytest.mark.slow
def test_a_spawned_process_does_not_overwrite_its_parents_rows(tmp_path):
    (tmp_path / "script.py").write_text(SPAWN)
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=200
    )
    assert done.stdout.strip() == "[[1.0], [0.0]] [[3.0], [2.0]]", done.stderr


def test_other_parameters_are_still_shared():
    model = torch.nn.Sequential(HashEmbedding(2), torch.nn.Linear(2, 1))
    pickle.loads(ForkingPickler.dumps(model))[1].bias.data.fill_(5)
    assert model[1].bias == 5 and not model[0].weight.is_shared()


def test_share_memory_is_refused():
    table, _ = stepped()
    before = contents(table)
    for module in (table, torch.nn.Sequential(table)):
        with pytest.raises(RuntimeError, match=r"share_memory.*ShardedEmbedding"):
            module.share_memory()
    assert not table.weight.is_shared() and contents(table) == before


@needs_fork
@pytest.mark.filterwarnings("ignore:The table's weight was moved")
def test_a_weight_that_was_shared_by_hand_is_never_written():
    table, optimizer = stepped()
    before = contents(table)
    table.weight.share_memory_()
    in_a_fork(optimizer.step)
    in_a_fork(lambda: table.put([1, 3], torch.ones(2, 2)))
    with pytest.warns(UserWarning, match="shared memory"):
        assert contents(table) == before


def test_a_weight_saved_alone_holds_only_tensors_and_an_optimizer_alone_steps_lazily():
    table, optimizer = stepped()
    torch.save(dict(table.named_parameters()), buffer := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)["weight"], table.weight)
    twin = pickle.loads(pickle.dumps(optimizer))
    step(table, optimizer, [2])
    (weight,) = twin.param_groups[0]["params"]
    weight.grad = table.weight.grad
    twin.step()
    assert torch.equal(weight, table.weight)


@contextlib.contextmanager
def stuck_in(action):
    """Runs `action(wait)` on a thread, which stays in `wait()` until the block ends."""
    inside, leave, parent = threading.Event(), threading.Event(), os.getpid()

    def wait():
        if os.getpid() == parent:
            inside.set()
            leave.wait(120)

    thread = threading.Thread(target=action, args=(wait,))
    thread.start()
    try:
        assert inside.wait(60)
        yield
    finally:
        leave.set()
        thread.join()


@needs_fork
def test_a_fork_inherits_no_held_lock():
    waits = []
    table = HashEmbedding(1, initializer=lambda keys: waits[0]() or keys[:, None].float())
    table.put([1], [[5.0]])
    with stuck_in(lambda wait: waits.append(wait) or table.get([2])):
        assert in_a_fork(lambda: (table.get([3]).tolist(), contents(table))) == ([[3]], {1: [5], 3: [3]})
    assert contents(table) == {1: [5], 2: [2]}


@needs_fork
@pytest.mark.parametrize("writes", range(9))
def test_a_fork_in_the_middle_of_a_change_sees_all_of_it(writes, tmp_path, monkeypatch):
    source, table = HashEmbedding(1), HashEmbedding(1)
    source.get(torch.arange(5, 15))
    source.export_file(tmp_path / "full")
    table.get(torch.arange(12))
    apply = Change.apply

    def work(wait):
        def pause(change):
            for function, arguments in change._writes[:writes]:
                function(*arguments)
            wait()
            apply(change)

        monkeypatch.setattr(Change, "apply", pause)
        table.import_file(tmp_path / "full")

    def look():
        return contents(table), [key in table for key in range(15)]

    with stuck_in(work):
        assert in_a_fork(look) == (contents(source), [key >= 5 for key in range(15)])


def fork_a_rank():
    table = ShardedEmbedding(1, initializer="ones")
    child = os.fork()
    if not child:
        try:
            table([1])
        except RuntimeError as error:
            os._exit(0 if "was forked from rank" in str(error) else 1)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1], table([1]).item()


@needs_fork
def test_a_ranks_child_may_not_use_its_connections():
    assert processes.run(2, fork_a_rank) == [(0, 1.0)] * 2


def test_tables_work_where_there_is_no_fork():
    script = (
        "import os, torch, torch._dynamo; del os.fork, os.register_at_fork; import stepfuse as sf;"
        "print(sf.distributed.ShardedEmbedding(1, initializer='ones')([5]).item())"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert done.stdout.strip() == "1.0", done.stderr
