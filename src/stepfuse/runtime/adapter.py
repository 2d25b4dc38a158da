"""What the runtime needs from an array library. `stepfuse.bridge` has one adapter for each."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from stepfuse.backends.work import Library
from stepfuse.compiler.storage import Format
from stepfuse.ir.extents import Shape
from stepfuse.ir.graph import Slot
from stepfuse.runtime.tasks import Buffer

# Fingerprints with a meaning of their own.
ABSENT = 0  # None
IRREGULAR = 2  # anything that is not plain dense memory, and so is checked again at every step


def fingerprint(layout: tuple[Any, ...]) -> int:
    """A hash of a layout that is neither of those."""
    return hash(layout) | 4


class CopyStream:
    """Copies between a device and the host, in the order asked. This base class makes each at once."""

    def __init__(self, library: Library) -> None:
        self._library = library

    def host_array(self, count: int, dtype: str) -> Any:
        return self._library.empty(count, dtype, "cpu")[0]

    def send(self, pairs: Sequence[tuple[Any, Any]]) -> Any:
        """Starts (target, source) copies, and returns a ticket."""
        for target, source in pairs:
            target[...] = source

    def wait(self, ticket: Any) -> None:
        """Returns once those copies have been made."""

    def finish(self) -> None:
        """Orders the device's later work after every copy."""


class Adapter(Library, Protocol):
    """One kind of array. `name` is always how an error should refer to the array.

    The methods that have a body are right for a library with one process and no device but the host.
    """

    def describe(self, array: Any, name: str, write: bool = True) -> Buffer:
        """Checks an array and says where it lies. One that is only read may be described through a copy."""

    def fingerprints(self, arrays: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        """The objects' addresses, and for each a hash of all else that `describe` looks at."""

    def number(self, name: str, value: Any) -> tuple[Any, bool]:
        """A one-element array as (float, True), or as (0-d array, False) if reading it would wait."""

    def allocate(
        self, param: Any, form: Format, slot: Slot, device: str, directory: str | None = None
    ) -> Any:
        """Zeros to hold one slot of the parameter's state. With a directory, all but scalars go on disk."""

    def empty_like(self, array: Any, dtype: str) -> Any:
        """An uninitialized dense array of the same shape, with its dimensions in the same order in memory."""

    def sparse_parts(self, grad: Any, name: str) -> tuple[Any, Any, tuple[int, ...] | None] | None:
        """None for a dense gradient; else int64 indices [dims, n], values [n, ...] and its shape if known."""

    def merge_rows(self, indices: Any, values: Any) -> tuple[Any, Any]:
        """Ascending distinct indices, and the contiguous sums of their values, each added in order."""

    def mark_written(self, arrays: list[Any]) -> None:
        """Tells autograd, if there is one, that these arrays changed."""

    def table(self, param: Any) -> Any:
        """The `step.tables.HashedTable` whose rows the parameter holds, if there is one."""
        return None

    def device_for_sums(self, params: Sequence[Any]) -> str:
        """Where a step's sums are kept. It must not depend on which parameters have gradients."""
        return "cpu"

    def copy_stream(self, device: str) -> CopyStream:
        return CopyStream(self)

    def aligned(self, grad: Any, param: Any) -> Any:
        """The gradient, cut across processes as its parameter is."""
        return grad

    def all_reduce(self, array: Any, op: str, groups: tuple[Any, ...]) -> Any:
        """The element-wise "sum" or "max" of an array over each process group in turn."""
        if groups:
            raise ValueError("norm_group needs torch tensors. Leave it as None for other arrays.")
        return array

    def all_to_all(
        self, sent: list[list[Any]], forms: list[list[tuple[Shape, str]]], group: Any, device: str
    ) -> list[list[Any]]:
        """Sends each rank its arrays, and returns each one's, which have these shapes and dtypes."""
        return sent

    def world_size(self, group: Any) -> int:
        return 1

    def rank(self, group: Any) -> int:
        return 0
