"""Asks Linux for huge pages behind large state, as NumPy does for its own arrays.

A lazy step visits scattered rows, and with small pages spends most of its time translating their addresses.
"""

from __future__ import annotations

import ctypes
import mmap

import torch

from stepfuse.runtime import disk

_SMALLEST = 32 << 20  # bytes; from here on, malloc gives each array a mapping of its own


def advise_huge(tensor: torch.Tensor) -> torch.Tensor:
    """Marks a dense tensor that has not been written yet, and returns it. The system may decline."""
    if tensor.is_cpu and tensor.nbytes >= _SMALLEST and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
    return tensor


def zeros_like(layout: torch.Tensor, device: str, directory: str | None) -> torch.Tensor:
    """Zeros with a dense tensor's shape, strides and type. With a directory, they live in a file there."""
    if directory is None or not layout.numel():
        return advise_huge(torch.empty_like(layout, device=device)).zero_()
    storage = torch.frombuffer(disk.zeros(layout.nbytes, directory), dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=layout.dtype, device="cpu").set_(storage, 0, layout.shape, layout.stride())
