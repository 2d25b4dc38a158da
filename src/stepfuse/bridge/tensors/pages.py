"""The pages behind tensors: huge ones for large state, those of files, and freed ones.

A lazy step visits scattered rows, and with small pages spends most of its time translating their addresses.
And a temporary is new memory at each step, whose faults take a sixth of the time with huge pages.
"""

import ctypes
import functools
import mmap
import sys

import torch

from stepfuse.runtime import disk

OFF_HEAP = 32 << 20  # bytes; from here on, malloc gives each array a mapping of its own
_MOST_FREED = 8 << 20
TEMPORARY = 1 << 20  # smaller ones lie side by side on the heap, where they can share a huge page
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_trim = getattr(_LIBC, "malloc_trim", None)


def advise_huge(tensor: torch.Tensor, smallest: int = OFF_HEAP) -> torch.Tensor:
    """Marks a dense tensor that has not been written yet, and returns it. The system may decline."""
    if tensor.nbytes >= smallest and tensor.is_cpu and _LIBC and hasattr(mmap, "MADV_HUGEPAGE"):
        before = tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() - before), ctypes.c_size_t(tensor.nbytes + before)
        _LIBC.madvise(start, length, mmap.MADV_HUGEPAGE)
    return tensor


def zeroed(blank: torch.Tensor, directory: str | None) -> torch.Tensor:
    """Fills a new, dense tensor. With a directory, a tensor like it in a file there takes its place."""
    if directory is None or not blank.numel():
        return advise_huge(blank).zero_()
    storage = torch.frombuffer(disk.zeros(blank.nbytes, directory), dtype=torch.uint8).untyped_storage()
    # `torch.save` asks each storage for its length just before it reads it, and says nothing else as it goes.
    vars(storage)["nbytes"] = functools.partial(disk.announce_reading, storage.data_ptr(), blank.nbytes)
    return torch.empty(0, dtype=blank.dtype, device="cpu").set_(storage, 0, blank.shape, blank.stride())


def return_freed() -> None:
    """Gives the heap's holes back to the system.

    Small, lasting allocations split the place of each freed tensor, so glibc cannot use it for the next.
    """
    if _trim is not None:
        _trim(0)


class HeapLimit:
    """Keeps freed tensors from raising the peak. It trims only near it, since new pages are slow to get."""

    def __init__(self, holes: int) -> None:
        self._holes = holes  # how many may stay resident, to be used again
        self._needed = 0  # the most that was resident with no holes in the heap
        self._freed = 0

    def note_freed(self, length: int) -> None:
        self._freed += length
        if self._freed < _MOST_FREED or _trim is None:
            return
        if disk.resident_bytes() + self._freed > self._needed:
            return_freed()
            self._needed = max(self._needed, disk.resident_bytes() + (1 + self._holes) * self._freed)
        self._freed = 0
