"""Devices and systems that are not here, through stand-ins. None of this has run on the real thing."""

import contextlib
import pkgutil
import subprocess
import sys
import textwrap
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import processes
from support.optimizers import BY_NAME, assert_near, trained
from torch.utils._python_dispatch import TorchDispatchMode

import stepfuse as sf
from stepfuse import backends, forks
from stepfuse.backends.llvm import jit
from stepfuse.bridge.tensors import private_sharded, shards
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.compiler.program import program_for
from stepfuse.compiler.storage import Format
from stepfuse.runtime.batches import Launch
from stepfuse.runtime.tasks import Task


@pytest.mark.parametrize("pointer", [lambda tensor: 4096, lambda tensor: 2**64 - 2**20], ids=["MPS", "XPU"])
@pytest.mark.parametrize("name", ["AdamW", "LAMB", "Adafactor"])
def test_the_eager_route_uses_no_address(name, pointer, monkeypatch):
    case = BY_NAME[name]
    expected = trained(case.ours, case.shapes, 3, max_grad_norm=1.0)
    whole = torch.ones(6)
    overlapping = sf.Stepper(sf.rules.sgd, [whole[:4], whole[2:]])  # tracing needs real addresses
    monkeypatch.setenv("STEPFUSE_BACKEND", "eager")
    monkeypatch.setattr(torch.Tensor, "data_ptr", pointer)
    assert_near(trained(case.ours, case.shapes, 3, max_grad_norm=1.0), expected)
    with pytest.raises(ValueError, match="share memory"):
        overlapping.step([torch.ones(4)] * 2)


class Copies(TorchDispatchMode):
    """Lets meta tensors stand for a device that has no float64, and for which the host has values."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is torch.ops.aten._to_copy.default:
            source, target = args[0], torch.device(kwargs.get("device", args[0].device))
            on_device = source.is_meta or target.type == "meta"
            assert not (on_device and torch.float64 in (source.dtype, kwargs.get("dtype")))
            if source.is_meta and target.type == "cpu":
                return torch.ones(source.shape, dtype=source.dtype)
        return operator(*args, **kwargs)


def test_float64_never_touches_a_device_that_lacks_it():
    with Copies():
        assert TORCH.convert(torch.empty(3, device="meta"), "float64", "cpu").dtype is torch.float64
        assert TORCH.convert(torch.ones(3, dtype=torch.float64), "float32", "meta").is_meta
    assert [TORCH.wide_device(name) for name in ("mps:0", "xpu:1", "cuda:1")] == ["cpu", "cpu", "cuda:1"]


def test_no_kernel_gets_memory_from_another_device():
    value, target = Format("value", "float32"), Format("target", "float32")
    buffers = {name: TORCH.describe(torch.ones(3), name) for name in ("target", "value")}
    buffers["value"] = buffers["value"]._replace(device="cuda:0")
    with pytest.raises(ValueError, match="value is on cuda:0, but is needed on cpu"):
        Launch(TORCH, [Task(program_for(target.stores(value.load().node), "float32"), (3,), buffers)])


def offloaded_shard():
    """As under FSDP2's CPUOffloadPolicy: the mesh is a device's, and the local parts are on the host."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Shard

    mesh = DeviceMesh("cpu", [0, 1])
    mesh._device_type = "meta"
    param, grad = (
        private_sharded.distribute(torch.ones(2, 70), mesh, (Shard(0),), (4, 70)) for _ in range(2)
    )
    stepper = sf.Stepper(sf.rules.adafactor, [param], lr=0.25, ema_decay=0.5)
    stepper.step([grad])
    devices = {shards.local(value).device.type for value in stepper.state[0].values()}
    return devices, shards.local(param).unique().tolist()


def test_state_stays_beside_a_shard_that_is_not_on_its_meshs_device():
    assert processes.run(2, offloaded_shard) == [({"cpu"}, [0.75])] * 2


def test_a_rank_without_gradients_sums_where_its_parameters_are(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    on_gpu = SimpleNamespace(is_cuda=True, device="cuda:1")
    found = [TORCH.device_for_sums(params) for params in ([torch.ones(1), on_gpu], [torch.ones(1)], [])]
    assert found == ["cuda:1", "cpu", "cuda:3"]


def test_triton_without_a_c_compiler_falls_back(monkeypatch):
    pytest.importorskip("triton")
    from stepfuse.backends.triton import launch

    def fail(source, device):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(launch, "launcher", fail)
    monkeypatch.setattr(type(TORCH), "queue", lambda self, device: warnings.catch_warnings())
    with pytest.warns(UserWarning, match="needs a C compiler"):
        assert backends.choose("cuda:7", TORCH) == "eager"


WINDOWS = """
    import os, warnings
    import torch, llvmlite.binding as llvm
    torch.optim.SGD([torch.ones(1)])  # torch's own lazy imports know which system they are on
    del os.fork, os.register_at_fork
    create = llvm.create_lljit_compiler

    def without_jitlink(*args, use_jit_link=False, **kwargs):
        if use_jit_link or {no_linker}:
            raise RuntimeError("not available on Windows")
        return create(*args, **kwargs)

    llvm.create_lljit_compiler = without_jitlink
    import stepfuse as sf
    param = torch.ones(3)
    param.grad = torch.tensor([3.0, 4.0, 0.0])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for offload in (None, "cpu"):
            sf.optim.SGD([param], lr=2.5, max_grad_norm=1.0, offload=offload).step()
    print([round(value) for value in param.tolist()], sum("eager" in str(w.message) for w in caught))
"""


@pytest.mark.parametrize("no_linker", [False, True])
def test_without_fork_and_jitlink(no_linker):
    script = textwrap.dedent(WINDOWS.format(no_linker=no_linker))
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert result.stdout.strip() == f"[-2, -3, 1] {int(no_linker)}", result.stderr


@pytest.mark.parametrize(
    "place", ["stepfuse.backends.llvm.jit.compile_object", "stepfuse.compiler.stages.walk"]
)
def test_a_child_forked_in_the_middle_of_a_compile_can_compile(place, monkeypatch):
    """The first place is under LLVM's lock, and the second inside a cached property."""
    import multiprocessing

    original, reached = pkgutil.resolve_name(place), threading.Event()
    lock = jit.llvm.ffi.lib._lock if "jit" in place else contextlib.nullcontext()

    def slow(*args, **kwargs):
        if not reached.is_set():
            with lock:
                reached.set()
                time.sleep(0.2)
        return original(*args, **kwargs)

    def compile_one(number):
        weight = np.ones(3)
        sf.Stepper(sf.rule(lambda param, grad, state: param * number), [weight]).step([np.ones(3)])
        assert weight[0] == number

    monkeypatch.setattr(place, slow)
    with ThreadPoolExecutor(1) as pool:
        compiled = pool.submit(compile_one, len(place) + 0.25)
        assert reached.wait(60)
        child = multiprocessing.get_context("fork").Process(target=compile_one, args=(len(place) + 0.5,))
        child.start()
        child.join(60)
        child.kill()
        compiled.result()
    assert child.exitcode == 0


def test_a_forked_child_finds_our_locks_free():
    import multiprocessing

    lock, held, done = forks.Lock(), threading.Event(), threading.Event()

    def hold():
        with lock:
            held.set()
            done.wait()

    thread = threading.Thread(target=hold)
    thread.start()
    held.wait()
    child = multiprocessing.get_context("fork").Process(target=lock.__enter__)
    child.start()
    child.join(20)
    done.set()
    child.kill()
    assert child.exitcode == 0
