"""A whole training step of a fused model, against the fastest of its peers."""

import importlib.util
from collections.abc import Sequence
from typing import NamedTuple

import torch

from stepfuse.bridge.tensors import products
from stepfuse.cli.bench import language_models
from stepfuse.cli.bench.fresh import Failure, in_new_process
from stepfuse.cli.bench.language_models import COMPILED, IN_BACKWARD, LIGER, OURS, TORCH, UNFUSED, Case
from stepfuse.cli.bench.report import PAIR, RATIO, STEPFUSE, Column, Table
from stepfuse.cli.bench.settings import Settings
from stepfuse.cli.bench.timing import race

NO_INSTRUCTIONS = "this processor has no bfloat16 products, so torch's would take minutes a step"


class Row(NamedTuple):
    case: Case
    targets: tuple[float, ...] = ()
    peers: tuple[str, ...] = (COMPILED, LIGER)
    recipe: str = OURS


_ON_A_CPU = [Row(Case("SmolLM2-135M"), (0.95,)), Row(Case("DistilGPT2"), (0.75,))]
_ON_A_GPU = [
    *(Row(Case(name, 4, 2048), (0.95,)) for name in ("Llama 3.2 1B", "Qwen3-0.6B")),
    *(Row(Case(name, 1, 512), (1.0,), (TORCH,)) for name in ("Llama 3.2 1B", "Qwen3-0.6B")),
    Row(Case("Llama 3.2 1B", 1, 256), (1.15,), (TORCH,), IN_BACKWARD),
]
_SMALL = [Case("Llama of width 128", 1, 64), Case("Llama of width 128", 4, 128, changes_length=True)]


def has_products(dtype: str, settings: Settings) -> bool:
    """Whether the device multiplies matrices of this type at full speed."""
    return not products.is_widened(getattr(torch, dtype), settings.device)


def runnable(case: Case, settings: Settings) -> Case:
    """The case, in float32 if its own type would be too slow."""
    return case if has_products(case.dtype, settings) else case._replace(dtype="float32")


def _can_run(peer: str, settings: Settings) -> bool:
    if peer == LIGER:
        return settings.on_gpu and importlib.util.find_spec("liger_kernel") is not None
    return peer != COMPILED or (COMPILED in settings.peers and settings.scale == 1)  # slow at any size


def against_peers(name: str, rows: Sequence[Row], settings: Settings) -> list[Table]:
    """Each recipe runs in a process of its own, where nothing is compiled yet."""
    which, peer = Column("peer", "fastest peer", "s"), Column("peer_ms", "its time")
    times = Table(
        name,
        "Milliseconds a whole training step",
        [Column("products_ms", "products alone"), STEPFUSE, which, peer, RATIO],
        ["Peers use torch's fused AdamW. torch.compile goes by block, on a CPU with freed memory kept."],
    )
    peaks = [Column("stepfuse_mb", "stepfuse"), Column("peer_mb", "fastest peer"), RATIO]
    memory = Table(f"{name}_memory", "Peak megabytes in those steps", peaks)
    waits = [Column("peer_s", "fastest peer"), Column("extra_s", "stepfuse")]
    start = Table(f"{name}_start", "Seconds that the first step takes beyond a later one", waits)
    for case, targets, peers, recipe in rows:
        label = str(case) if recipe == OURS else f"{case}, {recipe}"
        if not has_products(case.dtype, settings):
            times.skip(label, NO_INSTRUCTIONS)
            continue
        found = {}
        for contender in (recipe, *([item for item in peers if _can_run(item, settings)] or [TORCH])):
            try:
                found[contender] = in_new_process(language_models.alone, settings, contender, case)
            except Failure as failure:
                times.skip(f"{case}, {contender}", str(failure))
        ours = found.pop(recipe, None)
        if ours is None or not found:
            continue
        fastest, best = min(found.items(), key=lambda item: item[1]["step_ms"])
        shown = {"stepfuse_ms": ours["step_ms"], "peer_ms": best["step_ms"], "peer": fastest}
        ratio = ours["step_ms"] / best["step_ms"]
        times.add(label, targets, **shown, products_ms=ours.get("products_ms"), ratio=ratio)
        shown = {"stepfuse_mb": ours["peak_mb"], "peer_mb": best["peak_mb"]}
        memory.add(label, (1.0,) if targets else (), **shown, ratio=ours["peak_mb"] / best["peak_mb"])
        start.add(label, (12.0 if settings.on_gpu else 4.0,), peer_s=best["extra_s"], extra_s=ours["extra_s"])
    return [times, memory, start]


def _small_steps(settings: Settings) -> Table:
    table = Table("steps_small", "Milliseconds a small step, fused and unfused, with one optimizer", PAIR)
    if importlib.util.find_spec("transformers") is None:
        table.skip("The small step", "transformers is not installed")
        return table
    for case in _SMALL:
        case = runnable(case, settings)
        ours, unfused = (language_models.build(case, settings) for _ in range(2))
        works = language_models.step_of(OURS, ours, case), language_models.step_of(UNFUSED, unfused, case)
        table.add(str(case), (1.1,), **race(*works, settings))
    return table


def steps(settings: Settings) -> list[Table]:
    rows = _ON_A_GPU if settings.on_gpu else _ON_A_CPU
    if not has_products("bfloat16", settings):
        rows = [*rows, *(Row(runnable(row.case, settings)) for row in rows)]
    return [*against_peers("steps", rows, settings), _small_steps(settings)]


def models(settings: Settings) -> list[Table]:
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
