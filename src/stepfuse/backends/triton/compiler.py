"""Turns a kernel's text into machine code. What is compiled ahead of time is exactly what a GPU runs."""

from __future__ import annotations

import hashlib
import linecache
from collections.abc import Callable, Mapping
from typing import Any

import triton
import triton.language as tl
from triton.compiler import ASTSource
from triton.language.extra import libdevice

from stepfuse.backends.triton.operators import Source

# Launches a kernel: (instances, stream, arguments).
Launcher = Callable[[int, int, tuple[float, ...]], None]

_STRICT = {
    "enable_fp_fusion": False,
    "enable_reflect_ftz": False,  # NVIDIA's square root would flush subnormals to zero
    "allow_flush_denorm": False,
    "sanitize_overflow": False,  # words are meant to wrap
}
_HELPERS = """
@jit
def add(a, b):
    return a + b

@jit
def larger(a, b):
    return tl.maximum(a, b)

@jit
def bfloat_bits(x):
    return x.to(tl.bfloat16).to(tl.uint16, bitcast=True).to(tl.uint32)
"""
# NVIDIA's own quick forms spend several instructions on subnormal numbers, which these take as zero.
_FLUSHING = """
@jit
def quotient(a, b):
    return tl.inline_asm_elementwise("div.approx.ftz.f32 $0, $1, $2;", "=r,r,r", [a, b], tl.float32, True, 1)

@jit
def root(x):
    return tl.inline_asm_elementwise("sqrt.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
"""
_PLAIN = """
@jit
def quotient(a, b):
    return a / b

@jit
def root(x):
    return tl.sqrt(x)
"""


def define(text: str, names: Mapping[str, Any]) -> dict[str, Any]:
    """Runs generated text. Triton reads a function's source back, so the text is filed where it looks."""
    file = f"<stepfuse kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = (len(text), None, f"{text}\n".splitlines(keepends=True), file)
    scope = {"__name__": "stepfuse_kernel", "tl": tl, **names}
    exec(compile(text, file, "exec", dont_inherit=True), scope)
    return scope


def compile_kernel(source: Source, target: Any) -> Any:
    """Triton's compiled kernel for a `GPUTarget`. This needs no GPU."""
    helpers = _HELPERS + (_FLUSHING if target.backend == "cuda" else _PLAIN)
    scope = define(helpers + "\n" + source.text, {"jit": triton.JITFunction, "libdevice": libdevice})
    options = {
        "num_warps": max(1, source.threads // target.warp_size),
        "maxnreg": source.most_registers,
        **_STRICT,
    }
    return triton.compile(ASTSource(scope[source.name], dict(source.signature)), target, options)


def load(source: Source) -> Launcher:
    """Compiles a kernel for the current device, and loads it there."""
    kernel = compile_kernel(source, triton.runtime.driver.active.get_current_target())
    run = kernel.run  # loads it now, so that a failure comes before anything is written

    def launch(instances: int, stream: int, arguments: tuple[float, ...]) -> None:
        # Three arguments for Triton's profiler are left out.
        run(instances, 1, 1, stream, kernel.function, kernel.packed_metadata, None, None, None, *arguments)

    return launch
