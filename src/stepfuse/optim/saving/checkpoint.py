"""Saves and loads optimizer state. torch's own loader would cast it all to the parameter's dtype."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from stepfuse.bridge.tensors import pages, private, shards
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.compiler.storage import Storage
from stepfuse.lang.state import MASTER_BITS, MASTER_COPY
from stepfuse.optim.saving import row_scales
from stepfuse.optim.saving.host_state import HostState
from stepfuse.runtime import disk
from stepfuse.step.checkpoints import FORMAT, awaited_state, format_of, loaded_state, require_known_format
from stepfuse.step.keywords import NAMES
from stepfuse.step.request import Offload, TracedGroup

if TYPE_CHECKING:
    from stepfuse.optim.core.base import FusedOptimizer

# It goes in the groups, because distributed checkpoints drop any other top-level key.
_FORMAT_KEY = "stepfuse_format"
_LARGE = 1 << 18  # elements


def _keyword_names(optimizer: FusedOptimizer, group: Mapping[str, Any]) -> list[str]:
    return [
        name
        for name in NAMES
        if name not in optimizer.defaults and name not in optimizer._rule_of(group)._defaults
    ]


def _keys(groups: Sequence[Mapping[str, Any]], saved: Sequence[Mapping[str, Any]]) -> dict[torch.Tensor, Any]:
    """The key of each parameter's state in a checkpoint."""
    return {
        param: key
        for ours, theirs in zip(groups, saved)
        for param, key in zip(ours["params"], theirs["params"])
    }


def _members_under(optimizer: FusedOptimizer, saved: Sequence[dict[str, Any]]) -> list[Any]:
    """The optimizer's members as they will be once it has these groups' hyper-parameters."""
    groups = optimizer.param_groups
    optimizer.param_groups = [{**theirs, "params": ours["params"]} for ours, theirs in zip(groups, saved)]
    try:
        return optimizer._members()
    finally:
        optimizer.param_groups = groups


def _read_in_passing(states: dict[Any, Any]) -> None:
    """Gives state on disk as views, whose pages do not stay in memory once they have been read."""
    views: list[torch.Tensor] = []
    for key, state in states.items():
        if isinstance(state, dict):
            own = {
                n: v.detach()
                for n, v in state.items()
                if type(v) is torch.Tensor and disk.holds(v.data_ptr())
            }
            states[key] = {**state, **own}
            views += own.values()
    disk.release_while_alive(views)


def export(optimizer: Any, state_dict: dict[str, Any]) -> None:
    """Removes step keywords from the saved groups, and marks those whose state has a layout of ours."""
    distributed = private.in_checkpoint_helper()
    for saved, group in zip(state_dict["param_groups"], optimizer.param_groups):
        for name in saved.keys() & _keyword_names(optimizer, group):
            if distributed:
                # A flattened checkpoint must have every key of the group. An empty dict writes nothing.
                saved[name] = {}
            else:
                del saved[name]
        tables = any(TORCH.table(param) is not None for param in group["params"])
        if tables or optimizer._keywords_of(group).storage != Storage():
            saved[_FORMAT_KEY] = format_of(state_dict["state"].get(key, {}) for key in saved["params"])
        for key, param in zip(saved["params"], group["params"]):
            table = TORCH.table(param)
            if table is not None and (state := table.gather(state_dict["state"].get(key, {}))):
                state_dict["state"][key] = state
    keys = _keys(optimizer.param_groups, state_dict["param_groups"])
    for position, (group, param) in enumerate(optimizer._members()):
        if awaited := awaited_state(group, param, position, optimizer.state.get(param, {})):
            state_dict["state"][keys[param]] = {**state_dict["state"][keys[param]], **awaited}
    if optimizer._keywords.offload == "disk":
        _read_in_passing(state_dict["state"])
    for key, state in state_dict["state"].items():
        if isinstance(state, HostState):
            state_dict["state"][key] = dict(state)
        if isinstance(state, dict) and MASTER_BITS in state:
            bits = state[MASTER_BITS]
            # Neither gloo nor NCCL carries int16, and torch's helpers broadcast whole tensors too.
            bits = bits.to(torch.int32) if distributed else shards.sendable(bits)
            state_dict["state"][key] = {**state, MASTER_BITS: bits}
        if isinstance(state, dict) and distributed:
            state_dict["state"][key] = row_scales.padded(state_dict["state"][key])


def _merged_group(
    optimizer: FusedOptimizer, group: dict[str, Any], saved: Mapping[str, Any]
) -> dict[str, Any]:
    """The saved group, with this optimizer's step keywords, and its flags where an older torch saved none."""
    require_known_format(saved.get(_FORMAT_KEY, FORMAT))
    ours = _keyword_names(optimizer, group)
    merged = {name: value for name, value in saved.items() if name not in (*ours, _FORMAT_KEY)}
    for name in (*optimizer.defaults, *ours):
        if name in merged or name not in group:
            continue
        if name in optimizer._ranges:
            raise ValueError(
                f"The checkpoint's groups have no {name!r}, which {type(optimizer).__name__} needs. "
                "Load a checkpoint of the same optimizer."
            )
        merged[name] = group[name]
    return merged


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
        merged = [_merged_group(optimizer, group, saved) for group, saved in zip(groups, saved_groups)]
        keys = _keys(groups, saved_groups)
        states, offload = dict(state_dict["state"]), optimizer._keywords.step_options.offload
        for position, (group, param) in enumerate(_members_under(optimizer, merged)):
            if keys[param] in states:
                # torch.distributed.checkpoint loads what is not a tensor under the key's string form.
                found = {**states.pop(keys[param]), **states.pop(str(keys[param]), {})}
                if all(isinstance(value, dict) and not value for value in found.values()):
                    found = {}  # how a flattened checkpoint shows a parameter that had no state
                with TORCH.recording(False):
                    held = optimizer.state.get(param, {})
                    self._states[param] = _converted(found, group, param, position, offload, held)
        return {**state_dict, "state": states, "param_groups": merged}

    def install(self, optimizer: Any) -> None:
        for param, arrays in self._states.items():
            optimizer._store(param, arrays)
