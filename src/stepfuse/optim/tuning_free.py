"""Optimizers that leave less to tune: Prodigy finds its own rate, and Schedule-Free needs no schedule."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from stepfuse import rules
from stepfuse.bridge.tensors import shards
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.optim.core import ranges
from stepfuse.optim.core.base import own_arguments
from stepfuse.optim.core.published import CountingOptimizer, check_counts, check_optional
from stepfuse.optim.core.ranges import ANY, BETAS, COMMON, EPSILON, Range, Ranges
from stepfuse.optim.core.step_keywords import StepKeywords
from stepfuse.optim.weights.evaluation import EvaluatingOptimizer
from stepfuse.rules.steps import taking
from stepfuse.rules.tuning_free import Weighting, schedule_free_step, weighting

# The first group holds these between steps. The rule leaves their new values in its shared state.
_ESTIMATE = ("d", "d_max", "d_hat", "d_numerator", "d_denom", "k")
# The package reads these from one group, whatever the others say.
_COMMON_TO_GROUPS = ("betas", "beta3", "decouple", "use_bias_correction", "d0", "d_coef", "growth_rate")


def _plain(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


class Prodigy(CountingOptimizer):
    """Prodigy (Mishchenko and Defazio, 2024): Adam with a rate that it estimates itself.

    Its rate is `lr * d`, where `d` grows toward the distance from the first weights to a solution. Leave `lr`
    at 1, and read `param_groups[0]["d"]`. Arguments are those of prodigyopt 1.1.2, and its checkpoints load.

    Args:
        beta3: For the averages behind `d`. The default is the root of the second beta.
        safeguard_warmup: Keep `lr` out of the estimate's denominator, so that a warm-up does not inflate `d`.
        d0, d_coef, growth_rate: The first `d`, a factor on its estimate, and its largest growth in a step.
        fsdp_in_use: It needs `norm_group`, except on FSDP2's shards, which are always added up.
        slice_p: Estimate `d` from every p-th element. That saves memory, and takes longer.

    Example:
        >>> optimizer = Prodigy(torch.nn.Linear(4, 2).parameters(), weight_decay=0.01)
    """

    _rule = taking(rules.prodigy, *_ESTIMATE)
    _ranges: ClassVar[Ranges] = {
        **COMMON,
        "eps": EPSILON._replace(ends="(]"),
        **dict.fromkeys(("d0", "d_coef", "growth_rate"), Range(ends="(]")),
        **dict.fromkeys(("d", "d_max", "d_numerator", "k"), ANY),
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        **keywords: Unpack[StepKeywords],
    ) -> None:
        defaults = own_arguments(locals())
        start = {"d": d0, "d_max": d0, "d_hat": d0, "d_numerator": 0.0, "d_denom": 0.0, "k": 0}
        super().__init__(params, {**defaults, **start}, keywords)

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        check_optional(group, {"beta3": Range(0, 1)})
        check_counts(group, "slice_p")
        conflicts = {
            "lazy=True": self._keywords_of(group).lazy,
            "a hashed table": any(TORCH.table(param) is not None for param in group["params"]),
            "differentiable=True": group.get("differentiable"),
        }
        for conflict in filter(conflicts.get, conflicts):
            raise ValueError(
                f"Prodigy cannot be combined with {conflict}: its rate comes from a sum over all elements of "
                "all parameters. Use AdamW there."
            )
        adds_up_ranks = self.norm_group is not None or all(map(shards.is_distributed, group["params"]))
        if group["fsdp_in_use"] and not adds_up_ranks:
            raise ValueError(
                "fsdp_in_use=True does not say which ranks hold the other parameters. Pass norm_group too, "
                "such as torch.distributed.group.WORLD."
            )
        self._check_common(group)

    def _check_common(self, group: Mapping[str, Any]) -> None:
        first = self.param_groups[0]
        for name in _COMMON_TO_GROUPS:
            if _plain(group[name]) != _plain(first[name]):
                raise ValueError(
                    f"Prodigy has one {name} for all groups, but was given {first[name]!r} and "
                    f"{group[name]!r}. Pass it to the constructor."
                )

    def _largest_rate(self) -> float:
        return max(float(group["lr"]) for group in self.param_groups)

    def _check_gradients(self, params: list[Tensor], grads: list[Tensor | None]) -> None:
        super()._check_gradients(params, grads)
        largest = self._largest_rate()
        for group in self.param_groups:
            self._check_common(group)
            if float(group["lr"]) not in (largest, 0):
                raise RuntimeError(
                    f"Prodigy has one rate for all groups, but was given lr={group['lr']} and lr={largest}. "
                    "Give each group the same rate, or 0."
                )
            if group["lr"] != largest and group["betas"][0] == 0:
                raise RuntimeError(
                    "With betas[0]=0, a group with lr=0 would move by its gradient divided by eps. Set "
                    "requires_grad=False on its parameters, and give it the other groups' rate."
                )

    def _next_step(self, group: Mapping[str, Any]) -> dict[str, Any]:
        estimate = {name: self.param_groups[0][name] for name in _ESTIMATE}
        return {**estimate, "lr": self._largest_rate(), "idle": float(group["lr"] == 0)}

    def _count(self) -> None:
        holders = (state for state in self._held_state().values() if state.get("d") is not None)
        if (state := next(holders, None)) is not None:
            estimate = {name: float(state[name]) for name in _ESTIMATE}
            for group in self.param_groups:
                group.update(estimate, k=int(estimate["k"]))

    def _adapted_state(
        self, group: Mapping[str, Any], param: Tensor, state: dict[str, Any]
    ) -> dict[str, Any]:
        if "d" in state or not {"s", "p0"} <= state.keys():
            return state
        # The package flattens these two, and keeps one zero for weights that all started there.
        s, p0 = state.pop("s"), state.pop("p0")
        for name, flat in {"s": s, "p0": p0 if p0.ndim else p0.expand_as(s)}.items():
            if group["slice_p"] != 1:
                state[f"sliced_{name}"] = flat
            else:
                state[name] = flat.reshape(param.shape) if flat.numel() == param.numel() else flat
        return {**state, **dict.fromkeys(_ESTIMATE)}


_START = {"k": 0, "train_mode": False, "weight_sum": 0.0, "lr_max": -1.0, "scheduled_lr": 0.0}
# At a first beta of 0 the parameter holds no trace of the average.
_BETAS: Ranges = {"betas": [BETAS[0]._replace(ends="()"), BETAS[1]]}


def _next_weighting(group: Mapping[str, Any]) -> Weighting:
    names = ("lr", "warmup_steps", "r", "weight_lr_power", "lr_max", "weight_sum")
    return weighting(group["k"] + 1, *(float(group[name]) for name in names))


class AdamWScheduleFree(EvaluatingOptimizer, CountingOptimizer):
    """Schedule-Free AdamW (Defazio et al., 2024): an average of the weights takes the place of a schedule.

    Call `train()` before training, and `eval()` before you evaluate or export the model. It starts in
    evaluation mode. Arguments and checkpoints are those of schedulefree 1.4.1.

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
        super().__init__(params, {**own_arguments(locals()), **_START}, keywords)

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
