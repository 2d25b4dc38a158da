"""Columns and targets that several suites share."""

from __future__ import annotations

import statistics

from stepfuse.cli.bench.report import Column, Table
from stepfuse.cli.bench.settings import Settings

STEPFUSE = Column("stepfuse_ms", "stepfuse")
RATIO = Column("ratio", "ratio", ".2f")
PAIR = [STEPFUSE, Column("torch_ms", "torch"), RATIO]
TORCH = [
    Column("torch_default_ms", "torch default"),
    Column("torch_fastest_ms", "torch fastest"),
    Column("torch_fastest", "which", "s"),
]
LIMIT = [
    Column("bytes_per_element", "bytes", "g"),
    Column("limit_ms", "limit"),
    Column("share_of_limit", "share", ".0%"),
    Column("times_limit", "x limit", ".2f"),
]
# "No slower than torch": first with room for noise, since a tie falls on either side, then strictly.
NO_SLOWER = (1.05, 1.0)


def pair(ours_ms: float, theirs_ms: float) -> dict[str, float]:
    """A row's values under `PAIR`."""
    return {"stepfuse_ms": ours_ms, "torch_ms": theirs_ms, "ratio": ours_ms / theirs_ms}


def limit_targets(settings: Settings, on_cpu: tuple[float, ...]) -> tuple[float, ...]:
    """Bounds on time over the limit. Small tensors stay in the cache, so the limit says nothing of them."""
    if settings.shapes in ("small", "lora"):
        return ()
    return (1.15,) if settings.on_gpu else on_cpu


def limit_note(table: Table, yardstick: str) -> str:
    """Says what the columns of `LIMIT` mean."""
    speed = statistics.median(row["bandwidth_gb_s"] for row in table.rows)
    return (
        f"The limit is the time to move the rule's bytes per element at the speed of {yardstick} "
        f"({speed:.1f} GB/s). Share is limit / stepfuse."
    )
