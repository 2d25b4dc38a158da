"""Renders the start of a job's kernel, which computes its task's scalars in float64 and stores scalar state.

In a small job every instance does that for itself, so that one launch is enough. The instance that reads the
old state last stores the new. A large job launches the kernel twice, first with an instance for each task.
"""

from __future__ import annotations

from stepfuse.backends.table import GROUP, Columns
from stepfuse.backends.triton.addressing import Place
from stepfuse.backends.triton.operators import PASSED, Function, cell, literal, pointer
from stepfuse.compiler.program import ALWAYS, Program
from stepfuse.compiler.stages import Sweep
from stepfuse.ir.graph import Node, walk

BOTH, SCALARS, ELEMENTS = range(3)  # a launch's duty
# An argument has a kind and a float64. Its kind is 0 if that is its value, or one of these for an address.
ARGUMENT_KINDS = {"float64": 1, "float32": 2, "bool": 3}
_MOST_PASSED_GROUPS = 4


def are_needed(program: Program, sweep: Sweep) -> bool:
    return bool(sweep.uniforms or sweep.scalar_stores) or program.enabled is not ALWAYS


def passed_groups(program: Program) -> int:
    """How many groups have their numbers passed with the launch. The others' are in the image."""
    return min(PASSED // max(1, len(program.arguments)), _MOST_PASSED_GROUPS)


def _argument(out: Function, program: Program, index: int) -> str:
    count = len(program.arguments)
    entry = out.emit(f"arguments + 2 * (group * {count} + {index})")
    kind, value = (
        out.emit(f"tl.load({entry})"),
        out.emit(f"tl.load({entry} + 1).to(tl.float64, bitcast=True)"),
    )
    for group in range(passed_groups(program)):
        value = out.emit(f"tl.where(group == {group}, number{group * count + index}, {value})")
    address = out.emit(f"{value}.to(tl.int64)")
    for dtype, code in ARGUMENT_KINDS.items():
        here = out.emit(f"{kind} == {code}")
        value = out.emit(
            f"tl.where({here}, tl.load({pointer(address, dtype)}, {here}, 0).to(tl.float64), {value})"
        )
    return value


def _value(out: Function, program: Program, columns: Columns, current: Node) -> str:
    if current.op == "const":
        return literal(current.attr, "float64", "[]")
    if current.op == "arg":
        return _argument(out, program, program.arguments.index(current.attr))
    if current.op == "tensor_constant":
        column = columns.constants + program.constants.index(current.attr)
        return f"{cell(column)}.to(tl.float64, bitcast=True)"
    if current.op in ("load", "load_bits"):
        loaded = f"tl.load({pointer(cell(columns.address[current.attr]), current.attr.dtype)})"
        return f"{loaded}.to(tl.float64)" if current.op == "load" else f"{loaded}.to(tl.int32).to(tl.uint32)"
    return out.operate(current, "float64")


def _store(out: Function, program: Program, columns: Columns, sweep: Sweep) -> None:
    """Stores the scalar state, once no thread of any instance has yet to read it."""
    out.write(f"""
        tl.debug_barrier()
        is_last = duty == {SCALARS}
        if duty == {BOTH}:
            instances = tl.load(firsts + task + 1) - tl.load(firsts + task)
            is_last = tl.atomic_add(arrivals + task, 1) == instances - 1
            tl.store(arrivals + task, 0, is_last)
    """)
    for slot, source in sweep.scalar_stores.items():
        place = Place(
            pointer(cell(columns.address[slot]), slot.dtype), f"is_last & {out.values[program.enabled]}"
        )
        out.write(place.store(out.values[source], slot.dtype))


def render(out: Function, program: Program, sweep: Sweep) -> tuple[str, dict[Node, str]]:
    """After `chunk` and its `task` are found: the variables for whether it runs, and for each uniform."""
    if not are_needed(program, sweep):
        return literal(True, out.real, "[]"), {}
    columns, wanted = Columns(program), [program.enabled, *sweep.uniforms]
    out.write(f"task = tl.where(duty == {SCALARS}, chunk, task)\nrow = table + task")
    found = [
        out.emit(f"tl.load(uniforms + {k} * tasks + task, duty == {ELEMENTS}, 0)") for k in range(len(wanted))
    ]
    with out.block(f"if duty != {ELEMENTS}"):
        out.write(f"group = {cell(GROUP)}")
        for current in walk([*wanted, *sweep.scalar_stores.values()]):
            out.values[current] = out.emit(_value(out, program, columns, current))
        for k, (name, scalar) in enumerate(zip(found, wanted)):
            out.write(f"{name} = {out.values[scalar]}.to(tl.float64)")
            out.write(f"tl.store(uniforms + {k} * tasks + task, {name}, duty == {SCALARS})")
        if sweep.scalar_stores:
            _store(out, program, columns, sweep)
    out.values.clear()
    out.write(f"if duty == {SCALARS}:\n    return")
    return f"{found[0]} != 0", {
        scalar: out.emit(f"{name}.to(tl.{out.real if scalar.kind == 'real' else 'uint32'})")
        for name, scalar in zip(found[1:], sweep.uniforms)
    }
