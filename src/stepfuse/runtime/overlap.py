"""Finds buffers that share memory, since kernels that write them in parallel would race."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from stepfuse.ir.dtypes import ITEMSIZE
from stepfuse.ir.extents import Shape
from stepfuse.runtime.tasks import Buffer

_outline = attrgetter("dtype", "shape", "strides")


@functools.lru_cache(maxsize=4096)
def _reach(dtype: str, shape: Shape, strides: Shape) -> tuple[int, int]:
    """The bytes from a buffer's first element to its last, relative to its address."""
    steps = [(size - 1) * stride * ITEMSIZE[dtype] for size, stride in zip(shape, strides)]
    return sum(step for step in steps if step < 0), sum(step for step in steps if step > 0) + ITEMSIZE[dtype]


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


class Use(NamedTuple):
    """A buffer that a run reads or writes."""

    name: Any
    buffer: Buffer
    place: int  # of its address, among a run's
    is_written: bool


class Footprint:
    """The memory of some uses, and of those in an `earlier` footprint, wherever their arrays move."""

    def __init__(self, uses: Iterable[Use], earlier: Footprint | None = None) -> None:
        self._uses: list[Use] = [use for use in uses if 0 not in use.buffer.shape]
        rows = [(place, *_reach(b.dtype, b.shape, b.strides)) for _, b, place, _ in self._uses]
        self._table: np.ndarray = np.array(rows, np.int64).reshape(-1, 3).T.copy()
        if earlier is not None:
            self._uses, self._table = earlier._uses + self._uses, np.hstack([earlier._table, self._table])
        self._clear_for: bytes | None = None  # the addresses that passed the last check

    def endangered(self, addresses: np.ndarray) -> dict[Any, Any]:
        """For each buffer that is read from written memory, one that writes it.

        Raises ValueError if two written buffers share any.
        """
        if addresses.tobytes() == self._clear_for:
            return {}
        bounds = addresses[self._table[0]] + self._table[1:]
        bounds.sort()  # spans lie apart just if their starts and ends, each in order, take turns
        found = self._search(addresses) if len((bounds[0, 1:] < bounds[1, :-1]).nonzero()[0]) else {}
        self._clear_for = None if found else addresses.tobytes()
        return found

    def _search(self, addresses: np.ndarray) -> dict[Any, Any]:
        """Looks closely at each pair whose spans meet."""
        bounds = addresses[self._table[0]] + self._table[1:]
        order = np.argsort(bounds[0], kind="stable")
        starts, ends = bounds[:, order]
        stops, found = starts.searchsorted(ends), {}  # the spans that start inside each one stop here
        writes = np.array([use.is_written for use in self._uses])
        for rank in np.flatnonzero(stops > np.arange(1, len(stops) + 1)).tolist():
            one, others = self._uses[order[rank]], order[rank + 1 : stops[rank]]
            for other in map(self._uses.__getitem__, others[writes[others] | one.is_written].tolist()):
                a, b, distance = one.buffer, other.buffer, int(addresses[other.place] - addresses[one.place])
                if a.device == b.device and _share_memory(_outline(a), _outline(b), distance):
                    if one.is_written and other.is_written:
                        raise shared_memory_error(one.name, other.name)
                    reader, writer = (other, one) if one.is_written else (one, other)
                    found[reader.name] = writer.name
        return found
