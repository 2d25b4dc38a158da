"""Renders a program as LLVM text: for each sweep, `prepare<n>` for scalars and `body<n>` for the rest."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from stepfuse.backends.llvm.blocks import BlockBody
from stepfuse.backends.llvm.body import LANES, Body
from stepfuse.backends.llvm.instructions import TYPES, Function, item_of, literal
from stepfuse.backends.table import Columns
from stepfuse.compiler.program import Program
from stepfuse.compiler.stages import Sweep
from stepfuse.ir.graph import BLOCK, walk


def lanes_of(sweep: Sweep) -> int:
    """The number of elements that a body takes at a time."""
    return BLOCK if sweep.blocked else LANES


def own_columns(program: Program, lowered: Sequence[Sweep]) -> list[int]:
    """Where each sweep's words begin in a task's row, and where the row ends.

    A sweep's first word says whether the task runs, and its uniforms follow.
    """
    sizes = [1 + len(sweep.uniforms) for sweep in lowered]
    return list(itertools.accumulate(sizes, initial=Columns(program).count))


def _prepare(program: Program, sweep: Sweep, first_column: int, out: Function) -> None:
    columns = Columns(program)
    for current in walk([program.enabled, *sweep.uniforms, *sweep.scalar_stores.values()]):
        if current.op == "const":
            value = literal(current.attr, item_of(current, "double"))
        elif current.op == "arg":
            value = out.word("%arguments", program.arguments.index(current.attr), "double")
        elif current.op == "tensor_constant":
            value = out.word("%row", columns.constants + program.constants.index(current.attr), "double")
        elif current.op in ("load", "load_bits"):
            place = out.word("%row", columns.address[current.attr], "ptr")
            value = out.typed(current, out.load(place, TYPES[current.attr.dtype]))
        else:
            value = out.operate(current, [out.values[arg] for arg in current.args])
        out.values[current] = value
    enabled = out.values[program.enabled]
    out.store(out.cast("zext", enabled, "i64"), out.place("%row", "i64", first_column))
    out.lines += [f"  br {enabled}, label %commit, label %end", "commit:"]
    for column, uniform in enumerate(sweep.uniforms, first_column + 1):
        out.store(out.values[uniform], out.place("%row", "i64", column))
    for slot, source in sweep.scalar_stores.items():
        out.store(out.narrowed(source, slot.dtype), out.word("%row", columns.address[slot], "ptr"))
    out.lines += ["  br label %end", "end:"]


def render(program: Program, lowered: Sequence[Sweep]) -> str:
    """The module for a program, given its sweeps as `lang.lowering` leaves them."""
    declarations: set[str] = set()
    lines = []
    for index, (sweep, first_column) in enumerate(zip(lowered, own_columns(program, lowered))):
        scalars, elements = Function(declarations, "double"), Function(declarations, TYPES[sweep.real])
        _prepare(program, sweep, first_column, scalars)
        (BlockBody if sweep.blocked else Body)(sweep, elements, prefetches=not program.quick).render()
        body = f"body{index}(ptr %pointers, ptr %uniforms, i64 %first, i64 %count, i64 %lines, i64 %width)"
        for signature, function in ((f"prepare{index}(ptr %row, ptr %arguments)", scalars), (body, elements)):
            lines += [
                f"define i64 @{signature} nounwind {{",
                "entry:",
                *function.allocations,
                *function.lines,
                "  ret i64 0",
                "}",
                "",
            ]
    return "\n".join([*lines, *sorted(declarations), ""])
