"""Renders a job's kernel, in which an instance visits one chunk, a tile at a time.

A sweep that needs its lines has tiles with a row for each line. Any other has its body twice. Whole tiles of
flat, 16-byte-aligned memory take the first copy, which has no masks and moves 128 bits at a time. All else
takes the second. With low-bit state a tile has a row for each block. The first copy then takes every `likely`
condition as true, and leaves the rest of its chunk to the second as soon as one is not.

In a masked tile, `line`, `column` and `first` say where each row begins, and `within` counts along it.
"""

import functools
from collections.abc import Mapping, Sequence

from stepfuse.backends.geometry import Header, Operand, plain_chunk
from stepfuse.backends.triton.source import THREADS, Place, Source, literal, pointer, shifted
from stepfuse.backends.triton.tasks import SCALARS, TaskFunction, has_scalars, render_fold
from stepfuse.backends.work import ALIGNMENT, Access, Layout
from stepfuse.compiler.lowering import lower, speculated
from stepfuse.compiler.program import Program
from stepfuse.compiler.stages import Sweep, direction
from stepfuse.ir.graph import BLOCK, Node, Slot, walk

CHUNK = 8192  # elements
_TILE_LINES, _TILE_WIDTH = 8, 128
_CHUNK_LINES = 64


def chunking(program: Program, number: int, layout: Layout) -> tuple[int, int]:
    """The lines and the width of a chunk."""
    sweep = program.sweeps[number]
    return (_CHUNK_LINES, _TILE_WIDTH) if sweep.needs_lines else plain_chunk(sweep, layout, CHUNK)


def _tiles(sweep: Sweep) -> tuple[int, int]:
    """The elements in a whole tile, and in a masked one."""
    if sweep.needs_lines:
        return _TILE_LINES * _TILE_WIDTH, _TILE_LINES * _TILE_WIDTH
    # Eight elements a thread fill 128 bits of a 16-bit type. A light sweep needs more loads in flight.
    whole = THREADS * (16 if 0 < sweep.bytes_per_element() <= 4 else 8)
    # Each masked element has an address of its own, and the kernel's registers would go to holding those.
    # Reductions pay that price, so that their order of addition does not depend on alignment.
    return whole, whole if sweep.reductions else THREADS * 2


class _Renderer(TaskFunction):
    def __init__(self, program: Program, number: int, sweep: Sweep, mapped: bool) -> None:
        super().__init__("sweep", program, number, sweep)
        self.mapped, self.has_lines = mapped, mapped or sweep.needs_lines
        self.whole, self.masked = _tiles(sweep)
        self.row_length = _TILE_WIDTH if sweep.needs_lines else BLOCK if sweep.blocked else 0
        if program.quick and sweep.blocked:
            # Low-bit codes are bound by arithmetic, and lose nothing if subnormal numbers count as zero.
            flushing = {"div": "quotient({0}, {1})", "sqrt": "root({0})"}
            self.operators[self.real] = self.operators[self.real] | flushing

    def render(self) -> Source:
        sweep = self.sweep
        self._begin()
        if not sweep.body:
            return self.source()
        if not sweep.needs_lines:
            self._whole_tiles()
        self._masked_tiles()
        self._store_sums()
        # A limit keeps more instances of a low-bit sweep running. Only its masked tiles would take more.
        is_simple = sweep.blocked and sweep.real == "float32" and not (self.mapped or sweep.reductions)
        return self.source(THREADS, self.whole, min(32 + 8 * len(sweep.operands), 255) if is_simple else None)

    def _begin(self) -> None:
        """Finds the chunk's task and its rectangle, and reads what all its tiles share."""
        sweep, length = self.sweep, self.row_length
        self.write("""
            chunk = tl.program_id(0).to(tl.int64)
            tile = tl.full([], 0, tl.int64)
            task, span = tile, tasks
            while span > 1:
                half = span >> 1
                task = tl.where(tl.load(firsts + task + half) <= chunk, task + half, task)
                span -= half
        """)
        if has_scalars(self.program, sweep):
            self.write(f"task = tl.where(duty == {SCALARS}, chunk, task)")
        self.find_row()
        enabled, self.uniforms = self.scalars()
        self.write("chunk -= tl.load(firsts + task)")
        for name in Header._fields if self.has_lines else ("width", "chunk_width"):
            self.write(f"{name} = tl.load(record + {Header._fields.index(name)})")
        if self.has_lines:
            self.write(f"""
                indices = {pointer(f"tl.load(row + {self.columns.indices})", "int64")}
                part = chunk // column_blocks
                column_block = chunk - part * column_blocks
                stack = part // line_blocks
                first_line = (part - stack * line_blocks) * chunk_lines
                last_line = tl.minimum(first_line + chunk_lines, lines)
            """)
        else:
            self.write("column_block, first_line, last_line = chunk, tile, tile + 1")
        self.write(f"""
            first_column = column_block * chunk_width
            last_column = tl.minimum(first_column + chunk_width, width)
            last_line = tl.where({enabled}, last_line, first_line)
        """)
        self.addresses = {slot: self.emit(self.address(slot)) for slot in sweep.operands}
        shape = f"[{self.whole // length}, {length}]" if length else f"[{self.whole}]"
        self.sums = {
            slot: self.identity(reduction, "float64", shape)
            for slot, reduction in sweep.reductions.items()
            if direction(reduction) != "along lines"
        }

    def _shape_tiles(self, size: int) -> None:
        """Defines where a tile's rows start and the places within them, and spreads the scalars over it."""
        length, self.tile = self.row_length, size
        if length:
            self.write(f"rows = tl.expand_dims(tl.arange(0, {size // length}), 1)")
            self.write(f"starts = rows * {length}\nwithin = tl.expand_dims(tl.arange(0, {length}), 0)")
        else:
            self.write(f"starts = tl.arange(0, {size})\nwithin = 0")
        # As narrow as can be, so that what depends on a row alone stays one value for each row.
        shape = f"[{size // length}, 1]" if length else f"[{size}]"
        for current in self.sweep.body:
            if current.op == "spread" and current not in self.sweep.loads:
                self.values[current] = self.emit(self._spread(current.args[0], shape))

    def _spread(self, scalar: Node, shape: str) -> str:
        if scalar.op == "const":
            return literal(scalar.attr, self.real, shape)
        spread = f"tl.broadcast_to({self.uniforms[scalar]}, {shape})"
        return f"{spread} != 0" if scalar.kind == "bool" else spread

    def _whole_tiles(self) -> None:
        size = self.whole
        odd = [f"{own} & {ALIGNMENT - 1}" for slot, own in self.addresses.items() if slot.per_block != 1]
        odd += ["(last_line - first_line - 1)", *(["mapped", "lazy", "(lines - 1)"] if self.mapped else [])]
        self.write(
            f"whole = tl.where(({' | '.join(odd)}) == 0, (last_column - first_column) // {size}, tile)"
        )
        self._shape_tiles(size)
        # A chunk with whole tiles is the first of its line, or lies a whole number of full chunks along it.
        start, places = f"(column_block * {CHUNK // size} + tile)", {}
        with self.block("while tile < whole"):
            for slot, address in self.addresses.items():
                base, offsets = pointer(address, slot.dtype), f"{start} * {size} + (starts + within)"
                if slot.per_block != 1:
                    base = f"tl.multiple_of({base}, {ALIGNMENT})"
                if slot.per_block:
                    offsets = f"({start} * {size // BLOCK} + rows) * {slot.per_block}"
                places[slot] = Place(self.emit(f"{base} + {offsets}"))
            self._body(*speculated(self.sweep), places, f"({start} * {size} + starts + within)", masked=False)
        self.write(f"tile *= {self.whole // self.masked}")

    def _masked_tiles(self) -> None:
        size = self.masked
        self._shape_tiles(size)
        if self.sweep.needs_lines:
            more = f"first_line + tile * {_TILE_LINES} < last_line"
            position = f"line = first_line + tile * {_TILE_LINES} + rows\ncolumn = first_column"
        else:
            more = f"tile * {size} < (last_line - first_line - 1) * chunk_width + last_column - first_column"
            position = f"column = tile * {size} + starts\nline = column * 0\n"
            if self.mapped:
                position += "if last_line - first_line > 1:\n    line = column // chunk_width\n"
            position += "column += first_column - line * chunk_width\nline += first_line"
        with self.block(f"while {more}"):
            self.write(position)
            self.write(f"""
                row_valid = (line < last_line) & (column + line * 0 < last_column)
                valid = row_valid & (column + within < last_column)
                first = {"(stack * lines + line) * width + column" if self.has_lines else "column"}
                named, true_first = line, first
            """)
            if self.mapped:
                self.write("""
                    if lazy != 0:
                        visit = first // row_size
                        named = tl.load(indices + visit, row_valid, 0)
                        true_first = first + (named - visit) * row_size
                """)
            places = {}
            for slot, address in self.addresses.items():
                offsets, mask = self._offsets(slot)
                offsets += f" * {slot.per_block}" if slot.is_packed else ""
                places[slot] = Place(self.emit(f"{pointer(address, slot.dtype)} + {offsets}"), mask)
            self._body(self.sweep, [], places, "(true_first + within)", masked=True)

    def _offsets(self, slot: Slot) -> tuple[str, str]:
        """An operand's offsets in a masked tile, and its mask."""
        sweep, one_per_row = self.sweep, slot.per_block or self.sweep.is_per_line(slot)
        along = f"column // {BLOCK}" if slot.per_block else "0" if one_per_row else "column + within"
        mask = self.emit("row_valid" if one_per_row else "valid")
        if not self.has_lines:
            return self.emit(along), mask
        first = len(Header._fields) + len(Operand._fields) * sweep.operands.index(slot)
        pairs, outer_step, line_step, access = self.entry(first, Operand._fields)
        gathered = self.emit(f"{access} == {Access.GATHERED:d}")
        line = f"tl.where({gathered}, named, line)" if self.mapped else "line"
        offsets = self.emit(f"stack * {outer_step} + {line} * {line_step} + {along}")
        if self.mapped and not slot.per_block:
            with self.block(f"if {pairs} > 0"):
                index = f"tl.where({gathered}, true_first, first)" + ("" if one_per_row else " + within")
                self._follow_map(pairs, index, offsets)
        if slot.shifts:  # its lines have no gaps
            self.write(f"{offsets} += {shifted(slot, '(column + within)')} - (column + within)")
        elif self.mapped and not one_per_row and slot not in sweep.stores:
            with self.block(f"if {access} == {Access.SCATTERED:d}"):
                self._search_rows(offsets, mask)
        return offsets, mask

    def _follow_map(self, pairs: str, index: str, offsets: str) -> None:
        rest, pair = self.emit(index), self.emit(f"{pairs} + 1")
        last = self.emit(f"{pairs} + 2 * tl.load(record + {pairs}) - 1")
        self.write(f"{offsets} = {rest} * 0")
        with self.block(f"while {pair} < {last}"):
            size = self.emit(f"tl.load(record + {pair})")
            outer = self.emit(f"{rest} // {size}")
            self.write(f"{offsets} += ({rest} - {outer} * {size}) * tl.load(record + {pair} + 1)")
            self.write(f"{rest} = {outer}\n{pair} += 2")
        self.write(f"{offsets} += {rest} * tl.load(record + {last} + 1)")

    def _search_rows(self, offsets: str, mask: str) -> None:
        """A binary search for each element's row among those that a sparse array names."""
        wanted = self.emit("(first + within) // row_size")
        found, left = self.emit(f"{wanted} * 0"), self.emit("named_count")
        with self.block(f"while {left} > 1"):
            middle = self.emit(f"{found} + ({left} >> 1)")
            self.write(f"{found} = tl.where(tl.load(indices + {middle}) <= {wanted}, {middle}, {found})")
            self.write(f"{left} -= {left} >> 1")
        self.write(f"{mask} = valid & (tl.load(indices + {found}, {found} < named_count, -1) == {wanted})")
        self.write(f"{offsets} = first + within + ({found} - {wanted}) * row_size")

    def _body(
        self, sweep: Sweep, guards: Sequence[Node], places: Mapping[Slot, Place], index: str, masked: bool
    ) -> None:
        def only_valid(word: Node) -> str:
            return (
                f"tl.where(valid, {self.values[word]}, {literal(0, '', '[]')})"
                if masked
                else self.values[word]
            )

        loads = {**self.sweep.loads, **sweep.loads}
        # All loads come first, so that they are in flight together.
        loaded = {slot: self._load(slot, places[slot]) for slot in self.sweep.reads}
        for current in walk([*sweep.body, *guards], stop=lambda value: value.op == "spread"):
            if current in loads:
                self.values[current] = self.emit(self.typed(current, loaded[loads[current].attr], self.real))
            elif current.op == "index":
                self.values[current] = self.emit(f"{index}.to(tl.uint32)")
            elif current.op == "block_max":
                self.values[current] = self.emit(
                    f"tl.expand_dims(largest({only_valid(*current.args)}, 1), 1)"
                )
            elif current.op != "spread":
                self.values[current] = self.emit(self.operate(current, self.real))
        holds = None
        if guards:  # a mask, since the compiler would put off a load until the branch that needs it
            fails = f"(~({' & '.join(self.values[guard] for guard in guards)})).to(tl.int32)"
            holds = self.emit(f"largest(largest({fails}, 1), 0) == 0")
            places = {slot: own._replace(mask=holds) for slot, own in places.items()}
            self.write(f"whole = tl.where({holds}, whole, tile)")
        if sweep.reads and sweep.array_stores:
            # Triton may give the load and the store of one address to different threads.
            self.write("tl.debug_barrier()")
        for slot, source in sweep.array_stores.items():
            if slot.is_packed:
                self._store_packed(places[slot], only_valid(source))
            else:
                self.write(places[slot].store(self.values[source], slot.dtype))
        for slot, reduction in sweep.reductions.items():
            mask = "valid" if masked else holds
            term = self.term(reduction, self.values[reduction.args[0]], "float64", mask)
            if slot in self.sums:
                self.accumulate(reduction, self.sums[slot], term)
            else:
                self._store_along_lines(slot, f"tl.expand_dims({self.collapse(reduction, term, 1)}, 1)")
        self.write(f"tile += {holds}.to(tl.int64)" if holds else "tile += 1")

    def _load(self, slot: Slot, place: Place) -> str:
        if not slot.is_packed:
            return self.emit(place.load())
        packed = place._replace(pointers=f"{place.pointers} + within % {slot.per_block}").load()
        return self.emit(f"({packed}.to(tl.int32) << tl.where(within < {slot.per_block}, 28, 24)) >> 28")

    def _store_packed(self, place: Place, codes: str) -> None:
        half = BLOCK // 2
        nibbles = self.emit(f"({codes} & 15).to(tl.int32) << tl.where(within < {half}, 0, 4) + starts * 0")
        packed = self.emit(f"tl.reduce(tl.reshape({nibbles}, [{self.tile // BLOCK}, 2, {half}]), 1, add)")
        pointers = f"{place.pointers} + tl.expand_dims(tl.arange(0, {half}), 0)"
        self.write(place._replace(pointers=pointers).store(packed, "int8"))

    def _store_along_lines(self, slot: Slot, value: str) -> None:
        """A line that no chunk splits goes straight to its total."""
        partials = f"{self.partials(slot).start}.to(tl.int64)"
        start = pointer(f"tl.where(column_blocks == 1, {self.address(slot)}, {partials})", "float64")
        place = f"{start} + (stack * lines + line) * column_blocks + column_block"
        self.write(f"tl.store({place}, {value}, line < last_line)")

    def _store_sums(self) -> None:
        for slot, total in self.sums.items():
            reduction, partials = self.sweep.reductions[slot], self.partials(slot)
            if direction(reduction) == "all":
                lanes = f"tl.reshape({total}, [{self.whole}])" if self.row_length else total
                self.write(f"tl.store({partials.start} + chunk, {self.collapse(reduction, lanes)})")
            else:
                columns = self.emit(f"first_column + tl.arange(0, {_TILE_WIDTH})")
                place = f"{partials.start} + part * {partials.pitch} + {columns}"
                self.write(f"tl.store({place}, {self.collapse(reduction, total)}, {columns} < width)")


@functools.lru_cache(maxsize=1024)
def lowered(program: Program) -> list[Sweep]:
    return [lower(sweep, native_half=True, quick=program.quick) for sweep in program.sweeps]


@functools.lru_cache(maxsize=1024)
def sources(program: Program, number: int, mapped: bool) -> list[Source]:
    """One sweep's kernel, and its fold if it reduces.

    Only a `mapped` one follows maps, sparse rows, and lines that it does not need. It takes more registers.
    """
    sweep = lowered(program)[number]
    folds = [render_fold(program, number, sweep)] if sweep.reductions else []
    return [_Renderer(program, number, sweep, mapped).render(), *folds]
