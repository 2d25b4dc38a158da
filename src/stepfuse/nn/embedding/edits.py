"""The ways in which a table's contents change: admission, writing, erasure, eviction and growth.

All are called inside `store.run`. Those that take a `Change` add their writes to it, and the rest commit.
"""

from __future__ import annotations

import numpy as np
import torch

from stepfuse.nn.embedding import gradient
from stepfuse.nn.embedding.change import Change
from stepfuse.nn.embedding.index import NONE
from stepfuse.nn.embedding.store import Store


def _grow(store: Store, extra: int) -> None:
    """Makes room for more keys. It replaces the arrays, so it comes before other writes are planned."""
    weight, index = store.weight, store.index.with_room_for(extra)
    if index is store.index:
        return
    grown = weight.new_empty(index.capacity, weight.shape[1])
    grown[: len(weight)] = weight
    grown[len(weight) :] = 0
    change = Change()
    change.set(weight, data=grown, grad=gradient.lengthened(weight.grad, grown))
    change.set(store, index=index)
    change.call(store.adopt, weight)
    store.commit(change)


def _publish(store: Store, slots: np.ndarray) -> None:
    store.generations[store.beside(slots)] = store.beside(store.index.generations[slots])


def _exchange(change: Change, store: Store, leaving: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Frees distinct slots, and returns slots for distinct new keys, whose rows the caller writes."""
    if not (len(leaving) or len(keys)):
        return NONE
    index = store.index
    slots = index.exchange(change, leaving, keys)
    gradient.discard(change, store.weight, store.beside(leaving), store.beside(slots))
    if not store.generations.is_cpu:
        change.call(_publish, store, np.concatenate([leaving, slots]))
    if len(leaving):
        change.put(store.weight.data, store.beside(leaving), 0)
        change.set(store, departures=store.departures + 1)
    if "digests" in index.columns:
        exported = leaving[index.columns["digests"][leaving] != 0]
        if len(exported):  # an append that is safe to repeat
            change.put(store.erased, slice(len(store.erased), None), [index.keys[exported]])
    return slots


def touch(change: Change, store: Store, slots: np.ndarray) -> None:
    """Puts off the eviction of these slots' keys."""
    if store.evict_after is not None:
        store.index.touch(change, slots[slots >= 0], store.clock)


def visit(store: Store, keys: np.ndarray, repeats: np.ndarray | None) -> np.ndarray:
    """The keys' slots or -1, after admitting those now seen often enough. Each counts `repeats` times."""
    change, slots = Change(), store.index.find(keys)
    absent = np.flatnonzero(slots < 0)
    if len(absent):
        distinct, which = np.unique(keys[absent], return_inverse=True)
        sightings = np.bincount(which, None if repeats is None else repeats[absent]).astype(np.int64)
        slots[absent] = _admit(change, store, distinct, sightings)[which]
    touch(change, store, slots)
    store.commit(change)
    return slots


def _admit(change: Change, store: Store, keys: np.ndarray, sightings: np.ndarray) -> np.ndarray:
    places = store.waiting.find(keys)
    known = places >= 0
    sightings[known] += store.waiting.column("sightings", np.int32)[places[known]]
    ready = sightings >= store.admit_after
    rows = store.initializer.rows(keys[ready], store.weight)
    admitted, first_seen = places[ready & known], ~ready & ~known
    _grow(store, len(rows))
    waiting = store.waiting = store.waiting.with_room_for(int(first_seen.sum()) - len(admitted))

    slots = np.full(len(keys), -1, np.int64)
    slots[ready] = _exchange(change, store, NONE, keys[ready])
    change.put(store.weight.data, store.beside(slots[ready]), rows)
    places[first_seen] = waiting.exchange(change, admitted, keys[first_seen])
    change.put(waiting.column("sightings", np.int32), places[~ready], sightings[~ready])
    if store.evict_after is not None:
        waiting.touch(change, places[~ready], store.clock)
    return slots


def write(
    change: Change, store: Store, keys: np.ndarray, rows: torch.Tensor, leaving: np.ndarray = NONE
) -> np.ndarray:
    """Inserts or overwrites distinct keys, in place of other keys' slots, and returns their slots.

    The table may grow, so `change` must still be empty.
    """
    slots = store.index.find(keys)
    absent = slots < 0
    _grow(store, int(absent.sum()) - len(leaving))
    slots[absent] = _exchange(change, store, leaving, keys[absent])
    change.put(store.weight.data, store.beside(slots), rows)
    store.waiting.exchange(change, store.waiting.slots_of(keys[absent]), NONE)
    touch(change, store, slots)
    return slots


def put(store: Store, keys: np.ndarray, rows: torch.Tensor) -> None:
    """Inserts or overwrites. Of a repeated key's rows, the last counts."""
    distinct, from_end = np.unique(keys[::-1], return_index=True)
    change = Change()
    # Indexing copies the rows, which may be a view of the weight.
    write(change, store, distinct, rows[store.beside(len(keys) - 1 - from_end)])
    store.commit(change)


def erase(store: Store, keys: np.ndarray) -> None:
    change = Change()
    _exchange(change, store, store.index.slots_of(keys), NONE)
    store.waiting.exchange(change, store.waiting.slots_of(keys), NONE)
    store.commit(change)


def count_step(store: Store, slots: np.ndarray) -> None:
    """Advances the clock for a step that used these slots, and evicts the keys that are now too old."""
    use = Change()
    touch(use, store, slots)
    store.commit(use)
    change, clock, limit = Change(), store.clock + 1, store.evict_after
    change.set(store, clock=clock)
    if limit is not None:
        _exchange(change, store, store.index.idle(change, clock, limit), NONE)
        store.waiting.exchange(change, store.waiting.idle(change, clock, limit), NONE)
    store.commit(change)
