"""Medians of interleaved samples."""

import contextlib
import gc
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from stepfuse.cli.bench.report import pair
from stepfuse.cli.bench.settings import Settings

Work = Callable[[], object]

# A sample of quick work is the mean of enough calls to fill this time.
_SAMPLE_MS = 5.0
# Work that would use more than this in all sits out some rounds, but never has fewer than three samples.
_BUDGET_MS = 1500.0
_QUEUED_CALLS = 20


@contextlib.contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    """Sets torch's thread count, which stepfuse follows, for the length of a block."""
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def milliseconds(work: Work, settings: Settings) -> float:
    """The wall-clock time of one call. A GPU is idle at its start and at its end."""
    if settings.on_gpu:
        torch.cuda.synchronize(settings.device)
    start = time.perf_counter()
    work()
    if settings.on_gpu:
        torch.cuda.synchronize(settings.device)
    return 1e3 * (time.perf_counter() - start)


def medians(
    contenders: Mapping[str, Work], settings: Settings, before: Work | None = None
) -> dict[str, float]:
    """Each contender's median time in milliseconds. They take turns, so a busy spell hits all alike.

    `before` runs ahead of every call, and is not timed.
    """

    def sample(name: str, calls: int) -> float:
        total = 0.0
        for _ in range(calls):
            if before is not None:
                before()
            total += milliseconds(contenders[name], settings)
        return total / calls

    gc.collect(1)
    for name in contenders:
        sample(name, 1)  # allocates state, and compiles
    estimates = {name: max(sample(name, 1), 1e-3) for name in contenders}
    rounds, order, shuffler = settings.repeats, list(contenders), random.Random(0)
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for index in range(rounds):
        shuffler.shuffle(order)  # so that none always inherits the same neighbour's caches
        for name in order:
            period = max(1, min(math.ceil(rounds * estimates[name] / _BUDGET_MS), rounds // 3))
            if index % period == 0:
                samples[name].append(sample(name, math.ceil(settings.scale * _SAMPLE_MS / estimates[name])))
    return {name: statistics.median(times) for name, times in samples.items()}


def queued_medians(contenders: Mapping[str, Work], settings: Settings) -> dict[str, float]:
    """Like `medians`, but a GPU is given several calls at a time, so the host works ahead, as in training."""
    calls = _QUEUED_CALLS if settings.on_gpu else 1
    times = medians({name: partial(repeat, work, calls) for name, work in contenders.items()}, settings)
    return {name: total / calls for name, total in times.items()}


def repeat(work: Work, calls: int) -> None:
    for _ in range(calls):
        work()


def race(ours: Work, theirs: Work, settings: Settings, measure: Any = medians) -> dict[str, float]:
    """A row's values under `PAIR`."""
    times = measure({"ours": ours, "theirs": theirs}, settings)
    return pair(times["ours"], times["theirs"])
