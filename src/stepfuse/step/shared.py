"""The part of a step that belongs to all parameters at once: a rule's totals, and its shared state.

Every parameter's state holds the same 0-d array for a shared name. So any way of saving state saves it.
"""

import graphlib
import math
from collections.abc import Iterable, Sequence
from operator import is_
from typing import Any

from stepfuse.compiler.program import program_for
from stepfuse.ir.extents import TENSOR
from stepfuse.ir.graph import Node, Shared, Slot, Total, attributes, node
from stepfuse.ir.interpreter import evaluate
from stepfuse.lang.expr import leaf
from stepfuse.lang.gradients import GradientHandling
from stepfuse.lang.rule_graph import COUNTS, PARAMETERS, SQUARED_COUNTS, Trace
from stepfuse.runtime import batches
from stepfuse.runtime.tasks import Task
from stepfuse.step.plan import Plan
from stepfuse.step.request import Step
from stepfuse.step.totals import Numbers, Sums

_OUR_OWN = frozenset({PARAMETERS, COUNTS, SQUARED_COUNTS})


def _rounds(traces: Iterable[Trace]) -> list[list[Total]]:
    """The totals, in sets that need only earlier ones."""
    order: graphlib.TopologicalSorter[Total] = graphlib.TopologicalSorter()
    for trace in traces:
        for name, needs in trace.needs.items():
            order.add(name, *needs)
    order.prepare()
    rounds = []
    while order.is_active():
        rounds.append(sorted(order.get_ready()))
        order.done(*rounds[-1])
    return rounds


def held_value(step: Step, name: str, device: str) -> Any:
    """The array that holds some shared state, or None before it is created."""
    by_id = {id(state[name]): state[name] for state in step.states if state.get(name) is not None}
    copies = list(by_id.values())
    if len(copies) > 1 and len(values := {repr(float(copy)) for copy in copies}) > 1:
        raise ValueError(
            f"State {name!r} is shared, but parameters hold different values of it: {sorted(values)}. Change "
            "it in place, or load one whole checkpoint."
        )
    if not copies:
        return None
    fits = str(getattr(copies[0], "dtype", "")).endswith("float64") and copies[0].shape == ()
    if fits and str(getattr(copies[0], "device", "cpu")) == device:
        return copies[0]
    return step.adapter.convert(float(copies[0]), "float64", device)


class SharedWork:
    """One `apply`'s totals and shared state. Nothing is written before `store`.

    Attributes:
        arrays: The shared state, by name.
        is_new: Whether some of it is being created.
    """

    def __init__(self, step: Step, traces: Sequence[tuple[int, Trace]], device: str) -> None:
        self._step, self._traces = step, traces
        self._device = "cpu" if step.options.offload else device
        reached = [set(trace.totals) - _OUR_OWN for _, trace in traces]
        for total in set.union(*reached) - set.intersection(*reached):
            raise ValueError(
                f"Only some parameters reach {total.name}, but it adds up all of them. Call it outside the "
                "branch, and give it 0 for the parameters to leave out."
            )
        self.arrays: dict[str, Any] = {}
        self.is_new = False
        self._numbers: dict[Any, Any] = {}
        for name in dict.fromkeys(name for _, trace in traces for name in trace.shared):
            array = held_value(step, name, self._device)
            self._numbers[Shared(name, fresh=True)] = float(array is None)
            if array is None:
                group, start = self._agreed(name, "start")
                known = {key: float(step.group_numbers[group][key]) for key in attributes([start], "arg")}
                array = step.adapter.convert(evaluate(start, known), "float64", self._device)
                self.is_new = True
            self._numbers[Shared(name)] = self.arrays[name] = array
        written = {n for _, trace in traces for n, own in trace.shared.items() if own.update is not None}
        self._updates = {name: self._agreed(name, "update") for name in self.arrays if name in written}

    def _agreed(self, name: str, part: str) -> tuple[int, Node]:
        """A formula for some shared state, and a group to read its arguments from. All must give the same."""
        found = [(group, getattr(trace.shared.get(name), part, None)) for group, trace in self._traces]
        (first, formula), *rest = [(group, formula) for group, formula in found if formula is not None]
        remedy = "Give all groups the same value, or move it inside sf.total."
        for group, other in rest:
            if other is not formula:
                raise ValueError(
                    f"state.{name} is shared, but parameters take different branches to its {part}. Compute "
                    "it outside any branch on `ndim`, or on a hyper-parameter that differs between groups."
                )
            ours, theirs = self._step.group_numbers[first], self._step.group_numbers[group]
            for key in attributes([formula], "arg") if group != first else ():
                if key in ours and float(ours[key]) != float(theirs[key]):
                    raise ValueError(
                        f"state.{name} is shared and depends on {key}, which is {float(ours[key])} in one "
                        f"group and {float(theirs[key])} in another. {remedy}"
                    )
        return first, formula

    def add_up(self, sums: Sums, plan: Plan, arrays: batches.Arrays, numbers: Numbers) -> Numbers:
        """Takes the totals, and returns the arguments with those and the shared state among them."""
        step, known, waiting = self._step, dict(self._numbers), plan.sums
        terms: batches.Terms = {}
        rounds = _rounds(trace for _, trace in self._traces)
        missing = {name for names in rounds for name in names}
        for names in rounds:
            ready = [batch for batch in waiting if missing.isdisjoint(batch.program.arguments)]
            waiting = [batch for batch in waiting if batch not in ready]
            terms.update(batches.run(ready, arrays, [own | known for own in numbers]))
            known.update(sums.add_up(step, plan, tuple(names), terms, self._device)[0])
            missing.difference_update(names)
        if COUNTS in known and not math.isclose(
            float(known[COUNTS]) ** 2, float(known[SQUARED_COUNTS] * known[PARAMETERS]), rel_tol=1e-14
        ):
            raise ValueError(
                f"Shared state among {list(self._updates)} depends on state.step, but the parameters' counts "
                "differ, since some have had no gradient. Count steps in shared state of your own."
            )
        return [own | known for own in numbers]

    def attach(self, plan: Plan) -> None:
        """Puts the arrays in the state of each parameter that was stepped, and in place of any other copy."""
        step = self._step
        stepped = {binding.position for binding, _ in plan.members if binding.read} or {0}
        for position, state in enumerate(step.states if self.arrays else ()):
            holds = position in stepped or not self.arrays.keys().isdisjoint(state)
            if holds and not all(map(is_, map(state.get, self.arrays), self.arrays.values())):
                step.save(position, {**state, **self.arrays})

    def store(self, numbers: Numbers) -> None:
        """Writes the new values. It comes last, since the parameters' kernels read the old ones."""
        step, adapter = self._step, self._step.adapter
        has_members = (leaf("arg", PARAMETERS) > 0).node
        enabled = node("and", GradientHandling(skip=step.may_skip).enabled, has_members)
        by_group: dict[int, dict[Slot, Node]] = {}
        for name, (group, formula) in self._updates.items():
            by_group.setdefault(group, {})[Slot(name, "float64", TENSOR)] = formula
        tasks = []
        for group, stores in by_group.items():
            buffers = {slot.name: adapter.describe(self.arrays[slot.name], slot.name) for slot in stores}
            tasks.append(Task(program_for(stores, "float64", enabled), (), buffers, group=group))
        old = {Shared(n): adapter.convert(array, "float64", self._device) for n, array in self.arrays.items()}
        batches.Launch(adapter, tasks).run({group: {**numbers[group], **old} for group in by_group})


def shared_work(step: Step, plan: Plan) -> SharedWork | None:
    """The work, if the rule has any."""
    if traces := list({(binding.group, binding.trace): None for binding, _ in plan.members if binding.read}):
        return SharedWork(step, traces, plan.device) if plan.sums else None
    # The other ranks may have gradients, and will wait for this one's share of the totals.
    ranks = [len(group.params[0].shape) if group.params else 2 for group in step.groups]
    traces = [(number, step.traced[number].trace(ndim)) for number, ndim in enumerate(ranks)]
    return SharedWork(step, traces, plan.device) if any(trace.totals for _, trace in traces) else None
