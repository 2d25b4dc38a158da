"""Tells tables of the steps of torch's optimizers and of third parties', which know nothing of the hook.

Nor do they know that slots change owner, so their state is renewed here, or else the step is refused.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from stepfuse.bridge.tensors import private
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.nn.embedding import gradient
from stepfuse.nn.embedding.hook import TableHook
from stepfuse.step.keywords import KeywordAttributes

_OWNERS = "stepfuse_owners"  # in an optimizer's state: the generation of each slot at its last step


def _tables(optimizer: torch.optim.Optimizer) -> list[tuple[torch.Tensor, TableHook]]:
    """The optimizer's tables, each with its weight."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return [(param, table) for param in params if isinstance(table := TORCH.table(param), TableHook)]


def _own_state(optimizer: torch.optim.Optimizer, weight: torch.Tensor) -> dict[str, Any]:
    """The weight's state, if it holds arrays and is not that of an optimizer inside this one."""
    states = getattr(optimizer, "state", {})
    state = {} if any(inner.state is states for inner in _wrapped(optimizer)) else states.get(weight, {})
    return state if any(isinstance(value, torch.Tensor) and value.ndim for value in state.values()) else {}


def _wrapped(optimizer: torch.optim.Optimizer) -> list[torch.optim.Optimizer]:
    return [value for value in vars(optimizer).values() if isinstance(value, torch.optim.Optimizer)]


def _owners(weight: torch.Tensor, table: TableHook) -> torch.Tensor:
    # torch loads state in the weight's type, and the narrowest holds whole numbers up to 256.
    return (table.generations % 251).to(weight.dtype)


def _renew_state(optimizer: torch.optim.Optimizer, weight: torch.Tensor, table: TableHook) -> None:
    """Gives fresh state to the slots that are new, or have changed owner, since the optimizer's last step."""
    if weight.grad is None or not (state := _own_state(optimizer, weight)):
        return
    now = _owners(weight, table)
    before = state.get(_OWNERS, now)[: len(now)]
    changed = (before != now[: len(before)]).nonzero()[:, 0]
    if isinstance(optimizer, torch.optim.SparseAdam):
        starts = {"exp_avg": 0.0, "exp_avg_sq": 0.0}
    elif isinstance(optimizer, torch.optim.Adagrad):
        starts = {"sum": optimizer.defaults["initial_accumulator_value"]}
    elif len(changed) or len(before) != len(now):
        raise RuntimeError(
            f"{type(optimizer).__name__} keeps state for a table's rows, but does not know that keys have "
            "come or gone. No weight has changed. Train the table with an optimizer from stepfuse.optim."
        )
    else:
        starts = {}
    for name, start in starts.items():
        if len(state[name]) != len(weight):
            state[name] = functional.pad(state[name], (0, 0, 0, len(weight) - len(state[name])), value=start)
        state[name][changed] = start
    state[_OWNERS] = now


@private.untraced
def _begin(optimizer: torch.optim.Optimizer, weight: torch.Tensor, table: TableHook) -> None:
    table.make_whole()
    table.counted = False
    _renew_state(optimizer, weight, table)


@private.untraced
def _end(optimizer: torch.optim.Optimizer, weight: torch.Tensor, table: TableHook) -> None:
    grad = weight.grad
    if grad is not None and (state := _own_state(optimizer, weight)) and _OWNERS not in state:
        state[_OWNERS] = _owners(weight, table)
    # A subclass's step may call its parent's, and then both end here.
    if grad is None or table.counted:
        return
    # Only the optimizer inside a wrapper knows whether it stepped. A GradScaler sets `found_inf`.
    if not (_wrapped(optimizer) or getattr(optimizer, "found_inf", False)):
        table.after_step(grad._indices()[0] if gradient.by_rows(grad) else None)


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    if isinstance(optimizer, KeywordAttributes):  # ours report their own steps
        return None
    tables = _tables(optimizer)
    for weight, table in tables:
        _begin(optimizer, weight, table)
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not (tables and callable(closure)):
        return None

    @functools.wraps(closure)
    def renewing(*given: Any, **options: Any) -> Any:  # a closure's lookups may insert keys
        loss = closure(*given, **options)
        for weight, table in tables:
            _begin(optimizer, weight, table)
        return loss

    return (
        ((args[0], renewing, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": renewing})
    )


def _after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    for weight, table in [] if isinstance(optimizer, KeywordAttributes) else _tables(optimizer):
        _end(optimizer, weight, table)


@functools.cache
def watch() -> None:
    """Starts to watch all optimizers. A process that has no table never does."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
