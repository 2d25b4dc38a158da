"""Renders a program as LLVM text: for each sweep, `prepare<n>` for scalars and `body<n>` for the rest."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from stepfuse.backends.llvm.instructions import Function, Register, literal
from stepfuse.backends.table import Columns
from stepfuse.lang.graph import BLOCK, Node, Slot, walk
from stepfuse.lang.program import Program
from stepfuse.lang.stages import Sweep, direction

_TYPES = {
    "int8": "i8",
    "int16": "i16",
    "float16": "i16",
    "bfloat16": "i16",
    "float32": "float",
    "float64": "double",
}


def lanes_of(sweep: Sweep) -> int:
    """The vector width. It is the same on every processor, so reductions are too; LLVM splits it to fit."""
    return BLOCK if sweep.blocked else 16


def own_columns(program: Program, lowered: Sequence[Sweep]) -> list[int]:
    """Where each sweep's words begin in a task's row, and where the row ends.

    A sweep's first word says whether the task runs, and its uniforms follow.
    """
    sizes = [1 + len(sweep.uniforms) for sweep in lowered]
    return list(itertools.accumulate(sizes, initial=Columns(program).count))


def _item(current: Node, real: str) -> str:
    return {"real": real, "word": "i32", "bool": "i1"}[current.kind]


def _prepare(program: Program, sweep: Sweep, first_column: int, out: Function) -> None:
    columns = Columns(program)
    for current in walk([program.enabled, *sweep.uniforms, *sweep.scalar_stores.values()]):
        if current.op == "const":
            value = literal(current.attr, _item(current, "double"))
        elif current.op == "arg":
            value = out.word("%arguments", program.arguments.index(current.attr), "double")
        elif current.op == "tensor_constant":
            value = out.word("%row", columns.constants + program.constants.index(current.attr), "double")
        elif current.op == "load":
            place = out.word("%row", columns.address[current.attr], "ptr")
            value = out.cast("resize", out.load(place, _TYPES[current.attr.dtype]), "double")
        else:
            value = out.operate(current)
        out.values[current] = value
    enabled = out.values[program.enabled]
    out.store(out.cast("zext", enabled, "i64"), out.place("%row", "i64", first_column))
    out.lines += [f"  br {enabled}, label %commit, label %end", "commit:"]
    for column, uniform in enumerate(sweep.uniforms, first_column + 1):
        out.store(out.values[uniform], out.place("%row", "i64", column))
    for slot, source in sweep.scalar_stores.items():
        value = out.cast("resize", out.values[source], _TYPES[slot.dtype])
        out.store(value, out.word("%row", columns.address[slot], "ptr"))
    out.lines += ["  br label %end", "end:"]


class _Body:
    """The loops over `lines` lines of `count` elements: whole vectors, or else one whose end is padding.

    `pointers` holds two words for each operand and each reduction: its place, and its step between lines.
    """

    def __init__(self, sweep: Sweep, out: Function) -> None:
        self.sweep, self.out, self.lanes = sweep, out, lanes_of(sweep)
        self.ramp = Register(f"<{', '.join(f'i32 {lane}' for lane in range(self.lanes))}>", "i32", self.lanes)
        # Each reduction is numbered after the operands. Those of two kinds gather in registers.
        self.reductions = dict(enumerate(sweep.reductions.values(), len(sweep.operands)))
        self.whole = [k for k, value in self.reductions.items() if direction(value) == "all"]
        self.along = [k for k, value in self.reductions.items() if direction(value) == "along lines"]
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
        limit = out.splat(out.emit("trunc i64 %count to i32", "i32"), self.lanes)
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
                value = self._typed(load, out.load(self.places[load.attr], _TYPES[load.attr.dtype]))
                out.values[current] = out.splat(value, self.lanes)
        first = out.binary(
            "add", Register("%first", "i64"), out.binary("mul", line, Register("%width", "i64"))
        )
        self.first_index = out.binary(
            "add", self.ramp, out.splat(out.cast("trunc", first, "i32"), self.lanes)
        )

    def _loop(self) -> None:
        out, sweep = self.out, self.sweep
        out.lines += ["  br label %loop", "loop:", "  %i = phi i64 [0, %line], [%next, %loop]"]
        self.index = self._phi(self.first_index, "%line", "%later", "%loop")
        sums = {k: self._phi(start, "%line", f"%r{k}", "%loop") for k, start in self.starts.items()}
        self.block = out.emit(f"udiv i64 %i, {BLOCK}", "i64")
        for current in sweep.body:
            if current not in out.values:
                out.values[current] = self._element(current)
        for slot, source in sweep.array_stores.items():
            self._store(slot, source)
        for k, reduction in self.reductions.items():
            if k in sums:
                total = self._accumulate(reduction, sums[k])
                out.lines.append(f"  %r{k} = bitcast {total} to {total.type}")
            else:
                place = out.place(self.bases[k].name, "double", "%i")
                out.store(self._accumulate(reduction, out.load(place, "double", self.lanes)), place)
        out.lines += [f"  %later = add {self.index}, {literal(self.lanes, 'i32', self.lanes).name}"]
        out.lines += [f"  %next = add i64 %i, {self.lanes}", "  %more = icmp slt i64 %next, %count"]
        out.lines += ["  br i1 %more, label %loop, label %line_end", "line_end:"]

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
            return literal(-math.inf, self.out.real, self.lanes)
        return literal(0.0, "double", self.lanes)

    def _finish(self, k: int, place: Register) -> None:
        """Adds a register's lanes to a total in memory."""
        out, op, start = self.out, self.reductions[k].op, self._identity(k)
        # Masking inside the loop would give masked loads, which defeat AMD's prefetcher (4 times slower).
        lanes = out.select(self.valid, Register(f"%r{k}", start.item, self.lanes), start)
        total = out.cast("resize", self._fold(op, lanes), "double")
        out.store(self._combine(op, out.load(place, "double"), total), place)

    def _spread(self, scalar: Node) -> Register:
        out = self.out
        if scalar.op == "const":
            return literal(scalar.attr, _item(scalar, out.real), self.lanes)
        value = out.word("%uniforms", self.sweep.uniforms.index(scalar), _item(scalar, "double"))
        return out.splat(out.cast("resize", value, _item(scalar, out.real)), self.lanes)

    def _place(self, slot: Slot) -> Register:
        index = self.block.name if slot.per_block else "%i"
        return self.out.place(self.places[slot].name, _TYPES[slot.dtype], index)

    def _typed(self, load: Node, value: Register) -> Register:
        return (
            self.out.cast("sext", value, "i32")
            if load.op == "load_bits"
            else self.out.cast("resize", value, "real")
        )

    def _element(self, current: Node) -> Register:
        out = self.out
        if current.op == "index":
            return self.index
        if current.op == "block_max":
            # Non-negative floats order as their bits do, with NaN above them all.
            value = out.select(self.valid, out.values[current.args[0]], literal(0.0, out.real, self.lanes))
            words = out.cast("bitcast", value, "i32" if out.real == "float" else "i64")
            largest = out.intrinsic("vector.reduce.smax", words, reduces=True)
            return out.splat(out.cast("bitcast", largest, "real"), self.lanes)
        load = self.sweep.loads.get(current)
        if load is None:
            return out.operate(current)
        slot = load.attr
        if slot.per_block:
            return out.splat(self._typed(load, out.load(self._place(slot), _TYPES[slot.dtype])), self.lanes)
        return self._typed(load, out.load(self._place(slot), _TYPES[slot.dtype], self.lanes))

    def _store(self, slot: Slot, source: Node) -> None:
        out = self.out
        value = out.cast(
            "trunc" if source.kind == "word" else "resize", out.values[source], _TYPES[slot.dtype]
        )
        if slot.per_block:
            value = out.emit(f"extractelement {value}, i32 0", value.item)
        out.store(value, self._place(slot))

    def _combine(self, op: str, a: Register, b: Register) -> Register:
        out = self.out
        if op != "max":
            return out.binary("fadd", a, b)
        return out.select(out.binary("or", out.binary("fcmp ogt", b, a), out.binary("fcmp uno", b, b)), b, a)

    def _accumulate(self, reduction: Node, total: Register) -> Register:
        out = self.out
        term = out.cast("resize", out.values[reduction.args[0]], total.item)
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


def render(program: Program, lowered: Sequence[Sweep]) -> str:
    """The module for a program, given its sweeps as `lang.lowering` leaves them."""
    declarations: set[str] = set()
    lines = []
    for index, (sweep, first_column) in enumerate(zip(lowered, own_columns(program, lowered))):
        scalars, elements = Function(declarations, "double"), Function(declarations, _TYPES[sweep.real])
        _prepare(program, sweep, first_column, scalars)
        _Body(sweep, elements)
        body = f"body{index}(ptr %pointers, ptr %uniforms, i64 %first, i64 %count, i64 %lines, i64 %width)"
        for signature, function in ((f"prepare{index}(ptr %row, ptr %arguments)", scalars), (body, elements)):
            lines += [
                f"define i64 @{signature} nounwind {{",
                "entry:",
                *function.lines,
                "  ret i64 0",
                "}",
                "",
            ]
    return "\n".join([*lines, *sorted(declarations), ""])
