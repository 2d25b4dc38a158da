"""The check phase of a step. It keeps work tables for as long as the memory behind them is unchanged.

Kernels write through raw pointers. So every step surveys every parameter, gradient and state array, and
anything whose address or fingerprint is new goes through the full checks again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from stepfuse import backends
from stepfuse.runtime.adapter import ABSENT, UNSEEN, Adapter
from stepfuse.runtime.binding import Binding, Setting, bind
from stepfuse.runtime.offload import Buckets
from stepfuse.runtime.plan import JobMaker, Plan
from stepfuse.runtime.request import Controls

States = Sequence[dict[str, Any]]


class Checked(NamedTuple):
    """A step that is safe to run."""

    active: np.ndarray  # which parameters have a gradient
    plans: list[Plan]  # the one that is kept, and perhaps one for `brief`
    brief: list[Binding]  # those that hold arrays, and so last for this step only


class Planner:
    """Turns each step's arrays into plans, reusing what it can of the last step's."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._buckets = Buckets(adapter)
        self.forget()

    def forget(self, layout: object = None, count: int = 0) -> None:
        """Drops every kept table."""
        self._layout = layout
        self._kept: dict[int, Binding] = {}
        self._plan: Plan | None = None
        self._fingerprints = np.full(count, UNSEEN, np.int64)  # of the gradients that `_kept` expects

    def check(
        self,
        settings: Sequence[Setting],
        params: list[Any],
        grads: list[Any],
        states: States,
        controls: Controls,
    ) -> Checked:
        """Raises for anything that the step cannot take. It changes none of its arguments."""
        adapter = self._adapter
        layout = (
            (backends.forced(), controls.treatment, controls.skip_nonfinite, controls.offload),
            [(setting.trace, setting.group.layout) for setting in settings],
            list(map(len, states)),
            list(chain.from_iterable(states)),
            adapter.survey([*params, *chain.from_iterable(map(dict.values, states))]).tobytes(),
        )
        if layout != self._layout:
            self.forget(layout, len(params))
        addresses, fingerprints = adapter.survey(grads).T
        active = fingerprints != ABSENT
        owners: list[Setting] = []

        def rebind(position: int) -> Binding:
            if not owners:
                owners.extend(setting for setting in settings for _ in setting.group.params)
            if self._kept.pop(position, None) is not None:
                self._plan, self._fingerprints[position] = None, UNSEEN
            arrays = params[position], grads[position], states[position]
            return bind(adapter, owners[position], controls, position, *arrays)

        brief = []
        for position in np.flatnonzero(active & (fingerprints != self._fingerprints)).tolist():
            binding = rebind(position)
            # A gradient at another address than the surveyed one was described through a copy.
            if binding.reusable and binding.task.buffers["grad"].address == addresses[position]:
                self._kept[position] = binding.without_arrays()
                self._plan, self._fingerprints[position] = None, fingerprints[position]
            else:
                brief.append(binding)
        return self._arrange(Checked(active, [], brief), addresses, rebind, controls)

    def _new_plan(self, bindings: Sequence[Binding], controls: Controls) -> Plan:
        make: JobMaker = self._buckets.job if controls.offload else backends.bind
        return Plan(self._adapter, bindings, make, controls.measures)

    def _arrange(
        self, checked: Checked, addresses: np.ndarray, rebind: Callable[[int], Binding], controls: Controls
    ) -> Checked:
        """Adds the plans. A gradient that lies in memory that the step writes is read through a copy."""
        active, _, brief = checked
        while True:
            if self._plan is None:
                self._plan = self._new_plan(list(self._kept.values()), controls)
            plans = [self._plan, *([self._new_plan(brief, controls)] if brief else [])]
            footprints = [plan.footprint for plan in plans]
            endangered = [p for p in self._plan.endangered(footprints, addresses).tolist() if active[p]]
            if not endangered:
                break
            brief += map(rebind, endangered)
        if brief:
            footprints[0].require_apart(footprints[1])
            shadowed = set(plans[1].endangered(footprints).tolist())
            for binding in brief:
                if binding.position in shadowed:
                    binding.copy_gradient(self._adapter)
        for batch in (*self._plan.measurements, *self._plan.updates):
            batch.repoint(addresses, active)
        return Checked(active, plans, brief)
