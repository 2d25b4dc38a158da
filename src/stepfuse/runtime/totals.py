"""Sums that span tensors, groups and ranks, and the gradient statistics that come from them.

The tensors' terms meet in a matrix with a row for each parameter, so a sum does not depend on how tensors
were sorted into jobs.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from stepfuse.lang.gradients import FINITE, SQUARES, Option
from stepfuse.lang.graph import Total
from stepfuse.runtime.adapter import Adapter
from stepfuse.runtime.batches import Batch
from stepfuse.runtime.executor import Terms
from stepfuse.runtime.request import Group, StepOptions


class GradientStatistics(NamedTuple):
    """What the gradients as a whole came to. Arrays are 0-d, and stay on their device."""

    norm: Any = None  # after unscaling and before clipping; None if not measured
    skip: Any = False
    device: str = "cpu"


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
            None if norm is None else kept_norm, False if skip is None else kept_skip, device
        )
