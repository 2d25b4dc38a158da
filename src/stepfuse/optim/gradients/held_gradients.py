"""Gradients that have left their device during backward, and wait in host memory or on disk for the step."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from stepfuse.bridge.tensors import pages
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.runtime import disk, offload
from stepfuse.runtime.adapter import CopyStream


class _Arrival(NamedTuple):
    """A piece of a gradient that is on its way to a staging buffer."""

    stream: CopyStream
    ticket: object
    moves: list[tuple[Tensor, Tensor, Tensor]]  # the held part, the staged one, and the device's own
    address: int  # of the held array
    span: tuple[float, float]  # the fraction of that
    adds: bool


class HeldGradients:
    """Sums that have the gradients' own type and layout, and so the bits that `.grad` would have had."""

    def __init__(self, directory: str | None) -> None:
        self._directory = directory
        self._arrays: dict[int, Tensor] = {}  # by the parameters' ids; they are used again in every step
        self._filled: set[int] = set()
        self._streams: dict[str, CopyStream] = {}
        self._staging: list[Tensor] = []
        self._arrival: _Arrival | None = None

    def __bool__(self) -> bool:
        return bool(self._filled)

    def _array_for(self, param: Tensor, grad: Tensor) -> Tensor:
        held = self._arrays.get(id(param))
        if held is not None and (self.has(param) or (held.shape, held.dtype) == (grad.shape, grad.dtype)):
            return held
        held = self._arrays[id(param)] = pages.zeroed(torch.empty_like(grad, device="cpu"), self._directory)
        return held

    def add(self, param: Tensor, grad: Tensor) -> None:
        """Starts moving a gradient out. Its last piece travels while the caller goes on."""
        held, adds = self._array_for(param, grad), self.has(param)
        order = sorted(range(held.ndim), key=lambda axis: -held.stride()[axis])
        target, source = held.permute(order), grad.detach().permute(order)
        device = str(grad.device)
        if device not in self._streams:
            self._streams[device] = TORCH.copy_stream(device)
        stream, size = self._streams[device], held.numel()
        for start in range(0, size, offload.BUCKET):
            stop = min(start + offload.BUCKET, size)
            buffer = self._next_buffer(stream, (stop - start) * held.element_size()).view(held.dtype)
            moves = []
            for own, remote in zip(*(offload.views(array, start, stop) for array in (target, source))):
                staged, buffer = buffer[: own.numel()], buffer[own.numel() :]
                moves.append((own, staged.reshape(own.shape), remote))
            ticket = stream.send([(staged, remote) for _, staged, remote in moves])
            self._land()
            self._arrival = _Arrival(
                stream, ticket, moves, held.data_ptr(), (start / size, stop / size), adds
            )
        self._filled.add(id(param))

    def _next_buffer(self, stream: CopyStream, length: int) -> Tensor:
        """Bytes that the piece in flight does not use."""
        if len(self._staging) < 2 or len(self._staging[0]) < length:
            self._staging = [*self._staging[-1:], stream.host_array(length, "int8")]
        else:
            self._staging.reverse()
        return self._staging[-1][:length]

    def _land(self) -> None:
        arrival, self._arrival = self._arrival, None
        if arrival is None:
            return
        arrival.stream.wait(arrival.ticket)
        disk.fetch(arrival.address, *arrival.span, write=True)
        for own, staged, _ in arrival.moves:
            if arrival.adds:
                own.add_(staged)
            else:
                own.copy_(staged)
        disk.release(arrival.address)

    def get(self, param: Tensor) -> Tensor | None:
        """The sum since the last `clear`."""
        self._land()
        return self._arrays[id(param)] if self.has(param) else None

    def has(self, param: Tensor) -> bool:
        return id(param) in self._filled

    def clear(self) -> None:
        self._land()
        self._filled.clear()
