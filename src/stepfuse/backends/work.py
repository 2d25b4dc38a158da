"""What a back end is given (buffers and tasks), what it may ask for, and what it returns (a job)."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from stepfuse.lang.program import Program

# One row for each group of tasks, with a number or a 0-d array for each of `Program.arguments`.
ArgumentRows = Sequence[Sequence[Any]]


class Shard(NamedTuple):
    """Where a local buffer lies in a tensor that is spread over processes."""

    groups: tuple[Any, ...]  # the process groups across which the tensor is cut
    shape: tuple[int, ...]  # of the whole tensor
    origin: int  # the index, in the whole, of the first local element
    whole_rows: bool  # whether it is cut along the first of several dimensions only


class Buffer(NamedTuple):
    """Checked memory. Complex arrays appear as real ones with a last dimension of 2."""

    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    device: str
    array: Any = None  # the same memory as an array; dropped from buffers that outlive a step
    shard: Shard | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Rows(NamedTuple):
    """The rows that a sparse gradient names. The task's `grad` buffer holds those rows alone, contiguous."""

    indices: Buffer  # int64, ascending and distinct, over the first `dims` dimensions flattened
    dims: int
    lazy: bool  # visit these rows only; otherwise visit all, with a zero gradient elsewhere


@dataclass
class Task:
    """One tensor's share of a job. Element buffers have the task's shape; a stride of 0 broadcasts."""

    shape: tuple[int, ...]
    buffers: dict[str, Buffer]  # by slot name; the first sets the order in which elements are visited
    facts: Mapping[str, float] = field(default_factory=dict)
    group: int = 0  # which row of arguments it reads
    rows: Rows | None = None

    @property
    def lead(self) -> Buffer:
        return next(iter(self.buffers.values()))

    def axes(self, program: Program) -> tuple[int, ...]:
        """The dimensions from slowest to fastest: as in memory, unless rows or blocks fix the order."""
        axes = range(len(self.shape))
        strides = self.lead.strides
        if self.rows is not None or program.blocked or len(strides) != len(axes):
            return tuple(axes)
        return tuple(sorted(axes, key=lambda axis: -abs(strides[axis]) or -math.inf))


class Threads(NamedTuple):
    """How many threads a CPU kernel may use, and OpenMP's functions if there are any."""

    limit: int
    openmp: int = 0  # the address of `GOMP_parallel`
    thread_number: int = 0  # and of `omp_get_thread_num`


class Location(NamedTuple):
    """Where an array begins."""

    address: int
    dtype: str
    device: str


class Queue(Protocol):
    """The array library's current stream on one device. Nothing here waits for the device."""

    device: str
    stream: int  # the driver's handle
    capturing: bool  # work is being recorded into a CUDA graph, and will run only when that is replayed

    def allocate(self, count: int) -> Any:
        """An uninitialized int64 vector."""

    def locate(self, array: Any) -> Location: ...

    def upload(self, target: Any, words: np.ndarray) -> None:
        """Queues a copy of the words as they are now. Not for use while capturing."""

    def share(self, array: Any) -> None:
        """Keeps memory that another stream allocated from being reused before this one is done with it."""


class Library(Protocol):
    """The array library, as back ends need it. Devices and dtypes go by name."""

    xp: Any  # its module, for the functions that NumPy and torch spell alike

    def threads(self) -> Threads: ...

    def zeros(self, shape: tuple[int, ...], dtype: str, device: str) -> Any: ...

    def arange(self, count: int, device: str) -> Any: ...

    def convert(self, value: Any, dtype: str, device: str) -> Any:
        """A copy of a number or an array, of this type and on this device."""

    def reinterpret(self, array: Any, dtype: str) -> Any:
        """The same bytes, seen as another type of the same size."""

    def recording(self, enabled: bool) -> AbstractContextManager[Any]:
        """The context for running the library's operators, with autograd recording or not."""

    def erf(self, array: Any) -> Any: ...

    def wide_device(self, device: str) -> str:
        """The nearest device that has float64."""

    def queue(self, device: str) -> AbstractContextManager[Queue]:
        """A context in which the device is current."""

    def capturing(self) -> bool:
        """Whether the current stream is being recorded into a CUDA graph."""


class Job(Protocol):
    """A program bound to tasks on one device."""

    program: Program
    # float64, a row for each task and a column for each of `program.reductions`. A pass fills its own
    # columns, and the caller may combine them across processes before the next pass reads them.
    totals: Any

    def run(self, index: int, arguments: ArgumentRows) -> None:
        """Runs one pass over every active task."""

    def repoint(self, name: str, addresses: np.ndarray, active: np.ndarray) -> None:
        """Moves one slot of each task to new memory of the same layout, and says which tasks run."""
