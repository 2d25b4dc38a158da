"""`in_backward=True` with `offload`: gradients leave their device, and wait on the host or on disk.

Their sums have the gradients' own type and layout, and so the bits that `.grad` would have had.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from stepfuse.bridge.tensors import pages, private, shards
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.bridge.tensors.stand_in import Gradient
from stepfuse.interrupts import uninterrupted
from stepfuse.optim.gradients.consumer import Bucket, GradientConsumer, unshared
from stepfuse.runtime import disk, offload
from stepfuse.runtime.double_buffer import DoubleBuffer, pairs, views

if TYPE_CHECKING:
    from stepfuse.optim.core.base import FusedOptimizer


class HeldGradient(Gradient):
    """An operator gets a copy on the gradient's own device, so its result is the ordinary one."""

    host: Tensor

    def become(self, plain: Tensor) -> None:
        self.plain = plain
        del self.host

    def arrays(self, on_host: bool) -> tuple[Tensor, dict[str, Tensor]]:
        self.consumer.land()
        return self.host, {}

    def read(self) -> Tensor:
        self.consumer.land()
        values = self.blank().copy_(self.host)
        disk.release(self.host.data_ptr())
        return values

    def write(self, values: Tensor, is_exact: bool) -> None:
        self.consumer.send(values, self.host, adds=False)

    def add(self, other: Tensor) -> None:
        self.consumer.send(other, self.host, adds=True)
        if private.backward_pass() < 0:  # the caller may go on to write it
            self.consumer.land()

    def zero(self) -> None:
        self.write(torch.zeros((), dtype=self.dtype, device="cpu").expand(self.shape), is_exact=True)


class _Arrival(NamedTuple):
    """A piece of a gradient that is on its way to a staging buffer."""

    side: int
    moves: list[tuple[Tensor, Tensor, Tensor]]  # the held part, the staged one, and the device's own
    address: int  # of the held array
    span: tuple[float, float]  # the fraction of that
    adds: bool


class Holder(GradientConsumer):
    """Moves each bucket out while backward goes on."""

    kind = HeldGradient

    def __init__(self, optimizer: FusedOptimizer) -> None:
        super().__init__(optimizer)
        self._arrays: dict[int, Tensor] = {}  # by the parameters' ids; they are used again in every step
        self._buffer, self._sides = DoubleBuffer(TORCH), itertools.cycle((0, 1))
        self._arrival: _Arrival | None = None

    def wants(self, param: Tensor) -> bool:
        return super().wants(param) and not shards.is_distributed(param)

    def consume(self, optimizer: FusedOptimizer, bucket: Bucket) -> None:
        place: Any = optimizer._keywords.step_options.offload
        for param, gradient in unshared(bucket):
            gradient.host = self._array_for(param, gradient.plain, place.directory).detach()
            self.send(gradient.plain, gradient.host, adds=False)
            gradient.plain = None

    def _array_for(self, param: Tensor, grad: Tensor, directory: str | None) -> Tensor:
        """The parameter's last array, unless someone has kept the gradient that is in it."""
        held = self._arrays.get(id(param))
        is_alike = held is not None and (held.shape, held.dtype) == (grad.shape, grad.dtype)
        if not is_alike or any(private.is_shared([self._arrays[id(param)]])):
            self._arrays[id(param)] = pages.zeroed(torch.empty_like(grad, device="cpu"), directory)
        return self._arrays[id(param)]

    def send(self, grad: Tensor, held: Tensor, adds: bool) -> None:
        """Starts moving a gradient out. Its last piece travels while the caller goes on."""
        disk.require_own([held.data_ptr()])
        order = sorted(range(held.ndim), key=lambda axis: -held.stride()[axis])
        target, source = held.permute(order), grad.permute(order)
        size = held.numel()
        with self._lock, uninterrupted, private.outside_inference_mode():
            for start in range(0, size, offload.BUCKET):
                stop, side = min(start + offload.BUCKET, size), next(self._sides)
                length = (stop - start) * held.element_size()
                vector = self._buffer.vector(side, "gradient", length, "int8", str(grad.device))
                staged = pairs(vector[:length].view(held.dtype), source, start, stop)
                self._buffer.send(side, staged, to_host=True)
                self.land()
                moves = [(own, *pair) for own, pair in zip(views(target, start, stop), staged)]
                self._arrival = _Arrival(side, moves, held.data_ptr(), (start / size, stop / size), adds)

    def land(self) -> None:
        """Finishes the piece in flight."""
        if self._arrival is None:
            return
        with self._lock, uninterrupted:
            arrival, self._arrival = self._arrival, None
            self._buffer.wait(arrival.side)
            disk.fetch(arrival.address, *arrival.span, write=True)
            for own, staged, _ in arrival.moves:
                if arrival.adds:
                    own.add_(staged)
                else:
                    own.copy_(staged)
            disk.release(arrival.address)
