"""A program: the stages of a graph, and what they need from whoever runs them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from stepfuse.compiler.schedule import schedule
from stepfuse.compiler.stages import Call, Sweep
from stepfuse.ir.extents import ARRAY, ELEMENT, TENSOR, Extent
from stepfuse.ir.graph import LOGICAL, REDUCTIONS, Node, Slot, attributes, const, node, walk

ALWAYS = const(True)


class Program:
    """What the executor runs. Equal programs are one object: build them with `program_for`.

    Attributes:
        stages: Sweeps, combinations and library calls, in order.
        slots: The caller's arrays.
        scratch: The arrays that kernels write for later stages, or read from earlier ones.
        arguments: The numbers that it reads at each run.
        constants: The numbers that are fixed for each tensor.
        quick: Its precision. A quick program lets a GPU use fused multiply-add, approximate division, roots
            and `exp`, and float32 sums. A strict one rounds each operation correctly, on every device.
    """

    def __init__(
        self,
        stores: tuple[tuple[Slot, Node], ...],
        compute: str,
        enabled: Node,
        totals: tuple[Node, ...],
        quick: bool,
    ) -> None:
        assert all(value.extent == slot.extent for slot, value in stores)
        self.stores, self.compute, self.enabled, self.totals = dict(stores), compute, enabled, totals
        self.quick = quick
        self.stages = schedule(self.stores, totals, compute)
        self.sweeps = [stage for stage in self.stages if isinstance(stage, Sweep)]
        self.calls = [stage for stage in self.stages if isinstance(stage, Call)]
        roots = [*self.stores.values(), *totals, enabled]
        self.arguments: tuple[Any, ...] = attributes(roots, "arg")
        self.constants: tuple[Any, ...] = attributes(roots, "tensor_constant")
        self.slots = tuple(dict.fromkeys([*self.stores, *attributes(roots, "load", "load_bits")]))
        filled = [slot for sweep in self.sweeps for slot in (*sweep.reductions, *sweep.stores)]
        filled += [call.result for call in self.calls if call.result.extent != ARRAY]
        self.scratch = tuple(slot for slot in filled if slot not in self.stores)
        self.blocked = any(slot.per_block for slot in self.slots)
        self.has_shifts = any(slot.shifts for slot in self.slots)
        self.has_index = LOGICAL in attributes(roots, "index")
        self.needs_logical_order = self.blocked or bool(self.calls) or self.has_index or self.has_shifts
        # The axes that some array lacks. Without any, the order of the axes makes no difference.
        extents = [slot.extent for slot in (*self.slots, *self.scratch) if slot.extent not in (TENSOR, ARRAY)]
        self.axes: Extent = ELEMENT.union(*extents)

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def permuted(self, order: tuple[int, ...]) -> Program:
        """The same program, for arrays whose axis `k` is this one's axis `order[k]`."""
        places = {axis - len(order): place - len(order) for place, axis in enumerate(order)}

        def moved(extent: Extent) -> Extent:
            return frozenset(places.get(axis, axis) for axis in extent)

        done: dict[Node, Node] = {}
        for old in walk([*self.stores.values(), *self.totals]):
            attr = old.attr
            if isinstance(attr, Slot):
                attr = attr._replace(extent=moved(attr.extent))
            elif old.op == "spread":
                attr = moved(attr)
            elif old.op in REDUCTIONS:
                attr = attr._replace(reduced=moved(attr.reduced))
            done[old] = node(old.op, *(done[arg] for arg in old.args), attr=attr)
        stores = {slot._replace(extent=moved(slot.extent)): done[new] for slot, new in self.stores.items()}
        totals = [done[total] for total in self.totals]
        return program_for(stores, self.compute, self.enabled, totals, quick=self.quick)


_interned = functools.lru_cache(maxsize=2048)(Program)


def program_for(
    stores: Mapping[Slot, Node],
    compute: str,
    enabled: Node = ALWAYS,
    totals: Sequence[Node] = (),
    *,
    quick: bool = False,
) -> Program:
    """The program for a graph.

    Args:
        stores: The new value of each slot. A word is stored as raw bits, and a real is rounded to nearest.
        compute: The type of element arithmetic.
        enabled: A condition on arguments. Where it is false, nothing is stored.
        totals: The `total` nodes that the program adds to.
        quick: Whether a GPU may trade the last bits of float32 results for speed. Float64 is always strict.
    """
    return _interned(tuple(stores.items()), compute, enabled, tuple(totals), quick and compute == "float32")
