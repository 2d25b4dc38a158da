"""Step keywords in torch's parameter groups, both live and saved.

In a checkpoint, a group's own keywords stand under their names, and the optimizer's under
`"stepfuse_keywords"`. Each value is written as `{value: {}}`, because of `torch.distributed.checkpoint`. It
wants a file to have every leaf of the loader's `state_dict()`, and neither torch's files nor those of earlier
releases have these. An empty dict is no leaf, so they still load.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from stepfuse.bridge.tensors import shards
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.ir.dtypes import dtype_name
from stepfuse.step.keywords import KEYWORDS, NAMES, PER_GROUP, Keywords, restorable, storable

if TYPE_CHECKING:
    from stepfuse.optim.core.base import FusedOptimizer

STEP_WIDE = frozenset(NAMES).difference(PER_GROUP)
# These go in the groups, because distributed checkpoints drop any other top-level key.
FORMAT_KEY, KEYWORDS_KEY = "stepfuse_format", "stepfuse_keywords"


def name_in(group: Mapping[str, Any], param: object) -> str | None:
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


def check_members(group: Mapping[str, Any], keywords: Keywords) -> None:
    """Refuses the keywords that cannot apply to a group, or to one of its parameters."""
    is_differentiable = bool(group.get("differentiable"))
    if is_differentiable and keywords.in_use:
        raise ValueError(
            f"differentiable=True cannot be combined with {keywords.in_use[0]}: autograd does not see "
            "through the step keywords. Drop one of them."
        )
    for param in group["params"]:
        shards.check_param(param, keywords.norm_group, bool(keywords.offload), is_differentiable)
        keywords.check_param(param.is_complex(), dtype_name(param.dtype), TORCH.table(param) is not None)


def check_all(optimizer: FusedOptimizer) -> None:
    """Runs the constructor's checks again, under other keywords."""
    for group in optimizer.param_groups:
        optimizer._check_group(group)
    optimizer._check_params()


def assign(optimizer: FusedOptimizer, name: str, value: Any) -> None:
    """Changes one of the optimizer's keywords, or else raises and changes nothing."""
    before, after = optimizer._keywords, optimizer._keywords.assigned(optimizer._rule, name, value)
    if KEYWORDS[name].per_group and KEYWORDS[name].assignable:
        own = [group[name] for group in optimizer.param_groups if name in group]
        # A group with None only stays out.
        if len(own) == len(optimizer.param_groups) or any(found is not None for found in own):
            raise AttributeError(
                f"{name}={value!r} would be overridden by the groups' own values, {own}. "
                f"Assign to each group's {name!r}."
            )
    optimizer._keywords = after
    try:
        if after.in_use != before.in_use:
            check_all(optimizer)
    except BaseException:
        optimizer._keywords = before
        raise


def keywords_in(optimizer: FusedOptimizer, group: Mapping[str, Any], among: Any = NAMES) -> dict[str, Any]:
    """The step keywords in a group. A hyper-parameter of the same name is none."""
    hypers = {**optimizer.defaults, **optimizer._rule._defaults}
    return {name: group[name] for name in NAMES if name in among and name in group and name not in hypers}


def _encoded(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: {value: {}} for name, value in storable(values).items()}


def decoded(entries: Mapping[str, Any]) -> dict[str, Any]:
    """The values of some saved keywords. ZeRO's checkpoints have them bare."""
    found = {name: list(entry) if isinstance(entry, Mapping) else [entry] for name, entry in entries.items()}
    return {name: values[0] for name, values in found.items() if values}


def save_own(optimizer: FusedOptimizer, saved: dict[str, Any]) -> None:
    """Makes a saved group's own keywords plain. A flattened checkpoint must keep every key of the group."""
    own = _encoded(keywords_in(optimizer, saved, PER_GROUP))
    saved.update({name: own.get(name, {}) for name in keywords_in(optimizer, saved)})


def save_common(optimizer: FusedOptimizer, saved: dict[str, Any]) -> None:
    """Adds the optimizer's keywords to a saved group."""
    if common := _encoded(optimizer._keywords.given):
        saved[KEYWORDS_KEY] = common


def resumed_keywords(optimizer: FusedOptimizer, saved: Mapping[str, Any]) -> Keywords:
    """The optimizer's keywords once it has loaded a checkpoint that has this group."""
    found = decoded({**keywords_in(optimizer, saved, STEP_WIDE), **saved.get(KEYWORDS_KEY, {})})
    return optimizer._keywords.resumed(found, optimizer._chosen)


def resumed_group(optimizer: FusedOptimizer, group: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """A saved group as the optimizer will hold it. The keywords that it has already stay."""
    left_out = (*keywords_in(optimizer, saved), FORMAT_KEY, KEYWORDS_KEY)
    merged = {name: value for name, value in saved.items() if name not in left_out}
    for name in [name for name in optimizer.defaults if name in group and name not in merged]:
        if name in optimizer._ranges:
            raise ValueError(
                f"The checkpoint's groups have no {name!r}, which {type(optimizer).__name__} needs. "
                "Load a checkpoint of the same optimizer."
            )
        merged[name] = group[name]  # a flag that an older torch did not save
    own, theirs = keywords_in(optimizer, group), decoded(keywords_in(optimizer, saved, PER_GROUP))
    chosen = {name: getattr(optimizer._keywords, name) for name in optimizer._chosen}
    return {**merged, **restorable(theirs, {**chosen, **own}), **own}
