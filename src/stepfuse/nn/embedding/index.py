"""Maps int64 keys to slots, and keeps the other facts that there are about each slot."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from typing import Any

import numpy as np

from stepfuse.nn.embedding import routines

MIN_CAPACITY, MAX_CAPACITY = 16, 2**31 - 1


def run(routine: Callable[..., Any], *arguments: np.ndarray | int) -> int:
    """Calls a native routine with the addresses of its arrays."""
    arrays = [argument for argument in arguments if isinstance(argument, np.ndarray)]
    assert all(array.flags.c_contiguous and array.flags.aligned for array in arrays)
    return routines.NATIVE[routine](*(a.ctypes.data if isinstance(a, np.ndarray) else a for a in arguments))


def _words(array: np.ndarray) -> np.ndarray:
    return np.require(array, np.int64, ("C", "A"))


def _extended(array: np.ndarray, length: int) -> np.ndarray:
    longer = np.zeros(length, array.dtype)
    longer[: len(array)] = array
    return longer


class KeyIndex:
    """A hash map from keys to slots. A key keeps its slot until it is removed. Callers hold a lock.

    `columns` are further arrays with a value per slot, which is 0 while the slot is free. The column
    `last_used` holds the clock, modulo 2**32.
    """

    def __init__(self, keys: np.ndarray, generations: np.ndarray, free: int) -> None:
        """Takes over arrays laid out as `routines` describes, after checking them."""
        self.keys, self.generations = _words(keys), np.require(generations, np.int32, ("C", "A"))
        # In memory that native code updates, so that no interrupt can come between the list and its head.
        self._free = np.array([free], np.int64)
        self.columns: dict[str, np.ndarray] = {}
        self._salt = secrets.randbits(63)  # no fixed set of keys is slow; slots do not depend on it
        if self.keys.ndim != 1 or self.keys.shape != self.generations.shape or len(keys) > MAX_CAPACITY:
            raise ValueError(f"keys of shape {keys.shape} have generations of shape {generations.shape}")
        slots = self.slots()
        self.count = len(slots)
        if run(routines.count_free, self.keys, self.generations, len(keys), free) != len(keys) - self.count:
            raise ValueError("the list of free slots is broken")
        self._buckets, self._floors = self._new_buckets(self.capacity)
        if run(routines.enter_slots, *self._map, slots, len(slots)):
            raise ValueError("a key has two slots")

    @classmethod
    def empty(cls, capacity: int = MIN_CAPACITY) -> KeyIndex:
        return cls(np.append(np.arange(1, capacity), -1), np.zeros(capacity, np.int32), 0)

    @staticmethod
    def _new_buckets(capacity: int) -> tuple[np.ndarray, np.ndarray]:
        floors = np.full(-(-capacity // routines.BLOCK), -(2**32), np.int64)
        return np.zeros(capacity * 7 // 5 + 1, np.int64), floors

    @property
    def _map(self) -> tuple[np.ndarray, int, np.ndarray, int]:
        return self._buckets, len(self._buckets), self.keys, self._salt

    @property
    def capacity(self) -> int:
        return len(self.keys)

    @property
    def free(self) -> int:
        """The first free slot, or -1."""
        return int(self._free[0])

    @property
    def nbytes(self) -> int:
        arrays = (self.keys, self.generations, self._buckets, self._floors, *self.columns.values())
        return sum(array.nbytes for array in arrays)

    def column(self, name: str, dtype: type) -> np.ndarray:
        """A column, which is created on first use."""
        if name not in self.columns:
            self.columns[name] = np.zeros(self.capacity, dtype)
        return self.columns[name]

    def slots(self) -> np.ndarray:
        """The slots in use, in order."""
        return _words(np.flatnonzero(self.generations > 0))

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's slot, or -1."""
        slots = np.empty(len(keys), np.int64)
        run(routines.find_slots, *self._map, _words(keys), len(keys), slots)
        return slots

    def capacity_for(self, extra: int) -> int:
        """The capacity that leaves room for more keys. Growing by a third keeps to 48 bytes a key."""
        needed = self.count + extra
        if needed > MAX_CAPACITY:
            raise OverflowError(f"A table holds {MAX_CAPACITY} keys, not {needed}. Evict keys, or shard it.")
        if needed <= self.capacity:
            return self.capacity
        return min(max(needed, self.capacity * 4 // 3, MIN_CAPACITY), MAX_CAPACITY)

    def grow(self, capacity: int) -> None:
        """Adds free slots. Running out of memory changes nothing."""
        old, slots = self.capacity, self.slots()
        keys = np.concatenate([self.keys, np.arange(old + 1, capacity), [self.free]], dtype=np.int64)
        generations = _extended(self.generations, capacity)
        columns = {name: _extended(column, capacity) for name, column in self.columns.items()}
        buckets, floors = self._new_buckets(capacity)
        run(routines.enter_slots, buckets, len(buckets), keys, self._salt, slots, len(slots))
        self.keys, self.generations, self.columns = keys, generations, columns
        self._buckets, self._floors, self._free[0] = buckets, floors, old

    def add(self, keys: np.ndarray) -> np.ndarray:
        """Gives slots to distinct keys that have none."""
        if self.count + len(keys) > self.capacity:
            self.grow(self.capacity_for(len(keys)))
        slots = np.empty(len(keys), np.int64)
        self.count += len(keys)
        run(routines.claim_slots, self.keys, self.generations, self._free, _words(keys), len(keys), slots)
        run(routines.enter_slots, *self._map, slots, len(slots))
        return slots

    def remove(self, slots: np.ndarray) -> None:
        """Frees distinct slots that are in use."""
        if not len(slots):
            return
        run(routines.drop_slots, *self._map, _words(slots), len(slots))
        run(routines.release_slots, self.keys, self.generations, self._free, _words(slots), len(slots))
        self.count -= len(slots)
        for column in self.columns.values():
            column[slots] = 0

    def touch(self, slots: np.ndarray, clock: int) -> None:
        """Records a use of these slots."""
        self.column("last_used", np.int32)[slots] = np.int64(clock).astype(np.int32)

    def idle(self, clock: int, limit: int) -> np.ndarray:
        """The slots last used more than `limit` steps ago. The caller removes them."""
        used, found = self.column("last_used", np.int32), np.empty(self.capacity, np.int64)
        count = run(routines.find_idle, self.generations, used, len(used), self._floors, clock, limit, found)
        return found[:count].copy()
