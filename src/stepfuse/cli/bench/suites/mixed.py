"""The step keywords against torch's fastest way to do the same."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import Parameter

from stepfuse.cli.bench import columns, workload
from stepfuse.cli.bench.report import Column, Table
from stepfuse.cli.bench.settings import Settings
from stepfuse.cli.bench.timing import Work, medians, progress


def _fused(params: list[Any]) -> Work:
    return torch.optim.AdamW(params, fused=True).step


def _clipped(params: list[Any]) -> Work:
    update = _fused(params)

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        update()

    return step


def _mastered(params: list[Any]) -> Work:
    masters = [param.detach().float() for param in params]
    wide_grads = [torch.empty_like(master) for master in masters]
    for master, grad in zip(masters, wide_grads):
        master.grad = grad
    grads, update = [param.grad for param in params], _clipped(masters)

    @torch.no_grad()
    def step() -> None:
        torch._foreach_copy_(wide_grads, grads)
        update()
        torch._foreach_copy_(params, masters)

    return step


def _averaged(params: list[Any]) -> Work:
    averages, update = [param.detach().clone() for param in params], _clipped(params)

    @torch.no_grad()
    def step() -> None:
        update()
        torch._foreach_lerp_(averages, params, 1e-3)

    return step


class _Case(NamedTuple):
    dtype: str
    keywords: dict[str, Any]
    rival: Callable[[list[Any]], Work]
    time_targets: tuple[float, ...] = ()
    size_targets: tuple[float, ...] = ()


_RECIPES: dict[Callable[[list[Any]], Work], str] = {
    _fused: "fused",
    _clipped: "clip + fused",
    _mastered: "copy + clip + fused + copy",
    _averaged: "clip + fused + lerp",
}
_CLIP = {"max_grad_norm": 1.0}
_MASTERS = {**_CLIP, "master_weights": True}
_STOCHASTIC = {"stochastic_rounding": True}
_INT8 = {"state_dtype": torch.int8}
_CASES = {
    "float32, clipping": _Case("float32", _CLIP, _clipped, (0.75, 0.7)),
    "float32, clipping, average": _Case("float32", {**_CLIP, "ema_decay": 0.999}, _averaged),
    "bfloat16, masters, clipping": _Case("bfloat16", _MASTERS, _mastered, (0.5, 0.42)),
    "bfloat16, masters, clipping, int8": _Case("bfloat16", {**_MASTERS, **_INT8}, _mastered, (), (8.2,)),
    "bfloat16, stochastic": _Case(
        "bfloat16", {**_STOCHASTIC, "state_dtype": torch.bfloat16}, _fused, (1.0, 0.8)
    ),
    "bfloat16, stochastic, int8": _Case("bfloat16", {**_STOCHASTIC, **_INT8}, _fused, (), (6.2,)),
}


def bytes_per_parameter(optimizer: torch.optim.Optimizer, params: Sequence[Parameter]) -> float:
    """The memory behind the weights, their gradients and the optimizer's state, over their count."""
    state = [value for entry in optimizer.state.values() for value in entry.values()]
    tensors = [t for t in (*params, *(param.grad for param in params), *state) if isinstance(t, torch.Tensor)]
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
    return sum(storages.values()) / workload.elements(params)


def _measure(case: _Case, settings: Settings) -> tuple[dict[str, float], float]:
    params = workload.parameters(dataclasses.replace(settings, dtype=case.dtype))
    optimizer = workload.ours("AdamW", params, **case.keywords)
    times = medians({"ours": optimizer.step, "torch": case.rival(params)}, settings)
    return columns.pair(times["ours"], times["torch"]), bytes_per_parameter(optimizer, params)


def run(settings: Settings) -> list[Table]:
    speed = Table(
        "mixed",
        f"AdamW with step keywords, milliseconds a step: {workload.subject(settings)}",
        [Column("recipe", "torch's recipe", "s"), *columns.PAIR],
        ["torch has no int8 state and no stochastic rounding, so its recipes do without them."],
    )
    size = Table(
        "bytes",
        "AdamW's bytes per parameter: weight, gradient, master and state",
        [Column("bytes_per_parameter", "bytes", ".2f")],
        ["The usual mixed-precision recipe takes 16."],
    )
    for name, case in _CASES.items():
        progress(f"  {name}")
        times, held = _measure(case, settings)
        targets = case.time_targets
        if settings.on_gpu:
            targets = (0.5,) if case.keywords == _MASTERS else ()
        speed.add(name, targets, recipe=_RECIPES[case.rival], **times)
        size.add(name, case.size_targets, bytes_per_parameter=held)
    return [speed, size]
