"""What ported optimizers share: named parameters, and groups whose members are not all treated alike."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from stepfuse.bridge.tensors.private import untraced
from stepfuse.optim.core import graph
from stepfuse.optim.core.base import FusedOptimizer
from stepfuse.optim.core.groups import name_in
from stepfuse.step.checkpoints import FORMAT
from stepfuse.step.keywords import NAMES
from stepfuse.step.request import Group


class Named(NamedTuple):
    """A parameter, and its name if it came with one."""

    name: str | None
    param: torch.Tensor


def _is_pair(item: Any) -> bool:
    is_two = isinstance(item, (tuple, list)) and len(item) == 2
    return is_two and (isinstance(item, Named) or isinstance(item[0], str))


def named(params: Any, label: str) -> list[Named]:
    """Reads a collection of parameters or `(name, parameter)` pairs, or a single one."""
    if isinstance(params, torch.Tensor) or _is_pair(params):
        params = [params]
    if isinstance(params, (set, frozenset, Mapping, str)) or not isinstance(params, Iterable):
        raise TypeError(f"{label} is a {type(params).__name__}. Give a list, so that the order is fixed.")
    found = [Named(*item) if _is_pair(item) else Named(None, item) for item in params]
    for index, (_, param) in enumerate(found):
        if not isinstance(param, torch.Tensor):
            raise TypeError(
                f"{label}[{index}] is a {type(param).__name__}. Give only torch parameters or "
                "(name, parameter) pairs, or only groups."
            )
    return found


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

    def _add(
        self,
        settings: Mapping[str, Any],
        members: Sequence[Named],
        traits: Iterable[Hashable],
        objects: dict[str, Any],
    ) -> None:
        parts = defaultdict(list)
        for position, trait in enumerate(traits):
            parts[trait].append(position)
        super().add_param_group({**settings, "params": [member.param for member in members]})
        self._extras.append(
            Extras(len(members), dict(parts), objects, tuple(member.name for member in members))
        )
        self._rates.append(self.param_groups[-1]["lr"])

    def _set_scheduled_rate(self, number: int, rate: float) -> None:
        """Gives a group its schedule's rate, unless the caller has set a rate of 0.

        That is how torch's checkpoint helpers create the state without moving the weights.
        """
        group = self.param_groups[number]
        if group["lr"] == 0 and (self._rates[number] != 0 or self._only_creates_state()):
            return
        group["lr"] = self._rates[number] = rate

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
