"""Loads each kernel once for each device, and sends words to a device without waiting for it."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from stepfuse.backends.triton import compiler
from stepfuse.backends.triton.operators import Source
from stepfuse.backends.work import Queue

_CARRIED = 128  # words in one launch; a kernel's parameters may take 4 KiB


@functools.cache  # never evicted: a CUDA graph may hold the code
def launcher(source: Source, device: str) -> compiler.Launcher:
    """The kernel on a device, which must be current. On the CPU it is interpreted."""
    if device == "cpu":
        from stepfuse.backends.triton import interpreter

        return interpreter.load(source)
    return compiler.load(source)


@functools.cache
def carrier() -> Source:
    """The kernel that stores `count` of its own parameters."""
    signature = (("target", "*i64"), ("count", "i64"), *((f"word{k}", "i64") for k in range(_CARRIED)))
    lines = ["@jit", f"def carry({', '.join(name for name, _ in signature)}):"]
    lines += [f"    tl.store(target + {k}, word{k}, count > {k})" for k in range(_CARRIED)]
    return Source("carry", "carry", "\n".join(lines), signature)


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
