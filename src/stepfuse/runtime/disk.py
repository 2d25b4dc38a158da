"""Arrays that live in files, for `offload="disk"`.

Each is a shared mapping of a file that has no name, so the system frees it with the process, however that
ends. Kernels use it as any other memory. A step reads its pages ahead a bucket at a time, and then drops them
from the process, which loses nothing: the file has them.
"""

import ctypes
import functools
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from stepfuse import forks

# Linux's numbers for these kinds of advice. An older kernel ignores all but the first, and is only slower.
_DONT_NEED, _HUGE_PAGES, _PAGE_OUT, _POPULATE_READ, _POPULATE_WRITE = 4, 14, 21, 22, 23
_IN_MEMORY = {0x01021994: "tmpfs", 0x858458F6: "ramfs", 0x958458F6: "hugetlbfs"}  # by statfs's type


class _Mapping(NamedTuple):
    length: int
    owner: int  # the id of the process that made it


_mappings: dict[int, _Mapping] = {}  # by address


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    pointer, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.restype, libc.mmap.argtypes = pointer, [pointer, size, number, number, number, ctypes.c_long]
    libc.munmap.argtypes, libc.madvise.argtypes = [pointer, size], [pointer, size, number]
    return libc


def check_directory(directory: Any) -> None:
    """Refuses a place in which no file can be made, or whose files are memory."""
    if not isinstance(directory, (str, os.PathLike)):
        raise ValueError(
            f"offload='disk' needs offload_dir, which is {directory!r}. Give a directory's path."
        )
    if sys.platform != "linux":
        raise ValueError(f"offload='disk' needs Linux, and this is {sys.platform}. Use offload='cpu'.")
    try:
        tempfile.TemporaryFile(dir=os.fspath(directory)).close()
    except OSError as error:
        raise ValueError(
            f"offload_dir={directory!r} cannot hold files ({error.strerror}). Give a directory that exists "
            "and can be written."
        ) from None
    facts = (ctypes.c_uint32 * 64)()  # larger than `struct statfs`, which starts with the type
    if _libc().statfs(os.fsencode(directory), facts) == 0 and facts[0] in _IN_MEMORY:
        raise ValueError(
            f"offload_dir={directory!r} is on {_IN_MEMORY[facts[0]]}, which keeps its files in memory. "
            "Give a directory on a disk, or use offload='cpu'."
        )


def zeros(length: int, directory: str) -> ctypes.Array[ctypes.c_char]:
    """Some bytes in a new file. Their space is reserved, since a write to a full disk would be fatal."""
    try:
        with tempfile.TemporaryFile(dir=directory) as file:
            os.posix_fallocate(file.fileno(), 0, length)
            # Python's own mmap would hold a descriptor for each array, and a large model has thousands.
            access = mmap.PROT_READ | mmap.PROT_WRITE
            address = _libc().mmap(None, length, access, mmap.MAP_SHARED, file.fileno(), 0)
            if address == ctypes.c_void_p(-1).value:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    except OSError as error:
        raise OSError(
            error.errno,
            f"offload_dir={directory!r} cannot take {length} more bytes ({error.strerror}). No weight has "
            "changed. Free some space there, or give another directory.",
        ) from None
    memory = (ctypes.c_char * length).from_address(address)
    _mappings[address] = _Mapping(length, os.getpid())
    _advise(address, _HUGE_PAGES, 0.0, 1.0)  # where the file system has them, they are far cheaper to map
    weakref.finalize(memory, _unmap, address).atexit = False
    return memory


_unmapping = forks.Lock()  # advice must never reach an address that has been given to something else


def _unmap(address: int) -> None:
    with _unmapping:
        _libc().munmap(address, _mappings.pop(address).length)


def holds(address: int) -> bool:
    """Whether one of these arrays starts here."""
    return address in _mappings


def require_own(addresses: Iterable[int]) -> None:
    """Refuses the arrays that a forked child shares with its parent."""
    if any(_mappings[address].owner != os.getpid() for address in filter(holds, addresses)):
        raise RuntimeError(
            "With offload='disk', this forked process shares its state's files with its parent, and a step "
            "would change both. Make a new optimizer here, and load this one's state_dict()."
        )


def _advise(address: int, advice: int, start: float, stop: float) -> None:
    with _unmapping:
        if address in _mappings:
            length = _mappings[address].length
            first = int(start * length) // mmap.PAGESIZE * mmap.PAGESIZE
            _libc().madvise(address + first, int(stop * length) - first, advice)


def fetch(address: int, start: float, stop: float, write: bool) -> None:
    """Brings in a fraction of an array in one call, which is several times faster than a fault a page."""
    _advise(address, _POPULATE_WRITE if write else _POPULATE_READ, start, stop)


def release(address: int, start: float = 0.0, stop: float = 1.0) -> None:
    """Drops a fraction of an array from the process's memory. Any other address is left alone."""
    _advise(address, _DONT_NEED, start, stop)


def release_all() -> None:
    for address in list(_mappings):
        release(address)


def evict(address: int, length: int) -> None:
    """Tells the system that some memory has been read for the last time, as a mapped checkpoint's has."""
    skipped = -address % mmap.PAGESIZE
    if length > skipped + mmap.PAGESIZE:
        _libc().madvise(address + skipped, (length - skipped) // mmap.PAGESIZE * mmap.PAGESIZE, _PAGE_OUT)


def resident_bytes() -> int:
    """The process's memory, or 0 where Linux will not say."""
    try:
        with open("/proc/self/statm", "rb") as file:
            return int(file.read().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0


_last_announced = 0


def announce_reading(address: int, length: int) -> int:
    """Gives `length` back. It drops the array announced before, so a reader of many holds one at a time."""
    global _last_announced
    if address != _last_announced:
        release(_last_announced)
    _last_announced = address
    return length
