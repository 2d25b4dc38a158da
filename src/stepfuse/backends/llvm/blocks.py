"""Renders the loops for a sweep that has low-bit state.

A block's scale needs all its elements, and their codes need the scale. So a tile of blocks is visited in
*phases*, which alternate between values for each block and values for each element. Values pass between
phases on the stack, and only the last one stores. The tile is first tried with every `likely` condition
taken as true, and done again in full if one was not. A block with padding is always done in full.
"""

from collections.abc import Mapping, Sequence

from stepfuse.backends.llvm.body import Body
from stepfuse.backends.llvm.instructions import LANES, Array, Value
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
    roots = [*guards, *sweep.results]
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
        self.totals = {}
        for slot, identity in self.identities("all").items():
            self.totals[slot] = self._stack(identity.item, LANES)
            self.totals[slot].store(identity)
        self.masks = self._stack("i32", BLOCK)  # for each place in a block, all ones unless it is padding
        for start in range(0, BLOCK, LANES):
            self.masks[start] = self.is_before(self.count, start).cast("sext", "i32")
        with out.loop(self.lines) as line, out.loop(self.count, _TILE) as column:
            self._tile(line, column)
        for slot, total in self.totals.items():
            self.add_lanes(slot, total[0], self.bases[slot])

    def _stack(self, item: str, count: int) -> Array:
        return Array(self.out, self.out.reserve(f"[{count} x {item}]"), item)

    def _tile(self, line: Value, column: Value) -> None:
        out = self.out
        blocks_left = (self.count - column + (BLOCK - 1)) // BLOCK
        self.blocks = out.intrinsic("umin", *out.alike(blocks_left, _TILE_BLOCKS))
        self.places = {
            slot: start + (column // BLOCK * slot.per_block if slot.per_block else column)
            for slot, start in self.line_starts(line).items()
        }
        self.first_index = (line * self.width + self.first + column).cast("trunc", "i32")
        fast, guards = speculated(self.sweep)
        if guards:
            out.write(f"br {self.count.apply('icmp sge', BLOCK)}, label %whole, label %in_full", "whole:")
            self._attempt(fast, guards)
            out.write("br label %tile_done", "in_full:")
        self._attempt(self.sweep, [])
        out.write("br label %tile_done", "tile_done:")

    def _attempt(self, sweep: Sweep, guards: Sequence[Node]) -> None:
        """Runs a tile through every phase. It leaves for `in_full` before the last, if a guard is false."""
        self.loads = {**self.sweep.loads, **sweep.loads}  # a guard may read what the shorter sweep does not
        out, phases = self.out, _phases(sweep, guards, self.loads)
        self.has_padding = not guards
        self.for_blocks = {value for values in phases[::2] for value in values}
        self.kept: dict[Node, Array] = {}  # what waits on the stack for a later phase
        holds = out.literal(1, "i1")
        for number, values in enumerate(phases[:-1]):
            peaks = [value for value in phases[number + 1] if value.op == "block_max"]  # taken in this phase
            users = [value for later in phases[number + 1 :] for value in later if value not in peaks]
            needed = {*sweep.results, *(arg for user in users for arg in user.args)}
            if number % 2:
                self._element_phase(values, needed, peaks)
                continue
            known = self._block_phase(values, needed)
            for guard in filter(values.__contains__, guards):
                holds &= self._holds_for_all(known[guard])
        if guards:
            out.write(f"br {holds}, label %as_expected, label %in_full", "as_expected:")
        self._element_phase(phases[-1], set(), [], sweep)

    def _holds_for_all(self, guard: Value) -> Value:
        flags = self.out.where(self.is_before(self.blocks), guard, 1)
        return self.out.emit(f"bitcast {flags} to i{LANES}", f"i{LANES}").apply("icmp eq", -1)

    def _block_phase(self, values: Sequence[Node], needed: set[Node]) -> dict[Node, Value]:
        """Computes values for all the tile's blocks at once. Lanes beyond its last block hold anything."""
        out, known, offset = self.out, {}, self.out.literal(0, "i64")
        for value in filter(self.loads.__contains__, values):
            scales = self.places[self.loads[value].attr]
            gathered = self._stack(scales.item, _TILE_BLOCKS)
            with out.loop(self.blocks) as block:
                gathered[block] = (scales + block).load()
            known[value] = out.typed(self.loads[value], gathered[0])
        for value in values:
            if value.op == "block_max":
                self._value(value, known, offset)
            elif value not in known:
                known[value] = out.operate(value, [self._value(arg, known, offset) for arg in value.args])
        self._keep([value for value in values if value in needed and value not in self.kept], known, offset)
        return known

    def _value(
        self, value: Node, known: dict[Node, Value], offset: Value, block: Value | None = None
    ) -> Value:
        """A vector from this phase or an earlier one. With a `block`, it is for that block's elements."""
        if value not in known and value in self.kept:
            kept = self.kept[value]
            found = (kept + block).load() if block and value in self.for_blocks else kept[offset]
            found = found.apply("icmp slt", 0) if value.kind == "bool" else found
            known[value] = found if found.lanes else found.splat()
        return known.get(value) or self.out.values[value]

    def _keep(self, values: Sequence[Node], known: Mapping[Node, Value], offset: Value) -> None:
        for value in values:
            found = known[value].cast("sext", "i32") if value.kind == "bool" else known[value]
            if value not in self.kept:
                self.kept[value] = self._stack(
                    found.item, _TILE_BLOCKS if value in self.for_blocks else _TILE
                )
            self.kept[value][offset] = found

    def _element_phase(
        self, values: Sequence[Node], needed: set[Node], peaks: Sequence[Node], storing: Sweep | None = None
    ) -> None:
        """Computes values for each block's elements in turn, and the block's largest of some words."""
        out, known = self.out, dict[Node, Value]()
        with out.loop(self.blocks) as block:
            first = block * BLOCK
            places = self._open(block, {self.loads[value].attr for value in values if value in self.loads})
            if storing:
                self._prefetch_block(block)
            largest = dict.fromkeys(peaks, out.literal(0, "i32", LANES))
            index = (self.first_index + first.cast("trunc", "i32")).splat()
            for start in range(0, BLOCK, LANES):
                offset = first + start
                known = {value: found for value, found in known.items() if value in self.for_blocks}
                for value in values:
                    if load := self.loads.get(value):
                        known[value] = out.typed(load, places[load.attr][start])
                    elif value.op == "index":
                        known[value] = index + (out.lane_numbers + start)
                    else:
                        known[value] = out.operate(
                            value, [self._value(a, known, offset, block) for a in value.args]
                        )
                self._keep([value for value in values if value in needed], known, offset)
                mask = self.masks[start] if self.has_padding else out.literal(-1, "i32", LANES)
                for peak in peaks:
                    words = self._value(peak.args[0], known, offset, block) & mask
                    largest[peak] = out.intrinsic("umax", largest[peak], words)
                if storing:
                    results = [self._value(value, known, offset, block) for value in storing.results]
                    self._store(results, places, start, mask)
            for peak in peaks:
                self.kept[peak] = self._stack("i32", _TILE_BLOCKS)
                self.kept[peak][block] = out.intrinsic("vector.reduce.umax", largest[peak])
            for slot in storing.array_stores if storing else ():
                if slot.is_packed:
                    low, high = places[slot].load(_HALF), (places[slot] + _HALF).load(_HALF)
                    self.places[slot][block * _HALF] = low & 0xF | high << 4

    def _open(self, block: Value, reads: set[Slot]) -> dict[Slot, Array]:
        """Where a block's items are. Packed codes have a byte each on the stack, and are unpacked if read."""
        places = {slot: place + block * (slot.per_block or BLOCK) for slot, place in self.places.items()}
        for slot, place in places.items():
            if slot.is_packed:
                places[slot] = self._stack("i8", BLOCK)
            if slot.is_packed and slot in reads:
                packed = place.load(_HALF)
                places[slot][0], places[slot][_HALF] = (packed << 4).apply("ashr", 4), packed.apply("ashr", 4)
        return places

    def _prefetch_block(self, block: Value) -> None:
        """Asks for this block of the next tile. Reading in bursts defeats the processor's own guess."""
        for slot in self.sweep.reads:
            items = slot.per_block or BLOCK
            place, size = self.places[slot] + block * items, items * ITEMSIZE[slot.dtype]
            for start in range(0, size, _CACHE_LINE):
                place.prefetch(_TILE_BLOCKS * size + start)

    def _store(self, results: Sequence[Value], places: Mapping[Slot, Array], start: int, mask: Value) -> None:
        """Takes a vector of each of the sweep's results."""
        for slot, value in zip([*self.totals, *self.sweep.array_stores], results):
            if slot in self.totals:
                total = self.totals[slot][0]
                more = self.accumulate(slot, value, total)
                self.totals[slot][0] = self.out.where(mask.apply("icmp slt", 0), more, total)
            elif slot.per_block == 1:
                places[slot].store(value.lane(0))
            else:
                places[slot][start] = value & mask if slot.is_packed else value
