"""Step keywords that turn up in torch's parameter groups, though they span all groups."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from stepfuse.step.keywords import NAMES, PER_GROUP

if TYPE_CHECKING:
    from stepfuse.optim.core.base import FusedOptimizer

STEP_WIDE = frozenset(NAMES).difference(PER_GROUP)


def name_in(group: Mapping[str, Any], param: torch.Tensor) -> str | None:
    pairs = zip(group["params"], group.get("param_names", ()))
    return next((name for member, name in pairs if member is param), None)


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (isinstance(first, (int, float, str)) and first == second)


class KeywordCopies:
    """Keeps a step-wide keyword in a group from being silently ignored.

    A wrapper may copy the constructor's keywords into the groups, and again before every step. Those copies
    mean nothing. One new value that is written to every group is an assignment, and any other is refused.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        self._copies = {name: group[name] for group in groups for name in STEP_WIDE & group.keys()}

    def admit(self, optimizer: FusedOptimizer, group: dict[str, Any]) -> None:
        """Notes the copies that a new group comes with."""
        for name in STEP_WIDE.intersection(group).difference(optimizer._rule_of(group)._defaults):
            self._require_copy(optimizer, name, group[name])
            self._copies.setdefault(name, getattr(optimizer._keywords, name))
        if "norm_group" in group:  # a process group can be neither saved nor copied
            group["norm_group"] = None

    def settle(self, optimizer: FusedOptimizer) -> None:
        """Takes or refuses what has been written to the groups since."""
        groups = optimizer.param_groups
        for name in STEP_WIDE.intersection(set().union(*groups)):
            values = [g[name] for g in groups if name in g and name not in optimizer._rule_of(g)._defaults]
            is_everywhere = len(values) == len(groups) and all(_is_same(v, values[0]) for v in values)
            if is_everywhere and name not in self._copies:
                optimizer._set_keyword(name, values[0])
                for group in groups:
                    del group[name]
                continue
            for value in values:
                self._require_copy(optimizer, name, value)

    def _require_copy(self, optimizer: FusedOptimizer, name: str, value: Any) -> None:
        known = (None, getattr(optimizer._keywords, name), self._copies.get(name))
        if not any(value is copy for copy in known) and value not in known[1:]:
            raise ValueError(
                f"A group has {name}={value!r}, but {name} spans all groups. Pass it to the constructor."
            )


def require_no_own_value(groups: list[dict[str, Any]], name: str, value: Any) -> None:
    """Refuses an assignment that the groups' own values would hide. A group with None only stays out."""
    own = [group[name] for group in groups if name in group]
    if len(own) == len(groups) or any(found is not None for found in own):
        raise AttributeError(
            f"{name}={value!r} would be overridden by the groups' own values, {own}. "
            f"Assign to each group's {name!r}."
        )
