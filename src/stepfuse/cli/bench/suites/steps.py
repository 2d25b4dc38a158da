"""A whole training step of a fused language model, against torch's eager model."""

from __future__ import annotations

import gc
import importlib.util

import torch

from stepfuse.bridge.tensors import products
from stepfuse.cli.bench import columns
from stepfuse.cli.bench import language_models as models
from stepfuse.cli.bench.fresh import Failure, in_new_process
from stepfuse.cli.bench.language_models import COMPILED, KEPT, OURS, TORCH, Case
from stepfuse.cli.bench.report import Column, Table
from stepfuse.cli.bench.settings import Settings
from stepfuse.cli.bench.timing import medians, progress

TARGETS = {
    Case("DistilGPT2", "bfloat16"): (0.6,),
    Case("SmolLM2-135M", "bfloat16"): (0.65,),
    Case("DistilGPT2", "float32"): (1.0, 0.6),
    Case("SmolLM2-135M", "float32"): (1.0,),
    Case("DistilGPT2", "bfloat16", 1, 128): (1.0,),
    Case("SmolLM2-135M", "bfloat16", 1, 128): (1.0,),
    Case("DistilGPT2", "float32", 1, 128): (1.0,),
}
NO_INSTRUCTIONS = "this processor has no bfloat16 products, so torch's would take minutes a step"


def has_products(dtype: str, settings: Settings) -> bool:
    """Whether the device multiplies matrices of this type at full speed."""
    return products.working_dtype(getattr(torch, dtype), torch.device(settings.device)) == getattr(
        torch, dtype
    )


def times(cases: list[Case], settings: Settings) -> Table:
    table = Table(
        "steps",
        "Milliseconds a whole training step",
        [Column("products_ms", "products alone"), *columns.PAIR],
        ["torch's step is its eager model, `clip_grad_norm_` and fused AdamW."],
    )
    for case in cases:
        progress(f"  {case}")
        if not has_products(case.dtype, settings):
            table.skip(str(case), NO_INSTRUCTIONS)
            continue
        built = {recipe: models.build(case, settings) for recipe in (OURS, TORCH)}
        work = {recipe: models.step_of(recipe, model, case) for recipe, model in built.items()}
        work["products"] = models.bare_products(
            models.linear_weights(built[OURS]), case.sequences * case.length
        )
        found = medians(work, settings)
        table.add(
            str(case), TARGETS[case], products_ms=found["products"], **columns.pair(found[OURS], found[TORCH])
        )
        del built, work
        gc.collect()
    return table


def alone(case: Case, recipes: list[str], settings: Settings) -> list[Table]:
    """Each recipe in a process of its own. The first is the yardstick."""
    shown = [
        Column("step_ms", "step, ms"),
        Column("step_ratio", "ratio", ".2f"),
        Column("peak_mb", "peak, MB"),
    ]
    memory = Table("step_memory", f"Each recipe in a new process: {case}", [*shown, columns.RATIO])
    start = Table(
        "step_start",
        f"Seconds that the first step takes beyond a later one: {case}",
        [Column("extra_s", "seconds")],
    )
    first: dict[str, float] = {}
    for recipe in recipes:
        progress(f"  {recipe}, in a new process")
        try:
            found = in_new_process(models.alone, settings, recipe, case)
        except Failure as failure:
            if not first:
                raise
            memory.skip(recipe, str(failure))
            continue
        first, extra = first or found, found.pop("extra_s")
        ratios = {
            "step_ratio": found["step_ms"] / first["step_ms"],
            "ratio": found["peak_mb"] / first["peak_mb"],
        }
        memory.add(recipe, (0.65,) if recipe == OURS else (), **found, **ratios)
        start.add(recipe, (3.0,) if recipe == OURS else (), extra_s=extra)
    return [memory, start]


def run(settings: Settings) -> list[Table]:
    if importlib.util.find_spec("transformers") is None:
        table = times([], settings)
        table.skip("The whole step", "transformers is not installed")
        return [table]
    recipes = [TORCH, OURS] if settings.on_gpu else [TORCH, OURS, KEPT]
    if COMPILED in settings.peers and settings.scale == 1:  # it takes minutes at any size
        recipes.append(COMPILED)
    case = Case("DistilGPT2", "bfloat16" if has_products("bfloat16", settings) else "float32")
    return [times(list(TARGETS), settings), *alone(case, recipes, settings)]
