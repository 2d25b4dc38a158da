"""MindSpore's and Paddle's optimizers against the memory limit."""

from __future__ import annotations

from typing import Any

from stepfuse.cli.bench import catalog, columns, workload
from stepfuse.cli.bench.report import Table
from stepfuse.cli.bench.settings import Settings
from stepfuse.cli.bench.timing import medians, progress
from stepfuse.compat import mindspore, paddle

_MOMENTUM = {"learning_rate": 1e-3, "momentum": 0.9}
# Each class, the name of its argument for the parameters, its other arguments, and the optimizer of ours
# that must move the same bytes.
_CASES: dict[str, tuple[Any, str, dict[str, float], str]] = {
    "mindspore.Adam": (mindspore.Adam, "params", {}, "Adam"),
    "mindspore.LazyAdam": (mindspore.LazyAdam, "params", {}, "Adam"),
    "mindspore.AdamWeightDecay": (mindspore.AdamWeightDecay, "params", {"weight_decay": 0.01}, "AdamW"),
    "mindspore.AdamOffload": (mindspore.AdamOffload, "params", {}, "Adam"),
    "mindspore.AdaMax": (mindspore.AdaMax, "params", {}, "Adamax"),
    "mindspore.ASGD": (mindspore.ASGD, "params", {}, "ASGD"),
    "mindspore.Momentum": (mindspore.Momentum, "params", _MOMENTUM, "SGD"),
    "paddle.AdamW": (paddle.AdamW, "parameters", {}, "AdamW"),
    "paddle.Adam": (paddle.Adam, "parameters", {}, "Adam"),
    "paddle.Momentum": (paddle.Momentum, "parameters", _MOMENTUM, "SGD"),
    "paddle.LarsMomentum": (paddle.LarsMomentum, "parameter_list", _MOMENTUM, "LARS"),
}


def run(settings: Settings) -> list[Table]:
    params = workload.parameters(settings)
    named = [(f"weight{index}", param) for index, param in enumerate(params)]
    bandwidth = workload.Bandwidth(params)
    title = f"stepfuse.compat, milliseconds a step: {workload.subject(settings)}, {settings.dtype}"
    table = Table("compat", title, [columns.STEPFUSE, *columns.LIMIT])
    for name, (kind, keyword, arguments, twin) in _CASES.items():
        if settings.on_gpu and kind is mindspore.AdamOffload:
            continue  # it runs on the host, so the GPU's memory is not its limit
        progress(f"  {name}")
        times = medians({"step": kind(**{keyword: named}, **arguments).step, "limit": bandwidth}, settings)
        moved = catalog.bytes_per_element(twin, settings.dtype)
        limit = bandwidth.against_limit(moved, times["limit"], times["step"])
        table.add(name, columns.limit_targets(settings, (1.2,)), stepfuse_ms=times["step"], **limit)
    table.notes.append(columns.limit_note(table, bandwidth.name))
    return [table]
