"""Back ends run a staged program: `llvm` on the CPU, `triton` on GPUs, and `eager` anywhere."""

from __future__ import annotations

import functools
import importlib.util
import os
import warnings
from collections.abc import Sequence

from stepfuse.backends.work import Job, Library, Task
from stepfuse.lang.program import Program

NAMES = ("llvm", "triton", "eager")


def forced() -> str:
    """The back end that `STEPFUSE_BACKEND` names, or the empty string."""
    name = os.environ.get("STEPFUSE_BACKEND", "")
    if name and name not in NAMES:
        raise ValueError(f"STEPFUSE_BACKEND={name!r} is not a back end. Unset it, or use one of {NAMES}.")
    return name


@functools.cache
def _native(kind: str) -> str:
    if kind == "cpu":
        return "llvm"
    if kind == "cuda" and importlib.util.find_spec("triton") is not None:
        return "triton"
    remedy = " Install stepfuse[gpu] for fused kernels." if kind == "cuda" else ""
    warnings.warn(f"stepfuse runs unfused on {kind} tensors, with the same results.{remedy}", stacklevel=2)
    return "eager"


def choose(device: str) -> str:
    """The back end for a device."""
    name, kind = forced(), device.partition(":")[0]
    if name == "llvm" and kind != "cpu":
        raise ValueError(f"STEPFUSE_BACKEND=llvm cannot run on {device}. Unset it, or use CPU tensors.")
    return name or _native(kind)


def bind(name: str, program: Program, tasks: Sequence[Task], library: Library) -> Job:
    """Compiles the program if it is new, and binds it to tasks that share a device."""
    if name == "llvm":
        from stepfuse.backends.llvm.job import LlvmJob

        return LlvmJob(program, tasks, library)
    from stepfuse.backends.eager import EagerJob

    return EagerJob(program, tasks, library)
