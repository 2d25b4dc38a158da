"""The one front end for formulas: from an operator and its arrays to a program, and to its launch.

`@kernel` and `pointwise` differ only in what they accept, and in the dtypes that they give.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stepfuse import backends
from stepfuse.backends.work import ALIGNMENT, Access, Layout
from stepfuse.compiler.operands import EXACT_IN_FLOAT32, program_of
from stepfuse.compiler.program import Program
from stepfuse.ir.extents import TENSOR, Shape, extent_within, size_along
from stepfuse.ir.graph import COLUMN, Slot
from stepfuse.lang.formula import Operator
from stepfuse.runtime.adapter import Adapter
from stepfuse.runtime.batches import Launch
from stepfuse.runtime.tasks import Buffer, Task


class Work(NamedTuple):
    """An operator on some arrays, which broadcast to `shape`."""

    operator: Operator
    shape: Shape
    compute: str
    buffers: Sequence[Buffer]  # the inputs, and then the outputs

    @property
    def lead(self) -> Buffer:
        """The array in whose order of memory the elements are visited: the last of full size."""
        return max(reversed(self.buffers), key=lambda buffer: buffer.shape == self.shape)

    def bare(self) -> "Work":
        """The same with no arrays, and of their addresses only the alignment."""
        buffers = [Buffer(b.address % ALIGNMENT, b.dtype, b.shape, b.strides, b.device) for b in self.buffers]
        return self._replace(buffers=tuple(buffers))


def common_shape(shapes: Mapping[str, Shape], broadcast: Callable[..., Any] = np.broadcast_shapes) -> Shape:
    """The shape to which some arrays broadcast. Each goes by its name in errors."""
    first, *rest = shapes.values()
    if all(shape == first[len(first) - len(shape) :] for shape in rest):
        return tuple(first)
    try:
        return tuple(broadcast(*shapes.values()))
    except (RuntimeError, ValueError):
        listed = ", ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items())
        raise ValueError(f"The shapes of {listed} do not broadcast together. Reshape one of them.") from None


def axis_order(shape: Shape, strides: Shape) -> tuple[int, ...]:
    """The axes from slowest to fastest. Those along which an array does not move keep their places."""
    order = list(range(len(shape)))
    moving = [axis for axis in order if shape[axis] > 1 and strides[axis]]
    for place, axis in zip(moving, sorted(moving, key=lambda axis: -abs(strides[axis]))):
        order[place] = axis
    return tuple(order)


def dense_strides(shape: Shape, order: Sequence[int]) -> Shape:
    """The strides of an array with no gaps, whose axes lie in this order."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def _steps(buffer: Buffer, ndim: int) -> Shape:
    """An array's strides along the axes of a call. They are 0 where it is broadcast."""
    own = [0 if size == 1 else stride for size, stride in zip(buffer.shape, buffer.strides)]
    return (*[0] * (ndim - len(own)), *own)


def needs_copy(operator: Operator, index: int, strides: Shape, in_place: bool) -> bool:
    """Whether an input that is read at other columns has gaps between them, or may be overwritten first."""
    return operator.leaves[index] in operator.shifted and (in_place or strides[-1] != 1)


def _program(work: Work) -> Program:
    """An input with one value is read as a scalar."""
    operator, shape, compute, buffers = work
    inputs, outputs = [], []
    for leaf, buffer in zip(operator.leaves, buffers):
        varies = any(_steps(buffer, 0)) or 0 in buffer.shape
        inputs.append(Slot(leaf.attr.name, buffer.dtype, leaf.extent if varies else TENSOR))
    for index, (value, buffer) in enumerate(zip(operator.outputs, buffers[len(inputs) :])):
        extent = TENSOR if value.is_scalar and not buffer.shape else extent_within(buffer.shape, shape)
        outputs.append(Slot(f"<output {index}>", buffer.dtype, extent))
    width = shape[-1] if shape and (operator.shifted or shape[-1] > EXACT_IN_FLOAT32) else 0
    return program_of(operator, tuple(inputs), tuple(outputs), compute, len(shape), width)


def _places(operator: Operator, program: Program) -> list[int]:
    """For each slot, the place of its array among the inputs, the outputs, and last the columns' numbers."""
    names = [leaf.attr.name for leaf in operator.leaves] + [slot.name for slot in program.stores] + [COLUMN]
    return [names.index(slot.array) for slot in program.slots]


def program_and_layout(work: Work) -> tuple[Program, Layout, list[int]]:
    """The program and the layout, with axes in their order in memory, and the place of each array."""
    operator, shape, _, buffers = work
    program, ndim = _program(work), len(shape)
    logical = tuple(range(ndim))
    order = axis_order(shape, _steps(work.lead, ndim))
    if program.has_index or (program.has_shifts and order[-1] != logical[-1]):
        order = logical
    if order != logical and program.axes:
        program = program.permuted(order)
    places = _places(operator, program)
    steps = [*(_steps(buffer, ndim) for buffer in buffers), (*[0] * (ndim - 1), 1)]
    strides = tuple([tuple([steps[place][axis] for axis in order]) for place in places])
    is_aligned = all(buffer.address % ALIGNMENT == 0 for buffer in buffers)
    ordered = tuple([shape[axis] for axis in order])
    return program, Layout(ordered, strides, (Access.DENSE,) * len(places), is_aligned=is_aligned), places


def _columns(adapter: Adapter, width: int, device: str) -> Buffer:
    return adapter.describe(adapter.convert(adapter.arange(width, device), "int32", device), "the columns")


_lasting_columns = functools.lru_cache(maxsize=16)(_columns)


def _task(adapter: Adapter, work: Work, group: int = 0) -> Task:
    """A call as one of a job's tasks. Its buffers are the lead, and then each slot's."""
    program, buffers = _program(work), list(work.buffers)
    places = _places(work.operator, program)
    if len(buffers) in places:
        buffers.append(_columns(adapter, work.shape[-1], work.lead.device))
    named = {slot.name: buffers[place] for slot, place in zip(program.slots, places)}
    return Task(program, work.shape, {"<lead>": work.lead, **named}, group=group)


class Prepared:
    """An operator's launch on arrays that lie as the work's do, and are aligned as well. It holds none.

    The kernels are the program's, and serve any number of rows. Only their arguments are worked out here.
    """

    def __init__(self, adapter: Adapter, work: Work) -> None:
        program, layout, self._places = program_and_layout(work)
        device = work.lead.device
        backend = backends.choose(device, adapter)
        constants = [size_along(size.axes, work.shape) for size in program.constants]
        self._direct = backends.direct(backend, program, layout, constants, self._places, adapter, device)
        if self._direct is None:
            self._launch = Launch(adapter, [_task(adapter, work.bare())])
        # A direct kernel on a GPU counts its own columns. A CUDA graph must make any others for itself.
        self._columns: Callable[[], Buffer] | None = None
        if len(work.buffers) in self._places and (backend == "llvm" or self._direct is None):
            make = _lasting_columns if backend == "llvm" else _columns
            self._columns = functools.partial(make, adapter, work.shape[-1], device)

    def run(self, arrays: Sequence[Any], addresses: Sequence[int], numbers: Mapping[Any, float]) -> None:
        """Computes the outputs, given the inputs and then the outputs, and the address of each."""
        if self._columns is not None:
            columns = self._columns()
            arrays, addresses = [*arrays, columns.array], [*addresses, columns.address]
        if self._direct is not None:
            self._direct.run(addresses, numbers)
            return
        places = [0, *self._places]
        given = ([arrays[place] for place in places], np.array(addresses, np.uint64)[places].view(np.int64))
        self._launch.run([numbers], arrays=given)


@functools.lru_cache(maxsize=1024)
def _prepared(adapter: Adapter, bare: Work, forced_backend: str) -> Prepared:
    return Prepared(adapter, bare)


def prepare_together(
    adapter: Adapter, works: Sequence[Work], numbers: Sequence[Mapping[Any, Any]]
) -> Callable[[], None]:
    """What runs some calls once. Several share a job's table, as does one with numbers on a device."""
    if len(works) == 1 and all(isinstance(number, (int, float)) for number in numbers[0].values()):
        arrays, addresses = zip(*[(buffer.array, buffer.address) for buffer in works[0].buffers])
        prepared = _prepared(adapter, works[0].bare(), backends.forced())
        return functools.partial(prepared.run, arrays, addresses, numbers[0])
    tasks = [_task(adapter, work, group) for group, work in enumerate(works)]
    return functools.partial(Launch(adapter, tasks).run, numbers)
