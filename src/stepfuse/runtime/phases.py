"""The phases of a step that span tensors and ranks: the gradient norm, the decision, and the rules' passes.

Per-tensor results meet in a matrix with a row for each parameter. Sums over it do not depend on how tensors
were sorted into jobs, and one all-reduce covers all tensors.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stepfuse.runtime.adapter import Adapter
from stepfuse.runtime.plan import Batch
from stepfuse.runtime.request import Controls, Group


class Verdict(NamedTuple):
    """What the gradients as a whole came to. Arrays are 0-d, and stay on their device."""

    norm: Any = None  # after unscaling and before clipping; None if not measured
    skip: Any = False
    squares: Any = None  # each parameter's sum of squares; None if other ranks hold other parameters
    device: str = "cpu"


def _home(adapter: Adapter, batches: Sequence[Batch]) -> str:
    return adapter.wide_device(next((batch.device for batch in batches if batch.device != "cpu"), "cpu"))


def _by_process_groups(batches: Sequence[Batch]) -> dict[tuple[Any, ...], list[Batch]]:
    """The batches of each set of process groups, in an order on which all ranks agree."""
    found: dict[tuple[Any, ...], list[Batch]] = defaultdict(list)
    for batch in sorted(batches, key=lambda batch: batch.positions[batch.active][0]):
        found[batch.process_groups].append(batch)
    return found


def _gather(
    adapter: Adapter, parts: Sequence[tuple[Batch, list[int]]], count: int, width: int, device: str
) -> Any:
    matrix = adapter.zeros((count, width), "float64", device)
    for batch, columns in parts:
        for place, column in enumerate(columns):
            matrix[batch.indices(device), place] = adapter.convert(
                batch.job.totals[:, column], "float64", device
            )
    return matrix


def decide(
    adapter: Adapter, batches: Sequence[Batch], count: int, controls: Controls, shared: Mapping[str, Any]
) -> Verdict:
    """Reads the gradients once, and decides whether the step is taken."""
    device = _home(adapter, batches)
    verdict = Verdict(device=device)
    if batches or controls.measures:
        for batch in batches:
            batch.run(0, [{}])
        # A rank with no gradient at all joins in only if a keyword tells it that the others will.
        partition = (controls.norm_group,) if controls.norm_group is not None and controls.measures else ()
        matrix = adapter.zeros((count, 2), "float64", device)
        for groups, members in _by_process_groups(batches).items():
            parts = [(batch, [0, len(batch.job.program.reductions) - 1]) for batch in members]
            others = tuple(group for group in groups if group not in partition)  # the totals cross it below
            matrix = matrix + adapter.all_reduce(_gather(adapter, parts, count, 2, device), "sum", others)
        totals = adapter.all_reduce(matrix.sum(0), "sum", partition)
        norm = totals[0] ** 0.5
        if controls.loss_scale is not None:
            norm = norm / shared["@loss_scale"]
        skip = ~adapter.xp.isfinite(totals[1]) if controls.skip_nonfinite else False
        verdict = Verdict(norm, skip, matrix[:, 0] if controls.norm_group is None else None, device)
    if controls.found_inf is not None:
        found, readable = adapter.number("found_inf", controls.found_inf)
        verdict = verdict._replace(
            skip=verdict.skip | (found != 0), device=device if readable else str(found.device)
        )
    return verdict


def scope_norms(groups: Sequence[Group], verdict: Verdict) -> list[Any]:
    """For each group, the norm of the gradients of all groups in its scope."""
    if verdict.squares is None:
        raise ValueError(
            "norm_group cannot be combined with clipping by a parameter group's norm, since ranks may have "
            "different groups. Clip with max_grad_norm."
        )
    squares: dict[int, Any] = defaultdict(float)
    start = 0
    for group in groups:
        squares[group.scope] = squares[group.scope] + verdict.squares[start : start + len(group.params)].sum()
        start += len(group.params)
    return [squares[group.scope] ** 0.5 for group in groups]


def _combine_across_ranks(adapter: Adapter, batches: Sequence[Batch], index: int, count: int) -> None:
    for groups, members in _by_process_groups(batches).items():
        for op in ("sum", "max") if groups else ():
            parts = []
            for batch in members:
                program = batch.job.program
                wanted = [r for r in program.passes[index].reductions if (r.op == "max") == (op == "max")]
                parts.append((batch, [program.reductions.index(reduction) for reduction in wanted]))
            width, device = max(len(columns) for _, columns in parts), _home(adapter, members)
            if not width:
                continue
            matrix = adapter.all_reduce(_gather(adapter, parts, count, width, device), op, groups)
            for batch, columns in parts:
                for place, column in enumerate(columns):
                    combined = matrix[batch.indices(device), place]
                    on_host = isinstance(batch.job.totals, np.ndarray)
                    batch.job.totals[:, column] = combined.tolist() if on_host else combined


def reduce(
    adapter: Adapter, batches: Sequence[Batch], count: int, numbers: Sequence[Mapping[str, Any]]
) -> None:
    """Runs the passes that come before the one that stores."""
    for index in range(max((len(batch.job.program.passes) for batch in batches), default=0) - 1):
        reducing = [batch for batch in batches if index < len(batch.job.program.passes) - 1]
        for batch in reducing:
            batch.run(index, numbers)
        if any(batch.process_groups for batch in reducing):
            _combine_across_ranks(adapter, reducing, index, count)
