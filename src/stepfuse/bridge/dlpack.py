"""Reads a DLPack capsule as a NumPy array.

`np.from_dlpack` will not do: it knows no bfloat16, and before NumPy 2.1 its result is always read-only.
"""

from __future__ import annotations

import ctypes
import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from stepfuse.ir.dtypes import numpy_dtype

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


class Export(NamedTuple):
    """An exporter's memory, and whether that is a copy: None if the old protocol could not say."""

    view: np.ndarray
    copied: bool | None


def _dtype(tensor: _Tensor) -> np.dtype:
    name = _NAMES.get((tensor.code, tensor.bits), f"{_KINDS.get(tensor.code)}{tensor.bits}")
    if not (name in _NAMES.values() or hasattr(np, name)) or tensor.lanes != 1:
        raise BufferError(f"its elements have DLPack type code {tensor.code} and {tensor.bits} bits")
    return numpy_dtype(name)


def _view(tensor: _Tensor, read_only: bool, capsule: object) -> np.ndarray:
    if tensor.device_type not in _HOST_DEVICES:
        raise BufferError(f"it is on a device of DLPack type {tensor.device_type}")
    dtype, shape = _dtype(tensor), tuple(tensor.shape[: tensor.ndim])
    if not math.prod(shape):
        return np.empty(shape, dtype)
    if not tensor.data:
        raise BufferError("it has no storage")
    strides = (
        tuple(step * dtype.itemsize for step in tensor.strides[: tensor.ndim]) if tensor.strides else None
    )
    interface = {
        "version": 3,
        "typestr": f"|V{dtype.itemsize}",
        "data": (tensor.data + tensor.byte_offset, read_only),
        "shape": shape,
        "strides": strides,
    }
    # The capsule is left unconsumed, so it frees the exporter's memory when the last view goes.
    return np.asarray(SimpleNamespace(__array_interface__=interface, capsule=capsule)).view(dtype)


def export(array: Any) -> Export:
    """Raises BufferError, or whatever the exporter does, if the array is not plain host memory."""
    try:
        capsule = array.__dlpack__(max_version=(1, 0))
    except TypeError:
        capsule = array.__dlpack__()
    if _is_capsule(capsule, b"dltensor"):
        return Export(_view(_Tensor.from_address(_pointer(capsule, b"dltensor")), False, capsule), None)
    if not _is_capsule(capsule, b"dltensor_versioned"):
        raise BufferError(f"__dlpack__ returned {capsule!r}")
    managed = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
    if managed.major != 1:
        raise BufferError(f"it speaks DLPack {managed.major}")
    view = _view(managed.tensor, bool(managed.flags & _READ_ONLY), capsule)
    return Export(view, bool(managed.flags & _COPIED))
