"""The private names of DTensor and of both versions of FSDP."""

from typing import Any

import torch
from torch import Tensor


def local_part(distributed: Any) -> Tensor:
    """A DTensor's own memory, outside autograd."""
    part = getattr(distributed, "_local_tensor", None)
    return distributed.detach().to_local() if part is None else part


def set_local_part(distributed: Any, part: Tensor) -> None:
    distributed._local_tensor = part


def shard_offsets(distributed: Any) -> tuple[int, ...]:
    """The index of a DTensor's first local element."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset as find

    return find(distributed.shape, distributed.device_mesh, distributed.placements)[1]


def distribute(part: Tensor, mesh: Any, placements: tuple[Any, ...], shape: tuple[int, ...]) -> Tensor:
    """A DTensor whose local part stays where it is. `from_local` would move it to the mesh's device."""
    from torch.distributed.tensor import DTensor

    size, strides = torch.Size(shape), torch.empty(shape, device="meta").stride()
    if part.device.type == mesh.device_type:
        return DTensor.from_local(part, mesh, placements, shape=size, stride=strides)
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    spec = DTensorSpec(mesh, placements, tensor_meta=TensorMeta(size, strides, part.dtype))
    return DTensor(part, spec, requires_grad=False)


def is_managed_by_fsdp1(param: Tensor) -> bool:
    """Whether this is FSDP1's flat parameter, or one of the model's own that it has made a view of that."""
    return getattr(param, "_fsdp_flattened", False)


def size_of_flat_parameter(param: Tensor) -> int | None:
    """How many elements FSDP1's flat parameter has on all ranks together. None for any other tensor."""
    shape = getattr(param, "_unpadded_unsharded_size", None)
    return None if shape is None else shape.numel()


def reshard_fsdp1(module: Any) -> None:
    """Frees the weights that one of FSDP1's modules has gathered."""
    from torch.distributed.fsdp._runtime_utils import _reshard

    if module._is_root is not None and module._handle is not None and module._handle.uses_sharded_strategy:
        _reshard(module, module._handle, True)


def is_under_fsdp(module: torch.nn.Module) -> bool:
    """Whether FSDP, of either version, may free this module's weights once it has run."""
    return getattr(module, "_is_fsdp_managed_module", False)


def is_fsdp_hook(hook: object) -> bool:
    """Whether this is the hook by which FSDP learns that backward has begun. It reads no gradient."""
    return getattr(getattr(hook, "func", hook), "__module__", "").startswith("torch.distributed.fsdp")
