"""Starting, asking about and ending process groups."""

import multiprocessing
import os
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support import processes

from stepfuse.distributed import AdaSum, destroy_process_group, get_rank, get_world_size, init_process_group


@pytest.fixture(autouse=True)
def _no_launcher(monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    yield
    destroy_process_group()


@pytest.mark.parametrize("arguments", [{}, {"world_size": 1}, {"rank": 0}, {"store": dist.HashStore()}])
def test_with_no_launcher_the_world_is_one(arguments):
    assert (get_rank(), get_world_size()) == (0, 1)
    for _ in range(2):
        init_process_group(**arguments)
        assert (dist.get_rank(), dist.get_world_size(), get_rank(), get_world_size()) == (0, 1, 0, 1)
        assert "cpu:gloo" in dist.get_backend_config()
        destroy_process_group()
        assert not dist.is_initialized()


@pytest.mark.parametrize(
    ("launcher", "arguments", "error", "message"),
    [
        ({"WORLD_SIZE": "4"}, {"world_size": 3}, ValueError, "world_size=3 .* WORLD_SIZE=4"),
        ({"WORLD_SIZE": "4", "RANK": "2"}, {"rank": 1}, ValueError, "rank=1 .* RANK=2"),
        ({"WORLD_SIZE": "four"}, {}, ValueError, "WORLD_SIZE='four'"),
        ({}, {"world_size": 2}, ValueError, "world_size=2, .* 1 process"),
        ({}, {"world_size": 0}, ValueError, "world_size=0 is out of range"),
        ({}, {"world_size": 2.0}, TypeError, "world_size=2.0"),
        ({}, {"rank": 1}, ValueError, "rank=1 is out of range"),
        ({}, {"timeout": 30}, TypeError, "timeout=30"),
        ({}, {"backend": "hccl"}, ValueError, "backend='hccl'"),
        ({}, {"init_method": "env://", "store": dist.HashStore()}, ValueError, "Give one"),
    ],
)
def test_bad_arguments(launcher, arguments, error, message, monkeypatch):
    for name, value in launcher.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(error, match=message):
        init_process_group(**arguments)
    assert not dist.is_initialized()


def test_a_launched_process_does_not_take_itself_for_the_only_one(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="Call init_process_group"):
        get_rank()


def join(path, launched):
    rank = int(multiprocessing.current_process().name)
    if launched:
        os.environ.update(RANK=str(rank), WORLD_SIZE="3")
        init_process_group(store=dist.FileStore(str(path), 3), timeout=timedelta(seconds=60))
    else:
        init_process_group("gloo", f"file://{path}", timedelta(seconds=60), world_size=3, rank=rank)
    pair = dist.new_group([0, 2])
    found = [get_rank(), get_world_size(), get_rank(pair), get_world_size(pair)]
    destroy_process_group(pair)
    dist.all_reduce(total := torch.tensor(rank))
    destroy_process_group()
    return [*found, int(total), dist.is_initialized()]


def test_ranks_meet_and_a_process_outside_a_group_gets_minus_one(tmp_path):
    expected = [[0, 3, 0, 2, 3, False], [1, 3, -1, -1, 3, False], [2, 3, 1, 2, 3, False]]
    with processes.Ranks(3, group=False) as ranks:
        assert ranks.run(join, tmp_path / "given", launched=False) == expected
        assert ranks.run(join, tmp_path / "launched", launched=True) == expected


def test_a_destroyed_group_has_no_members():
    init_process_group()
    first, second, world = dist.new_group([0]), dist.new_group([0]), dist.group.WORLD
    optimizer = AdaSum(torch.optim.SGD([torch.zeros(1)]), group=first)
    for _ in range(2):
        destroy_process_group(first)
    assert [(get_rank(group), get_world_size(group)) for group in (first, second)] == [(-1, -1), (0, 1)]
    with pytest.raises(RuntimeError, match="has been destroyed"):
        optimizer.step()  # it must not take itself for the only rank
    destroy_process_group()
    for restarts in (False, True):
        if restarts:
            init_process_group()
        assert [(get_rank(group), get_world_size(group)) for group in (second, world)] == [(-1, -1)] * 2
        assert (get_rank(), get_world_size()) == (0, 1)


def warn():
    warnings.warn("from a rank", stacklevel=1)


def test_a_warning_on_a_rank_fails_the_test():
    with processes.Ranks(1, group=False) as ranks:
        assert "UserWarning: from a rank" in ranks.attempt(warn)[0].error
