"""What optimizers find on a table's weight."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.nn.embedding import edits, gradient
from stepfuse.nn.embedding.index import NONE
from stepfuse.nn.embedding.store import Store
from stepfuse.runtime.gradients import describe_floats
from stepfuse.step.tables import KeylessTable


class TableHook(KeylessTable):
    """Implements `step.tables.HashedTable`. Once its table has been dropped, the weight is keyless.

    Attributes:
        counted: Whether the step that a torch optimizer has begun is on the clock, or will be by other means.
    """

    def __init__(self, store: Store) -> None:
        super().__init__(store.generations)
        self.store = weakref.ref(store)  # a cycle would keep a dropped table in memory
        self.counted = False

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
            return gradient.sparse(store.weight, store.beside(slots[kept]), rows[store.beside(kept)], False)

        return store.run(find)

    def _to_owners(self, keys: np.ndarray, rows: torch.Tensor) -> tuple[np.ndarray, torch.Tensor]:
        """The part of a gradient that is this process's to apply."""
        return keys, rows

    def after_step(self, slots: torch.Tensor | None) -> None:
        self.counted = True
        if (store := self.store()) is not None:
            store.sent = False
            store.run(edits.count_step, store, NONE if slots is None else slots.numpy(force=True))
