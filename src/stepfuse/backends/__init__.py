"""Back ends run a staged program: `llvm` on the CPU, `triton` on GPUs, and `eager` anywhere."""

import functools
import importlib.util
import os
import sys
import warnings
from collections.abc import Sequence

from stepfuse import forks
from stepfuse.backends.llvm import jit
from stepfuse.backends.work import Direct, Job, Layout, Library
from stepfuse.compiler.program import Program

NAMES = ("llvm", "triton", "eager")
# Every launch looks, and `os.environ.get` takes a microsecond to find nothing.
_ENVIRONMENT, _VARIABLE = vars(os.environ)["_data"], os.environ.encodekey("STEPFUSE_BACKEND")


def forced() -> str:
    """The back end that `STEPFUSE_BACKEND` names, or the empty string."""
    if _VARIABLE not in _ENVIRONMENT:
        return ""
    name = os.environ.get("STEPFUSE_BACKEND", "")
    if name and name not in NAMES:
        raise ValueError(f"STEPFUSE_BACKEND={name!r} is not a back end. Unset it, or use one of {NAMES}.")
    return name


def _has_triton() -> bool:
    return sys.modules.get("triton") is not None or importlib.util.find_spec("triton") is not None


def _try_llvm() -> None:
    with forks.postponed:  # a child could not finish these imports
        from stepfuse.backends.llvm import driver, job  # noqa: F401

    driver.ROUTINES[driver.run]


def _try_triton(device: str, library: Library) -> None:
    importlib.import_module("triton")
    from stepfuse.backends.triton import launch

    # Loading a kernel needs Triton's C compiler. A CUDA graph will need this one, and cannot load it.
    if device != "cpu":
        with library.queue(device):
            launch.launcher(launch.carrier(), device)


@functools.cache
def _or_eager(name: str, device: str, library: Library) -> str:
    """The compiled back end if it works here. Cached, so that each device warns once."""
    kind, reason = device.partition(":")[0], ""
    if kind in ("cpu", "cuda"):
        try:
            _try_llvm() if name == "llvm" else _try_triton(device, library)
        except ImportError as error:
            reason = f" Triton cannot be imported ({error}). Install a build of torch that brings it."
        except Exception as error:  # Triton raises whatever its C compiler or the driver gave it
            remedy = "It needs a C compiler and Python's headers." if name == "triton" else ""
            reason = f" No kernel can be loaded here ({type(error).__name__}: {error}). {remedy}".rstrip()
        else:
            return name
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


def choose(device: str, library: Library) -> str:
    """The back end for a device."""
    name = forced() or ("llvm" if device == "cpu" else "triton")
    if name == "eager":
        return name
    if name == "llvm":
        if device != "cpu":
            raise ValueError(f"STEPFUSE_BACKEND=llvm cannot run on {device}. Unset it, or use CPU tensors.")
        jit.host()  # a bad STEPFUSE_CPU is the user's to mend
    elif (device == "cpu" or device.startswith("cuda")) and _has_triton():
        _require_interpreter_only_on_cpu(device)
    return _or_eager(name, device, library)


def direct(
    name: str,
    program: Program,
    layout: Layout,
    constants: Sequence[float],
    places: Sequence[int],
    library: Library,
    device: str,
) -> Direct | None:
    """The program's launch on one tensor, or None if on this back end only a job can run it.

    Args:
        places: For each of the program's slots, the place of its address among those that a run is given.
    """
    if name == "llvm":
        from stepfuse.backends.llvm.job import LlvmDirect

        return LlvmDirect(program, layout, constants, places, library)
    if name == "triton":
        from stepfuse.backends.triton.direct import TritonDirect, plan

        if planned := plan(program, layout):
            return TritonDirect(program, planned, constants, places, library, device)
    return None


def build(name: str, program: Program, layouts: Sequence[Layout], library: Library, device: str) -> Job:
    """Compiles the program if it is new, and binds it to the layouts of some tasks."""
    if name == "llvm":
        from stepfuse.backends.llvm.job import LlvmJob

        return LlvmJob(program, layouts, library, device)
    if name == "triton":
        from stepfuse.backends.triton.job import TritonJob

        return TritonJob(program, layouts, library, device)
    from stepfuse.backends.eager import EagerJob

    return EagerJob(program, layouts, library, device)
