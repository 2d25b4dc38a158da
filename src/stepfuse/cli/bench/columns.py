"""Columns and targets that several suites share."""

from stepfuse.cli.bench.report import Column

STEPFUSE = Column("stepfuse_ms", "stepfuse")
RATIO = Column("ratio", "ratio", ".2f")
PAIR = [STEPFUSE, Column("torch_ms", "torch"), RATIO]


def pair(ours_ms: float, theirs_ms: float) -> dict[str, float]:
    """A row's values under `PAIR`."""
    return {"stepfuse_ms": ours_ms, "torch_ms": theirs_ms, "ratio": ours_ms / theirs_ms}
