"""Looks for inf and NaN in a rank's gradients, before any optimizer has acted on them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.rules.adasum import keep
from stepfuse.step.request import Group, StepOptions
from stepfuse.step.updater import Updater


class Detector:
    """Reads gradients once, in a step that changes nothing."""

    def __init__(self) -> None:
        self._updater = Updater(TORCH)

    def overflows(self, params: Sequence[torch.Tensor]) -> bool:
        """Whether any of their gradients holds an inf or a NaN."""
        grads = [param.grad for param in params]
        states: list[dict[str, Any]] = [{} for _ in params]
        options = StepOptions(skip_nonfinite=True)
        self._updater.step([Group(keep, params, {})], grads, states, states.__setitem__, options)
        return bool(self._updater.statistics.skip)
