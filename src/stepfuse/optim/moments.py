"""Adam and its relatives."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepfuse import rules
from stepfuse.lang.rule import Rule
from stepfuse.optim.core.base import FusedOptimizer, own_arguments
from stepfuse.optim.core.ranges import COMMON, Range, Ranges
from stepfuse.optim.core.step_keywords import StepKeywords


def _require_matching_betas(betas: tuple[Any, Any]) -> None:
    if not any(all(isinstance(beta, kind) for beta in betas) for kind in (float, Tensor)):
        raise ValueError(
            f"betas must be either both floats or both Tensors, not {betas}. Convert one of them."
        )


class Adam(FusedOptimizer):
    """Adam (Kingma and Ba, 2015).

    `w -= lr * m / (sqrt(v) + eps)`, where `m` and `v` are bias-corrected averages of `g` and `g ** 2`.
    Arguments and checkpoints are those of `torch.optim.Adam`, plus the step keywords.
    Unlike torch's, it also takes sparse gradients.

    Example:
        >>> optimizer = Adam(torch.nn.Linear(4, 2).parameters(), lr=3e-4)
    """

    _rule = rules.adam
    _torch_scalars = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        defaults = own_arguments(locals())
        if isinstance(betas, Iterable):  # torch takes a list or a tensor of two, and keeps a tuple
            defaults["betas"] = tuple(betas)
        super().__init__(params, defaults, keywords)
        _require_matching_betas(betas)


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

    `w *= 1 - lr * weight_decay`, then Adam.
    Arguments and checkpoints are those of `torch.optim.AdamW`, plus the step keywords.

    Example:
        >>> optimizer = AdamW(torch.nn.Linear(4, 2).parameters(), lr=3e-4, max_grad_norm=1.0)
    """

    _rule = rules.adamw

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        defaults = own_arguments(locals())
        super().__init__(params, **defaults, decoupled_weight_decay=True, **keywords)

    def _rule_of(self, group: Mapping[str, Any]) -> Rule:
        return rules.adamw if group.get("decoupled_weight_decay", True) else rules.adam

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # an Adam checkpoint says otherwise
            group["decoupled_weight_decay"] = True


class Adamax(FusedOptimizer):
    """Adam under the infinity norm (Kingma and Ba, 2015).

    `u = max(beta2 * u, abs(g) + eps)`; `w -= lr * m / u`, where `m` is the bias-corrected average of `g`.
    Arguments and checkpoints are those of `torch.optim.Adamax`, plus the step keywords.

    Example:
        >>> optimizer = Adamax(torch.nn.Linear(4, 2).parameters(), lr=1e-3)
    """

    _rule = rules.adamax
    _torch_scalars = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        defaults = own_arguments(locals())
        super().__init__(params, defaults, keywords)


class NAdam(FusedOptimizer):
    """Adam with Nesterov momentum (Dozat, 2016).

    Adam's `m` becomes a mix of `g` and the next step's momentum, under the schedule
    `mu = beta1 * (1 - 0.5 * 0.96 ** (t * momentum_decay))`.
    Arguments and checkpoints are those of `torch.optim.NAdam`, plus the step keywords.

    Example:
        >>> optimizer = NAdam(torch.nn.Linear(4, 2).parameters(), lr=1e-3)
    """

    _rule = rules.nadam
    _ranges: ClassVar[Ranges] = {**COMMON, "momentum_decay": Range()}
    _torch_scalars = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        defaults = own_arguments(locals())
        super().__init__(params, defaults, keywords)


class RAdam(FusedOptimizer):
    """Rectified Adam (Liu et al., 2020).

    `w -= lr * m` while `v` rests on too few gradients, and then Adam's step times a factor that rises to 1.
    Arguments and checkpoints are those of `torch.optim.RAdam`, plus the step keywords.

    Example:
        >>> optimizer = RAdam(torch.nn.Linear(4, 2).parameters(), lr=3e-4)
    """

    _rule = rules.radam
    _torch_scalars = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        defaults = own_arguments(locals())
        super().__init__(params, defaults, keywords)
