"""What is paid once (compiling, the first step), and what a warm step allocates."""

from __future__ import annotations

import dataclasses
import os
import tracemalloc
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.nn import Parameter

from stepfuse.cli.bench import catalog, workload
from stepfuse.cli.bench.fresh import in_new_process
from stepfuse.cli.bench.report import Column, Table
from stepfuse.cli.bench.settings import Settings
from stepfuse.cli.bench.timing import Work, milliseconds, progress

Maker = Callable[[Sequence[Parameter]], torch.optim.Optimizer]

# Python's own small objects vary by about this much from one step to the next.
_NOISE_KB = 4.0


def _first_steps(settings: Settings, makers: Sequence[Maker], tiny: bool) -> list[float]:
    """Seconds from each optimizer's construction to the end of its first step."""
    params = workload.parameters(settings, [(8, 8)] if tiny else None)

    def start(make: Maker) -> None:
        make(params).step()

    return [milliseconds(partial(start, make), settings) / 1e3 for make in makers]


def _compiling(settings: Settings) -> Table:
    note = "The rules share one new process, so the first also pays for the native loop that all of them use."
    title = "Seconds to trace and compile a rule, and step 64 elements"
    table = Table("compile", title, [Column("seconds", "seconds", ".3f")], [note])
    names = settings.named(catalog.DENSE, catalog.NOT_DENSE)
    makers = [partial(workload.ours, name) for name in names]
    for name, seconds in zip(names, in_new_process(_first_steps, settings, makers, True)):
        table.add(name, () if settings.on_gpu else [0.3], seconds=seconds)
    return table


def _first_step(settings: Settings) -> Table:
    title = f"Seconds to the end of AdamW's first step, in a new process: {workload.subject(settings)}"
    table = Table("first_step", title, [Column("seconds", "seconds", ".3f")])
    makers: dict[str, Maker] = {
        "stepfuse": partial(workload.ours, "AdamW"),
        "torch default": partial(workload.theirs, "AdamW", variant="default"),
        "torch fused": partial(workload.theirs, "AdamW", variant="fused"),
    }
    for name, make in makers.items():
        table.add(name, seconds=in_new_process(_first_steps, settings, [make], False)[0])
    return table


def allocated_bytes(work: Work) -> int:
    """All that torch allocates during one call, plus the peak of Python's and NumPy's during another."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would announce each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results is not None
    by_torch = sum(max(0, e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    tracemalloc.start()
    try:
        work()
        return by_torch + tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _warm_kilobytes(make: Maker, settings: Settings) -> float:
    optimizer = make(workload.parameters(settings))
    optimizer.step()
    optimizer.step()
    return allocated_bytes(optimizer.step) / 1e3


def _allocation(settings: Settings) -> Table:
    labels = {"tenth_kb": "a tenth of the size", "full_kb": "full size", "growth_kb": "growth"}
    title = f"Kilobytes that a warm step allocates: {workload.subject(settings)}"
    table = Table("allocation", title, [Column(key, label, ",.1f") for key, label in labels.items()])
    makers: dict[str, Maker] = {
        name: partial(workload.ours, name) for name in settings.named(["AdamW", "LAMB"], catalog.NOT_DENSE)
    }
    makers["AdamW, clipping, int8"] = partial(workload.ours, "AdamW", max_grad_norm=1, state_dtype=torch.int8)
    makers["torch's default AdamW"] = partial(workload.theirs, "AdamW", variant="default")
    for name, make in makers.items():
        tenth = _warm_kilobytes(make, dataclasses.replace(settings, scale=settings.scale / 10))
        full = _warm_kilobytes(make, settings)
        targets = () if name.startswith("torch's") else [_NOISE_KB]
        table.add(name, targets, tenth_kb=tenth, full_kb=full, growth_kb=full - tenth)
    return table


def run(settings: Settings) -> list[Table]:
    tables = []
    for label, part in (("compiling", _compiling), ("first step", _first_step), ("allocation", _allocation)):
        progress(f"  {label}")
        tables.append(part(settings))
    return tables
