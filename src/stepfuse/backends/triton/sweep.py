"""Renders the kernel that visits one chunk, a tile at a time.

A sweep that needs its lines has tiles with a row for each line. Any other has its body twice. Whole tiles of
flat, 16-byte-aligned memory take the first copy, which has no masks and moves 128 bits at a time. All else
takes the second. With low-bit state a tile has a row for each block. The first copy then takes every `likely`
condition as true, and leaves the rest of its chunk to the second as soon as one is not.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stepfuse.backends import geometry
from stepfuse.backends.table import Columns
from stepfuse.backends.triton import addressing, scalars
from stepfuse.backends.triton.addressing import Place
from stepfuse.backends.triton.operators import (
    THREADS,
    Function,
    Source,
    cell,
    combine,
    identity,
    literal,
    pointer,
    reduction_word,
)
from stepfuse.backends.work import Layout
from stepfuse.compiler.lowering import speculated
from stepfuse.compiler.program import Program
from stepfuse.compiler.stages import Sweep, direction
from stepfuse.ir.graph import BLOCK, Node, Slot, walk

CHUNK = 8192  # elements
_ALIGNMENT = 16
_TILE_LINES, _TILE_WIDTH = 8, 128


def chunking(program: Program, number: int, layout: Layout) -> tuple[int, int]:
    """The lines and the width of a chunk."""
    sweep = program.sweeps[number]
    if sweep.needs_lines:
        return CHUNK // _TILE_WIDTH, _TILE_WIDTH
    return geometry.plain_chunk(sweep, layout, CHUNK)


def _tiles(sweep: Sweep) -> tuple[int, int]:
    """The elements in a whole tile, and in a masked one."""
    if sweep.needs_lines:
        return _TILE_LINES * _TILE_WIDTH, _TILE_LINES * _TILE_WIDTH
    # Eight elements a thread fill 128 bits of a 16-bit type. A light sweep needs more loads in flight.
    whole = THREADS * (16 if 0 < sweep.bytes_per_element() <= 4 else 8)
    # Each masked element has an address of its own, and the kernel's registers would go to holding those.
    # Reductions pay that price, so that their order of addition does not depend on alignment.
    return whole, whole if sweep.reductions else THREADS * 2


def _most_registers(sweep: Sweep, mapped: bool) -> int | None:
    """A limit that keeps more instances of a low-bit sweep running. Only its masked tiles would take more."""
    is_simple = sweep.blocked and sweep.real == "float32" and not (mapped or sweep.reductions)
    return min(32 + 8 * len(sweep.operands), 255) if is_simple else None


class _Renderer:
    def __init__(self, name: str, program: Program, number: int, sweep: Sweep, mapped: bool) -> None:
        self.out = Function(name, sweep.real, program.quick)
        self.sweep, self.number, self.columns, self.mapped = sweep, number, Columns(program), mapped
        self.whole, self.masked = _tiles(sweep)
        self.row_length = _TILE_WIDTH if sweep.needs_lines else BLOCK if sweep.blocked else 0
        # Low-bit codes are bound by arithmetic, and lose nothing if subnormal numbers count as zero.
        self.flushing = {"div": "quotient", "sqrt": "root"} if program.quick and sweep.blocked else {}
        self.addresses: dict[Slot, str] = {}
        self.uniforms: dict[Node, str] = {}
        self.sums: dict[Slot, str] = {}

    def begin(self, program: Program) -> None:
        """Finds the chunk's task and its rectangle, and reads what all its tiles share."""
        out = self.out
        out.write("""
            chunk = tl.program_id(0).to(tl.int64)
            task = tl.full([], 0, tl.int64)
            span = tasks
            while span > 1:
                half = span >> 1
                task = tl.where(tl.load(firsts + task + half) <= chunk, task + half, task)
                span -= half
        """)
        enabled, self.uniforms = scalars.render(out, program, self.sweep)
        out.write(f"""
            chunk -= tl.load(firsts + task)
            row = table + task
            record = records + {cell(self.columns.geometry[self.number])}
            width = tl.load(record + {geometry.WIDTH})
            chunk_width = tl.load(record + {geometry.CHUNK_WIDTH})
            tile = tl.full([], 0, tl.int64)
        """)
        if self.mapped:
            out.write(f"""
                line_count = tl.load(record + {geometry.LINES})
                row_size = tl.load(record + {geometry.ROW_SIZE})
                indices = {pointer(cell(self.columns.indices), "int64")}
                column_blocks = tl.load(record + {geometry.COLUMN_BLOCKS})
                part = chunk // column_blocks
                column_block = chunk - part * column_blocks
                outer = part // tl.load(record + {geometry.LINE_BLOCKS})
                chunk_lines = tl.load(record + {geometry.CHUNK_LINES})
                first_line = (part - outer * tl.load(record + {geometry.LINE_BLOCKS})) * chunk_lines
                last_line = tl.minimum(first_line + chunk_lines, line_count)
            """)
        else:
            out.write("column_block = chunk\nfirst_line = tile\nlast_line = tile + 1")
        out.write("""
            first_column = column_block * chunk_width
            last_column = tl.minimum(first_column + chunk_width, width)
        """)
        out.write(f"last_line = tl.where({enabled}, last_line, first_line)")
        for slot in (*self.sweep.operands, *self.sweep.reductions):
            self.addresses[slot] = out.emit(cell(self.columns.address[slot]))
        length = self.row_length
        shape = f"[{self.whole // length}, {length}]" if length else f"[{self.whole}]"
        for slot, reduction in self.sweep.reductions.items():
            if direction(reduction) != "along lines":
                self.sums[slot] = out.emit(literal(identity(reduction), "float64", shape))

    def _shape_tiles(self, size: int) -> None:
        """Defines where a tile's rows start and the places within them, and spreads the scalars over it."""
        out, length, self.tile = self.out, self.row_length, size
        if length:
            out.write(f"rows = tl.expand_dims(tl.arange(0, {size // length}), 1)")
            out.write(f"starts = rows * {length}\nwithin = tl.expand_dims(tl.arange(0, {length}), 0)")
        else:
            out.write(f"starts = tl.arange(0, {size})\nwithin = 0")
        # As narrow as can be, so that what depends on a row alone stays one value for each row.
        shape = f"[{size // length}, 1]" if length else f"[{size}]"
        for current in self.sweep.body:
            if current.op == "spread" and current not in self.sweep.loads:
                out.values[current] = out.emit(self._spread(current.args[0], shape))

    def _spread(self, scalar: Node, shape: str) -> str:
        if scalar.op == "const":
            return literal(scalar.attr, self.out.real, shape)
        spread = f"tl.broadcast_to({self.uniforms[scalar]}, {shape})"
        return f"{spread} != 0" if scalar.kind == "bool" else spread

    def whole_tiles(self) -> None:
        out, size = self.out, self.whole
        swept = [self.addresses[slot] for slot in self.sweep.operands if slot.per_block != 1]
        odd = [f"(({' | '.join(swept)}) & {_ALIGNMENT - 1})"] if swept else []
        odd.append("(last_line - first_line - 1)")
        if self.mapped:
            odd += [f"tl.load(record + {word})" for word in (geometry.MAPPED, geometry.LAZY)]
            odd.append("(line_count - 1)")
        out.write(f"whole = tl.where(({' | '.join(odd)}) == 0, (last_column - first_column) // {size}, tile)")
        self._shape_tiles(size)
        # A chunk with whole tiles is the first of its line, or lies a whole number of full chunks along it.
        start = f"(column_block * {CHUNK // size} + tile)"

        def place(slot: Slot) -> Place:
            base = pointer(self.addresses[slot], slot.dtype)
            if slot.per_block != 1:
                base = f"tl.multiple_of({base}, {_ALIGNMENT})"
            if slot.per_block:
                return Place(out.emit(f"{base} + ({start} * {size // BLOCK} + rows) * {slot.per_block}"))
            return Place(out.emit(f"{base} + {start} * {size} + (starts + within)"))

        shorter, guards = speculated(self.sweep)
        with out.block("while tile < whole"):
            self._body(shorter, guards, place, f"({start} * {size} + starts + within)", masked=False)
        out.write(f"tile *= {self.whole // self.masked}")

    def masked_tiles(self) -> None:
        out, size = self.out, self.masked
        self._shape_tiles(size)

        def place(slot: Slot) -> Place:
            offset, mask = addressing.offset(out, self.sweep, slot, self.mapped)
            offset += f" * {slot.per_block}" if slot.is_packed else ""
            return Place(out.emit(f"{pointer(self.addresses[slot], slot.dtype)} + {offset}"), mask)

        if self.sweep.needs_lines:
            more = f"first_line + tile * {_TILE_LINES} < last_line"
            position = f"line = first_line + tile * {_TILE_LINES} + rows\ncolumn = first_column + rows * 0"
        else:
            more = f"tile * {size} < (last_line - first_line - 1) * chunk_width + last_column - first_column"
            position = f"column = tile * {size} + starts\nline = column * 0\n"
            if self.mapped:
                position += "if last_line - first_line > 1:\n    line = column // chunk_width\n"
            position += "column += first_column - line * chunk_width\nline += first_line"
        with out.block(f"while {more}"):
            out.write(position)
            addressing.locate(out, self.mapped)
            self._body(self.sweep, [], place, "(true_first + within)", masked=True)

    def _body(
        self, sweep: Sweep, guards: Sequence[Node], place: Callable[[Slot], Place], index: str, masked: bool
    ) -> None:
        out, loads = self.out, {**self.sweep.loads, **sweep.loads}
        places = {slot: place(slot) for slot in self.sweep.operands}
        # All loads come first, so that they are in flight together.
        loaded = {slot: self._load(slot, places[slot]) for slot in self.sweep.reads}
        for current in walk([*sweep.body, *guards], stop=lambda value: value.op == "spread"):
            load = loads.get(current)
            if load is not None and load.op == "load":
                out.values[current] = out.emit(f"{loaded[load.attr]}.to(tl.{out.real})")
            elif load is not None:
                out.values[current] = out.emit(f"{loaded[load.attr]}.to(tl.int32).to(tl.uint32)")
            elif current.op == "index":
                out.values[current] = out.emit(f"{index}.to(tl.uint32)")
            elif current.op == "block_max":
                out.values[current] = out.emit(
                    f"tl.expand_dims(tl.reduce({self._only_valid(current.args[0], 0, masked)}, 1, larger), 1)"
                )
            elif current.op in self.flushing:
                args = ", ".join(out.values[arg] for arg in current.args)
                out.values[current] = out.emit(f"{self.flushing[current.op]}({args})")
            elif current.op != "spread":
                out.values[current] = out.emit(out.operate(current))
        holds = None
        if guards:  # a mask, since the compiler would put off a load until the branch that needs it
            fails = f"(~({' & '.join(out.values[guard] for guard in guards)})).to(tl.int32)"
            holds = out.emit(f"tl.reduce(tl.reduce({fails}, 1, larger), 0, larger) == 0")
            places = {slot: own._replace(mask=holds) for slot, own in places.items()}
        if sweep.reads and sweep.array_stores:
            # Triton may give the load and the store of one address to different threads.
            out.write("tl.debug_barrier()")
        for slot, source in sweep.array_stores.items():
            if slot.is_packed:
                self._store_packed(places[slot], self._only_valid(source, 0, masked))
            else:
                out.write(places[slot].store(out.values[source], slot.dtype))
        for slot, reduction in sweep.reductions.items():
            wide = out.emit(
                f"{self._only_valid(reduction.args[0], identity(reduction), masked)}.to(tl.float64)"
            )
            term = out.emit(f"{wide} * {wide}") if reduction.op == "sumsq" else wide
            if slot in self.sums:
                total = self.sums[slot]
                more = combine(reduction, total, term)
                out.write(f"{total} = tl.where({holds}, {more}, {total})" if holds else f"{total} = {more}")
            else:
                self._store_along_lines(slot, out.collapse(reduction, term, axis=1))
        if holds:
            out.write(f"whole = tl.where({holds}, whole, tile)\ntile += {holds}.to(tl.int64)")
        else:
            out.write("tile += 1")

    def _only_valid(self, source: Node, fill: float, masked: bool) -> str:
        value = self.out.values[source]
        return f"tl.where(valid, {value}, {literal(fill, self.out.real, '[]')})" if masked else value

    def _load(self, slot: Slot, place: Place) -> str:
        out, half = self.out, slot.per_block
        if not slot.is_packed:
            return out.emit(place.load())
        packed = out.emit(place._replace(pointers=out.emit(f"{place.pointers} + within % {half}")).load())
        return out.emit(f"({packed}.to(tl.int32) << tl.where(within < {half}, 28, 24)) >> 28")

    def _store_packed(self, place: Place, codes: str) -> None:
        out, half = self.out, BLOCK // 2
        shifted = out.emit(f"({codes} & 15).to(tl.int32) << tl.where(within < {half}, 0, 4) + starts * 0")
        packed = out.emit(f"tl.reduce(tl.reshape({shifted}, [{self.tile // BLOCK}, 2, {half}]), 1, add)")
        pointers = out.emit(f"{place.pointers} + tl.expand_dims(tl.arange(0, {half}), 0)")
        out.write(place._replace(pointers=pointers).store(packed, "int8"))

    def _partials(self, slot: Slot) -> str:
        start = reduction_word(self.sweep, list(self.sweep.reductions).index(slot), geometry.START)
        return f"partials + {cell(self.columns.partials[self.number])} + {start}"

    def _store_along_lines(self, slot: Slot, part: str) -> None:
        out = self.out
        number, value = out.emit("outer * line_count + line"), out.emit(f"tl.expand_dims({part}, 1)")
        total, parts = pointer(self.addresses[slot], "float64"), out.emit("column_blocks + line * 0")
        out.write(f"tl.store({total} + {number}, {value}, (line < last_line) & ({parts} == 1))")
        place = f"{self._partials(slot)} + {number} * column_blocks + column_block"
        out.write(f"tl.store({place}, {value}, (line < last_line) & ({parts} > 1))")

    def end(self) -> None:
        out = self.out
        for slot, total in self.sums.items():
            reduction = self.sweep.reductions[slot]
            if direction(reduction) == "all":
                lanes = out.emit(f"tl.reshape({total}, [{self.whole}])") if self.row_length else total
                out.write(f"tl.store({self._partials(slot)} + chunk, {out.collapse(reduction, lanes)})")
                continue
            pitch = reduction_word(self.sweep, list(self.sweep.reductions).index(slot), geometry.PITCH)
            columns = out.emit(f"first_column + tl.arange(0, {_TILE_WIDTH})")
            place = f"{self._partials(slot)} + part * {pitch} + {columns}"
            out.write(f"tl.store({place}, {out.collapse(reduction, total)}, {columns} < width)")


def render_sweep(name: str, program: Program, number: int, sweep: Sweep, mapped: bool) -> Source:
    """The kernel for a lowered sweep."""
    renderer = _Renderer(name, program, number, sweep, mapped or sweep.needs_lines)
    renderer.begin(program)
    if not sweep.body:
        return Source(name, "sweep", str(renderer.out))
    if not sweep.needs_lines:
        renderer.whole_tiles()
    renderer.masked_tiles()
    renderer.end()
    limit = _most_registers(sweep, mapped)
    return Source(name, "sweep", str(renderer.out), tile=renderer.whole, most_registers=limit)
