"""DTensors: kernels see the local shard, and reductions cross the ranks that hold the others."""

import itertools
import math
import sys
from collections.abc import Hashable
from typing import Any

import torch

from stepfuse.bridge.tensors import private_sharded
from stepfuse.ir.extents import Extent, Shape
from stepfuse.runtime.tasks import Shard, chunk


def is_distributed(tensor: Any) -> bool:
    """Whether this is a DTensor. There can be none until its module has been imported."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> torch.Tensor:
    """This rank's part of a tensor."""
    if not is_distributed(tensor):
        return tensor
    part = private_sharded.local_part(tensor)
    return part.wait() if hasattr(part, "wait") else part


def arrived(grad: Any, param: Any) -> torch.Tensor | None:
    """This rank's part of a gradient in one of autograd's hooks, or None if ranks have yet to combine it."""
    if not is_distributed(grad):
        return grad
    part = local(grad)
    if part.is_cpu and grad.device_mesh.device_type != "cpu":
        # With FSDP2's CPU offload, torch 2.11 calls hooks while its copy to the host is still under way.
        torch.accelerator.current_stream().synchronize()
    return part if grad.placements == param.placements else None


def count(tensor: Any) -> int:
    """Into how many parts a tensor is cut."""
    return math.prod(map(tensor.device_mesh.size, _cut_mesh_axes(tensor))) if is_distributed(tensor) else 1


def signature(tensor: Any) -> Hashable:
    """How a tensor is spread, for its fingerprint."""
    return (tensor.device_mesh, tensor.placements, tensor.shape) if is_distributed(tensor) else None


def _cut_mesh_axes(tensor: Any) -> list[int]:
    """The mesh's axes in the order in which they cut. FSDP2 cuts what tensor parallelism has cut already."""
    cutting = [axis for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    return sorted(cutting, key=lambda axis: hasattr(tensor.placements[axis], "split_factor"))


def describe(tensor: Any, name: str) -> Shard | None:
    """Where the local part lies in the whole, or None if it is the whole."""
    if not is_distributed(tensor):
        return None
    mesh, placements = tensor.device_mesh, tensor.placements
    if any(placement.is_partial() for placement in placements):
        raise ValueError(f"{name} has placements {placements}. Redistribute it, so that none is Partial.")
    cuts = {axis: placements[axis].dim for axis in _cut_mesh_axes(tensor)}
    if not cuts or mesh.get_coordinate() is None:  # a rank outside the mesh holds an empty tensor
        return None
    shape = (*tensor.shape, 2) if tensor.is_complex() else tuple(tensor.shape)
    offsets = private_sharded.shard_offsets(tensor)
    origin = sum(offset * math.prod(shape[dim + 1 :]) for dim, offset in enumerate(offsets))
    return Shard(tuple((mesh.get_group(axis), dim - len(shape)) for axis, dim in cuts.items()), shape, origin)


def check_param(param: Any, norm_group: Any, offload: bool, differentiable: bool) -> None:
    """Refuses the options that cannot apply to a DTensor."""
    if not is_distributed(param):
        return
    if offload and describe(param, "A parameter") is not None:
        raise ValueError("offload cannot hold a sharded parameter. Use FSDP's own CPU offload.")
    if differentiable:
        raise ValueError(
            "differentiable=True cannot apply to a DTensor: autograd does not follow the update of its local "
            "part. Use whole tensors."
        )
    ranks = [] if norm_group is None else torch.distributed.get_process_group_ranks(norm_group)
    if len(shared := sorted(set(ranks) & set(param.device_mesh.mesh.flatten().tolist()))) > 1:
        raise ValueError(
            f"norm_group holds ranks {shared} of a DTensor's own mesh, and would count its gradient more "
            "than once. Leave norm_group out, or give one that joins different meshes (pipeline stages)."
        )


def has_other_ranks() -> bool:
    """Whether this process is one of several."""
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def aligned(grad: Any, param: Any) -> Any:
    """The gradient with its parameter's placements."""
    if is_distributed(grad) != is_distributed(param):
        raise TypeError(
            f"A parameter of type {type(param).__name__} has a gradient of type {type(grad).__name__}. "
            "Make both DTensors, or neither."
        )
    if is_distributed(grad) and (grad.placements, grad.device_mesh) != (param.placements, param.device_mesh):
        return grad.redistribute(param.device_mesh, param.placements)
    return grad


def cut_like(part: torch.Tensor, param: Any, shape: tuple[int, ...], extent: Extent) -> torch.Tensor:
    """A local part as a tensor of the whole `shape`, cut as `param` is along the axes that `extent` has."""
    if not is_distributed(param):
        return part
    from torch.distributed.tensor import Replicate

    placements = [
        Replicate() if not placement.is_replicate() and placement.dim - param.ndim in extent else placement
        for placement in param.placements
    ]
    return private_sharded.distribute(part, param.device_mesh, tuple(placements), shape)


def zeros_beside(param: Any, shape: Shape, dtype: torch.dtype, device: str) -> torch.Tensor:
    """Zeros of any shape. Beside a sharded parameter, their rows are spread over its first group of ranks."""
    if not is_distributed(param):
        return torch.zeros(shape, dtype=dtype, device=device)
    from torch.distributed import tensor

    mesh, own = param.device_mesh, shape
    placements: list[Any] = [tensor.Replicate()] * mesh.ndim
    if shape and describe(param, "A parameter") is not None:
        axis = _cut_mesh_axes(param)[0]
        placements[axis] = tensor.Shard(0)
        own = (len(chunk(shape[0], mesh.get_local_rank(axis), mesh.size(axis))), *shape[1:])
    part = torch.zeros(own, dtype=dtype, device=device)
    return private_sharded.distribute(part, mesh, tuple(placements), shape)


def transport_device(group: Any, device: torch.device, point_to_point: bool = False) -> torch.device:
    """Where a tensor must be for a group to send it: on `device` itself, if the group's back end allows."""
    config = torch.distributed.get_backend_config(group)
    served = dict(pair.split(":") for pair in config.split(","))
    if point_to_point and served.get(device.type) == "gloo":  # its send and recv take host memory alone
        return torch.device("cpu")
    return device if device.type in served else torch.device(next(iter(served)))


def all_reduce(tensor: torch.Tensor, op: str, groups: tuple[Any, ...]) -> torch.Tensor:
    """The sum or the maximum over each group in turn. A NaN on any rank reaches all."""
    distributed = torch.distributed
    for group in groups:
        sent = tensor.to(transport_device(group, tensor.device), copy=True)
        if op == "max":  # collectives drop NaN from a maximum, so it travels as a flag
            sent = torch.stack([sent, sent.isnan().to(sent.dtype)])
        distributed.all_reduce(sent, getattr(distributed.ReduceOp, op.upper()), group=group)
        tensor = (torch.where(sent[1] > 0, math.nan, sent[0]) if op == "max" else sent).to(tensor.device)
    return tensor


def all_to_all(
    sent: list[list[torch.Tensor]], forms: list[list[tuple[Shape, str]]], group: Any, device: str
) -> list[list[torch.Tensor]]:
    """One collective for any number of tensors. They travel as bytes, each padded to a multiple of 8."""
    place = transport_device(group, torch.device(device))

    def views(layouts: list[list[tuple[Shape, torch.dtype]]]) -> tuple[torch.Tensor, list[int], list[Any]]:
        spans = [[-(-math.prod(shape) * dtype.itemsize // 8) * 8 for shape, dtype in own] for own in layouts]
        flat = torch.empty(sum(map(sum, spans)), dtype=torch.uint8, device=place)
        parts = iter(flat.split([span for own in spans for span in own]) if any(spans) else ())
        found = [[next(parts).view(t)[: math.prod(s)].view(s) for s, t in own] for own in layouts]
        return flat, list(map(sum, spans)), found

    source, source_sizes, targets = views([[(tuple(t.shape), t.dtype) for t in own] for own in sent])
    for target, tensor in zip(itertools.chain(*targets), itertools.chain(*sent)):
        target.copy_(tensor)
    result, sizes, received = views([[(shape, getattr(torch, name)) for shape, name in own] for own in forms])
    torch.distributed.all_to_all_single(result, source, sizes, source_sizes, group=group)
    return [[tensor.to(device) for tensor in own] for own in received]
