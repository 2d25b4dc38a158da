"""Time and peak memory as the threads, the size and the number of tensors change."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from stepfuse.cli.bench import catalog, columns, workload
from stepfuse.cli.bench.fresh import in_new_process, peak_bytes
from stepfuse.cli.bench.report import Column, Table
from stepfuse.cli.bench.settings import Settings
from stepfuse.cli.bench.shapes import Shape
from stepfuse.cli.bench.timing import medians, progress, using_threads


def _in_ten(shapes: Sequence[Shape]) -> list[Shape]:
    return [(max(1, math.prod(shape) // 10),) for shape in shapes for _ in range(10)]


def _peak_megabytes(settings: Settings, name: str, variant: str, shapes: Sequence[Shape]) -> float:
    params = workload.parameters(settings, shapes)
    before = peak_bytes(settings)
    optimizer = (
        workload.ours(name, params) if variant == workload.OURS else workload.theirs(name, params, variant)
    )
    optimizer.step()
    optimizer.step()
    return (peak_bytes(settings) - before) / 1e6


def _tables(name: str, settings: Settings) -> list[Table]:
    subject = f"{workload.subject(settings)}, {settings.dtype}"
    speed = Table(
        "scaling",
        f"{name} as the work changes, milliseconds a step: {subject}",
        [columns.STEPFUSE, *columns.TORCH, columns.RATIO],
    )
    variants = [workload.OURS, *(v for v in workload.torch_variants(name, settings) if v != "foreach")]
    memory = Table(
        "peak_memory",
        f"{name}'s peak memory beyond the weights and gradients, in megabytes",
        [Column(f"{v}_mb", v if v == workload.OURS else f"torch {v}", ",.0f") for v in variants],
        ["Each figure is from a new process. It counts state, temporaries, and code loaded or compiled."],
    )

    def time(label: str, shapes: Sequence[Shape], threads: int | None) -> None:
        progress(f"  {name}: {label}")
        with using_threads(threads):
            steps = workload.contenders(name, workload.parameters(settings, shapes), settings)
            speed.add(label, **workload.against_torch(medians(steps, settings)))

    full = settings.model_shapes()
    if not settings.on_gpu:
        time("one thread", full, 1)
        time("two threads", full, 2)
    sizes = {
        "full size": full,
        "a tenth of the size": dataclasses.replace(settings, scale=settings.scale / 10).model_shapes(),
        "ten times the tensors, same size": _in_ten(full),
    }
    for label, shapes in sizes.items():
        time(label, shapes, settings.threads)
        peaks = {f"{v}_mb": in_new_process(_peak_megabytes, settings, name, v, shapes) for v in variants}
        memory.add(label, (), **peaks)
    return [speed, memory]


def run(settings: Settings) -> list[Table]:
    return [
        table for name in settings.named(["AdamW"], catalog.NOT_DENSE) for table in _tables(name, settings)
    ]
