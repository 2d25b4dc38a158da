"""What the optimizers that follow another package share: its checkpoints, and its counts by group."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from stepfuse.bridge.tensors import private
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.optim.core import ranges
from stepfuse.optim.core.base import FusedOptimizer
from stepfuse.optim.core.graph import Given


def check_optional(group: Mapping[str, Any], allowed: ranges.Ranges) -> None:
    """Checks hyper-parameters that may also be None."""
    ranges.check({name: group[name] for name in allowed if group[name] is not None}, allowed)


def check_counts(group: Mapping[str, Any], *names: str) -> None:
    """Checks hyper-parameters that are whole numbers from 1 up."""
    for name in names:
        ranges.check({name: group[name]}, {name: ranges.Range(1, ends="[)")})
        if group[name] != int(group[name]):
            raise ValueError(f"Invalid {name} value: {group[name]}. Give a whole number.")


class PublishedOptimizer(FusedOptimizer):
    """An optimizer that also loads the checkpoints of the package that it follows."""

    def _adapted_state(
        self, group: Mapping[str, Any], param: Tensor, state: dict[str, Any]
    ) -> dict[str, Any]:
        """One parameter's saved state in our layout. `group` is the saved one, and `state` is a copy."""
        return state

    @private.untraced
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a checkpoint of ours or of the package's. State is copied, and converted to this storage."""
        # Without state, pytorch-optimizer's groups have no count yet.
        start = {"step": 0} if "step" in self.defaults and not state_dict["state"] else {}
        groups = [{**start, **group} for group in state_dict["param_groups"]]
        states = dict(state_dict["state"])
        for saved, group in zip(groups, self.param_groups):
            for key, param in zip(saved["params"], group["params"]):
                if states.get(key):
                    states[key] = self._adapted_state({**group, **saved}, param, dict(states[key]))
        super().load_state_dict({**state_dict, "state": states, "param_groups": groups})


class CountingOptimizer(PublishedOptimizer):
    """Keeps its count in the groups, so a parameter without a gradient does not fall behind the others."""

    def __init__(self, params: ParamsT, defaults: dict[str, Any], options: Mapping[str, Any]) -> None:
        for name in options.keys() & self._rule._defaults:  # the class works these out for its rule
            raise TypeError(f"{type(self).__name__} has no argument {name!r}. Leave it out.")
        if options.get("fused") and "foreach" in defaults:
            defaults["foreach"] = None  # the package's default may be True, and neither changes the kernels
        super().__init__(params, defaults, options)

    def _hypers(self, group: Mapping[str, Any]) -> dict[str, Any]:
        hypers = {**super()._hypers(group), **self._next_step(group)}
        return {**hypers, "weight_decay": 0.0} if self._only_creates_state() else hypers

    def _next_step(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """The rule's arguments that depend on the count."""
        return {"step": group["step"] + 1}

    def _count(self) -> None:
        """Advances the groups, once a step has been taken."""
        for group in self.param_groups:
            group["step"] += 1

    def _check_gradients(self, params: list[Tensor], grads: list[Tensor | None]) -> None:
        super()._check_gradients(params, grads)
        if TORCH.capturing():
            raise RuntimeError(
                f"{type(self).__name__} counts steps on the host, which a CUDA graph would not replay. "
                "Step outside the graph."
            )

    def _update(self, given: Given | None = None) -> None:
        counts = not self._only_creates_state()
        super()._update(given)
        if counts and not self.skipped:
            self._count()
