"""Runs programs over a bucket of gradients, with one launch for all that share a program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from stepfuse import backends
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.compiler.program import Program
from stepfuse.runtime.adapter import IRREGULAR
from stepfuse.runtime.batches import Launch
from stepfuse.runtime.cache import Cache
from stepfuse.runtime.tasks import Task

_prepared: Cache[Launch] = Cache(1024)


def _task(program: Program, arrays: Mapping[str, Tensor]) -> Task:
    buffers = {name: TORCH.describe(array, "a gradient", write=False) for name, array in arrays.items()}
    values = buffers["values"]
    return Task(program, values.shape, buffers, shard=buffers.get("param", values).shard)


def run(work: Sequence[tuple[Program, Mapping[str, Tensor]]], numbers: Mapping[str, Any]) -> None:
    """Runs each program on its arrays, which are named as its slots. A "param" says how they are sharded."""
    values = [array for _, arrays in work for array in arrays.values()]
    addresses, fingerprints = TORCH.fingerprints(values)
    key = (backends.forced(), *[program for program, _ in work], fingerprints.tobytes())
    launch = _prepared.take(key)
    if launch is None:
        launch = Launch(TORCH, [_task(program, arrays) for program, arrays in work], lasting=True)
        if IRREGULAR in fingerprints:  # it reads a copy, as of a conjugated view
            return launch.run([numbers])
        del launch.arrays
    launch.run([numbers], arrays=(values, addresses))
    _prepared.put(key, launch)
