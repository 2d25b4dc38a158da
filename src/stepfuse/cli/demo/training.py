"""The training loop, which takes any torch optimizer."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from stepfuse.cli.demo.data import Batch

LEARNING_RATE = 2e-3


class StepRecord(NamedTuple):
    """What one training step gave, and took."""

    loss: float
    optimizer_seconds: float
    seconds: float


def loss_of(model: nn.Module, batch: Batch) -> Tensor:
    """Cross-entropy in nats per byte, computed in float32 whatever the model's type."""
    inputs, targets = batch
    return functional.cross_entropy(model(inputs).float().flatten(0, 1), targets.flatten())


def train(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batches: Iterable[Batch],
    steps: int,
    loss_of: Callable[[nn.Module, Batch], Tensor] = loss_of,
) -> Iterator[StepRecord]:
    """Takes one step each time it is advanced. The rate rises for a tenth of the run, then falls to 0."""
    warmup = max(1, steps // 10)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warmup, (steps - step) / max(1, steps - warmup))
    )
    for batch in islice(batches, steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        ready = time.perf_counter()
        optimizer.step()
        end = time.perf_counter()
        schedule.step()
        yield StepRecord(loss.item(), end - ready, end - start)


@torch.no_grad()
def evaluate(model: nn.Module, batches: Iterable[Batch], count: int = 20) -> float:
    """The mean loss over the first `count` batches."""
    return statistics.fmean(loss_of(model, batch).item() for batch in islice(batches, count))
