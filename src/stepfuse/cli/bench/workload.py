"""Parameters to step, the optimizers that step them, and the copy that measures the memory's speed."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn import Parameter

from stepfuse import optim
from stepfuse.cli.bench import catalog
from stepfuse.cli.bench.settings import Settings
from stepfuse.cli.bench.shapes import Shape
from stepfuse.cli.bench.timing import Work

OURS = "stepfuse"
TORCH_VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "foreach": {"foreach": True},
    "fused": {"fused": True},
}


def parameters(settings: Settings, shapes: Sequence[Shape] | None = None) -> list[Parameter]:
    """Random parameters with random gradients. Contenders share them, and keep their own state."""
    generator = torch.Generator(settings.device).manual_seed(0)

    def draw(shape: Shape, bound: float) -> torch.Tensor:
        empty = torch.empty(shape, dtype=getattr(torch, settings.dtype), device=settings.device)
        return empty.uniform_(-bound, bound, generator=generator)

    params = [Parameter(draw(shape, 0.04)) for shape in shapes or settings.model_shapes()]
    for param in params:
        param.grad = draw(param.shape, 0.02)
    return params


def elements(params: Sequence[torch.Tensor]) -> int:
    return sum(param.numel() for param in params)


def subject(settings: Settings) -> str:
    """The model and its size, for a table's title."""
    shapes = settings.model_shapes()
    size = sum(map(math.prod, shapes))
    return f"{settings.shapes} shapes, {size / 1e6:.3g}M parameters in {len(shapes):,} tensors"


def ours(name: str, params: Sequence[Parameter], **keywords: Any) -> torch.optim.Optimizer:
    """stepfuse's optimizer of this name."""
    kind = getattr(optim, name) if name in optim.__all__ else optim.from_rule(catalog.rule_of(name))
    return kind(params, **catalog.hypers_of(name), **keywords)


def torch_variants(name: str, settings: Settings) -> list[str]:
    """The implementations that torch has of an optimizer."""
    if not hasattr(torch.optim, name):
        return []
    accepted = inspect.signature(getattr(torch.optim, name)).parameters
    found = [variant for variant, flags in TORCH_VARIANTS.items() if set(flags) <= set(accepted)]
    # Fused SGD on a CPU leaves 16-bit weights unchanged, and fused Adagrad is not on CUDA in every release.
    idle = name == "SGD" and not settings.on_gpu and settings.dtype in ("float16", "bfloat16")
    absent = name == "Adagrad" and settings.on_gpu and not _can_step(name, "fused", settings)
    return [variant for variant in found if variant != "fused" or not (idle or absent)]


def _can_step(name: str, variant: str, settings: Settings) -> bool:
    try:
        theirs(name, parameters(settings, [(2,)]), variant).step()
    except RuntimeError:
        return False
    return True


def theirs(name: str, params: Sequence[Parameter], variant: str) -> torch.optim.Optimizer:
    """One of torch's implementations."""
    return getattr(torch.optim, name)(params, **catalog.hypers_of(name), **TORCH_VARIANTS[variant])


def contenders(name: str, params: Sequence[Parameter], settings: Settings) -> dict[str, Work]:
    """The step of stepfuse's optimizer, and that of each of torch's implementations."""
    optimizers = {variant: theirs(name, params, variant) for variant in torch_variants(name, settings)}
    if "foreach" in optimizers:
        optimizers["foreach"].state = optimizers["default"].state  # the same layout, in half the memory
    return {OURS: ours(name, params).step, **{key: optimizer.step for key, optimizer in optimizers.items()}}


def against_torch(times: Mapping[str, float]) -> dict[str, Any]:
    """A row's values, from the times of `contenders`."""
    fastest = min((key for key in times if key in TORCH_VARIANTS), key=times.__getitem__, default=None)
    return {
        "stepfuse_ms": times[OURS],
        "torch_default_ms": times.get("default"),
        "torch_fastest_ms": times[fastest] if fastest else None,
        "torch_fastest": fastest,
        "ratio": times[OURS] / times[fastest] if fastest else None,
    }


class Bandwidth:
    """Work that only moves memory: in-place `add_` on a CPU, and a device-to-device copy on a GPU."""

    def __init__(self, params: Sequence[Parameter]) -> None:
        count = max(1, sum(param.nbytes for param in params) // 4)
        self._target, self._source = (
            torch.ones(count, dtype=torch.float32, device=params[0].device) for _ in range(2)
        )
        self._on_gpu = params[0].is_cuda
        self._elements = elements(params)
        self.name = "a device-to-device copy" if self._on_gpu else "torch's in-place add_"

    def __call__(self) -> None:
        if self._on_gpu:
            self._target.copy_(self._source)
        else:
            self._target.add_(self._source)

    def against_limit(self, bytes_per_element: float, own_ms: float, step_ms: float) -> dict[str, float]:
        """A row's values, from this work's time and a step's."""
        bytes_per_ms = (2 if self._on_gpu else 3) * self._target.nbytes / own_ms
        limit_ms = bytes_per_element * self._elements / bytes_per_ms
        return {
            "bytes_per_element": bytes_per_element,
            "bandwidth_gb_s": bytes_per_ms / 1e6,
            "limit_ms": limit_ms,
            "share_of_limit": limit_ms / step_ms,
            "times_limit": step_ms / limit_ms,
        }
