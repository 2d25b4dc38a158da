"""torch's activations, each running a compiled formula where that is faster than torch's kernel."""

from __future__ import annotations

import functools

import numpy as np
import torch
from torch import Tensor, nn
from torch._C import _nn as _native  # what `functional` calls; going there directly pays for our own test
from torch.nn import functional

from stepfuse.nn.routing import Route, Scriptable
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


class ReLU(Scriptable, nn.ReLU):
    """`max(x, 0)`. With `inplace=True` the result is written into the input.

    Example:
        >>> ReLU()(torch.tensor([-1.0, 2.0]))
        tensor([0., 2.])
    """

    def forward(self, input: Tensor) -> Tensor:
        if _RELU.takes(input, self.inplace):
            return _RELU.activate(input, self.inplace)
        return torch.relu_(input) if self.inplace else torch.relu(input)


class SELU(Scriptable, nn.SELU):
    """`1.0507 * x` above zero, and `1.0507 * 1.6733 * (exp(x) - 1)` elsewhere (Klambauer et al., 2017).

    With `inplace=True` the result is written into the input.

    Example:
        >>> SELU()(torch.tensor([-1.0, 2.0]))
        tensor([-1.1113,  2.1014])
    """

    def forward(self, input: Tensor) -> Tensor:
        if _SELU.takes(input, self.inplace):
            return _SELU.activate(input, self.inplace)
        return torch.selu_(input) if self.inplace else torch.selu(input)


class GELU(Scriptable, nn.GELU):
    """`x * (1 + erf(x / sqrt(2))) / 2` (Hendrycks and Gimpel, 2016).

    With `approximate="tanh"`, `tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))` takes the place of `erf`.
    As in MindSpore and Paddle, True stands for "tanh" and False for "none".

    Example:
        >>> GELU()(torch.tensor([-1.0, 2.0]))
        tensor([-0.1587,  1.9545])
    """

    @functools.wraps(nn.GELU.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, approximate: str | bool = "none") -> None:
        if isinstance(approximate, (bool, np.bool_)):
            approximate = "tanh" if approximate else "none"
        super().__init__(approximate)

    def forward(self, input: Tensor) -> Tensor:
        approximate = self.approximate
        route = _GELU_TANH if approximate == "tanh" else _GELU
        if route.takes(input) and approximate in ("none", "tanh"):
            return route.run(input)
        return functional.gelu(input, approximate=approximate)


class SiLU(Scriptable, nn.SiLU):
    """`x * sigmoid(x)`. With `inplace=True` the result is written into the input.

    Example:
        >>> SiLU()(torch.tensor([-1.0, 2.0]))
        tensor([-0.2689,  1.7616])
    """

    def forward(self, input: Tensor) -> Tensor:
        if _SILU.takes(input, self.inplace):
            return _SILU.activate(input, self.inplace)
        return _native.silu_(input) if self.inplace else _native.silu(input)


class Mish(Scriptable, nn.Mish):
    """`x * tanh(log(1 + exp(x)))` (Misra, 2019). With `inplace=True` the result is written into the input.

    Example:
        >>> Mish()(torch.tensor([-1.0, 2.0]))
        tensor([-0.3034,  1.9440])
    """

    def forward(self, input: Tensor) -> Tensor:
        if _MISH.takes(input, self.inplace):
            return _MISH.activate(input, self.inplace)
        return _native.mish_(input) if self.inplace else _native.mish(input)


class LogSigmoid(Scriptable, nn.LogSigmoid):
    """`-log(1 + exp(-x))`.

    Example:
        >>> LogSigmoid()(torch.tensor([-1.0, 2.0]))
        tensor([-1.3133, -0.1269])
    """

    def forward(self, input: Tensor) -> Tensor:
        if _LOG_SIGMOID.takes(input):
            return _LOG_SIGMOID.run(input.contiguous())  # torch's result is contiguous for any input
        return functional.logsigmoid(input)


class Softshrink(Scriptable, nn.Softshrink):
    """`x - lambd` above `lambd`, `x + lambd` below `-lambd`, and 0 between.

    Example:
        >>> Softshrink(0.5)(torch.tensor([0.25, 2.0]))
        tensor([0.0000, 1.5000])
    """

    def forward(self, input: Tensor) -> Tensor:
        if _SOFTSHRINK.takes(input) and _is_usual_threshold(self.lambd, input):
            return _SOFTSHRINK.run(input, lambd=self.lambd)
        return functional.softshrink(input, self.lambd)


class Hardshrink(Scriptable, nn.Hardshrink):
    """`x` where `|x| > lambd`, and 0 elsewhere.

    Example:
        >>> Hardshrink(0.5)(torch.tensor([0.25, 2.0]))
        tensor([0., 2.])
    """

    def forward(self, input: Tensor) -> Tensor:
        if _HARDSHRINK.takes(input) and _is_usual_threshold(self.lambd, input):
            return _HARDSHRINK.run(input, lambd=self.lambd)
        return functional.hardshrink(input, self.lambd)


class Hardsigmoid(Scriptable, nn.Hardsigmoid):
    """`(x + 3) / 6`, limited to [0, 1]. With `inplace=True` the result is written into the input.

    Example:
        >>> Hardsigmoid()(torch.tensor([0.0, 4.0]))
        tensor([0.5000, 1.0000])
    """

    def forward(self, input: Tensor) -> Tensor:
        if _HARDSIGMOID.takes(input, self.inplace):
            return _HARDSIGMOID.activate(input, self.inplace)
        return _native.hardsigmoid_(input) if self.inplace else _native.hardsigmoid(input)


class Hardswish(Scriptable, nn.Hardswish):
    """`x * hardsigmoid(x)` (Howard et al., 2019). With `inplace=True` the result is written into the input.

    Example:
        >>> Hardswish()(torch.tensor([-1.5, 4.0]))
        tensor([-0.3750,  4.0000])
    """

    def forward(self, input: Tensor) -> Tensor:
        if _HARDSWISH.takes(input, self.inplace):
            return _HARDSWISH.activate(input, self.inplace)
        return functional.hardswish(input, self.inplace)
