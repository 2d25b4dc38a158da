"""`assign_add` on integers. Kernels compute in floats, which would round them, so the array library adds."""

from __future__ import annotations

import math
import re
from numbers import Integral
from typing import Any

import numpy as np

from stepfuse.bridge import adapter_for
from stepfuse.bridge.arrays import NUMPY
from stepfuse.bridge.foreign import as_numpy

# As each library prints them: int32, torch.uint8, paddle.int64, Int32.
_INTEGER = re.compile(r"(?:\w+\.)?(u?int(?:8|16|32|64))")


def _integer_type(array: Any) -> str | None:
    found = _INTEGER.fullmatch(str(getattr(array, "dtype", "")).lower())
    return None if found is None else found[1]


def holds_integers(array: Any) -> bool:
    """Whether this is an array of signed or unsigned integers."""
    return _integer_type(array) is not None


def _addend(value: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    """The value as an int or an array, if it can be added exactly to data of this type and shape."""
    if holds_integers(value) and math.prod(value.shape) == 1:
        is_tensor = adapter_for([value]) is not NUMPY
        value = (value if is_tensor else as_numpy(value, "value", write=False)).item()
    if isinstance(value, Integral):
        limits = np.iinfo(dtype)
        if not limits.min <= int(value) <= limits.max:
            raise ValueError(f"value={value} does not fit in data's dtype, {dtype}. Give data a wider type.")
        return int(value)
    if _integer_type(value) != dtype:
        given = f"has dtype {value.dtype}" if hasattr(value, "dtype") else f"is {value!r}"
        raise TypeError(f"value {given}, but data has dtype {dtype}. Give an int, or an array of {dtype}.")
    if any(size not in (1, full) for size, full in zip(reversed(value.shape), reversed(shape))):
        raise ValueError(
            f"value has shape {tuple(value.shape)}, which does not broadcast to data's {shape}. Reshape it."
        )
    return value


def add_in_place(data: Any, value: Any) -> Any:
    """`data += value`, which wraps on overflow. Returns `data`."""
    addend = _addend(value, str(_integer_type(data)), tuple(data.shape))
    adapter = adapter_for([data])
    if adapter is NUMPY:
        target: Any = as_numpy(data, "data", write=True)
        if not target.flags.writeable:
            raise ValueError("data is read-only, so it cannot be updated in place. Give a writable array.")
        strides = target.strides
    else:
        target, strides = data, data.stride()
    if 0 not in target.shape and any(size > 1 and not stride for size, stride in zip(target.shape, strides)):
        raise ValueError("data's elements overlap in memory. Make a contiguous copy of it.")
    if not isinstance(addend, int) and (adapter is NUMPY or adapter_for([addend]) is NUMPY):
        addend = adapter.xp.asarray(as_numpy(addend, "value", write=False).copy())
    target[...] = target + addend  # the sum comes first, since `value` may be a view of `data`
    adapter.mark_written([data])
    return data
