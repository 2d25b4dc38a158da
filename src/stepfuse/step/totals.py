"""Sums that span tensors, groups and ranks, and the gradient statistics that come from them.

The tensors' terms meet in a matrix with a row for each parameter, so a sum does not depend on how tensors
were sorted into jobs.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from stepfuse.ir.graph import Total
from stepfuse.lang.gradients import FINITE, SQUARES, Option
from stepfuse.runtime.adapter import Adapter
from stepfuse.runtime.batches import Batch
from stepfuse.runtime.executor import Terms
from stepfuse.step.request import Group, StepOptions

_MANY_SKIPS = 10
_STEPS_BETWEEN_READS = 50
_BY_POSITION = Total("each parameter's term of the sum that is finite")


class GradientStatistics(NamedTuple):
    """What the gradients as a whole came to. Arrays are 0-d, and stay on their device."""

    norm: Any = None  # after unscaling and before clipping; None if not measured
    skip: Any = False
    device: str = "cpu"
    by_position: Any = None  # if measured, a number for each parameter that is finite if its gradient is


def _positions(adapter: Adapter, batch: Batch, device: str) -> Any:
    found = batch.positions_on.get(device)
    if found is None:
        found = adapter.convert(batch.positions, "int64", device)
        if not adapter.capturing():  # only a replay would fill it
            batch.positions_on[device] = found
    return found


def add_up(
    adapter: Adapter,
    names: Sequence[Total],
    terms: Sequence[Terms],
    groups: Sequence[Group],
    options: StepOptions,
    device: str,
) -> dict[Total, Any]:
    """Each of the named sums over the step, and for a sum over a group, a list with every group's."""
    if options.norm_group is not None and any(total.scope == "group" for total in names):
        raise ValueError(
            "norm_group cannot be combined with clipping by a parameter group's norm, since ranks may have "
            "different groups. Clip with max_grad_norm."
        )
    ends = list(itertools.accumulate((len(group.params) for group in groups), initial=0))
    matrix = adapter.zeros((len(names), ends[-1]), "float64", device)
    partition = (options.norm_group,) if options.norm_group is not None else ()
    for total, batch, values in (term for term in terms if term.total in names):
        if batch.device != device:
            values = adapter.convert(values, "float64", device)
        if any(group in partition for group, _ in batch.cuts):  # its ranks have added theirs already
            values = values / adapter.world_size(options.norm_group)
        matrix[names.index(total), _positions(adapter, batch, device)] = values
    sums = dict(zip(names, adapter.all_reduce(matrix.sum(1), "sum", partition)))
    if FINITE in names:
        sums[_BY_POSITION] = matrix[names.index(FINITE)]
    for row, total in enumerate(names):
        if total.scope == "group":
            scopes: dict[int, Any] = {}
            for group, (start, stop) in zip(groups, itertools.pairwise(ends)):
                scopes[group.scope] = scopes.get(group.scope, 0.0) + matrix[row, start:stop].sum()
            sums[total] = [scopes[group.scope] for group in groups]
    return sums


class Recorder:
    """Keeps each step's statistics in the same memory, so that a CUDA graph's replay refreshes them too."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._memory: dict[str, tuple[Any, Any]] = {}

    def record(
        self, sums: Mapping[Any, Any], options: StepOptions, numbers: Mapping[Any, Any], device: str
    ) -> GradientStatistics:
        adapter = self._adapter
        norm, skip = None, None
        if options.measures:
            norm = sums[SQUARES] ** 0.5
            if options.loss_scale is not None:
                norm = norm / numbers[Option.LOSS_SCALE]
        if options.skip_nonfinite:
            skip = ~adapter.xp.isfinite(sums[FINITE])
        if options.found_inf is not None:
            found, readable = adapter.number("found_inf", options.found_inf)
            device = device if readable else str(found.device)
            skip = found != 0 if skip is None else skip | (found != 0)
        if norm is None and skip is None:
            return GradientStatistics()
        if device not in self._memory:
            pair, _ = adapter.empty(2, "float64", device)
            self._memory[device] = pair[0, ...], pair[1, ...]
        kept_norm, kept_skip = self._memory[device]
        if norm is not None:
            kept_norm[...] = norm
        if skip is not None:
            kept_skip[...] = skip
        return GradientStatistics(
            None if norm is None else kept_norm,
            False if skip is None else kept_skip,
            device,
            sums.get(_BY_POSITION),
        )


class SkipCounter:
    """Counts skipped steps where the flag is, so that a step never waits for a device to do it."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._counts: dict[str, Any] = {}  # on each device, all skips and those in a row
        self._steps = 0
        self._has_warned = False

    @property
    def total(self) -> int:
        return sum(int(counts[0]) for counts in self._counts.values())

    def add(self, statistics: GradientStatistics, has_scaler: bool) -> None:
        skip, device = statistics.skip, statistics.device
        if skip is False and not self._counts:
            return
        if device not in self._counts:
            self._counts[device] = self._adapter.empty(2, "float64", device)[0]
            self._counts[device][...] = 0
        counts = self._counts[device]
        counts[0], counts[1] = counts[0] + skip, (counts[1] + 1) * skip
        self._steps += 1
        if (device == "cpu" or self._steps % _STEPS_BETWEEN_READS == 0) and not self._adapter.capturing():
            # A scaler skips a few steps by design, while it looks for its scale.
            is_stuck = counts[1] >= (3 * _MANY_SKIPS if has_scaler else _MANY_SKIPS)
            if is_stuck and not self._has_warned:
                warnings.warn(
                    f"The last {int(counts[1])} steps were all skipped for inf or NaN gradients, so nothing "
                    "is being trained. `nonfinite` lists the parameters. Lower the rate or the loss scale, "
                    "or go back to a checkpoint.",
                    stacklevel=1,
                )
            self._has_warned = bool(is_stuck)
