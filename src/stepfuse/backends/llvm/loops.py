"""Writes vector loops in Python, for kernels that mix matrix products with element-wise work.

The Python runs once, and each operator emits an instruction. So a Python `for` over a list is unrolled, a
Python `if` is decided when compiling, and a `for` over `code.range` becomes a loop of the kernel.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from functools import partialmethod
from typing import Any

from stepfuse.backends.llvm import jit
from stepfuse.backends.llvm.instructions import Function, Register, literal
from stepfuse.backends.work import Threads

LANES = 16
_ALONE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_IN_TEAM = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)


class Value:
    """A 64-bit integer, or a vector of floats or of unsigned words. Products and sums may be fused."""

    def __init__(self, code: Code, register: Register) -> None:
        self.code, self._register = code, register

    def register(self) -> Register:
        return self._register

    def _apply(self, on_floats: str, on_integers: str, other: Any, reflected: bool = False) -> Value:
        a, b = self.code.alike(other, self) if reflected else self.code.alike(self, other)
        return Value(self.code, self.code.binary(on_floats if a.item == "float" else on_integers, a, b))

    __add__ = __radd__ = partialmethod(_apply, "fadd contract", "add")
    __sub__ = partialmethod(_apply, "fsub contract", "sub")
    __mul__ = __rmul__ = partialmethod(_apply, "fmul contract", "mul")
    __rtruediv__ = partialmethod(_apply, "fdiv", "", reflected=True)
    __floordiv__ = partialmethod(_apply, "", "udiv")
    __mod__ = partialmethod(_apply, "", "urem")
    __xor__ = partialmethod(_apply, "", "xor")
    __lshift__ = partialmethod(_apply, "", "shl")
    __rshift__ = partialmethod(_apply, "", "lshr")
    __lt__ = partialmethod(_apply, "fcmp olt", "icmp ult")

    def cast(self, instruction: str, item: str) -> Value:
        return Value(self.code, self.code.cast(instruction, self.register(), item))


class Variable(Value):
    """A value that a loop changes."""

    def __init__(self, start: Value) -> None:
        super().__init__(start.code, start.register())
        self._place = self.code.reserve(self._register.type)
        self.set(start)

    def register(self) -> Register:
        return self.code.load(self._place, self._register.item, self._register.lanes)

    def set(self, value: Value) -> None:
        self.code.store(value.register(), self._place)


class Array:
    """Memory that holds `float`, `bfloat` or `i8`. Indexing reads or writes the vector that starts there."""

    def __init__(self, code: Code, pointer: Register, item: str = "float") -> None:
        self.code, self.pointer, self.item = code, pointer, item

    def __add__(self, offset: Value | int) -> Array:
        index = offset if isinstance(offset, int) else offset.register().name
        return Array(self.code, self.code.place(self.pointer.name, self.item, index), self.item)

    def __getitem__(self, index: Value | int) -> Value:
        found = Value(self.code, self.code.load((self + index).pointer, self.item, LANES))
        return found.cast("fpext", "float") if self.item == "bfloat" else found

    def __setitem__(self, index: Value | int, value: Value) -> None:
        self.code.store(value.cast("fptrunc", self.item).register(), (self + index).pointer)

    def viewed(self, item: str) -> Array:
        return Array(self.code, self.pointer, item)


Rows = Callable[[Any], Array]  # a matrix, as a function from the number of a row to its memory


class Code(Function):
    """One kernel, which every thread of a team calls with the same record of 64-bit words.

    The record counts the threads that have begun, the tasks that have begun and all tasks. Arguments follow.
    """

    def __init__(self) -> None:
        super().__init__(set(), "float")
        self.thread = self._take_number(0)

    def _take_number(self, counter: int) -> Value:
        place = self.place("%record", "i64", counter)
        return Value(self, self.emit(f"atomicrmw add {place}, i64 1 monotonic", "i64"))

    def argument(self, index: int) -> Value:
        return Value(self, self.word("%record", 3 + index, "i64"))

    def tasks(self) -> Iterator[Value]:
        """A loop over the tasks that this thread takes. A thread whose number is beyond theirs takes none."""
        count = Value(self, self.word("%record", 2, "i64"))
        for _ in self.range(self.thread, count):
            task = self._take_number(1)
            for _ in self.when(task < count):
                yield task

    def finish(self) -> None:
        """Compiles what has been emitted."""
        head = 'define void @kernel(ptr %record) nounwind "min-legal-vector-width"="512" {'
        text = "\n".join([head, *self.allocations, *self.lines, "ret void", "}", *sorted(self.declarations)])
        self._library = jit.load(text, ["kernel"], optimize=True)

    def run(self, threads: Threads, tasks: int, arguments: Sequence[int]) -> None:
        record = (ctypes.c_int64 * (3 + len(arguments)))(0, 0, tasks, *arguments)
        if threads.openmp:
            _IN_TEAM(threads.openmp)(self._library["kernel"], record, threads.limit, 0)
        else:
            _ALONE(self._library["kernel"])(record)

    def array(self, address: Value, item: str = "float") -> Array:
        return Array(self, address.cast("inttoptr", "ptr").register(), item)

    def reserve(self, kind: str) -> Register:
        self.allocations.append(f"  %a{len(self.allocations)} = alloca {kind}, align 64")
        return Register(f"%a{len(self.allocations) - 1}", "ptr")

    def constant(self, number: float) -> Value:
        """An integer, or a vector of one float."""
        return Value(
            self, literal(number, "i64") if isinstance(number, int) else literal(number, "float", LANES)
        )

    def ramp(self, start: Value) -> Value:
        """The words `start`, `start + 1` and so on."""
        lanes = Register(f"<{', '.join(f'i32 {lane}' for lane in range(LANES))}>", "i32", LANES)
        return Value(self, lanes) + start.cast("trunc", "i32")

    def alike(self, *values: Any) -> list[Register]:
        """Values and Python numbers, in one type and with as many lanes as the widest."""
        given = [value.register() if isinstance(value, Value) else value for value in values]
        model = max((value for value in given if isinstance(value, Register)), key=lambda value: value.lanes)
        given = [v if isinstance(v, Register) else literal(v, model.item, model.lanes) for v in given]
        return [value if value.lanes == model.lanes else self.splat(value, LANES) for value in given]

    def where(self, condition: Value, a: Any, b: Any) -> Value:
        return Value(self, self.select(condition.register(), *self.alike(a, b)))

    def every(self, conditions: Value) -> Value:
        return Value(self, self.call("llvm.vector.reduce.and.v16i1", "i1", 0, conditions.register()))

    def least(self, a: Any, b: Any) -> Value:
        return self.where(a < b, a, b)

    def greatest(self, a: Any, b: Any) -> Value:
        """The larger value, or `a` if either is NaN."""
        return self.where(a < b, b, a)

    def shuffle(self, a: Value, b: Value, picks: Sequence[int]) -> Value:
        """Some lanes of two vectors, numbered through both."""
        first, order = a.register(), ", ".join(f"i32 {pick}" for pick in picks)
        text = f"shufflevector {first}, {b.register()}, <{len(picks)} x i32> <{order}>"
        return Value(self, self.emit(text, first.item, len(picks)))

    def fold(self, combine: Callable[[Value, Value], Value], value: Value) -> Value:
        """Combines a vector's lanes, and leaves the result in all of them."""
        for distance in (8, 4, 2, 1):
            value = combine(value, self.shuffle(value, value, [lane ^ distance for lane in range(LANES)]))
        return value

    def range(self, start: Any, stop: Any, step: int = 1) -> Iterator[Value]:
        """A loop. It yields once, and what is emitted meanwhile is its body."""
        index = Variable(self.constant(start) if isinstance(start, int) else start)
        name = f"loop{len(self.lines)}"
        self.lines += [f"  br label %{name}", f"{name}:"]
        now = Value(self, index.register())
        self.lines += [
            f"  br {(now < stop).register()}, label %{name}.body, label %{name}.end",
            f"{name}.body:",
        ]
        yield now
        index.set(now + step)
        self.lines += [f"  br label %{name}", f"{name}.end:"]

    def when(self, condition: Value) -> Iterator[Value]:
        """A loop that runs once or not at all."""
        return self.range(0, condition.cast("zext", "i64"))
