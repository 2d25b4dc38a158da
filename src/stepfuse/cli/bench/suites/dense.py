"""Each optimizer against torch's and against the memory limit."""

from __future__ import annotations

from stepfuse.cli.bench import catalog, columns, workload
from stepfuse.cli.bench.report import Table
from stepfuse.cli.bench.settings import Settings
from stepfuse.cli.bench.timing import medians, progress, queued_medians


def run(settings: Settings) -> list[Table]:
    params = workload.parameters(settings)
    bandwidth = workload.Bandwidth(params)
    title = f"Milliseconds a step: {workload.subject(settings)}, {settings.dtype}"
    table = Table("dense", title, [columns.STEPFUSE, *columns.TORCH, *columns.LIMIT])
    fused = Table("fused", "AdamW against torch's fused AdamW, in milliseconds", columns.PAIR)

    names = settings.named(catalog.DENSE, catalog.NOT_DENSE)
    for number, name in enumerate(names, 1):
        progress(f"  {name} ({number} of {len(names)})")
        steps = workload.contenders(name, params, settings)
        times = queued_medians({**steps, "limit": bandwidth}, settings)
        moved = catalog.bytes_per_element(name, settings.dtype)
        limit = bandwidth.against_limit(moved, times["limit"], times[workload.OURS])
        table.add(
            name, columns.limit_targets(settings, (1.2, 1.05)), **workload.against_torch(times), **limit
        )
        if name == "AdamW":
            target = 1.0 if settings.on_gpu else 1.05
            fused.add(name, [target], **columns.pair(times[workload.OURS], times["fused"]))
        if name == "AdamW" and settings.on_gpu:
            alone = medians({key: steps[key] for key in (workload.OURS, "fused")}, settings)
            fused.add("AdamW, alone", [1.0], **columns.pair(alone[workload.OURS], alone["fused"]))
            fused.notes.append("A step alone starts and ends on an idle GPU. All other steps are queued.")
        del steps  # their state takes gigabytes

    table.notes.append(columns.limit_note(table, bandwidth.name))
    if "SGD" in names:
        table.notes.append("SGD has momentum 0.9.")
    if catalog.CUSTOM in names:
        table.notes.append(f"`{catalog.CUSTOM}` is AdaBelief, written as a user's own rule.")
    return [table, fused] if fused.rows else [table]
