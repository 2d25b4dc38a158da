"""Compiles LLVM text and loads it into this process."""

import ctypes
import ctypes.util
import functools
import itertools
import os
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from stepfuse import forks
from stepfuse.ir.graph import MATH_FUNCTIONS

# All that generated code may call. The linker refuses any other name, where a call to it would crash.
EXTERNAL_SYMBOLS = (*MATH_FUNCTIONS, "floor", "floorf", "sincos", "memcpy", "memset")
_WINDOWS_SYMBOLS = ("__chkstk", "_fltused")  # its calling convention adds these

_names = itertools.count()


class Target(NamedTuple):
    """A processor to compile for."""

    triple: str
    cpu: str
    features: str = ""

    @property
    def native_half(self) -> bool:
        """Whether it converts float16 in hardware."""
        return "+f16c" in self.features.split(",") or self.triple.startswith(("aarch64", "arm64"))


@functools.cache
def host() -> Target:
    """This machine's processor, or the LLVM processor name in `STEPFUSE_CPU`, such as `x86-64`."""
    triple, cpu = llvm.get_process_triple(), os.environ.get("STEPFUSE_CPU")
    if cpu:
        if cpu not in ("x86-64", "x86-64-v2", "x86-64-v3") or not triple.startswith("x86_64"):
            raise ValueError(
                f"STEPFUSE_CPU={cpu!r} is not a baseline of {triple}. Unset it or, on x86-64, "
                "use x86-64, x86-64-v2 or x86-64-v3."
            )
        return Target(triple, cpu, "+f16c" if cpu == "x86-64-v3" else "")
    try:
        with forks.postponed:
            return Target(triple, llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot read the features on every system
        return Target(triple, llvm.get_host_cpu_name())


def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()  # which does nothing the second time
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
    )


def compile_object(text: str, target: Target, optimize: bool = False) -> bytes:
    """Machine code for a module. `optimize` is for text whose variables still live on the stack."""
    machine = _machine(target)
    context = llvm.create_context()
    with llvm.parse_assembly(text, context) as module:
        module.triple = target.triple
        module.data_layout = str(machine.target_data)
        module.verify()  # code generation aborts the process on invalid text
        if optimize:
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return bytes(machine.emit_object(module))


def address_of(function: Any) -> int:
    """The address of a ctypes function."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def process_symbol(name: str) -> int:
    """The address of a C library function, or 0 if there is none."""
    for library in ("ucrtbase", "ntdll") if sys.platform == "win32" else (None, "m"):
        path = ctypes.util.find_library(library) if library == "m" else library
        try:
            return address_of(getattr(ctypes.CDLL(path), name))
        except (AttributeError, OSError):
            continue
    return 0


@functools.cache
def _linker() -> Any:
    # JITLink keeps a module in one mapping. The older linker maps code and constants separately, and aborts
    # the process if large tensors have left them more than 2 GB apart.
    try:
        return llvm.create_lljit_compiler(_machine(host()), use_jit_link=True, suppress_errors=True)
    except RuntimeError:  # llvmlite has no JITLink on Windows
        return llvm.create_lljit_compiler(_machine(host()), use_jit_link=False, suppress_errors=True)


def load(text: str, exports: Iterable[str], optimize: bool = False) -> Any:
    """Compiles and links a module. The result maps names to addresses, and keeps the code alive."""
    with forks.postponed:  # also, a second linker, made in a race, would be freed with its code in use
        builder = llvm.JITLibraryBuilder().add_object_img(compile_object(text, host(), optimize))
        for name in (*EXTERNAL_SYMBOLS, *_WINDOWS_SYMBOLS):
            if process_symbol(name):
                builder.import_symbol(name, process_symbol(name))
        for name in exports:
            builder.export_symbol(name)
        return builder.link(_linker(), f"stepfuse{next(_names)}")
