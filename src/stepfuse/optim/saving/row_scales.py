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
from stepfuse.compiler.recipe import assignment
from stepfuse.compiler.storage import Format, Quantized
from stepfuse.runtime.executor import Launch
from stepfuse.runtime.tasks import Task


def _quantized(state: dict[str, Any]) -> list[str]:
    names = [name.removesuffix("_codes") for name in state if str(name).endswith("_codes")]
    return [name for name in names if isinstance(state.get(f"{name}_scales"), torch.Tensor)]


def padded(state: dict[str, Any]) -> dict[str, Any]:
    """One parameter's state, with scales in the shape that separate rows have."""
    state = dict(state)
    for name in _quantized(state):
        scales, shape = state[f"{name}_scales"], scales_shape(state[f"{name}_codes"].shape, by_row=True)
        if scales.shape != shape:
            part = shards.local(scales)
            whole = torch.cat([part, part.new_full((math.prod(shape) - len(part),), -0.0)]).reshape(shape)
            state[f"{name}_scales"] = shards.cut_like(whole, scales, shape, frozenset())
    return state


def _whole(tensor: Any) -> torch.Tensor:
    return tensor.full_tensor() if shards.is_distributed(tensor) else tensor


def unpadded(state: dict[str, Any], param: Any) -> dict[str, Any]:
    """Undoes `padded`. A shard cannot have such blocks, so it gets their values."""
    state = dict(state)
    for name in _quantized(state):
        codes, scales = state[f"{name}_codes"], state[f"{name}_scales"]
        shape = scales_shape(codes.shape, by_row=False)
        if len(shape) == scales.ndim:
            continue
        scales = _whole(scales).flatten()
        if not (scales[-1] == 0 and scales[-1].signbit()):
            continue
        scales = scales[: shape[0]]
        if shards.describe(param, "A parameter") is None:
            state[f"{name}_scales"] = shards.cut_like(scales, param, shape, frozenset())
        else:
            del state[f"{name}_codes"], state[f"{name}_scales"]
            state[name] = _cut(_decoded(_whole(codes), scales), param)
    return state


def _decoded(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    values = torch.empty_like(codes, dtype=torch.float32)
    arrays = {"values": values, "saved_codes": codes, "saved_scales": scales}
    buffers = {name: TORCH.describe(array, name) for name, array in arrays.items()}
    program = assignment(Format("values", "float32"), Quantized("saved", "int8").load().node, "float32")
    Launch(TORCH, [(program, Task(tuple(codes.shape), buffers))]).run()
    return values


def _cut(whole: torch.Tensor, param: Any) -> torch.Tensor:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, param.device_mesh, param.placements, src_data_rank=None)
