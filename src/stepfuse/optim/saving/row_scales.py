"""Gives 8-bit scales one shape in distributed checkpoints, however their blocks are cut.

`torch.distributed.checkpoint` loads into tensors of the saved shape. But shards, and format 1, have a scale
for each row where a whole tensor with short rows has fewer. So those few are padded to that shape with -0.0,
which is never a scale.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from stepfuse.bridge.tensors import shards
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.compiler.quantize import scales_shape
from stepfuse.compiler.storage import Quantized, coded_formats
from stepfuse.step.request import Group
from stepfuse.step.state import ParamState


def _eight_bit(state: dict[str, Any]) -> list[tuple[Quantized, str, str]]:
    """Each format of 8 bits in some state, with the keys of its codes and its scales."""
    forms = [form for form in coded_formats(state).values() if form.dtype == "int8"]
    return [(form, form.slots[0].name, form.slots[1].name) for form in forms]


def padded(state: dict[str, Any]) -> dict[str, Any]:
    """One parameter's state, with scales in the shape that separate rows have."""
    state = dict(state)
    for _, codes, scales in _eight_bit(state):
        shape = scales_shape(state[codes].shape, by_row=True)
        if state[scales].shape != shape:
            part = shards.local(state[scales])
            whole = torch.cat([part, part.new_full((math.prod(shape) - len(part),), -0.0)]).reshape(shape)
            state[scales] = shards.cut_like(whole, state[scales], shape, frozenset())
    return state


def _whole(tensor: Any) -> torch.Tensor:
    return tensor.full_tensor() if shards.is_distributed(tensor) else tensor


def unpadded(state: dict[str, Any], group: Group, param: Any) -> dict[str, Any]:
    """Undoes `padded`. A shard cannot have such blocks, so it gets their values."""
    state = dict(state)
    for form, codes, scales in _eight_bit(state):
        shape = scales_shape(state[codes].shape, by_row=False)
        if len(shape) == state[scales].ndim:
            continue
        flat = _whole(state[scales]).flatten()
        if not (flat[-1] == 0 and flat[-1].signbit()):
            continue
        if shards.describe(param, "A parameter") is None:
            state[scales] = shards.cut_like(flat[: shape[0]], param, shape, frozenset())
        else:
            arrays = {codes: _whole(state.pop(codes)), scales: flat[: shape[0]]}
            whole = ParamState(TORCH, group, torch.empty_like(arrays[codes], dtype=param.dtype), 0, None)
            state[form.name] = _cut(whole.decoded(form, arrays), param)
            del state[scales]
    return state


def _cut(whole: torch.Tensor, param: Any) -> torch.Tensor:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, param.device_mesh, param.placements, src_data_rank=None)
