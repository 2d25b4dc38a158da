"""Renders a kernel for one tensor. Its pointers, numbers, sizes and strides are all arguments.

The tensor is seen as rows, and a tile is some rows by some columns. An instance has one index along each
*outer* axis. The *inner* axes number the rows that it goes through, adding up sums across them. A row that
is reduced stays in registers, or else is walked once for each round of reductions.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from stepfuse import forks
from stepfuse.backends.triton.source import Function, Place, Source, literal, pointer, shifted
from stepfuse.backends.work import ALIGNMENT
from stepfuse.compiler.program import Program
from stepfuse.ir.dtypes import ITEMSIZE
from stepfuse.ir.extents import ELEMENT
from stepfuse.ir.graph import COLUMN, REDUCTIONS, Node, Slot, unspread, walk

ROW = frozenset({-1})
INDEX = Slot("<index>", "int64")  # stands for `index`, whose value is an offset in a contiguous array
# Triton may compile a C launcher for each signature, so arguments are padded to multiples of these.
_WORDS, _REALS = 16, 8


class Move(IntEnum):
    """How an operand moves along an axis."""

    BROADCAST = 0
    CONTIGUOUS = 1
    STRIDED = 2  # by a step that is an argument


def has_memory(slot: Slot) -> bool:
    return slot != INDEX and slot.array != COLUMN


def _read_by(current: Node) -> Slot | None:
    """The operand that a node loads, or repeats."""
    found = unspread(current)
    return INDEX if found.op == "index" else found.attr if isinstance(found.attr, Slot) else None


def sum_dtype(program: Program) -> str:
    return "float32" if program.quick else "float64"


@dataclass(frozen=True, eq=False)
class Visit:
    """What one kernel computes, in lowered nodes.

    Attributes:
        stores: The values of elements and of rows.
        sums: Each reduction across rows, with the value or the partial results that it gathers.
        results: What is stored after the last row.
    """

    program: Program
    stores: Mapping[Slot, Node]
    sums: Mapping[Node, Node | Slot]
    results: Mapping[Slot, Node]

    @forks.cached_property
    def terms(self) -> list[Node]:
        """What is computed for each tile."""
        return [*self.stores.values(), *(term for term in self.sums.values() if isinstance(term, Node))]

    @forks.cached_property
    def along_rows(self) -> list[Node]:
        return [current for current in walk(self.terms) if current.op in REDUCTIONS]

    @forks.cached_property
    def needs_rows(self) -> bool:
        """Whether an instance must have whole rows."""
        return bool(self.along_rows) or any(term.extent == ROW for term in self.terms)

    @forks.cached_property
    def operands(self) -> tuple[Slot, ...]:
        nodes = walk([*self.terms, *self.results.values()], stop=self.sums.__contains__)
        slots = [*map(_read_by, nodes), *self.sums.values(), *self.stores, *self.results]
        return tuple(dict.fromkeys(slot for slot in slots if isinstance(slot, Slot)))


class Tiling(NamedTuple):
    """All that a kernel's text takes from a layout. No number of rows is among it."""

    rows: int  # in a tile
    columns: int
    threads: int
    is_walked: bool = False  # a row takes several tiles
    is_ragged: bool = False  # the last of them may reach beyond it
    is_long: bool = False  # columns are counted in 64 bits
    unit: int = 1  # every row begins at a multiple of so many elements, and ends at one
    collapsed: frozenset[Node] = frozenset()  # the sums that run along the columns too
    outer: tuple[str, ...] = ()  # the axes' names, slowest first. `part` shares out rows, and `block` columns
    inner: tuple[str, ...] = ()
    # For each operand: along the outer axes, the inner ones, those together as the row, and the columns.
    moves: tuple[tuple[Move, ...], ...] = ()


class _Renderer(Function):
    def __init__(self, visit: Visit, tiling: Tiling) -> None:
        self.visit, self.tiling, self.program = visit, tiling, visit.program
        self.numbers = {operand: k for k, operand in enumerate(visit.operands)}
        self.axes = (*tiling.outer, *tiling.inner, "row", "column")
        self.wide = sum_dtype(self.program)
        words = [f"array{k}" for slot, k in self.numbers.items() if has_memory(slot)]
        words += [f"{axis}_size" for axis in self.axes]
        for k, moves in enumerate(tiling.moves):
            words += [f"{axis}_step{k}" for axis, move in zip(self.axes, moves) if move == Move.STRIDED]
        words += [f"spare{k}" for k in range(-len(words) % _WORDS)]
        count = len(self.program.arguments) + len(self.program.constants)
        reals = [f"number{k}" for k in range((count // _REALS + 1) * _REALS)]
        signature = dict.fromkeys(words, "i64") | dict.fromkeys(reals, "fp64")
        super().__init__(
            "rows" if visit.terms else "fold", signature, self.program.compute, self.program.quick
        )
        self.indices: dict[str, str] = {}
        self.is_in_rows = True  # until the results are stored
        self.row_mask: str | None = None
        self.column_mask: str | None = None

    def render(self) -> Source:
        tiling, visit = self.tiling, self.visit
        counter = "tl.int64" if tiling.is_long else "tl.int32"
        self.write(f"""
            zero = tl.full([], 0, tl.int64)
            cell = tl.full([1, 1], 0, tl.int32)
            within = tl.expand_dims(tl.arange(0, {tiling.columns}), 0)
            rows, width = row_size.to(tl.int32), column_size.to({counter})
        """)
        self._split("tl.program_id(0)", tiling.outer)
        block = self.indices.get("block", "zero")
        self._aim_columns(f"{block}.to({counter}) * {tiling.columns}", tiling.is_ragged)
        first = self.emit(f"{self.indices.get('part', 'zero')}.to(tl.int32) * {tiling.rows}")
        if visit.sums:
            self._across_rows(first)
        else:
            self._tile(first)
        self.is_in_rows = False
        self._store(visit.results)
        return self.source(tiling.threads, tiling.rows * tiling.columns if visit.terms else 0)

    def _split(self, number: str, axes: Sequence[str]) -> None:
        """Defines the index along each of some axes, from their place in row-major order."""
        number = self.emit(f"{number}.to(tl.uint32)")  # which is quicker to divide and to widen
        for axis in reversed(axes[1:]):
            size = self.emit(f"{axis}_size.to(tl.uint32)")
            rest = self.emit(f"{number} // {size}")
            self.indices[axis], number = self.emit(f"{number} - {rest} * {size}"), rest
        self.indices.update(dict.fromkeys(axes[:1], number))

    def _aim_columns(self, start: str, is_ragged: bool) -> None:
        unit = self.tiling.unit
        self.indices["column"] = columns = self.emit(f"{start} + within")
        # Rounding changes nothing, but tells Triton that the mask is the same for a whole vector.
        self.column_mask = self.emit(f"{columns} < width // {unit} * {unit}") if is_ragged else None

    def _across_rows(self, first: str) -> None:
        tiling, sums = self.tiling, self.visit.sums
        totals = {reduction: self._blank(reduction, term) for reduction, term in sums.items()}
        known = dict(self.values)
        with self.block(f"while {first} < rows"):
            self._tile(first)
            for reduction, term in sums.items():
                self.accumulate(reduction, totals[reduction], self._term(reduction, term))
            self.write(f"{first} += {tiling.rows}{' * part_size.to(tl.int32)' * ('part' in tiling.outer)}")
        self.values = known
        for reduction, total in totals.items():
            self._finish(reduction, total, (0, 1) if reduction in tiling.collapsed else (0,))

    def _tile(self, first: str) -> None:
        """Computes and stores some rows."""
        tiling, visit = self.tiling, self.visit
        if tiling.rows > 1:
            first = self.emit(f"{first} + tl.expand_dims(tl.arange(0, {tiling.rows}), 1)")
            self.row_mask = self.emit(f"{first} < rows")
        self._split(first, tiling.inner)
        self._split(first, ["row"])
        if not tiling.is_walked:
            self._compute(visit.terms)
            self._store(visit.stores)
            return
        for depth in sorted({reduction.depth for reduction in visit.along_rows}):
            self._reduce_long([reduction for reduction in visit.along_rows if reduction.depth == depth])
        elements = {slot: value for slot, value in visit.stores.items() if slot.extent == ELEMENT}
        if elements:
            self._walk(elements.values(), lambda: self._store(elements))
        self._compute(term for term in visit.terms if term.extent != ELEMENT)
        self._store({slot: value for slot, value in visit.stores.items() if slot not in elements})

    def _walk(self, roots: Iterable[Node], finish: Callable[[], None]) -> None:
        """Computes some values for each tile of a long row in turn."""
        roots = list(roots)
        needed = walk(roots, stop=self.values.__contains__)
        self._compute(current for current in needed if -1 in unspread(current).extent)
        known, start, size = dict(self.values), self.emit("width * 0"), self.tiling.columns
        for is_ragged in sorted({False, self.tiling.is_ragged}):  # only the last tile needs a mask
            with self.block(f"while {start} < width" if is_ragged else f"while {start} <= width - {size}"):
                self._aim_columns(start, is_ragged)
                self._compute(roots)
                finish()
                self.write(f"{start} += {size}")
            self.values = dict(known)

    def _reduce_long(self, reductions: Sequence[Node]) -> None:
        totals = {reduction: self._blank(reduction, reduction.args[0]) for reduction in reductions}

        def accumulate() -> None:
            for reduction, total in totals.items():
                self.accumulate(reduction, total, self._term(reduction, reduction.args[0]))

        self._walk([reduction.args[0] for reduction in reductions], accumulate)
        for reduction, total in totals.items():
            self._finish(reduction, total, (1,))

    def _blank(self, reduction: Node, term: Node | Slot) -> str:
        columns = self.tiling.columns if term.extent == ELEMENT else 1
        return self.identity(reduction, self.wide, f"[{self.tiling.rows}, {columns}]")

    def _term(self, reduction: Node, term: Node | Slot) -> str:
        """What a tile adds to a reduction."""
        mask = self._mask(reduction not in self.visit.along_rows, term.extent == ELEMENT)
        if isinstance(term, Slot):
            return self.term(reduction, self._load(term), self.wide, mask, is_partial=True)
        return self.term(reduction, self.values[term], self.wide, mask)

    def _finish(self, reduction: Node, total: str, axes: Sequence[int]) -> None:
        for axis in axes:
            total = self.emit(f"tl.expand_dims({self.collapse(reduction, total, axis)}, {axis})")
        self.values[reduction] = self.emit(f"{total}.to(tl.{self._real(reduction)})")

    def _real(self, current: Node) -> str:
        if current.extent == ELEMENT:
            return self.program.compute
        return self.wide if current.extent == ROW else "float64"

    def _compute(self, roots: Iterable[Node]) -> None:
        needed = walk(roots, stop=lambda current: current in self.values or _read_by(current) is not None)
        # All loads come first, so that they are in flight together.
        for current in sorted(needed, key=lambda current: _read_by(current) is None):
            if current in self.values:
                continue
            if current.op in REDUCTIONS:
                tile = f"[{self.tiling.rows}, {self.tiling.columns}]"
                lanes = self.emit(f"tl.broadcast_to({self._term(current, current.args[0])}, {tile})")
                self._finish(current, lanes, (1,))
            else:
                self.values[current] = self.emit(self._value(current))

    def _value(self, current: Node) -> str:
        real, program = self._real(current), self.program
        if current.op == "const":
            return literal(current.attr, real, "[]")
        if current.op in ("arg", "tensor_constant"):
            return f"number{(*program.arguments, *program.constants).index(current.attr)}"
        if (slot := _read_by(current)) is not None:
            value = self._load(slot)
            return self.typed(
                current, value if current.is_scalar else f"tl.broadcast({value}, cell)[0]", real
            )
        if current.op == "spread":
            value = self.values[current.args[0]]
            if current.kind == "bool":  # the interpreter cannot broadcast a scalar condition
                return f"tl.broadcast({value}.to(tl.int32), cell)[0] != 0"
            return f"tl.broadcast({value}, cell)[0]" + f".to(tl.{real})" * (current.kind == "real")
        return self.operate(current, real)

    def _mask(self, of_rows: bool, of_columns: bool) -> str | None:
        masks = [self.row_mask if of_rows else None, self.column_mask if of_columns else None]
        return " & ".join(filter(None, masks)) or None

    def _place(self, slot: Slot) -> Place:
        """An operand's pointers, or its offsets if it has no memory."""
        k, tiling = self.numbers[slot], self.tiling
        moves = dict(zip(self.axes, tiling.moves[k]))
        unit = tiling.unit if moves["column"] == Move.CONTIGUOUS else 1
        alignment = min(ALIGNMENT, unit * ITEMSIZE[slot.dtype])
        parts = [
            f"tl.multiple_of({pointer(f'array{k}', slot.dtype)}, {alignment})" if has_memory(slot) else "zero"
        ]
        indices = {**self.indices, "column": shifted(slot, self.indices["column"])}
        for axis, move in moves.items():
            if move == Move.STRIDED:
                parts.append(f"{indices[axis]}.to(tl.int64) * ({axis}_step{k} // {unit} * {unit})")
            elif move == Move.CONTIGUOUS:
                parts.append(indices[axis])
        if moves["column"] and has_memory(slot):  # a smaller tile would be laid out otherwise, and converted
            parts.append(f"tl.full([{tiling.rows if self.is_in_rows else 1}, 1], 0, tl.int32)")
        mask = self._mask(any(moves[axis] for axis in (*tiling.inner, "row")), bool(moves["column"]))
        return Place(self.emit(" + ".join(parts)), mask)

    def _load(self, slot: Slot) -> str:
        half = self.tiling.columns // 2
        if not has_memory(slot):
            return f"{self._place(slot).pointers}.to(tl.int32)"
        if not (half and len(slot.shifts) == 1 and slot.shifts[0].swap):
            return self.emit(self._place(slot).load())
        # Neighbours change places in registers, so that memory is still read a vector at a time.
        self.numbers[slot._replace(shifts=())] = self.numbers[slot]
        tile = self.emit(self._place(slot._replace(shifts=())).load())
        self.write(f"{tile}a, {tile}b = tl.split(tl.reshape({tile}, [{tile}.shape[0], {half}, 2]))")
        return self.emit(f"tl.reshape(tl.join({tile}b, {tile}a), {tile}.shape)")

    def _store(self, stores: Mapping[Slot, Node]) -> None:
        self._compute(stores.values())
        if stores:  # An output may be an input, and Triton may give one address to different threads.
            self.write("tl.debug_barrier()")
        for slot, value in stores.items():
            place = self._place(slot)
            pointers = self.emit(f"{place.pointers} + cell")
            self.write(place._replace(pointers=pointers).store(self.values[value], slot.dtype))


@functools.lru_cache(maxsize=1024)
def render(visit: Visit, tiling: Tiling) -> Source:
    """The kernel. Its arguments are the arrays, the sizes, the strides that vary, and then the numbers."""
    return _Renderer(visit, tiling).render()
