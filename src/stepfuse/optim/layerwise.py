"""LARS and LAMB, for large batches."""

from __future__ import annotations

from typing import ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepfuse import rules
from stepfuse.optim.core.base import FusedOptimizer, own_arguments
from stepfuse.optim.core.ranges import ANY, COMMON, Range, Ranges
from stepfuse.optim.core.step_keywords import StepKeywords


class LARS(FusedOptimizer):
    """Layer-wise adaptive rate scaling (You et al., 2017), as Paddle computes it.

    `g *= rescale_grad`; `r = lr * lars_coeff * |w| / (|g| + weight_decay * |w| + eps)`;
    `b = momentum * b + r * (g + weight_decay * w)`; `w -= b`. If `weight_decay` or either norm is zero,
    `r = lr`. It takes the step keywords too.

    Example:
        >>> optimizer = LARS(torch.nn.Linear(4, 2).parameters(), lr=2.0)
    """

    _rule = rules.lars
    _ranges: ClassVar[Ranges] = {**COMMON, "lars_coeff": Range(), "rescale_grad": ANY}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.9,
        lars_coeff: float = 1e-3,
        weight_decay: float = 5e-4,
        eps: float = 0.0,
        rescale_grad: float = 1.0,
        *,
        maximize: bool = False,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        defaults = own_arguments(locals())
        super().__init__(params, defaults, keywords)


class LAMB(FusedOptimizer):
    """Layer-wise adaptive moments (You et al., 2020).

    `u = m / (sqrt(v) + eps) + weight_decay * w` with Adam's moments; `w -= lr * |w| / |u| * u`. The ratio is
    1 if either norm is zero. It takes the step keywords too.

    Example:
        >>> optimizer = LAMB(torch.nn.Linear(4, 2).parameters(), lr=2e-3)
    """

    _rule = rules.lamb

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        *,
        maximize: bool = False,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        defaults = own_arguments(locals())
        super().__init__(params, defaults, keywords)
