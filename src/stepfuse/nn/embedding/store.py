"""A table's contents: rows in one Parameter, their gradient, the index over them, and the lock on all."""

import os
import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from stepfuse.bridge.tensors import private
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.nn.embedding.arguments import Settings
from stepfuse.nn.embedding.change import Change
from stepfuse.nn.embedding.index import NONE, KeyIndex

T = TypeVar("T")
_UNSAVED = ("hook", "generations", "sent", "_locks", "_unfinished", "_shape")


def by_rows(grad: torch.Tensor) -> bool:
    """Whether a gradient is sparse, and names whole rows."""
    return grad.is_sparse and grad.sparse_dim() == 1


def sparse(weight: torch.Tensor, slots: torch.Tensor, rows: torch.Tensor, merged: bool) -> torch.Tensor:
    """A gradient for these slots of the weight. `merged` says that they are distinct and ascending."""
    return torch.sparse_coo_tensor(
        slots[None], rows, weight.shape, device=weight.device, check_invariants=False, is_coalesced=merged
    )


class Store:
    """It is read and edited inside `run`, and every edit ends in `commit`.

    Attributes:
        hook: What optimizers find on the weight. The module supplies it.
        generations: The index's generations on the rows' device. On the CPU the two share memory.
        sent: Whether the table has crossed to or from another process since its last step.
    """

    def __init__(self, weight: torch.Tensor, settings: Settings) -> None:
        self.weight, self.settings = weight, settings
        self.index = KeyIndex.empty(len(weight))
        self.waiting = KeyIndex.empty()  # keys seen too seldom for a row, with the column `sightings`
        self.clock = 0  # optimizer steps so far
        self.departures = 0  # changes whenever a key loses its slot
        # The last export, and those of its keys that have gone since. Its rows are the column `digests`.
        self.export_id = 0
        self.erased: list[np.ndarray] = []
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
        if "settings" not in state:  # a pickle of release 0.1.0 or 0.2.0
            defaults, old = {"admit_after": 1, "evict_after": None}, state.pop("initializer")
            chosen = state.pop("chosen", tuple(name for name in defaults if state[name] != defaults[name]))
            limits = {name: state.pop(name) for name in defaults}
            self.settings = Settings(old.start, old.std, old.seed, **limits, chosen=chosen)
            for name in ("_stepfuse_generations", "_stepfuse_partition"):
                vars(state["weight"]).pop(name, None)
        vars(self).update({name: state[name] for name in state.keys() - {"_version", "_generations"}})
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
        if (change := self._unfinished) is not None:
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
        rows[self.beside(absent)] = self.settings.first_rows(distinct, self.weight)[self.beside(which)]
        return rows

    def summed(self, slots: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """A sparse gradient in new memory, with each slot's rows added in the order given."""
        distinct, sums = TORCH.merge_rows(slots, rows)
        if sums.data_ptr() == rows.data_ptr():  # unscaling and clipping write to a gradient
            sums = sums.clone()
        return sparse(self.weight, distinct, sums.to(self.weight.dtype), merged=True)

    # Edits. Those that take a `Change` add their writes to it, and the rest commit.

    def _grow(self, extra: int) -> None:
        """Makes room for more keys. It replaces the arrays, so it comes before other writes are planned."""
        weight, index = self.weight, self.index.with_room_for(extra)
        if index is self.index:
            return
        grown = weight.new_empty(index.capacity, weight.shape[1])
        grown[: len(weight)] = weight
        grown[len(weight) :] = 0
        change, grad = Change(), weight.grad
        if grad is not None and by_rows(grad):
            grad = sparse(grown, grad._indices()[0], grad._values(), grad.is_coalesced())
        elif grad is not None:
            grad = torch.nn.functional.pad(grad.to_dense(), (0, 0, 0, len(grown) - len(grad)))
        change.set(weight, data=grown, grad=grad)
        change.set(self, index=index)
        change.call(self.adopt, weight)
        self.commit(change)

    def _publish(self, slots: np.ndarray) -> None:
        self.generations[self.beside(slots)] = self.beside(self.index.generations[slots])

    def _exchange(self, change: Change, leaving: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Frees distinct slots, and returns slots for distinct new keys, whose rows the caller writes."""
        if not (len(leaving) or len(keys)):
            return NONE
        index, weight, grad = self.index, self.weight, self.weight.grad
        slots = index.exchange(change, leaving, keys)
        # No key may inherit another's gradient.
        if grad is not None and not by_rows(grad):  # a dense one covers free slots too
            dense = grad.to_dense()
            change.put(dense, self.beside(np.concatenate([leaving, slots])), 0)
            change.set(weight, grad=dense)
        elif grad is not None and len(leaving):
            named = grad._indices()[0]
            kept = ~torch.isin(named, self.beside(leaving))
            if not kept.all():
                rest = sparse(weight, named[kept], grad._values()[kept], grad.is_coalesced())
                change.set(weight, grad=rest)
        if not self.generations.is_cpu:
            change.call(self._publish, np.concatenate([leaving, slots]))
        if len(leaving):
            change.put(weight.data, self.beside(leaving), 0)
            change.set(self, departures=self.departures + 1)
        if "digests" in index.columns:
            exported = leaving[index.columns["digests"][leaving] != 0]
            if len(exported):  # an append that is safe to repeat
                change.put(self.erased, slice(len(self.erased), None), [index.keys[exported]])
        return slots

    def touch(self, change: Change, slots: np.ndarray) -> None:
        """Puts off the eviction of these slots' keys."""
        if self.settings.evict_after is not None:
            self.index.touch(change, slots[slots >= 0], self.clock)

    def visit(self, keys: np.ndarray, repeats: np.ndarray | None) -> np.ndarray:
        """The keys' slots or -1, after admitting those now seen often enough. Each counts `repeats` times."""
        change, slots = Change(), self.index.find(keys)
        absent = np.flatnonzero(slots < 0)
        if len(absent):
            distinct, which = np.unique(keys[absent], return_inverse=True)
            sightings = np.bincount(which, None if repeats is None else repeats[absent]).astype(np.int64)
            slots[absent] = self._admit(change, distinct, sightings)[which]
        self.touch(change, slots)
        self.commit(change)
        return slots

    def _admit(self, change: Change, keys: np.ndarray, sightings: np.ndarray) -> np.ndarray:
        places = self.waiting.find(keys)
        known = places >= 0
        sightings[known] += self.waiting.column("sightings", np.int32)[places[known]]
        ready = sightings >= self.settings.admit_after
        rows = self.settings.first_rows(keys[ready], self.weight)
        admitted, first_seen = places[ready & known], ~ready & ~known
        self._grow(len(rows))
        waiting = self.waiting = self.waiting.with_room_for(int(first_seen.sum()) - len(admitted))

        slots = np.full(len(keys), -1, np.int64)
        slots[ready] = self._exchange(change, NONE, keys[ready])
        change.put(self.weight.data, self.beside(slots[ready]), rows)
        places[first_seen] = waiting.exchange(change, admitted, keys[first_seen])
        change.put(waiting.column("sightings", np.int32), places[~ready], sightings[~ready])
        if self.settings.evict_after is not None:
            waiting.touch(change, places[~ready], self.clock)
        return slots

    def write(
        self, change: Change, keys: np.ndarray, rows: torch.Tensor, leaving: np.ndarray = NONE
    ) -> np.ndarray:
        """Inserts or overwrites distinct keys, in place of other keys' slots, and returns their slots.

        The table may grow, so `change` must still be empty.
        """
        slots = self.index.find(keys)
        absent = slots < 0
        self._grow(int(absent.sum()) - len(leaving))
        slots[absent] = self._exchange(change, leaving, keys[absent])
        change.put(self.weight.data, self.beside(slots), rows)
        self.waiting.exchange(change, self.waiting.slots_of(keys[absent]), NONE)
        self.touch(change, slots)
        return slots

    def put(self, keys: np.ndarray, rows: torch.Tensor) -> None:
        """Inserts or overwrites. Of a repeated key's rows, the last counts."""
        distinct, from_end = np.unique(keys[::-1], return_index=True)
        change = Change()
        # Indexing copies the rows, which may be a view of the weight.
        self.write(change, distinct, rows[self.beside(len(keys) - 1 - from_end)])
        self.commit(change)

    def erase(self, keys: np.ndarray) -> None:
        change = Change()
        self._exchange(change, self.index.slots_of(keys), NONE)
        self.waiting.exchange(change, self.waiting.slots_of(keys), NONE)
        self.commit(change)

    def accumulate(self, used: np.ndarray, grad: torch.Tensor) -> None:
        """Adds what `summed` gave to `.grad`, which is dense only if the weight was also used directly."""
        change, old, slots, rows = Change(), self.weight.grad, grad._indices()[0], grad._values()
        if old is not None and by_rows(old):
            grad = self.summed(torch.cat([old._indices()[0], slots]), torch.cat([old._values(), rows]))
        elif old is not None:
            grad = old.to_dense()
            change.put(grad, slots, grad[slots] + rows)
        self.touch(change, used)
        change.set(self.weight, grad=grad)
        self.commit(change)

    def count_step(self, slots: np.ndarray) -> None:
        """Advances the clock for a step that used these slots, and evicts the keys that are now too old."""
        use = Change()
        self.touch(use, slots)
        self.commit(use)
        change, clock, limit = Change(), self.clock + 1, self.settings.evict_after
        change.set(self, clock=clock)
        if limit is not None:
            self._exchange(change, self.index.idle(change, clock, limit), NONE)
            self.waiting.exchange(change, self.waiting.idle(change, clock, limit), NONE)
        self.commit(change)
