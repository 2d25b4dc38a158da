"""SGD and averaged SGD."""

from __future__ import annotations

from typing import ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepfuse import rules
from stepfuse.optim.core.base import FusedOptimizer, own_arguments
from stepfuse.optim.core.ranges import ANY, COMMON, Ranges
from stepfuse.optim.core.step_keywords import StepKeywords


class SGD(FusedOptimizer):
    """Stochastic gradient descent, with optional momentum (Sutskever et al., 2013).

    `b = momentum * b + (1 - dampening) * g`, starting at `g`; then `w -= lr * b`, or with Nesterov
    `w -= lr * (g + momentum * b)`.
    Arguments and checkpoints are those of `torch.optim.SGD`, plus the step keywords.

    Example:
        >>> optimizer = SGD(torch.nn.Linear(4, 2).parameters(), lr=0.1, momentum=0.9)
    """

    _rule = rules.sgd
    _ranges: ClassVar[Ranges] = {**COMMON, "dampening": ANY}
    _torch_scalars = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError(
                f"Nesterov momentum requires a momentum and zero dampening, but momentum={momentum} and "
                f"dampening={dampening}. Set those, or drop nesterov."
            )
        defaults = own_arguments(locals())
        super().__init__(params, defaults, keywords)


class ASGD(FusedOptimizer):
    """Averaged stochastic gradient descent (Polyak and Juditsky, 1992).

    `w = w * (1 - lambd * eta) - eta * g`, with `eta = lr / (1 + lambd * lr * t) ** alpha`. `state[p]["ax"]`
    averages the weights from step `t0`.
    Arguments and checkpoints are those of `torch.optim.ASGD`, plus the step keywords.

    Example:
        >>> optimizer = ASGD(torch.nn.Linear(4, 2).parameters(), t0=100)
    """

    _rule = rules.asgd
    _ranges: ClassVar[Ranges] = {**COMMON, "lambd": ANY, "alpha": ANY, "t0": ANY}
    _torch_scalars = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        defaults = own_arguments(locals())
        super().__init__(params, defaults, keywords)
