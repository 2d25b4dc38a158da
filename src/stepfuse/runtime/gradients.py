"""Checks a gradient against its parameter, and merges the repeated rows of a sparse one."""

from typing import Any

from stepfuse.backends.geometry import is_flat
from stepfuse.ir.dtypes import FLOATS
from stepfuse.runtime.adapter import Adapter
from stepfuse.runtime.tasks import Buffer, Rows


def describe_floats(adapter: Adapter, array: Any, name: str, write: bool = True) -> Buffer:
    """Describes an array that must hold real or complex floating-point numbers."""
    buffer = adapter.describe(array, name, write)
    if buffer.dtype not in FLOATS:
        raise TypeError(f"{name} has dtype {buffer.dtype}. Convert it to one of {', '.join(FLOATS)}.")
    return buffer


def _require_match(name: str, what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise ValueError(f"{name} has {what} {found}, where its parameter needs {wanted}. Make them agree.")


def require_like(buffer: Buffer, param: Buffer, name: str) -> Buffer:
    """Refuses a dense gradient whose shape or device is not its parameter's."""
    _require_match(name, "shape", buffer.shape, param.shape)
    _require_match(name, "device", buffer.device, param.device)
    return buffer


def _flat_indices(indices: Any, shape: tuple[int, ...], name: str) -> Any:
    flat = None
    for dim, (column, size) in enumerate(zip(indices, shape)):
        for index in (int(column.min()), int(column.max())) if len(column) else ():
            if not 0 <= index < size:
                raise IndexError(
                    f"{name} names index {index} in dimension {dim}, which has size {size}. "
                    f"Keep indices in [0, {size})."
                )
        flat = column if flat is None else flat * size + column
    return flat


def describe_gradient(
    adapter: Adapter, grad: Any, param: Buffer, name: str, lazy: bool, grows: bool
) -> tuple[Buffer, Rows | None]:
    """The gradient's buffer, and its rows if it is sparse. A table that `grows` may have outgrown it."""
    parts = adapter.sparse_parts(grad, name)
    if parts is None:
        return require_like(describe_floats(adapter, grad, name, write=False), param, name), None
    indices, values, shape = parts
    dims = len(indices)
    if param.shard is not None and not grows:
        raise ValueError(f"{name} is sparse, but its parameter is sharded. Use dense gradients for it.")
    if not 0 < dims <= len(param.shape):
        raise ValueError(f"{name} has {dims} index dimensions for shape {param.shape}. Index whole rows.")
    if shape is not None:
        fixed = slice(1 if grows else 0, dims)
        _require_match(name, "shape", shape[fixed], param.shape[fixed])
    given = describe_floats(adapter, values, f"{name}'s values", write=False)
    _require_match(name, "values of shape", given.shape, (indices.shape[1], *param.shape[dims:]))
    _require_match(name, "device", given.device, param.device)
    flat = _flat_indices(indices, param.shape, name)
    found = [adapter.describe(flat, name, write=False), given]
    # Checked, since a tensor's own claim to be coalesced can be false, and threads would then race.
    if not (all(is_flat(part.shape, part.strides) for part in found) and (flat[1:] > flat[:-1]).all()):
        found = [adapter.describe(part, name, write=False) for part in adapter.merge_rows(flat, given.array)]
    return found[1], Rows(found[0], dims, lazy)
