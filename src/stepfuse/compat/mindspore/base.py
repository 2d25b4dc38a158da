"""What MindSpore's optimizers share: one step count, dynamic rates, the name rule and `optimizer(grads)`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.bridge.tensors.private import untraced
from stepfuse.compat.base import Named, PortedOptimizer, listed, named, params_of
from stepfuse.compat.mindspore import schedules
from stepfuse.compat.mindspore.schedules import NON_NEGATIVE, POSITIVE, LearningRateSchedule, flag, number
from stepfuse.integrations import flat_shards
from stepfuse.lang.expr import Expr, Value
from stepfuse.lang.functions import mean
from stepfuse.optim.core.graph import Given
from stepfuse.optim.core.ranges import ANY, COMMON, Range, Ranges
from stepfuse.rules.steps import objective_grad
from stepfuse.step.keywords import PER_GROUP
from stepfuse.step.request import Group

_KEYS = ("params", "lr", "weight_decay", "grad_centralization", *PER_GROUP)
# The constructors' arguments for which MindSpore refuses even an int.
_FLOATS = {
    **dict.fromkeys(("beta1", "beta2"), Range(0, 1, "()")),
    **dict.fromkeys(("lambd", "alpha", "t0"), ANY),
    "eps": POSITIVE,
    "momentum": NON_NEGATIVE,
}


def prepared(param: Expr, grad: Expr, weight_decay: Value, centralize: bool) -> Expr:
    """The gradient with its decay, and then perhaps centralized (Yong et al., 2020)."""
    grad = objective_grad(param, grad, weight_decay)
    return grad - mean(grad, axis=tuple(range(1, grad.ndim))) if centralize else grad


def one_for_each(name: str, gradients: Any, count: int) -> list[Any]:
    """The gradients that an optimizer is called with."""
    given = listed(name, gradients)
    if len(given) != count:
        raise ValueError(
            f"{name} has {len(given)} entries for {count} parameters. Give one for each of "
            "optimizer.parameters, with None for a parameter to leave out."
        )
    return given


def step_on(optimizer: torch.optim.Optimizer, params: Sequence[torch.Tensor], grads: Iterable[Any]) -> None:
    """Takes a step for which these gradients stand in `.grad`."""
    kept = [param.grad for param in params]
    try:
        for param, grad in zip(params, grads):
            param.grad = grad
        optimizer.step()
    finally:
        for param, grad in zip(params, kept):
            param.grad = grad


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """A group's checked keys, other than `params`."""
    for key in (key for key in group if key not in _KEYS):
        raise KeyError(f"A group has the unknown key {key!r}. Use {_KEYS}, or 'order_params' alone.")
    found = {key: value for key, value in group.items() if key != "params"}
    if "lr" in group:
        found["lr"] = schedules.rate("lr", group["lr"])
    if "weight_decay" in group:
        found["weight_decay"] = _decay(group["weight_decay"])
    flag("grad_centralization", group.get("grad_centralization", False))
    return found


def _decay(value: Any) -> float | LearningRateSchedule:
    return value if isinstance(value, LearningRateSchedule) else number("weight_decay", value, NON_NEGATIVE)


def _separate(params: Any) -> tuple[list[Any], list[torch.Tensor], bool]:
    """The groups, the parameters that `order_params` lists, and whether the caller gave groups."""
    if params is None:
        raise ValueError("params is None. Give a list of parameters, or of groups.")
    items = listed("params", params)
    if not any(isinstance(item, Mapping) for item in items):
        return [{"params": items}], [], False
    groups, order = [], []
    for item in items:
        if not isinstance(item, Mapping):
            raise TypeError(f"params holds a {type(item).__name__} among its dicts. Put it in a group.")
        if "order_params" not in item:
            groups.append(dict(item))
        elif len(item) > 1:
            raise ValueError(f"A group has the keys {list(item)}. Put 'order_params' in a dict of its own.")
        else:
            order = [member.param for member in named(item["order_params"], "order_params")]
    return groups, order, True


class _Trait(NamedTuple):
    exempt: bool  # from decay, by its name
    centralizable: bool


def _at_start(value: Any) -> Any:
    return value(0) if isinstance(value, LearningRateSchedule) else value


class Optimizer(PortedOptimizer):
    """A torch optimizer with MindSpore's groups and schedules."""

    _ranges: ClassVar[Ranges] = {**COMMON, **dict.fromkeys(("global_step", "lambd", "alpha", "t0"), ANY)}
    _persistent = (*PortedOptimizer._persistent, "_fallbacks", "_grouped", "_order")

    def __init__(self, params: Any, arguments: Mapping[str, Any], keywords: Mapping[str, Any]) -> None:
        """`arguments` are the constructor's own, by name."""
        defaults = {n: number(n, arguments[n], _FLOATS[n], (float,)) for n in arguments if n in _FLOATS}
        defaults.update({name: flag(name, arguments[name]) for name in arguments if name.startswith("use_")})
        defaults.pop("use_locking", None)  # steps always take turns
        if "beta1" in defaults:
            defaults["betas"] = defaults.pop("beta1"), defaults.pop("beta2")
        given, order, self._grouped = _separate(params)
        rate = schedules.rate("learning_rate", arguments["learning_rate"])
        self._fallbacks = {"lr": rate, "weight_decay": _decay(arguments["weight_decay"])}
        scale = arguments.get("loss_scale", keywords.get("loss_scale", 1.0))
        if not isinstance(scale, torch.Tensor):
            scale = number("loss_scale", scale, POSITIVE)
        first = {name: _at_start(value) for name, value in self._fallbacks.items()}
        defaults = {**first, **defaults, "grad_centralization": False, "global_step": 0}
        super().__init__(given, defaults, {**keywords, "loss_scale": scale})
        self._grouped = True  # a group that is added later is a group
        held = list(map(id, self._parameters()))
        if order and sorted(map(id, order)) != sorted(held):
            raise ValueError(
                f"order_params has {len(order)} parameters, which are not the {len(held)} of the "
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
        given = params_of(param_group)
        settings = {**self._fallbacks, **_settings(param_group)}
        members = [] if given is None else named(given, "params")
        if not members:
            raise ValueError("params is empty or None. Give at least one parameter.")
        seen = set(map(id, self._parameters()))
        for index, (name, param) in enumerate(members):
            if not (isinstance(param, torch.nn.Parameter) or param.requires_grad):
                raise TypeError(f"params[{index}] is a plain tensor. Wrap it in torch.nn.Parameter.")
            if id(param) in seen:
                raise RuntimeError(f"Parameter {name or index} of a group is listed twice. List it once.")
            seen.add(id(param))
        rates = [self._fallbacks["lr"], settings["lr"], *(other.objects.get("lr") for other in self._extras)]
        lengths = sorted({len(rate.rates) for rate in rates if isinstance(rate, schedules.RateList)})
        if len(lengths) > 1:
            raise ValueError(f"The lists of learning rates have lengths {lengths}. Make them equally long.")
        scheduled = {key: value for key, value in settings.items() if isinstance(value, LearningRateSchedule)}
        settings = {key: _at_start(value) for key, value in settings.items()}
        settings["global_step"] = self.global_step if self.param_groups else 0
        self._add(settings, members, scheduled)

    def _trait(self, member: Named) -> _Trait:
        name, param = member
        exempt = not self._grouped and any(word in (name or "") for word in ("beta", "gamma"))
        return _Trait(exempt, centralizable=param.ndim >= 2 and param.shape[1] % 16 == 0)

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
        if torch.compiler.is_compiling():  # a traced step reads `.grad`
            step_on(self, params, grads)
            return
        # Through `step`, so that hooks and torch's schedulers see it.
        with self._updater.turn:
            self._called_with = {id(param): (param, grad) for param, grad in zip(params, grads)}
            try:
                self.step()
            finally:
                self._called_with = None
