"""Readies torch, runs the suites, and gathers their tables with a description of the machine."""

import dataclasses
import gc
import importlib
import platform
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

import stepfuse
from stepfuse import backends
from stepfuse.backends.llvm import jit
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.cli.arguments import UsageError
from stepfuse.cli.bench import catalog, report
from stepfuse.cli.bench.settings import Settings
from stepfuse.cli.bench.timing import using_threads

# OpenMP ends the process if it cannot start the threads that it is asked for.
_MOST_THREADS = 1024


def _check(settings: Settings) -> None:
    device = settings.device
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]*))?", device):
        raise UsageError(f"--device {device!r} is not supported. Give cpu, cuda or cuda:N.")
    count = torch.cuda.device_count()
    if settings.on_gpu and int(device.partition(":")[2] or 0) >= count:
        raise UsageError(f"--device {device!r} is not there: torch sees {count} CUDA devices. Give cpu.")
    if (settings.threads or 1) > _MOST_THREADS:
        raise UsageError(f"--threads {settings.threads} is too many. Give at most {_MOST_THREADS}.")
    try:
        backends.choose(device, TORCH)
    except ValueError as error:
        raise UsageError(str(error)) from None


def _hardware(settings: Settings) -> str:
    if settings.on_gpu:
        return torch.cuda.get_device_name(settings.device)
    listing = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", listing.read_text() if listing.exists() else "")
    return f"{model[1] if model else platform.machine()} ({jit.host().cpu})"


def run_suites(names: Sequence[str], settings: Settings) -> report.Results:
    """The results of these suites."""
    _check(settings)
    settings = dataclasses.replace(settings, threads=settings.threads or torch.get_num_threads())
    tables = []
    with using_threads(settings.threads):
        for number, name in enumerate(names, 1):
            print(f"suite {number} of {len(names)}: {name}", file=sys.stderr, flush=True)
            module = importlib.import_module(f"stepfuse.cli.bench.suites.{catalog.SUITES[name].module}")
            found = getattr(module, name)(settings)
            tables += [{"suite": name, **table.as_data()} for table in found if table.rows]
            gc.collect()  # optimizers hold reference cycles, and gigabytes
    machine = {
        "device": _hardware(settings),
        "backend": backends.choose(settings.device, TORCH),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "stepfuse": stepfuse.__version__,
    }
    return {"version": report.VERSION, "machine": machine, "settings": vars(settings), "tables": tables}
