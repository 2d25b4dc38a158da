"""Which back end a device gets."""

import os
import subprocess
import sys
import warnings

import pytest
import torch

import stepfuse as sf
from stepfuse import backends
from stepfuse.bridge.tensors.adapter import TORCH


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    monkeypatch.delenv("STEPFUSE_BACKEND", raising=False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    backends._or_eager.cache_clear()
    yield
    backends._or_eager.cache_clear()


def step():
    param = torch.ones(3)
    sf.Stepper(sf.rules.sgd, [param], lr=0.5).step([torch.tensor([1.0, 2.0, 4.0])])
    return param.tolist()


def test_cuda_picks_triton(monkeypatch):
    monkeypatch.setattr(backends, "_try_triton", lambda device, library: None)
    assert [backends.choose(device, TORCH) for device in ("cuda:1", "cpu")] == ["triton", "llvm"]


@pytest.mark.parametrize(("device", "remedy"), [("cuda:0", "a build of torch"), ("mps:0", "eager")])
def test_falls_to_eager_with_one_warning(monkeypatch, device, remedy):
    monkeypatch.setitem(sys.modules, "triton", None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [backends.choose(device, TORCH) for _ in range(3)] == ["eager"] * 3
    assert len(caught) == 1
    assert remedy in str(caught[0].message)


def test_a_step_is_right_when_triton_is_asked_for_and_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setenv("STEPFUSE_BACKEND", "triton")
    with pytest.warns(UserWarning, match="Triton cannot be imported"):
        assert step() == [0.5, 0.0, -1.0]


def test_code_never_meets_the_other_kind_of_memory(monkeypatch):
    pytest.importorskip("triton.language")
    monkeypatch.setenv("STEPFUSE_BACKEND", "triton")
    with pytest.raises(ValueError, match="Set TRITON_INTERPRET=1"):
        step()
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(ValueError, match="cannot run on cuda:0"):
        backends.choose("cuda:0", TORCH)


SCRIPT = """
import sys, numpy as np, stepfuse as sf
weight = np.array([3.0, 4.0])
sf.Stepper(sf.rules.sgd, [weight], lr=5.0, max_grad_norm=1.0).step([weight * 1e6])
print(abs(weight).max() < 1e-9, "triton" in sys.modules, "torch" in sys.modules)
"""


@pytest.mark.parametrize("settings", [{}, {"STEPFUSE_BACKEND": "triton", "TRITON_INTERPRET": "1"}], ids=str)
def test_a_new_process_imports_triton_only_on_request(settings):
    pytest.importorskip("triton")
    command = [sys.executable, "-c", SCRIPT]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=120)
    assert result.stdout.split() == ["True", str(bool(settings)), "False"], result.stderr
