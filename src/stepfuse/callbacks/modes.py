"""Moves a trainer's model between its training weights and its evaluation weights."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from stepfuse.optim.core.base import FusedOptimizer
from stepfuse.optim.weights.evaluation import EvaluatingOptimizer


class Modes:
    """The evaluation weights are the average if there is one, or else a schedule-free optimizer's own.

    Both changes may be repeated, and the training weights come back bit for bit.
    """

    def __init__(self, optimizers: Iterable[Any]) -> None:
        given = list(optimizers)
        found = [own for own in map(_unwrapped, given) if isinstance(own, FusedOptimizer)]
        if not found:
            raise TypeError(
                f"The trainer's optimizers are {[type(_unwrapped(own)).__name__ for own in given]}, so "
                "stepfuse's callback has nothing to do. Give it one of stepfuse's, or drop the callback."
            )
        self._all = found
        self.averaging = [own for own in found if any(group.storage.ema for group in own._groups())]
        self._evaluating = [own for own in found if isinstance(own, EvaluatingOptimizer)]

    def evaluate(self) -> None:
        for optimizer in self._evaluating:
            optimizer.eval()
        for own in self.averaging:
            own.swap_in_average()

    def train(self) -> None:
        for own in self._all:  # a checkpoint may hold an average that this run does not keep
            own.swap_out_average()
        for optimizer in self._evaluating:
            optimizer.train()


def _unwrapped(optimizer: Any) -> Any:
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer
