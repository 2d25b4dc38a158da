"""Checked memory, and one tensor's part in running a program."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from stepfuse.backends.geometry import row_major
from stepfuse.backends.work import Access, Layout, Library
from stepfuse.compiler.program import Program
from stepfuse.ir.extents import ARRAY, TENSOR, Shape, shape_at, size_along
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
        rows = math.prod(shape[: self.dims])
        dense = library.zeros((rows, *shape[self.dims :]), values.dtype, values.device)
        dense[self.indices.array] = values.array
        return dense.reshape(shape)


class Task:
    """A program on one tensor. All but its `buffers` depends on their layouts alone, and so may be kept.

    Args:
        shape: The tensor's. Buffers broadcast to it.
        buffers: By slot name. The first sets the order in which elements are visited.
        group: Which row of arguments it reads.
        position: Its place among the terms of a sum over the step.

    Attributes:
        order: The axes from slowest to fastest, as the `layout` has them.
        names: Of the buffers behind the program's slots, and then of the indices.
        whole: The shape of all ranks' parts together.
        kind: What the tasks of a batch have in common.
    """

    def __init__(
        self,
        program: Program,
        shape: Shape,
        buffers: Mapping[str, Buffer],
        constants: Mapping[Any, float] = {},
        *,
        group: int = 0,
        rows: Rows | None = None,
        shard: Shard | None = None,
        position: int = 0,
        differentiable: bool = False,
    ) -> None:
        self.buffers = {**buffers, INDICES: rows.indices} if rows else dict(buffers)
        self.group, self.position, self.differentiable = group, position, differentiable
        lead, order = next(iter(buffers.values())), list(range(len(shape)))
        # Elements go as they lie in memory, unless named rows, the program or other ranks forbid that.
        is_fixed = rows or program.needs_logical_order or (program.axes and shard)
        if not is_fixed and len(lead.shape) == len(shape):
            long = [axis for axis in order if lead.shape[axis] > 1]
            by_stride = sorted(long, key=lambda axis: -abs(lead.strides[axis]) or -math.inf)
            for place, axis in zip(long, by_stride):
                order[place] = axis
        self.order = tuple(order)
        self.program = program.permuted(self.order) if program.axes and order != sorted(order) else program
        self.layout = self._layout(tuple([shape[axis] for axis in order]), rows)
        self.names = (*(slot.name for slot in self.program.slots), INDICES if rows else None)
        self.whole = shard.shape if shard else self.layout.visited if self.layout.lazy else shape
        self.constants = [
            size_along(name.axes, self.whole) if isinstance(name, Size) else constants[name]
            for name in self.program.constants
        ]
        self.is_remote = Access.REMOTE in self.layout.access
        self.device = "cpu" if self.is_remote or lead.access == Access.REMOTE else lead.device
        self.devices = {b.device: name for name, b in self.buffers.items() if b.access != Access.REMOTE}
        self.cuts = shard.cuts if shard else ()
        self.kind = (self.program, self.device, self.cuts, self.is_remote, differentiable)

    def _layout(self, shape: Shape, rows: Rows | None) -> Layout:
        layout = Layout(shape, (), ())
        if rows is not None:
            layout = layout._replace(named_dims=rows.dims, named_count=rows.indices.size, lazy=rows.lazy)
        strides: list[Shape] = []
        for slot in self.program.slots:
            buffer = self.buffers[slot.name]
            assert buffer.dtype == slot.dtype, f"A kernel would take {buffer.dtype} for {slot}"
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
                strides.append(tuple(own if rows else [own[axis] for axis in self.order]))
        access = tuple([self.buffers[slot.name].access for slot in self.program.slots])
        return layout._replace(strides=tuple(strides), access=access)

    def whole_shape(self, slot: Slot) -> Shape:
        """The shape of all ranks' parts of one slot together."""
        if slot.extent == ARRAY:
            buffer = self.buffers[slot.name]
            return (buffer.shard or buffer).shape
        return shape_at(slot.extent, self.whole)

    def drop_arrays(self) -> None:
        """Readies it to be kept between steps. Holding arrays would keep replaced tensors in memory."""
        self.buffers = {name: buffer._replace(array=None) for name, buffer in self.buffers.items()}
