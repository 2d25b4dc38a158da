"""Plans: the checked parameters of one `apply`, sorted into batches, and kept for as long as they are valid.

Kernels write through raw pointers. So every step takes the address and the fingerprint of each parameter,
gradient and state array that it touches. New addresses go straight to the jobs. A new fingerprint sends that
one parameter through the full checks again.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from stepfuse import forks
from stepfuse.runtime import executor
from stepfuse.runtime.adapter import IRREGULAR
from stepfuse.runtime.batches import Arrays, Batch, batches_of
from stepfuse.runtime.overlap import Footprint
from stepfuse.runtime.tasks import Buffer
from stepfuse.step.binding import Binding, bind
from stepfuse.step.request import Step

# A binding, and the place of each of its buffers among the step's arrays.
Located = tuple[Binding, Mapping[str, int]]
# For each gradient, the small arrays that come with it, such as its scales, by name.
Beside = Sequence[Mapping[str, Any]]

_PLANS_PER_PARAMETER = 8  # on average, before the least recently used are dropped


class Plan:
    """The batches for some bindings, and the memory that they cover.

    A plan that is kept holds no arrays. One that `extends` it serves a single step: it adds the bindings
    that do hold some, such as new state or a merged sparse gradient.

    Attributes:
        transient: Those bindings.
        left_out: In a plan that is kept, the indices of the parameters that need them at every step.
        needs_library: Whether the array library's own operators run, and so must be told how to.
    """

    def __init__(
        self,
        step: Step,
        located: Sequence[Located],
        transient: Sequence[Binding] = (),
        extends: Plan | None = None,
    ) -> None:
        adapter, is_kept = step.adapter, not transient
        self.measurements: list[Batch] = batches_of(
            adapter, [(b.measurement, at) for b, at in located if b.measurement], is_kept
        )
        self.sums: list[Batch] = batches_of(adapter, [(e, at) for b, at in located for e in b.sums], is_kept)
        self.updates: list[Batch] = batches_of(
            adapter, [(b.update, at) for b, at in located if b.update], is_kept
        )
        for batch in (*self.measurements, *self.sums, *self.updates):
            batch.prepare()
        self.footprint: Footprint = Footprint(
            [(label, b.buffers[name], at[name]) for b, at in located for name, label in b.written.items()],
            [(b.position, b.buffers[name], at[name]) for b, at in located for name in b.read],
        )
        if extends is not None:
            located = [*extends.located, *located]
            self.measurements = extends.measurements + self.measurements
            self.sums, self.updates = extends.sums + self.sums, extends.updates + self.updates
            self.footprint = extends.footprint + self.footprint
        self.located: Sequence[Located] = located
        self.transient = transient
        bindings = [binding for binding, _ in located]
        batches = [*self.measurements, *self.sums, *self.updates]
        self.traces = list(dict.fromkeys((b.group, b.trace) for b in bindings if b.read))
        self.moved = [binding.position for binding in bindings if binding.recipe.moves_param]
        self.cautions = list(dict.fromkeys(text for b in bindings for text in b.recipe.cautions))
        self.is_sharded = any(binding.buffers["param"].shard for binding in bindings)
        self.calls = any(batch.program.calls for batch in batches)
        is_native = all(batch.backend in ("llvm", "triton") for batch in batches)
        self.needs_library = bool(transient or self.calls or self.sums or self.is_sharded or not is_native)
        self.needs_library |= forks.is_child()  # where even small operators must not start threads
        self.device = adapter.device_for_sums(step.params)
        self.term_places: dict[Any, Any] = {}  # for `Sums`

        self.left_out: list[int] = []
        self.samples: list[int] = []  # a position for each group and each number of axes
        self.choices: Hashable = None  # what those took from the step
        self.revision = self.last_used = 0


class Planner:
    """Finds the plan for each `apply` of one optimizer, and keeps it."""

    def __init__(self) -> None:
        # The latest plan for some arrays is under their description. Those for other branches of the rule
        # are under that and their choices.
        self._plans: dict[Hashable, Plan] = {}
        self._bindings: dict[int, tuple[Hashable, Binding]] = {}  # each parameter's latest
        self._size = self._clock = 0

    def plan(
        self, step: Step, positions: Sequence[int], grads: list[Any], beside: Beside | None
    ) -> tuple[Plan, Arrays]:
        """Raises for anything that the step cannot take. It changes none of its arguments.

        The arrays are all the parameters, then all the gradients, then each one's state and second tensors.
        """
        named: list[dict[str, Any]] = list(map(step.states.__getitem__, positions))
        fed = step.inputs_of(positions, beside) if step.has_inputs or beside else None
        if fed is not None:
            named = list(map(dict.__or__, named, fed))
        values = [*map(step.params.__getitem__, positions), *grads]
        values += itertools.chain.from_iterable(map(dict.values, named))
        addresses, fingerprints = step.adapter.fingerprints(values)
        arrays = values, addresses
        key = (fingerprints.tobytes(), *positions, *map(len, named), *itertools.chain.from_iterable(named))

        plan = self._plans.get(key)
        if plan is not None and plan.revision != step.revision:
            plan = self._for_choices(key, plan, step, positions)
        self._clock += 1
        if plan is not None:
            plan.last_used = self._clock
            if not (plan.left_out or plan.footprint.endangered(addresses)):
                return plan, arrays

        def bound(index: int, copy_gradient: bool = False) -> Binding:
            position = positions[index]
            return bind(step, position, grads[index], fed[index] if fed else {}, copy_gradient)

        with step.adapter.recording(step.is_differentiable):
            if plan is None:
                plan, transient = self._new_plan(step, positions, named, addresses, fingerprints, bound)
                self._keep(key, plan, step, positions)
            else:
                transient = {index: bound(index) for index in plan.left_out}
            whole, (values, addresses) = _extended(step, plan, arrays, transient, displaces=False)
            if endangered := whole.footprint.endangered(addresses):
                transient.update({i: bound(i, copy_gradient=True) for i in map(positions.index, endangered)})
                return _extended(step, plan, arrays, transient, displaces=True)
            return whole, (values, addresses)

    def _new_plan(
        self,
        step: Step,
        positions: Sequence[int],
        named: Sequence[Mapping[str, Any]],
        addresses: np.ndarray,
        fingerprints: np.ndarray,
        bound: Callable[[int], Binding],
    ) -> tuple[Plan, dict[int, Binding]]:
        """A plan to keep, and the bindings that it leaves out. Only what has changed is checked again."""
        located, transient = [], {}
        for index, (position, places) in enumerate(zip(positions, _places(named))):
            own = fingerprints[list(places.values())].tolist()
            description = (step.settings, step.choice(position), *places, *own)
            known, binding = self._bindings.get(position, (None, None))
            if binding is None or known != description:
                binding = bound(index)
                if not _is_lasting(binding, places, addresses, fingerprints):
                    transient[index] = binding
                    continue
                binding.drop_arrays()
                self._bindings[position] = description, binding
            located.append((binding, places))
        plan = Plan(step, located)
        plan.left_out = list(transient)
        return plan, transient

    def _for_choices(self, key: Hashable, plan: Plan, step: Step, positions: Sequence[int]) -> Plan | None:
        """The plan for the branches that the rule takes now, if there is one."""
        choices = step.choices(plan.samples, positions)
        if choices != plan.choices:
            self._plans[key, plan.choices] = self._plans.pop(key)
            if (key, choices) not in self._plans:
                return None
            plan = self._plans[key] = self._plans.pop((key, choices))
        plan.revision = step.revision
        return plan

    def _keep(self, key: Hashable, plan: Plan, step: Step, positions: Sequence[int]) -> None:
        plan.samples = list({(step.owners[p], len(step.params[p].shape)): p for p in positions}.values())
        plan.choices = step.choices(plan.samples, positions)
        plan.revision, plan.last_used = step.revision, self._clock
        self._plans[key] = plan
        self._size += 1 + len(positions)
        most = _PLANS_PER_PARAMETER * (1 + len(step.params))
        if self._size > most:
            newest_first = sorted(self._plans.items(), key=lambda item: -item[1].last_used)
            self._plans, self._size = {}, 0
            for own_key, own in newest_first:
                if self._size < most // 2:
                    self._plans[own_key] = own
                    self._size += 1 + len(own.located) + len(own.left_out)


def _places(named: Sequence[Mapping[str, Any]]) -> list[dict[str, int]]:
    """Where each parameter's arrays are among those of one `apply`."""
    count = len(named)
    starts = itertools.accumulate(map(len, named), initial=2 * count)
    return [
        {**dict(zip(own, itertools.count(start))), "param": index, "grad": count + index}
        for index, (own, start) in enumerate(zip(named, starts))
    ]


def _is_lasting(
    binding: Binding, places: Mapping[str, int], addresses: np.ndarray, fingerprints: np.ndarray
) -> bool:
    """Whether a binding uses just the arrays that were fingerprinted, and no copy of any."""
    return not binding.needs_host and all(
        name in places and fingerprints[places[name]] != IRREGULAR and b.address == addresses[places[name]]
        for name, b in binding.buffers.items()
    )


def _extended(
    step: Step, plan: Plan, arrays: Arrays, bindings: Mapping[int, Binding], displaces: bool
) -> tuple[Plan, Arrays]:
    """A plan with some bindings added for this step. With `displaces`, some replace those that it has."""
    if not bindings:
        return plan, arrays
    transient = [bindings[index] for index in sorted(bindings)]
    values, addresses = arrays
    buffers: list[Buffer] = []
    located: list[Located] = [(b, executor.place(b.buffers, buffers, len(values))) for b in transient]
    more_values, more_addresses = executor.arrays_of(buffers)
    arrays = values + more_values, np.concatenate([addresses, more_addresses])
    # Ranks must sort their shards into the same batches, whichever of them each one has kept.
    if displaces or (plan.is_sharded and any(b.buffers["param"].shard for b in transient)):
        replaced = {binding.position for binding in transient}
        located += [item for item in plan.located if item[0].position not in replaced]
        return Plan(step, sorted(located, key=lambda item: item[0].position), transient), arrays
    return Plan(step, located, transient, extends=plan), arrays
