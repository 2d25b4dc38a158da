"""Cuts a graph into stages, wherever a value must be complete before another can use it.

Such a value goes to a *scratch* slot: a reduction, a row or column that elements are computed from, or an
argument of a library call. Nothing else is kept, so later sweeps recompute. Only the last sweeps store to the
program's own slots.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from stepfuse.compiler.stages import Call, Combine, Stage, Sweep, lines_for
from stepfuse.ir.extents import ARRAY, ELEMENT, TENSOR, Extent
from stepfuse.ir.graph import REDUCTIONS, Axes, Node, Slot, attributes, node, rewrite, spread, unspread
from stepfuse.lang.expr import Expr, as_node


class _Level(NamedTuple):
    """When a piece of work can run: after so many sweeps over elements, and then so many smaller ones."""

    large: int = 0
    small: float = 0  # library calls come after all of these, so that they run together


def _loaded(roots: Sequence[Node]) -> tuple[Slot, ...]:
    return attributes(roots, "load", "load_bits")


def _domain(value: Node) -> Extent:
    return value.args[0].extent if value.op in REDUCTIONS else value.extent


class _Cutter:
    """Replaces values by loads from scratch slots, and lists the work that fills those."""

    def __init__(self, compute: str) -> None:
        self.compute = compute
        self.work: dict[Slot, Node | Call] = {}
        self.levels: dict[Slot, _Level] = {}
        self._slots: dict[tuple[Node, str], Slot] = {}

    def _add(self, slot: Slot, work: Node | Call) -> None:
        needs = _loaded([work.value if isinstance(work, Call) else work])
        large, small = max((self.levels.get(other, _Level()) for other in needs), default=_Level())
        self.work[slot] = work
        if isinstance(work, Call):
            self.levels[slot] = _Level(large, math.inf)
        elif _domain(work) == ELEMENT or small == math.inf:
            self.levels[slot] = _Level(large + 1)
        else:
            self.levels[slot] = _Level(large, small + 1)

    def scratch(self, value: Node, dtype: str) -> Slot:
        if (value, dtype) not in self._slots:
            slot = self._slots[value, dtype] = Slot(f"scratch {len(self.work)}", dtype, value.extent)
            self._add(slot, value)
        return self._slots[value, dtype]

    def scalar(self, value: Node) -> Slot:
        """The scratch slot that holds a scalar."""
        is_held = value.op == "load" and value.attr in self.work
        return value.attr if is_held else self.scratch(value, "float64")

    def cut(self, current: Node) -> Node:
        if current.op in REDUCTIONS:
            return self._reduction(current.op, current.args[0], current.extent, current.attr.ndim)
        if current.op == "fit":
            return self._fit(current.args[0], current.extent)
        if current.extent == ARRAY and current.op not in ("load", "whole"):
            return self._array_operation(current)
        repeated = unspread(current)
        if repeated is not current and not (repeated.is_scalar or isinstance(repeated.attr, Slot)):
            dtype = self.compute if current.extent == ELEMENT else "float64"
            slot = self.scratch(as_node(Expr(repeated)), dtype)
            return as_node(Expr(spread(node("load", attr=slot), current.extent)), current.kind)
        return current

    def _reduction(self, op: str, value: Node, extent: Extent, ndim: int) -> Node:
        if extent == value.extent:
            return node("mul", value, value) if op == "sumsq" else value
        axes = Axes()
        if extent != TENSOR:
            # A sweep reduces one run of neighbouring axes, so the last run goes first.
            last = max(extent - value.extent)
            run = itertools.takewhile(extent.__contains__, itertools.count(last, -1))
            axes = Axes(frozenset(run), ndim)
            lines = lines_for(node(op, value, attr=axes))
            # Lines and blocks would cut each other, and a shifted read needs lines of the last axis alone.
            is_wide = lines and lines.width > 1
            if any(slot.per_block or (slot.shifts and is_wide) for slot in _loaded([value])):
                value = node("load", attr=self.scratch(value, self.compute))
        partial = node("load", attr=self.scratch(node(op, value, attr=axes), "float64"))
        return self._reduction("max" if op == "max" else "sum", partial, extent, ndim)

    def _call(self, value: Node, dtype: str, extent: Extent) -> Node:
        result = Slot(f"scratch {len(self.work)}", dtype, extent)
        self._add(result, Call(value, result))
        return node("load", attr=result)

    def handed_over(self, arg: Node, dtype: str) -> Node:
        """An argument of the library's. A kernel writes it out, unless the host can work it out."""
        if arg.op != "whole" or (arg.args[0].is_scalar and not _loaded(arg.args)):
            return arg
        value = as_node(Expr(arg.args[0]))
        slot = self.scalar(value) if value.is_scalar else self.scratch(value, dtype)
        return spread(node("load", attr=slot), ARRAY)

    def _array_operation(self, current: Node) -> Node:
        dtype = (current.attr.dtype if current.op == "call" else None) or self.compute
        if current.op == "item":
            dtype = current.args[0].attr.dtype
        args = [self.handed_over(arg, dtype) for arg in current.args]
        return self._call(Node(current.op, tuple(args), current.attr), dtype, ARRAY)

    def _fit(self, array: Node, extent: Extent) -> Node:
        array = self.handed_over(array, self.compute)
        dtype = array.attr.dtype if array.op == "load" else self.compute
        return self._call(array, dtype if extent == ELEMENT else "float64", extent)


def _can_share(sweep: Sweep) -> bool:
    """Whether one sweep can do all of this work."""
    needed = sweep.needed_lines
    widths, stacks = {lines.width for lines in needed}, {lines.stack for lines in needed if lines.stack}
    return len(widths) <= 1 and len(stacks) <= 1 and not (needed and sweep.blocked)


def _sweeps(work: Mapping[Slot, Node], compute: str) -> list[Sweep]:
    """As few sweeps as can do some independent pieces of work."""
    sweeps: list[Sweep] = []
    for slot, value in work.items():
        extent = _domain(value)
        reductions, stores = ({slot: value}, {}) if value.op in REDUCTIONS else ({}, {slot: value})
        for index, old in enumerate(sweeps):
            both = replace(old, reductions={**old.reductions, **reductions}, stores={**old.stores, **stores})
            if old.extent == extent and _can_share(both):
                sweeps[index] = both
                break
        else:
            sweeps.append(Sweep(extent, compute if extent == ELEMENT else "float64", reductions, stores))
    return sweeps


def _storing_sweeps(stores: Mapping[Slot, Node], compute: str) -> list[Sweep]:
    """A sweep may read the old values of smaller state, so the largest is stored first and scalars last."""
    sweeps = sorted(_sweeps(stores, compute), key=lambda sweep: len(sweep.extent))
    if len(sweeps) > 1 and sweeps[-1].extent == TENSOR:
        scalars = sweeps.pop()
        sweeps[-1] = replace(sweeps[-1], stores={**sweeps[-1].stores, **scalars.stores})
    return sweeps


def _goes_by_lines(sweep: Sweep, width: int) -> bool:
    """Whether a sweep's work can be cut into whole lines of this width, in their plain order."""
    if sweep.extent == frozenset(range(-width, 0)):
        return sweep.lines is None
    if sweep.extent != ELEMENT or sweep.lines is None or sweep.lines.width != width:
        return False
    return all(
        sweep.lines.stack in (0, value.attr.ndim) for value in sweep.reductions.values() if value.attr.ndim
    )


def _with_rows_fused(stages: Sequence[Sweep | Call]) -> list[Sweep | Call]:
    """Marks the sweeps that follow, line by line, one that reduces along lines."""
    marked: list[Sweep | Call] = []
    width = 0
    unfinished: set[Slot] = set()  # results of the fused sweeps that need all lines
    for stage in stages:
        if isinstance(stage, Call):
            width = 0
        else:
            reads = _loaded([*stage.reductions.values(), *stage.stores.values()])
            if width and _goes_by_lines(stage, width) and unfinished.isdisjoint(reads):
                stage = replace(stage, follows=True)
            else:
                along = [v for v in stage.reductions.values() if (lines := lines_for(v)) and not lines.stack]
                width = stage.lines.width if along and stage.lines and stage.extent == ELEMENT else 0
                width, unfinished = width if _goes_by_lines(stage, width) else 0, set()
            unfinished.update(s for s in stage.reductions if s.extent != frozenset(range(-width, 0)))
        marked.append(stage)
    return marked


def schedule(stores: Mapping[Slot, Node], totals: Sequence[Node], compute: str) -> list[Stage]:
    """The stages that give some slots their new values, and add to some sums over the step."""
    cutter = _Cutter(compute)
    values = rewrite([*stores.values(), *(total.args[0] for total in totals)], cutter.cut)
    final = dict(zip(stores, values))
    shaped = [
        Call(cutter.handed_over(final.pop(slot), compute), slot) for slot in stores if slot.extent == ARRAY
    ]
    terms = {total.attr: cutter.scalar(term) for total, term in zip(totals, values[len(stores) :])}
    ordered: list[Sweep | Call] = []
    for level in sorted(set(cutter.levels.values())):
        work = {slot: item for slot, item in cutter.work.items() if cutter.levels[slot] == level}
        ordered += _sweeps({slot: item for slot, item in work.items() if isinstance(item, Node)}, compute)
        ordered += [item for item in work.values() if isinstance(item, Call)]
    ordered += [*shaped, *_storing_sweeps(final, compute)]
    stages: list[Stage] = []
    for stage in _with_rows_fused(ordered):
        stages.append(stage)
        if isinstance(stage, Sweep) and stage.reductions:
            stages.append(Combine(stage.reductions, {}))
    if totals:
        stages.append(Combine({}, terms))
    return stages
