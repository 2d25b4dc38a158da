"""The peak memory of training a language model, whose embedding is a large part of its weights."""

from __future__ import annotations

import importlib
from typing import Any

import torch

from stepfuse import nn, optim
from stepfuse.cli.bench.fresh import Failure, in_new_process, peak_bytes
from stepfuse.cli.bench.language_models import Case, build
from stepfuse.cli.bench.report import Column, Table
from stepfuse.cli.bench.settings import Settings
from stepfuse.cli.bench.timing import progress

_OURS: dict[str, dict[str, Any]] = {
    "int8 state": {"state_dtype": "int8"},
    "int8 state and gradients": {"state_dtype": "int8", "grad_dtype": "int8"},
    "int4 state, int8 gradients": {"state_dtype": "int4", "grad_dtype": "int8"},
}


def _peak(settings: Settings, case: Case, recipe: str) -> tuple[int, int]:
    """The growth of the peak from before the model exists, and the number of parameters."""
    importlib.import_module("transformers.models.llama.modeling_llama")
    start, model = peak_bytes(settings), build(case, settings)
    if recipe in _OURS:
        nn.fuse(model)
        optimizer: Any = optim.AdamW(model.parameters(), **_OURS[recipe])
    elif recipe == "torch":
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    else:
        optimizer = importlib.import_module("bitsandbytes").optim.AdamW8bit(model.parameters())
    tokens = torch.randint(model.config.vocab_size, (case.sequences, case.length), device=model.device)
    for _ in range(2):
        for _ in range(2):
            model(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return peak_bytes(settings) - start, model.num_parameters()


def run(settings: Settings) -> list[Table]:
    case = Case("Llama 3.2 1B" if settings.shapes == "llama1b" else "SmolLM2-135M", sequences=1, length=16)
    title = f"Growth of the peak memory for AdamW, with clipping and two accumulated passes: {case}"
    heads = [Column("gigabytes", "GB", ".2f"), Column("bytes_per_parameter", "bytes a parameter", ".2f")]
    table = Table("model_peaks", title, heads, ["torch's state is bfloat16, and bitsandbytes' has 8 bits."])
    for recipe in ("torch", "bitsandbytes", *_OURS):
        progress(f"  {recipe}")
        try:
            peak, count = in_new_process(_peak, settings, case, recipe)
            table.add(recipe, gigabytes=peak / 1e9, bytes_per_parameter=peak / count)
        except Failure as failure:
            table.skip(recipe, str(failure))
    return [table]
