"""Renders the kernel that visits one chunk of elements, a tile at a time.

The body appears twice. Whole tiles of flat, 16-byte-aligned memory take the first copy, which has no masks
and moves 128 bits at a time. All else takes the second. With 8-bit state a tile has one row for each block.
"""

from __future__ import annotations

from collections.abc import Callable

from stepfuse.backends.table import ACTIVE, LINE_COUNT, LINES, MAPPED, PITCH, WIDTH, Columns
from stepfuse.backends.triton import addressing
from stepfuse.backends.triton.addressing import Place
from stepfuse.backends.triton.operators import Function, combine, identity, literal, pointer
from stepfuse.lang.graph import BLOCK, Node, Slot
from stepfuse.lang.program import Pass, Program

CHUNK = 8192  # elements; fixed, so that reductions add in one order on every run
THREADS = 128
_ALIGNMENT = 16


def _tiles(stage: Pass) -> tuple[int, int]:
    """The elements in a whole tile, and in a masked one."""
    # Eight elements a thread fill 128 bits of a 16-bit type. A light pass needs more loads in flight.
    whole = THREADS * (16 if stage.bytes_per_element <= 4 else 8)
    # Each masked element has an address of its own, and the kernel's registers would go to holding those.
    # Reductions pay that price, so that their order of addition does not depend on alignment.
    return whole, whole if stage.reductions else THREADS * 2


class _Sweep:
    def __init__(self, name: str, program: Program, stage: Pass) -> None:
        self.out = Function(name, program.compute)
        self.stage, self.columns, self.blocked = stage, Columns(program), program.blocked
        self.whole, self.masked = _tiles(stage)
        self.addresses: dict[Slot, str] = {}
        self.uniforms: dict[Node, str] = {}
        self.sums: list[str] = []

    def begin(self, prepared: bool) -> None:
        """Finds the chunk's task, and reads what all its tiles share."""
        out = self.out
        enabled = "tl.load(uniforms + task)" if prepared else f"tl.load(row + {ACTIVE} * tasks)"
        out.write(f"""
            chunk = tl.program_id(0).to(tl.int64)
            task = tl.full([], 0, tl.int64)
            span = tasks
            while span > 1:
                half = span >> 1
                task = tl.where(tl.load(firsts + task + half) <= chunk, task + half, task)
                span -= half
            row = table + task
            width = tl.load(row + {WIDTH} * tasks)
            pitch = tl.load(row + {PITCH} * tasks)
            line_count = tl.load(row + {LINE_COUNT} * tasks)
            start = (chunk - tl.load(firsts + task)) * {CHUNK}
            stop = tl.where({enabled} != 0, tl.minimum(start + {CHUNK}, line_count * pitch), start)
            tile = start // {self.whole}
        """)
        for slot in self.stage.slots:
            self.addresses[slot] = out.emit(f"tl.load(row + {self.columns.address[slot]} * tasks)")
        for index, scalar in enumerate(self.stage.uniforms, 1):
            dtype = out.real if scalar.kind == "real" else "uint32"
            self.uniforms[scalar] = out.emit(f"tl.load(uniforms + {index} * tasks + task).to(tl.{dtype})")
        shape = f"[{self.whole // BLOCK}, {BLOCK}]" if self.blocked else f"[{self.whole}]"
        self.sums = [out.emit(literal(identity(r), "float64", shape)) for r in self.stage.reductions]

    def _shape_tiles(self, size: int) -> None:
        """Defines the positions within a tile, and spreads the scalars over it."""
        out = self.out
        if self.blocked:
            out.write(f"blocks = tl.expand_dims(tl.arange(0, {size // BLOCK}), 1)")
            out.write(f"within = tl.expand_dims(tl.arange(0, {BLOCK}), 0)")
        out.write(f"ramp = blocks * {BLOCK} + within" if self.blocked else f"ramp = tl.arange(0, {size})")
        # As narrow as can be, so that what depends on a block alone stays one value for each block.
        shape = f"[{size // BLOCK}, 1]" if self.blocked else f"[{size}]"
        for current in self.stage.body:
            if current.op == "spread":
                out.values[current] = out.emit(self._spread(current.args[0], shape))

    def _spread(self, scalar: Node, shape: str) -> str:
        if scalar.op == "const":
            return literal(scalar.attr, self.out.real, shape)
        spread = f"tl.broadcast_to({self.uniforms[scalar]}, {shape})"
        return f"{spread} != 0" if scalar.kind == "bool" else spread

    def whole_tiles(self, mapped: bool) -> None:
        out, size = self.out, self.whole
        swept = [address for slot, address in self.addresses.items() if slot.per == "element"]
        odd = [f"(({' | '.join(swept)}) & {_ALIGNMENT - 1})"] if swept else []
        odd.append("(line_count - 1)")
        if mapped:
            odd += [f"tl.load(row + {column} * tasks)" for column in (MAPPED, LINES)]
        out.write(f"whole = tl.where(({' | '.join(odd)}) == 0, tl.minimum(stop, width) // {size}, tile)")
        self._shape_tiles(size)

        def place(slot: Slot) -> Place:
            base = pointer(self.addresses[slot], slot.dtype)
            if slot.per == "block":
                return Place(out.emit(f"{base} + tile * {size // BLOCK} + blocks"))
            return Place(out.emit(f"tl.multiple_of({base}, {_ALIGNMENT}) + tile * {size} + ramp"))

        with out.block("while tile < whole"):
            self._body(place, f"(tile * {size} + ramp)", masked=False)

    def other_tiles(self, mapped: bool) -> None:
        out, size = self.out, self.masked
        out.write(f"tile *= {self.whole // size}")
        self._shape_tiles(size)

        def place(slot: Slot) -> Place:
            offset, mask = addressing.offset(out, slot, self.columns.map[slot] if mapped else None)
            return Place(out.emit(f"{pointer(self.addresses[slot], slot.dtype)} + {offset}"), mask)

        with out.block(f"while tile * {size} < stop"):
            addressing.locate(out, size, self.blocked, mapped)
            self._body(place, "element", masked=True)

    def _body(self, place: Callable[[Slot], Place], index: str, masked: bool) -> None:
        out, stage = self.out, self.stage
        places = {slot: place(slot) for slot in stage.slots}
        # All loads come first, so that they are in flight together.
        loaded = {slot: out.emit(places[slot].load()) for slot in stage.reads}
        for current in stage.body:
            if current.op == "load":
                out.values[current] = out.emit(f"{loaded[current.attr]}.to(tl.{out.real})")
            elif current.op == "load_bits":
                out.values[current] = out.emit(f"{loaded[current.attr]}.to(tl.int32).to(tl.uint32)")
            elif current.op == "index":
                out.values[current] = out.emit(f"{index}.to(tl.uint32)")
            elif current.op == "block_max":
                out.values[current] = out.emit(self._block_max(self._only_valid(current, 0.0, masked)))
            elif current.op != "spread":
                out.values[current] = out.emit(out.operate(current))
        if stage.reads and stage.stores:
            # Triton may give the load and the store of one address to different threads.
            out.write("tl.debug_barrier()")
        for slot, source in stage.stores.items():
            out.write(places[slot].store(out.values[source], slot.dtype))
        for reduction, total in zip(stage.reductions, self.sums):
            wide = out.emit(f"{self._only_valid(reduction, identity(reduction), masked)}.to(tl.float64)")
            term = f"{wide} * {wide}" if reduction.op == "sumsq" else wide
            out.write(f"{total} = {combine(reduction, total, term)}")
        out.write("tile += 1")

    def _only_valid(self, reduction: Node, fill: float, masked: bool) -> str:
        value = self.out.values[reduction.args[0]]
        return f"tl.where(valid, {value}, {literal(fill, self.out.real, '[]')})" if masked else value

    def _block_max(self, value: str) -> str:
        # Non-negative floats order as their bits do, with NaN above them all.
        words = f"{value}.to(tl.{self.out.real.replace('float', 'int')}, bitcast=True)"
        return f"tl.expand_dims(tl.reduce({words}, 1, larger), 1).to(tl.{self.out.real}, bitcast=True)"

    def end(self) -> None:
        out = self.out
        for k, (reduction, total) in enumerate(zip(self.stage.reductions, self.sums)):
            lanes = out.emit(f"tl.reshape({total}, [{self.whole}])") if self.blocked else total
            part = out.collapse(reduction, lanes)
            out.write(f"tl.store(partials + chunk * {len(self.sums)} + {k}, {part})")


def render_sweep(name: str, program: Program, stage: Pass, mapped: bool, prepared: bool) -> str:
    """The kernel's text. Unless the pass is `prepared`, every active task runs."""
    sweep = _Sweep(name, program, stage)
    sweep.begin(prepared)
    sweep.whole_tiles(mapped)
    sweep.other_tiles(mapped)
    sweep.end()
    return str(sweep.out)
