"""Compiles a kernel's text, and loads it. What is compiled ahead of time is exactly what a GPU runs."""

import functools
import hashlib
import linecache
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.compiler import ASTSource
from triton.language.extra import libdevice

from stepfuse.backends.triton.source import Function, Source
from stepfuse.backends.work import Queue

# Launches a kernel: (instances, stream, arguments).
Launcher = Callable[[int, int, tuple[float, ...]], None]

_CARRIED = 128  # words in one launch; a kernel's parameters may take 4 KiB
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
    return tl.maximum(a, b, tl.PropagateNan.ALL)

@jit
def largest(x, axis: tl.constexpr):
    return tl.reduce(x, axis, larger)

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
    warps = max(1, source.threads // target.warp_size)
    options = {"num_warps": warps, "maxnreg": source.most_registers, **_STRICT}
    return triton.compile(ASTSource(scope[source.name], dict(source.signature)), target, options)


@functools.cache  # never evicted: a CUDA graph may hold the code
def launcher(source: Source, device: str) -> Launcher:
    """The kernel on a device, which must be current. On the CPU it is interpreted."""
    if device == "cpu":
        from stepfuse.backends.triton import interpreter

        return interpreter.load(source)
    kernel = compile_kernel(source, triton.runtime.driver.active.get_current_target())
    run = kernel.run  # loads it now, so that a failure comes before anything is written

    def launch(instances: int, stream: int, arguments: tuple[float, ...]) -> None:
        # Three arguments for Triton's profiler are left out.
        run(instances, 1, 1, stream, kernel.function, kernel.packed_metadata, None, None, None, *arguments)

    return launch


@functools.cache
def carrier() -> Source:
    """The kernel that stores `count` of its own parameters."""
    words = {f"word{k}": "i64" for k in range(_CARRIED)}
    out = Function("carry", {"target": "*i64", "count": "i64", **words}, "float32")
    for k in range(_CARRIED):
        out.write(f"tl.store(target + {k}, word{k}, count > {k})")
    return out.source()


def send(queue: Queue, target: Any, words: np.ndarray) -> None:
    """Queues a copy of int64 words, as they are now, into a vector on the device.

    A captured copy would read its host memory again at every replay, and pinned memory cannot be had during
    a capture. There the words travel as kernel parameters, which the graph keeps for itself.
    """
    if not queue.capturing:
        queue.upload(target, words)
        return
    launch, address = launcher(carrier(), queue.device), queue.locate(target).address
    for start in range(0, len(words), _CARRIED):
        part = words[start : start + _CARRIED].tolist()
        launch(1, queue.stream, (address + 8 * start, len(part), *part, *[0] * (_CARRIED - len(part))))
