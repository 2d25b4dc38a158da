"""The optimizers that follow another package, against that package and against the memory limit."""

from __future__ import annotations

import gc
import importlib
import importlib.util
from typing import Any

from stepfuse.cli.bench import catalog, columns, workload
from stepfuse.cli.bench.report import Column, Table
from stepfuse.cli.bench.settings import Settings
from stepfuse.cli.bench.shapes import gpt2_matrices
from stepfuse.cli.bench.timing import Work, medians, progress

_PACKAGES = {
    "AdamWScheduleFree": "schedulefree",
    "AdEMAMix": "pytorch_optimizer",
    "Prodigy": "prodigyopt",
    "CAME": "came_pytorch",
    "SOAP": "pytorch_optimizer",
}
_AGAINST_PACKAGE = [columns.STEPFUSE, Column("package_ms", "its package"), columns.RATIO]
# SOAP refreshes its bases once in this many steps, so a sample takes them all.
_PERIOD = 10
_SOAP_MODELS = {
    "1 block of width 384": (1, 384),
    "3 blocks of width 192": (3, 192),
    "12 blocks of width 64": (12, 64),
}


def _steps(optimizer: Any, count: int) -> Work:
    if hasattr(optimizer, "train"):
        optimizer.train()

    def work() -> None:
        for _ in range(count):
            optimizer.step()

    return work


def _contenders(name: str, params: Any, count: int = 1) -> dict[str, Work]:
    contenders = {workload.OURS: _steps(workload.ours(name, params), count)}
    if importlib.util.find_spec(_PACKAGES[name]) is not None:
        kind = getattr(importlib.import_module(_PACKAGES[name]), name)
        contenders["package"] = _steps(kind(params, **catalog.hypers_of(name)), count)
    return contenders


def _add(table: Table, row: str, name: str, times: dict[str, float], count: int = 1) -> None:
    if "package" not in times:
        table.skip(row, f"its package is not installed (pip install {_PACKAGES[name].replace('_', '-')}).")
        return
    ours, theirs = times[workload.OURS] / count, times["package"] / count
    table.add(row, [0.8] if name == "SOAP" else [], stepfuse_ms=ours, package_ms=theirs, ratio=ours / theirs)


def run(settings: Settings) -> list[Table]:
    title = f"Milliseconds a step: {workload.subject(settings)}, {settings.dtype}"
    table = Table("published", title, _AGAINST_PACKAGE)
    limit = Table("published_limit", "Against the memory limit", [columns.STEPFUSE, *columns.LIMIT])
    names = [name for name in settings.optimizers if name in catalog.PUBLISHED] or catalog.PUBLISHED
    for name in (name for name in names if name in catalog.PUBLISHED_RULES):
        progress(f"  {name}")
        params = workload.parameters(settings)
        bandwidth = workload.Bandwidth(params)
        times = medians({**_contenders(name, params), "limit": bandwidth}, settings)
        _add(table, name, name, times)
        moved = catalog.bytes_per_element(name, settings.dtype)
        values = bandwidth.against_limit(moved, times["limit"], times[workload.OURS])
        limit.add(name, columns.limit_targets(settings, (1.3,)), stepfuse_ms=times[workload.OURS], **values)
        limit.notes[:] = [columns.limit_note(limit, bandwidth.name)]
        gc.collect()
    if "SOAP" in names:
        table.notes.append(
            f"SOAP runs on the matrices of GPT-2 blocks, for {_PERIOD} steps with one refresh."
        )
        for model, (depth, width) in _SOAP_MODELS.items():
            progress(f"  SOAP, {model}")
            params = workload.parameters(settings, depth * gpt2_matrices(settings.scaled(width)))
            times = medians(_contenders("SOAP", params, _PERIOD), settings)
            _add(table, f"SOAP, {model}", "SOAP", times, _PERIOD)
    return [table, limit] if limit.rows else [table]
