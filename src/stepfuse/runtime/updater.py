"""Runs steps, and keeps their work tables for as long as the memory behind them is unchanged.

Kernels write through raw pointers. So every step surveys every parameter, gradient and state array, and
anything whose address or fingerprint is new goes through the full checks again.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from itertools import chain, compress
from typing import Any

import numpy as np

from stepfuse import backends
from stepfuse.lang.storage import recipe
from stepfuse.lang.tracing import split
from stepfuse.runtime import capture, excursions, phases
from stepfuse.runtime.adapter import ABSENT, UNSEEN, Adapter
from stepfuse.runtime.binding import Binding, Setting, bind
from stepfuse.runtime.offload import Buckets
from stepfuse.runtime.plan import JobMaker, Plan
from stepfuse.runtime.request import Controls, Group
from stepfuse.runtime.state import ParamState

States = Sequence[dict[str, Any]]
Store = Callable[[int, dict[str, Any]], None]


def configure(adapter: Adapter, number: int, group: Group) -> Setting:
    """Reads a group's hyper-parameters, and traces its rule if they take a new branch."""
    arguments, numbers = split(group.hypers, adapter.number)
    trace = group.rule._tracer(arguments, numbers)
    if group.differentiable:
        numbers = split(group.hypers, lambda _, value: (value.reshape(()), True))[1]
    if group.ema_decay is not None:
        numbers["@ema_decay"] = split({"ema_decay": group.ema_decay}, adapter.number)[1]["ema_decay"]
    return Setting(number, group, trace, numbers)


def initial_state(adapter: Adapter, group: Group, param: Any, position: int, offload: bool) -> dict[str, Any]:
    """The state that a parameter's first update would create."""
    setting = configure(adapter, 0, group)
    state = ParamState(adapter, group, param, position, {}, offload)
    dtypes = (state.param.dtype, state.param.dtype, state.cell_dtype)
    state.complete(recipe(setting.trace, state.storage, Controls().treatment, dtypes), setting.numbers)
    return state.arrays


class Updater:
    """Steps one set of parameters. `verdict` holds the last step's gradient norm and skip flag."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._buckets = Buckets(adapter)
        self._turn = threading.Lock()
        self._captured: set[Plan] = set()  # a CUDA graph reads their tables for as long as it is replayed
        self.verdict = phases.Verdict()
        self._forget(None, 0)

    def _forget(self, layout: object, count: int) -> None:
        self._layout = layout
        self._kept: dict[int, Binding] = {}
        self._plan: Plan | None = None
        self._fingerprints = np.full(count, UNSEEN, np.int64)  # of the gradients that `_kept` expects

    def step(
        self,
        groups: Sequence[Group],
        grads: list[Any],
        states: States,
        store: Store,
        controls: Controls,
    ) -> None:
        """Updates every parameter whose gradient is not None.

        `grads` and `states` run over all groups' parameters. `store(position, state)` is called where a
        parameter's state gains or replaces an array.
        """
        # Work tables serve one step at a time.
        with self._turn, self._adapter.recording(any(group.differentiable for group in groups)):
            self._step(groups, grads, states, store, controls)

    def _step(
        self, groups: Sequence[Group], grads: list[Any], states: States, store: Store, controls: Controls
    ) -> None:
        adapter = self._adapter
        settings = [configure(adapter, number, group) for number, group in enumerate(groups)]
        given = {"loss_scale": controls.loss_scale, "max_norm": controls.max_grad_norm}
        shared = {f"@{name}": value for name, value in split(given, adapter.number)[1].items()}
        params = list(chain.from_iterable(group.params for group in groups))
        capturing = adapter.capturing()
        if capturing:
            capture.require_dense(adapter, grads, controls)
        try:
            active, plans, brief = self._check(settings, params, grads, states, controls)
            if capturing:
                capture.require_warm(brief, controls)
                self._captured.add(plans[0])
            measurements = [batch for plan in plans for batch in plan.measurements if batch.active.any()]
            updates = [batch for plan in plans for batch in plan.updates if batch.active.any()]
        except BaseException:
            self._forget(None, 0)
            raise

        verdict = self.verdict = phases.decide(adapter, measurements, len(params), controls, shared)
        pending = [(binding, binding.state) for binding in brief if binding.state is not None]
        # On a device the kernels skip by themselves. The host waits only if it has work to hold back.
        waits = any(binding.needs_host_decision for binding in brief)
        if (verdict.device == "cpu" or controls.offload or waits) and verdict.skip:
            return
        shared.update({"@norm": verdict.norm, "@skip": verdict.skip})
        numbers = [{**setting.numbers, **shared} for setting in settings]
        if any(plan.reads_group_norm for plan in plans):
            for values, norm in zip(numbers, phases.scope_norms(groups, verdict)):
                values["@group_norm"] = norm

        for binding, state in pending:
            if state.generations is not None:
                state.renew_rows(binding.recipe, binding.task.rows, numbers[binding.task.group])
        phases.reduce(adapter, [batch for batch in updates if not batch.stands_alone], len(params), numbers)
        adapter.mark_written(params if active.all() else list(compress(params, active)))
        for binding, state in pending:
            if binding.state_changed:
                store(binding.position, state.arrays)
        for batch in updates:
            batch.finish(numbers)
        excursions.run(adapter, [binding for binding in brief if binding.recipe.excursions], numbers)

    def _new_plan(self, bindings: Sequence[Binding], controls: Controls) -> Plan:
        make: JobMaker = self._buckets.job if controls.offload else backends.bind
        return Plan(self._adapter, bindings, make, controls.measures)

    def _check(
        self,
        settings: Sequence[Setting],
        params: list[Any],
        grads: list[Any],
        states: States,
        controls: Controls,
    ) -> tuple[np.ndarray, list[Plan], list[Binding]]:
        """Which parameters have gradients, the plans that cover them, and the bindings for this step only."""
        adapter = self._adapter
        layout = (
            (backends.forced(), controls.treatment, controls.skip_nonfinite, controls.offload),
            [(setting.trace, setting.group.layout) for setting in settings],
            list(map(len, states)),
            list(chain.from_iterable(states)),
            adapter.survey([*params, *chain.from_iterable(map(dict.values, states))]).tobytes(),
        )
        if layout != self._layout:
            self._forget(layout, len(params))
        addresses, fingerprints = adapter.survey(grads).T
        active = fingerprints != ABSENT
        owners: list[Setting] = []

        def rebind(position: int) -> Binding:
            if not owners:
                owners.extend(setting for setting in settings for _ in setting.group.params)
            if self._kept.pop(position, None) is not None:
                self._plan, self._fingerprints[position] = None, UNSEEN
            return bind(
                adapter,
                owners[position],
                controls,
                position,
                params[position],
                grads[position],
                states[position],
            )

        brief = []
        for position in np.flatnonzero(active & (fingerprints != self._fingerprints)).tolist():
            binding = rebind(position)
            if binding.reusable and binding.task.buffers["grad"].address == addresses[position]:
                self._kept[position] = binding.without_arrays()
                self._plan, self._fingerprints[position] = None, fingerprints[position]
            else:
                brief.append(binding)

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
                    binding.copy_gradient(adapter)
        for batch in (*self._plan.measurements, *self._plan.updates):
            batch.repoint(addresses, active)
        return active, plans, brief
