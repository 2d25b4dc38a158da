"""Writes whole kernels in Python, for those that mix matrix products with element-wise work.

The Python runs once, and each operator emits an instruction. So a Python `for` over a list is unrolled, a
Python `if` is decided when compiling, and a `for` over `code.range` becomes a loop of the kernel.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from stepfuse.backends.llvm import jit
from stepfuse.backends.llvm.instructions import LANES, Array, Function, Value
from stepfuse.backends.work import Threads

Rows = Callable[[Any], Array]  # a matrix, as a function from the number of a row to its memory
_ALONE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_IN_TEAM = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)


class Variable(Value):
    """A value that a loop changes. Each use reads it anew."""

    def __init__(self, start: Value) -> None:
        super().__init__(start.code, "", start.item, start.lanes)
        self._place = Array(self.code, self.code.reserve(self.type), self.item)
        self.set = self._place.store
        self.set(start)

    @property
    def name(self) -> str:
        return self._place.load(self.lanes).name


class Code(Function):
    """One kernel, which every thread of a team calls with the same record of 64-bit words.

    The record counts the threads that have begun, the tasks that have begun and all tasks. Arguments follow.
    """

    def __init__(self) -> None:
        super().__init__("float")
        self.thread = self._take_number(0)

    def _take_number(self, counter: int) -> Value:
        return self.emit(
            f"atomicrmw add {self.word('%record', counter, 'i64').pointer}, i64 1 monotonic", "i64"
        )

    def argument(self, index: int) -> Value:
        return self.word("%record", 3 + index, "i64").load()

    def tasks(self) -> Iterator[Value]:
        """A loop over the tasks that this thread takes. A thread whose number is beyond theirs takes none."""
        count = self.word("%record", 2, "i64").load()
        for _ in self.range(self.thread, count):
            task = self._take_number(1)
            for _ in self.when(task < count):
                yield task

    def finish(self) -> None:
        """Compiles what has been emitted."""
        text = self.text('kernel(ptr %record) nounwind "min-legal-vector-width"="512"')
        self._library = jit.load(text, ["kernel"], optimize=True)

    def run(self, threads: Threads, tasks: int, arguments: Sequence[int]) -> None:
        record = (ctypes.c_int64 * (3 + len(arguments)))(0, 0, tasks, *arguments)
        if threads.openmp:
            _IN_TEAM(threads.openmp)(self._library["kernel"], record, threads.limit, 0)
        else:
            _ALONE(self._library["kernel"])(record)

    def array(self, address: Value, item: str = "float") -> Array:
        return Array(self, address.cast("inttoptr", "ptr"), item)

    def constant(self, number: float) -> Value:
        """An integer, or a vector of one float."""
        return (
            self.literal(number, "i64") if isinstance(number, int) else self.literal(number, "float", LANES)
        )

    def ramp(self, start: Value) -> Value:
        """The words `start`, `start + 1` and so on."""
        return self.lane_numbers + start.cast("trunc", "i32")

    def every(self, conditions: Value) -> Value:
        return self.intrinsic("vector.reduce.and", conditions)

    def least(self, a: Any, b: Any) -> Value:
        return self.where(a < b, a, b)

    def greatest(self, a: Any, b: Any) -> Value:
        """The larger value, or `a` if either is NaN."""
        return self.where(a < b, b, a)

    def fold(self, combine: Callable[[Value, Value], Value], value: Value) -> Value:
        """Combines a vector's lanes, and leaves the result in all of them."""
        for distance in (8, 4, 2, 1):
            value = combine(value, self.shuffle(value, value, [lane ^ distance for lane in range(LANES)]))
        return value

    def range(self, start: Any, stop: Any, step: int = 1) -> Iterator[Value]:
        """A loop. It yields once, and what is emitted meanwhile is its body."""
        index = Variable(self.constant(start) if isinstance(start, int) else start)
        head = self.label()
        now = Value(self, index.name, "i64")
        self.write(f"br {now < stop}, label %{head}.body, label %{head}.end", f"{head}.body:")
        yield now
        index.set(now + step)
        self.write(f"br label %{head}", f"{head}.end:")

    def when(self, condition: Value) -> Iterator[Value]:
        """A loop that runs once or not at all."""
        return self.range(0, condition.cast("zext", "i64"))
