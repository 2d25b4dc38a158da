"""Back ends run a staged program: `llvm` on the CPU, `triton` on GPUs, and `eager` anywhere."""

from __future__ import annotations

import functools
import importlib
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
def _triton_or_eager(kind: str) -> str:
    """Cached, so that each kind of device warns once."""
    reason = ""
    if kind in ("cpu", "cuda"):
        try:
            importlib.import_module("triton")
        except ImportError as error:
            reason = f" Triton cannot be imported ({error}). Install stepfuse[gpu] for fused kernels."
        else:
            return "triton"
    warnings.warn(f"stepfuse runs unfused on {kind} tensors, on its eager back end.{reason}", stacklevel=2)
    return "eager"


def _require_interpreter_only_on_cpu(device: str) -> None:
    """Kernels follow raw pointers, so code for one kind of memory would crash on the other."""
    setting = os.environ.get("TRITON_INTERPRET", "")
    interpreted = setting.lower() in ("1", "true", "on", "yes", "y")
    if device == "cpu" and not interpreted:
        raise ValueError(
            "STEPFUSE_BACKEND=triton runs CPU tensors only in Triton's interpreter. "
            "Set TRITON_INTERPRET=1, or unset STEPFUSE_BACKEND."
        )
    if device != "cpu" and interpreted:
        raise ValueError(
            f"TRITON_INTERPRET={setting} cannot run on {device}. Unset it, or use CPU tensors "
            "with STEPFUSE_BACKEND=triton."
        )


def choose(device: str) -> str:
    """The back end for a device."""
    name, kind = forced(), device.partition(":")[0]
    if name == "llvm" and kind != "cpu":
        raise ValueError(f"STEPFUSE_BACKEND=llvm cannot run on {device}. Unset it, or use CPU tensors.")
    name = name or ("llvm" if kind == "cpu" else "triton")
    if name == "triton":
        name = _triton_or_eager(kind)
    if name == "triton":
        _require_interpreter_only_on_cpu(device)
    return name


def bind(name: str, program: Program, tasks: Sequence[Task], library: Library) -> Job:
    """Compiles the program if it is new, and binds it to tasks that share a device."""
    if name == "llvm":
        from stepfuse.backends.llvm.job import LlvmJob

        return LlvmJob(program, tasks, library)
    if name == "triton":
        from stepfuse.backends.triton.job import TritonJob

        return TritonJob(program, tasks, library)
    from stepfuse.backends.eager import EagerJob

    return EagerJob(program, tasks, library)
