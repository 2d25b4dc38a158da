"""torch's activation classes, each running a compiled formula where that is faster than torch's kernel."""

from __future__ import annotations

import functools

import numpy as np
from torch import Tensor, nn

from stepfuse.nn.layers import elementwise
from stepfuse.nn.routing import Scriptable


class ReLU(Scriptable, nn.ReLU):
    """`max(x, 0)`. With `inplace=True` the result is written into the input.

    Example:
        >>> ReLU()(torch.tensor([-1.0, 2.0]))
        tensor([0., 2.])
    """

    def forward(self, input: Tensor) -> Tensor:
        return elementwise.relu(input, self.inplace)


class SELU(Scriptable, nn.SELU):
    """`1.0507 * x` above zero, and `1.0507 * 1.6733 * (exp(x) - 1)` elsewhere (Klambauer et al., 2017).

    With `inplace=True` the result is written into the input.

    Example:
        >>> SELU()(torch.tensor([-1.0, 2.0]))
        tensor([-1.1113,  2.1014])
    """

    def forward(self, input: Tensor) -> Tensor:
        return elementwise.selu(input, self.inplace)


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
        return elementwise.gelu(input, self.approximate)


class SiLU(Scriptable, nn.SiLU):
    """`x * sigmoid(x)`. With `inplace=True` the result is written into the input.

    Example:
        >>> SiLU()(torch.tensor([-1.0, 2.0]))
        tensor([-0.2689,  1.7616])
    """

    def forward(self, input: Tensor) -> Tensor:
        return elementwise.silu(input, self.inplace)


class Mish(Scriptable, nn.Mish):
    """`x * tanh(log(1 + exp(x)))` (Misra, 2019). With `inplace=True` the result is written into the input.

    Example:
        >>> Mish()(torch.tensor([-1.0, 2.0]))
        tensor([-0.3034,  1.9440])
    """

    def forward(self, input: Tensor) -> Tensor:
        return elementwise.mish(input, self.inplace)


class LogSigmoid(Scriptable, nn.LogSigmoid):
    """`-log(1 + exp(-x))`.

    Example:
        >>> LogSigmoid()(torch.tensor([-1.0, 2.0]))
        tensor([-1.3133, -0.1269])
    """

    def forward(self, input: Tensor) -> Tensor:
        return elementwise.logsigmoid(input)


class Softshrink(Scriptable, nn.Softshrink):
    """`x - lambd` above `lambd`, `x + lambd` below `-lambd`, and 0 between.

    Example:
        >>> Softshrink(0.5)(torch.tensor([0.25, 2.0]))
        tensor([0.0000, 1.5000])
    """

    def forward(self, input: Tensor) -> Tensor:
        return elementwise.softshrink(input, self.lambd)


class Hardshrink(Scriptable, nn.Hardshrink):
    """`x` where `|x| > lambd`, and 0 elsewhere.

    Example:
        >>> Hardshrink(0.5)(torch.tensor([0.25, 2.0]))
        tensor([0., 2.])
    """

    def forward(self, input: Tensor) -> Tensor:
        return elementwise.hardshrink(input, self.lambd)


class Hardsigmoid(Scriptable, nn.Hardsigmoid):
    """`(x + 3) / 6`, limited to [0, 1]. With `inplace=True` the result is written into the input.

    Example:
        >>> Hardsigmoid()(torch.tensor([0.0, 4.0]))
        tensor([0.5000, 1.0000])
    """

    def forward(self, input: Tensor) -> Tensor:
        return elementwise.hardsigmoid(input, self.inplace)


class Hardswish(Scriptable, nn.Hardswish):
    """`x * hardsigmoid(x)` (Howard et al., 2019). With `inplace=True` the result is written into the input.

    Example:
        >>> Hardswish()(torch.tensor([-1.5, 4.0]))
        tensor([-0.3750,  4.0000])
    """

    def forward(self, input: Tensor) -> Tensor:
        return elementwise.hardswish(input, self.inplace)
