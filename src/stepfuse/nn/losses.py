"""torch's loss classes, each summed in the kernel that computes it."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from torch import Tensor, nn

from stepfuse.nn.layers import pairwise
from stepfuse.nn.layers.labels import REDUCTIONS
from stepfuse.nn.routing import Scriptable

_BCE_ORDERS: list[tuple[str, ...]] = [
    ("weight", "reduction", "pos_weight"),
    ("reduction", "weight", "pos_weight"),
]


def _by_name(
    loss: type, args: tuple[Any, ...], kwargs: dict[str, Any], orders: list[tuple[str, ...]]
) -> dict[str, Any]:
    """The arguments for torch's class, from its own order or from one of the other frameworks' `orders`.

    Those have `reduction` where torch has a flag, which any word would set. The classes go on showing
    torch's signature.
    """
    for order in orders:
        place = order.index("reduction")
        if len(args) <= place or not isinstance(args[place], str):
            continue
        named = dict(zip(order, args))
        if len(args) > len(order) or not kwargs.keys() <= set(order).difference(named):
            raise TypeError(
                f"{loss.__name__} got {args[place]!r} by position, so it takes {order}, once each."
            )
        if args[place] not in REDUCTIONS:
            raise ValueError(f"reduction={args[place]!r} is not supported. Give one of {REDUCTIONS}.")
        return {**named, **kwargs}
    named = inspect.signature(loss).bind(*args, **kwargs).arguments
    for flag in ("size_average", "reduce"):
        if isinstance(named.get(flag), (str, Tensor)):
            raise TypeError(
                f"{flag}={named[flag]!r} is not a flag. Give reduction and the weights by keyword."
            )
    return named


class L1Loss(Scriptable, nn.L1Loss):
    """`|input - target|`, with `reduction` "mean", "sum" or "none". It may come first, as in MindSpore.

    Example:
        >>> L1Loss()(torch.tensor([1.0, 5.0]), torch.tensor([2.0, 2.0]))
        tensor(2.)
    """

    @functools.wraps(nn.L1Loss.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(**_by_name(nn.L1Loss, args, kwargs, [("reduction",)]))

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return pairwise.l1_loss(input, target, reduction=self.reduction)


class MSELoss(Scriptable, nn.MSELoss):
    """`(input - target) ** 2`, with `reduction` "mean", "sum" or "none". It may come first, as in MindSpore.

    Example:
        >>> MSELoss()(torch.tensor([1.0, 5.0]), torch.tensor([2.0, 2.0]))
        tensor(5.)
    """

    @functools.wraps(nn.MSELoss.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(**_by_name(nn.MSELoss, args, kwargs, [("reduction",)]))

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return pairwise.mse_loss(input, target, reduction=self.reduction)


class BCEWithLogitsLoss(Scriptable, nn.BCEWithLogitsLoss):
    """`-weight * (pos_weight * target * log(p) + (1 - target) * log(1 - p))`, for `p = sigmoid(input)`.

    It takes MindSpore's two orders too: `(weight, reduction, pos_weight)`, which is also Paddle's, and
    `(reduction, weight, pos_weight)`.

    Args:
        weight: Scales each element's loss. It broadcasts to the input's shape.
        reduction: "mean", "sum" or "none".
        pos_weight: Scales the loss of positive targets. It broadcasts likewise.

    Example:
        >>> BCEWithLogitsLoss(pos_weight=torch.tensor(3.0))(torch.zeros(2), torch.tensor([0.0, 1.0]))
        tensor(1.3863)
    """

    @functools.wraps(nn.BCEWithLogitsLoss.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(**_by_name(nn.BCEWithLogitsLoss, args, kwargs, _BCE_ORDERS))

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return pairwise.binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )
