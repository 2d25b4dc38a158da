"""`offload="disk"`, and the memory that saving and resuming take."""

import copy
import errno
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from support.optimizers import (
    CASES,
    assert_same,
    each,
    each_storage,
    parameters,
    snapshot,
    through_a_file,
    train,
)

import stepfuse as sf

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="offload='disk' needs Linux")
SHAPES = [(3,), (301, 7, 70), (0, 2), ()]


def mapped_bytes(directory):
    with open("/proc/self/maps") as file:
        spans = [line.split()[0].split("-") for line in file if str(directory) in line]
    return sum(int(stop, 16) - int(start, 16) for start, stop in spans)


def assert_as_in_memory(make, shapes, dtype, directory, **storage):
    results = []
    for keywords in ({"offload": "disk", "offload_dir": directory}, {}):
        params = parameters(shapes, dtype)
        train(optimizer := make(params, **keywords, **storage), params, 2)
        saved, optimizer = through_a_file(optimizer.state_dict()), make(params, **keywords, **storage)
        optimizer.load_state_dict(saved)
        train(optimizer, params, [2, 3])
        results.append(snapshot(optimizer))
    assert_same(*results)


@each([case for case in CASES if case.name != "SparseAdam"])
def test_every_optimizer_gives_the_same_bits(case, tmp_path):
    assert_as_in_memory(case.ours, case.shapes, torch.float32, tmp_path)


@each_storage
@pytest.mark.filterwarnings("ignore:Low-bit state")
def test_every_storage_gives_the_same_bits(storage, tmp_path):
    assert_as_in_memory(sf.optim.LAMB, SHAPES, torch.bfloat16, tmp_path, **storage)


def test_state_is_in_files_that_have_no_name_and_go_with_the_optimizer(tmp_path):
    params = parameters([(1024, 64)], torch.bfloat16)
    optimizer = sf.optim.AdamW(params, master_weights=True, offload="disk", offload_dir=tmp_path)
    train(optimizer, params, 1)
    assert mapped_bytes(tmp_path) == 10 * 1024 * 64 and not os.listdir(tmp_path)
    twin = copy.deepcopy(optimizer)
    train(twin, twin.param_groups[0]["params"], [1])
    assert mapped_bytes(tmp_path) == 20 * 1024 * 64
    assert_same(train(optimizer, params, [1]), twin.param_groups[0]["params"])
    del optimizer, twin
    assert mapped_bytes(tmp_path) == 0


def test_a_stepper_on_numpy_arrays(tmp_path):
    weights = [np.ones((70, 3), np.float32, order="F") for _ in range(2)]
    for weight, keywords in zip(weights, ({"offload": "disk", "offload_dir": tmp_path}, {})):
        stepper = sf.Stepper(sf.rules.adam, [weight], **keywords)
        stepper.step([np.arange(210, dtype=np.float32).reshape(70, 3)])
        assert bool(mapped_bytes(tmp_path)) == bool(keywords)
    np.testing.assert_array_equal(*weights)


def test_a_full_disk_is_an_error_before_any_weight_changes(tmp_path, monkeypatch):
    room, reserve = iter(range(3)), os.posix_fallocate

    def nearly_full(*arguments):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        reserve(*arguments)

    monkeypatch.setattr(os, "posix_fallocate", nearly_full)
    optimizer = sf.optim.AdamW(params := parameters([(9,), (9,)]), offload="disk", offload_dir=tmp_path)
    with pytest.raises(OSError, match=r"offload_dir.*No space"):
        train(optimizer, params, 1)
    assert_same(params, parameters([(9,), (9,)]))
    assert not optimizer.state


@pytest.mark.parametrize(
    "keywords",
    [{"offload": "disk"}, {"offload": "disk", "offload_dir": "absent/folder"}, {"offload_dir": "."}],
)
def test_a_bad_directory_is_refused(keywords):
    with pytest.raises(ValueError, match="offload_dir"):
        sf.optim.AdamW(parameters([(2,)]), **keywords)


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs a tmpfs")
def test_a_directory_that_is_memory_is_refused(tmp_path):
    (tmp_path / "link").symlink_to("/dev/shm")
    with pytest.raises(ValueError, match=r"offload_dir.*link.*tmpfs.*on a disk"):
        sf.optim.AdamW(parameters([(2,)]), offload="disk", offload_dir=tmp_path / "link")


def test_a_kept_state_dict_costs_no_thread(tmp_path):
    optimizer = sf.optim.AdamW(params := parameters([(9,)]), offload="disk", offload_dir=tmp_path)
    train(optimizer, params, 1)
    before, kept = threading.active_count(), optimizer.state_dict()
    assert kept["state"] and threading.active_count() == before


def test_a_forked_child_cannot_change_its_parents_state(tmp_path):
    optimizer = sf.optim.AdamW(params := parameters([(9,)]), offload="disk", offload_dir=tmp_path)
    train(optimizer, params, 1)
    before = snapshot(optimizer)
    if (child := os.fork()) == 0:
        try:
            optimizer.step()
        except RuntimeError as error:
            os._exit(7 if "forked" in str(error) else 1)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert_same(snapshot(optimizer), before)


def test_a_loaded_checkpoint_and_its_optimizers_stay_independent():
    params = parameters([(200, 100)])
    train(source := sf.optim.AdamW(params), params, 1)
    saved, expected = through_a_file(source.state_dict()), snapshot(source)[1]
    first, second = (sf.optim.AdamW(parameters([(200, 100)])) for _ in range(2))
    for optimizer in (first, second):
        optimizer.load_state_dict(saved)
    train(first, first.param_groups[0]["params"], 2)
    assert_same(saved["state"], expected)
    saved["state"][0]["exp_avg"].zero_()
    assert_same(snapshot(second)[1], expected)


PEAKS = """
import sys, torch, stepfuse as sf
def peak():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line) * 1024
def restart_peak():
    open("/proc/self/clear_refs", "w").write("5")
    return peak()
def make(params, **keywords):
    return sf.optim.AdamW(params, master_weights=True, **keywords)
params = [torch.ones(1 << 21, dtype=torch.bfloat16) for _ in range(12)]
for param in params:
    param.grad = params[0].clone() if param is params[0] else params[0].grad
size, path, on_disk = 12 << 21, sys.argv[1] + "/saved.pt", {"offload": "disk", "offload_dir": sys.argv[1]}
make(params[:1], **on_disk).step()
start = restart_peak()
optimizer = make(params, **on_disk)
optimizer.step()
torch.save(optimizer.state_dict(), path)
make(params, **on_disk).load_state_dict(torch.load(path, mmap=True))
print((peak() - start) / size)
start = restart_peak()
optimizer = make(params)
optimizer.load_state_dict(torch.load(path))
optimizer.step()
print((peak() - start) / size)
"""


def test_the_state_is_in_memory_once_at_most(tmp_path):
    """It takes 10 bytes an element."""
    output = subprocess.run(
        [sys.executable, "-c", PEAKS, tmp_path], capture_output=True, text=True, check=True
    )
    on_disk, resumed = map(float, output.stdout.split())
    assert on_disk < 4 and resumed < 11.5
