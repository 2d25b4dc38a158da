"""Describes, allocates and marks torch tensors for the runtime."""

import functools
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from stepfuse import forks
from stepfuse.backends.llvm.jit import address_of
from stepfuse.backends.work import Threads
from stepfuse.bridge.arrays import NUMPY, row_indices, sparse_pair
from stepfuse.bridge.tensors import fingerprints, pages, private, queues, shards
from stepfuse.bridge.tensors.stand_in import StandIn
from stepfuse.compiler.storage import Format, Scalar, Shaped
from stepfuse.ir.dtypes import ITEMSIZE
from stepfuse.ir.extents import ELEMENT
from stepfuse.ir.graph import Slot
from stepfuse.runtime.adapter import CopyStream
from stepfuse.runtime.tasks import Buffer
from stepfuse.step.tables import HashedTable

_NAMES = {getattr(torch, name): name for name in ITEMSIZE}
_COMPLEX = {"float16": torch.complex32, "float32": torch.complex64, "float64": torch.complex128}
_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu", "xla", "hpu")
_UNCHANGED = nullcontext()
_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


@functools.cache
def _threads(limit: int, process: int) -> Threads:
    """Kernels use the OpenMP runtime that torch loaded, since a second pool would fight it for the cores."""
    library = private.native_library()
    found = [getattr(library, name, None) for name in ("GOMP_parallel", "omp_get_thread_num")]
    if None in found or forks.is_child() or not torch.backends.openmp.is_available():
        return Threads(limit)
    return Threads(limit, *map(address_of, found))


_threads_lent = ContextVar("threads_lent", default=0)


@contextmanager
def _undisturbed(recording: bool) -> Iterator[None]:
    """Lifts autocast, since a rule's library calls choose their own types.

    In a forked child it keeps torch's own operators on one thread, as they must be. Kernels get the rest.
    """
    with ExitStack() as undo, torch.set_grad_enabled(recording):
        for device in filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES):
            undo.callback(torch.set_autocast_enabled, device, True)
            torch.set_autocast_enabled(device, False)
        if forks.is_child():
            before = torch.get_num_threads()
            undo.callback(_threads_lent.reset, _threads_lent.set(_threads_lent.get() or before))
            undo.callback(torch.set_num_threads, before)
            torch.set_num_threads(1)
        yield


def _borrow(array: Any, name: str, write: bool) -> torch.Tensor:
    """Another library's CPU array as a tensor."""
    buffer = NUMPY.describe(array, name, write)
    view = buffer.array
    if not view.flags.writeable or min(view.strides, default=0) < 0:
        if write:
            raise ValueError(f"{name} has negative strides, which torch lacks. Use arrays of one library.")
        view = view.copy()
    return torch.from_numpy(view.view(f"i{view.itemsize}")).view(getattr(torch, buffer.dtype))


class TorchAdapter:
    """Implements `runtime.adapter.Adapter`."""

    xp: Any = torch
    erf = staticmethod(torch.erf)
    fingerprints = staticmethod(fingerprints.take)
    aligned = staticmethod(shards.aligned)
    all_reduce = staticmethod(shards.all_reduce)
    all_to_all = staticmethod(shards.all_to_all)
    queue = staticmethod(queues.TorchQueue)
    capturing = staticmethod(queues.capturing)

    def threads(self) -> Threads:
        return _threads(_threads_lent.get() or torch.get_num_threads(), os.getpid())

    def recording(self, enabled: bool) -> AbstractContextManager[Any]:
        if any(map(torch.is_autocast_enabled, _AUTOCAST_DEVICES)) or forks.is_child():
            return _undisturbed(enabled)
        return _UNCHANGED if torch.is_grad_enabled() == enabled else torch.set_grad_enabled(enabled)

    def empty(self, count: int, dtype: str, device: str) -> tuple[torch.Tensor, int]:
        if torch.is_inference_mode_enabled():  # later steps may write it, in any mode
            with torch.inference_mode(False):
                return self.empty(count, dtype, device)
        vector = torch.empty(count, dtype=getattr(torch, dtype), device=device)
        return vector, vector.data_ptr() if vector.is_cpu or vector.is_cuda else 0  # only kernels use it

    def zeros(self, shape: tuple[int, ...], dtype: str, device: str) -> torch.Tensor:
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=device)

    def arange(self, count: int, device: str) -> torch.Tensor:
        return torch.arange(count, device=device)

    def convert(self, value: Any, dtype: str, device: str) -> torch.Tensor:
        if isinstance(value, torch.Tensor):
            if dtype == "float64" and not (value.is_cpu or value.is_cuda):
                value = value.to(device)  # first, since that device may have no float64
            elif value.dtype is torch.float64:
                value = value.to(getattr(torch, dtype))
            return value.to(device, getattr(torch, dtype), copy=True)
        if isinstance(value, np.ndarray) and dtype == "int64" and device.startswith("cuda"):
            return queues.integers(value, device)
        if isinstance(value, np.ndarray):
            return torch.tensor(value, dtype=getattr(torch, dtype), device=device)
        return torch.full((), value, dtype=getattr(torch, dtype), device=device)

    def reinterpret(self, array: torch.Tensor, dtype: str) -> torch.Tensor:
        return array.view(getattr(torch, dtype))

    def wide_device(self, device: str) -> str:
        return device if device.startswith(("cuda", "meta")) else "cpu"

    def device_for_sums(self, params: Sequence[Any]) -> str:
        if not torch.cuda.is_initialized():
            return "cpu"
        found = next((param.device for param in params if getattr(param, "is_cuda", False)), None)
        if found is None:  # ZeRO may leave a rank no parameter at all
            return "cpu" if params else f"cuda:{torch.cuda.current_device()}"
        return str(found)

    def world_size(self, group: Any) -> int:
        return torch.distributed.get_world_size(group)

    def rank(self, group: Any) -> int:
        return torch.distributed.get_rank(group)

    def describe(self, array: Any, name: str, write: bool = True) -> Buffer:
        tensor = shards.local(array) if isinstance(array, torch.Tensor) else _borrow(array, name, write)
        if isinstance(tensor, StandIn):
            tensor = tensor.gradient.ordinary() if write else tensor.gradient.values()
        if not private.is_plain(tensor):
            raise TypeError(
                f"{name} ({type(tensor).__name__}, {tensor.layout}, on {tensor.device}) has no plain memory "
                "for a kernel to use. Give a dense tensor with real storage."
            )
        shape, strides = tensor.shape, tensor.stride()
        end = tensor.storage_offset() + sum((size - 1) * stride for size, stride in zip(shape, strides)) + 1
        held = tensor.untyped_storage().nbytes()
        if 0 not in shape and (end * tensor.element_size() > held or not fingerprints.address(tensor)):
            raise ValueError(
                f"{name} has shape {tuple(shape)}, but its storage holds {held} bytes. "
                "Restore the storage before the step."
            )
        if tensor.is_neg() or tensor.is_conj():
            if write:
                raise ValueError(
                    f"{name} is a lazily negated or conjugated view, which cannot be updated in place. "
                    "Call resolve_neg() and resolve_conj() on it first."
                )
            tensor = tensor.resolve_neg().resolve_conj()
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor)
        if tensor.dtype not in _NAMES:
            raise TypeError(
                f"{name} has dtype {tensor.dtype}. Convert it to a float type of 16 bits or more."
            )
        layout = (_NAMES[tensor.dtype], tuple(tensor.shape), tensor.stride(), str(tensor.device))
        return Buffer(fingerprints.address(tensor), *layout, tensor, shards.describe(array, name))

    def number(self, name: str, value: Any) -> tuple[Any, bool]:
        if not isinstance(value, torch.Tensor):
            return NUMPY.number(name, value)
        if value.numel() != 1 or value.is_complex() or value.is_meta:
            raise ValueError(
                f"{name} has shape {tuple(value.shape)} and dtype {value.dtype}. Give one real number."
            )
        value = shards.local(value).detach()
        return (float(value), True) if value.is_cpu else (value.reshape(()), False)

    def allocate(
        self, param: torch.Tensor, form: Format, slot: Slot, device: str, directory: str | None = None
    ) -> torch.Tensor:
        if isinstance(form, Scalar):
            return self.zeros((), slot.dtype, device)
        if isinstance(form, Shaped) and (directory is None or shards.is_distributed(param)):
            return shards.zeros_beside(param, form.own_shape, getattr(torch, slot.dtype), device)
        if param.is_complex() and slot.dtype not in _COMPLEX:
            raise ValueError(f"Complex parameters cannot have {slot.dtype} state. Use state_dtype=None.")
        part = shards.local(param)
        if slot.per_block or slot.extent != ELEMENT:
            shape = form.shape(slot, tuple(part.shape))
            blank = torch.empty(shape, dtype=getattr(torch, slot.dtype), device=device)
        else:
            dtype = _COMPLEX[slot.dtype] if param.is_complex() else getattr(torch, slot.dtype)
            order = torch.contiguous_format if slot.dtype == "int8" else torch.preserve_format
            blank = torch.empty_like(part, dtype=dtype, device=device, memory_format=order)
        zeros = pages.zeroed(blank, directory)
        return shards.cut_like(zeros, param, form.shape(slot, tuple(param.shape)), slot.extent)

    def empty_like(self, array: torch.Tensor, dtype: str) -> torch.Tensor:
        return torch.empty_like(array, dtype=getattr(torch, dtype))

    def sparse_parts(self, grad: Any, name: str) -> tuple[Any, Any, tuple[int, ...] | None] | None:
        if isinstance(grad, torch.Tensor):
            if grad.layout not in _SPARSE_LAYOUTS:
                return None
            grad = grad if grad.is_sparse else grad.to_sparse_coo()
            return grad._indices(), grad._values(), tuple(grad.shape)
        pair = sparse_pair(grad, name)
        if pair is None:
            return None
        indices, values = pair
        rows = row_indices(indices.cpu() if isinstance(indices, torch.Tensor) else indices, name)
        return self.convert(rows, "int64", self.describe(values, name, write=False).device), values, None

    def merge_rows(self, indices: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        ordered, order = torch.sort(indices, stable=True)
        distinct, counts = torch.unique_consecutive(ordered, return_counts=True)
        shape = (len(distinct), *values.shape[1:])
        wide = values.to(torch.promote_types(values.dtype, torch.float32))
        if 0 in shape:
            return distinct, wide.new_zeros(shape)
        rows = wide.reshape(len(indices), math.prod(shape[1:])).contiguous()
        sums = torch.nn.functional.embedding_bag(order, rows, counts.cumsum(0) - counts, mode="sum")
        return distinct, sums.reshape(shape)

    def table(self, param: torch.Tensor) -> HashedTable | None:
        # A pickled weight has only its generations, which release 0.1.0 kept under the second name.
        found = getattr(param, "_stepfuse_table", getattr(param, "_stepfuse_generations", None))
        return HashedTable(found) if isinstance(found, torch.Tensor) else found

    def mark_written(self, arrays: list[Any]) -> None:
        torch.clear_autocast_cache()  # an open autocast block would go on using its casts of the old values
        try:
            torch.autograd.graph.increment_version(arrays)
        except RuntimeError:  # some belong to another library
            torch.autograd.graph.increment_version([a for a in arrays if isinstance(a, torch.Tensor)])

    def copy_stream(self, device: str) -> CopyStream:
        return queues.CudaCopyStream(device) if device.startswith("cuda") else CopyStream(self)


TORCH = TorchAdapter()
