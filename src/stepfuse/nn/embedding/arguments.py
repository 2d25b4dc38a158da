"""Checks what callers give a table, before any of it is written or reaches native code."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import numpy as np
import torch

from stepfuse.bridge.tensors.private import is_plain

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint32, torch.uint16, torch.uint8)


def whole_number(name: str, value: Any, low: int, high: int = 2**31 - 1) -> int:
    """An integer argument in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name}={value!r} is not an integer. Give one in [{low}, {high}].")
    if not low <= int(value) <= high:
        raise ValueError(f"{name}={value!r} is out of range. Give an integer in [{low}, {high}].")
    return int(value)


def _tensor(name: str, value: Any, dtype: torch.dtype | None, remedy: str) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        tensor = value
    else:
        try:
            given = value.copy() if isinstance(value, np.ndarray) else value  # torch lacks negative strides
            tensor = torch.as_tensor(given, dtype=dtype, device="cpu")
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise TypeError(f"{name} ({type(value).__name__}) cannot be read: {error}. {remedy}") from None
    if not is_plain(tensor):
        raise TypeError(
            f"{name} ({type(tensor).__name__}, {tensor.layout}, on {tensor.device}) is not a dense tensor "
            f"with real storage. {remedy}"
        )
    return tensor.detach().resolve_neg()


def flat_keys(keys: Any, name: str = "keys") -> tuple[np.ndarray, tuple[int, ...]]:
    """A private copy of the keys as one run of int64 on the host, and their shape."""
    remedy = "Give integers in [-2**63, 2**63), such as an int64 tensor."
    tensor = _tensor(name, keys, None, remedy)
    if tensor.dtype not in _INTEGERS and (isinstance(keys, torch.Tensor) or tensor.numel()):
        raise TypeError(f"{name} has dtype {tensor.dtype}. {remedy}")
    copy = tensor.to("cpu", torch.int64, copy=True, memory_format=torch.contiguous_format)
    return copy.numpy().reshape(-1), tuple(tensor.shape)


def flat_rows(name: str, values: Any, shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
    """Values for keys of `shape`, as a matrix with the width, dtype and device of `like`."""
    wanted = (*shape, like.shape[1])
    remedy = f"Give real numbers of shape {wanted}, one row for each key."
    tensor = _tensor(name, values, like.dtype, remedy)
    if tensor.is_complex():
        raise TypeError(f"{name} has dtype {tensor.dtype}. {remedy}")
    if tensor.shape != wanted:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}. {remedy}")
    return tensor.to(like.device, like.dtype).reshape(-1, like.shape[1])
