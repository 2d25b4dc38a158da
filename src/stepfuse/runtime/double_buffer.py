"""Moves large arrays between their devices and the host a piece at a time, while the host works."""

import math
from collections.abc import Hashable, Iterable
from typing import Any

from stepfuse.runtime.adapter import Adapter, CopyStream

# A piece's place in a host buffer, and the same elements of its own array.
Pair = tuple[Any, Any]


def device_of(array: Any) -> str:
    return str(getattr(array, "device", "cpu"))


def views(array: Any, start: int, stop: int) -> list[Any]:
    """Views that hold the elements from `start` to `stop` in row-major order, whatever the strides."""
    if start >= stop:
        return []
    if stop - start == math.prod(array.shape):
        return [array]
    inner = math.prod(array.shape[1:])
    first, last = -(-start // inner), stop // inner
    if first > last:
        return views(array[last], start - last * inner, stop - last * inner)
    head = views(array[first - 1], start % inner, inner) if start % inner else []
    tail = views(array[last], 0, stop % inner) if stop % inner else []
    return [*head, *([array[first:last]] if last > first else []), *tail]


def pairs(host: Any, array: Any, start: int, stop: int) -> list[Pair]:
    """An array's elements from `start` to `stop`, matched with the front of a vector on the host."""
    found = []
    for view in views(array, start, stop):
        count = math.prod(view.shape)
        found.append((host[:count].reshape(view.shape), view))
        host = host[count:]
    return found


class DoubleBuffer:
    """Two sides, 0 and 1, of host memory. Each device copies to and from them on a stream of its own."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._streams: dict[str, CopyStream] = {}
        self._vectors: dict[Hashable, Any] = {}
        self._tickets: tuple[dict[str, Any], ...] = ({}, {})  # for each side, each device's latest copies

    def _stream(self, device: str) -> CopyStream:
        if device not in self._streams:
            self._streams[device] = self._adapter.copy_stream(device)
        return self._streams[device]

    def vector(self, side: int, name: Hashable, count: int, dtype: str, device: str) -> Any:
        """One of a side's vectors, with room for `count` elements, in memory that suits the device."""
        key = (side, name, dtype, device)
        if key not in self._vectors or len(self._vectors[key]) < count:
            self._vectors[key] = self._stream(device).host_array(count, dtype)
        return self._vectors[key]

    def send(self, side: int, moves: Iterable[Pair], to_host: bool) -> None:
        """Starts some copies. They follow all earlier ones on that side, whichever device makes those."""
        by_device: dict[str, list[Pair]] = {}
        for host, own in moves:
            by_device.setdefault(device_of(own), []).append((host, own) if to_host else (own, host))
        if len(by_device.keys() | self._tickets[side].keys()) > 1:  # a single stream keeps its own order
            self.wait(side)
        for device, copies in by_device.items():
            self._tickets[side][device] = self._stream(device).send(copies)

    def wait(self, side: int) -> None:
        """Returns once the host may read and write that side."""
        while self._tickets[side]:
            device, ticket = self._tickets[side].popitem()
            self._streams[device].wait(ticket)

    def finish(self) -> None:
        """Orders each device's later work after its copies."""
        for stream in self._streams.values():
            stream.finish()
