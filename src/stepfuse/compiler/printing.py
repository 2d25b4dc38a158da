"""Prints a program's stages as assignments."""

from collections.abc import Iterator, Sequence

from stepfuse.compiler.stages import Call, Combine, Stage, Sweep
from stepfuse.ir import extents
from stepfuse.ir.extents import ELEMENT, TENSOR
from stepfuse.ir.graph import REDUCTIONS, Fresh, Node, Shared, Size, Slot, Total, walk

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "shl": "<<", "shr": ">>"},
    **{"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "and": "&", "or": "|", "xor": "^"},
}


def _slot_name(slot: Slot) -> str:
    return slot.name.replace(" ", "_")


def _leaf_name(current: Node) -> str:
    attr = current.attr
    if isinstance(attr, Slot):
        return _slot_name(attr) if current.op == "load" else f"bits_of({_slot_name(attr)})"
    if isinstance(attr, Size):
        return "size" if len(attr.axes) > len(TENSOR) // 2 else f"size{sorted(attr.axes)}"
    if isinstance(attr, Fresh):
        return f"fresh({attr.state})"
    if isinstance(attr, Shared):
        return f"fresh({attr.state})" if attr.fresh else attr.state
    if isinstance(attr, Total):
        return f"<{attr.name}>"
    if current.op == "const":
        return hex(attr) if current.kind == "word" else repr(attr)
    return str(attr or current.op)


def _assignments(sweep: Sweep) -> list[str]:
    """A sweep's per-tensor scalars (s0, s1, ...) and its other values (e0, e1, ...)."""
    names: dict[Node, str] = {}
    scalars: list[str] = []
    others: list[str] = []
    for current in walk([*sweep.reductions.values(), *sweep.stores.values()]):
        args = [names[arg] for arg in current.args]
        if not args or current.op == "spread":
            names[current] = args[0] if args else _leaf_name(current)
        elif current.op in REDUCTIONS:
            axis = "" if current.is_scalar else f", axis={tuple(sorted(current.extent - sweep.extent))}"
            names[current] = f"{current.op}({args[0]}{axis})"
        else:
            infix = _INFIX.get(current.op)
            text = f" {infix} ".join(args) if infix else f"{current.op}({', '.join(args)})"
            letter, section = ("s", scalars) if current.is_scalar else ("e", others)
            names[current] = f"{letter}{len(section)}"
            section.append(f"    {names[current]} = {text}")
    for slot, value in {**sweep.reductions, **sweep.stores}.items():
        section = scalars if slot in sweep.scalar_stores else others
        section.append(f"    {_slot_name(slot)} <- {names[value]}")
    lines = ["  per tensor, in float64:", *scalars] if scalars else []
    if others:
        lines += [f"  per {extents.describe(sweep.extent)}, in {sweep.real}:", *others]
    return lines


def traffic(stages: Sequence[Stage]) -> dict[Sweep, float]:
    """The bytes per element that each sweep moves to or from memory. Lines in cache are free."""
    moved: dict[Sweep, float] = {}
    cached: tuple[Slot, ...] = ()
    for sweep in (stage for stage in stages if isinstance(stage, Sweep)):
        cached = cached if sweep.follows else ()
        moved[sweep] = sweep.bytes_per_element(cached)
        cached += sweep.operands
    return moved


def is_pass(stage: Stage) -> bool:
    """Whether a stage starts a new trip through the tensor's memory."""
    return isinstance(stage, Sweep) and stage.extent == ELEMENT and not stage.follows


def _listed(slots: Sequence[Slot | str]) -> str:
    return ", ".join(_slot_name(s) if isinstance(s, Slot) else s for s in slots) or "nothing"


def _operation(value: Node) -> str:
    """What the array library computes, on one line."""
    if value.op == "whole":
        return _operation(value.args[0])
    if not value.args and value.op != "call":
        return _leaf_name(value)
    name = value.attr.name if value.op == "call" else value.attr[0] if value.op == "reduce" else value.op
    return f"{name}({', '.join(map(_operation, value.args))})"


def describe(stages: Sequence[Stage]) -> Iterator[str]:
    """The lines that describe every stage."""
    moved = traffic(stages)
    for number, stage in enumerate(stages, 1):
        if isinstance(stage, Call):
            yield f"stage {number}: call {_operation(stage.value)} -> {_slot_name(stage.result)}"
        elif isinstance(stage, Combine) and stage.totals:
            sums = [f"<{t.name}> over the {t.scope}, from {_slot_name(s)}" for t, s in stage.totals.items()]
            yield f"stage {number}: combine {'; '.join(sums)}"
        elif isinstance(stage, Combine):
            yield f"stage {number}: combine {_listed(list(stage.reductions))} over a sharded tensor's ranks"
        else:
            written = _listed([*stage.reductions, *stage.stores])
            cached = ", while its rows are in cache" if stage.follows else ""
            yield (
                f"stage {number}: sweep per {extents.describe(stage.extent)}{cached}: {moved[stage]:g} "
                f"bytes; reads {_listed(stage.reads)}; writes {written}"
            )
            yield from _assignments(stage)
