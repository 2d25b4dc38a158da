"""Staging: cuts a graph into passes over the tensor, at its reductions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from stepfuse.lang.dtypes import ITEMSIZE
from stepfuse.lang.graph import BLOCK, REDUCTIONS, Node, Slot, attributes, const, rewrite, walk

ALWAYS = const(True)


@dataclass(frozen=True)
class Pass:
    """One sweep over a tensor's elements. Its scalars are computed first, once per tensor."""

    reductions: tuple[Node, ...]
    stores: dict[Slot, Node]  # per element or block
    cells: dict[Slot, Node]  # per tensor, stored once the scalars are computed
    body: tuple[Node, ...]  # the element nodes, arguments first
    uniforms: tuple[Node, ...]  # the scalars, other than literals, that the body spreads
    reads: tuple[Slot, ...]

    @property
    def slots(self) -> tuple[Slot, ...]:
        """The arrays that the sweep touches."""
        return tuple(dict.fromkeys((*self.reads, *self.stores)))

    @property
    def bytes_per_element(self) -> float:
        """Bytes read plus bytes written."""
        moved = (*self.reads, *self.stores)
        return sum(ITEMSIZE[slot.dtype] / (BLOCK if slot.per == "block" else 1) for slot in moved)


def _stage(reductions: tuple[Node, ...], stores: Mapping[Slot, Node]) -> Pass:
    swept = {slot: value for slot, value in stores.items() if slot.per != "tensor"}
    roots = [*(reduction.args[0] for reduction in reductions), *swept.values()]
    body = tuple(walk(roots, stop=lambda current: current.op == "spread"))
    spread = [current.args[0] for current in body if current.op == "spread"]
    return Pass(
        reductions=reductions,
        stores=swept,
        cells={slot: value for slot, value in stores.items() if slot.per == "tensor"},
        body=body,
        uniforms=tuple(scalar for scalar in spread if scalar.op != "const"),
        reads=tuple(dict.fromkeys(current.attr for current in body if isinstance(current.attr, Slot))),
    )


class Program:
    """What a back end runs. Only the last pass stores; earlier passes reduce, and later ones recompute.

    Args:
        stores: The new value of each slot. A word is stored as raw bits, and a real is rounded to nearest.
        compute: The type of element arithmetic.
        enabled: A scalar condition, free of reductions. Where it is false, nothing is stored.
        results: Reductions that the caller reads from the job's totals, where they come first.
    """

    def __init__(
        self,
        stores: Mapping[Slot, Node],
        compute: str,
        enabled: Node = ALWAYS,
        results: tuple[Node, ...] = (),
    ) -> None:
        assert all(value.element == (slot.per != "tensor") for slot, value in stores.items())
        self.stores = dict(stores)
        self.compute = compute
        self.enabled = enabled
        self.results = results
        roots = [*results, *stores.values(), enabled]
        found = [current for current in walk(roots) if current.op in REDUCTIONS]
        self.reductions = tuple(dict.fromkeys([*results, *found]))
        self.arguments: tuple[str, ...] = attributes(roots, "arg")
        self.facts: tuple[str, ...] = attributes(roots, "fact")
        self.slots: tuple[Slot, ...] = tuple(
            dict.fromkeys([*stores, *attributes(roots, "load", "load_bits")])
        )
        self.blocked = any(slot.per == "block" for slot in self.slots)
        depths = sorted({reduction.depth for reduction in found})
        self.passes = [_stage(tuple(r for r in found if r.depth == depth), {}) for depth in depths]
        if stores:
            self.passes.append(_stage((), stores))

    def rewritten(self, change: Callable[[Node], Node], store: Callable[[Slot, Node], Node]) -> Program:
        """The program with `change` applied to every node, and `store` to every stored value."""
        values = [store(slot, value) for slot, value in self.stores.items()]
        enabled, *rest = rewrite([self.enabled, *values, *self.results], change)
        return Program(dict(zip(self.stores, rest)), self.compute, enabled, tuple(rest[len(values) :]))
