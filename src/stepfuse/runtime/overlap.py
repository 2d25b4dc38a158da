"""Finds buffers that share memory, since kernels that write them in parallel would race."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from stepfuse.backends.work import Buffer
from stepfuse.lang.dtypes import ITEMSIZE


@functools.lru_cache(maxsize=4096)
def _reach(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int]:
    if 0 in shape:
        return 0, 0
    steps = [(size - 1) * stride for size, stride in zip(shape, strides)]
    return sum(step for step in steps if step < 0), sum(step for step in steps if step > 0) + 1


def span(buffer: Buffer) -> tuple[int, int]:
    """The first byte of a buffer and the one past its last. Each device has a range of its own."""
    low, high = _reach(buffer.shape, buffer.strides)
    base = buffer.address + ((zlib.crc32(buffer.device.encode()) % 61) << 57)
    return base + low * ITEMSIZE[buffer.dtype], base + high * ITEMSIZE[buffer.dtype]


def _outline(buffer: Buffer) -> np.ndarray:
    """An array with the buffer's addresses, for NumPy to reason about. It is never read."""
    size = ITEMSIZE[buffer.dtype]
    interface = {"version": 3, "typestr": f"<i{size}", "data": (buffer.address, True), "shape": buffer.shape}
    return np.asarray(
        SimpleNamespace(__array_interface__={**interface, "strides": tuple(s * size for s in buffer.strides)})
    )


def share_memory(a: Buffer, b: Buffer) -> bool:
    """Whether any byte is in both. Interleaved views, such as two columns of a matrix, share none."""
    (a_low, a_high), (b_low, b_high) = span(a), span(b)
    if a.device != b.device or max(a_low, b_low) >= min(a_high, b_high):
        return False
    return bool(np.shares_memory(_outline(a), _outline(b)))


@functools.lru_cache(maxsize=4096)
def _repeats(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    axes = sorted((abs(stride), size) for size, stride in zip(shape, strides) if size > 1)
    covered = 1
    for stride, size in axes if 0 not in shape else ():
        if stride < covered:
            return True
        covered += (size - 1) * stride
    return False


def require_distinct_elements(buffer: Buffer, name: str) -> None:
    """Refuses a destination whose elements may lie on one another, as an expanded tensor's do."""
    if _repeats(buffer.shape, buffer.strides):
        raise ValueError(
            f"{name} has shape {buffer.shape} and strides {buffer.strides}, so its elements overlap in "
            "memory "
            "and cannot be updated in place. Make a contiguous copy of it."
        )


class Footprint:
    """The memory that some named buffers cover. Raises ValueError if two of them share any."""

    def __init__(self, buffers: Sequence[tuple[str, Buffer]]) -> None:
        filled = [(span(buffer), name, buffer) for name, buffer in buffers if 0 not in buffer.shape]
        filled.sort(key=lambda item: item[0])
        self._buffers = [(name, buffer) for _, name, buffer in filled]
        spans = np.array([(-1, -1), *(item[0] for item in filled)], np.int64)
        self._starts, self._ends = spans[:, 0].copy(), spans[:, 1].copy()
        self._reaches = np.maximum.accumulate(self._ends)
        for index in np.flatnonzero(self._starts[1:] < self._reaches[:-1]).tolist():
            self.require_clear(*self._buffers[index], before=index + 1)

    def require_clear(self, name: str, buffer: Buffer, before: int | None = None) -> None:
        """Raises ValueError if the buffer shares memory with the footprint."""
        low, high = span(buffer)
        for index in np.flatnonzero((self._starts[:before] < high) & (self._ends[:before] > low)):
            other_name, other = self._buffers[index - 1]
            if share_memory(buffer, other):
                raise ValueError(
                    f"{other_name} and {name} share memory, so the result would depend on which is written "
                    "first. List each tensor once, or give one of them a copy."
                )

    def require_apart(self, other: Footprint) -> None:
        """Raises ValueError if the two footprints share memory."""
        for index in np.flatnonzero(self.touches(other._starts[1:], other._ends[1:])):
            self.require_clear(*other._buffers[index])

    def touches(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """For each span, whether it may share memory with the footprint."""
        before = np.searchsorted(self._starts, ends) - 1
        return (self._reaches[before] > starts) & (ends > starts)
