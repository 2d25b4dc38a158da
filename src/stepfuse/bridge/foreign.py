"""Sees another framework's CPU array as a NumPy array over the same memory.

`np.from_dlpack` will not do: it knows no bfloat16, and before NumPy 2.1 its result is always read-only.
"""

import ctypes
import math
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np

from stepfuse.ir.dtypes import numpy_dtype

# These libraries' arrays must never change, though their exports do not say so.
_IMMUTABLE = ("jax", "jaxlib", "tensorflow")
_EXPORT_ERRORS = (BufferError, RuntimeError, TypeError, ValueError)
_HOST_DEVICES = (1, 3)  # the CPU, and its memory pinned for CUDA
_READ_ONLY, _COPIED = 1, 2
_KINDS = {0: "int", 1: "uint", 2: "float", 5: "complex"}
_NAMES = {(4, 16): "bfloat16", (6, 8): "bool"}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own, since other libraries set argument types on `ctypes.pythonapi`'s shared ones.
_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _view(tensor: _Tensor, read_only: bool, capsule: object) -> np.ndarray:
    if tensor.device_type not in _HOST_DEVICES:
        raise BufferError(f"it is on a device of DLPack type {tensor.device_type}")
    name = _NAMES.get((tensor.code, tensor.bits), f"{_KINDS.get(tensor.code)}{tensor.bits}")
    if not (name in _NAMES.values() or hasattr(np, name)) or tensor.lanes != 1:
        raise BufferError(f"its elements have DLPack type code {tensor.code} and {tensor.bits} bits")
    dtype, shape = numpy_dtype(name), tuple(tensor.shape[: tensor.ndim])
    if not math.prod(shape):
        return np.empty(shape, dtype)
    if not tensor.data:
        raise BufferError("it has no storage")
    start = (tensor.data + tensor.byte_offset, read_only)
    interface = {"version": 3, "typestr": f"|V{dtype.itemsize}", "data": start, "shape": shape}
    if tensor.strides:
        interface["strides"] = tuple(step * dtype.itemsize for step in tensor.strides[: tensor.ndim])
    # The capsule is left unconsumed, so it frees the exporter's memory when the last view goes.
    return np.asarray(SimpleNamespace(__array_interface__=interface, capsule=capsule)).view(dtype)


def _export(array: Any) -> tuple[np.ndarray, bool | None]:
    """An array's memory by DLPack, and whether that is a copy: None if the old protocol could not say."""
    try:
        capsule = array.__dlpack__(max_version=(1, 0))
    except TypeError:
        capsule = array.__dlpack__()
    if _is_capsule(capsule, b"dltensor"):
        return _view(_Tensor.from_address(_pointer(capsule, b"dltensor")), False, capsule), None
    if not _is_capsule(capsule, b"dltensor_versioned"):
        raise BufferError(f"__dlpack__ returned {capsule!r}")
    managed = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
    if managed.major != 1:
        raise BufferError(f"it speaks DLPack {managed.major}")
    return _view(managed.tensor, bool(managed.flags & _READ_ONLY), capsule), bool(managed.flags & _COPIED)


def _differ(first: np.ndarray, second: np.ndarray) -> bool:
    """Two exports that are alive together have one address, unless each is a copy."""
    return first.size > 0 and first.ctypes.data != second.ctypes.data


def _through_dlpack(array: Any, write: bool) -> tuple[np.ndarray, bool]:
    if getattr(array, "requires_grad", False) or not getattr(array, "stop_gradient", True):
        array = array.detach()  # shares the memory; torch and Paddle refuse to export a trainable tensor
    if hasattr(array, "is_neg") and array.is_neg():
        raise BufferError("it is a lazily negated view, and its export would lose the sign")
    view, copied = _export(array)
    if type(array).__module__.partition(".")[0] in _IMMUTABLE:
        view.flags.writeable = False
    if write and copied is None:
        copied = _differ(view, _export(array)[0])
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
