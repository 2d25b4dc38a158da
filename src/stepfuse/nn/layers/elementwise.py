"""torch's activations, each running a compiled formula where that is faster than torch's kernel."""

from __future__ import annotations

import torch
from torch import Tensor
from torch._C import _nn as _native  # what `functional` calls; going there directly pays for our own test
from torch.nn import functional

from stepfuse.nn.routing import Route
from stepfuse.rules import layers

_RELU = Route(layers.relu)
_SELU = Route(layers.selu, float32=200_000, bfloat16=400_000, float16=400_000)
_GELU = Route(layers.gelu)
_GELU_TANH = Route(layers.gelu_tanh, float32=100_000, bfloat16=100_000, float16=100_000)
_SILU = Route(layers.silu)
_MISH = Route(layers.mish, decisive=True, float32=30_000, bfloat16=30_000, float16=30_000, float64=30_000)
_LOG_SIGMOID = Route(layers.log_sigmoid, float32=200_000, bfloat16=400_000, float16=400_000)
_SOFTSHRINK = Route(layers.softshrink)
_HARDSHRINK = Route(layers.hardshrink)
_HARDSIGMOID = Route(layers.hardsigmoid)
_HARDSWISH = Route(layers.hardswish)


def _is_usual_threshold(lambd: float, input: Tensor) -> bool:
    """torch has its own errors for any other, and its own ways of rounding one to 16 bits."""
    is_number = type(lambd) in (int, float)
    return is_number and input.element_size() > 2 and 0 <= lambd <= torch.finfo(input.dtype).max


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`sf.nn.ReLU`, as a function."""
    if _RELU.takes(input, inplace):
        return _RELU.activate(input, inplace)
    return torch.relu_(input) if inplace else torch.relu(input)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """`sf.nn.SELU`, as a function."""
    if _SELU.takes(input, inplace):
        return _SELU.activate(input, inplace)
    return torch.selu_(input) if inplace else torch.selu(input)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`sf.nn.GELU`, as a function."""
    route = _GELU_TANH if approximate == "tanh" else _GELU
    if route.takes(input) and approximate in ("none", "tanh"):
        return route.run(input)
    return functional.gelu(input, approximate=approximate)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`sf.nn.SiLU`, as a function."""
    if _SILU.takes(input, inplace):
        return _SILU.activate(input, inplace)
    return _native.silu_(input) if inplace else _native.silu(input)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`sf.nn.Mish`, as a function."""
    if _MISH.takes(input, inplace):
        return _MISH.activate(input, inplace)
    return _native.mish_(input) if inplace else _native.mish(input)


def logsigmoid(input: Tensor) -> Tensor:
    """`sf.nn.LogSigmoid`, as a function."""
    if _LOG_SIGMOID.takes(input):
        return _LOG_SIGMOID.run(input.contiguous())  # torch's result is contiguous for any input
    return functional.logsigmoid(input)


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """`sf.nn.Softshrink`, as a function."""
    if _SOFTSHRINK.takes(input) and _is_usual_threshold(lambd, input):
        return _SOFTSHRINK.run(input, lambd=lambd)
    return functional.softshrink(input, lambd)


def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """`sf.nn.Hardshrink`, as a function."""
    if _HARDSHRINK.takes(input) and _is_usual_threshold(lambd, input):
        return _HARDSHRINK.run(input, lambd=lambd)
    return functional.hardshrink(input, lambd)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """`sf.nn.Hardsigmoid`, as a function."""
    if _HARDSIGMOID.takes(input, inplace):
        return _HARDSIGMOID.activate(input, inplace)
    return _native.hardsigmoid_(input) if inplace else _native.hardsigmoid(input)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """`sf.nn.Hardswish`, as a function."""
    if _HARDSWISH.takes(input, inplace):
        return _HARDSWISH.activate(input, inplace)
    return functional.hardswish(input, inplace)
