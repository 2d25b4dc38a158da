"""A linear layer and its cross-entropy as one function, which never holds all the logits."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stepfuse.nn.head.product import Product
from stepfuse.nn.layers import labels
from stepfuse.nn.layers.cross_entropy import loss_dtype
from stepfuse.nn.layers.linear import product_dtype
from stepfuse.nn.routing import is_eager


def _unfused(
    input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, options: dict[str, Any]
) -> Tensor:
    if weight.ndim > 2:  # torch's form for a loss with more dimensions
        flat = functional.linear(input, weight.flatten(0, -2), None if bias is None else bias.flatten())
        return functional.cross_entropy(flat.unflatten(-1, weight.shape[:-1]), target, **options)
    logits = functional.linear(input, weight, bias)
    if logits.ndim > 2:
        logits, target = (
            logits.movedim(-1, 1),
            target.movedim(-1, 1) if target.is_floating_point() else target,
        )
    return functional.cross_entropy(logits, target, **options)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor | None = None,
    target: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
) -> Tensor:
    """`cross_entropy(linear(input, linear_weight, bias), target)`, without ever holding all the logits.

    On a CPU, tokens whose target is `ignore_index` cost nothing. Any other target out of range is an error.

    Args:
        input: Shaped (..., features).
        linear_weight: Shaped (classes, features). If it is left out, `weight` stands for it.
        target: A class for each token, shaped (...). Probabilities work too, but need the logits.
        bias: Shaped (classes,). `linear_bias` is torch's name for it.
        weight: Scales each class's loss.
        reduction: "mean", "sum" or "none".
        ignore_index: None stands for -100.
        options: torch's own ways of chunking. With any, the call is torch's.

    Example:
        >>> hidden, words = torch.tensor([[1.0], [5.0]]), torch.tensor([[1.0], [2.0]])
        >>> linear_cross_entropy(hidden, words, torch.tensor([0, -100]))
        tensor(1.3133)
    """
    if linear_weight is None:
        linear_weight, weight = weight, None
    if linear_weight is None or target is None:
        raise TypeError("linear_cross_entropy needs an input, a linear_weight and a target. Give all three.")
    if bias is not None and linear_bias is not None:
        raise TypeError("bias and linear_bias are two names for one argument. Give one of them.")
    if reduction not in labels.REDUCTIONS:
        raise ValueError(f"reduction={reduction!r} is not supported. Give one of {labels.REDUCTIONS}.")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing={label_smoothing!r} is out of range. Give a number from 0 to 1.")
    bias = linear_bias if bias is None else bias
    named: dict[str, Any] = {"weight": weight, "reduction": reduction, "label_smoothing": label_smoothing}
    if options is not None:
        named.update(linear_bias=bias, ignore_index=ignore_index, options=options)
        return functional.linear_cross_entropy(input, linear_weight, target, **named)
    named["ignore_index"] = -100 if ignore_index is None else ignore_index
    dtype = product_dtype(input, linear_weight, bias)
    if (
        dtype is None
        or not is_eager(input, weight)
        or not labels.are_usual(target, len(linear_weight), weight, input, label_smoothing)
        or target.shape != input.shape[:-1]
    ):
        return _unfused(input, linear_weight, target, bias, named)
    product = Product(input.reshape(-1, input.shape[-1]), linear_weight, bias, dtype)
    rows = torch.arange(target.numel(), device=target.device)
    loss = product.cross_entropy(rows, target.reshape(-1), **named).to(loss_dtype(dtype, input.device))
    return loss.view(target.shape) if reduction == "none" else loss


class LinearCrossEntropyLoss(nn.Module):
    """A linear layer, in `self.linear`, and its cross-entropy. The arguments are `linear_cross_entropy`'s.

    Example:
        >>> LinearCrossEntropyLoss(16, 1000)(torch.zeros(8, 16), torch.arange(8)).item() > 6.9
        True
    """

    weight: Tensor | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.linear = nn.Linear(in_features, num_classes, bias, device, dtype)
        self.reduction, self.ignore_index, self.label_smoothing = reduction, ignore_index, label_smoothing

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return linear_cross_entropy(
            input,
            self.linear.weight,
            target,
            self.linear.bias,
            weight=self.weight,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
        )
