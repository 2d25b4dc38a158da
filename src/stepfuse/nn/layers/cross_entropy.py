"""Cross-entropy of logits that exist. `nn/head` does without them."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from stepfuse.nn.layers import labels
from stepfuse.nn.routing import LARGE_FOR_GPU, Route, Scriptable, is_eager
from stepfuse.rules import layers

_CROSS_ENTROPY = Route(
    layers.cross_entropy, cuda=LARGE_FOR_GPU, float32=1_000_000, bfloat16=4_000_000, float16=4_000_000
)


def loss_dtype(logits_dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The type of torch's loss: autocast widens it."""
    if torch.is_autocast_enabled(device.type):
        return torch.promote_types(logits_dtype, torch.float32)
    return logits_dtype


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`-log_softmax(input)[target]`, as in torch. It saves the logits, and makes no copy of them.

    Example:
        >>> cross_entropy(torch.tensor([[1.0, 2.0]]), torch.tensor([0]))
        tensor(1.3133)
    """
    if not (
        _CROSS_ENTROPY.takes(input)
        and (size_average, reduce, input.ndim) == (None, None, 2)
        and reduction in labels.REDUCTIONS
        and is_eager(input, weight)
        and labels.are_usual(target, input.shape[1], weight, input, label_smoothing)
        and target.shape == input.shape[:1]
        and (weight is None or weight.dtype == input.dtype)
    ):
        return functional.cross_entropy(
            input, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing
        )
    classes, wide = input.shape[1], torch.promote_types(input.dtype, torch.float32)
    kept, own = labels.counted(target, classes, weight, ignore_index, wide)
    smoothing = None
    if label_smoothing:
        weight = input.new_ones(classes, dtype=wide) if weight is None else weight.to(wide)
        smoothing = weight * (label_smoothing / classes)
    column, hit = torch.where(kept, target, -1).to(wide)[:, None], (own * (1 - label_smoothing))[:, None]
    loss = _CROSS_ENTROPY.run(input, wide, target=column, hit=hit, smoothing=smoothing).reshape(-1)
    if reduction != "none":
        loss = loss.sum() / own.sum() if reduction == "mean" else loss.sum()
    return loss.to(loss_dtype(input.dtype, input.device))


class CrossEntropyLoss(Scriptable, nn.CrossEntropyLoss):
    """`-log_softmax(input)[target]`, with torch's `weight`, `ignore_index` and `label_smoothing`.

    Example:
        >>> CrossEntropyLoss()(torch.tensor([[1.0, 2.0]]), torch.tensor([0]))
        tensor(1.3133)
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
