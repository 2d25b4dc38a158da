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
from stepfuse.ir.graph import BLOCK, Node, Slot, walk

_TILE_BLOCKS = 8
_TILE = _TILE_BLOCKS * BLOCK
_HALF = BLOCK // 2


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
        self.peaks: dict[Node, Register] = {}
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
        holds = self._stack("i1", 1)
        out.store(literal(1, "i1"), holds)
        for number, values in enumerate(phases):
            is_last = number == len(phases) - 1
            # The next phase's maxima are taken in this one.
            users = [v for own in phases[number + 1 : number + 2] for v in own if v.op != "block_max"]
            users += [v for own in phases[number + 2 :] for v in own]
            later = {arg for user in users for arg in user.args}
            keep = [] if is_last else [value for value in values if value in later or value in stored]
            if is_last and guards:
                out.lines += [
                    f"  br {out.load(holds, 'i1')}, label %as_expected, label %in_full",
                    "as_expected:",
                ]
            with self._loop_to(self.blocks.name) as self.block:
                if number % 2:
                    peaks = [] if is_last else [v for v in phases[number + 1] if v.op == "block_max"]
                    self._element_phase(values, keep, peaks, is_last)
                    continue
                self.offset, self.known = self.block, {}
                self._compute(values, keep, 0)
                for guard in filter(values.__contains__, guards):
                    out.store(out.binary("and", out.load(holds, "i1"), self.known[guard]), holds)

    def _value(self, value: Node, lanes: int) -> Register:
        """A value in this phase, wherever it was computed."""
        out = self.out
        if value not in self.known:
            item = item_of(value, out.real)
            if value not in self.kept:
                found = out.values[value]
                self.known[value] = found if lanes else out.emit(f"extractelement {found}, i32 0", item)
            elif value in self.for_blocks:
                found = self._recall(value, self.block, 0)
                self.known[value] = out.splat(found, lanes) if lanes else found
            else:
                self.known[value] = self._recall(value, self.offset, lanes)
        return self.known[value]

    def _recall(self, value: Node, offset: Register, lanes: int) -> Register:
        out, item = self.out, "i32" if value.kind == "bool" else item_of(value, self.out.real)
        found = out.load(out.place(self.kept[value].name, item, offset.name), item, lanes)
        return out.binary("icmp slt", found, literal(0, "i32", lanes)) if value.kind == "bool" else found

    def _compute(self, values: Sequence[Node], keep: Sequence[Node], lanes: int) -> None:
        out = self.out
        for value in values:
            load = self.loads.get(value)
            if load is not None:
                found = out.typed(load, out.load(self._place(load.attr), TYPES[load.attr.dtype], lanes))
            elif value.op == "index":
                ramp = out.binary("add", self.ramp, literal(int(self.within.name), "i32", lanes))
                found = out.binary("add", self.block_index, ramp)
            elif value.op == "block_max":
                found = out.intrinsic(
                    "vector.reduce.umax", out.load(self._peak(value), "i32", LANES), reduces=True
                )
            else:
                found = out.operate(value, [self._value(arg, lanes) for arg in value.args])
            self.known[value] = found
        for value in keep:
            found = self.known[value]
            found = out.cast("sext", found, "i32") if value.kind == "bool" else found
            if value not in self.kept:
                self.kept[value] = self._stack(found.item, _TILE if lanes else _TILE_BLOCKS)
            out.store(found, out.place(self.kept[value].name, found.item, self.offset.name))

    def _peak(self, value: Node) -> Register:
        """Where a block's maximum waits, still spread over the lanes of a vector."""
        return self.out.place(self.peaks[value].name, f"[{LANES} x i32]", self.block.name)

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
        self.peaks = {value: self._stack("i32", _TILE_BLOCKS * LANES) for value in peaks}
        self.unpacked = {slot: self._stack("i8", BLOCK) for slot in sweep.operands if slot.is_packed}
        for load in (self.loads[value] for value in values if value in self.loads):
            if load.attr.is_packed:
                self._unpack(load.attr)
        largest = dict.fromkeys(peaks, literal(0, "i32", LANES))
        first, self.known = self._int(f"mul {self.block}, {BLOCK}"), {}
        self.block_index = out.splat(
            out.binary("add", self.first_index, out.cast("trunc", first, "i32")), LANES
        )
        for start in range(0, BLOCK, LANES):
            self.within, self.offset = literal(start, "i64"), self._int(f"add {first}, {start}")
            self.known = {value: found for value, found in self.known.items() if value in self.for_blocks}
            self._compute(values, keep, LANES)
            mask = literal(-1, "i32", LANES)
            if self.has_padding:
                mask = out.load(out.place(self.masks.name, "i32", start), "i32", LANES)
            for value in peaks:
                words = out.binary("and", self._value(value.args[0], LANES), mask)
                largest[value] = out.intrinsic("umax", largest[value], words)
            if is_last:
                self._store_all(mask)
        for value in peaks:
            out.store(largest[value], self._peak(value))
        for slot in stores:
            if slot.is_packed:
                self._pack(slot)

    def _store_all(self, mask: Register) -> None:
        out, sweep = self.out, self.current
        for slot, source in sweep.array_stores.items():
            value = self._value(source, LANES)
            if slot.per_block == 1:
                value = out.emit(f"extractelement {value}, i32 0", value.item)
            elif slot.is_packed:
                value = out.binary("and", value, mask)
            narrowed = out.cast("trunc" if source.kind == "word" else "resize", value, TYPES[slot.dtype])
            out.store(narrowed, self._place(slot))
        for (k, place), reduction in zip(self.totals.items(), sweep.reductions.values()):
            total = out.load(place, self._identity(k).item, LANES)
            more = self._accumulate(reduction, self._value(reduction.args[0], LANES), total)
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
