"""AdEMAMix."""

from __future__ import annotations

from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepfuse import rules
from stepfuse.optim.core.base import own_arguments
from stepfuse.optim.core.published import CountingOptimizer, check_optional
from stepfuse.optim.core.ranges import BETAS, COMMON, Range, Ranges
from stepfuse.optim.core.step_keywords import StepKeywords
from stepfuse.rules.counting import taking


class AdEMAMix(CountingOptimizer):
    """AdEMAMix (Pagliardini et al., 2024): Adam with a second, much slower momentum.

    `w -= lr * (m / (1 - beta1 ** t) + alpha * slow) / (sqrt(v / (1 - beta2 ** t)) + eps)`.
    Arguments and checkpoints are those of pytorch-optimizer 4.1.0, plus the step keywords.

    Args:
        betas: For the fast momentum, the second moment and the slow momentum.
        weight_decouple: Shrink the weights as AdamW does, in place of adding to the gradient.
        fixed_decay: Do not multiply that shrinking by `lr`.
        t_alpha_beta3: The number of steps over which `alpha` and the third beta warm up.
        cautious: Leave out the fast momentum where its sign is not the gradient's.
        stable_adamw: Lower a tensor's rate while its second moment is out of date.

    Example:
        >>> optimizer = AdEMAMix(torch.nn.Linear(4, 2).parameters(), t_alpha_beta3=10_000)
    """

    _rule = taking(rules.ademamix, "step")
    _ranges: ClassVar[Ranges] = {
        **COMMON,
        "betas": [*BETAS, Range(0, 1, complaint="Invalid beta parameter at index 2")],
        "alpha": Range(),
        "step": Range(),
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        weight_decay: float = 0.0,
        weight_decouple: bool = False,
        fixed_decay: bool = False,
        alpha: float = 5.0,
        t_alpha_beta3: float | None = None,
        eps: float = 1e-8,
        maximize: bool = False,
        foreach: bool | None = None,
        *,
        cautious: bool = False,
        stable_adamw: bool = False,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        defaults = own_arguments(locals())
        super().__init__(params, {**defaults, "step": 0}, keywords)

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        check_optional(group, {"t_alpha_beta3": Range(ends="(]")})
        if group["t_alpha_beta3"] is not None and 0 in (group["betas"][0], group["betas"][2]):
            raise ValueError(
                f"betas={group['betas']} cannot be combined with t_alpha_beta3, whose warm-up takes the "
                "logarithms of the first and the third. Give both a value above 0."
            )
