"""`linear_cross_entropy` against its three bare products, and its memory as the tokens grow."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from stepfuse.bridge.tensors import products
from stepfuse.cli.bench import columns
from stepfuse.cli.bench.fresh import in_new_process, peak_bytes
from stepfuse.cli.bench.language_models import bare_products
from stepfuse.cli.bench.report import Column, Table
from stepfuse.cli.bench.settings import Settings
from stepfuse.cli.bench.timing import Work, medians, progress
from stepfuse.nn.functional import linear_cross_entropy

_TOKENS, _WIDTH, _WORDS = 1024, 768, 50257


def _plain(input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(input, weight).float(), target)


def _problem(tokens: int, settings: Settings) -> tuple[Tensor, Tensor, Tensor]:
    width, words, dtype = settings.scaled(_WIDTH), settings.scaled(_WORDS), getattr(torch, settings.dtype)
    input, weight = (
        torch.empty(rows, width, dtype=dtype, device=settings.device).normal_(std=std).requires_grad_()
        for rows, std in ((tokens, 1.0), (words, 0.02))
    )
    return input, weight, torch.randint(words, (tokens,), device=settings.device)


def _both_ways(loss: Callable[..., Tensor], problem: tuple[Tensor, Tensor, Tensor]) -> Work:
    return lambda: torch.autograd.grad(loss(*problem), problem[:2])


def _added_megabytes(settings: Settings, tokens: int) -> float:
    """The peak beyond the arguments, the input's gradient and the compiler."""
    tiny = [torch.ones(2, 2, device=settings.device, requires_grad=True)] * 2
    linear_cross_entropy(tiny[0], tiny[1], torch.arange(2, device=settings.device)).backward()
    problem = _problem(tokens, settings)
    before = peak_bytes(settings)
    _both_ways(linear_cross_entropy, problem)()
    return max(peak_bytes(settings) - before - problem[0].nbytes, 1) / 1e6


def run(settings: Settings) -> list[Table]:
    problem = _problem(_TOKENS, settings)
    weight = problem[1]
    subject = f"{_TOKENS:,} x {weight.shape[1]} x {len(weight):,}, {settings.dtype}"
    progress(f"  {subject}")
    work = {
        "products": bare_products([weight], _TOKENS),
        "stepfuse": _both_ways(linear_cross_entropy, problem),
    }
    if products.working_dtype(weight.dtype, weight.device) == weight.dtype:  # or torch's would take minutes
        work["torch"] = _both_ways(_plain, problem)
    found = medians(work, settings)
    shown = [Column("ms", "time"), Column("products_ms", "products alone"), columns.RATIO]
    speed = Table("head", f"Milliseconds for the loss head, forward plus backward: {subject}", shown)
    bare = found.pop("products")
    for name, time in found.items():
        speed.add(name, (1.3,) if name == "stepfuse" else (), ms=time, products_ms=bare, ratio=time / bare)
    shown = [
        Column("few_mb", f"{_TOKENS:,} tokens"),
        Column("many_mb", f"{10 * _TOKENS:,} tokens"),
        columns.RATIO,
    ]
    memory = Table("head_memory", "Megabytes that the head adds, with its weight's gradient", shown)
    few, many = (in_new_process(_added_megabytes, settings, tokens) for tokens in (_TOKENS, 10 * _TOKENS))
    memory.add("stepfuse", columns.NO_SLOWER[:1], few_mb=few, many_mb=many, ratio=many / few)
    return [speed, memory]
