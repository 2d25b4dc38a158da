"""What a back end is given (layouts and memory), what it may ask for, and what it returns (a job)."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import numpy as np

from stepfuse.ir.extents import Shape
from stepfuse.ir.graph import Slot
from stepfuse.ir.interpreter import Arrays

ALIGNMENT = 16  # bytes, at which a GPU can move 128 bits at a time
# One row for each group of tasks, with a number or a 0-d array for each of `Program.arguments`.
ArgumentRows = Sequence[Sequence[Any]]


class Access(IntEnum):
    """How the elements that a task visits are found in an array."""

    DENSE = 0  # it holds just those
    GATHERED = 1  # it holds all rows, and the task visits the named ones
    SCATTERED = 2  # it holds the named rows, and the task visits all: the others read as zero
    REMOTE = 3  # it is dense but on another device, and passes through buckets


class Layout(NamedTuple):
    """All that a job takes from one task, but for addresses and constants. Elements go in row-major order."""

    shape: Shape
    strides: tuple[Shape, ...]  # for each of `Program.slots`, in elements; 0 broadcasts
    access: tuple[Access, ...]
    group: int = 0  # its row of arguments
    named_dims: int = 0  # how many leading axes the indices of a sparse array span
    named_count: int = 0  # how many rows they name
    lazy: bool = False  # only those rows are visited
    blocks_by_row: bool = False  # each row starts a new block
    is_aligned: bool = False  # every array is known to begin at a multiple of `ALIGNMENT`

    @property
    def visited(self) -> Shape:
        return (self.named_count, *self.shape[self.named_dims :]) if self.lazy else self.shape


class Memory(Protocol):
    """Where the tasks' arrays are for one run."""

    # A row for each task: `Program.slots`, the indices of the named rows, then `Program.scratch`.
    addresses: np.ndarray
    constants: np.ndarray  # a row for each task, with `Program.constants`

    def array(self, task: int, slot: Slot) -> Any:
        """The memory as an array, with its axes in the layout's order."""

    def indices(self, task: int) -> Any: ...


class Job(Protocol):
    """A program's sweeps, bound to the layouts of some tasks on one device. It holds no arrays."""

    def run(self, sweeps: range, memory: Memory, arguments: ArgumentRows) -> None:
        """Runs some of `Program.sweeps` over every task."""


class Direct(Protocol):
    """A program's launch on one dense tensor. It is only a list of arguments, so threads may share it."""

    def run(self, addresses: Sequence[int], numbers: Mapping[Any, float]) -> None:
        """Runs all of the program, with its arguments by name."""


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

    def locate(self, array: Any) -> Location: ...

    def upload(self, target: Any, words: np.ndarray) -> None:
        """Queues a copy of the words as they are now. Not for use while capturing."""


class Library(Arrays, Protocol):
    """The array library, as back ends need it."""

    def __hash__(self) -> int: ...

    def threads(self) -> Threads: ...

    def empty(self, count: int, dtype: str, device: str) -> tuple[Any, int]:
        """An uninitialized vector, and its address."""

    def recording(self, enabled: bool) -> AbstractContextManager[Any]:
        """The context for running the library's operators, with autograd recording or not."""

    def queue(self, device: str) -> AbstractContextManager[Queue]:
        """A context in which the device is current."""

    def capturing(self) -> bool:
        """Whether the current stream is being recorded into a CUDA graph."""
