"""How a table learns of an optimizer's steps.

Our optimizers find a `TableHook` on its weight. torch's and third parties' know nothing of it, so their steps
are watched. Nor do they know that slots change owner, so their state is renewed here, or the step is refused.
"""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from stepfuse.bridge.tensors import private
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.nn.embedding.index import NONE
from stepfuse.nn.embedding.store import Store, by_rows, sparse
from stepfuse.runtime.gradients import describe_floats
from stepfuse.step.keywords import KeywordAttributes
from stepfuse.step.tables import HashedTable

_OWNERS = "stepfuse_owners"  # in an optimizer's state: the generation of each slot at its last step


class TableHook(HashedTable):
    """A table's side of a step. Once the table has been dropped, its weight has no keys."""

    def __init__(self, store: Store) -> None:
        super().__init__(store.generations)
        self.store = weakref.ref(store)  # a cycle would keep a dropped table in memory
        self.counted = False  # whether a torch optimizer's step is on the clock, or will be by other means

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A weight must pickle without its table, and load under `weights_only`. A table marks its own again.
        return self.generations.__reduce_ex__(protocol)

    def make_whole(self) -> None:
        """Finishes any change that was cut short, for a caller that is about to use the weight directly."""
        if (store := self.store()) is not None:
            store.run(lambda: None)

    def _is_shared(self, value: Any) -> bool:
        if not isinstance(value, torch.Tensor):
            return False
        if value.is_cpu:
            return value.is_shared()
        store = self.store()
        return store is not None and store.sent  # a GPU's tensors do not tell

    def before_step(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        self.make_whole()
        self.counted = True
        # An optimizer that is sent to another process shares its state, but there a slot has another key.
        return {name: value.clone() if self._is_shared(value) else value for name, value in state.items()}

    def by_slots(self, grad: Any, name: str) -> Any:
        store = self.store()
        if store is None or not isinstance(grad, (tuple, Mapping)):
            return super().by_slots(grad, name)
        parts = TORCH.sparse_parts(grad, name)
        assert parts is not None
        keys = parts[0][0].numpy(force=True)
        rows = describe_floats(TORCH, parts[1], f"{name}'s values", write=False).array
        wanted, device = (len(keys), store.weight.shape[1]), store.weight.device
        if rows.shape != wanted or rows.device != device:
            raise ValueError(
                f"{name} has values of shape {tuple(rows.shape)} on {rows.device}. Give one row for each "
                f"key: shape {wanted}, on {device}."
            )
        keys, rows = self._to_owners(keys, rows.detach())

        def find() -> torch.Tensor:
            slots = store.index.find(keys)
            kept = slots >= 0  # as in backward, a key with no row gets no gradient
            return sparse(store.weight, store.beside(slots[kept]), rows[store.beside(kept)], False)

        return store.run(find)

    def _to_owners(self, keys: np.ndarray, rows: torch.Tensor) -> tuple[np.ndarray, torch.Tensor]:
        """The part of a gradient that is this process's to apply."""
        return keys, rows

    def after_step(self, slots: torch.Tensor | None) -> None:
        self.counted = True
        if (store := self.store()) is not None:
            store.sent = False
            store.run(store.count_step, NONE if slots is None else slots.numpy(force=True))


def _tables(optimizer: torch.optim.Optimizer) -> list[tuple[torch.Tensor, TableHook]]:
    """An optimizer's tables, each with its weight. Ours report their own steps, so they have none here."""
    if isinstance(optimizer, KeywordAttributes):
        return []
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return [(param, table) for param in params if isinstance(table := TORCH.table(param), TableHook)]


def _own_state(optimizer: torch.optim.Optimizer, weight: torch.Tensor) -> dict[str, Any]:
    """The weight's state, if it holds arrays and is not that of an optimizer inside this one."""
    states = getattr(optimizer, "state", {})
    state = {} if any(inner.state is states for inner in _wrapped(optimizer)) else states.get(weight, {})
    return state if any(isinstance(value, torch.Tensor) and value.ndim for value in state.values()) else {}


def _wrapped(optimizer: torch.optim.Optimizer) -> list[torch.optim.Optimizer]:
    return [value for value in vars(optimizer).values() if isinstance(value, torch.optim.Optimizer)]


def _owners(table: TableHook) -> torch.Tensor:
    # As bytes: torch loads state in the weight's type, and the narrowest holds whole numbers up to 256.
    return table.generations.clone().view(torch.uint8).view(-1, 4)


@private.untraced
def _begin(optimizer: torch.optim.Optimizer, weight: torch.Tensor, table: TableHook) -> None:
    """Gives fresh state to the slots that are new, or have changed owner, since the optimizer's last step."""
    table.make_whole()
    table.counted = False
    if weight.grad is None or not (state := _own_state(optimizer, weight)):
        return
    now = _owners(table)
    before = state.get(_OWNERS, now)[: len(now)].to(now).view(torch.int32)[:, 0]
    changed = (before != table.generations[: len(before)]).nonzero()[:, 0]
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
def _end(optimizer: torch.optim.Optimizer, weight: torch.Tensor, table: TableHook) -> None:
    grad = weight.grad
    if grad is not None and (state := _own_state(optimizer, weight)) and _OWNERS not in state:
        state[_OWNERS] = _owners(table)
    # A subclass's step may call its parent's, and then both end here.
    if grad is None or table.counted:
        return
    # Only the optimizer inside a wrapper knows whether it stepped. A GradScaler sets `found_inf`.
    if not (_wrapped(optimizer) or getattr(optimizer, "found_inf", False)):
        table.after_step(grad._indices()[0] if by_rows(grad) else None)


def _before_any_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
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

    if len(args) > 1:
        return (args[0], renewing, *args[2:]), kwargs
    return args, {**kwargs, "closure": renewing}


def _after_any_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    for weight, table in _tables(optimizer):
        _end(optimizer, weight, table)


@functools.cache
def watch_optimizers() -> None:
    """Starts to watch all optimizers. A process that has no table never does."""
    register_optimizer_step_pre_hook(_before_any_step)
    register_optimizer_step_post_hook(_after_any_step)
