"""What a killed save leaves behind goes with the next save. What a living one is writing stays."""

import os
import pathlib
import signal
import time

import pytest
import safetensors.torch
from support import processes

from stepfuse.distributed import ShardedEmbedding
from stepfuse.nn import HashEmbedding
from stepfuse.nn.embedding import files


def save(folder, name, sharded):
    table = ShardedEmbedding(2)
    table.get([1, 2])
    table.save(folder) if sharded else table.export_file(folder / name)


def die_while_saving(*arguments):
    def half_write(tensors, path, metadata):
        pathlib.Path(path).with_name(".tmpAbc123").write_bytes(b"half")  # as safetensors 0.8 writes
        os.kill(os.getpid(), signal.SIGKILL)

    safetensors.torch.save_file = half_write
    save(*arguments)


def hidden(folder):
    return sorted(path.name for path in folder.glob(".*"))


@pytest.mark.parametrize("sharded", [False, True])
def test_the_next_save_removes_a_killed_ones_files(sharded, tmp_path):
    with processes.Ranks(1, group=False) as ranks:
        assert ranks.attempt(die_while_saving, tmp_path, "step-1", sharded)[0].died
    assert hidden(tmp_path)
    save(tmp_path, "step-2", sharded)
    assert not hidden(tmp_path) and len(os.listdir(tmp_path)) == 1 + sharded


@pytest.mark.parametrize("sharded", [False, True])
def test_a_living_writers_draft_and_other_hidden_files_stay(sharded, tmp_path):
    (tmp_path / ".notes.partial").touch()
    with files.draft_in(tmp_path) as draft:
        draft.write_bytes(b"half")
        save(tmp_path, "table", sharded)
        assert draft.read_bytes() == b"half"
    assert hidden(tmp_path) == [".notes.partial"]


def leave_drafts_of_unknown_writers(folder):
    """One from another machine, and one from release 0.1.0."""
    paths = [folder / f".00000000-{'a' * 16}.partial", folder / f".{'b' * 16}.partial"]
    paths[0].mkdir()
    paths += [paths[0] / name for name in ("lock", "locked", "file")]
    for path in paths[1:]:
        path.touch()
    return paths


def test_a_draft_whose_lock_cannot_tell_goes_after_an_hour_without_writes(tmp_path):
    paths, counts = leave_drafts_of_unknown_writers(tmp_path), []
    for old in ([], paths[:-1], paths[-1:]):
        for path in old:
            os.utime(path, (time.time() - 4000,) * 2)
        HashEmbedding(1).export_file(tmp_path / "table")
        counts.append(len(hidden(tmp_path)))
    assert counts == [2, 1, 0]


def test_a_sharded_save_clears_its_directory_of_any_machines_drafts(tmp_path):
    leave_drafts_of_unknown_writers(tmp_path)
    save(tmp_path, None, sharded=True)
    assert not hidden(tmp_path)


def test_saving_works_on_a_file_system_without_locks(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError("No locks available")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    save(tmp_path, "table", sharded=False)
    assert os.listdir(tmp_path) == ["table"]
