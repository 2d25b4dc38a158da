"""Plans: the checked parameters of one `apply`, sorted into batches, and kept for as long as they are valid.

Kernels write through raw pointers. So every step takes the address and the fingerprint of each parameter,
gradient and state array that it touches. New addresses go straight to the jobs. A new fingerprint sends that
one parameter through the full checks again.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stepfuse import backends
from stepfuse.lang.trace import Trace
from stepfuse.runtime import executor
from stepfuse.runtime.adapter import IRREGULAR, Adapter
from stepfuse.runtime.batches import Arrays, batches_of
from stepfuse.runtime.cache import Cache
from stepfuse.runtime.overlap import Footprint
from stepfuse.runtime.tasks import Buffer
from stepfuse.step.binding import Binding, bind
from stepfuse.step.request import Group, StepOptions, TracedGroup

# A binding, and the place of each of its buffers among the step's arrays.
Located = tuple[Binding, Mapping[str, int]]
States = Sequence[dict[str, Any]]
# Called with a position and a state mapping, where a parameter's state gains or replaces an array.
SaveState = Callable[[int, dict[str, Any]], None]


class Step:
    """What stays the same from `begin` to `end`. A position counts through all groups' parameters."""

    def __init__(
        self, adapter: Adapter, groups: Sequence[Group], states: States, save: SaveState, options: StepOptions
    ) -> None:
        self.adapter, self.groups, self.states, self.save, self.options = (
            adapter,
            groups,
            states,
            save,
            options,
        )
        self.params = list(itertools.chain.from_iterable(group.params for group in groups))
        self.ends = tuple(itertools.accumulate(len(group.params) for group in groups))
        self.settings = (backends.forced(), options.handling, options.offload, self.ends)
        self.has_inputs = any(group.inputs for group in groups)
        self._traced: dict[int, TracedGroup] = {}

    def group_of(self, position: int) -> int:
        return bisect.bisect_right(self.ends, position)

    def traced(self, number: int) -> TracedGroup:
        if number not in self._traced:
            self._traced[number] = TracedGroup(self.adapter, self.groups[number])
        return self._traced[number]

    def inputs(self, position: int) -> dict[str, Any]:
        number = self.group_of(position)
        index = position - self.ends[number]  # counted from the group's end
        return {name: values[index] for name, values in self.groups[number].inputs.items()}

    def choice(self, position: int) -> tuple[Trace, Hashable]:
        """All that a parameter's programs take from its group, and from its branches."""
        traced = self.traced(self.group_of(position))
        return traced.trace_for(self.params[position], position, self.states[position]), traced.settings

    def choices(self, samples: Sequence[int], positions: Sequence[int]) -> Hashable:
        """The choices of some parameters. Unless a rule calls the library, the samples stand for all."""
        found = tuple([self.choice(position) for position in samples])
        if any(trace.is_per_tensor for trace, _ in found):
            return tuple([self.choice(position) for position in positions])
        return found


class Plan:
    """The batches for some bindings, and the memory that they cover."""

    def __init__(self, adapter: Adapter, located: Sequence[Located], uncached: Sequence[int] = ()) -> None:
        self.located, self.uncached = located, uncached
        self.measurements = batches_of(adapter, [(b.measurement, at) for b, at in located if b.measurement])
        self.sums = batches_of(adapter, [(entry, at) for b, at in located for entry in b.sums])
        self.traces = list(dict.fromkeys((b.group, b.trace) for b, _ in located if "grad" in b.buffers))
        self.updates = batches_of(adapter, [(b.update, at) for b, at in located if b.update])
        self.groups = list(dict.fromkeys(binding.group for binding, _ in located))
        self.moved = [binding.position for binding, _ in located if binding.recipe.moves_param]
        self.is_sharded = any(binding.buffers["param"].shard for binding, _ in located)
        self.calls = any(batch.program.calls for batch in (*self.sums, *self.updates))
        self.cautions = list(dict.fromkeys(text for b, _ in located for text in b.recipe.cautions))
        self.footprint = Footprint(
            [(label, b.buffers[name], at[name]) for b, at in located for name, label in b.written.items()],
            [(b.position, b.buffers[name], at[name]) for b, at in located for name in b.read],
        )
        executor.prepare(adapter, [*self.measurements, *self.sums, *self.updates])


class Checked(NamedTuple):
    """Work that is safe to run."""

    plans: list[Plan]
    arrays: Arrays
    uncached: list[Binding]  # those that hold arrays, and so last for this step only


class _Branches(NamedTuple):
    """The plans for one set of arrays, by the traces that hyper-parameters have picked."""

    samples: list[int]  # a parameter for each group and each number of axes
    plans: Cache[Plan]


class _Request:
    """One `apply`. Its arrays are all its parameters, then all its gradients, then each one's state.

    A rule's second tensors count as state here.
    """

    def __init__(self, step: Step, positions: Sequence[int], grads: list[Any]) -> None:
        self.step, self.positions = step, positions
        self.states = [step.states[position] for position in positions]
        if step.has_inputs:
            self.states = [{**state, **step.inputs(p)} for p, state in zip(positions, self.states)]
        self.values = [step.params[position] for position in positions] + grads
        self.values += itertools.chain.from_iterable(map(dict.values, self.states))
        self.addresses, self.fingerprints = step.adapter.fingerprints(self.values)

    def bind(self, index: int, copy_gradient: bool = False) -> Binding:
        step, position = self.step, self.positions[index]
        number = step.group_of(position)
        arrays = (
            self.values[index],
            self.values[len(self.positions) + index],
            step.states[position],
            step.inputs(position),
        )
        return bind(step.adapter, step.traced(number), number, step.options, position, arrays, copy_gradient)

    def places(self) -> list[dict[str, int]]:
        count = len(self.positions)
        starts = itertools.accumulate(map(len, self.states), initial=2 * count)
        return [
            {**dict(zip(state, itertools.count(start))), "param": index, "grad": count + index}
            for index, (state, start) in enumerate(zip(self.states, starts))
        ]


class Plans:
    """One optimizer's plans, and the bindings that they are made of."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._small: Cache[_Branches] = Cache(0)
        self._large: Cache[_Branches] = Cache(4)
        self._bindings: Cache[Binding] = Cache(0)

    def check(self, step: Step, positions: Sequence[int], grads: list[Any]) -> Checked:
        """Raises for anything that the step cannot take. It changes none of its arguments."""
        request = _Request(step, positions, grads)
        bound: dict[int, Binding] = {}
        plan = self._plan(request, bound)
        checked = self._with_uncached(request, plan, bound, ())
        first, *rest = [each.footprint for each in checked.plans]
        if endangered := sum(rest, first).endangered(checked.arrays.addresses):
            copied = [positions.index(position) for position in endangered]
            bound.update({index: request.bind(index, copy_gradient=True) for index in copied})
            checked = self._with_uncached(request, plan, bound, copied)
        return checked

    def _plan(self, request: _Request, bound: dict[int, Binding]) -> Plan:
        """The plan for the parameters that need no arrays. The others' bindings, if made, go in `bound`."""
        step, positions, states = request.step, request.positions, request.states
        names = (*map(len, states), *itertools.chain.from_iterable(states))
        key = (step.settings, tuple(positions), names, request.fingerprints.tobytes())
        cache = self._large if len(positions) > 8 else self._small
        branches = cache.take(key)
        if branches is None:
            self._small.capacity = self._bindings.capacity = 4 * len(step.params) + 8
            kinds = {(step.group_of(p), len(step.params[p].shape)): p for p in positions}
            branches = _Branches(list(kinds.values()), Cache(4))
        traces = step.choices(branches.samples, positions)
        plan = branches.plans.take(traces) or self._new_plan(request, bound)
        cache.put(key, branches)
        return branches.plans.put(traces, plan)

    def _new_plan(self, request: _Request, bound: dict[int, Binding]) -> Plan:
        step, fingerprints = request.step, request.fingerprints.tolist()
        located, uncached = [], []
        for index, (position, places) in enumerate(zip(request.positions, request.places())):
            own = [fingerprints[place] for place in places.values()]
            key = (step.settings, position, step.choice(position), *places, *own)
            binding = self._bindings.take(key)
            if binding is None:
                binding = request.bind(index)
                if not _is_lasting(binding, places, request.addresses, fingerprints):
                    bound[index] = binding
                    uncached.append(index)
                    continue
                binding = binding.without_arrays()
            located.append((self._bindings.put(key, binding), places))
        return Plan(self._adapter, located, uncached)

    def _with_uncached(
        self, request: _Request, plan: Plan, bound: dict[int, Binding], displaced: Collection[int]
    ) -> Checked:
        """Adds a plan for this step only. The `displaced` bindings replace those of `plan`."""
        if not (plan.uncached or displaced):
            return Checked([plan], Arrays(request.values, request.addresses), [])
        for index in plan.uncached:
            if index not in bound:
                bound[index] = request.bind(index)
        uncached = [bound[index] for index in sorted(bound)]
        buffers: list[Buffer] = []
        located: list[Located] = [
            (b, executor.place(b.buffers, buffers, len(request.values))) for b in uncached
        ]
        more = executor.arrays_of(buffers)
        arrays = Arrays(request.values + more.values, np.concatenate([request.addresses, more.addresses]))
        # Ranks must sort their shards into the same batches, whichever of them each one has cached.
        if displaced or (plan.is_sharded and any(b.buffers["param"].shard for b in uncached)):
            replaced = {binding.position for binding in uncached}
            located += [item for item in plan.located if item[0].position not in replaced]
            located.sort(key=lambda item: item[0].position)
            return Checked([Plan(self._adapter, located)], arrays, uncached)
        return Checked([plan, Plan(self._adapter, located)], arrays, uncached)


def _is_lasting(
    binding: Binding, places: Mapping[str, int], addresses: np.ndarray, fingerprints: Sequence[int]
) -> bool:
    """Whether a binding uses just the arrays that were fingerprinted, and no copy of any."""
    if binding.state_changed or binding.rows is not None or (binding.state and binding.state.table):
        return False
    return all(
        fingerprints[places[name]] != IRREGULAR and buffer.address == addresses[places[name]]
        for name, buffer in binding.buffers.items()
    )
