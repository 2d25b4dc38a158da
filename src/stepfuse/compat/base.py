"""What the ports share: checks, curves, named parameters, and groups whose members are not all alike."""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from stepfuse.bridge.tensors.private import untraced
from stepfuse.optim.core import graph
from stepfuse.optim.core.base import FusedOptimizer
from stepfuse.optim.core.groups import name_in
from stepfuse.step.checkpoints import FORMAT
from stepfuse.step.keywords import NAMES
from stepfuse.step.request import Group


def require(holds: bool, name: str, value: Any, wanted: str, error: type[Exception] = ValueError) -> None:
    """Refuses an argument, with the type of error that its framework raises."""
    if not holds:
        raise error(f"{name}={value!r} is not valid. Give {wanted}.")


def listed(name: str, items: Any) -> list[Any]:
    """A collection of parameters, groups or gradients, whose order must be fixed."""
    if isinstance(items, (torch.Tensor, set, frozenset, Mapping, str)) or not isinstance(items, Iterable):
        raise TypeError(f"{name} is a {type(items).__name__}. Give a list or a tuple, even of one.")
    return list(items)


def cosine(start: float, end: float, progress: float) -> float:
    """Half a cosine wave from `start` to `end`, as progress goes from 0 to 1. It rises again after."""
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def polynomial(start: float, end: float, step: float, steps: int, power: float, cycle: bool) -> float:
    """A power curve from `start` to `end`. With `cycle`, it stretches each time that it runs out."""
    if cycle:
        steps *= max(1, math.ceil(step / steps))
    return (start - end) * (1 - min(step, steps) / steps) ** power + end


class Named(NamedTuple):
    """A parameter, and its name if it came with one."""

    name: str | None
    param: torch.Tensor


def _is_pair(item: Any) -> bool:
    is_two = isinstance(item, (tuple, list)) and len(item) == 2
    return is_two and (isinstance(item, Named) or isinstance(item[0], str))


def named(params: Any, label: str) -> list[Named]:
    """Reads a collection of parameters or `(name, parameter)` pairs, or a single one."""
    items = [params] if isinstance(params, torch.Tensor) or _is_pair(params) else listed(label, params)
    found = [Named(*item) if _is_pair(item) else Named(None, item) for item in items]
    for index, (_, param) in enumerate(found):
        if not isinstance(param, torch.Tensor):
            raise TypeError(
                f"{label}[{index}] is a {type(param).__name__}. Give only torch parameters or "
                "(name, parameter) pairs, or only groups."
            )
    return found


def params_of(group: Any) -> Any:
    """What a group lists as its parameters."""
    if not isinstance(group, Mapping):
        raise TypeError(f"A group is a {type(group).__name__}. Give only parameters, or only dicts.")
    if "params" not in group:
        raise KeyError(f"A group has the keys {list(group)} but no 'params'. List its parameters.")
    return group["params"]


class Extras(NamedTuple):
    """What a group holds besides plain numbers. It comes from the constructor, never from a checkpoint."""

    size: int
    parts: dict[Any, list[int]]  # for each trait, the positions of the parameters that have it
    objects: dict[str, Any]  # schedules and clips
    names: tuple[str | None, ...] = ()


class PortedOptimizer(FusedOptimizer):
    """An optimizer whose parameters have traits, such as being exempt from decay."""

    _persistent = (*FusedOptimizer._persistent, "_extras")
    _rounds_by_default = False  # as in their frameworks

    def __init__(self, groups: list[Any], defaults: dict[str, Any], keywords: Mapping[str, Any]) -> None:
        self._require_step_keywords(keywords)
        self._extras: list[Extras] = []
        self._rates: list[Any] = []  # each group's rate, as its schedule last left it
        super().__init__(groups, defaults, keywords)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._rates = [group["lr"] for group in self.param_groups]

    def _require_step_keywords(self, keywords: Mapping[str, Any]) -> None:
        for name in (name for name in keywords if name not in NAMES):
            raise TypeError(
                f"{type(self).__name__} has no argument {name!r} (given {keywords[name]!r}). Use the "
                f"framework's own names, or the step keywords: {', '.join(NAMES)}."
            )

    def _add(self, settings: Mapping[str, Any], members: list[Named], objects: dict[str, Any]) -> None:
        parts = defaultdict(list)
        for position, member in enumerate(members):
            parts[self._trait(member)].append(position)
        super().add_param_group({**settings, "params": [member.param for member in members]})
        names = tuple(member.name for member in members)
        self._extras.append(Extras(len(members), dict(parts), objects, names))
        self._rates.append(self.param_groups[-1]["lr"])

    def _set_scheduled_rate(self, number: int, rate: float) -> None:
        """Gives a group its schedule's rate, unless the caller has set a rate of 0.

        That is how torch's checkpoint helpers create the state without moving the weights.
        """
        group = self.param_groups[number]
        if group["lr"] == 0 and (self._rates[number] != 0 or self._only_creates_state()):
            return
        group["lr"] = self._rates[number] = rate

    def _trait(self, member: Named) -> Hashable:
        """How one parameter differs from the rest of its group."""
        raise NotImplementedError

    def _part(self, number: int, params: list[torch.Tensor], trait: Any) -> Group:
        """The parameters of group `number` that share a trait, as the runtime takes them."""
        raise NotImplementedError

    def _groups(self) -> list[Group]:
        sizes = [len(group["params"]) for group in self.param_groups]
        if sizes != [extras.size for extras in self._extras]:
            raise RuntimeError(
                f"param_groups now hold {sizes} parameters, which is not what was given, so their names are "
                "unknown. Use add_param_group(), or make a new optimizer."
            )
        return [
            self._part(number, list(map(group["params"].__getitem__, positions)), trait)._replace(
                name_of=functools.partial(name_in, {**group, "param_names": extras.names})
            )
            for number, (group, extras) in enumerate(zip(self.param_groups, self._extras))
            for trait, positions in extras.parts.items()
        ]

    def _parameters(self) -> list[torch.Tensor]:
        return graph.parameters(self)

    @untraced
    def state_dict(self) -> dict[str, Any]:
        """torch's layout, holding only tensors and plain values."""
        saved = super().state_dict()
        for group in saved["param_groups"]:
            group.setdefault("stepfuse_format", FORMAT)
        return saved

    @untraced
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continues from `state_dict()`. A rate or beta given as a tensor takes its saved value."""
        before = [dict(group) for group in self.param_groups]
        super().load_state_dict(state_dict)
        # torch puts copies in the groups, so the caller's later changes to a tensor would go unread.
        filled: set[int] = set()
        for old, group in zip(before, self.param_groups):
            for key, own in old.items():
                saved = group.get(key)
                if not (key in self._ranges and torch.is_tensor(own) and torch.is_tensor(saved)):
                    continue
                if id(own) not in filled and own.item() != saved.item():
                    own.detach().fill_(saved.item())
                if id(own) not in filled or own.item() == saved.item():  # groups may have shared it
                    group[key] = own
                filled.add(id(own))
