"""A table's contents: rows in one Parameter, the index over them, admission and eviction."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from stepfuse.nn.embedding import gradient
from stepfuse.nn.embedding.index import KeyIndex
from stepfuse.nn.embedding.initializer import Initializer


class Store:
    """All methods but `adopt` and `open` are called inside `with store.open():`.

    Rows are written through `weight.data`, which leaves the Parameter's version alone. So a new version
    means that an optimizer has stepped, and that is how the clock advances.
    """

    def __init__(
        self, weight: torch.Tensor, initializer: Initializer, admit_after: int, evict_after: int | None
    ) -> None:
        self.initializer, self.admit_after, self.evict_after = initializer, admit_after, evict_after
        self.index = KeyIndex.empty(len(weight))
        self.waiting = KeyIndex.empty()  # keys seen too seldom for a row, with the column `sightings`
        self.clock = 0
        self.departures = 0  # changes whenever a key loses its slot
        # The last export, and those of its keys that have gone since. Its rows are the column `digests`.
        self.export_id = 0
        self.erased: list[np.ndarray] = []
        self._lock = threading.RLock()
        self.adopt(weight)

    def __getstate__(self) -> dict[str, Any]:
        with self.open():
            return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())
        self.adopt(self.weight)

    def adopt(self, weight: torch.Tensor) -> None:
        """Takes this Parameter as the rows, and marks it as a table for the optimizers."""
        self.weight, self._version, self._shape = weight, weight._version, weight.shape
        # On the CPU this shares the index's memory.
        self._generations = torch.from_numpy(self.index.generations).to(weight.device)
        vars(weight)["_stepfuse_generations"] = self._generations

    @contextlib.contextmanager
    def open(self) -> Iterator[Store]:
        """Holds the lock, and first catches up with the optimizer."""
        # Memory allocated in inference mode could never be trained.
        with self._lock, torch.inference_mode(False), torch.no_grad():
            if self.weight.shape != self._shape:
                raise RuntimeError(
                    f"The table's weight was resized from {tuple(self._shape)} to "
                    f"{tuple(self.weight.shape)}, so its rows no longer match their keys. Undo that, and "
                    "change rows with put() or load_state_dict()."
                )
            if self.weight._version != self._version:
                self._version = self.weight._version
                self.clock += 1
                if self.evict_after is not None:
                    self.remove(self.index.idle(self.clock, self.evict_after))
                    self.waiting.remove(self.waiting.idle(self.clock, self.evict_after))
            yield self

    @property
    def index_bytes(self) -> int:
        mirror = 0 if self._generations.is_cpu else self._generations.nbytes
        return self.index.nbytes + self.waiting.nbytes + mirror + sum(keys.nbytes for keys in self.erased)

    def beside(self, array: np.ndarray) -> torch.Tensor:
        """An array as a tensor on the rows' device."""
        return torch.from_numpy(array).to(self.weight.device)

    def rows(self, slots: np.ndarray) -> torch.Tensor:
        return self.weight.data.index_select(0, self.beside(slots))

    def read(self, keys: np.ndarray, slots: np.ndarray) -> torch.Tensor:
        """The rows in these slots, and the initial row for a key that has none."""
        absent = np.flatnonzero(slots < 0)
        if not len(absent):
            return self.rows(slots)
        distinct, which = np.unique(keys[absent], return_inverse=True)
        rows = self.rows(np.maximum(slots, 0))
        rows[self.beside(absent)] = self.initializer.rows(distinct, self.weight)[self.beside(which)]
        return rows

    def visit(self, keys: np.ndarray, repeats: np.ndarray | None = None) -> np.ndarray:
        """The keys' slots or -1, after admitting those now seen often enough. Each counts `repeats` times."""
        slots = self.index.find(keys)
        absent = np.flatnonzero(slots < 0)
        if len(absent):
            distinct, which = np.unique(keys[absent], return_inverse=True)
            sightings = np.bincount(which, None if repeats is None else repeats[absent]).astype(np.int64)
            slots[absent] = self._admit(distinct, sightings)[which]
        self.touch(slots)
        return slots

    def touch(self, slots: np.ndarray) -> None:
        if self.evict_after is not None:
            self.index.touch(slots[slots >= 0], self.clock)

    def _admit(self, keys: np.ndarray, sightings: np.ndarray) -> np.ndarray:
        places = self.waiting.find(keys)
        known = places >= 0
        sightings[known] += self.waiting.column("sightings", np.int32)[places[known]]
        ready = sightings >= self.admit_after
        slots = np.full(len(keys), -1, np.int64)
        slots[ready] = self._insert(keys[ready], self.initializer.rows(keys[ready], self.weight))
        places[~ready & ~known] = self.waiting.add(keys[~ready & ~known])
        self.waiting.column("sightings", np.int32)[places[~ready]] = sightings[~ready]
        if self.evict_after is not None:
            self.waiting.touch(places[~ready], self.clock)
        return slots

    def reserve(self, extra: int) -> None:
        """Makes room for more keys. Running out of memory changes nothing."""
        weight, capacity = self.weight, self.index.capacity_for(extra)
        if capacity == self.index.capacity:
            return
        grown = weight.new_empty(capacity, weight.shape[1])
        grown[: len(weight)] = weight
        grown[len(weight) :] = 0
        grad = gradient.lengthened(weight.grad, grown)
        self.index.grow(capacity)
        weight.data = grown
        weight.grad = grad
        self.adopt(weight)

    def _insert(self, keys: np.ndarray, rows: torch.Tensor) -> np.ndarray:
        self.reserve(len(keys))
        slots = self.index.add(keys)
        self._forget_sightings(keys)
        self._publish(slots)
        self.weight.data[self.beside(slots)] = rows
        if self.weight.grad is not None and not self.weight.grad.is_sparse:
            gradient.discard(self.weight, self.beside(slots))  # a dense gradient covers free slots too
        return slots

    def _publish(self, slots: np.ndarray) -> None:
        if not self._generations.is_cpu:
            self._generations[self.beside(slots)] = self.beside(self.index.generations[slots])

    def _forget_sightings(self, keys: np.ndarray) -> None:
        if self.waiting.count:
            places = self.waiting.find(keys)
            self.waiting.remove(np.unique(places[places >= 0]))

    def write(self, keys: np.ndarray, rows: torch.Tensor) -> None:
        """Inserts or overwrites. Of a repeated key's rows, the last counts."""
        distinct, from_end = np.unique(keys[::-1], return_index=True)
        last = len(keys) - 1 - from_end
        slots = self.index.find(distinct)
        absent = slots < 0
        # Both are copied before either is written, since `rows` may be a view of the weight.
        new, changed = rows[self.beside(last[absent])], rows[self.beside(last[~absent])]
        slots[absent] = self._insert(distinct[absent], new)
        self.weight.data[self.beside(slots[~absent])] = changed
        self.touch(slots)

    def erase(self, keys: np.ndarray) -> None:
        slots = self.index.find(keys)
        self.remove(np.unique(slots[slots >= 0]))
        self._forget_sightings(keys)

    def remove(self, slots: np.ndarray) -> None:
        """Frees distinct slots that are in use."""
        if not len(slots):
            return
        gradient.discard(self.weight, self.beside(slots))
        if "digests" in self.index.columns:
            exported = slots[self.index.columns["digests"][slots] != 0]
            self.erased += [self.index.keys[exported]] if len(exported) else []
        self.departures += 1
        self.index.remove(slots)
        self._publish(slots)
        self.weight.data[self.beside(slots)] = 0
