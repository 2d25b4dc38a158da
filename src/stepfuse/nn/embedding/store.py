"""A table's contents: rows in one Parameter, the index over them, and the lock that guards both."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.nn.embedding.change import Change
from stepfuse.nn.embedding.index import KeyIndex
from stepfuse.nn.embedding.initializer import Initializer

T = TypeVar("T")
_UNSAVED = ("hook", "generations", "sent", "_locks", "_unfinished", "_shape")


class Store:
    """It is read inside `run`, and changed by `commit`.

    Attributes:
        chosen: Which of `admit_after` and `evict_after` the constructor was given. No file replaces those.
        hook: What optimizers find on the weight. The module supplies it.
        generations: The index's generations on the rows' device. On the CPU the two share memory.
        sent: Whether the table has crossed to or from another process since its last step.
    """

    def __init__(
        self, weight: torch.Tensor, initializer: Initializer, admit_after: int, evict_after: int | None
    ) -> None:
        self.initializer, self.admit_after, self.evict_after = initializer, admit_after, evict_after
        self.chosen: tuple[str, ...] = ()
        self.index = KeyIndex.empty(len(weight))
        self.waiting = KeyIndex.empty()  # keys seen too seldom for a row, with the column `sightings`
        self.clock = 0  # optimizer steps so far
        self.departures = 0  # changes whenever a key loses its slot
        # The last export, and those of its keys that have gone since. Its rows are the column `digests`.
        self.export_id = 0
        self.erased: list[np.ndarray] = []
        self.weight = weight
        self._start()

    def _start(self) -> None:
        self.hook: Any = None
        self.sent = False
        self._locks: dict[int, threading.RLock] = {}
        self._unfinished: Change | None = None
        self.adopt(self.weight)

    def __getstate__(self) -> dict[str, Any]:
        return self.run(lambda: {name: value for name, value in vars(self).items() if name not in _UNSAVED})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "chosen" not in state:  # a pickle of release 0.1.0
            defaults = {"admit_after": 1, "evict_after": None}
            self.chosen = tuple(name for name in defaults if state[name] != defaults[name])
            del vars(self)["_version"], vars(self)["_generations"]
            for name in ("_stepfuse_generations", "_stepfuse_partition"):
                vars(self.weight).pop(name, None)
        self._start()

    def adopt(self, weight: torch.Tensor) -> None:
        """Takes this Parameter as the rows, and marks it as a table for the optimizers."""
        if weight is not self.weight:  # an optimizer that still holds the old one must not reach the keys
            vars(self.weight)["_stepfuse_table"] = self.generations.clone()
        self.generations: torch.Tensor = torch.from_numpy(self.index.generations).to(weight.device)
        self.weight, self._shape = weight, weight.shape
        if self.hook is not None:
            self.hook.generations = self.generations
            vars(weight)["_stepfuse_table"] = self.hook

    def run(self, action: Callable[..., T], *arguments: Any) -> T:
        """Calls `action` with the lock held and autograd off, once the table is whole."""
        # Each process has a lock of its own, so a fork inherits none that is held.
        lock = self._locks.setdefault(os.getpid(), threading.RLock())
        # Memory allocated in inference mode could never be trained. The first two managers are native, so
        # Ctrl-C cannot cut their exits short, as it can a generator's. The second restores autograd too.
        with lock, private.outside_inference_mode(), TORCH.recording(False):
            self._finish()
            self._check_weight()
            return action(*arguments)

    def commit(self, change: Change) -> None:
        """Makes all of a change's writes, even if an interrupt is on its way out."""
        try:
            self._unfinished = change
            self._finish()
        except BaseException:
            self._finish()  # after a second interrupt, the next `run` does it
            raise

    def _finish(self) -> None:
        change = self._unfinished
        if change is not None:
            change.apply()
            self._unfinished = None

    def _check_weight(self) -> None:
        weight = self.weight
        if weight.shape != self._shape:
            raise RuntimeError(
                f"The table's weight was resized from {tuple(self._shape)} to {tuple(weight.shape)}, so its "
                "rows no longer match their keys. Undo that, and change rows with put() or load_state_dict()."
            )
        if weight.is_cpu and weight.is_shared():
            warnings.warn(
                "The table's weight was moved to shared memory, where processes would give one row to "
                "different keys. The table now goes on with a copy of its own, whose changes other processes "
                "do not see. To train one table on several processes, use a ShardedEmbedding.",
                stacklevel=2,
            )
            weight.data = weight.data.clone()

    @property
    def index_bytes(self) -> int:
        mirror = 0 if self.generations.is_cpu else self.generations.nbytes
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
