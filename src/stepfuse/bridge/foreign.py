"""Sees another framework's CPU array as a NumPy array over the same memory."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from stepfuse.bridge import dlpack
from stepfuse.ir.dtypes import numpy_dtype

# These libraries' arrays must never change, though their exports do not say so.
_IMMUTABLE = ("jax", "jaxlib", "tensorflow")
_EXPORT_ERRORS = (BufferError, RuntimeError, TypeError, ValueError)


def _differ(first: np.ndarray, second: np.ndarray) -> bool:
    """Two exports that are alive together have one address, unless each is a copy."""
    return first.size > 0 and first.ctypes.data != second.ctypes.data


def _through_dlpack(array: Any, write: bool) -> tuple[np.ndarray, bool]:
    if getattr(array, "requires_grad", False) or not getattr(array, "stop_gradient", True):
        array = array.detach()  # shares the memory; torch and Paddle refuse to export a trainable tensor
    if hasattr(array, "is_neg") and array.is_neg():
        raise BufferError("it is a lazily negated view, and its export would lose the sign")
    view, copied = dlpack.export(array)
    if type(array).__module__.partition(".")[0] in _IMMUTABLE:
        view.flags.writeable = False
    if write and copied is None:
        copied = _differ(view, dlpack.export(array).view)
    return view, bool(copied)


def _through_asnumpy(array: Any, write: bool) -> tuple[np.ndarray, bool]:
    """MindSpore's way. It shares a whole CPU tensor's memory, and copies a view or a device's tensor."""
    view = array.asnumpy()
    if view.dtype.name == "bfloat16":  # MindSpore may register a bfloat16 of its own
        view = view.view(np.uint16).view(numpy_dtype("bfloat16"))
    if not (write and view.size):
        return view, False
    if hasattr(array, "data_ptr"):
        return view, view.ctypes.data != array.data_ptr()
    return view, _differ(view, array.asnumpy())


def as_numpy(array: Any, name: str, write: bool) -> np.ndarray:
    """A view of the array. `np.asarray` may copy silently, so it never serves for a destination."""
    if isinstance(array, np.ndarray):
        return array
    if isinstance(array, np.generic) and not write:
        return np.asarray(array)
    kind = type(array).__name__
    if isinstance(array, np.generic) or not (hasattr(array, "asnumpy") or hasattr(array, "__dlpack__")):
        raise TypeError(
            f"{name} is a {kind}, which is not an array that stepfuse can "
            f"{'update in place' if write else 'read'}. "
            "Give a NumPy array, a MindSpore tensor, or a CPU tensor that exports DLPack."
        )
    try:
        view, copied = (_through_asnumpy if hasattr(array, "asnumpy") else _through_dlpack)(array, write)
    except _EXPORT_ERRORS as error:
        raise TypeError(
            f"{name} ({kind}) does not share its memory: {error}. Give a dense, writable CPU array."
        ) from error
    if write and copied:
        raise ValueError(
            f"{name} ({kind}) exports a copy of its memory, so an update in place would be lost. "
            "Give a whole tensor on the CPU, and not a view of one."
        )
    return view


def mark_written(arrays: Iterable[Any]) -> None:
    """Moves Paddle's version counters, so that a backward pass through old values fails as usual."""
    for array in arrays:
        if hasattr(array, "_bump_inplace_version"):
            array._bump_inplace_version()
