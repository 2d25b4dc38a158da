"""Runs the phases of a step in order: check, measure, decide, reduce, update."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from itertools import chain, compress
from typing import Any

from stepfuse.lang.storage import recipe
from stepfuse.lang.tracing import split
from stepfuse.runtime import capture, excursions, phases
from stepfuse.runtime.adapter import Adapter
from stepfuse.runtime.binding import Setting
from stepfuse.runtime.plan import Plan
from stepfuse.runtime.planner import Planner, States
from stepfuse.runtime.request import Controls, Group
from stepfuse.runtime.state import ParamState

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
    """The rule's state before a parameter's first update. The weight average waits for that update."""
    group = group._replace(storage=group.storage._replace(ema=False))
    setting = configure(adapter, 0, group)
    state = ParamState(adapter, group, param, position, {}, offload)
    dtypes = (state.param.dtype, state.param.dtype, state.cell_dtype)
    with adapter.recording(False):
        state.complete(recipe(setting.trace, state.storage, Controls().treatment, dtypes), setting.numbers)
    return state.arrays


class Updater:
    """Steps one set of parameters. `verdict` holds the last step's gradient norm and skip flag."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._planner = Planner(adapter)
        self.turn = threading.RLock()  # callers hold it too, while they read or replace the state
        self._captured: set[Plan] = set()  # a CUDA graph reads their tables for as long as it is replayed
        self.verdict = phases.Verdict()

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
        with self.turn, self._adapter.recording(any(group.differentiable for group in groups)):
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
            active, plans, brief = self._planner.check(settings, params, grads, states, controls)
            if capturing:
                capture.require_warm(brief, controls)
                self._captured.add(plans[0])
            measurements = [batch for plan in plans for batch in plan.measurements if batch.active.any()]
            updates = [batch for plan in plans for batch in plan.updates if batch.active.any()]
        except BaseException:
            self._planner.forget()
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
        for binding, state in pending:
            if state.table is not None:
                rows = binding.task.rows
                state.table.after_step(rows.indices.array if rows is not None and rows.dims == 1 else None)
