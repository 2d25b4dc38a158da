"""Print the CPU features, thread pool and back ends in use."""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import platform
import textwrap

import llvmlite.binding as llvm

import stepfuse
from stepfuse import backends
from stepfuse.backends.llvm import jit
from stepfuse.backends.work import Threads
from stepfuse.bridge.arrays import NUMPY
from stepfuse.bridge.extras import INSTALL_TORCH

_LABEL_WIDTH = 18
_VECTOR_FEATURES = ("sse", "ssse", "avx", "fma", "f16c", "neon", "sve", "fullfp16", "bf16")


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _pool(threads: Threads) -> str:
    return f"{threads.limit}, " + ("on torch's OpenMP pool" if threads.openmp else "started for each pass")


def _torch_facts() -> dict[str, str]:
    try:
        import torch

        from stepfuse.bridge.tensors.adapter import TORCH
    except (ImportError, OSError) as error:
        if getattr(error, "name", None) == "torch":
            return {"torch": f"not installed. {INSTALL_TORCH}"}
        return {"torch": f"fails to import: {error}"}
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return {
        "torch": torch.__version__,
        "threads, torch": _pool(TORCH.threads()),
        "CUDA devices": ", ".join(gpus) or "none",
    }


def _back_ends() -> str:
    if backends.forced():
        return f"{backends.forced()} everywhere, as STEPFUSE_BACKEND asks"
    has_triton = importlib.util.find_spec("triton") is not None
    cuda = "triton on CUDA" if has_triton else "eager on CUDA (triton comes with a GPU build of torch)"
    return f"llvm on the CPU, {cuda}, eager elsewhere"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has none."""


def run(arguments: argparse.Namespace) -> None:
    target = jit.host()
    enabled = [feature[1:] for feature in target.features.split(",") if feature.startswith("+")]
    facts = {
        "stepfuse": stepfuse.__version__,
        "Python": platform.python_version(),
        "NumPy": _version("numpy"),
        "llvmlite": f"{_version('llvmlite')} (LLVM {'.'.join(map(str, llvm.llvm_version_info))})",
        "CPU": f"{target.cpu} ({target.triple})",
        "CPU features": " ".join(f for f in enabled if f.startswith(_VECTOR_FEATURES)) or "the baseline's",
        "threads, NumPy": _pool(NUMPY.threads()),
        **_torch_facts(),
        "triton": _version("triton"),
        "back ends": _back_ends(),
    }
    for label, value in facts.items():
        first, rest = f"{label:<{_LABEL_WIDTH}}", " " * _LABEL_WIDTH
        print(textwrap.fill(value, 110, initial_indent=first, subsequent_indent=rest))
