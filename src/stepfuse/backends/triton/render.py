"""Renders a lowered program as Triton source, with up to three kernels for each pass.

| kernel | one instance for each | its work |
|---|---|---|
| `prepare<n>` | `TASKS_AT_ONCE` tasks | the scalars in float64, and whether the task runs |
| `sweep<n>` | chunk | the elements, and the chunk's part of each reduction |
| `fold<n>` | task | combines those parts in a fixed order |

The text uses the names `jit`, `tl`, `libdevice`, `add` and `larger`, which whoever loads it supplies.
"""

from __future__ import annotations

from typing import NamedTuple

from stepfuse.backends.table import ACTIVE, GROUP, Columns
from stepfuse.backends.triton.operators import SIGNATURE, Function, combine, identity, literal, pointer
from stepfuse.backends.triton.sweep import render_sweep
from stepfuse.lang.graph import REDUCTIONS, Node, walk
from stepfuse.lang.program import ALWAYS, Pass, Program

TASKS_AT_ONCE = 64
_PARTIALS_AT_ONCE = 1024
# An argument is two words. The first is 0 before the bits of a float64, or one of these before an address.
ARGUMENT_KINDS = {"float64": 1, "float32": 2, "bool": 3}


class Source(NamedTuple):
    """One kernel."""

    name: str
    kind: str  # "prepare", "sweep", "fold" or "carry"
    text: str
    signature: tuple[tuple[str, str], ...] = tuple(SIGNATURE.items())


def _argument(out: Function, index: int) -> str:
    kind = out.emit(f"tl.load(given + {2 * index})")
    word = out.emit(f"tl.load(given + {2 * index + 1})")
    value = f"{word}.to(tl.float64, bitcast=True)"
    for dtype, code in ARGUMENT_KINDS.items():
        here = out.emit(f"live & ({kind} == {code})")
        place = pointer(word, "int8" if dtype == "bool" else dtype)
        value = out.emit(f"tl.where({here}, tl.load({place}, {here}, 0).to(tl.float64), {value})")
    return value


def _scalar(out: Function, program: Program, columns: Columns, current: Node) -> str:
    if current.op == "const":
        return literal(current.attr, "float64", f"[{TASKS_AT_ONCE}]")
    if current.op == "arg":
        return _argument(out, program.arguments.index(current.attr))
    if current.op == "fact":
        column = columns.facts + program.facts.index(current.attr)
        return f"tl.load(row + {column} * tasks).to(tl.float64, bitcast=True)"
    if current.op in REDUCTIONS:
        return f"tl.load(totals + task * {len(program.reductions)} + {program.reductions.index(current)})"
    if current.op == "load":
        cell = pointer(f"tl.load(row + {columns.address[current.attr]} * tasks)", current.attr.dtype)
        return f"tl.load({cell}, live, 0).to(tl.float64)"
    return out.operate(current)


def _prepare(name: str, program: Program, stage: Pass) -> str:
    """Lanes are tasks. Row 0 of `uniforms` says whether each runs, and the others hold its scalars."""
    out, columns = Function(name, "float64"), Columns(program)
    out.write(f"""
        lane = tl.program_id(0).to(tl.int64) * {TASKS_AT_ONCE} + tl.arange(0, {TASKS_AT_ONCE})
        inside = lane < tasks
        task = tl.where(inside, lane, 0)
        row = table + task
        live = inside & (tl.load(row + {ACTIVE} * tasks) != 0)
        given = arguments + tl.load(row + {GROUP} * tasks) * {2 * len(program.arguments)}
    """)
    roots = [program.enabled, *stage.uniforms, *stage.cells.values()]
    for current in walk(roots, stop=lambda current: current.op in REDUCTIONS):
        out.values[current] = out.emit(_scalar(out, program, columns, current))
    out.write(f"""
        enabled = live & {out.values[program.enabled]}
        tl.debug_barrier()
        tl.store(uniforms + task, enabled.to(tl.float64), inside)
    """)
    for index, uniform in enumerate(stage.uniforms, 1):
        out.write(
            f"tl.store(uniforms + {index} * tasks + task, {out.values[uniform]}.to(tl.float64), inside)"
        )
    for slot, source in stage.cells.items():
        cell = pointer(f"tl.load(row + {columns.address[slot]} * tasks)", slot.dtype)
        out.write(f"tl.store({cell}, {out.values[source]}.to(tl.{slot.dtype}), enabled)")
    return str(out)


def _fold(name: str, program: Program, stage: Pass) -> str:
    out, shape = Function(name, "float64"), f"[{_PARTIALS_AT_ONCE}]"
    out.write("""
        task = tl.program_id(0).to(tl.int64)
        first = tl.load(firsts + task)
        last = tl.load(firsts + task + 1)
    """)
    starts = [out.emit(literal(identity(reduction), "float64", shape)) for reduction in stage.reductions]
    lanes = [out.emit(start) for start in starts]
    with out.block("while first < last"):
        out.write(f"chunk = first + tl.arange(0, {_PARTIALS_AT_ONCE})")
        for k, reduction in enumerate(stage.reductions):
            part = out.emit(f"tl.load(partials + chunk * {len(lanes)} + {k}, chunk < last, {starts[k]})")
            out.write(f"{lanes[k]} = {combine(reduction, lanes[k], part)}")
        out.write(f"first += {_PARTIALS_AT_ONCE}")
    for reduction, parts in zip(stage.reductions, lanes):
        place = f"totals + task * {len(program.reductions)} + {program.reductions.index(reduction)}"
        out.write(f"tl.store({place}, {out.collapse(reduction, parts)})")
    return str(out)


def render(program: Program, mapped: bool) -> list[list[Source]]:
    """Each pass's kernels, in launch order. Only `mapped` ones follow strides, lines and sparse rows."""
    passes = []
    for index, stage in enumerate(program.passes):
        prepared = bool(stage.uniforms or stage.cells) or program.enabled is not ALWAYS
        texts = {}
        if prepared:
            texts["prepare"] = _prepare(f"prepare{index}", program, stage)
        if stage.body:
            texts["sweep"] = render_sweep(f"sweep{index}", program, stage, mapped, prepared)
        if stage.reductions:
            texts["fold"] = _fold(f"fold{index}", program, stage)
        passes.append([Source(f"{kind}{index}", kind, text) for kind, text in texts.items()])
    return passes
