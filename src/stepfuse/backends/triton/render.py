"""Renders a program as Triton source, with up to three kernels for each sweep.

| kernel | one instance for each | its work |
|---|---|---|
| `prepare<n>` | `TASKS_AT_ONCE` tasks | the scalars in float64, and whether the task runs |
| `sweep<n>` | chunk | the elements, and the chunk's part of each reduction |
| `fold<n>` | task, and share of its totals | combines those parts in a fixed order |

The text uses the names `jit`, `tl`, `libdevice`, `add` and `larger`, which whoever loads it supplies.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from stepfuse.backends import geometry
from stepfuse.backends.table import GROUP, Columns
from stepfuse.backends.triton.addressing import Place
from stepfuse.backends.triton.operators import (
    SIGNATURE,
    Function,
    cell,
    combine,
    identity,
    literal,
    pointer,
    reduction_word,
)
from stepfuse.backends.triton.sweep import render_sweep
from stepfuse.compiler.lowering import lower
from stepfuse.compiler.program import ALWAYS, Program
from stepfuse.compiler.stages import Sweep, direction
from stepfuse.ir.graph import Node, walk

TASKS_AT_ONCE = 64
_PARTIALS_AT_ONCE = 1024
_TOTALS_AT_ONCE = 64  # of a reduction along axes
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
    if current.op == "tensor_constant":
        column = columns.constants + program.constants.index(current.attr)
        return f"{cell(column)}.to(tl.float64, bitcast=True)"
    if current.op in ("load", "load_bits"):
        place = pointer(cell(columns.address[current.attr]), current.attr.dtype)
        return (
            f"tl.load({place}, live, 0).to(tl.{'float64' if current.op == 'load' else 'int32).to(tl.uint32'})"
        )
    return out.operate(current)


def _prepare(name: str, program: Program, sweep: Sweep) -> str:
    """Lanes are tasks. Row 0 of `uniforms` says whether each runs, and the others hold its scalars."""
    out, columns = Function(name, "float64"), Columns(program)
    out.write(f"""
        lane = tl.program_id(0).to(tl.int64) * {TASKS_AT_ONCE} + tl.arange(0, {TASKS_AT_ONCE})
        live = lane < tasks
        task = tl.where(live, lane, 0)
        row = table + task
        given = arguments + {cell(GROUP)} * {2 * len(program.arguments)}
    """)
    for current in walk([program.enabled, *sweep.uniforms, *sweep.scalar_stores.values()]):
        out.values[current] = out.emit(_scalar(out, program, columns, current))
    out.write(f"""
        enabled = live & {out.values[program.enabled]}
        tl.debug_barrier()
        tl.store(uniforms + task, enabled.to(tl.float64), live)
    """)
    for index, uniform in enumerate(sweep.uniforms, 1):
        out.write(f"tl.store(uniforms + {index} * tasks + task, {out.values[uniform]}.to(tl.float64), live)")
    for slot, source in sweep.scalar_stores.items():
        place = pointer(cell(columns.address[slot]), slot.dtype)
        out.write(Place(place, "enabled").store(out.values[source], slot.dtype))
    return str(out)


def _fold_one(out: Function, reduction: Node, words: list[str], totals: str) -> None:
    """A tile has a column for each of some totals, and takes a few of their parts at a time."""
    start, results, parts, length, pitch = words
    across = 1 if direction(reduction) == "all" else _TOTALS_AT_ONCE
    down = max(1, _PARTIALS_AT_ONCE // across)
    first, count = out.emit(f"share * {across}"), out.emit(f"{results} * {length}")
    with out.block(f"while {first} < {count}"):
        total = out.emit(f"{first} + tl.arange(0, {across})")
        result = out.emit(f"{total} // {length}")
        base = out.emit(f"tl.expand_dims({start} + {result} * ({parts} * {pitch} - {length}) + {total}, 0)")
        nothing = out.emit(literal(identity(reduction), "float64", f"[{down}, {across}]"))
        lanes, done = out.emit(nothing), out.emit(f"{parts} * 0")
        with out.block(f"while {done} < {parts}"):
            part = out.emit(f"tl.expand_dims({done} + tl.arange(0, {down}), 1)")
            mask = f"({part} < {parts}) & tl.expand_dims({total} < {count}, 0)"
            value = out.emit(f"tl.load(own + {base} + {part} * {pitch}, {mask}, {nothing})")
            out.write(f"{lanes} = {combine(reduction, lanes, value)}\n{done} += {down}")
        out.write(f"tl.store({totals} + {total}, {out.collapse(reduction, lanes)}, {total} < {count})")
        out.write(f"{first} += shares * {across}")


def _fold(name: str, program: Program, number: int, sweep: Sweep) -> str:
    out, columns = Function(name, "float64"), Columns(program)
    out.write(f"""
        shares = tl.num_programs(0).to(tl.int64) // tasks
        share = tl.program_id(0).to(tl.int64) // tasks
        row = table + (tl.program_id(0).to(tl.int64) - share * tasks)
        record = records + {cell(columns.geometry[number])}
        own = partials + {cell(columns.partials[number])}
    """)
    for k, (slot, reduction) in enumerate(sweep.reductions.items()):
        words = [out.emit(reduction_word(sweep, k, word)) for word in range(geometry.REDUCTION_WORDS)]
        _fold_one(out, reduction, words, out.emit(pointer(cell(columns.address[slot]), "float64")))
    return str(out)


@functools.lru_cache(maxsize=1024)
def lowered(program: Program) -> list[Sweep]:
    return [lower(sweep, native_half=True, quick=program.quick) for sweep in program.sweeps]


@functools.lru_cache(maxsize=1024)
def sources(program: Program, number: int, mapped: bool) -> list[Source]:
    """One sweep's kernels, in launch order.

    Only `mapped` ones follow strides, lines and sparse rows. They need more registers.
    """
    sweep = lowered(program)[number]
    prepared = bool(sweep.uniforms or sweep.scalar_stores) or program.enabled is not ALWAYS
    texts = {}
    if prepared:
        texts["prepare"] = _prepare(f"prepare{number}", program, sweep)
    if sweep.body:
        texts["sweep"] = render_sweep(f"sweep{number}", program, number, sweep, mapped, prepared)
    if sweep.reductions:
        texts["fold"] = _fold(f"fold{number}", program, number, sweep)
    return [Source(f"{kind}{number}", kind, text) for kind, text in texts.items()]
