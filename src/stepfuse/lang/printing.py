"""Prints a staged program as assignments."""

from __future__ import annotations

from stepfuse.lang.graph import REDUCTIONS, Node, Slot, walk
from stepfuse.lang.program import Program

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "shl": "<<", "shr": ">>"},
    **{"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "and": "&", "or": "|", "xor": "^"},
}


def _leaf_name(current: Node) -> str:
    if isinstance(current.attr, Slot):
        return current.attr.name if current.op == "load" else f"bits_of({current.attr.name})"
    if current.op == "const":
        return hex(current.attr) if current.kind == "word" else repr(current.attr)
    return str(current.attr or current.op)


def describe(program: Program) -> str:
    """Each pass with its traffic, its per-tensor scalars (s0, s1, ...) and its elements (e0, e1, ...)."""
    lines = []
    reduced: dict[Node, str] = {}
    for number, stage in enumerate(program.passes, 1):
        names = dict(reduced)
        scalars: list[str] = []
        elements: list[str] = []
        roots = [*stage.reductions, *stage.stores.values(), *stage.cells.values()]
        for current in walk(roots, stop=reduced.__contains__):
            if current in names:
                continue
            args = [names[arg] for arg in current.args]
            if not args or current.op == "spread":
                names[current] = args[0] if args else _leaf_name(current)
                continue
            infix = _INFIX.get(current.op)
            text = f" {infix} ".join(args) if infix else f"{current.op}({', '.join(args)})"
            if current.op in REDUCTIONS:
                names[current] = reduced[current] = f"r{len(reduced)}"
            else:
                names[current] = f"e{len(elements)}" if current.element else f"s{len(scalars)}"
            section = elements if current.element or current.op in REDUCTIONS else scalars
            section.append(f"    {names[current]} = {text}")
        scalars += [f"    {slot.name} <- {names[value]}" for slot, value in stage.cells.items()]
        elements += [f"    {slot.name} <- {names[value]}" for slot, value in stage.stores.items()]
        reads, writes = (
            ", ".join(s.name for s in slots) or "nothing" for slots in (stage.reads, stage.stores)
        )
        lines.append(f"pass {number}: {stage.bytes_per_element:g} bytes; reads {reads}; writes {writes}")
        lines += ["  per tensor, in float64:", *scalars] if scalars else []
        lines += [f"  per element, in {program.compute}:", *elements] if elements else []
    return "\n".join(lines)
