"""Paddle's Momentum and LarsMomentum. Arguments that they share with `AdamW` mean the same."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from typing_extensions import Unpack

from stepfuse.compat.base import Named
from stepfuse.compat.paddle.arguments import required_name
from stepfuse.compat.paddle.base import Optimizer, Trait
from stepfuse.compat.paddle.clip import ClipGradBase
from stepfuse.compat.paddle.scheduler import LRScheduler
from stepfuse.optim.core.step_keywords import StepKeywords
from stepfuse.rules import paddle


class Momentum(Optimizer):
    """`paddle.optimizer.Momentum`: `a = momentum * a + g`; `w -= lr * a`.

    `g` is the clipped gradient times `rescale_grad`, plus `weight_decay * w`. Paddle documents `rescale_grad`
    but ignores it on a CPU. With `use_nesterov`, `w -= lr * (g + momentum * a)`.

    Example:
        >>> import torch
        >>> optimizer = Momentum(0.1, parameters=torch.nn.Linear(4, 2).parameters(), use_nesterov=True)
    """

    _rule = paddle.momentum

    def __init__(
        self,
        learning_rate: float | LRScheduler = 1e-3,
        momentum: float = 0.9,
        parameters: Any = None,
        use_nesterov: bool = False,
        weight_decay: float | None = None,
        grad_clip: ClipGradBase | None = None,
        multi_precision: bool = False,
        rescale_grad: float = 1.0,
        use_multi_tensor: bool = False,
        name: str | None = None,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        if learning_rate is None or momentum is None:
            raise ValueError(f"learning_rate={learning_rate} and momentum={momentum}. Give both, not None.")
        defaults = {
            "momentum": momentum,
            "use_nesterov": use_nesterov,
            "weight_decay": weight_decay,
            "rescale_grad": rescale_grad,
        }
        super().__init__(learning_rate, parameters, grad_clip, multi_precision, defaults, keywords)


class LarsMomentum(Optimizer):
    """`paddle.incubate.optimizer.LarsMomentumOptimizer`: `a = momentum * a + r * (g + d * w)`; `w -= a`.

    `g` is the clipped gradient plus `regularization * w`, times `rescale_grad`, and `d = lars_weight_decay`.
    `r = lr * lars_coeff * |w| / (|g| + d * |w| + epsilon)`, or `lr` if `d` or either norm is 0.

    Args:
        exclude_from_weight_decay: `d` is 0 for a parameter whose name contains one of these strings.

    Example:
        >>> import torch
        >>> pairs = torch.nn.Linear(4, 2).named_parameters()
        >>> optimizer = LarsMomentum(2.0, 0.9, parameter_list=pairs, exclude_from_weight_decay=["bias"])
    """

    _rule = paddle.lars_momentum
    _exemptable = "lars_weight_decay"
    _persistent = (*Optimizer._persistent, "_excluded")

    def __init__(
        self,
        learning_rate: float | LRScheduler,
        momentum: float,
        lars_coeff: float = 1e-3,
        lars_weight_decay: float = 5e-4,
        parameter_list: Any = None,
        regularization: float | None = None,
        grad_clip: ClipGradBase | None = None,
        name: str | None = None,
        exclude_from_weight_decay: Iterable[str] | None = None,
        epsilon: float = 0,
        multi_precision: bool = False,
        rescale_grad: float = 1.0,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        self._excluded = list(exclude_from_weight_decay or ())
        if isinstance(exclude_from_weight_decay, str) or not all(isinstance(s, str) for s in self._excluded):
            raise TypeError(
                f"exclude_from_weight_decay={exclude_from_weight_decay!r}. Give a list of strings."
            )
        defaults = {
            "momentum": momentum,
            "lars_coeff": lars_coeff,
            "lars_weight_decay": lars_weight_decay,
            "weight_decay": regularization,
            "epsilon": epsilon,
            "rescale_grad": rescale_grad,
        }
        super().__init__(learning_rate, parameter_list, grad_clip, multi_precision, defaults, keywords)

    def _trait(self, member: Named) -> Trait:
        name = required_name(member.name, "exclude_from_weight_decay") if self._excluded else ""
        return Trait(exempt=any(part in name for part in self._excluded))
