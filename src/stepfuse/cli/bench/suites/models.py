"""Whole steps of other kinds of model, and with checkpointing."""

from stepfuse.cli.bench.language_models import COMPILED, LIGER, Case
from stepfuse.cli.bench.report import Table
from stepfuse.cli.bench.settings import Settings
from stepfuse.cli.bench.suites.steps import Row, against_peers, runnable


def run(settings: Settings) -> list[Table]:
    llama = Case("Llama 3.2 1B", 4, 2048) if settings.on_gpu else Case("SmolLM2, 6 layers")
    sequences = 32 if settings.on_gpu else 4
    peers = {
        **dict.fromkeys([llama, llama._replace(is_checkpointed=True)], (COMPILED, LIGER)),
        Case("BERT, 4 layers", sequences): (COMPILED,),
        Case("Mixtral of width 512", sequences): (COMPILED, LIGER),
        Case("DiT-B, 4 layers", sequences): (COMPILED,),
    }
    rows = [Row(runnable(case, settings), peers=own) for case, own in peers.items()]
    return against_peers("models", rows, settings)
