"""What Paddle's optimizers share: multiplied rates, clips, a scheduler, `clear_grad` and `minimize`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from stepfuse.bridge.tensors.private import untraced
from stepfuse.compat.base import Named, PortedOptimizer, named
from stepfuse.compat.paddle import arguments, gradients
from stepfuse.compat.paddle.scheduler import LRScheduler, require_state
from stepfuse.optim.core import graph, ranges
from stepfuse.optim.gradients.spent import Spender
from stepfuse.step.request import Group

_SCHEDULER_KEY = "LR_Scheduler"


class Trait(NamedTuple):
    """How one parameter differs from the rest of its group."""

    lr_ratio: float = 1.0
    exempt: bool = False  # from the decay that `_exemptable` names
    float32_state: bool = False


def _as_groups(parameters: Any) -> list[Any]:
    if parameters is None:
        raise AttributeError(
            "parameters is None. Give the parameters to train, as Paddle's eager mode needs."
        )
    if isinstance(parameters, (torch.Tensor, Mapping, set)) or not isinstance(parameters, Iterable):
        raise TypeError(
            f"parameters is a {type(parameters).__name__}. Give a list of parameters, or of groups."
        )
    items = list(parameters)
    return items if not items or isinstance(items[0], dict) else [{"params": items}]


class Optimizer(PortedOptimizer):
    """A torch optimizer with Paddle's groups. In each, `lr` is the base rate and `learning_rate` a factor."""

    _ranges = arguments.RANGES
    _exemptable = "weight_decay"
    _persistent = (*PortedOptimizer._persistent, "_scheduler", "_grad_clip")

    def __init__(
        self,
        learning_rate: Any,
        parameters: Any,
        grad_clip: Any,
        multi_precision: bool,
        defaults: Mapping[str, Any],
        keywords: Mapping[str, Any],
    ) -> None:
        groups = _as_groups(parameters)
        if not isinstance(learning_rate, (float, LRScheduler)):
            raise TypeError(
                f"learning_rate={learning_rate!r} is a {type(learning_rate).__name__}. Give a float or a "
                "scheduler, as Paddle requires."
            )
        self._scheduler = learning_rate if isinstance(learning_rate, LRScheduler) else None
        self._grad_clip = arguments.checked_clip(grad_clip)
        rate = learning_rate if self._scheduler is None else self._scheduler()
        if multi_precision:
            keywords = {**keywords, "master_weights": True}
        super().__init__(groups, arguments.settings({"lr": rate, "learning_rate": 1.0, **defaults}), keywords)

    def _restart(self) -> None:
        super()._restart()
        self._cleared = gradients.Cleared()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            self._reserve_scheduler_key(group)

    def _reserve_scheduler_key(self, group: dict[str, Any]) -> None:
        """torch restores from a flattened checkpoint only the keys that a live group has."""
        group.pop(_SCHEDULER_KEY, None)
        if self._scheduler is not None:
            group[_SCHEDULER_KEY] = None

    @untraced
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group. Its `learning_rate` multiplies the base rate; its other keys replace the defaults."""
        if not isinstance(param_group, dict):
            raise TypeError(
                f"A group is a {type(param_group).__name__}. Give only parameters, or only dicts."
            )
        if "lr" in param_group:
            raise ValueError(
                f"A group has lr={param_group['lr']!r}, which Paddle would ignore. Give learning_rate, a "
                "factor on the optimizer's rate."
            )
        if "params" not in param_group:
            raise KeyError(f"A group has the keys {list(param_group)} but no 'params'. List its parameters.")
        given = dict(param_group)
        members = named(given.pop("params"), "params")
        clip = arguments.checked_clip(given.pop("grad_clip", self._grad_clip))
        if "lazy_mode" in given:
            given["lazy"] = bool(given.pop("lazy_mode"))
        if self.param_groups:
            given["lr"] = self.get_lr()
        self._add(arguments.settings(given), members, map(self._trait, members), {"clip": clip})
        self._reserve_scheduler_key(self.param_groups[-1])

    def _trait(self, member: Named) -> Trait:
        return Trait()

    def _part(self, number: int, params: list[torch.Tensor], trait: Trait) -> Group:
        group, clip = self.param_groups[number], self._extras[number].objects["clip"]
        values = {
            **group,
            "lr": group["lr"] * group["learning_rate"] * trait.lr_ratio,
            "clip": None if clip is None else clip._argument(),
        }
        if trait.exempt:
            values[self._exemptable] = 0.0
        part = self._group(group, params, self._hypers(values))
        storage = part.storage
        if trait.float32_state and storage.state_dtype is None and not storage.stochastic_rounding:
            storage = storage._replace(state_dtype="float32")
        return part._replace(storage=storage, scope=number)

    def _before_step(self) -> None:
        super()._before_step()
        if self._scheduler is not None:
            for number in range(len(self.param_groups)):
                self._set_scheduled_rate(number, self._scheduler())

    def _update(self, given: graph.Given | None = None) -> None:
        if given and self._cleared.are_all_of(grad for _, grad in given.values()):
            warnings.warn(
                "A compiled step found only the zeros that clear_grad() left, which a compiled minimize() "
                "takes for gradients. Call loss.backward() first, or clear_grad(set_to_zero=False).",
                stacklevel=1,
            )
        super()._update(gradients.without_frozen(self._parameters(), given))

    @untraced
    def get_lr(self) -> float:
        """The base rate of the next step."""
        return float(self.param_groups[0]["lr"]) if self._scheduler is None else self._scheduler()

    @untraced
    def set_lr(self, value: float) -> None:
        """Changes the base rate of an optimizer that has no scheduler."""
        if self._scheduler is not None:
            raise RuntimeError(f"set_lr({value!r}) would be undone by the scheduler. Step that instead.")
        ranges.check({"lr": value}, self._ranges)
        for group in self.param_groups:
            group["lr"] = float(value)

    def clear_grad(self, set_to_zero: bool = True) -> None:
        """Fills the gradients with zeros, as Paddle does, or with `set_to_zero=False` drops them."""
        self.zero_grad(set_to_none=not set_to_zero)

    def clear_gradients(self, set_to_zero: bool = True) -> None:
        """`clear_grad`, under Paddle's older name."""
        self.clear_grad(set_to_zero)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops every gradient, or fills it with zeros."""
        super().zero_grad(set_to_none)
        if not torch.compiler.is_compiling():
            self._cleared = gradients.Cleared(param.grad for param in self._parameters())

    def minimize(self, loss: torch.Tensor) -> tuple[None, list[tuple[torch.Tensor, torch.Tensor]]]:
        """Takes one step on `loss`, and returns `(None, [(parameter, gradient), ...])`.

        After `loss.backward()` it uses those gradients, as Paddle's eager mode does. If there are none, it
        computes them for this step alone, as Paddle's static mode does, and leaves `.grad` as None.
        """
        if not isinstance(loss, torch.Tensor):
            raise TypeError(f"loss is a {type(loss).__name__}. Give the tensor, before calling item() on it.")
        if torch.compiler.is_compiling() and not graph.is_traceable(self):
            return self._minimize_untraced(loss)  # shards and tables get their gradients outside the graph
        params = [param for param in self._parameters() if not gradients.is_frozen(param)]
        is_consumed = isinstance(self._consumer, Spender) and self._consumer.has_spent
        differentiates = not is_consumed and gradients.compute_if_missing(loss, params)
        try:
            self.step()
            return None, [(param, param.grad) for param in params if param.grad is not None]
        finally:
            if differentiates:
                self.zero_grad(set_to_none=True)

    @untraced
    def _minimize_untraced(self, loss: torch.Tensor) -> tuple[None, list[tuple[torch.Tensor, torch.Tensor]]]:
        return self.minimize(loss)

    @untraced
    def state_dict(self) -> dict[str, Any]:
        """torch's layout, with the scheduler's progress."""
        saved = super().state_dict()
        # In the groups, because distributed checkpoints drop any other top-level key.
        if self._scheduler is not None:
            for group in saved["param_groups"]:
                group[_SCHEDULER_KEY] = self._scheduler.state_dict()
        return saved

    @untraced
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continues from `state_dict()`. The scheduler moves to where the saved one was."""
        saved = next((group.get(_SCHEDULER_KEY) for group in state_dict["param_groups"]), None)
        if saved is not None:
            require_state(saved)
        super().load_state_dict(state_dict)
        if saved is not None and self._scheduler is not None:
            self._scheduler.set_state_dict(saved)

    def set_state_dict(self, state_dict: dict[str, Any]) -> None:
        """`load_state_dict`, under Paddle's name."""
        self.load_state_dict(state_dict)
