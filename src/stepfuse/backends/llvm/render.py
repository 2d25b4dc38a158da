"""Renders a lowered program as LLVM text: per pass, `prepare<n>` for scalars and `body<n>` for elements."""

from __future__ import annotations

import numpy as np

from stepfuse.backends.llvm.instructions import Function, Register, literal
from stepfuse.backends.table import ENABLED, Columns
from stepfuse.lang.graph import BLOCK, REDUCTIONS, Node, Slot, walk
from stepfuse.lang.program import Pass, Program

_TYPES = {
    "int8": "i8",
    "int16": "i16",
    "float16": "i16",
    "bfloat16": "i16",
    "float32": "float",
    "float64": "double",
}


def lanes_of(program: Program) -> int:
    """The vector width. It is the same on every processor, so reductions are too; LLVM splits it to fit."""
    return BLOCK if program.blocked else 16


def _item(current: Node, real: str) -> str:
    return {"real": real, "word": "i32", "bool": "i1"}[current.kind]


def _prepare(program: Program, stage: Pass, out: Function) -> None:
    columns = Columns(program)
    roots = [program.enabled, *stage.uniforms, *stage.cells.values()]
    for current in walk(roots, stop=lambda current: current.op in REDUCTIONS):
        if current.op == "const":
            value = literal(current.attr, _item(current, "double"))
        elif current.op == "arg":
            value = out.word("%arguments", program.arguments.index(current.attr), "double")
        elif current.op == "fact":
            value = out.word("%row", columns.facts + program.facts.index(current.attr), "double")
        elif current.op in REDUCTIONS:
            value = out.word("%row", columns.totals + program.reductions.index(current), "double")
        elif current.op == "load":
            cell = out.word("%row", columns.address[current.attr], "ptr")
            value = out.cast("resize", out.load(cell, _TYPES[current.attr.dtype]), "double")
        else:
            value = out.operate(current)
        out.values[current] = value
    enabled = out.values[program.enabled]
    out.lines += [f"  br {enabled}, label %commit, label %end", "commit:"]
    out.store(literal(1, "i64"), out.place("%row", "i64", ENABLED))
    for index, uniform in enumerate(stage.uniforms):
        out.store(out.values[uniform], out.place("%row", "i64", columns.uniforms + index))
    for slot, source in stage.cells.items():
        value = out.cast("resize", out.values[source], _TYPES[slot.dtype])
        out.store(value, out.word("%row", columns.address[slot], "ptr"))
    out.lines += ["  br label %end", "end:"]


class _Body:
    """The loop over `count` elements: whole vectors, or else a single one whose last lanes are padding."""

    def __init__(self, program: Program, stage: Pass, out: Function) -> None:
        self.out, self.lanes = out, lanes_of(program)
        lanes = self.lanes
        self.bases = {slot: out.word("%pointers", k, "ptr") for k, slot in enumerate(stage.slots)}
        for current in stage.body:
            if current.op == "spread":
                out.values[current] = self._spread(current.args[0], stage)
        count = out.splat(out.emit("trunc i64 %count to i32", "i32"), lanes)
        first = out.splat(out.emit("trunc i64 %first to i32", "i32"), lanes)
        ramp = f"<{', '.join(f'i32 {lane}' for lane in range(lanes))}>"
        self.valid = out.binary("icmp slt", Register(ramp, "i32", lanes), count)
        out.lines += ["  br label %loop", "loop:", "  %i = phi i64 [0, %entry], [%next, %loop]"]
        out.lines.append(f"  %offsets = phi <{lanes} x i32> [{ramp}, %entry], [%later, %loop]")
        starts = [literal(-np.inf if r.op == "max" else 0.0, "double", lanes) for r in stage.reductions]
        sums = [
            out.emit(f"phi {s.type} [{s.name}, %entry], [%r{k}, %loop]", "double", lanes)
            for k, s in enumerate(starts)
        ]
        offsets = Register("%offsets", "i32", lanes)
        self.index = out.binary("add", offsets, first)
        self.block = out.emit(f"udiv i64 %i, {BLOCK}", "i64")
        for current in stage.body:
            if current.op != "spread":
                out.values[current] = self._element(current)
        for slot, source in stage.stores.items():
            self._store(slot, source)
        for k, reduction in enumerate(stage.reductions):
            total = self._accumulate(reduction, sums[k])
            out.lines.append(f"  %r{k} = bitcast {total} to {total.type}")
        out.lines += [f"  %later = add {offsets}, {literal(lanes, 'i32', lanes).name}"]
        out.lines += [f"  %next = add i64 %i, {lanes}", "  %more = icmp slt i64 %next, %count"]
        out.lines += ["  br i1 %more, label %loop, label %end", "end:"]
        for k, reduction in enumerate(stage.reductions):
            place = out.place("%partials", "double", k)
            # Masking inside the loop would give masked loads, which defeat AMD's prefetcher (4 times slower).
            total = out.select(self.valid, Register(f"%r{k}", "double", lanes), starts[k])
            total = self._fold(reduction.op, total)
            out.store(self._combine(reduction.op, out.load(place, "double"), total), place)

    def _spread(self, scalar: Node, stage: Pass) -> Register:
        out = self.out
        if scalar.op == "const":
            return literal(scalar.attr, _item(scalar, out.real), self.lanes)
        value = out.word("%uniforms", stage.uniforms.index(scalar), _item(scalar, "double"))
        return out.splat(out.cast("resize", value, _item(scalar, out.real)), self.lanes)

    def _place(self, slot: Slot) -> Register:
        index = self.block.name if slot.per == "block" else "%i"
        return self.out.place(self.bases[slot].name, _TYPES[slot.dtype], index)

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
        if not isinstance(current.attr, Slot):
            return out.operate(current)
        slot = current.attr
        if slot.per == "block":
            value = out.splat(out.load(self._place(slot), _TYPES[slot.dtype]), self.lanes)
        else:
            value = out.load(self._place(slot), _TYPES[slot.dtype], self.lanes)
        return (
            out.cast("sext", value, "i32") if current.op == "load_bits" else out.cast("resize", value, "real")
        )

    def _store(self, slot: Slot, source: Node) -> None:
        out = self.out
        value = out.cast(
            "trunc" if source.kind == "word" else "resize", out.values[source], _TYPES[slot.dtype]
        )
        if slot.per == "block":
            value = out.emit(f"extractelement {value}, i32 0", value.item)
        out.store(value, self._place(slot))

    def _combine(self, op: str, a: Register, b: Register) -> Register:
        out = self.out
        if op != "max":
            return out.binary("fadd", a, b)
        return out.select(out.binary("or", out.binary("fcmp ogt", b, a), out.binary("fcmp uno", b, b)), b, a)

    def _accumulate(self, reduction: Node, total: Register) -> Register:
        out = self.out
        wide = out.cast("resize", out.values[reduction.args[0]], "double")
        return self._combine(
            reduction.op, total, out.binary("fmul", wide, wide) if reduction.op == "sumsq" else wide
        )

    def _fold(self, op: str, total: Register) -> Register:
        """Combines the lanes, half against half."""
        while total.lanes > 1:
            half = total.lanes // 2
            picks = (", ".join(f"i32 {lane}" for lane in range(start, start + half)) for start in (0, half))
            text = f"shufflevector {total}, {total.type} poison, <{half} x i32>"
            total = self._combine(op, *[self.out.emit(f"{text} <{pick}>", "double", half) for pick in picks])
        return self.out.emit(f"extractelement {total}, i32 0", "double")


def render(program: Program) -> str:
    """The module for a program that `lang.lowering` has lowered."""
    declarations: set[str] = set()
    lines = []
    for index, stage in enumerate(program.passes):
        scalars, elements = Function(declarations, "double"), Function(declarations, _TYPES[program.compute])
        _prepare(program, stage, scalars)
        _Body(program, stage, elements)
        for signature, function in (
            (f"prepare{index}(ptr %row, ptr %arguments)", scalars),
            (f"body{index}(ptr %pointers, ptr %uniforms, i64 %first, i64 %count, ptr %partials)", elements),
        ):
            lines += [
                f"define i64 @{signature} nounwind {{",
                "entry:",
                *function.lines,
                "  ret i64 0",
                "}",
                "",
            ]
    return "\n".join([*lines, *sorted(declarations), ""])
