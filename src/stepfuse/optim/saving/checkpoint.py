"""Saves and loads optimizer state. torch's own loader would cast it all to the parameter's dtype."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from stepfuse.bridge.tensors import pages, private, shards
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.compiler.storage import Storage
from stepfuse.integrations.host_state import SavedHostState
from stepfuse.lang.state import LIVE_WEIGHTS, MASTER_BITS, MASTER_COPY
from stepfuse.optim.saving import keywords, row_scales
from stepfuse.optim.saving.keywords import FORMAT_KEY, KEYWORDS_KEY
from stepfuse.step.checkpoints import FORMAT, awaited_state, format_of, loaded_state, require_known_format
from stepfuse.step.keywords import Keywords, cannot_resume
from stepfuse.step.request import Offload, TracedGroup

if TYPE_CHECKING:
    from stepfuse.optim.core.base import FusedOptimizer

_LARGE = 1 << 18  # elements


def _keys(groups: Sequence[Mapping[str, Any]], saved: Sequence[Mapping[str, Any]]) -> dict[torch.Tensor, Any]:
    """The key of each parameter's state in a checkpoint."""
    return {
        param: key
        for ours, theirs in zip(groups, saved)
        for param, key in zip(ours["params"], theirs["params"])
    }


def _members_under(optimizer: FusedOptimizer, saved: Sequence[dict[str, Any]], new: Keywords) -> list[Any]:
    """The optimizer's members as they will be once it has these groups and keywords, if it can take them."""
    groups, old = optimizer.param_groups, optimizer._keywords
    before = [optimizer._keywords_of(group).in_use for group in groups]
    optimizer.param_groups = [{**theirs, "params": ours["params"]} for ours, theirs in zip(groups, saved)]
    optimizer._keywords = new
    try:
        try:
            if before != [optimizer._keywords_of(group).in_use for group in optimizer.param_groups]:
                optimizer._check_all()
        except ValueError as error:
            raise cannot_resume(new.given, error) from None
        return optimizer._members()
    finally:
        optimizer.param_groups, optimizer._keywords = groups, old


def _exported(optimizer: FusedOptimizer, state: dict[str, Any]) -> dict[str, Any]:
    """One parameter's state in the shapes and types that torch's distributed checkpoints can carry."""
    state = row_scales.padded(state)
    # Neither gloo nor NCCL carries int16, and `broadcast_from_rank0` sends whole tensors too.
    bits = state.get(MASTER_BITS)
    may_be_sent = shards.is_distributed(bits) or (shards.has_other_ranks() and optimizer.offload != "disk")
    if bits is not None and may_be_sent:
        state[MASTER_BITS] = bits.to(torch.int32)
    return state


def export(optimizer: Any, state_dict: dict[str, Any]) -> None:
    """Adds the step keywords to the saved groups, and marks those whose state has a layout of ours."""
    states = state_dict["state"]
    for saved, group in zip(state_dict["param_groups"], optimizer.param_groups):
        keywords.export(optimizer, saved)
        storage = optimizer._keywords_of(group).storage._replace(stochastic_rounding=False)
        if storage != Storage() or any(TORCH.table(param) is not None for param in group["params"]):
            saved[FORMAT_KEY] = format_of(states.get(key, {}) for key in saved["params"])
    keys = _keys(optimizer.param_groups, state_dict["param_groups"])
    for position, (group, param) in enumerate(optimizer._members()):
        key, table = keys[param], TORCH.table(param)
        state = states.get(key, {})
        awaited = awaited_state(group, param, position, state)
        if table is not None:
            state = table.gather(state) or state
        if state or key in states:
            states[key] = _exported(optimizer, {**state, **awaited})
    mark_swapped(state_dict)
    if optimizer.offload:
        state_dict["state"] = SavedHostState(states)


def _live_weights(state_dict: Mapping[str, Any], group: Mapping[str, Any]) -> list[torch.Tensor]:
    states = [state_dict["state"].get(key) or {} for key in group["params"]]
    return [state[LIVE_WEIGHTS] for state in states if torch.is_tensor(state.get(LIVE_WEIGHTS))]


def mark_swapped(state_dict: dict[str, Any]) -> None:
    """Negates the format of groups that hold their average, since some loaders skip the live weights."""
    for group in state_dict["param_groups"]:
        live = _live_weights(state_dict, group)
        if any(map(shards.is_distributed, live)):
            raise RuntimeError(
                "A distributed checkpoint needs the live weights, but the model holds the weight average. "
                "Call optimizer.swap_out_average() first. Under a trainer's callback, save the weights alone."
            )
        if live and FORMAT_KEY in group:
            group[FORMAT_KEY] = -abs(group[FORMAT_KEY])


def _require_loadable(state_dict: Mapping[str, Any], group: Mapping[str, Any]) -> None:
    version = group.get(FORMAT_KEY, FORMAT)
    is_swapped = isinstance(version, int) and version < 0
    require_known_format(-version if is_swapped else version)
    if is_swapped and not _live_weights(state_dict, group):
        raise ValueError(
            "The checkpoint was saved while the model held the weight average, and its live weights have not "
            "been read. With torch.distributed.checkpoint, call get_state_dict(), then "
            "optimizer.swap_in_average(), and read into a second get_state_dict()."
        )


def _merged_group(
    optimizer: FusedOptimizer, group: dict[str, Any], saved: Mapping[str, Any]
) -> dict[str, Any]:
    """The saved group as the optimizer will hold it, with its flags where an older torch saved none."""
    left_out = (*keywords.entries(optimizer, saved), FORMAT_KEY, KEYWORDS_KEY)
    merged = {name: value for name, value in saved.items() if name not in left_out}
    for name in optimizer.defaults:
        if name in merged or name not in group:
            continue
        if name in optimizer._ranges:
            raise ValueError(
                f"The checkpoint's groups have no {name!r}, which {type(optimizer).__name__} needs. "
                "Load a checkpoint of the same optimizer."
            )
        merged[name] = group[name]
    return {**merged, **keywords.resumed_own(optimizer, group, saved)}


def _converted(
    saved: dict[str, Any],
    group: TracedGroup,
    param: torch.Tensor,
    position: int,
    offload: Offload | None,
    held: Mapping[str, Any],
) -> dict[str, Any]:
    """A copy of one parameter's saved state, in the form that its group asks for."""
    if (table := TORCH.table(param)) is not None:
        saved = dict(table.scatter(saved))
    # torch's SGD keeps a sparse momentum for a sparse gradient.
    saved = {name: v.to_dense() if getattr(v, "is_sparse", False) else v for name, v in saved.items()}
    for name in (MASTER_COPY, MASTER_BITS):
        if getattr(saved.get(name), "dtype", None) in (torch.bfloat16, torch.float16):
            del saved[name]  # torch's loader has cast it, and its steps have left it behind
    if getattr(saved.get(MASTER_BITS), "dtype", None) is torch.int32:  # saved to be sent between ranks
        saved = {**saved, MASTER_BITS: saved[MASTER_BITS].to(torch.int16)}
    saved = row_scales.unpadded(saved, group.group, param)
    loaded = loaded_state(TORCH, group, param, position, saved, offload, held) if saved else {}
    for name in loaded.keys() & saved.keys():  # or the state would be in memory twice until the load ends
        private.share_until_written(saved[name], loaded[name])
    if loaded and param.numel() >= _LARGE:
        pages.return_freed()
    return loaded


class Loader:
    """Two hooks round torch's `load_state_dict`. All checks and copies happen in the first."""

    def __init__(self) -> None:
        self._states: dict[torch.Tensor, dict[str, Any]] = {}

    def convert(self, optimizer: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Takes the parameters' state out of the checkpoint, and converts it."""
        saved_groups, groups = state_dict["param_groups"], optimizer.param_groups
        if [len(group["params"]) for group in saved_groups] != [len(group["params"]) for group in groups]:
            return state_dict  # torch raises its own error for this
        for saved in saved_groups:
            _require_loadable(state_dict, saved)
        self._keywords = keywords.resumed(optimizer, saved_groups)
        self._own = [keywords.entries(optimizer, group) for group in groups]
        merged = [_merged_group(optimizer, group, saved) for group, saved in zip(groups, saved_groups)]
        keys = _keys(groups, saved_groups)
        states, offload = dict(state_dict["state"]), optimizer._keywords.step_options.offload
        for position, (group, param) in enumerate(_members_under(optimizer, merged, self._keywords)):
            if keys[param] in states:
                # torch.distributed.checkpoint loads what is not a tensor under the key's string form.
                found = {**states.pop(keys[param]), **states.pop(str(keys[param]), {})}
                if all(isinstance(value, dict) and not value for value in found.values()):
                    found = {}  # how a flattened checkpoint shows a parameter that had no state
                with TORCH.recording(False):
                    held = optimizer.state.get(param, {})
                    self._states[param] = _converted(found, group, param, position, offload, held)
        optimizer._swap.give_back(self._states)
        return {**state_dict, "state": states, "param_groups": merged}

    def install(self, optimizer: Any) -> None:
        optimizer._keywords = self._keywords
        for group, own in zip(optimizer.param_groups, self._own):
            group.update(own)  # torch has put copies in the place of the caller's tensors
        for param, arrays in self._states.items():
            optimizer._store(param, arrays)
        optimizer._updater.is_torn = False
        optimizer._real._follow_state()
