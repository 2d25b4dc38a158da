"""Checks the class labels of a cross-entropy, with or without its logits."""

import torch
from torch import Tensor

from stepfuse.bridge.tensors import private
from stepfuse.nn.fused import PLAIN

REDUCTIONS = ("none", "mean", "sum")
_MOST_CLASSES = 1 << 24  # float32 counts this far


def are_usual(target: Tensor, classes: int, weight: Tensor | None, like: Tensor, smoothing: float) -> bool:
    """Whether `counted` takes these. Any others get torch's result, or torch's error."""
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
