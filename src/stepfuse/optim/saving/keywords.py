"""Step keywords in a checkpoint's groups.

A group's own keywords stand under their names, and the optimizer's under `"stepfuse_keywords"`. Each value
is written as `{value: {}}`, because of `torch.distributed.checkpoint`. It wants a file to have every leaf of
the loader's `state_dict()`, and neither torch's files nor those of earlier releases have these. An empty
dict is no leaf, so they still load.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from stepfuse.step.keywords import NAMES, PER_GROUP, Keywords, restorable, storable

if TYPE_CHECKING:
    from stepfuse.optim.core.base import FusedOptimizer

# These go in the groups, because distributed checkpoints drop any other top-level key.
FORMAT_KEY, KEYWORDS_KEY = "stepfuse_format", "stepfuse_keywords"


def _encoded(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: {value: {}} for name, value in storable(values).items()}


def _decoded(entries: Mapping[str, Any]) -> dict[str, Any]:
    """ZeRO's checkpoints have bare values."""
    found = {name: list(entry) if isinstance(entry, Mapping) else [entry] for name, entry in entries.items()}
    return {name: values[0] for name, values in found.items() if values}


def entries(optimizer: FusedOptimizer, group: Mapping[str, Any]) -> dict[str, Any]:
    """The step keywords in a group. A hyper-parameter of the same name is none."""
    hypers = {**optimizer.defaults, **optimizer._rule._defaults}
    return {name: group[name] for name in NAMES if name in group and name not in hypers}


def decode_own(optimizer: FusedOptimizer, group: dict[str, Any]) -> None:
    """Gives a saved group's own keywords their bare values."""
    group.update(
        _decoded({name: entry for name, entry in entries(optimizer, group).items() if name in PER_GROUP})
    )


def export_common(optimizer: FusedOptimizer, saved: dict[str, Any]) -> None:
    """Adds the optimizer's keywords to a saved group."""
    if common := _encoded(optimizer._keywords.given):
        saved[KEYWORDS_KEY] = common


def export(optimizer: FusedOptimizer, saved: dict[str, Any]) -> None:
    """Makes a saved group's own keywords plain, and adds the optimizer's."""
    own = entries(optimizer, saved)
    saved.update({name: {} for name in own})  # a flattened checkpoint must have every key of the group
    saved.update(_encoded({name: own[name] for name in PER_GROUP if name in own}))
    export_common(optimizer, saved)


def resumed(optimizer: FusedOptimizer, saved_groups: Sequence[Mapping[str, Any]]) -> Keywords:
    """The optimizer's keywords once it has loaded these groups."""
    first = saved_groups[0]
    copies = {name: entry for name, entry in entries(optimizer, first).items() if name not in PER_GROUP}
    saved = _decoded({**copies, **first.get(KEYWORDS_KEY, {})})
    return optimizer._keywords.resumed(saved, optimizer._chosen)


def resumed_own(
    optimizer: FusedOptimizer, group: Mapping[str, Any], saved: Mapping[str, Any]
) -> dict[str, Any]:
    """A group's own keywords once it has loaded a saved one. Those that it has already stay."""
    own = entries(optimizer, group)
    chosen = {name: getattr(optimizer._keywords, name) for name in optimizer._chosen}
    theirs = {name: entry for name, entry in entries(optimizer, saved).items() if name in PER_GROUP}
    return {**restorable(_decoded(theirs), {**chosen, **own}), **own}
