"""Renders a program as the Triton kernels of a job, with up to two for each sweep.

| kernel | one instance for each | its work |
|---|---|---|
| `sweep<n>` | chunk | the scalars, the elements, and the chunk's part of each reduction |
| `fold<n>` | task, and share of its totals | combines those parts in a fixed order |

The text uses `jit`, `tl`, `libdevice`, `add`, `larger` and `bfloat_bits`, which are supplied to it.
"""

from __future__ import annotations

import functools

from stepfuse.backends import geometry
from stepfuse.backends.table import Columns
from stepfuse.backends.triton.operators import (
    Function,
    Source,
    cell,
    combine,
    identity,
    literal,
    pointer,
    reduction_word,
)
from stepfuse.backends.triton.sweep import render_sweep
from stepfuse.compiler.lowering import lower
from stepfuse.compiler.program import Program
from stepfuse.compiler.stages import Sweep, direction
from stepfuse.ir.graph import Node

_PARTIALS_AT_ONCE = 1024
_TOTALS_AT_ONCE = 64  # of a reduction along axes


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
    found = [render_sweep(f"sweep{number}", program, number, sweep, mapped)]
    if sweep.reductions:
        found.append(Source(f"fold{number}", "fold", _fold(f"fold{number}", program, number, sweep)))
    return found
