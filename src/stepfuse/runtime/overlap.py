"""Finds buffers that share memory, since kernels that write them in parallel would race."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from stepfuse.ir.dtypes import ITEMSIZE
from stepfuse.ir.extents import Shape
from stepfuse.runtime.tasks import Buffer


def _ghost(address: int, dtype: str, shape: Shape, strides: Shape) -> np.ndarray:
    """An array for NumPy to reason about. It is never read."""
    size = ITEMSIZE[dtype]
    interface = {"version": 3, "typestr": f"<i{size}", "data": (address, True), "shape": shape}
    interface["strides"] = tuple(stride * size for stride in strides)
    return np.asarray(SimpleNamespace(__array_interface__=interface))


@functools.lru_cache(maxsize=4096)
def _share_memory(first: tuple[Any, ...], second: tuple[Any, ...], distance: int) -> bool:
    """Whether any byte is in both. Interleaved views, such as two columns of a matrix, share none."""
    return bool(np.shares_memory(_ghost(2**48, *first), _ghost(2**48 + distance, *second)))


def require_distinct_elements(buffer: Buffer, name: str) -> None:
    """Refuses a destination whose elements may lie on one another, as an expanded tensor's do."""
    covered = 1
    for stride, size in sorted(zip(map(abs, buffer.strides), buffer.shape)):
        if size > 1 and stride < covered and 0 not in buffer.shape:
            raise ValueError(
                f"{name} has shape {buffer.shape} and strides {buffer.strides}, so its elements overlap in "
                "memory and cannot be updated in place. Make a contiguous copy of it."
            )
        covered += (size - 1) * stride


def shared_memory_error(first: str, second: str) -> ValueError:
    return ValueError(
        f"{first} and {second} share memory, so the result would depend on which is written first. "
        "List each tensor once, or give one of them a copy."
    )


@functools.lru_cache(maxsize=4096)
def _reach(dtype: str, shape: Shape, strides: Shape) -> tuple[int, int]:
    """The bytes from a buffer's first element to its last, relative to its address."""
    steps = [(size - 1) * stride * ITEMSIZE[dtype] for size, stride in zip(shape, strides)]
    return sum(step for step in steps if step < 0), sum(step for step in steps if step > 0) + ITEMSIZE[dtype]


class Use:
    """A buffer that a run reads or writes. It holds no array."""

    def __init__(self, name: Any, buffer: Buffer, is_written: bool) -> None:
        self.name, self.is_written, self.device = name, is_written, buffer.device
        self.outline = (buffer.dtype, buffer.shape, buffer.strides)
        self.low, self.high = (0, 0) if 0 in buffer.shape else _reach(*self.outline)


class Footprint:
    """The memory of some uses, each with its place among a run's addresses, and of an `earlier` footprint."""

    def __init__(self, uses: Sequence[tuple[Use, int]], earlier: Footprint | None = None) -> None:
        self._uses: list[Use] = [use for use, _ in uses if use.high]
        rows = [(place, use.low, use.high, use.is_written) for use, place in uses if use.high]
        self._table: np.ndarray = np.fromiter(itertools.chain.from_iterable(rows), np.int64).reshape(-1, 4).T
        if earlier is not None:
            self._uses, self._table = earlier._uses + self._uses, np.hstack([earlier._table, self._table])
        self._written, self._read = (self._table[:3].compress(self._table[3] == kind, 1) for kind in (1, 0))
        self._sorted_for: bytes | None = None  # the addresses that the last checks were made at
        self._clear_for: bytes | None = None

    def endangered(self, addresses: np.ndarray) -> dict[Any, Any]:
        """For each buffer that is read from written memory, one that writes it.

        Raises ValueError if two written buffers share any.
        """
        if addresses.tobytes() == self._clear_for:
            return {}
        bases = addresses[self._written[0]]
        if bases.tobytes() != self._sorted_for:  # mostly only gradients have moved
            self._starts, ends = np.sort(bases + self._written[1:])
            self._reaches = np.concatenate([[-1], ends])  # of the spans before each, if all lie apart
            self._sorted_for, self._are_apart = bases.tobytes(), (self._reaches[:-1] <= self._starts).all()
        starts, ends = addresses[self._read[0]] + self._read[1:]
        meeting = (self._reaches[self._starts.searchsorted(ends)] > starts).nonzero()[0]
        found = {} if self._are_apart and not len(meeting) else self._search(addresses)
        self._clear_for = None if found else addresses.tobytes()
        return found

    def _search(self, addresses: np.ndarray) -> dict[Any, Any]:
        """Looks closely at each pair whose spans meet."""
        places, lows, highs, writes = self._table
        bases, found = addresses[places], {}
        order = np.argsort(bases + lows, kind="stable")
        stops = (bases + lows)[order].searchsorted((bases + highs)[order])  # of the spans that start in each
        for rank in np.flatnonzero(stops > np.arange(1, len(stops) + 1)).tolist():
            one, others = self._uses[order[rank]], order[rank + 1 : stops[rank]]
            for index in others if one.is_written else others[writes[others] == 1]:
                other, distance = self._uses[index], int(bases[index] - bases[order[rank]])
                if one.device == other.device and _share_memory(one.outline, other.outline, distance):
                    if one.is_written and other.is_written:
                        raise shared_memory_error(one.name, other.name)
                    reader, writer = (other, one) if one.is_written else (one, other)
                    found[reader.name] = writer.name
        return found
