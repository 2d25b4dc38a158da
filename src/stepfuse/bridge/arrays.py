"""The adapter for NumPy arrays, and for any CPU array that can be seen as one."""

import contextlib
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from stepfuse.backends.work import Location, Queue, Threads
from stepfuse.bridge.foreign import as_numpy, mark_written
from stepfuse.compiler.storage import Format
from stepfuse.ir.dtypes import compute_dtype, kernel_dtype, numpy_dtype
from stepfuse.ir.extents import ELEMENT
from stepfuse.ir.graph import Slot
from stepfuse.ir.interpreter import NumpyArrays
from stepfuse.runtime import disk
from stepfuse.runtime.adapter import ABSENT, IRREGULAR, Adapter, fingerprint
from stepfuse.runtime.tasks import Buffer

_COMPLEX: dict[str, np.dtype] = {"float32": np.dtype(np.complex64), "float64": np.dtype(np.complex128)}


def _as_real(array: np.ndarray) -> np.ndarray:
    if array.dtype not in _COMPLEX.values():
        return array
    real = array.real
    return np.lib.stride_tricks.as_strided(real, (*array.shape, 2), (*array.strides, real.itemsize))


def sparse_pair(grad: Any, name: str) -> tuple[Any, Any] | None:
    """The two arrays of a gradient given as `(indices, values)` or `{"indices": ..., "values": ...}`."""
    if isinstance(grad, Mapping) and grad.keys() == {"indices", "values"}:
        return grad["indices"], grad["values"]
    if not isinstance(grad, (tuple, Mapping)):
        return None
    if isinstance(grad, Mapping) or len(grad) != 2:
        raise TypeError(
            f"{name} is a {type(grad).__name__} of {len(grad)}. Give an array, or (indices, values)."
        )
    return grad[0], grad[1]


def row_indices(indices: Any, name: str) -> np.ndarray:
    """The row numbers of a sparse pair, as int64 of shape [1, n]."""
    rows = np.asarray(indices) if isinstance(indices, (list, range)) else as_numpy(indices, name, write=False)
    rows = rows[0] if rows.ndim == 2 and len(rows) == 1 else rows  # as torch's sparse tensors hold them
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise TypeError(
            f"{name} has indices of {rows.dtype} and shape {rows.shape}. Give a vector of integers."
        )
    return rows.astype(np.int64)[None]


class HostQueue:
    """Implements `backends.work.Queue` for Triton's interpreter, where all work is done at once."""

    device = "cpu"
    stream = 0
    capturing = False

    def locate(self, array: np.ndarray) -> Location:
        return Location(array.ctypes.data, array.dtype.name, "cpu")

    def upload(self, target: np.ndarray, words: np.ndarray) -> None:
        target[:] = words


class NumpyAdapter(NumpyArrays, Adapter):
    __hash__ = object.__hash__
    mark_written = staticmethod(mark_written)

    def threads(self) -> Threads:
        limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        if limit.isdecimal() and int(limit) > 0:
            return Threads(int(limit))
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return Threads(cores or 1)

    def empty(self, count: int, dtype: str, device: str) -> tuple[Any, int]:
        array = np.empty(count, numpy_dtype(dtype))
        return array, array.ctypes.data

    def recording(self, enabled: bool) -> Any:
        return np.errstate(all="ignore")

    def queue(self, device: str) -> contextlib.AbstractContextManager[Queue]:
        return contextlib.nullcontext(HostQueue())

    def capturing(self) -> bool:
        return False

    def describe(self, array: Any, name: str, write: bool = True) -> Buffer:
        view = as_numpy(array, name, write)
        if isinstance(view, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array, and kernels cannot see its mask. Give a plain array.")
        if write and not view.flags.writeable:
            raise ValueError(f"{name} is read-only, so it cannot be updated in place. Give a writable array.")
        view = _as_real(view.view(np.ndarray))
        if not kernel_dtype(view.dtype):
            raise TypeError(
                f"{name} has dtype {view.dtype}. Convert it to a native float type, such as float32."
            )
        if any(stride % view.itemsize for stride in view.strides):
            if write:
                raise ValueError(
                    f"{name} has strides {view.strides} that cut its elements. Give a copy of it."
                )
            view = view.copy()
        strides = tuple(stride // view.itemsize for stride in view.strides)
        return Buffer(view.ctypes.data, kernel_dtype(view.dtype), view.shape, strides, "cpu", view)

    def _fingerprint(self, value: Any) -> tuple[int, int]:
        if value is None:
            return 0, ABSENT
        try:
            view = as_numpy(value, "", write=True)
        except (TypeError, ValueError):  # `describe` explains, if the value turns out to matter
            return 0, IRREGULAR
        layout = (type(view), view.dtype, view.shape, view.strides, view.flags.writeable)
        return view.ctypes.data, fingerprint(layout)

    def fingerprints(self, arrays: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        found = np.array([self._fingerprint(array) for array in arrays], np.int64).reshape(-1, 2)
        return found[:, 0], found[:, 1]

    def number(self, name: str, value: Any) -> tuple[Any, bool]:
        view = as_numpy(value, name, write=False)
        if view.size != 1 or not (view.dtype.kind in "biuf" or kernel_dtype(view.dtype)):
            raise ValueError(f"{name} has shape {view.shape} and dtype {view.dtype}. Give one real number.")
        return float(view.reshape(())), True

    def allocate(
        self, param: Any, form: Format, slot: Slot, device: str, directory: str | None = None
    ) -> Any:
        if directory is not None:
            model = self.allocate(param, form, slot, device)  # its pages are never touched
            if not (model.ndim and model.size):
                return model
            memory: Any = disk.zeros(model.nbytes, directory)
            return np.ndarray(model.shape, model.dtype, memory, strides=model.strides)
        view = as_numpy(param, "param", write=False)
        if slot.extent != ELEMENT or slot.per_block:
            return self.zeros(form.shape(slot, view.shape), slot.dtype, device)
        if view.dtype.kind == "c" and slot.dtype not in _COMPLEX:
            raise ValueError(f"Complex parameters cannot have {slot.dtype} state. Use state_dtype=None.")
        dtype = _COMPLEX[slot.dtype] if view.dtype.kind == "c" else numpy_dtype(slot.dtype)
        return np.zeros_like(view, dtype, order="C" if slot.dtype == "int8" else "K", subok=False)

    def empty_like(self, array: Any, dtype: str) -> Any:
        return np.empty_like(array, numpy_dtype(dtype))

    def sparse_parts(self, grad: Any, name: str) -> tuple[Any, Any, tuple[int, ...] | None] | None:
        pair = sparse_pair(grad, name)
        return None if pair is None else (row_indices(pair[0], name), pair[1], None)

    def merge_rows(self, indices: Any, values: Any) -> tuple[Any, Any]:
        distinct, owners = np.unique(indices, return_inverse=True)
        width = math.prod(values.shape[1:])
        sums = np.zeros((len(distinct), *values.shape[1:]), compute_dtype(kernel_dtype(values.dtype)))
        # `add.at` adds in the order given, and is fast only along one dimension.
        places = owners.reshape(-1, 1) * width + np.arange(width)
        with np.errstate(all="ignore"):
            np.add.at(sums.reshape(-1), places.reshape(-1), values.astype(sums.dtype, copy=False).reshape(-1))
        return distinct, sums


NUMPY = NumpyAdapter()
