"""Rprop, Lion and PowerSign."""

from __future__ import annotations

from typing import ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepfuse import rules
from stepfuse.optim.core.base import FusedOptimizer, own_arguments
from stepfuse.optim.core.ranges import ANY, COMMON, Range, Ranges
from stepfuse.optim.core.step_keywords import StepKeywords

_ETAS = "Invalid eta values: {whole[0]}, {whole[1]}"


class Rprop(FusedOptimizer):
    """Resilient backpropagation (Riedmiller and Braun, 1993).

    `w -= sign(g) * s`. Each `s` starts at `lr`, grows by `etas[1]` while `g` keeps its sign, and shrinks by
    `etas[0]`, with no step, when it flips.
    Arguments and checkpoints are those of `torch.optim.Rprop`, plus the step keywords.

    Example:
        >>> optimizer = Rprop(torch.nn.Linear(4, 2).parameters(), lr=1e-3)
    """

    _rule = rules.rprop
    _ranges: ClassVar[Ranges] = {
        **COMMON,
        "etas": [Range(0, 1, "()", _ETAS), Range(1, ends="(]", complaint=_ETAS)],
        "step_sizes": [ANY, ANY],
    }
    _torch_scalars = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        defaults = own_arguments(locals())
        super().__init__(params, defaults, keywords)


class Lion(FusedOptimizer):
    """Lion (Chen et al., 2023).

    `w = w * (1 - lr * weight_decay) - lr * sign(beta1 * m + (1 - beta1) * g)`; then
    `m = beta2 * m + (1 - beta2) * g`. It takes the step keywords too.

    Example:
        >>> optimizer = Lion(torch.nn.Linear(4, 2).parameters(), weight_decay=0.1)
    """

    _rule = rules.lion

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        defaults = own_arguments(locals())
        super().__init__(params, defaults, keywords)


class PowerSign(FusedOptimizer):
    """PowerSign (Bello et al., 2017).

    `m = beta * m + (1 - beta) * g`; `w -= lr * exp(logbase * sign_decay * sign(g) * sign(m)) * g`.
    `logbase` is the natural logarithm of the paper's base. It takes the step keywords too.

    Example:
        >>> optimizer = PowerSign(torch.nn.Linear(4, 2).parameters(), lr=0.01)
    """

    _rule = rules.power_sign
    _ranges: ClassVar[Ranges] = {**COMMON, "logbase": ANY, "sign_decay": ANY, "beta": Range(0, 1)}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        logbase: float = 1.0,
        sign_decay: float = 1.0,
        beta: float = 0.9,
        *,
        maximize: bool = False,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        defaults = own_arguments(locals())
        super().__init__(params, defaults, keywords)
