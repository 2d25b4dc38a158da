"""Other libraries' optimizers, each in a process of its own beside stepfuse's counterpart."""

import importlib.metadata
import importlib.util
import os
import sysconfig
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from stepfuse.cli.bench import workload
from stepfuse.cli.bench.fresh import Failure, in_new_process
from stepfuse.cli.bench.report import RATIO, Column, Table
from stepfuse.cli.bench.settings import Settings
from stepfuse.cli.bench.timing import milliseconds, race


class _Case(NamedTuple):
    peer: str  # as `--peer` spells it, which is also its package's name
    module: str
    name: str
    arguments: dict[str, Any]
    ours: str = "AdamW"
    state_dtype: str | None = None


_DECAY = {"weight_decay": 0.01}
_CASES = [
    _Case("torch.compile", "torch.optim", "AdamW", {}),
    _Case("deepspeed", "deepspeed.ops.adam", "DeepSpeedCPUAdam", {**_DECAY, "adamw_mode": True}),
    _Case("heavyball", "heavyball", "AdamW", {**_DECAY, "lr": 1e-3}),
    _Case("torchao", "torchao.optim", "AdamW8bit", {}, "AdamW", "int8"),
    _Case("bitsandbytes", "bitsandbytes.optim", "AdamW8bit", {}, "AdamW", "int8"),
    _Case("flashoptim", "flashoptim", "FlashAdamW", {"lr": 1e-3}, "AdamW", "int8"),
    _Case("pytorch-optimizer", "pytorch_optimizer", "LARS", {"momentum": 0.9, "weight_decay": 5e-4}, "LARS"),
    _Case("pytorch-optimizer", "pytorch_optimizer", "Lamb", _DECAY, "LAMB"),
    _Case("pytorch-optimizer", "pytorch_optimizer", "Lion", {}, "Lion"),
]


def _measure(settings: Settings, case: _Case) -> dict[str, Any]:
    # DeepSpeed builds its kernel with `ninja`, which is off the path unless the environment is activated.
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    kind, params = getattr(importlib.import_module(case.module), case.name), workload.parameters(settings)
    ours = workload.make(case.ours, params, state_dtype=case.state_dtype).step
    found: dict[str, Any] = {"stepfuse_first_s": milliseconds(ours, settings) / 1e3}
    start, optimizer = time.perf_counter(), kind(params, **case.arguments)
    optimizer.consume_grad = False  # HeavyBall would drop the gradients, and its later steps would do nothing
    theirs = torch.compile(optimizer.step) if case.peer == "torch.compile" else optimizer.step
    milliseconds(theirs, settings)
    found["peer_first_s"] = time.perf_counter() - start
    found |= race(ours, theirs, settings)
    before = params[0].detach().clone()
    theirs()
    if torch.equal(params[0], before) or not params[0].isfinite().all():
        raise RuntimeError("its step left the weights unchanged or not finite, so its time means nothing")
    return {**found, "version": importlib.metadata.version(case.peer.removesuffix(".compile"))}


def peers(settings: Settings) -> Iterator[Table]:
    labels = {"stepfuse_first_s": "our first step, s", "peer_first_s": "its first step, s"}
    labels |= {"stepfuse_ms": "our step, ms", "torch_ms": "its step, ms"}
    heads = [Column("version", "version", "s"), *map(Column, labels, labels.values()), RATIO]
    note = "A first step includes compiling, less whatever the peer finds in its cache on disk."
    table = Table("peers", f"Peers: {settings.subject}, {settings.dtype}", heads, [note])
    for case in _CASES:
        if case.peer not in settings.peers:
            continue
        try:
            if importlib.util.find_spec(case.module.partition(".")[0]) is None:
                raise Failure(f"not installed (pip install {case.peer}).")
            if case.peer == "deepspeed" and settings.on_gpu:
                raise Failure("it takes CPU tensors only.")
            table.add(f"{case.peer} {case.name}", (), **in_new_process(_measure, settings, case))
        except Failure as failure:
            table.skip(f"{case.peer} {case.name}", str(failure))
    yield table
