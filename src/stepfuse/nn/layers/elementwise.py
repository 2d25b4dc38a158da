"""torch's activations, each running a compiled formula where that is faster than torch's kernel."""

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


class ReLU(Scriptable, nn.ReLU):
    """`max(x, 0)`. With `inplace=True` the result is written into the input.

    Example:
        >>> ReLU()(torch.tensor([-1.0, 2.0]))
        tensor([0., 2.])
    """

    def forward(self, input: Tensor) -> Tensor:
        return relu(input, self.inplace)


class SELU(Scriptable, nn.SELU):
    """`1.0507 * x` above zero, and `1.0507 * 1.6733 * (exp(x) - 1)` elsewhere (Klambauer et al., 2017).

    With `inplace=True` the result is written into the input.

    Example:
        >>> SELU()(torch.tensor([-1.0, 2.0]))
        tensor([-1.1113,  2.1014])
    """

    def forward(self, input: Tensor) -> Tensor:
        return selu(input, self.inplace)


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
        return gelu(input, self.approximate)


class SiLU(Scriptable, nn.SiLU):
    """`x * sigmoid(x)`. With `inplace=True` the result is written into the input.

    Example:
        >>> SiLU()(torch.tensor([-1.0, 2.0]))
        tensor([-0.2689,  1.7616])
    """

    def forward(self, input: Tensor) -> Tensor:
        return silu(input, self.inplace)


class Mish(Scriptable, nn.Mish):
    """`x * tanh(log(1 + exp(x)))` (Misra, 2019). With `inplace=True` the result is written into the input.

    Example:
        >>> Mish()(torch.tensor([-1.0, 2.0]))
        tensor([-0.3034,  1.9440])
    """

    def forward(self, input: Tensor) -> Tensor:
        return mish(input, self.inplace)


class LogSigmoid(Scriptable, nn.LogSigmoid):
    """`-log(1 + exp(-x))`.

    Example:
        >>> LogSigmoid()(torch.tensor([-1.0, 2.0]))
        tensor([-1.3133, -0.1269])
    """

    def forward(self, input: Tensor) -> Tensor:
        return logsigmoid(input)


class Softshrink(Scriptable, nn.Softshrink):
    """`x - lambd` above `lambd`, `x + lambd` below `-lambd`, and 0 between.

    Example:
        >>> Softshrink(0.5)(torch.tensor([0.25, 2.0]))
        tensor([0.0000, 1.5000])
    """

    def forward(self, input: Tensor) -> Tensor:
        return softshrink(input, self.lambd)


class Hardshrink(Scriptable, nn.Hardshrink):
    """`x` where `|x| > lambd`, and 0 elsewhere.

    Example:
        >>> Hardshrink(0.5)(torch.tensor([0.25, 2.0]))
        tensor([0., 2.])
    """

    def forward(self, input: Tensor) -> Tensor:
        return hardshrink(input, self.lambd)


class Hardsigmoid(Scriptable, nn.Hardsigmoid):
    """`(x + 3) / 6`, limited to [0, 1]. With `inplace=True` the result is written into the input.

    Example:
        >>> Hardsigmoid()(torch.tensor([0.0, 4.0]))
        tensor([0.5000, 1.0000])
    """

    def forward(self, input: Tensor) -> Tensor:
        return hardsigmoid(input, self.inplace)


class Hardswish(Scriptable, nn.Hardswish):
    """`x * hardsigmoid(x)` (Howard et al., 2019). With `inplace=True` the result is written into the input.

    Example:
        >>> Hardswish()(torch.tensor([-1.5, 4.0]))
        tensor([-0.3750,  4.0000])
    """

    def forward(self, input: Tensor) -> Tensor:
        return hardswish(input, self.inplace)
