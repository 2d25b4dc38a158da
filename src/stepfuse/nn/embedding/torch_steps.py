"""Tells tables of the steps of torch's optimizers and of third parties', which know nothing of the hook."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from stepfuse.bridge.tensors import private
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.nn.embedding import gradient
from stepfuse.nn.embedding.hook import TableHook


def _tables(optimizer: torch.optim.Optimizer) -> list[tuple[torch.Tensor, TableHook]]:
    """The tables whose steps this optimizer does not report by itself, each with its weight."""
    from stepfuse.optim.core.base import (
        FusedOptimizer,  # slow to import, and a serving process never needs it
    )

    if isinstance(optimizer, FusedOptimizer):
        return []
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return [(param, table) for param in params if isinstance(table := TORCH.table(param), TableHook)]


@private.untraced
def _begin(table: TableHook) -> None:
    table.make_whole()
    table.counted = False


@private.untraced
def _end(optimizer: torch.optim.Optimizer, weight: torch.Tensor, table: TableHook) -> None:
    grad = weight.grad
    # A subclass's step may call its parent's, and then both end here.
    if grad is None or table.counted:
        return
    # Only the optimizer inside a wrapper knows whether it stepped. A GradScaler sets `found_inf`.
    wraps = any(isinstance(value, torch.optim.Optimizer) for value in vars(optimizer).values())
    if not (wraps or getattr(optimizer, "found_inf", False)):
        table.after_step(grad._indices()[0] if gradient.by_rows(grad) else None)


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    for _, table in _tables(optimizer):
        _begin(table)


def _after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    for weight, table in _tables(optimizer):
        _end(optimizer, weight, table)


@functools.cache
def watch() -> None:
    """Starts to watch all optimizers. A process that has no table never does."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
