"""The share of a whole training step that a faster optimizer saves."""

from __future__ import annotations

from functools import partial

import torch

from stepfuse import optim
from stepfuse.cli.bench import workload
from stepfuse.cli.bench.report import Column, Table
from stepfuse.cli.bench.settings import Settings
from stepfuse.cli.bench.timing import Work, medians, progress
from stepfuse.cli.demo.model import ByteTransformer
from stepfuse.cli.demo.training import loss_of

_CONTEXT = 128
_HEADS = 12
# Low, so that many steps on one batch leave the model's numbers ordinary.
_RATE = 1e-6


def _distilgpt2(settings: Settings) -> ByteTransformer:
    """The demo's model at DistilGPT2's dimensions, with its tied embedding."""
    width, vocabulary = _HEADS * settings.scaled(64), settings.scaled(50257)
    model = ByteTransformer(width, depth=6, heads=_HEADS, context=1024, vocabulary=vocabulary)
    model.tokens.weight = model.head.weight
    return model.to(settings.device)


def _backward(model: ByteTransformer, tokens: torch.Tensor) -> None:
    model.zero_grad()
    loss_of(model, (tokens[:, :-1], tokens[:, 1:])).backward()


def _clipped(params: list[torch.nn.Parameter], optimizer: torch.optim.Optimizer) -> None:
    torch.nn.utils.clip_grad_norm_(params, 1.0)
    optimizer.step()


def run(settings: Settings) -> list[Table]:
    model = _distilgpt2(settings)
    params = list(model.parameters())
    generator = torch.Generator().manual_seed(0)
    passes: dict[str, Work] = {}
    for sequences in (1, 8, 64) if settings.on_gpu else (1, 8):
        tokens = torch.randint(model.tokens.num_embeddings, (sequences, _CONTEXT + 1), generator=generator)
        passes[f"{sequences * _CONTEXT:,} tokens"] = partial(_backward, model, tokens.to(settings.device))
    steps: dict[str, Work] = {
        "ours": optim.AdamW(params, _RATE, max_grad_norm=1.0).step,
        "default": partial(_clipped, params, torch.optim.AdamW(params, _RATE)),
        "fused": partial(_clipped, params, torch.optim.AdamW(params, _RATE, fused=True)),
    }
    progress("  forward, backward, and AdamW with clipping")
    times = medians({**passes, **steps}, settings)  # the passes warm up first, and leave the gradients

    size = workload.elements(params) / 1e6
    table = Table(
        "training",
        f"Milliseconds a training step: a {size:.3g}M-parameter GPT, float32, AdamW with clipping",
        [
            Column("stepfuse_ms", "with stepfuse"),
            Column("torch_default_ms", "with torch default"),
            Column("torch_fused_ms", "with torch fused"),
            Column("saved_on_default", "saved on default", ".1%"),
            Column("saved_on_fused", "saved on fused", ".1%"),
        ],
        ["Each time is the median of forward and backward, plus the median of that optimizer's step."],
    )
    for name in passes:
        ours, default, fused = (times[name] + times[key] for key in steps)
        table.add(
            name,
            stepfuse_ms=ours,
            torch_default_ms=default,
            torch_fused_ms=fused,
            saved_on_default=1 - ours / default,
            saved_on_fused=1 - ours / fused,
        )
    return [table]
