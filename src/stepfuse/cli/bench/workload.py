"""Parameters to step, the optimizers that step them, and the copy that measures the memory's speed."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn import Parameter

from stepfuse import optim
from stepfuse.cli.bench import catalog
from stepfuse.cli.bench.report import Column
from stepfuse.cli.bench.settings import Settings, Shape
from stepfuse.cli.bench.timing import Work, queued_medians

OURS = "stepfuse"
_VARIANTS: dict[str, dict[str, Any]] = {"default": {}, "foreach": {"foreach": True}, "fused": {"fused": True}}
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


def parameters(settings: Settings, shapes: Sequence[Shape] | None = None, dtype: str = "") -> list[Parameter]:
    """Random parameters with random gradients. Contenders share them, and keep their own state."""
    generator = torch.Generator(settings.device).manual_seed(0)

    def draw(shape: Shape, bound: float) -> torch.Tensor:
        empty = torch.empty(shape, dtype=getattr(torch, dtype or settings.dtype), device=settings.device)
        return empty.uniform_(-bound, bound, generator=generator)

    params = [Parameter(draw(shape, 0.04)) for shape in shapes or settings.model_shapes()]
    for param in params:
        param.grad = draw(param.shape, 0.02)
    return params


def make(name: str, params: Sequence[Parameter], variant: str = OURS, **keywords: Any) -> Any:
    """Our optimizer of this name, or one of torch's implementations."""
    if variant != OURS:
        return getattr(torch.optim, name)(params, **catalog.hypers_of(name), **_VARIANTS[variant])
    kind = getattr(optim, name) if name in optim.__all__ else optim.from_rule(catalog.rule_of(name))
    return kind(params, **catalog.hypers_of(name), **keywords)


def variants(name: str, settings: Settings) -> list[str]:
    """Ours, and the implementations that torch has of an optimizer."""
    if not hasattr(torch.optim, name):
        return [OURS]
    accepted = set(inspect.signature(getattr(torch.optim, name)).parameters)
    # Fused SGD on a CPU leaves 16-bit weights unchanged, and fused Adagrad is not on CUDA in every release.
    if name == ("Adagrad" if settings.on_gpu else "SGD" if settings.dtype.endswith("16") else None):
        accepted.discard("fused")
    return [OURS, *(variant for variant, flags in _VARIANTS.items() if set(flags) <= accepted)]


def contenders(name: str, params: Sequence[Parameter], settings: Settings) -> dict[str, Work]:
    """The step of each variant."""
    optimizers = {variant: make(name, params, variant) for variant in variants(name, settings)}
    if "foreach" in optimizers:
        optimizers["foreach"].state = optimizers["default"].state  # the same layout, in half the memory
    return {variant: optimizer.step for variant, optimizer in optimizers.items()}


def clipped(params: list[Any], **flags: Any) -> Work:
    """torch's way to clip the gradients and take a step of AdamW."""
    optimizer = torch.optim.AdamW(params, **flags)
    return lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True), optimizer.step())


def against_torch(times: Mapping[str, float]) -> dict[str, Any]:
    """A row's values under `TORCH`, from the times of `contenders`."""
    fastest = min((key for key in times if key in _VARIANTS), key=times.__getitem__, default=None)
    return {
        "stepfuse_ms": times[OURS],
        "torch_default_ms": times.get("default"),
        "torch_fastest_ms": times[fastest] if fastest else None,
        "torch_fastest": fastest,
        "ratio": times[OURS] / times[fastest] if fastest else None,
    }


def against_limit(
    name: str, steps: Mapping[str, Work], params: Sequence[Parameter], settings: Settings
) -> tuple[dict[str, float], dict[str, float]]:
    """The times of some steps, and a row's values under `LIMIT` if ours moves the bytes of this optimizer.

    Work that only moves memory takes its turn among them: `add_` on a CPU, and a copy on a GPU.
    """
    count = max(1, sum(param.nbytes for param in params) // 4)
    target, source = torch.ones(2, count, device=settings.device)
    move, passes = (target.copy_, 2) if settings.on_gpu else (target.add_, 3)
    times = queued_medians({**steps, "limit": lambda: move(source)}, settings)
    moved, speed = catalog.bytes_per_element(name, settings.dtype), passes * target.nbytes / times["limit"]
    limit = moved * sum(map(torch.numel, params)) / speed
    values = {"stepfuse_ms": times[OURS], "bytes_per_element": moved, "bandwidth_gb_s": speed / 1e6}
    ratio = times[OURS] / limit
    return times, {**values, "limit_ms": limit, "share_of_limit": 1 / ratio, "times_limit": ratio}
