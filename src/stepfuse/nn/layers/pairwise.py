"""torch's element-wise losses, each summed in the kernel that computes it. Errors are left to torch."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stepfuse.backends.geometry import merged
from stepfuse.nn import fused
from stepfuse.nn.layers.labels import REDUCTIONS
from stepfuse.nn.routing import LARGE_FOR_GPU, Route, Scriptable
from stepfuse.rules import layers

_summed = functools.partial(Route, cuda=LARGE_FOR_GPU, bfloat16=500_000, float16=500_000)
_L1 = _summed(layers.l1_loss, float32=500_000, float64=500_000)
_MSE = _summed(layers.mse_loss, float32=2_000_000, float64=1_000_000)
# With no sum to fuse, torch's kernels for these two are as fast.
_L1_ELEMENTS, _MSE_ELEMENTS = Route(layers.l1_loss), Route(layers.mse_loss)
_BCE = Route(layers.bce_with_logits, cuda=LARGE_FOR_GPU, float32=120_000, bfloat16=120_000, float16=120_000)

# A broadcast weight is gathered one run at a time, which is slower than torch below this length.
_SHORTEST_RUN = 32


def _is_usable(weight: Tensor, input: Tensor) -> bool:
    pairs = zip(reversed(weight.shape), reversed(input.shape))
    if weight.requires_grad or weight.ndim > input.ndim or any(size not in (1, full) for size, full in pairs):
        return False
    ordered = weight.expand_as(input).permute(sorted(range(input.ndim), key=input.stride, reverse=True))
    runs = merged(tuple(ordered.shape), ordered.stride())
    return _BCE.forced or len(runs) <= 1 or runs[0][0] >= _SHORTEST_RUN


def _fused_dtype(
    reduction: str, input: Tensor, target: Tensor, *optional: Tensor | None
) -> torch.dtype | None:
    """The dtype of the loss, or None if these arguments are for torch's kernel."""
    weights = [weight for weight in optional if weight is not None]
    tensors = [input, target, *weights]
    if not (
        reduction in REDUCTIONS
        and fused.accepts(tensors)
        and all(tensor.device == input.device and tensor.dtype in fused.FLOATS for tensor in tensors)
        and (target.shape, target.stride()) == (input.shape, input.stride())
        and all(_is_usable(weight, input) for weight in weights)
    ):
        return None
    dtypes = {tensor.dtype for tensor in tensors}
    if torch.is_autocast_enabled(input.device.type):
        dtypes = {torch.promote_types(dtype, torch.float32) for dtype in dtypes}
    return dtypes.pop() if len(dtypes) == 1 else None


def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """`sf.nn.L1Loss`, as a function."""
    route = _L1_ELEMENTS if reduction == "none" else _L1
    is_usual = size_average is reduce is weight is None
    if is_usual and route.takes(input) and (dtype := _fused_dtype(reduction, input, target)):
        return route.run(input, dtype, target=target, reduction=reduction)
    return functional.l1_loss(input, target, size_average, reduce, reduction, weight)  # type: ignore[call-arg]


def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """`sf.nn.MSELoss`, as a function."""
    route = _MSE_ELEMENTS if reduction == "none" else _MSE
    is_usual = size_average is reduce is weight is None
    if is_usual and route.takes(input) and (dtype := _fused_dtype(reduction, input, target)):
        return route.run(input, dtype, target=target, reduction=reduction)
    return functional.mse_loss(input, target, size_average, reduce, reduction, weight)  # type: ignore[call-arg]


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`sf.nn.BCEWithLogitsLoss`, as a function."""
    is_usual = size_average is reduce is None and _BCE.takes(input)
    if is_usual and (dtype := _fused_dtype(reduction, input, target, weight, pos_weight)):
        return _BCE.run(
            input, dtype, target=target, weight=weight, pos_weight=pos_weight, reduction=reduction
        )
    return functional.binary_cross_entropy_with_logits(
        input, target, weight, size_average, reduce, reduction, pos_weight
    )


def _by_name(loss: type, args: tuple[Any, ...], kwargs: dict[str, Any], *orders: tuple[str, ...]) -> Any:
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
        super().__init__(**_by_name(nn.L1Loss, args, kwargs, ("reduction",)))

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return l1_loss(input, target, reduction=self.reduction)


class MSELoss(Scriptable, nn.MSELoss):
    """`(input - target) ** 2`, with `reduction` "mean", "sum" or "none". It may come first, as in MindSpore.

    Example:
        >>> MSELoss()(torch.tensor([1.0, 5.0]), torch.tensor([2.0, 2.0]))
        tensor(5.)
    """

    @functools.wraps(nn.MSELoss.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(**_by_name(nn.MSELoss, args, kwargs, ("reduction",)))

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return mse_loss(input, target, reduction=self.reduction)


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
        orders = ("weight", "reduction", "pos_weight"), ("reduction", "weight", "pos_weight")
        super().__init__(**_by_name(nn.BCEWithLogitsLoss, args, kwargs, *orders))

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )
