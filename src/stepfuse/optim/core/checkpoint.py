"""Saves and loads optimizer state. torch's own loader would cast it all to the parameter's dtype.

The layout must also suit `torch.distributed.checkpoint`, which loads into tensors of the saved shape. Shards,
and format 1, have an 8-bit scale for each row, where a whole tensor with short rows has fewer. So those few
are padded to that shape with -0.0, which is never a scale.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stepfuse.bridge.tensors import pages, private, shards
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.compiler.quantize import scales_shape
from stepfuse.compiler.storage import Format, Storage, coded_formats
from stepfuse.integrations.trainers import SavedHostState
from stepfuse.lang.state import LIVE_WEIGHTS, MASTER_BITS, MASTER_COPY
from stepfuse.optim.core import graph, groups
from stepfuse.optim.core.groups import FORMAT_KEY
from stepfuse.step.checkpoints import FORMAT, awaited_state, format_of, loaded_state, require_known_format
from stepfuse.step.keywords import Keywords, cannot_resume
from stepfuse.step.request import Group, TracedGroup
from stepfuse.step.state import ParamState

if TYPE_CHECKING:
    from stepfuse.optim.core.base import FusedOptimizer

_LARGE = 1 << 18  # elements


def asks_for_state(optimizer: FusedOptimizer) -> bool:
    """Whether all rates and gradients are 0, as in the first step by which distributed checkpoints ask."""
    rates = [group.get("lr", 1) for group in optimizer.param_groups]
    if not all(getattr(rate, "is_cpu", True) and rate == 0 for rate in rates):  # a GPU's would wait
        return False
    grads = [shards.local(param.grad) for param in graph.parameters(optimizer) if param.requires_grad]
    return bool(grads) and all(g is not None and private.is_plain(g) and not g.any() for g in grads)


def keys_in(optimizer: FusedOptimizer, state_dict: Mapping[str, Any]) -> dict[Tensor, Any]:
    """The key of each parameter's state in a checkpoint."""
    pairs = zip(optimizer.param_groups, state_dict["param_groups"])
    return {param: key for ours, theirs in pairs for param, key in zip(ours["params"], theirs["params"])}


def _eight_bit(state: dict[str, Any]) -> list[tuple[Format, str, str]]:
    """Each format of 8 bits in some state, with the keys of its codes and its scales."""
    forms = [form for form in coded_formats(state).values() if form.dtype == "int8"]
    return [(form, form.slots[0].name, form.slots[1].name) for form in forms]


def _pad_scales(state: dict[str, Any]) -> None:
    for _, codes, scales in _eight_bit(state):
        shape = scales_shape(state[codes].shape, by_row=True)
        if state[scales].shape != shape:
            part = shards.local(state[scales])
            whole = torch.cat([part, part.new_full((math.prod(shape) - len(part),), -0.0)]).reshape(shape)
            state[scales] = shards.cut_like(whole, state[scales], shape, frozenset())


def _whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if shards.is_distributed(tensor) else tensor


def _unpad_scales(state: dict[str, Any], group: Group, param: Any) -> None:
    """A shard cannot have blocks that span rows, so it gets their values."""
    for form, codes, scales in _eight_bit(state):
        shape = scales_shape(state[codes].shape, by_row=False)
        if len(shape) == state[scales].ndim:
            continue
        flat = _whole(state[scales]).flatten()
        if not (flat[-1] == 0 and flat[-1].signbit()):
            continue
        if shards.describe(param, "A parameter") is None:
            state[scales] = shards.cut_like(flat[: shape[0]], param, shape, frozenset())
            continue
        from torch.distributed.tensor import distribute_tensor

        arrays = {codes: _whole(state.pop(codes)), scales: flat[: shape[0]]}
        like = torch.empty_like(arrays[codes], dtype=param.dtype)
        values = ParamState(TORCH, group, like, 0, None).decoded(form, arrays)
        state[form.name] = distribute_tensor(values, param.device_mesh, param.placements, src_data_rank=None)
        del state[scales]


def export(optimizer: Any, state_dict: dict[str, Any]) -> None:
    """Adds the step keywords to the saved groups, and marks those whose state has a layout of ours."""
    states, keys = state_dict["state"], keys_in(optimizer, state_dict)
    for saved, group in zip(state_dict["param_groups"], optimizer.param_groups):
        groups.save_own(optimizer, saved)
        groups.save_common(optimizer, saved)
        storage = optimizer._keywords_of(group).storage._replace(stochastic_rounding=False)
        if storage != Storage() or any(TORCH.table(param) is not None for param in group["params"]):
            saved[FORMAT_KEY] = format_of(states.get(key, {}) for key in saved["params"])
    may_be_sent = shards.has_other_ranks() and optimizer.offload != "disk"  # by `broadcast_from_rank0`
    for position, (traced, param) in enumerate(optimizer._members()):
        state = states.get(keys[param], {})
        awaited = awaited_state(traced, param, position, state)
        if (table := TORCH.table(param)) is not None:
            state = table.gather(state) or state
        if state or keys[param] in states:
            state = states[keys[param]] = {**state, **awaited}
            _pad_scales(state)
            if (bits := state.get(MASTER_BITS)) is not None and (may_be_sent or shards.is_distributed(bits)):
                state[MASTER_BITS] = bits.to(torch.int32)  # neither gloo nor NCCL carries int16
    mark_swapped(state_dict)
    if optimizer.offload:
        state_dict["state"] = SavedHostState(states)


def _live_weights(state_dict: Mapping[str, Any], group: Mapping[str, Any]) -> list[Tensor]:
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


def _members_under(optimizer: FusedOptimizer, saved: Sequence[dict[str, Any]], new: Keywords) -> list[Any]:
    """The optimizer's members as they will be once it has these groups and keywords, if it can take them."""
    own, old = optimizer.param_groups, optimizer._keywords
    before = [optimizer._keywords_of(group).in_use for group in own]
    optimizer.param_groups = [{**theirs, "params": ours["params"]} for ours, theirs in zip(own, saved)]
    optimizer._keywords = new
    try:
        if before != [optimizer._keywords_of(group).in_use for group in optimizer.param_groups]:
            groups.check_all(optimizer)
    except ValueError as error:
        raise cannot_resume(new.given, error) from None
    else:
        return optimizer._members()
    finally:
        optimizer.param_groups, optimizer._keywords = own, old


def _converted(
    optimizer: FusedOptimizer, traced: TracedGroup, param: Tensor, position: int, saved: dict[str, Any]
) -> dict[str, Any]:
    """A copy of one parameter's saved state, in the form that its group asks for."""
    if all(isinstance(value, dict) and not value for value in saved.values()):
        saved = {}  # how a flattened checkpoint shows a parameter that had no state
    if (table := TORCH.table(param)) is not None:
        saved = dict(table.scatter(saved))
    # torch's SGD keeps a sparse momentum for a sparse gradient.
    saved = {name: v.to_dense() if getattr(v, "is_sparse", False) else v for name, v in saved.items()}
    for name in (MASTER_COPY, MASTER_BITS):
        if getattr(saved.get(name), "dtype", None) in (torch.bfloat16, torch.float16):
            del saved[name]  # torch's loader has cast it, and its steps have left it behind
    if getattr(saved.get(MASTER_BITS), "dtype", None) is torch.int32:  # saved to be sent between ranks
        saved[MASTER_BITS] = saved[MASTER_BITS].to(torch.int16)
    _unpad_scales(saved, traced.group, param)
    offload, held = optimizer._keywords.step_options.offload, optimizer.state.get(param, {})
    loaded = loaded_state(TORCH, traced, param, position, saved, offload, held) if saved else {}
    for name in loaded.keys() & saved.keys():  # or the state would be in memory twice until the load ends
        private.share_until_written(saved[name], loaded[name])
    if loaded and param.numel() >= _LARGE:
        pages.return_freed()
    return loaded


class Loader:
    """Two hooks round torch's `load_state_dict`. All checks and copies happen in the first."""

    def convert(self, optimizer: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Takes the parameters' state out of the checkpoint, and converts it."""
        saved, own = state_dict["param_groups"], optimizer.param_groups
        if [len(group["params"]) for group in saved] != [len(group["params"]) for group in own]:
            return state_dict  # torch raises its own error for this
        for group in saved:
            _require_loadable(state_dict, group)
        self._keywords = groups.resumed_keywords(optimizer, saved[0])
        self._own = [groups.keywords_in(optimizer, group) for group in own]
        self._states: dict[Tensor, dict[str, Any]] = {}
        merged = [groups.resumed_group(optimizer, ours, theirs) for ours, theirs in zip(own, saved)]
        states, keys = dict(state_dict["state"]), keys_in(optimizer, state_dict)
        for position, (traced, param) in enumerate(_members_under(optimizer, merged, self._keywords)):
            if keys[param] in states:
                # torch.distributed.checkpoint loads what is not a tensor under the key's string form.
                found = {**states.pop(keys[param]), **states.pop(str(keys[param]), {})}
                with TORCH.recording(False):
                    self._states[param] = _converted(optimizer, traced, param, position, found)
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
