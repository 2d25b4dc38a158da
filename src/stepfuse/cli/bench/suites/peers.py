"""Other libraries' optimizers, each in a process of its own beside stepfuse's counterpart."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import os
import sysconfig
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import Parameter

from stepfuse.cli.bench import columns, workload
from stepfuse.cli.bench.fresh import Failure, in_new_process
from stepfuse.cli.bench.report import Column, Table
from stepfuse.cli.bench.settings import Settings
from stepfuse.cli.bench.timing import Work, medians, milliseconds, progress


def _compiled(module: Any, params: list[Parameter]) -> Work:
    return torch.compile(module.AdamW(params).step)


def _deepspeed(module: Any, params: list[Parameter]) -> Work:
    return module.DeepSpeedCPUAdam(params, weight_decay=0.01, adamw_mode=True).step


def _heavyball(module: Any, params: list[Parameter]) -> Work:
    optimizer = module.AdamW(params, lr=1e-3, weight_decay=0.01)
    optimizer.consume_grad = False  # it would drop the gradients, and its later steps would do nothing
    return optimizer.step


def _by_name(name: str, module: Any, params: list[Parameter], **arguments: Any) -> Work:
    return getattr(module, name)(params, **arguments).step


class _Case(NamedTuple):
    peer: str  # as `--peer` spells it, which is also its package's name
    module: str
    make: Callable[[Any, list[Parameter]], Work]
    ours: str = "AdamW"
    state_dtype: torch.dtype | None = None


_LARS = partial(_by_name, "LARS", momentum=0.9, weight_decay=5e-4)
_LAMB = partial(_by_name, "Lamb", weight_decay=0.01)
_CASES = {
    "torch.compile of AdamW": _Case("torch.compile", "torch.optim", _compiled),
    "DeepSpeed CPUAdam": _Case("deepspeed", "deepspeed.ops.adam", _deepspeed),
    "HeavyBall AdamW": _Case("heavyball", "heavyball", _heavyball),
    "torchao AdamW8bit": _Case(
        "torchao", "torchao.optim", partial(_by_name, "AdamW8bit"), "AdamW", torch.int8
    ),
    "pytorch-optimizer LARS": _Case("pytorch-optimizer", "pytorch_optimizer", _LARS, "LARS"),
    "pytorch-optimizer LAMB": _Case("pytorch-optimizer", "pytorch_optimizer", _LAMB, "LAMB"),
    "pytorch-optimizer Lion": _Case(
        "pytorch-optimizer", "pytorch_optimizer", partial(_by_name, "Lion"), "Lion"
    ),
}


def _start(make: Callable[[], Work], settings: Settings) -> tuple[Work, float]:
    """An optimizer's step, and the seconds from its construction to the end of its first."""
    made: list[Work] = []

    def first() -> None:
        made.append(make())
        made[0]()

    seconds = milliseconds(first, settings) / 1e3
    return made[0], seconds


def _measure(settings: Settings, name: str) -> dict[str, float]:
    case = _CASES[name]
    # DeepSpeed builds its kernel with `ninja`, which is off the path unless the environment is activated.
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    module, params = importlib.import_module(case.module), workload.parameters(settings)
    ours, ours_first = _start(
        lambda: workload.ours(case.ours, params, state_dtype=case.state_dtype).step, settings
    )
    theirs, theirs_first = _start(partial(case.make, module, params), settings)
    times = medians({"ours": ours, "peer": theirs}, settings)
    before = params[0].detach().clone()
    theirs()
    if torch.equal(params[0], before) or not params[0].isfinite().all():
        raise RuntimeError("its step left the weights unchanged or not finite, so its time means nothing")
    return {
        "stepfuse_first_s": ours_first,
        "peer_first_s": theirs_first,
        "stepfuse_ms": times["ours"],
        "peer_ms": times["peer"],
        "ratio": times["ours"] / times["peer"],
    }


def _version(case: _Case) -> str | None:
    try:
        return importlib.metadata.version("torch" if case.peer == "torch.compile" else case.peer)
    except importlib.metadata.PackageNotFoundError:
        return None


def run(settings: Settings) -> list[Table]:
    table = Table(
        "peers",
        f"Peers: {workload.subject(settings)}, {settings.dtype}",
        [
            Column("version", "version", "s"),
            Column("stepfuse_first_s", "our first step, s"),
            Column("peer_first_s", "its first step, s"),
            Column("stepfuse_ms", "our step, ms"),
            Column("peer_ms", "its step, ms"),
            columns.RATIO,
        ],
        ["A first step includes compiling, less whatever the peer finds in its cache on disk."],
    )
    for name, case in _CASES.items():
        if case.peer not in settings.peers:
            continue
        progress(f"  {name}")
        if importlib.util.find_spec(case.module.partition(".")[0]) is None:
            table.skip(name, f"not installed (pip install {case.peer}).")
        elif case.peer == "deepspeed" and settings.on_gpu:
            table.skip(name, "it takes CPU tensors only.")
        else:
            try:
                table.add(name, (), version=_version(case), **in_new_process(_measure, settings, name))
            except Failure as failure:
                table.skip(name, str(failure))
    return [table]
