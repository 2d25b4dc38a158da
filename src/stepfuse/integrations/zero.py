"""`ZeroRedundancyOptimizer`, which gives each rank's optimizer some of the parameters.

It tells that optimizer neither its process group nor of a load. torch's step hook is the one place where
both can be seen together, so there they are joined.
"""

import functools
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from stepfuse.bridge.tensors import private
from stepfuse.optim.core import groups
from stepfuse.step.keywords import PER_GROUP, KeywordAttributes


def expect() -> None:
    """Starts to watch for ZeRO, if it could be what is making an optimizer."""
    if "torch.distributed.optim" in sys.modules and dist.is_initialized():
        _watch()


@functools.cache
def _watch() -> None:
    kind = sys.modules["torch.distributed.optim"].ZeroRedundancyOptimizer
    register_optimizer_step_pre_hook(lambda own, *_: _join(own) if isinstance(own, kind) else None)


@private.untraced
def _join(zero: Any) -> None:
    """Acts at ZeRO's first step, and at the first after a load, which replaces its list of groups."""
    inner: Any = getattr(zero, "optim", None)
    if not isinstance(inner, KeywordAttributes) or vars(inner).get("_zero_groups") is zero.param_groups:
        return
    _span_ranks(inner, zero.process_group)
    _take_checkpoint(inner, zero.param_groups)
    if "_zero_groups" not in vars(inner):
        zero.register_state_dict_post_hook(_save_keywords)
    vars(inner)["_zero_groups"] = zero.param_groups


def _span_ranks(inner: Any, group: Any) -> None:
    """Makes the norm, the skip and a rule's totals those of all ZeRO's ranks."""
    if inner.norm_group is None:
        inner._keywords = inner._keywords.replace(norm_group=group)
    ranks, spanned = dist.get_process_group_ranks(group), dist.get_process_group_ranks(inner.norm_group)
    if not set(ranks) <= set(spanned):
        raise ValueError(
            f"norm_group holds ranks {spanned}, but ZeRO has spread the parameters over ranks {ranks}. Leave "
            "norm_group out, or give one that holds all of those."
        )


def _take_checkpoint(inner: Any, zero_groups: list[dict[str, Any]]) -> None:
    """ZeRO writes a checkpoint straight into the state and the groups. This loads it properly from there."""
    saved = torch.optim.Optimizer.state_dict(inner)
    for theirs, ours in zip(zero_groups, inner.param_groups):
        for group in (theirs, ours):
            group.update(groups.decoded(groups.keywords_in(inner, group, PER_GROUP)))
        common = groups.keywords_in(inner, ours, groups.STEP_WIDE).keys()
        for name in common | (ours.keys() & {groups.FORMAT_KEY, groups.KEYWORDS_KEY}):
            if theirs.get(name) is ours.pop(name):  # or else the user has written it since
                theirs.pop(name, None)
    inner.load_state_dict(saved)


def _save_keywords(zero: Any, state_dict: dict[str, Any]) -> None:
    for group in state_dict["param_groups"]:
        groups.save_common(zero.optim, group)
