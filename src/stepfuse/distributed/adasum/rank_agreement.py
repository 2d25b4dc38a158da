"""What ranks settle before they combine anything, so that all of them take the same path."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from stepfuse.bridge.tensors import shards
from stepfuse.rules.adasum import keep
from stepfuse.step.request import Group, StepOptions
from stepfuse.step.updater import Updater

# A gradient's form is its number of sparse dimensions, or one of these. The largest over all ranks counts.
ABSENT = -1
DENSE = 1000


class RankAgreement(NamedTuple):
    """The same on every rank."""

    overflow: bool  # some rank has an inf or NaN gradient
    scale: float  # the smallest of the ranks' gradient scales
    clock: int  # the latest of the ranks' clocks
    forms: list[int]  # of each parameter's gradient


def _largest(values: Sequence[float], group: Any, size: int) -> list[float]:
    if size == 1:
        return list(values)
    tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
    return shards.all_reduce(tensor, "max", (group,)).tolist()


def _form(grad: torch.Tensor | None) -> int:
    return ABSENT if grad is None else DENSE if grad.layout is torch.strided else grad.sparse_dim()


def overflows(updater: Updater, params: Sequence[torch.Tensor]) -> bool:
    """Whether a gradient on this rank holds an inf or a NaN. They are read in a step that changes nothing."""
    grads = [param.grad for param in params]
    states: list[dict[str, Any]] = [{} for _ in params]
    options = StepOptions(skip_nonfinite=True)
    updater.step([Group(keep, params, {})], grads, states, states.__setitem__, options)
    return bool(updater.statistics.skip)


def reach(
    grads: Sequence[torch.Tensor | None], overflowed: bool, scale: float, clock: int, group: Any, size: int
) -> RankAgreement:
    """Compares notes with the other ranks, in one all-reduce."""
    ours = [overflowed, -scale, clock, *map(_form, grads)]
    overflow, negated, latest, *forms = _largest(ours, group, size)
    return RankAgreement(bool(overflow), -negated, int(latest), list(map(int, forms)))


def require_same_model(params: Sequence[torch.Tensor], mode: str, group: Any, size: int) -> None:
    """Refuses ranks whose messages would differ in size, which gloo answers by aborting the process."""
    digest = zlib.crc32(repr([mode, *((tuple(p.shape), p.dtype, p.device.type) for p in params)]).encode())
    highest, negated = _largest([digest, -digest], group, size)
    if highest != -negated:
        raise ValueError(
            f"AdaSum's ranks differ in mode or parameters: this one has mode={mode!r} and {len(params)} "
            f"tensors of {sum(p.numel() for p in params)} elements in all. Give every rank the same mode, "
            "and the same shapes and dtypes in the same order."
        )


@torch.no_grad()
def copy_from_first_rank(params: Sequence[torch.Tensor], group: Any) -> None:
    """Gives every rank the first one's weights."""
    for param in params:
        sent = param.detach().to(shards.transport_device(group, param.device), copy=True).contiguous()
        dist.broadcast(sent.view(-1).view(torch.uint8), group=group, group_src=0)
        # Through `data`, a graph that was built before this call stays valid where nothing changes.
        (param.data if torch.equal(sent.to(param.device), param) else param).copy_(sent)
