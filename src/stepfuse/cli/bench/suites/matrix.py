"""Adafactor and Muon against torch's."""

from __future__ import annotations

from typing import Any

from stepfuse.cli.bench import catalog, columns, workload
from stepfuse.cli.bench.report import Table
from stepfuse.cli.bench.settings import Settings
from stepfuse.cli.bench.shapes import gpt2_matrices, llama_matrices
from stepfuse.cli.bench.timing import medians, progress

# On a CPU without instructions for bfloat16 products, torch's Muon would take minutes at full width.
_BLOCKS_ON_CPU = {256: gpt2_matrices, 768: gpt2_matrices}
_BLOCKS_ON_GPU = {768: gpt2_matrices, 2048: llama_matrices}
_MOST_MILLISECONDS_TO_GO_ON = 100


def _compare(name: str, shapes: Any, settings: Settings) -> dict[str, Any]:
    progress(f"  {name}")
    contenders = workload.contenders(name, workload.parameters(settings, shapes), settings)
    return workload.against_torch(medians(contenders, settings))


def run(settings: Settings) -> list[Table]:
    title = f"Adafactor and Muon, milliseconds a step, {settings.dtype}"
    table = Table("matrix", title, [columns.STEPFUSE, *columns.TORCH, columns.RATIO])
    limit = Table(
        "matrix_limit", "Against the memory limit, in milliseconds", [columns.STEPFUSE, *columns.LIMIT]
    )
    names = [name for name in settings.optimizers if name in catalog.MATRIX] or catalog.MATRIX
    if "Adafactor" in names:
        progress("  Adafactor")
        params = workload.parameters(settings)
        bandwidth = workload.Bandwidth(params)
        times = medians({**workload.contenders("Adafactor", params, settings), "limit": bandwidth}, settings)
        table.add("Adafactor", (0.5,), **workload.against_torch(times))
        moved = catalog.bytes_per_element("Adafactor", settings.dtype)
        against_limit = bandwidth.against_limit(moved, times["limit"], times[workload.OURS])
        limit.add("Adafactor", (1.4,), stepfuse_ms=times[workload.OURS], **against_limit)
        limit.notes.append(columns.limit_note(limit, bandwidth.name))
        table.notes.append(f"Adafactor runs on {workload.subject(settings)}.")
    if "Muon" in names:
        blocks = "four blocks: GPT-2's at 768 and Llama's at 2,048" if settings.on_gpu else "a GPT-2 block"
        table.notes.append(f"At each width, Muon runs on the matrices of {blocks}.")
        small = (settings.scaled(64), settings.scaled(256))
        table.add(
            f"Muon, 48 matrices of {small[0]} x {small[1]}", [0.6], **_compare("Muon", 48 * [small], settings)
        )
        for full_width, matrices in (_BLOCKS_ON_GPU if settings.on_gpu else _BLOCKS_ON_CPU).items():
            width = settings.scaled(full_width)
            row = _compare("Muon", matrices(width) * (4 if settings.on_gpu else 1), settings)
            table.add(f"Muon, width {width}", [0.9], **row)
            if row["torch_fastest_ms"] > _MOST_MILLISECONDS_TO_GO_ON:
                break
    return [table, limit] if limit.rows else [table]
