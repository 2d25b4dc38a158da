"""Renders the loops that visit a sweep's elements, a vector at a time."""

import math
from typing import Any

from stepfuse.backends.llvm.instructions import LANES, TYPES, Array, Function, Value, item_of
from stepfuse.compiler.stages import Sweep, direction
from stepfuse.ir.extents import ELEMENT
from stepfuse.ir.graph import Node, Slot

PARAMETERS = "ptr %pointers, ptr %uniforms, i64 %first, i64 %count, i64 %lines, i64 %width"
_BYTES_AHEAD = 8192


class Body:
    """The loops over `lines` lines of `count` elements: whole vectors, or else one whose end is padding.

    `pointers` holds two words for each operand and each reduction: its place, and its step between lines.
    `first` is the first element's index, and lines' indices lie `width` apart.
    """

    def __init__(self, sweep: Sweep, out: Function, prefetches: bool) -> None:
        self.sweep, self.out, self._prefetches = sweep, out, prefetches and sweep.lines is not None
        self.first, self.count, self.lines, self.width = (
            Value(out, name, "i64") for name in ("%first", "%count", "%lines", "%width")
        )
        self.bases = {
            slot: Array(out, out.word("%pointers", 2 * k, "ptr").load(), TYPES[slot.dtype])
            for k, slot in enumerate([*sweep.operands, *sweep.reductions])
        }
        self._steps = [out.word("%pointers", 2 * k + 1, "i64").load() for k in range(len(sweep.operands))]
        for current in sweep.body:
            if current.op == "spread" and current not in sweep.loads:
                out.values[current] = self._spread(current.args[0])

    def _spread(self, scalar: Node) -> Value:
        out, item = self.out, item_of(scalar, self.out.real)
        if scalar.op == "const":
            return out.literal(scalar.attr, item, LANES)
        value = out.word("%uniforms", self.sweep.uniforms.index(scalar), item_of(scalar, "double")).load()
        return value.cast("resize", item).splat()

    def line_starts(self, line: Value) -> dict[Slot, Array]:
        return {
            slot: (self.bases[slot].viewed("i8") + line * step).viewed(TYPES[slot.dtype])
            for slot, step in zip(self.sweep.operands, self._steps)
        }

    def is_before(self, limit: Value, first_lane: int = 0) -> Value:
        """Whether each lane's number is below a limit."""
        return (self.out.lane_numbers + first_lane).apply("icmp slt", limit.cast("trunc", "i32"))

    def render(self) -> None:
        is_valid, totals = self.is_before(self.count), self.identities("all")

        def finish(slot: Slot, lanes: Value, place: Array) -> None:
            # Masking inside the loop would give masked loads, which defeat AMD's prefetcher (4 times slower).
            self.add_lanes(slot, self.out.where(is_valid, lanes, self._identity(slot)), place)

        with self.out.loop(self.lines, 1, totals) as line:
            for slot, lanes in self._line(line, totals | self.identities("along lines")).items():
                if slot in totals:
                    totals[slot] = lanes
                else:
                    finish(slot, lanes, self.bases[slot] + line)
        for slot, lanes in totals.items():
            finish(slot, lanes, self.bases[slot])

    def _line(self, line: Value, totals: dict[Slot, Value]) -> dict[Slot, Value]:
        """Visits one line, and returns the reductions that gather in registers."""
        out, sweep, starts = self.out, self.sweep, self.line_starts(line)
        for current, load in sweep.loads.items():
            if sweep.is_per_line(load.attr):
                out.values[current] = out.typed(load, starts[load.attr].load()).splat()
        indices = out.lane_numbers + (self.first + line * self.width).cast("trunc", "i32")
        carried: dict[Any, Value] = {"index": indices, **totals}
        with out.loop(self.count, LANES, carried) as column:
            for current in sweep.body:
                if current not in out.values:
                    out.values[current] = self._element(current, starts, column, carried["index"])
            if self._prefetches:
                self._prefetch(starts, column)
            for slot, source in sweep.array_stores.items():
                starts[slot][column] = out.values[source]
            for slot, reduction in sweep.reductions.items():
                term = out.values[reduction.args[0]]
                if slot in carried:
                    carried[slot] = self.accumulate(slot, term, carried[slot])
                else:
                    self.bases[slot][column] = self.accumulate(slot, term, self.bases[slot][column])
            carried["index"] += LANES
        return {slot: carried[slot] for slot in totals}

    def _element(self, current: Node, starts: dict[Slot, Array], column: Value, indices: Value) -> Value:
        out, load = self.out, self.sweep.loads.get(current)
        if current.op == "index":
            return indices
        if load is None:
            return out.operate(current, [out.values[arg] for arg in current.args])
        slot = load.attr
        return out.typed(
            load, self._shifted(slot, starts[slot], column) if slot.shifts else starts[slot][column]
        )

    def _shifted(self, slot: Slot, line: Array, column: Value) -> Value:
        """A vector from other columns of a line."""
        out, order = self.out, list(range(LANES))
        columns = self.first % slot.shifts[0].width + column
        is_whole = all((s.width | (s.offset + (s.sign < 0))) % LANES == 0 for s in slot.shifts)
        if not is_whole:
            columns += out.lane_numbers.cast("zext", "i64")
        for shift in slot.shifts:
            columns, order = shift.source(columns), [shift.source(lane) for lane in order]
        if is_whole:  # the vector lies in one piece, if perhaps in another order
            value = line[columns & -LANES]
            return out.shuffle(value, value, [lane % LANES for lane in order])
        return out.by_lane(lambda own: (line + own).load(), line.item, columns)

    def _prefetch(self, starts: dict[Slot, Array], column: Value) -> None:
        """Asks early for later lines. The processor's own prefetcher falls behind where passes take turns.

        Lines that come one at a time, as a sparse gradient's rows do, have no neighbours worth fetching.
        """
        ahead = self.out.where(self.lines.apply("icmp ugt", 1), self.out.literal(_BYTES_AHEAD, "i64"), 0)
        for slot in self.sweep.reads:
            if slot.extent == ELEMENT:
                (starts[slot] + column).prefetch(ahead)

    def _identity(self, slot: Slot) -> Value:
        if self.sweep.reductions[slot].op == "max":  # it is exact in the narrower type, and faster
            return self.out.literal(-math.inf, self.out.real, LANES)
        return self.out.literal(0.0, "double", LANES)

    def identities(self, wanted: str) -> dict[Slot, Value]:
        """The start of each reduction in one direction."""
        found = self.sweep.reductions.items()
        return {slot: self._identity(slot) for slot, reduction in found if direction(reduction) == wanted}

    def _combine(self, slot: Slot, a: Value, b: Value) -> Value:
        if self.sweep.reductions[slot].op != "max":
            return a.apply("fadd", b)
        return self.out.where(b.apply("fcmp ogt", a) | b.apply("fcmp uno", b), b, a)

    def accumulate(self, slot: Slot, value: Value, total: Value) -> Value:
        term = value.cast("resize", total.item)
        if self.sweep.reductions[slot].op == "sumsq":
            term = term.apply("fmul", term)
        return self._combine(slot, total, term)

    def add_lanes(self, slot: Slot, lanes: Value, total: Array) -> None:
        """Combines a vector's lanes, half against half, and adds them to a total in memory."""
        while half := lanes.lanes // 2:
            low, high = (self.out.shuffle(lanes, lanes, range(start, start + half)) for start in (0, half))
            lanes = self._combine(slot, low, high)
        total.store(self._combine(slot, total.load(), lanes.lane(0).cast("resize", "double")))
