"""Schedule-Free AdamW."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepfuse.optim.core import ranges
from stepfuse.optim.core.base import own_arguments
from stepfuse.optim.core.published import CountingOptimizer
from stepfuse.optim.core.ranges import ANY, BETAS, COMMON, Range, Ranges
from stepfuse.optim.core.step_keywords import StepKeywords
from stepfuse.optim.weights.evaluation import EvaluatingOptimizer
from stepfuse.rules.schedule_free import Weighting, schedule_free_step, weighting

_START = {"k": 0, "train_mode": False, "weight_sum": 0.0, "lr_max": -1.0, "scheduled_lr": 0.0}
# At a first beta of 0 the parameter holds no trace of the average.
_BETAS: Ranges = {"betas": [BETAS[0]._replace(ends="()"), BETAS[1]]}


def _next_weighting(group: Mapping[str, Any]) -> Weighting:
    names = ("lr", "warmup_steps", "r", "weight_lr_power", "lr_max", "weight_sum")
    return weighting(group["k"] + 1, *(float(group[name]) for name in names))


class AdamWScheduleFree(EvaluatingOptimizer, CountingOptimizer):
    """Schedule-Free AdamW (Defazio et al., 2024): an average of the weights takes the place of a schedule.

    Call `train()` before training, and `eval()` before you evaluate or export the model. It starts in
    evaluation mode. Arguments and checkpoints are those of schedulefree 1.4.1, plus the step keywords.

    Args:
        warmup_steps: The rate rises linearly over these. Each group's `"scheduled_lr"` is the last one used.
        r, weight_lr_power: A step's weight in the average is `t ** r * lr_max ** weight_lr_power`.

    Example:
        >>> optimizer = AdamWScheduleFree(torch.nn.Linear(4, 2).parameters(), warmup_steps=100)
        >>> optimizer.train()
    """

    _rule = schedule_free_step
    _ranges: ClassVar[Ranges] = {
        **COMMON,
        **dict.fromkeys(("warmup_steps", "weight_lr_power", "k", "weight_sum"), Range()),
        **dict.fromkeys(("r", "lr_max"), ANY),
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        defaults = own_arguments(locals())
        super().__init__(params, {**defaults, **_START}, keywords)

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        ranges.check(group, _BETAS)

    def _next_step(self, group: Mapping[str, Any]) -> dict[str, Any]:
        now = _next_weighting(group)
        return {"step": group["k"] + 1, "lr": now.lr, "share": now.share}

    def _count(self) -> None:
        for group in self.param_groups:
            now = _next_weighting(group)
            group.update(k=group["k"] + 1, scheduled_lr=now.lr, lr_max=now.lr_max, weight_sum=now.weight_sum)

    def _live_weights_for(
        self, param: Tensor, state: Mapping[str, Any], hypers: Mapping[str, Any]
    ) -> Tensor | None:
        if "z" not in state:
            return None
        z = state["z"].to(param.device)
        return param.to(z.dtype).lerp(z, 1 - float(hypers["betas"][0])).to(param.dtype)
