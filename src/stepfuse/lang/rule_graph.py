"""A trace: what one set of branches through a rule computes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from stepfuse import forks
from stepfuse.ir import graph
from stepfuse.ir.extents import ARRAY, TENSOR, Shape
from stepfuse.ir.graph import Fresh, Node, Shared, Total, attributes, const, rewrite, unspread, walk
from stepfuse.ir.interpreter import evaluate
from stepfuse.lang import roles
from stepfuse.lang.expr import Expr, leaf
from stepfuse.lang.state import STEP, State, StateSpec, old_value
from stepfuse.lang.tracing import Outputs

EVALUATION = "<evaluation weights>"  # a key among a rule's outputs, beside "param" and the state's names
_LEAVES = ("arg", "tensor_constant", "input")
_STEP_SPEC = StateSpec("step", TENSOR, zero_dim=True)
# The sums from which a step learns whether any parameter takes part, and whether their counts agree.
PARAMETERS, COUNTS, SQUARED_COUNTS = Total("parameters"), Total("step counts"), Total("squared step counts")


class SharedUpdate(NamedTuple):
    """A piece of shared state, as functions of arguments alone."""

    start: Node
    update: Node | None  # None if the rule only reads it


@dataclass(frozen=True, eq=False)
class Trace:
    """The graph of a rule, before any storage is chosen."""

    updates: dict[str, Node]  # new values of `param` and of the state that changes
    starts: dict[str, Node]  # start values of all the state in use
    state: dict[str, StateSpec]  # all the state that the rule may have, in use or not
    ndim: int | None = None  # the parameter's number of axes, if the trace depends on it
    totals: dict[Total, Node] = field(default_factory=dict)  # what the parameter adds to each
    shared: dict[str, SharedUpdate] = field(default_factory=dict)  # it is in none of the above
    evaluation: Node | None = None
    is_per_tensor: bool = False  # it was made for one parameter, whose neighbours may need another

    def counting(self) -> Trace:
        """The same trace, keeping a step count."""
        updates = {**self.updates, "step": (Expr(STEP) + 1).node}
        return replace(self, updates=updates, starts={"step": const(0.0), **self.starts})

    @property
    def roots(self) -> list[Node]:
        return [*self.updates.values(), *self.totals.values(), *filter(None, [self.evaluation])]

    @forks.cached_property
    def needs(self) -> dict[Total, frozenset[Total]]:
        """The other totals that each one's term depends on."""
        names = frozenset(self.totals)
        return {name: names.intersection(attributes([term], "arg")) for name, term in self.totals.items()}

    @forks.cached_property
    def has_arrays(self) -> bool:
        """Whether the array library takes part."""
        return any(value.extent == ARRAY for value in walk([*self.roots, *self.starts.values()]))

    @forks.cached_property
    def gates(self) -> dict[Node, tuple[Any, ...]]:
        """The per-tensor conditions that decide whether a library call is needed, and what each reads."""
        found: list[Node] = []
        has_array: set[Node] = set()
        for value in walk(self.roots):
            if value.extent == ARRAY or not has_array.isdisjoint(value.args):
                has_array.add(value)
                if value.op == "where" and (gate := _scalar_condition(value)) and not gate.depth:
                    found.append(gate)
        return {gate: attributes([gate], *_LEAVES) for gate in found}

    def decided(self, number: Callable[[Any], float | None]) -> Trace:
        """The trace that is left once the host has decided each gate whose numbers it knows."""
        outcomes = []
        for gate, names in self.gates.items():
            numbers = tuple(map(number, names))
            if None not in numbers:
                outcomes.append((gate, _outcome(gate, numbers)))
        return self._taking(tuple(outcomes)) if outcomes else self

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def _taking(self, outcomes: tuple[tuple[Node, bool], ...]) -> Trace:
        taken = dict(outcomes)

        def choose(value: Node) -> Node:
            if value.op == "where" and (gate := _scalar_condition(value)) in taken:
                return value.args[1] if taken[gate] else value.args[2]
            return value

        new = dict(zip(self.roots, rewrite(self.roots, choose)))
        updates = {name: new[value] for name, value in self.updates.items()}
        changed = {name: value for name, value in updates.items() if not _is_old(name, value)}
        totals = {name: new[value] for name, value in self.totals.items()}
        evaluation = self.evaluation and new[self.evaluation]
        return replace(self, updates=changed, totals=totals, evaluation=evaluation)

    @functools.lru_cache(maxsize=1024)  # noqa: B019
    def with_shapes(self, shapes: tuple[tuple[str, Shape], ...]) -> Trace:
        """The trace for one parameter's shaped state, without the state that it never uses."""
        state = {**self.state, **{name: self.state[name]._replace(shape=shape) for name, shape in shapes}}
        starts = {name: start for name, start in self.starts.items() if name in self.used}
        return replace(self, state=state, starts=starts, is_per_tensor=True)

    @forks.cached_property
    def used(self) -> set[str]:
        """The names of the state that is read or written."""
        fresh = [name.state for name in attributes(self.roots, "tensor_constant") if isinstance(name, Fresh)]
        return {*self.updates, *fresh, *(slot.name for slot in attributes(self.roots, "input"))}


@functools.lru_cache(maxsize=1024)
def _outcome(gate: Node, numbers: tuple[Any, ...]) -> bool:
    return evaluate(gate, dict(zip(attributes([gate], *_LEAVES), numbers)))


def _scalar_condition(choice: Node) -> Node | None:
    condition = choice.args[0]
    condition = unspread(condition.args[0] if condition.op == "whole" else condition)
    return condition if condition.is_scalar else None


def _is_old(name: str, value: Node) -> bool:
    """Whether some state is left as it was. The parameter always counts as updated."""
    return name != "param" and value.op == "input" and value.attr.name == name


def _shared(declared: Mapping[str, State], outputs: Outputs) -> tuple[dict[str, SharedUpdate], Outputs]:
    """The shared state in use, and the sums that it needs. All parameters must assign it the same value."""
    old = {name: old_value(name, spec, TENSOR) for name, spec in declared.items() if spec.shared}
    computed = [value for key, value in outputs.items() if value is not old.get(key)]
    read = {name.state for name in attributes(computed, "arg") if isinstance(name, Shared)}
    shared, sums = {}, {}
    for name in old:
        start, update = outputs["start", name], None if outputs[name] is old[name] else outputs[name]
        if update is None and name not in read:
            continue
        below = walk([start] if update is None else [start, update])
        if any(value.op in ("input", "tensor_constant", "index") and value is not STEP for value in below):
            raise TypeError(
                f"state.{name} is shared, but its value or its start depends on the parameter, its gradient "
                "or its own state. Add those up over the parameters with sf.total first."
            )
        sums[PARAMETERS] = const(1.0)
        if update is not None and STEP in below:
            sums.update({COUNTS: STEP, SQUARED_COUNTS: (Expr(STEP) ** 2).node})
            common_count = leaf("arg", COUNTS) / leaf("arg", PARAMETERS)
            (update,) = graph.substitute([update], {STEP: common_count.node})
        shared[name] = SharedUpdate(start, update)
    return shared, sums


def finish(declared: Mapping[str, State], count_steps: bool, outputs: Outputs, ndim: int | None) -> Trace:
    """Makes a trace of a rule's outputs."""
    names = [name for name, spec in declared.items() if name in outputs and not spec.shared]
    updates = {name: outputs[name] for name in ("param", *names) if not _is_old(name, outputs[name])}
    divisors, cancelling = roles.divisors(updates), roles.cancelling(updates)
    nonnegative = roles.nonnegative(updates)
    state = {"step": _STEP_SPEC}
    for name in names:
        spec, start = declared[name], outputs["start", name]
        exact = spec.exact
        if exact is None:
            exact = name in cancelling or roles.holds_weights(start, outputs[name], updates["param"])
        state[name] = StateSpec(name, start.extent, spec.scalar, name in divisors, exact, name in nonnegative)
    shared, totals = _shared(declared, outputs)
    totals.update({key: term for key, term in outputs.items() if isinstance(key, Total)})
    trace = Trace(updates, {}, state, ndim, totals, shared, outputs.get(EVALUATION))
    # Totals and library calls would carry one element's rounding error to all the others.
    if not (totals or trace.has_arrays or any(spec.shape is not None for spec in declared.values())):
        starts = {name: outputs["start", name] for name in names if not state[name].exact}
        for name, divisor in roles.fitting_four_bits(updates, starts, divisors).items():
            state[name] = state[name]._replace(fits_four_bits=True, relative_to=divisor)
    used = trace.used
    trace = replace(trace, starts={name: outputs["start", name] for name in names if name in used})
    return trace.counting() if count_steps or "step" in used else trace
