"""Renders the loops that visit a sweep's elements, a vector at a time."""

from __future__ import annotations

import math

from stepfuse.backends.llvm.instructions import TYPES, Function, Register, item_of, literal
from stepfuse.compiler.stages import Sweep, direction
from stepfuse.ir.extents import ELEMENT
from stepfuse.ir.graph import Node, Slot

LANES = 16  # the same on every processor, so that reductions are too; LLVM splits vectors to fit
_BYTES_AHEAD = 8192


class Body:
    """The loops over `lines` lines of `count` elements: whole vectors, or else one whose end is padding.

    `pointers` holds two words for each operand and each reduction: its place, and its step between lines.
    """

    def __init__(self, sweep: Sweep, out: Function, prefetches: bool = False) -> None:
        self.sweep, self.out, self._prefetches = sweep, out, prefetches and sweep.lines is not None
        self.ramp = Register(f"<{', '.join(f'i32 {lane}' for lane in range(LANES))}>", "i32", LANES)
        # Each reduction is numbered after the operands. Those of two kinds gather in registers.
        self.reductions = dict(enumerate(sweep.reductions.values(), len(sweep.operands)))
        self.whole = [k for k, value in self.reductions.items() if direction(value) == "all"]
        self.along = [k for k, value in self.reductions.items() if direction(value) == "along lines"]

    def render(self) -> None:
        self._begin()
        self._begin_line()
        self._loop()
        self._end_line()
        for k in self.whole:
            self._finish(k, self.bases[k])

    def _begin(self) -> None:
        out = self.out
        count = len(self.sweep.operands) + len(self.reductions)
        self.bases = [out.word("%pointers", 2 * k, "ptr") for k in range(count)]
        self.steps = [out.word("%pointers", 2 * k + 1, "i64") for k in range(len(self.sweep.operands))]
        for current in self.sweep.body:
            if current.op == "spread" and current not in self.sweep.loads:
                out.values[current] = self._spread(current.args[0])
        limit = out.splat(out.emit("trunc i64 %count to i32", "i32"), LANES)
        self.valid = out.binary("icmp slt", self.ramp, limit)

    def _begin_line(self) -> None:
        out, sweep = self.out, self.sweep
        out.lines += ["  br label %line", "line:", "  %l = phi i64 [0, %entry], [%next_line, %line_end]"]
        self.starts = {k: self._identity(k) for k in (*self.whole, *self.along)}
        for k in self.whole:
            self.starts[k] = self._phi(self.starts[k], "%entry", f"%r{k}", "%line_end")
        line = Register("%l", "i64")
        self.places = {
            slot: out.place(base.name, "i8", out.binary("mul", line, step).name)
            for slot, base, step in zip(sweep.operands, self.bases, self.steps)
        }
        for current, load in sweep.loads.items():
            if sweep.is_per_line(load.attr):
                value = out.typed(load, out.load(self.places[load.attr], TYPES[load.attr.dtype]))
                out.values[current] = out.splat(value, LANES)
        first = out.binary(
            "add", Register("%first", "i64"), out.binary("mul", line, Register("%width", "i64"))
        )
        self.first_index = out.binary("add", self.ramp, out.splat(out.cast("trunc", first, "i32"), LANES))

    def _loop(self) -> None:
        out, sweep = self.out, self.sweep
        out.lines += ["  br label %loop", "loop:", "  %i = phi i64 [0, %line], [%next, %loop]"]
        self.index = self._phi(self.first_index, "%line", "%later", "%loop")
        sums = {k: self._phi(start, "%line", f"%r{k}", "%loop") for k, start in self.starts.items()}
        for current in sweep.body:
            if current not in out.values:
                out.values[current] = self._element(current)
        if self._prefetches:
            self._prefetch()
        for slot, source in sweep.array_stores.items():
            self._store(slot, source)
        for k, reduction in self.reductions.items():
            if k in sums:
                total = self._accumulate(reduction, out.values[reduction.args[0]], sums[k])
                out.lines.append(f"  %r{k} = bitcast {total} to {total.type}")
            else:
                place = out.place(self.bases[k].name, "double", "%i")
                out.store(
                    self._accumulate(
                        reduction, out.values[reduction.args[0]], out.load(place, "double", LANES)
                    ),
                    place,
                )
        out.lines += [f"  %later = add {self.index}, {literal(LANES, 'i32', LANES).name}"]
        out.lines += [f"  %next = add i64 %i, {LANES}", "  %more = icmp slt i64 %next, %count"]
        out.lines += ["  br i1 %more, label %loop, label %line_end", "line_end:"]

    def _prefetch(self) -> None:
        """Asks early for later lines. The processor's own prefetcher falls behind where passes take turns.

        Lines that come one at a time, as a sparse gradient's rows do, have no neighbours worth fetching.
        """
        out = self.out
        ahead = out.emit(
            f"select {out.emit('icmp ugt i64 %lines, 1', 'i1')}, i64 {_BYTES_AHEAD}, i64 0", "i64"
        )
        out.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        for slot in self.sweep.reads:
            if slot.extent == ELEMENT:
                place = out.place(self._place(slot).name, "i8", ahead.name)
                out.lines.append(f"  call void @llvm.prefetch.p0({place}, i32 0, i32 3, i32 1)")

    def _end_line(self) -> None:
        out = self.out
        for k in self.along:
            self._finish(k, out.place(self.bases[k].name, "double", "%l"))
        out.lines += ["  %next_line = add i64 %l, 1", "  %more_lines = icmp slt i64 %next_line, %lines"]
        out.lines += ["  br i1 %more_lines, label %line, label %end", "end:"]

    def _phi(self, start: Register, before: str, later: str, after: str) -> Register:
        return self.out.emit(
            f"phi {start.type} [{start.name}, {before}], [{later}, {after}]", start.item, start.lanes
        )

    def _identity(self, k: int) -> Register:
        if self.reductions[k].op == "max":  # it is exact in the narrower type, and faster
            return literal(-math.inf, self.out.real, LANES)
        return literal(0.0, "double", LANES)

    def _finish(self, k: int, place: Register) -> None:
        # Masking inside the loop would give masked loads, which defeat AMD's prefetcher (4 times slower).
        start = self._identity(k)
        self._add_lanes(k, self.out.select(self.valid, Register(f"%r{k}", start.item, LANES), start), place)

    def _add_lanes(self, k: int, lanes: Register, place: Register) -> None:
        """Adds a register's lanes to a total in memory."""
        out, op = self.out, self.reductions[k].op
        total = out.cast("resize", self._fold(op, lanes), "double")
        out.store(self._combine(op, out.load(place, "double"), total), place)

    def _spread(self, scalar: Node) -> Register:
        out = self.out
        if scalar.op == "const":
            return literal(scalar.attr, item_of(scalar, out.real), LANES)
        value = out.word("%uniforms", self.sweep.uniforms.index(scalar), item_of(scalar, "double"))
        return out.splat(out.cast("resize", value, item_of(scalar, out.real)), LANES)

    def _place(self, slot: Slot) -> Register:
        return self.out.place(self.places[slot].name, TYPES[slot.dtype], "%i")

    def _shifted(self, slot: Slot) -> Register:
        """A vector from other columns of the line, at whose start the operand's place is."""
        out, item = self.out, TYPES[slot.dtype]
        first = out.binary("urem", Register("%first", "i64"), literal(slot.shifts[0].width, "i64"))
        columns = out.binary("add", first, Register("%i", "i64"))
        is_whole = all((s.width | (s.offset + (s.sign < 0))) % LANES == 0 for s in slot.shifts)
        if not is_whole:
            columns = out.binary("add", out.splat(columns, LANES), out.cast("zext", self.ramp, "i64"))
        order = list(range(LANES))
        for shift in slot.shifts:
            order = [shift.source(lane) for lane in order]
            steps = {
                "mul": shift.sign,
                "add": shift.offset + shift.width,
                "urem": shift.width,
                "xor": shift.swap,
            }
            for instruction, number in steps.items():
                columns = out.binary(instruction, columns, literal(number, "i64", columns.lanes))
        if is_whole:  # the vector lies in one piece, if perhaps in another order
            start = out.binary("and", columns, literal(-LANES, "i64"))
            value = out.load(out.place(self.places[slot].name, item, start.name), item, LANES)
            picks = ", ".join(f"i32 {lane % LANES}" for lane in order)
            return out.emit(f"shufflevector {value}, {value}, <{LANES} x i32> <{picks}>", item, LANES)
        value = Register("poison", item, LANES)
        for lane in range(LANES):
            column = out.emit(f"extractelement {columns}, i32 {lane}", "i64")
            one = out.load(out.place(self.places[slot].name, item, column.name), item)
            value = out.emit(f"insertelement {value}, {one}, i32 {lane}", item, LANES)
        return value

    def _element(self, current: Node) -> Register:
        out = self.out
        if current.op == "index":
            return self.index
        load = self.sweep.loads.get(current)
        if load is None:
            return out.operate(current, [out.values[arg] for arg in current.args])
        slot = load.attr
        if slot.shifts:
            return out.typed(load, self._shifted(slot))
        return out.typed(load, out.load(self._place(slot), TYPES[slot.dtype], LANES))

    def _store(self, slot: Slot, source: Node) -> None:
        self.out.store(self.out.narrowed(source, slot.dtype), self._place(slot))

    def _combine(self, op: str, a: Register, b: Register) -> Register:
        out = self.out
        if op != "max":
            return out.binary("fadd", a, b)
        return out.select(out.binary("or", out.binary("fcmp ogt", b, a), out.binary("fcmp uno", b, b)), b, a)

    def _accumulate(self, reduction: Node, value: Register, total: Register) -> Register:
        out = self.out
        term = out.cast("resize", value, total.item)
        return self._combine(
            reduction.op, total, out.binary("fmul", term, term) if reduction.op == "sumsq" else term
        )

    def _fold(self, op: str, total: Register) -> Register:
        """Combines the lanes, half against half."""
        while total.lanes > 1:
            half = total.lanes // 2
            picks = (", ".join(f"i32 {lane}" for lane in range(start, start + half)) for start in (0, half))
            text = f"shufflevector {total}, {total.type} poison, <{half} x i32>"
            total = self._combine(
                op, *[self.out.emit(f"{text} <{pick}>", total.item, half) for pick in picks]
            )
        return self.out.emit(f"extractelement {total}, i32 0", total.item)
