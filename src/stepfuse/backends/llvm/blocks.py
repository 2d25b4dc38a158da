"""Renders the loops for a sweep that has low-bit state.

A block's scale needs all its elements, and their codes need the scale. So a tile of blocks is visited in
*phases*, which alternate between values for each block and values for each element. Values pass between
phases on the stack, and only the last one stores. The tile is first tried with every `likely` condition
taken as true, and done again in full if one was not. A block with padding is always done in full.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from stepfuse.backends.llvm.body import LANES, Body
from stepfuse.backends.llvm.instructions import TYPES, Register, item_of, literal
from stepfuse.compiler.lowering import speculated
from stepfuse.compiler.stages import Sweep
from stepfuse.ir.dtypes import ITEMSIZE
from stepfuse.ir.graph import BLOCK, Node, Slot, walk

_TILE_BLOCKS = LANES  # so that one vector holds a value for each
_TILE = _TILE_BLOCKS * BLOCK
_HALF = BLOCK // 2
_CACHE_LINE = 64  # bytes


def _phases(sweep: Sweep, guards: Sequence[Node], loads: Mapping[Node, Node]) -> list[list[Node]]:
    """The nodes that each phase computes. Even phases are for blocks, and odd ones for elements."""
    roots = [*guards, *(value.args[0] for value in sweep.reductions.values()), *sweep.array_stores.values()]
    order = walk(roots, stop=lambda value: value.op == "spread")
    order = [value for value in order if value.op != "spread" or value in loads]
    earliest: dict[Node, int] = {}
    for value in order:
        load = loads.get(value)
        phases = [earliest.get(arg, 0) for arg in value.args if load is None]
        phase = max(phases, default=0)
        if value.op == "block_max":
            phase = (phase | 1) + 1
        elif value.op == "index" or (load and load.attr.per_block != 1) or any(p % 2 for p in phases):
            phase |= 1
        earliest[value] = phase
    last = max(earliest.values(), default=0) | 1
    # An element's value is computed when it is first needed, so that few wait on the stack.
    needed = dict.fromkeys(roots, last)
    chosen: dict[Node, int] = {}
    for value in reversed(order):
        chosen[value] = needed[value] if earliest[value] % 2 else earliest[value]
        for arg in value.args:
            needed[arg] = min(needed.get(arg, last), chosen[value] - (value.op == "block_max"))
    return [[value for value in order if chosen[value] == phase] for phase in range(last + 1)]


class BlockBody(Body):
    """The loops over `lines` lines of `count` elements: whole blocks, or else one whose end is padding."""

    def render(self) -> None:
        out = self.out
        self._begin()
        self.gathered: dict[Node | Slot, Register] = {}  # each block's maximum or scale, on the stack
        self.known: dict[Node, Register] = {}  # in the phase that is being rendered
        self.totals = {k: self._stack(self._identity(k).item, LANES) for k in self.whole}
        for k, place in self.totals.items():
            out.store(self._identity(k), place)
        # For each place in a block, all ones unless it is padding.
        self.masks = self._stack("i32", BLOCK)
        limit = out.splat(out.cast("trunc", Register("%count", "i64"), "i32"), LANES)
        for start in range(0, BLOCK, LANES):
            is_valid = out.binary(
                "icmp slt", out.binary("add", self.ramp, literal(start, "i32", LANES)), limit
            )
            out.store(out.cast("sext", is_valid, "i32"), out.place(self.masks.name, "i32", start))
        with self._loop_to("%lines") as line, self._loop_to("%count", _TILE) as column:
            self._tile(line, column)
        for k, place in self.totals.items():
            total = out.load(place, self._identity(k).item, LANES)
            self._add_lanes(k, total, self.bases[k])

    def _stack(self, item: str, count: int) -> Register:
        place = Register(f"%stack{len(self.out.allocations)}", "ptr")
        self.out.allocations.append(f"  {place.name} = alloca [{count} x {item}], align 64")
        return place

    def _label(self) -> str:
        """Starts a basic block, and returns its name."""
        name = f"b{len(self.out.lines)}"
        self.out.lines += [f"  br label %{name}", f"{name}:"]
        return name

    @contextlib.contextmanager
    def _loop_to(self, stop: str, step: int = 1) -> Iterator[Register]:
        """A loop that runs at least once."""
        out, before = self.out, self._label()
        head = self._label()
        counter = out.emit(f"phi i64 [0, %{before}], [%{head}.next, %{head}.end]", "i64")
        yield counter
        out.lines += [f"  br label %{head}.end", f"{head}.end:", f"  %{head}.next = add {counter}, {step}"]
        more = out.emit(f"icmp slt i64 %{head}.next, {stop}", "i1")
        out.lines += [f"  br {more}, label %{head}, label %{head}.done", f"{head}.done:"]

    def _int(self, text: str) -> Register:
        return self.out.emit(text, "i64")

    def _tile(self, line: Register, start: Register) -> None:
        out = self.out
        left = self._int(f"add {self._int(f'sub i64 %count, {start.name}')}, {BLOCK - 1}")
        blocks = self._int(f"udiv {left}, {BLOCK}")
        self.blocks = out.intrinsic("umin", blocks, literal(_TILE_BLOCKS, "i64"))
        first_block = self._int(f"udiv {start}, {BLOCK}")
        self.places = {}
        for slot, base, step in zip(self.sweep.operands, self.bases, self.steps):
            own = out.place(base.name, "i8", out.binary("mul", line, step).name)
            offset = self._int(f"mul {first_block}, {slot.per_block}") if slot.per_block else start
            self.places[slot] = out.place(own.name, TYPES[slot.dtype], offset.name)
        first = self._int(f"add {self._int(f'mul {line}, %width')}, %first")
        self.first_index = out.cast("trunc", out.binary("add", first, start), "i32")
        fast, guards = speculated(self.sweep)
        if guards:
            is_whole = out.emit(f"icmp sge i64 %count, {BLOCK}", "i1")
            out.lines += [f"  br {is_whole}, label %whole, label %in_full", "whole:"]
            self._attempt(fast, guards)
            out.lines += ["  br label %tile_done", "in_full:"]
        self._attempt(self.sweep, [])
        out.lines += ["  br label %tile_done", "tile_done:"]

    def _attempt(self, sweep: Sweep, guards: Sequence[Node]) -> None:
        """Runs a tile through every phase. It leaves for `in_full` before the last, if a guard is false."""
        self.loads = {**self.sweep.loads, **sweep.loads}  # a guard may read what the shorter sweep does not
        out, phases = self.out, _phases(sweep, guards, self.loads)
        self.current, self.kept = sweep, dict[Node, Register]()
        self.has_padding = not guards
        self.for_blocks = {value for values in phases[::2] for value in values}
        stored = [*(value.args[0] for value in sweep.reductions.values()), *sweep.array_stores.values()]
        holds = literal(1, "i1")
        for number, values in enumerate(phases):
            is_last = number == len(phases) - 1
            # The next phase's maxima are taken in this one.
            users = [v for own in phases[number + 1 : number + 2] for v in own if v.op != "block_max"]
            users += [v for own in phases[number + 2 :] for v in own]
            later = {arg for user in users for arg in user.args}
            keep = [] if is_last else [value for value in values if value in later or value in stored]
            if is_last and guards:
                out.lines += [f"  br {holds}, label %as_expected, label %in_full", "as_expected:"]
            self.in_block_phase = number % 2 == 0
            if self.in_block_phase:
                self._block_phase(values, keep)
                for guard in filter(values.__contains__, guards):
                    holds = out.binary("and", holds, self._holds_for_all(self.known[guard]))
                continue
            peaks = [] if is_last else [value for value in phases[number + 1] if value.op == "block_max"]
            with self._loop_to(self.blocks.name) as self.block:
                self._element_phase(values, keep, peaks, is_last)

    def _block_phase(self, values: Sequence[Node], keep: Sequence[Node]) -> None:
        """Computes values for all the tile's blocks at once. Lanes beyond its last block hold anything."""
        out = self.out
        for slot in (self.loads[value].attr for value in values if value in self.loads):
            item = TYPES[slot.dtype]
            self.gathered[slot] = self._stack(item, _TILE_BLOCKS)
            with self._loop_to(self.blocks.name) as block:
                scale = out.load(out.place(self.places[slot].name, item, block.name), item)
                out.store(scale, out.place(self.gathered[slot].name, item, block.name))
        self.offset, self.known = literal(0, "i64"), {}
        self._compute(values, keep)

    def _holds_for_all(self, guard: Register) -> Register:
        out = self.out
        is_beyond = out.binary("icmp sge", self.ramp, out.splat(out.cast("trunc", self.blocks, "i32"), LANES))
        flags = out.select(is_beyond, is_beyond, guard)
        return out.emit(f"icmp eq {out.emit(f'bitcast {flags} to i{LANES}', f'i{LANES}')}, -1", "i1")

    def _value(self, value: Node) -> Register:
        """A value in this phase, wherever it was computed."""
        if value not in self.known:
            if value not in self.kept:
                self.known[value] = self.out.values[value]
            elif value in self.for_blocks and not self.in_block_phase:
                self.known[value] = self.out.splat(self._recall(value, self.block, 0), LANES)
            else:
                self.known[value] = self._recall(value, self.offset, LANES)
        return self.known[value]

    def _recall(self, value: Node, offset: Register, lanes: int) -> Register:
        out, item = self.out, "i32" if value.kind == "bool" else item_of(value, self.out.real)
        found = out.load(out.place(self.kept[value].name, item, offset.name), item, lanes)
        return out.binary("icmp slt", found, literal(0, "i32", lanes)) if value.kind == "bool" else found

    def _compute(self, values: Sequence[Node], keep: Sequence[Node]) -> None:
        out = self.out
        for value in values:
            load = self.loads.get(value)
            if load is not None:
                place = self.gathered[load.attr] if self.in_block_phase else self._place(load.attr)
                found = out.typed(load, out.load(place, TYPES[load.attr.dtype], LANES))
            elif value.op == "index":
                ramp = out.binary("add", self.ramp, literal(int(self.within.name), "i32", LANES))
                found = out.binary("add", self.block_index, ramp)
            elif value.op == "block_max":
                found = out.load(self.gathered[value], "i32", LANES)
            else:
                found = out.operate(value, [self._value(arg) for arg in value.args])
            self.known[value] = found
        for value in keep:
            found = self.known[value]
            found = out.cast("sext", found, "i32") if value.kind == "bool" else found
            if value not in self.kept:
                self.kept[value] = self._stack(found.item, _TILE_BLOCKS if self.in_block_phase else _TILE)
            out.store(found, out.place(self.kept[value].name, found.item, self.offset.name))

    def _place(self, slot: Slot) -> Register:
        if slot.is_packed:
            return self.out.place(self.unpacked[slot].name, "i8", self.within.name)
        offset = self.block if slot.per_block else self.offset
        return self.out.place(self.places[slot].name, TYPES[slot.dtype], offset.name)

    def _element_phase(
        self, values: Sequence[Node], keep: Sequence[Node], peaks: Sequence[Node], is_last: bool
    ) -> None:
        out, sweep = self.out, self.current
        stores = sweep.array_stores if is_last else {}
        self.unpacked = {slot: self._stack("i8", BLOCK) for slot in sweep.operands if slot.is_packed}
        for load in (self.loads[value] for value in values if value in self.loads):
            if load.attr.is_packed:
                self._unpack(load.attr)
        if is_last:
            self._prefetch()
        largest = dict.fromkeys(peaks, literal(0, "i32", LANES))
        first, self.known = self._int(f"mul {self.block}, {BLOCK}"), {}
        self.block_index = out.splat(
            out.binary("add", self.first_index, out.cast("trunc", first, "i32")), LANES
        )
        for start in range(0, BLOCK, LANES):
            self.within, self.offset = literal(start, "i64"), self._int(f"add {first}, {start}")
            self.known = {value: found for value, found in self.known.items() if value in self.for_blocks}
            self._compute(values, keep)
            mask = literal(-1, "i32", LANES)
            if self.has_padding:
                mask = out.load(out.place(self.masks.name, "i32", start), "i32", LANES)
            for value in peaks:
                words = out.binary("and", self._value(value.args[0]), mask)
                largest[value] = out.intrinsic("umax", largest[value], words)
            if is_last:
                self._store_all(mask)
        for value in peaks:
            self.gathered[value] = self._stack("i32", _TILE_BLOCKS)
            peak = out.intrinsic("vector.reduce.umax", largest[value], reduces=True)
            out.store(peak, out.place(self.gathered[value].name, "i32", self.block.name))
        for slot in stores:
            if slot.is_packed:
                self._pack(slot)

    def _prefetch(self) -> None:
        """Asks for this block of the next tile. Reading in bursts defeats the processor's own guess."""
        out = self.out
        out.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        for slot in self.sweep.reads:
            size = (slot.per_block or BLOCK) * ITEMSIZE[slot.dtype]
            block = out.place(self.places[slot].name, f"[{size} x i8]", self.block.name)
            for start in range(0, size, _CACHE_LINE):
                line = out.place(block.name, "i8", _TILE_BLOCKS * size + start)
                out.lines.append(f"  call void @llvm.prefetch.p0({line}, i32 0, i32 3, i32 1)")

    def _store_all(self, mask: Register) -> None:
        out, sweep = self.out, self.current
        for slot, source in sweep.array_stores.items():
            value = self._value(source)
            if slot.per_block == 1:
                value = out.emit(f"extractelement {value}, i32 0", value.item)
            elif slot.is_packed:
                value = out.binary("and", value, mask)
            narrowed = out.cast("trunc" if source.kind == "word" else "resize", value, TYPES[slot.dtype])
            out.store(narrowed, self._place(slot))
        for (k, place), reduction in zip(self.totals.items(), sweep.reductions.values()):
            total = out.load(place, self._identity(k).item, LANES)
            more = self._accumulate(reduction, self._value(reduction.args[0]), total)
            out.store(out.select(out.binary("icmp slt", mask, literal(0, "i32", LANES)), more, total), place)

    def _bytes(self, slot: Slot) -> Register:
        return self.out.place(self.places[slot].name, f"[{_HALF} x i8]", self.block.name)

    def _unpack(self, slot: Slot) -> None:
        out, four = self.out, literal(4, "i8", _HALF)
        packed = out.load(self._bytes(slot), "i8", _HALF)
        for start, high in ((0, out.binary("shl", packed, four)), (_HALF, packed)):
            out.store(out.binary("ashr", high, four), out.place(self.unpacked[slot].name, "i8", start))

    def _pack(self, slot: Slot) -> None:
        out = self.out
        low, high = (
            out.load(out.place(self.unpacked[slot].name, "i8", at), "i8", _HALF) for at in (0, _HALF)
        )
        low, high = (
            out.binary("and", low, literal(0xF, "i8", _HALF)),
            out.binary("shl", high, literal(4, "i8", _HALF)),
        )
        out.store(out.binary("or", low, high), self._bytes(slot))
