"""A step: `begin`, then `apply` for some parameters at a time, then `end`."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Sequence
from typing import Any

from stepfuse import forks, interrupts
from stepfuse.compiler.recipe import NEW_ROWS
from stepfuse.lang.gradients import FINITE, SQUARES, Option
from stepfuse.lang.plain import is_debugging
from stepfuse.lang.state import AVERAGE
from stepfuse.runtime import disk, executor
from stepfuse.runtime.adapter import Adapter
from stepfuse.step import capture, debugging, totals
from stepfuse.step.plan import Checked, Plans, SaveState, States, Step
from stepfuse.step.request import Group, StepOptions, option_numbers
from stepfuse.step.shared import SharedWork, shared_work
from stepfuse.step.totals import GradientStatistics


class Updater:
    """Steps one set of parameters.

    Attributes:
        statistics: The last step's gradient norm and skip flag.
        skips: How many steps have been skipped.
        turn: Held through a step. Callers hold it too, while they read or replace the state. Signal
            handlers wait for its end.
        is_torn: Whether a step raised after it had written something. Whoever loads a checkpoint clears it.
    """

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._plans = Plans(adapter)
        self._recorder = totals.Recorder(adapter)
        self._step: Step | None = None
        self._has_warned = False
        self.turn = interrupts.Turn()
        self.is_torn = False
        self.statistics = GradientStatistics()
        self.skips = totals.SkipCounter(adapter)

    def step(
        self, groups: Sequence[Group], grads: list[Any], states: States, save: SaveState, options: StepOptions
    ) -> None:
        """Updates every parameter whose gradient is not None. `grads` and `states` run over all groups."""
        with self.turn:
            self.begin(groups, states, save, options)
            try:
                positions = [position for position, grad in enumerate(grads) if grad is not None]
                # Averages move in the same `apply`, since they share its checks and its decision to skip.
                positions = sorted(positions + self._idle_averages(positions))
                self.apply(positions, [grads[position] for position in positions])
                self.note(self.statistics, has_scaler=options.found_inf is not None)
            finally:
                self.abandon()

    def require_whole(self, action: str) -> None:
        """Refuses to go on from, or to save, what a failed step has left."""
        if self.is_torn:
            raise RuntimeError(
                f"{action} is refused, since an earlier step raised halfway: some weights and state have "
                "taken that step, and some have not. Load the model and the optimizer from a checkpoint."
            )

    def note(self, statistics: GradientStatistics, has_scaler: bool = True) -> None:
        """Records how a step went. A wrapper that skips a step itself calls this."""
        self.statistics = statistics
        self.skips.add(statistics, has_scaler)

    def nonfinite(self) -> list[int]:
        """The positions of the last step's gradients that had an inf or NaN, if it measured them."""
        terms = self.statistics.by_position
        values = [] if terms is None else terms.tolist()
        return [position for position, value in enumerate(values) if not math.isfinite(value)]

    def begin(self, groups: Sequence[Group], states: States, save: SaveState, options: StepOptions) -> None:
        """Starts a step. Positions count through all groups' parameters, as `states` does."""
        self.require_whole("A step")
        given = {Option.LOSS_SCALE: options.loss_scale, Option.MAX_GRAD_NORM: options.max_grad_norm}
        self._numbers = option_numbers(self._adapter, given)
        self._differentiable = any(group.differentiable for group in groups)
        self._debugging = is_debugging()
        self._applied: set[int] = set()
        if forks.is_child() and options.offload:
            disk.require_own(self._adapter.fingerprints([v for s in states for v in s.values()])[0].tolist())
        self._step = Step(self._adapter, groups, states, save, options)

    def apply(self, positions: Sequence[int], grads: list[Any]) -> None:
        """Updates some parameters, each at most once in a step. Sums over the step span just these."""
        adapter, step = self._adapter, self._step
        assert step is not None, "apply() comes between begin() and end()"
        with adapter.recording(self._differentiable):
            if self._debugging:
                self.statistics = debugging.apply(step, positions, grads)
                return
            capturing = adapter.capturing()
            if capturing:
                capture.require_dense(adapter, grads, step.options)
            checked = self._plans.check(step, positions, grads)
            if capturing:
                capture.require_warm(checked, step.options)
            shared = shared_work(step, checked)
            numbers = self._measure(step, checked, shared)
            self._applied.update(positions)
            if numbers is None:
                return
            if shared is not None:
                numbers = shared.add_up(checked, numbers)
            self._update(step, checked, numbers, shared.arrays if shared else {})
            if shared is not None:
                shared.attach([position for position, grad in zip(positions, grads) if grad is not None])
                shared.store(numbers)
            self.is_torn = False

    def end(self) -> None:
        """Ends the step. The weight average of a parameter that had no gradient follows it all the same."""
        try:
            if idle := self._idle_averages(self._applied):
                self.apply(idle, [None] * len(idle))
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Forgets the step, and the pages of state on disk that it has brought in."""
        step, self._step = self._step, None
        if step is not None and step.options.offload:
            disk.release_all()

    def _idle_averages(self, busy: Collection[int]) -> list[int]:
        """The other parameters that have a weight average."""
        step = self._step
        if (
            step is None
            or len(busy) == len(step.params)
            or not any(group.storage.ema for group in step.groups)
        ):
            return []
        held = [p for p in sorted(set(range(len(step.params))).difference(busy)) if AVERAGE in step.states[p]]
        return [position for position in held if step.groups[step.group_of(position)].storage.ema]

    def _measure(
        self, step: Step, checked: Checked, shared: SharedWork | None
    ) -> dict[int, dict[Any, Any]] | None:
        """Takes the sums over the step. It returns each group's arguments, or None if the step is skipped."""
        adapter, options, plans = self._adapter, step.options, checked.plans
        numbers = {number: step.traced(number).numbers for plan in plans for number in plan.groups}
        if shared is not None:  # a rank with no gradient computes shared state too
            numbers = {number: step.traced(number).numbers for number in range(len(step.groups))}
        batches = [batch for plan in plans for batch in plan.measurements]
        if not (batches or options.measures or options.found_inf is not None or self._numbers):
            self.statistics = GradientStatistics()
            return numbers
        device, sums = adapter.device_for_sums(step.params), {}
        if batches or options.measures:
            terms = executor.run(adapter, batches, checked.arrays, numbers)
            # A rank with no gradient at all joins in only if a keyword tells it that the others will.
            names = [SQUARES, FINITE] if options.measures else []
            names += sorted({term.total for term in terms}.difference(names))
            sums = totals.add_up(adapter, names, terms, step.groups, options, device)
        statistics = self.statistics = self._recorder.record(sums, options, self._numbers, device)
        # On a device the kernels skip by themselves. The host waits only if it has work to hold back.
        waits = options.offload or any(plan.calls for plan in plans) or (shared and shared.is_new)
        waits = waits or any(b.state_changed or (b.state and b.state.table) for b in checked.uncached)
        waits = waits or (statistics.device == "cpu" and not adapter.capturing())
        if waits and statistics.skip:
            return None
        for number, own in numbers.items():
            found = {
                total: value[number] if total.scope == "group" else value for total, value in sums.items()
            }
            numbers[number] = {**own, **self._numbers, **found, Option.SKIP: statistics.skip}
        return numbers

    def _tear(self) -> None:
        self.is_torn = True

    def _update(
        self, step: Step, checked: Checked, numbers: dict[int, dict[Any, Any]], shared: dict[str, Any]
    ) -> None:
        tables = [(b, b.state, b.state.table) for b in checked.uncached if b.state and b.state.table]
        for plan in checked.plans:
            for caution in plan.cautions:
                if not self._has_warned:
                    self._has_warned = True
                    warnings.warn(caution, stacklevel=1)
        for binding, state, _ in tables:
            self._tear()
            flags = binding.buffers.get(NEW_ROWS.name)
            state.renew_rows(binding.recipe, binding.rows, numbers[binding.group], flags and flags.array)
        for plan in checked.plans:
            self._adapter.mark_written([step.params[position] for position in plan.moved])
            executor.run(self._adapter, plan.updates, checked.arrays, numbers, before_write=self._tear)
        for binding in checked.uncached:
            if binding.state_changed and binding.state is not None:
                step.save(binding.position, {**binding.state.arrays, **shared})
        for binding, _, table in tables:
            rows = binding.rows
            table.after_step(rows.indices.array if rows is not None and rows.dims == 1 else None)
