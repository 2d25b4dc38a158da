"""A step: `begin`, then `apply` for some parameters at a time, then `end`."""

import math
import weakref
from collections.abc import Collection, Sequence
from functools import partial
from itertools import compress, count, repeat
from operator import is_not
from typing import Any

from stepfuse import forks, interrupts
from stepfuse.lang.functions import is_debugging
from stepfuse.lang.state import AVERAGE
from stepfuse.runtime import batches, disk
from stepfuse.runtime.adapter import Adapter
from stepfuse.runtime.batches import Arrays
from stepfuse.step import debugging
from stepfuse.step.plan import Plan, Planner
from stepfuse.step.request import Beside, Group, SaveState, States, Step, StepOptions
from stepfuse.step.shared import SharedWork, shared_work
from stepfuse.step.totals import NOT_MEASURED, GradientStatistics, Numbers, SkipCounter, Sums


class Updater:
    """Steps one set of parameters.

    Attributes:
        statistics: The last step's gradient norm and skip flag.
        skips: How many steps have been skipped.
        turn: Callers hold it while they step, and while they read or replace the state. Other threads and
            signal handlers then wait for them.
        is_torn: Whether a step raised after it had written something. Whoever loads a checkpoint clears it.
    """

    def __init__(self, adapter: Adapter, may_debug: bool = True) -> None:
        self._adapter, self._may_debug = adapter, may_debug
        self._step, self._planner, self._sums = Step(adapter), Planner(), Sums(adapter)
        self.turn = interrupts.Turn()
        self.is_torn = False
        self._tear = partial(setattr, weakref.proxy(self), "is_torn", True)
        self.statistics = NOT_MEASURED
        self.skips = SkipCounter(adapter)

    def step(
        self,
        groups: Sequence[Group],
        grads: list[Any],
        states: States,
        save: SaveState,
        options: StepOptions,
        beside: Beside | None = None,
    ) -> None:
        """Updates every parameter whose gradient is not None. The lists have an entry for each position."""
        try:
            self.begin(groups, states, save, options)
            positions = list(compress(count(), map(is_not, grads, repeat(None))))
            if len(positions) < len(grads):
                # Averages move in the same `apply`, since they share its checks and its decision to skip.
                positions = sorted(positions + self._idle_averages(positions))
                grads = [grads[position] for position in positions]
                beside = beside and [beside[position] for position in positions]
            self.apply(positions, grads, beside)
            if self._step.may_skip or self.skips.in_use:
                self.skips.add(self.statistics, has_scaler=options.found_inf is not None)
        finally:
            self._step.close()

    def begin(self, groups: Sequence[Group], states: States, save: SaveState, options: StepOptions) -> None:
        """Starts a step. `request.members` gives the parameters in the order of their positions."""
        if self.is_torn:
            self.require_whole("A step")
        if options.offload and forks.is_child():
            disk.require_own(self._adapter.fingerprints([v for s in states for v in s.values()])[0].tolist())
        self._applied: set[int] = set()
        self._is_debugging = is_debugging() and self._may_debug
        self._step.open(groups, states, save, options)

    def apply(self, positions: Sequence[int], grads: list[Any], beside: Beside | None = None) -> None:
        """Updates some parameters, each at most once in a step. Sums over the step span just these."""
        adapter, step = self._adapter, self._step
        if self.is_torn:  # by an earlier part of this step
            self.require_whole("An update")
        if self._is_debugging:
            compiled = Updater(adapter, may_debug=False)
            with adapter.recording(False):
                debugging.apply(compiled, step, positions, grads, beside)
            self.statistics = compiled.statistics
            return
        step.is_captured = adapter.capturing()
        if step.is_captured:
            _require_capturable(step, positions, grads)
        plan, arrays = self._planner.plan(step, positions, grads, beside)
        if step.is_captured:
            _require_warm(step, plan)
        if plan.needs_library:
            with adapter.recording(step.is_differentiable):
                self._run(plan, arrays)
        else:
            self._run(plan, arrays)
        self._applied.update(positions)

    def end(self) -> None:
        """Ends the step. The weight average of a parameter that had no gradient follows it all the same."""
        try:
            if idle := self._idle_averages(self._applied):
                self.apply(idle, [None] * len(idle))
        finally:
            self._step.close()

    def abandon(self) -> None:
        """Forgets a step that has begun."""
        self._step.close()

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

    def _idle_averages(self, busy: Collection[int]) -> list[int]:
        """The other parameters that have a weight average."""
        step = self._step
        if len(busy) == len(step.params) or not any(group.storage.ema for group in step.groups):
            return []
        held = [p for p in sorted(set(range(len(step.params))).difference(busy)) if AVERAGE in step.states[p]]
        return [position for position in held if step.groups[step.owners[position]].storage.ema]

    def _run(self, plan: Plan, arrays: Arrays) -> None:
        """Takes the sums over the step, and then updates the parameters unless the step is skipped."""
        step, numbers = self._step, self._step.group_numbers
        shared = shared_work(step, plan) if plan.sums or step.options.norm_group is not None else None
        self.statistics = NOT_MEASURED
        if plan.measurements or step.measures or step.may_skip or step.numbers:
            self.statistics, numbers = self._sums.measure(step, plan, arrays)
            if self.statistics.skip is not False:
                # On a device the kernels skip by themselves. The host waits only if it has work to hold back.
                waits = step.options.offload or plan.calls or (shared and shared.is_new)
                waits = waits or any(binding.needs_host for binding in plan.transient)
                waits = waits or (self.statistics.device == "cpu" and not step.is_captured)
                if waits and self.statistics.skip:
                    return
        if shared is not None:
            numbers = shared.add_up(self._sums, plan, arrays, numbers)
        self._write(plan, arrays, numbers, shared)

    def _write(self, plan: Plan, arrays: Arrays, numbers: Numbers, shared: SharedWork | None) -> None:
        """The only part of a step that changes anything. New state is stored last."""
        step = self._step
        for binding in plan.transient:
            if binding.hook is not None:
                self._tear()
                binding.hook.before_update(numbers[binding.group])
        self._adapter.mark_written(list(map(step.params.__getitem__, plan.moved)))
        batches.run(plan.updates, arrays, numbers, before_write=self._tear)
        if shared is not None:
            shared.attach(plan)  # first, since it saves the state that the step began with
        for binding in plan.transient:
            if binding.new_state is not None:
                step.save(binding.position, {**binding.new_state, **(shared.arrays if shared else {})})
            if binding.hook is not None:
                binding.hook.after_update()
        if shared is not None:
            shared.store(numbers)
        self.is_torn = False


def _require_capturable(step: Step, positions: Sequence[int], grads: list[Any]) -> None:
    """A CUDA graph's replays repeat only the device's work. This refuses, before it waits, any other."""
    if step.options.offload:
        raise RuntimeError(
            "offload updates on the host, so its step cannot be captured in a CUDA graph. "
            "Drop offload, or step outside the graph."
        )
    for position, grad in zip(positions, grads):
        is_pair = isinstance(grad, (tuple, dict))  # `sparse_parts` would copy its indices to the host
        if is_pair or (grad is not None and step.adapter.sparse_parts(grad, "gradient") is not None):
            raise RuntimeError(
                f"The gradient of parameter {position} is sparse, and merging its rows waits for the device, "
                "so the step cannot be captured in a CUDA graph. Use dense gradients, or step outside it."
            )


def _require_warm(step: Step, plan: Plan) -> None:
    """Refuses a step that creates state, which every replay would reset, or that asks the host to decide."""
    for binding in plan.transient:
        if binding.new_state is not None:
            raise RuntimeError(
                f"This step creates or converts the state of parameter {binding.position}, so it cannot be "
                "captured in a CUDA graph: every replay would start that state again. Take one ordinary "
                "step first, with a gradient for every parameter."
            )
    if any(binding.hook for binding in plan.transient) or (step.may_skip and plan.calls):
        raise RuntimeError(
            "This step waits for the device (it has a hashed table, or its rule has library calls and may be "
            "skipped), so it cannot be captured in a CUDA graph. Step outside the graph."
        )
