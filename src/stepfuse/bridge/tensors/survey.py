"""Takes the address and a fingerprint of many tensors at once.

Reading a tensor's attributes from Python costs more than updating a small tensor does. So a native loop reads
them through torch's stable C functions (`aoti_torch_get_*`). Two facts have no such function: where a Python
tensor keeps its C++ object, and where that keeps its dispatch keys, which hold the negative bit and mark
wrapper subclasses. Both are found by probing sample tensors. If that fails, the Python loop is used.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any

import numpy as np
import torch

from stepfuse.backends.llvm.jit import address_of
from stepfuse.backends.llvm.native import Native, call, peek, peek32, poke, prefetch, stack
from stepfuse.bridge.tensors import shards
from stepfuse.runtime.adapter import ABSENT, IRREGULAR, fingerprint

_GETTERS = ("data_ptr", "storage_size", "storage_offset", "dtype", "device_index", "dim", "sizes", "strides")
# The words of the record that the native loop is given; the getters come first.
_DATA, _STORAGE_SIZE, _STORAGE_OFFSET, _DTYPE, _DEVICE_INDEX, _DIM, _SIZES, _STRIDES = range(8)
_GET_ITEM, _IS_SUBTYPE, _NONE, _TENSOR, _TYPE_AT, _IMPL_AT, _KEYS_AT, _ODD_KEYS, _DENSE_KEY = range(8, 17)
_MOST_IMPL_BYTES = 256  # the search for the keys, which end the C++ object, stops here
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
    """Fills `out` for a Python list, and returns how many items it left as irregular."""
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
        poke(out, 2 * index, 0)
        impl = _impl(api, item)
        keys = peek(impl + peek(api, _KEYS_AT), 0) if impl else 0
        if keys & peek(api, _DENSE_KEY) and not keys & peek(api, _ODD_KEYS):
            found = _read(api, item + peek(api, _IMPL_AT), keys, out + 16 * index, result)
        poke(out, 2 * index + 1, found)
        irregular += found == IRREGULAR
    return irregular


ROUTINES = Native(_mix, _read, _impl, _scan, hold_gil=True)


def _find_offset(samples: list[tuple[int, int]], size: int) -> int:
    """The first offset at which each (address, word) sample holds its word."""
    offsets = range(0, size - 7, 8)
    return next(o for o in offsets if all(ctypes.c_uint64.from_address(a + o).value == w for a, w in samples))


def _key_bits(*names: str) -> int:
    keys = torch._C.DispatchKeySet
    return functools.reduce(
        int.__or__, (keys(getattr(torch._C.DispatchKey, name)).raw_repr() for name in names)
    )


@functools.cache
def _native_record() -> np.ndarray | None:
    if sys.implementation.name != "cpython" or not getattr(sys, "_is_gil_enabled", lambda: True)():
        return None
    try:
        library = ctypes.CDLL(torch._C.__file__)
        getters = [address_of(getattr(library, f"aoti_torch_get_{name}")) for name in _GETTERS]
        plain = torch.ones(2, device="cpu")
        samples = [plain, plain._neg_view(), torch.empty(2, device="meta"), torch.nn.Parameter(plain)]
        keys = [(t._cdata, torch._C._dispatch_keys(t).raw_repr()) for t in samples]
        offsets = [
            _find_offset([(id(t), id(type(t))) for t in samples], object.__basicsize__),
            _find_offset([(id(t), t._cdata) for t in samples], torch._C.TensorBase.__basicsize__),
            _find_offset(keys, _MOST_IMPL_BYTES),
        ]
        usual = _key_bits("CPU", "CUDA", "AutogradCPU", "ADInplaceOrView", "AutocastCPU", "AutocastCUDA")
        dense = _key_bits("CPU") & _key_bits("CUDA")
    except (AttributeError, OSError, RuntimeError, StopIteration, TypeError):
        return None
    python = [address_of(ctypes.pythonapi.PyList_GetItem), address_of(ctypes.pythonapi.PyType_IsSubtype)]
    return np.array([*getters, *python, id(None), id(torch.Tensor), *offsets, ~usual, dense], np.int64)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor is ordinary strided memory. Its negative or conjugate bit may be set."""
    return (
        tensor.layout is torch.strided
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor())
        and not torch._is_functional_tensor(tensor)
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def _inspect(value: Any) -> tuple[int, int]:
    if not isinstance(value, torch.Tensor):
        return 0, ABSENT if value is None else IRREGULAR
    tensor, spread = shards.local(value), shards.signature(value)
    if not is_plain(tensor) or tensor.is_neg() or tensor.is_conj():
        return 0, IRREGULAR
    address, storage = tensor.data_ptr(), (tensor.untyped_storage().nbytes(), tensor.storage_offset())
    return address, fingerprint((tensor.dtype, tensor.device, tensor.shape, tensor.stride(), storage, spread))


def is_native() -> bool:
    """Whether the native loop is in use."""
    return _native_record() is not None


def survey(values: list[Any]) -> np.ndarray:
    """Each object's address and fingerprint."""
    record = _native_record()
    if record is None:
        return np.array([_inspect(value) for value in values], np.int64).reshape(-1, 2)
    found = np.empty((len(values), 2), np.int64)
    if ROUTINES[_scan](record.ctypes.data, id(values), len(values), found.ctypes.data):
        for index in np.flatnonzero(found[:, 1] == IRREGULAR).tolist():
            found[index] = _inspect(values[index])
    return found
