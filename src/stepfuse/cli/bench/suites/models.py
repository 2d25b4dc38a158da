"""Whole steps of other kinds of model, and with checkpointing."""

from __future__ import annotations

from stepfuse.cli.bench.language_models import Case
from stepfuse.cli.bench.report import Table
from stepfuse.cli.bench.settings import Settings
from stepfuse.cli.bench.suites.steps import Row, against_peers


def run(settings: Settings) -> list[Table]:
    llama = Case("Llama 3.2 1B", 4, 2048) if settings.on_gpu else Case("SmolLM2, 6 layers")
    others = [
        Case(name, 32 if settings.on_gpu else 4)
        for name in ("BERT, 4 layers", "Mixtral of width 512", "DiT-B, 4 layers")
    ]
    cases = [llama, llama._replace(is_checkpointed=True), *others]
    return against_peers("models", [Row(case) for case in cases], settings)
