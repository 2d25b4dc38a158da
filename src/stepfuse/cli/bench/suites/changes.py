"""What a step costs when something changes between steps, or when tensors come one at a time."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch.nn import Parameter

from stepfuse import backends, optim
from stepfuse.cli.bench import columns, workload
from stepfuse.cli.bench.report import Column, Table
from stepfuse.cli.bench.settings import Settings
from stepfuse.cli.bench.timing import Work, medians, progress


def _changes(settings: Settings) -> Table:
    params = workload.parameters(settings, [(4096,)] * settings.scaled(300))
    ours, theirs = optim.AdamW(params), torch.optim.AdamW(params, foreach=False)
    turns = itertools.cycle(params)

    def rebind() -> None:
        param = next(turns)
        param.data = param.data.clone()

    def flipping(optimizer: torch.optim.Optimizer) -> Work:
        def step() -> None:
            group = optimizer.param_groups[0]
            group["weight_decay"] = 0.0 if group["weight_decay"] else 0.01
            optimizer.step()

        return step

    title = f"AdamW against torch's loop, milliseconds a step: {len(params)} tensors of 4,096 elements"
    table = Table("changes", title, columns.PAIR)
    times = medians({"ours": ours.step, "torch": theirs.step}, settings, before=rebind)
    table.add("one p.data rebound", [1.0], **columns.pair(times["ours"], times["torch"]))
    times = medians({"ours": flipping(ours), "torch": flipping(theirs)}, settings)
    table.add("a branch flipped", [1.0], **columns.pair(times["ours"], times["torch"]))
    return table


def _one_at_a_time(params: Sequence[Parameter]) -> Work:
    optimizer: Any = optim.AdamW(params)
    optimizer.step()
    # As in a backward pass, each gradient lies somewhere new.
    copies = itertools.cycle(
        [[torch.clone(grad) for p in params if (grad := p.grad) is not None] for _ in "abc"]
    )

    def step() -> None:
        updater, states = optimizer._updater, optimizer._states(list(params))
        updater.begin(optimizer._groups(), states, states.__setitem__, optimizer._step_options())
        with torch.no_grad():
            for position, grad in enumerate(next(copies)):
                updater.apply([position], [grad])
        updater.end()

    return step


def _applied(settings: Settings) -> Table:
    title = "AdamW applied to one tensor of 256 elements at a time"
    table = Table("one_at_a_time", title, [columns.STEPFUSE, Column("each_us", "microseconds each")])
    counts = {f"{count:,} tensors": count for count in map(settings.scaled, (400, 1600))}
    steps = {name: _one_at_a_time(workload.parameters(settings, [(256,)] * n)) for name, n in counts.items()}
    for name, time in medians(steps, settings).items():
        table.add(name, [30], stepfuse_ms=time, each_us=1e3 * time / counts[name])
    return table


def _jobs_built(settings: Settings) -> Table:
    table = Table("jobs", "Jobs that a warm step builds", [Column("jobs", "jobs", "d")])
    for name in ("AdamW", "Adafactor", "Muon"):
        optimizer = workload.ours(name, workload.parameters(settings, [(16, 32), (32, 16), (16, 16)]))
        for _ in range(2):
            optimizer.step()
        with mock.patch.object(backends, "build", wraps=backends.build) as build:
            optimizer.step()
        table.add(name, [0], jobs=build.call_count)
    return table


def run(settings: Settings) -> list[Table]:
    progress("  rebinding, flipping, and one tensor at a time")
    return [_changes(settings), _applied(settings), _jobs_built(settings)]
