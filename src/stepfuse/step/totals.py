"""Sums that span tensors, groups and ranks, and the gradient statistics that come from them.

The tensors' terms meet in a matrix with a column for each parameter, so a sum does not depend on how tensors
were sorted into jobs. Results stay in the same memory, so that a CUDA graph's replay refreshes them too.
"""

import itertools
import math
import warnings
from typing import Any, NamedTuple

import numpy as np

from stepfuse.ir.graph import Total
from stepfuse.lang.gradients import FINITE, SQUARES, Option
from stepfuse.runtime import batches
from stepfuse.runtime.adapter import Adapter
from stepfuse.runtime.batches import Arrays, Terms
from stepfuse.step.plan import Plan
from stepfuse.step.request import Step

Numbers = list[dict[Any, Any]]  # each group's arguments
_MANY_SKIPS = 10
_STEPS_BETWEEN_READS = 50


class GradientStatistics(NamedTuple):
    """What the gradients as a whole came to. Arrays are 0-d, and stay on their device."""

    norm: Any = None  # after unscaling and before clipping; None if not measured
    skip: Any = False
    device: str = "cpu"
    terms: Any = None  # if measured, the parameters' terms of `SQUARES`, and under those of `FINITE`

    @property
    def by_position(self) -> Any:
        """If measured, a number for each parameter that is finite if its gradient is."""
        return None if self.terms is None else self.terms[1]


NOT_MEASURED = GradientStatistics()


class _KeptNumbers(dict[tuple[Any, int, str], tuple[Any, list[Any]]]):
    """For a purpose, a length and a device: a float64 vector that starts at zero, and its 0-d elements."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter

    def __missing__(self, key: tuple[Any, int, str]) -> tuple[Any, list[Any]]:
        _, length, device = key
        if self._adapter.capturing():  # only a replay would zero them, and every replay would
            raise RuntimeError(
                "This step is the first to take the gradients' norm or to count skips, so it cannot be "
                "captured in a CUDA graph. Take one ordinary step first, with the same keywords."
            )
        vector, _ = self._adapter.empty(length, "float64", device)
        vector[...] = 0
        return self.setdefault(key, (vector, [vector[index, ...] for index in range(length)]))


class Sums:
    """Takes one optimizer's sums, each set in three of the array library's operators."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._kept = _KeptNumbers(adapter)
        self._captured: list[Any] = []  # what CUDA graphs read, which must outlive its plan

    def add_up(
        self, step: Step, plan: Plan, names: tuple[Total, ...], terms: Terms, device: str
    ) -> tuple[dict[Total, Any], Any]:
        """The named sums, and the matrix of their terms. A sum over a group is a list with every group's."""
        adapter, ranks = self._adapter, step.options.norm_group
        vectors = [self._kept["zero", 1, device][0]]
        for (_, batch), values in terms.items():
            if batch.device != device:
                values = adapter.convert(values, "float64", device)
            if ranks is not None and any(group is ranks for group, _ in batch.cuts):
                values = values / adapter.world_size(ranks)  # its ranks have added theirs already
            vectors.append(values)
        places = plan.term_places.get((names, device))
        if places is None:
            places = adapter.convert(_places(names, terms, len(step.params)), "int64", device)
            if not step.is_captured:  # only a replay would fill it
                plan.term_places[names, device] = places
        elif step.is_captured:
            self._captured.append(places)
        matrix = adapter.xp.concatenate(vectors).take(places)
        vector, elements = self._kept[names, len(names), device]
        adapter.xp.sum(matrix, 1, out=vector)
        sums = dict(zip(names, elements))
        for row, total in enumerate(names):
            if total.scope == "group":
                sums[total] = _by_group(step, matrix[row])
        if ranks is not None:
            vector[...] = adapter.all_reduce(vector, "sum", (ranks,))
        return sums, matrix

    def measure(self, step: Step, plan: Plan, arrays: Arrays) -> tuple[GradientStatistics, Numbers]:
        """Reads the gradients. It returns what they came to, and each group's arguments with those sums."""
        terms = batches.run(plan.measurements, arrays, step.group_numbers)
        # A rank with no gradient at all joins in only if a keyword tells it that the others will.
        always = [SQUARES, FINITE] if step.measures else []
        names = tuple(dict.fromkeys(always + [total for total, _ in terms]))
        sums, matrix = self.add_up(step, plan, names, terms, plan.device) if names else ({}, None)
        found = self._statistics(step, sums, matrix, plan.device)
        common = {**step.numbers, **sums, Option.SKIP: found.skip}
        numbers = list(map(dict.__or__, step.group_numbers, itertools.repeat(common)))
        for total in names:
            for own, value in zip(numbers, sums[total]) if total.scope == "group" else ():
                own[total] = value
        return found, numbers

    def _statistics(self, step: Step, sums: dict[Total, Any], terms: Any, device: str) -> GradientStatistics:
        """The norm, and whether to skip."""
        options, skip = step.options, None
        if not (step.measures or step.may_skip):
            return NOT_MEASURED
        if options.skip_nonfinite:
            skip = ~(sums[FINITE] < math.inf)
        if options.found_inf is not None:
            found, readable = self._adapter.number("found_inf", options.found_inf)
            device = device if readable else str(found.device)
            skip = found != 0 if skip is None else skip | (found != 0)
        _, (norm, flag) = self._kept["statistics", 2, device]
        if skip is not None:
            flag[...] = skip
        if not step.measures:
            return GradientStatistics(None, flag, device)
        if options.loss_scale is not None or options.found_inf is not None:
            norm[...] = sums[SQUARES] ** 0.5 / step.numbers.get(Option.LOSS_SCALE, 1.0)
        else:
            self._adapter.xp.sqrt(sums[SQUARES], out=norm)
        return GradientStatistics(norm, False if skip is None else flag, device, terms)


def _places(names: tuple[Total, ...], terms: Terms, count: int) -> np.ndarray:
    """For each sum and each parameter, where its term lies in a zero followed by all the terms."""
    places, start = np.zeros((len(names), count), np.int64), 1
    for total, batch in terms:
        positions = [task.position for task in batch.tasks]
        if total in names:
            places[names.index(total), positions] = range(start, start + len(positions))
        start += len(positions)
    return places


def _by_group(step: Step, row: Any) -> list[Any]:
    """For each group, the sum of the terms of all the groups in its scope."""
    if step.options.norm_group is not None:
        raise ValueError(
            "norm_group cannot be combined with clipping by a parameter group's norm, since ranks may have "
            "different groups. Clip with max_grad_norm."
        )
    scopes: dict[int, Any] = {}
    start = 0
    for number, run in itertools.groupby(step.owners):
        scope, stop = step.groups[number].scope, start + len(list(run))
        scopes[scope], start = scopes.get(scope, 0.0) + row[start:stop].sum(), stop
    return [scopes.get(group.scope, 0.0) for group in step.groups]


class SkipCounter:
    """Counts skipped steps where the flag is, so that a step never waits for a device to do it."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._counts = _KeptNumbers(adapter)  # on each device, all skips and those in a row
        self.in_use = False  # until then, a step that cannot be skipped need not be counted
        self._steps = 0
        self._has_warned = False

    @property
    def total(self) -> int:
        return sum(int(vector[0]) for vector, _ in self._counts.values())

    def add(self, statistics: GradientStatistics, has_scaler: bool) -> None:
        skip, device = statistics.skip, statistics.device
        self.in_use = True
        both, (_, in_a_row) = self._counts["skips", 2, device]
        both += skip
        in_a_row *= skip
        self._steps += 1
        if (device == "cpu" or self._steps % _STEPS_BETWEEN_READS == 0) and not self._adapter.capturing():
            # A scaler skips a few steps by design, while it looks for its scale.
            is_stuck = int(in_a_row) >= (3 * _MANY_SKIPS if has_scaler else _MANY_SKIPS)
            if is_stuck and not self._has_warned:
                warnings.warn(
                    f"The last {int(in_a_row)} steps were all skipped for inf or NaN gradients, so nothing "
                    "is being trained. `nonfinite` lists the parameters. Lower the rate or the loss scale, "
                    "or go back to a checkpoint.",
                    stacklevel=1,
                )
            self._has_warned = is_stuck
