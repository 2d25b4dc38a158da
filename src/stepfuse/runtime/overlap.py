"""Finds buffers that share memory, since kernels that write them in parallel would race."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from stepfuse.ir.dtypes import ITEMSIZE
from stepfuse.runtime.tasks import Buffer


@functools.lru_cache(maxsize=4096)
def _reach(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int]:
    if 0 in shape:
        return 0, 0
    steps = [(size - 1) * stride for size, stride in zip(shape, strides)]
    return sum(step for step in steps if step < 0), sum(step for step in steps if step > 0) + 1


def _outline(buffer: Buffer) -> np.ndarray:
    """An array with the buffer's addresses, for NumPy to reason about. It is never read."""
    size = ITEMSIZE[buffer.dtype]
    interface = {"version": 3, "typestr": f"<i{size}", "data": (buffer.address, True), "shape": buffer.shape}
    return np.asarray(
        SimpleNamespace(__array_interface__={**interface, "strides": tuple(s * size for s in buffer.strides)})
    )


def _share_memory(a: Buffer, b: Buffer) -> bool:
    """Whether any byte is in both. Interleaved views, such as two columns of a matrix, share none."""
    return a.device == b.device and bool(np.shares_memory(_outline(a), _outline(b)))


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


# Something that names a buffer, the buffer, and the place of its latest address in a vector.
Item = tuple[Any, Buffer, int]


class _Spans:
    """The bytes from each buffer's first element to its last, relative to its address."""

    def __init__(self, items: Sequence[Item]) -> None:
        self.items = [item for item in items if 0 not in item[1].shape]
        rows = [(at, ITEMSIZE[b.dtype], *_reach(b.shape, b.strides)) for _, b, at in self.items]
        self.places, sizes, low, high = np.array(rows, np.int64).reshape(-1, 4).T
        self.low, self.high = low * sizes, high * sizes

    def at(self, index: int, addresses: np.ndarray) -> tuple[Any, Buffer]:
        name, buffer, place = self.items[index]
        return name, buffer._replace(address=int(addresses[place]))

    @classmethod
    def joined(cls, parts: Sequence[_Spans]) -> _Spans:
        whole = object.__new__(cls)
        whole.items = [item for part in parts for item in part.items]
        for name in ("places", "low", "high"):
            setattr(whole, name, np.concatenate([getattr(part, name) for part in parts]))
        return whole


class Footprint:
    """The memory that some buffers are written at and others are read from, wherever they move."""

    def __init__(self, written: Sequence[Item], read: Sequence[Item]) -> None:
        self._written, self._read = _Spans(written), _Spans(read)
        self._sorted_for: bytes | None = None  # the addresses that the last checks were made at
        self._clear_for: bytes | None = None

    def __add__(self, other: Footprint) -> Footprint:
        both = Footprint((), ())
        both._written = _Spans.joined([self._written, other._written])
        both._read = _Spans.joined([self._read, other._read])
        return both

    def _sharers(self, buffer: Buffer, addresses: np.ndarray, candidates: np.ndarray) -> list[Any]:
        others = [self._written.at(index, addresses) for index in self._order[candidates].tolist()]
        return [name for name, other in others if _share_memory(buffer, other)]

    def _sort(self, addresses: np.ndarray) -> None:
        spans = self._written
        bases = addresses[spans.places]
        if bases.tobytes() == self._sorted_for:
            return
        self._sorted_for, self._order = None, np.argsort(bases + spans.low, kind="stable")
        self._starts, self._ends = (bases + spans.low)[self._order], (bases + spans.high)[self._order]
        # How far the spans before each one reach.
        self._reaches = np.concatenate([[-1], np.maximum.accumulate(self._ends)])
        for rank in np.flatnonzero(self._starts < self._reaches[:-1]).tolist():
            name, buffer = spans.at(self._order[rank], addresses)
            for other in self._sharers(
                buffer, addresses, np.flatnonzero(self._ends[:rank] > self._starts[rank])
            ):
                raise shared_memory_error(other, name)
        self._sorted_for = bases.tobytes()

    def endangered(self, addresses: np.ndarray) -> dict[Any, Any]:
        """For each buffer that is read from written memory, one that writes it.

        Raises ValueError if two written buffers share any.
        """
        if addresses.tobytes() == self._clear_for:
            return {}
        self._sort(addresses)
        bases = addresses[self._read.places]
        starts, ends = bases + self._read.low, bases + self._read.high
        found = {}
        for index in (self._reaches[self._starts.searchsorted(ends)] > starts).nonzero()[0].tolist():
            name, buffer = self._read.at(index, addresses)
            near = np.flatnonzero((self._starts < ends[index]) & (self._ends > starts[index]))
            for other in self._sharers(buffer, addresses, near):
                found[name] = other
        self._clear_for = None if found else addresses.tobytes()
        return found


def shared_memory_error(first: str, second: str) -> ValueError:
    return ValueError(
        f"{first} and {second} share memory, so the result would depend on which is written first. "
        "List each tensor once, or give one of them a copy."
    )
