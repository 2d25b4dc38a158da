"""Adafactor and Muon against torch's."""

from __future__ import annotations

from stepfuse.cli.bench import catalog, columns, workload
from stepfuse.cli.bench.report import Table
from stepfuse.cli.bench.settings import Settings
from stepfuse.cli.bench.shapes import gpt2_matrices
from stepfuse.cli.bench.timing import medians, progress


def run(settings: Settings) -> list[Table]:
    # Muon multiplies bfloat16 matrices, which a CPU without instructions for them does very slowly.
    width = settings.scaled(768 if settings.on_gpu else 256)
    cases = {
        "Adafactor": (None, workload.subject(settings), (0.5,)),
        "Muon": (
            gpt2_matrices(width),
            f"the four matrices of a GPT-2 block of width {width}",
            columns.NO_SLOWER,
        ),
    }
    title = f"Adafactor and Muon, milliseconds a step, {settings.dtype}"
    table = Table("matrix", title, [columns.STEPFUSE, *columns.TORCH, columns.RATIO])
    for name in [name for name in settings.optimizers if name in cases] or catalog.MATRIX:
        progress(f"  {name}")
        shapes, subject, targets = cases[name]
        times = medians(workload.contenders(name, workload.parameters(settings, shapes), settings), settings)
        table.add(name, targets, **workload.against_torch(times))
        table.notes.append(f"{name} runs on {subject}.")
    return [table]
