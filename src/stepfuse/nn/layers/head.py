"""A linear layer and its cross-entropy as one function, which never holds all the logits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stepfuse.bridge.tensors import private, products
from stepfuse.nn.layers import embedding, labels
from stepfuse.nn.layers.cross_entropy import loss_dtype
from stepfuse.nn.layers.linear import product_dtype
from stepfuse.nn.layers.logits import Head
from stepfuse.nn.layers.replay import gradients_of
from stepfuse.nn.routing import is_eager


class _HeadLoss(torch.autograd.Function):
    """A sum or a mean has its gradients taken in forward, while the logits exist, and scaled in backward.

    They are handed over once. Any other backward pass makes the logits again, by a fourth product.
    """

    @staticmethod
    def forward(ctx: Any, head: Head, reduction: str, is_recorded: bool, *tensors: Tensor | None) -> Tensor:
        ctx.head, ctx.reduction = head, reduction
        ctx.save_for_backward(*tensors)
        ctx.shares = torch.ones_like(head.labels.hit[:, 0]) / (
            head.labels.divisor if reduction == "mean" else 1
        )
        # float16 gradients would underflow without the loss scale, which only backward knows.
        is_narrow = products.working_dtype(head.dtype, ctx.shares.device) is torch.float16
        is_early = is_recorded and reduction != "none" and not is_narrow
        losses, grads = head.run(tensors, ctx.shares, ctx.needs_input_grad[3:] if is_early else (False,) * 3)
        ctx.grads = grads if is_early else None
        return head.labels.reduced(losses, reduction)

    @staticmethod
    @private.untraced_once_imported
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        head, tensors, wanted = ctx.head, ctx.saved_tensors, ctx.needs_input_grad[3:]
        if torch.is_grad_enabled() or not is_eager(upstream):
            return None, None, None, *gradients_of(head.plain, tensors, upstream * ctx.shares, wanted)
        grads, ctx.grads = ctx.grads, None
        if grads is None:
            grads = head.run(tensors, upstream * ctx.shares, wanted)[1]
        elif upstream.is_cuda or upstream != 1:
            grads = [None if grad is None else grad.mul_(upstream) for grad in grads]
        grads = [g if g is None else products.converted(g, t.dtype) for g, t in zip(grads, tensors)]
        if grads[1] is not None and embedding.hand_over(tensors[1], grads[1]):
            grads[1] = None
        return None, None, None, *grads


def head_loss(
    tensors: Sequence[Any],
    target: Tensor,
    dtype: torch.dtype,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    scale: float = 1.0,
    cap: float | None = None,
) -> Tensor:
    """The loss in float32 or float64, for a checked input, weight and bias whose product has `dtype`."""
    input, linear_weight, bias = tensors
    wide = torch.promote_types(dtype, torch.float32)
    given = labels.read(target.reshape(-1), len(linear_weight), weight, ignore_index, label_smoothing, wide)
    input, places = input.reshape(-1, input.shape[-1]), given.kept.nonzero()[:, 0]
    if len(places) < len(input):
        input = input.index_select(0, places)
        given = given._replace(target=given.target[places], hit=given.hit[places])
    head = Head(given, dtype, scale, cap)
    if len(places):
        losses = _HeadLoss.apply(head, reduction, torch.is_grad_enabled(), input, linear_weight, bias)
    else:  # the gradients are zero, and the mean is NaN
        losses = given.reduced(head.plain(input, linear_weight, bias), reduction)
    if reduction != "none":
        return losses
    return losses.new_zeros(target.numel()).index_copy(0, places, losses).view(target.shape)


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

    Tokens whose target is `ignore_index` cost nothing. Any other target out of range raises `IndexError`.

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
    return head_loss((input, linear_weight, bias), target, dtype, **named).to(loss_dtype(dtype, input.device))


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
