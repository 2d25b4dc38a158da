"""Takes the address and a fingerprint of many tensors at once.

Reading a tensor's attributes from Python costs more than updating a small tensor does. So a native loop reads
them through torch's stable C functions (`aoti_torch_get_*`). Two facts have no such function: where a Python
tensor keeps its C++ object, and where that keeps its dispatch keys, which hold the negative bit and mark
wrapper subclasses. Both are found by probing sample tensors. If that fails, the Python loop is used.
"""

import ctypes
import functools
import itertools
import sys
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from stepfuse import backends
from stepfuse.backends.llvm.jit import address_of
from stepfuse.backends.llvm.native import Native, call, peek, peek32, poke, prefetch, stack
from stepfuse.bridge.tensors import private, shards
from stepfuse.runtime.adapter import ABSENT, IRREGULAR, fingerprint

_GETTERS = ("data_ptr", "storage_size", "storage_offset", "dtype", "device_index", "dim", "sizes", "strides")
# The words of the record that the native loop is given; the getters come first.
_DATA, _STORAGE_SIZE, _STORAGE_OFFSET, _DTYPE, _DEVICE_INDEX, _DIM, _SIZES, _STRIDES = range(8)
_GET_ITEM, _IS_SUBTYPE, _NONE, _TENSOR, _TYPE_AT, _IMPL_AT, _KEYS_AT, _ODD_KEYS, _DENSE_KEY = range(8, 17)
_AHEAD = 6


def _mix(state: int, word: int) -> int:
    state = (state ^ word) * 0x9E3779B97F4A7C15
    return state ^ (state >> 29)


def _read(api: int, tensor: int, keys: int, out: int, result: int) -> int:
    """The fingerprint of a plain tensor. Its address goes to `out`."""
    failed = call(peek(api, _DATA), tensor, out)
    failed |= call(peek(api, _DTYPE), tensor, result)
    failed |= call(peek(api, _DEVICE_INDEX), tensor, result + 4)
    failed |= call(peek(api, _STORAGE_SIZE), tensor, result + 8)
    failed |= call(peek(api, _STORAGE_OFFSET), tensor, result + 16)
    failed |= call(peek(api, _DIM), tensor, result + 24)
    failed |= call(peek(api, _SIZES), tensor, result + 32)
    failed |= call(peek(api, _STRIDES), tensor, result + 40)
    if failed & 0xFFFFFFFF:
        return IRREGULAR
    state = _mix(_mix(_mix(_mix(0, keys), peek32(result, 0)), peek32(result, 1)), peek(out, 0) == 0)
    for word in range(1, 4):
        state = _mix(state, peek(result, word))
    for axis in range(peek(result, 3)):
        state = _mix(_mix(state, peek(peek(result, 4), axis)), peek(peek(result, 5), axis))
    return state | 4


def _impl(api: int, item: int) -> int:
    """The C++ object behind a Python object, or 0 if that is not a tensor."""
    kind = peek(item + peek(api, _TYPE_AT), 0)
    if kind == peek(api, _TENSOR) or call(peek(api, _IS_SUBTYPE), kind, peek(api, _TENSOR)) & 0xFFFFFFFF:
        return peek(item + peek(api, _IMPL_AT), 0)
    return 0


def _scan(api: int, items: int, count: int, out: int) -> int:
    """Fills `out` with a list's addresses and then its fingerprints. It counts those left as irregular."""
    result = stack(64)
    irregular = 0
    for index in range(count):
        # The loop waits on memory, so it asks early for each object and then for what that points to.
        if index + 2 * _AHEAD < count:
            prefetch(call(peek(api, _GET_ITEM), items, index + 2 * _AHEAD))
            impl = _impl(api, call(peek(api, _GET_ITEM), items, index + _AHEAD))
            for offset in range(0, peek(api, _KEYS_AT) + 64, 64):
                prefetch(impl + offset)
        item = call(peek(api, _GET_ITEM), items, index)
        found = ABSENT if item == peek(api, _NONE) else IRREGULAR
        poke(out, index, 0)
        impl = _impl(api, item)
        keys = peek(impl + peek(api, _KEYS_AT), 0) if impl else 0
        if keys & peek(api, _DENSE_KEY) and not keys & peek(api, _ODD_KEYS):
            found = _read(api, item + peek(api, _IMPL_AT), keys, out + 8 * index, result)
        poke(out, count + index, found)
        irregular += found == IRREGULAR
    return irregular


def _digest(api: int, items: int, count: int) -> int:
    found = stack(16 * count)
    _scan(api, items, count, found)
    state = 0
    for index in range(count):
        item = call(peek(api, _GET_ITEM), items, index)
        if peek(found, count + index) == IRREGULAR and _impl(api, item):
            return 0
        state = _mix(_mix(state, peek(item + peek(api, _TYPE_AT), 0)), peek(found, count + index))
        state = _mix(state, peek(found, index) & 15)
    return state | 1


ROUTINES = Native(_mix, _read, _impl, _scan, _digest, hold_gil=True)


@functools.cache
def _native_record() -> tuple[np.ndarray, int, Any, Any] | None:
    """The record that the native loop reads, its address, and the two loops."""
    if sys.implementation.name != "cpython" or not getattr(sys, "_is_gil_enabled", lambda: True)():
        return None
    try:
        library = private.native_library()
        getters = [address_of(getattr(library, f"aoti_torch_get_{name}")) for name in _GETTERS]
        layout = private.tensor_layout()
        scan = ROUTINES[_scan]
    except (AttributeError, OSError, RuntimeError, StopIteration, TypeError):
        return None
    python = [address_of(ctypes.pythonapi.PyList_GetItem), address_of(ctypes.pythonapi.PyType_IsSubtype)]
    record = np.array([*getters, *python, id(None), id(torch.Tensor), *layout], np.int64)
    return record, record.ctypes.data, scan, ROUTINES[_digest]


_storage_numbers: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
_numbers = itertools.count(1)


def address(tensor: torch.Tensor) -> int:
    """Where a plain tensor begins.

    Where no kernel will run, `data_ptr()` may be a handle, or too large for int64. There each storage is
    given a range of numbers of its own, which serves to tell what overlaps.
    """
    if (tensor.is_cpu or tensor.is_cuda) and backends.forced() != "eager":
        return tensor.data_ptr()
    number = _storage_numbers.setdefault(tensor.untyped_storage(), next(_numbers) % 2**22 + 1)
    return (number << 40) + int(tensor.storage_offset()) * tensor.element_size()


def _inspect(value: Any) -> tuple[int, int]:
    if not isinstance(value, torch.Tensor):
        return 0, ABSENT if value is None else IRREGULAR
    tensor, spread = shards.local(value), shards.signature(value)
    if not private.is_plain(tensor) or tensor.is_neg() or tensor.is_conj():
        return 0, IRREGULAR
    storage = tensor.untyped_storage().nbytes(), tensor.storage_offset()
    layout = tensor.dtype, tensor.device, tensor.shape, tensor.stride(), storage, spread
    return address(tensor), fingerprint(layout)


def is_native() -> bool:
    """Whether the native loop is in use."""
    return _native_record() is not None


def digest(values: list[Any]) -> int:
    """One hash of some objects' types, fingerprints and alignment, or 0 if any is an irregular tensor."""
    native = _native_record()
    if native is not None:
        return native[3](native[1], id(values), len(values))
    found = [_inspect(value) if isinstance(value, torch.Tensor) else (0, ABSENT) for value in values]
    if any(own == IRREGULAR for _, own in found):
        return 0
    return fingerprint((*map(type, values), *[(start & 15, own) for start, own in found]))


def take(values: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Each object's address, and each one's fingerprint."""
    native, count = _native_record(), len(values)
    words = (ctypes.c_int64 * (2 * count))()
    found = np.frombuffer(memoryview(words), np.int64)
    addresses, fingerprints = found[:count], found[count:]
    if native is None:
        fingerprints[:] = IRREGULAR
    elif not native[2](native[1], id(values), count, ctypes.addressof(words)):
        return addresses, fingerprints
    for index in np.flatnonzero(fingerprints == IRREGULAR).tolist():
        addresses[index], fingerprints[index] = _inspect(values[index])
    return addresses, fingerprints
