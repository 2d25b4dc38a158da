"""RMS norm, layer norm and softmax: formulas along the last axes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from stepfuse.nn.routing import LARGE_FOR_GPU, Route, Scriptable, is_eager
from stepfuse.rules import layers

_RMS_NORM = Route(layers.rms_norm, decisive=True, cuda=1, float32=1, bfloat16=1, float16=1, float64=1)
_LAYER_NORM = Route(layers.layer_norm, cuda=LARGE_FOR_GPU)
_SOFTMAX = Route(layers.softmax, saves_outputs=True, cuda=LARGE_FOR_GPU)


def _are_usual(input: Tensor, normalized_shape: Sequence[int], *vectors: Tensor | None) -> bool:
    """Whether a formula takes these arguments. Any others are for torch."""
    if not isinstance(normalized_shape, (list, tuple)) or not normalized_shape:
        return False
    shape = tuple(normalized_shape)
    if not (input.numel() and input.shape[-len(shape) :] == shape and is_eager(input, *vectors)):
        return False
    if input.is_cuda and torch.is_autocast_enabled("cuda"):  # which has its own idea of the result's type
        return False
    # torch takes float32 weights for a 16-bit input, and no other mixture.
    dtypes = {vector.dtype for vector in vectors if vector is not None}
    if not (dtypes <= {input.dtype} or (dtypes == {torch.float32} and input.element_size() == 2)):
        return False
    return all(vector is None or vector.shape == shape for vector in vectors)


def _normalized(route: Route, input: Tensor, axes: int, eps: float, **vectors: Tensor | None) -> Tensor:
    input = input.contiguous()  # as torch's result is
    if axes == 1:
        return route.run(input, input.dtype, eps=eps, **vectors)
    flat = {name: None if vector is None else vector.flatten() for name, vector in vectors.items()}
    return route.run(input.flatten(-axes), input.dtype, eps=eps, **flat).reshape(input.shape)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """`input / sqrt(mean(input**2) + eps) * weight`, over the last axes. It saves its inputs alone.

    Example:
        >>> rms_norm(torch.tensor([1.0, 7.0]), [2])
        tensor([0.2000, 1.4000])
    """
    if _RMS_NORM.takes(input) and _are_usual(input, normalized_shape, weight):
        if eps is None:
            eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
        return _normalized(_RMS_NORM, input, len(normalized_shape), eps, weight=weight)
    return functional.rms_norm(input, normalized_shape, weight, eps)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`(input - mean) / sqrt(variance + eps) * weight + bias`, over the last axes.

    Example:
        >>> layer_norm(torch.tensor([1.0, 7.0]), [2])
        tensor([-1.0000,  1.0000])
    """
    if _LAYER_NORM.takes(input) and _are_usual(input, normalized_shape, weight, bias):
        return _normalized(_LAYER_NORM, input, len(normalized_shape), eps, weight=weight, bias=bias)
    return functional.layer_norm(input, normalized_shape, weight, bias, eps)


def _runs_along_rows(input: Tensor, dim: int | None, dtype: torch.dtype | None) -> bool:
    return (
        _SOFTMAX.takes(input)
        and type(dim) is int
        and input.ndim > 0
        and dim in (-1, input.ndim - 1)
        and input.numel() > 0
        and dtype in (None, input.dtype, torch.promote_types(input.dtype, torch.float32))
        and not (input.is_cuda and torch.is_autocast_enabled("cuda"))
    )


def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """`exp(input) / sum(exp(input))` along `dim`. It saves its output alone.

    Example:
        >>> softmax(torch.tensor([1.0, 2.0]), dim=-1)
        tensor([0.2689, 0.7311])
    """
    if _runs_along_rows(input, dim, dtype):
        return _SOFTMAX.run(input.contiguous(), dtype, log=False)
    return functional.softmax(input, dim, _stacklevel + 1, dtype)


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """`input - log(sum(exp(input)))` along `dim`. It saves its output alone.

    Example:
        >>> log_softmax(torch.tensor([1.0, 2.0]), dim=-1)
        tensor([-1.3133, -0.3133])
    """
    if _runs_along_rows(input, dim, dtype):
        return _SOFTMAX.run(input.contiguous(), dtype, log=True)
    return functional.log_softmax(input, dim, _stacklevel + 1, dtype)


class RMSNorm(Scriptable, nn.RMSNorm):
    """`x / sqrt(mean(x**2) + eps) * weight`, over the last axes (Zhang and Sennrich, 2019).

    Example:
        >>> RMSNorm(2, elementwise_affine=False)(torch.tensor([1.0, 7.0]))
        tensor([0.2000, 1.4000])
    """

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)
