"""What MindSpore's optimizers share: one step count, dynamic rates, the name rule and `optimizer(grads)`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch

from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.bridge.tensors.private import untraced
from stepfuse.compat.base import PortedOptimizer
from stepfuse.compat.mindspore import groups
from stepfuse.compat.mindspore.arguments import POSITIVE, number, one_for_each
from stepfuse.compat.mindspore.schedules import LearningRateSchedule
from stepfuse.integrations import flat_shards
from stepfuse.optim.core.graph import Given
from stepfuse.optim.core.ranges import ANY, COMMON, Ranges
from stepfuse.step.request import Group


class _Trait(NamedTuple):
    exempt: bool  # from decay, by its name
    centralizable: bool


def _at_start(value: Any) -> Any:
    return value(0) if isinstance(value, LearningRateSchedule) else value


class Optimizer(PortedOptimizer):
    """A torch optimizer with MindSpore's groups and schedules."""

    _ranges: ClassVar[Ranges] = {**COMMON, **dict.fromkeys(("global_step", "lambd", "alpha", "t0"), ANY)}
    _persistent = (*PortedOptimizer._persistent, "_fallbacks", "_grouped", "_order")

    def __init__(
        self,
        params: Any,
        learning_rate: Any,
        weight_decay: Any,
        defaults: dict[str, Any],
        keywords: Mapping[str, Any],
    ) -> None:
        given, order, self._grouped = groups.separate(params)
        self._fallbacks = {
            "lr": groups.rate("learning_rate", learning_rate),
            "weight_decay": groups.decay(weight_decay),
        }
        scale = keywords.get("loss_scale", 1.0)
        if not isinstance(scale, torch.Tensor):
            keywords = {**keywords, "loss_scale": number("loss_scale", scale, POSITIVE)}
        first = {name: _at_start(value) for name, value in self._fallbacks.items()}
        super().__init__(
            given, {**first, **defaults, "grad_centralization": False, "global_step": 0}, keywords
        )
        self._grouped = True  # a group that is added later is a group
        listed = list(map(id, self._parameters()))
        if order and sorted(map(id, order)) != sorted(listed):
            raise ValueError(
                f"order_params has {len(order)} parameters, which are not the {len(listed)} of the "
                "groups. List each of those exactly once."
            )
        self._order = self._positions(order)

    def _positions(self, params: list[torch.Tensor]) -> list[int]:
        """Where these parameters stand. Positions follow a swap of the tensors, and keep none alive."""
        found = {id(param): position for position, param in enumerate(self._parameters())}
        return [found[id(param)] for param in params]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if any(map(torch.is_tensor, state.get("_order", ()))):  # as version 0.1.0 pickled it
            self._order = self._positions(state["_order"])

    def _restart(self) -> None:
        super()._restart()
        self._called_with: Given | None = None

    @untraced
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group, with MindSpore's keys: `params`, `lr`, `weight_decay` and `grad_centralization`."""
        settings = {**self._fallbacks, **groups.settings(param_group)}
        members = groups.members(param_group["params"], "params")
        seen = set(map(id, self._parameters()))
        for index, (name, param) in enumerate(members):
            if id(param) in seen:
                raise RuntimeError(f"Parameter {name or index} of a group is listed twice. List it once.")
            seen.add(id(param))
        rates = [extras.objects.get("lr") for extras in self._extras]
        groups.require_equal_lengths([self._fallbacks["lr"], settings["lr"], *rates])
        schedules = {key: value for key, value in settings.items() if isinstance(value, LearningRateSchedule)}
        settings = {key: _at_start(value) for key, value in settings.items()}
        settings["global_step"] = self.global_step if self.param_groups else 0
        traits = [
            _Trait(
                exempt=not self._grouped and any(word in (name or "") for word in ("beta", "gamma")),
                centralizable=param.ndim >= 2 and param.shape[1] % 16 == 0,
            )
            for name, param in members
        ]
        self._add(settings, members, traits, schedules)

    def _check_params(self) -> None:
        super()._check_params()
        found = self._origin.flat_shards(self.param_groups) if "centralize" in self._rule._defaults else {}
        for group in self.param_groups:
            if self._centralizes(group) and any(id(param) in found for param in group["params"]):
                raise flat_shards.needs_whole_tensors("grad_centralization=True")

    def _centralizes(self, group: Mapping[str, Any]) -> bool:
        return group["grad_centralization"]

    def _part(self, number: int, params: list[torch.Tensor], trait: _Trait) -> Group:
        group = self.param_groups[number]
        values = {
            **group,
            "step": group["global_step"] + 1,
            "weight_decay": 0.0 if trait.exempt else group["weight_decay"],
            "centralize": trait.centralizable and self._centralizes(group),
        }
        return self._group(group, params, self._hypers(values))

    def _before_step(self) -> None:
        super()._before_step()
        if TORCH.capturing():
            raise RuntimeError(
                f"{type(self).__name__} counts steps on the host, which a CUDA graph would not replay. "
                "Step outside the graph."
            )
        step = self.global_step
        for index, (group, extras) in enumerate(zip(self.param_groups, self._extras)):
            for key, schedule in extras.objects.items():
                if key == "lr":
                    self._set_scheduled_rate(index, schedule(step))
                else:
                    group[key] = schedule(step)

    def _update(self, given: Given | None = None) -> None:
        self._before_step()  # `_apply` reads the scheduled decay
        step = self.global_step
        # A checkpoint helper's step only creates the state, and must not use up a step of the schedule.
        counts = not self._only_creates_state()
        self._apply(self._called_with or given)
        if counts and not self.skipped:
            for group in self.param_groups:
                group["global_step"] = step + 1

    def _apply(self, given: Given | None) -> None:
        """Updates the parameters, once this step's rates are in place."""
        super()._update(given)

    @property
    def global_step(self) -> int:
        """How many steps have been taken. All parameters and schedules share this count."""
        return self.param_groups[0]["global_step"]

    @property
    def parameters(self) -> tuple[torch.Tensor, ...]:
        """The parameters, in the order in which `optimizer(grads)` takes their gradients."""
        params = self._parameters()
        return (*(params[position] for position in self._order), *params[len(self._order) :])

    def __call__(self, gradients: Iterable[Any]) -> None:
        """Steps on one gradient for each of `parameters`, and leaves `.grad` alone.

        A gradient is a dense or sparse tensor, `(indices, values)` for some rows, or None.
        """
        params = self.parameters
        grads = one_for_each("gradients", gradients, len(params))
        if torch.compiler.is_compiling():
            self._traced_call(params, grads)
            return
        # Through `step`, so that hooks and torch's schedulers see it.
        with self._updater.turn:
            self._called_with = {id(param): (param, grad) for param, grad in zip(params, grads)}
            try:
                self.step()
            finally:
                self._called_with = None

    def _traced_call(self, params: tuple[torch.Tensor, ...], grads: tuple[Any, ...]) -> None:
        """A traced step reads `.grad`, so the gradients stand there for its length."""
        kept = [param.grad for param in params]
        for param, grad in zip(params, grads):
            param.grad = grad
        self.step()
        for param, grad in zip(params, kept):
            param.grad = grad
