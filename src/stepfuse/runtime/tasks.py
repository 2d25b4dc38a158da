"""Checked memory, and one tensor's part in running a program."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stepfuse import backends
from stepfuse.backends.geometry import row_major
from stepfuse.backends.work import Access, Layout, Library
from stepfuse.compiler.program import Program
from stepfuse.ir.extents import ARRAY, TENSOR, Shape, size_along
from stepfuse.ir.graph import Size, Slot

# Each process group across which a tensor is cut, with the axis, counted from the end.
Cuts = tuple[tuple[Any, int], ...]
INDICES = "<indices>"  # the name of a task's buffer of named rows


def chunk(length: int, rank: int, size: int) -> range:
    """One rank's part of an axis, as `torch.chunk` cuts it."""
    most = -(-length // size)
    return range(min(rank * most, length), min((rank + 1) * most, length))


class Shard(NamedTuple):
    """Where a local buffer lies in a tensor that is spread over processes."""

    cuts: Cuts
    shape: Shape  # of the whole tensor
    origin: int  # the index, in the whole, of the first local element

    @property
    def whole_rows(self) -> bool:
        """Whether it is cut along the first of several axes only."""
        return len(self.shape) > 1 and all(axis == -len(self.shape) for _, axis in self.cuts)


class Buffer(NamedTuple):
    """Checked memory. Complex arrays appear as real ones with a last dimension of 2."""

    address: int  # where no kernel can run, only a number that tells whether buffers overlap
    dtype: str
    shape: Shape
    strides: Shape  # in elements
    device: str
    array: Any = None  # the same memory as an array; dropped from buffers that outlive a step
    shard: Shard | None = None
    access: Access = Access.DENSE

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Rows(NamedTuple):
    """The rows that a sparse gradient names."""

    indices: Buffer  # int64, ascending and distinct, over the first `dims` dimensions flattened
    dims: int
    lazy: bool  # visit these rows only; otherwise visit all, with a zero gradient elsewhere

    def written_out(self, library: Library, shape: Shape, values: Buffer) -> Any:
        """The dense array that has these rows, and zeros elsewhere."""
        dense = library.zeros(
            (math.prod(shape[: self.dims]), *shape[self.dims :]), values.dtype, values.device
        )
        dense[self.indices.array] = values.array
        return dense.reshape(shape)


class Entry(NamedTuple):
    """A task, as the executor takes it. It holds no arrays, so it serves for as long as their layout does."""

    kind: tuple[Program, str, str, Cuts]  # with the back end and the device: what a batch has in common
    layout: Layout
    order: tuple[int, ...]  # the axes from slowest to fastest, as the layout has them
    names: tuple[str | None, ...]  # of the buffers behind the program's slots, and then of the indices
    constants: tuple[float, ...]
    position: int
    whole: Shape  # the shape of all ranks' parts together
    shaped: Mapping[Slot, Shape]  # likewise, for each piece of shaped state


@dataclass
class Task:
    """One tensor's share of a program. Buffers broadcast to its shape."""

    shape: Shape
    buffers: dict[str, Buffer]  # by slot name; the first sets the order in which elements are visited
    constants: Mapping[Any, float] = field(default_factory=dict)
    group: int = 0  # which row of arguments it reads
    rows: Rows | None = None
    shard: Shard | None = None
    position: int = 0  # its place among the terms of a sum over the step

    def __post_init__(self) -> None:
        if self.rows is not None:
            self.buffers[INDICES] = self.rows.indices

    def _order(self, program: Program) -> tuple[int, ...]:
        """As in memory, unless named rows, the program or other ranks rely on the logical order."""
        order, lead = list(range(len(self.shape))), next(iter(self.buffers.values()))
        fixed = self.rows is not None or program.needs_logical_order or (program.axes and self.shard)
        if not fixed and len(lead.shape) == len(order):
            long = [axis for axis in order if lead.shape[axis] > 1]
            for place, axis in zip(
                long, sorted(long, key=lambda axis: -abs(lead.strides[axis]) or -math.inf)
            ):
                order[place] = axis
        return tuple(order)

    def _layout(self, program: Program, order: tuple[int, ...]) -> Layout:
        shape = tuple([self.shape[axis] for axis in order])
        layout = Layout(shape, (), (), self.group)
        if self.rows is not None:
            indices, dims, lazy = self.rows
            layout = layout._replace(named_dims=dims, named_count=indices.size, lazy=lazy)
        strides: list[Shape] = []
        for slot in program.slots:
            buffer = self.buffers[slot.name]
            if slot.per_block == 1:
                layout = layout._replace(blocks_by_row=len(buffer.shape) > 1)
            if slot.per_block or slot.extent in (TENSOR, ARRAY) or buffer.access == Access.SCATTERED:
                strides.append(())
            elif buffer.access == Access.REMOTE:
                strides.append(row_major(shape))
            else:
                own = [0 if size == 1 else stride for size, stride in zip(buffer.shape, buffer.strides)]
                ndim = len(shape if buffer.access == Access.GATHERED else layout.visited)
                own = [0] * (ndim - len(own)) + own
                strides.append(tuple(own if self.rows else [own[axis] for axis in order]))
        access = tuple([self.buffers[slot.name].access for slot in program.slots])
        return layout._replace(strides=tuple(strides), access=access)

    def _place(self, program: Program, library: Library, differentiable: bool) -> tuple[str, str]:
        """The back end and the device."""
        buffers = [self.buffers[slot.name] for slot in program.slots]
        remote = any(buffer.access == Access.REMOTE for buffer in buffers)
        lead = next(iter(self.buffers.values()))
        device = "cpu" if remote or lead.access == Access.REMOTE else lead.device
        backend = "eager" if differentiable else backends.choose(device, library)
        if backend == "eager":
            return backend, device
        # Kernels follow raw pointers, so memory on another device would crash them.
        for name, buffer in self.buffers.items():
            if buffer.device != device and buffer.access != Access.REMOTE:
                raise ValueError(f"{name} is on {buffer.device}, but is needed on {device}. Move it there.")
        return "offload" if remote else backend, device

    def entry(self, program: Program, library: Library, differentiable: bool = False) -> Entry:
        order = self._order(program)
        if program.axes and order != tuple(range(len(order))):
            program = program.permuted(order)
        layout = self._layout(program, order)
        whole = self.shard.shape if self.shard else layout.visited if layout.lazy else self.shape
        constants = [
            size_along(name.axes, whole) if isinstance(name, Size) else self.constants[name]
            for name in program.constants
        ]
        names = (*(slot.name for slot in program.slots), INDICES if self.rows else None)
        kind = (
            program,
            *self._place(program, library, differentiable),
            self.shard.cuts if self.shard else (),
        )
        own = {slot: self.buffers[slot.name] for slot in program.slots if slot.extent == ARRAY}
        shaped = {slot: (buffer.shard or buffer).shape for slot, buffer in own.items()}
        return Entry(kind, layout, order, names, tuple(constants), self.position, whole, shaped)
