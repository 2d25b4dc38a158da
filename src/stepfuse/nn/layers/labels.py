"""Checks class labels, and puts them in the form that the cross-entropy formulas read."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from stepfuse.bridge.tensors import private
from stepfuse.nn.fused import PLAIN

REDUCTIONS = ("none", "mean", "sum")
_MOST_CLASSES = 1 << 24  # float32 counts this far


class Labels(NamedTuple):
    """Each token's label as a distribution: `hit` at `target`, plus `smoothing` in every column."""

    kept: Tensor  # whether each token counts
    target: Tensor  # a column of floats, with -1 for a token that is ignored
    hit: Tensor  # a column
    smoothing: Tensor | None
    divisor: Tensor  # of the mean

    def reduced(self, losses: Tensor, reduction: str) -> Tensor:
        if reduction == "none":
            return losses
        return losses.sum() / self.divisor if reduction == "mean" else losses.sum()


def are_usual(target: Tensor, classes: int, weight: Tensor | None, like: Tensor, smoothing: float) -> bool:
    """Whether `read` takes these. Any others get torch's result, or torch's error."""
    return (
        type(target) in PLAIN
        and private.is_plain(target)
        and (target.dtype, target.device) == (torch.int64, like.device)
        and target.numel() > 0
        and 0 < classes <= _MOST_CLASSES
        and (weight is None or (weight.shape == (classes,) and not weight.requires_grad))
        and (weight is None or weight.device == like.device)
        and isinstance(smoothing, (int, float))
        and 0 <= smoothing <= 1
    )


def counted(
    target: Tensor, classes: int, weight: Tensor | None, ignore_index: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Whether each token counts, and its class's weight or else zero. A target out of range is an error."""
    kept = target != ignore_index
    if target.is_cpu and (wrong := kept & ((target < 0) | (target >= classes))).any():
        raise IndexError(
            f"Target {int(target[wrong][0])} is out of bounds for {classes} classes. Give targets from 0 to "
            f"{classes - 1}, or ignore_index={ignore_index}."
        )
    weight = target.new_ones((), dtype=dtype).expand(classes) if weight is None else weight.to(dtype)
    # On a GPU, `gather` asserts the range as torch's loss does, and the host does not wait.
    return kept, weight.gather(0, target.where(kept, 0)).where(kept, 0.0)


def read(
    target: Tensor,
    classes: int,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    dtype: torch.dtype,
) -> Labels:
    """The labels of a vector of targets, in float32 or float64."""
    kept, own = counted(target, classes, weight, ignore_index, dtype)
    weight = target.new_ones(classes, dtype=dtype) if weight is None else weight.to(dtype)
    return Labels(
        kept,
        torch.where(kept, target, -1).to(dtype)[:, None],
        (own * (1 - smoothing))[:, None],
        weight * (smoothing / classes) if smoothing else None,
        own.sum(),
    )
