"""torch's element-wise losses, each summed in the kernel that computes it. Errors are left to torch."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from stepfuse.backends.geometry import merged
from stepfuse.nn import fused
from stepfuse.nn.layers.labels import REDUCTIONS
from stepfuse.nn.routing import LARGE_FOR_GPU, Route
from stepfuse.rules import layers

_L1 = Route(
    layers.l1_loss, cuda=LARGE_FOR_GPU, float32=500_000, bfloat16=500_000, float16=500_000, float64=500_000
)
_MSE = Route(
    layers.mse_loss,
    cuda=LARGE_FOR_GPU,
    float32=2_000_000,
    bfloat16=500_000,
    float16=500_000,
    float64=1_000_000,
)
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
    if (
        route.takes(input)
        and size_average is reduce is weight is None
        and (dtype := _fused_dtype(reduction, input, target))
    ):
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
    if (
        route.takes(input)
        and size_average is reduce is weight is None
        and (dtype := _fused_dtype(reduction, input, target))
    ):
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
    if (
        _BCE.takes(input)
        and size_average is reduce is None
        and (dtype := _fused_dtype(reduction, input, target, weight, pos_weight))
    ):
        return _BCE.run(
            input, dtype, target=target, weight=weight, pos_weight=pos_weight, reduction=reduction
        )
    return functional.binary_cross_entropy_with_logits(
        input, target, weight, size_average, reduce, reduction, pos_weight
    )
