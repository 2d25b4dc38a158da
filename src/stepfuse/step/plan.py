"""Plans: the checked parameters of one `apply`, sorted into batches, and kept for as long as they are valid.

Kernels write through raw pointers. So every step takes the address and the fingerprint of each parameter,
gradient and state array that it touches. New addresses go straight to the jobs. A new fingerprint sends that
one parameter through the full checks again.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from stepfuse import forks
from stepfuse.runtime.adapter import IRREGULAR
from stepfuse.runtime.batches import Arrays, Batch, Places, batches_of, placed
from stepfuse.runtime.overlap import Footprint
from stepfuse.step.binding import Binding
from stepfuse.step.request import Beside, Step

_PLANS_PER_PARAMETER = 8  # on average, before all are dropped, to be made again from their bindings


class Plan:
    """The batches for some bindings, each with the places of its arrays, and the memory that they cover.

    A plan that is kept holds no arrays. One that adds `transient` bindings to it serves a single step, since
    those do hold some, such as new state or a merged sparse gradient.

    Attributes:
        moved: The positions of the parameters that it writes.
        needs_library: Whether the array library's own operators run, and so must be told how to.
        left_out: In a plan that is kept, the indices of the parameters that are transient at every step.
        samples: A position for each group and each number of axes.
        revision: The step's, when its choices were last found to be this plan's.
    """

    def __init__(
        self,
        step: Step,
        members: list[tuple[Binding, Places]],
        transient: Sequence[Binding] = (),
        kept: Plan | None = None,
    ) -> None:
        def batches(name: str) -> list[Batch]:
            tasks = [(task, at) for binding, at in members for task in getattr(binding, name)]
            return getattr(kept, name, []) + batches_of(step.adapter, tasks, lasting=not transient)

        self.measurements, self.sums, self.updates = map(batches, ("measurements", "sums", "updates"))
        self.members, self.transient = members, transient
        self.moved = [binding.position for binding, _ in members if binding.recipe.moves_param]
        uses = [(use, at[name]) for binding, at in members for name, use in binding.uses.items()]
        self.footprint: Footprint = Footprint(uses, kept.footprint if kept else None)
        if kept is not None:
            self.members, self.moved = kept.members + members, kept.moved + self.moved
        every = [*self.measurements, *self.sums, *self.updates]
        self.calls = any(batch.program.calls for batch in every)
        self.is_sharded = any(batch.cuts for batch in every)
        is_native = all(batch.backend in ("llvm", "triton") for batch in every)
        self.needs_library = bool(transient or self.calls or self.sums or self.is_sharded or not is_native)
        self.needs_library |= forks.is_child()  # where even small operators must not start threads
        self.device = step.adapter.device_for_sums(step.params)
        self.term_places: dict[Any, Any] = {}  # for `Sums`
        self.left_out: list[int] = []
        self.samples: list[int] = []
        self.revision = step.revision


class Planner:
    """Finds the plan for each `apply` of one optimizer, and keeps it."""

    def __init__(self) -> None:
        # A plan is under its arrays' description and its choices. The latest is under the first alone too.
        self._plans: dict[Hashable, Plan] = {}
        self._bindings: dict[int, tuple[Hashable, Binding]] = {}  # each parameter's latest
        self._size = 0
        self._has_warned = False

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
        key = (fingerprints.tobytes(), *positions, *map(len, named), *itertools.chain.from_iterable(named))

        plan = self._plans.get(key)
        if plan is not None and plan.revision != step.revision:
            plan = self._plans.get((key, step.choices(plan.samples, positions)))
            if plan is not None:
                self._plans[key], plan.revision = plan, step.revision
        if plan is not None and not (plan.left_out or plan.footprint.endangered(addresses)):
            return plan, (values, addresses)

        def bind(index: int, copies: bool = False) -> Binding:
            binding = Binding(step, positions[index], grads[index], fed[index] if fed else {}, copies)
            if binding.recipe.cautions and not self._has_warned:
                self._has_warned = True
                warnings.warn(binding.recipe.cautions[0], stacklevel=1)
            return binding

        with step.adapter.recording(step.is_differentiable):
            if plan is None:
                members, transient = self._members(step, positions, named, addresses, fingerprints, bind)
                plan = Plan(step, members)
                plan.left_out = list(transient)
                self._keep(key, plan, step, positions)
            else:
                transient = {index: bind(index) for index in plan.left_out}
            whole, arrays = _extended(step, plan, (values, addresses), transient, displaces=False)
            if endangered := whole.footprint.endangered(arrays[1]):
                transient.update({i: bind(i, copies=True) for i in map(positions.index, endangered)})
                return _extended(step, plan, (values, addresses), transient, displaces=True)
            return whole, arrays

    def _members(
        self,
        step: Step,
        positions: Sequence[int],
        named: Sequence[Mapping[str, Any]],
        addresses: np.ndarray,
        fingerprints: np.ndarray,
        bind: Callable[[int], Binding],
    ) -> tuple[list[tuple[Binding, Places]], dict[int, Binding]]:
        """The bindings that may be kept, and by index the others. Only what has changed is checked again."""
        members: list[tuple[Binding, Places]] = []
        transient, numbers = {}, itertools.count(2 * len(positions))
        for index, (position, own) in enumerate(zip(positions, named)):
            at = {**dict(zip(own, numbers)), "param": index, "grad": len(positions) + index}
            layouts = fingerprints[list(at.values())].tolist()
            description = (step.settings, step.choice(position), *at, *layouts)
            known, binding = self._bindings.get(position, (None, None))
            if binding is None or known != description:
                binding = bind(index)
                if binding.needs_host or not _uses_only(binding, at, addresses, fingerprints):
                    transient[index] = binding
                    continue
                binding.drop_arrays()
                self._bindings[position] = description, binding
            members.append((binding, at))
        return members, transient

    def _keep(self, key: Hashable, plan: Plan, step: Step, positions: Sequence[int]) -> None:
        if self._size > _PLANS_PER_PARAMETER * (1 + len(step.params)):
            self._plans, self._size = {}, 0
        plan.samples = list({(step.owners[p], len(step.params[p].shape)): p for p in positions}.values())
        self._plans[key] = self._plans[key, step.choices(plan.samples, positions)] = plan
        self._size += 1 + len(positions)


def _uses_only(binding: Binding, at: Places, addresses: np.ndarray, fingerprints: np.ndarray) -> bool:
    """Whether a binding has just the arrays that were fingerprinted, and no copy of any."""
    return all(
        name in at and fingerprints[at[name]] != IRREGULAR and buffer.address == addresses[at[name]]
        for name, buffer in binding.buffers.items()
    )


def _extended(
    step: Step, plan: Plan, arrays: Arrays, bindings: Mapping[int, Binding], displaces: bool
) -> tuple[Plan, Arrays]:
    """A plan with some bindings added for this step. With `displaces`, some replace those that it has."""
    if not bindings:
        return plan, arrays
    transient = [bindings[index] for index in sorted(bindings)]
    places, arrays = placed([binding.buffers for binding in transient], arrays)
    members = list(zip(transient, places))
    # Ranks must sort their shards into the same batches, whichever of them each one has kept.
    if displaces or (plan.is_sharded and any(binding.buffers["param"].shard for binding in transient)):
        by_position = {binding.position: (binding, at) for binding, at in plan.members + members}
        return Plan(step, [by_position[position] for position in sorted(by_position)], transient), arrays
    return Plan(step, members, transient, kept=plan), arrays
