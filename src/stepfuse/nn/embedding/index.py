"""Maps int64 keys to slots, and keeps the other facts that there are about each slot."""

import copy
import secrets

import numpy as np

from stepfuse.nn.embedding import routines
from stepfuse.nn.embedding.change import Change
from stepfuse.nn.embedding.routines import run

MIN_CAPACITY, MAX_CAPACITY = 16, 2**31 - 1
NONE = np.empty(0, np.int64)  # no keys, or no slots


def _words(array: np.ndarray) -> np.ndarray:
    return np.require(array, np.int64, ("C", "A"))


def _extended(array: np.ndarray, length: int) -> np.ndarray:
    longer = np.zeros(length, array.dtype)
    longer[: len(array)] = array
    return longer


class KeyIndex:
    """A hash map from keys to slots. A key keeps its slot until it is removed. Callers hold a lock.

    `columns` are further arrays with a value per slot, which goes back to 0 when the slot is freed. The
    column `last_used` holds the clock, modulo 2**32. A method that takes a `Change` adds its writes there.
    """

    def __init__(self, keys: np.ndarray, generations: np.ndarray, free: int) -> None:
        """Takes over arrays laid out as `routines` describes, after checking them."""
        self.keys, self.generations = _words(keys), np.require(generations, np.int32, ("C", "A"))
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
    def empty(cls, capacity: int = MIN_CAPACITY) -> "KeyIndex":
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

    def slots_of(self, keys: np.ndarray) -> np.ndarray:
        """The distinct slots of those keys that have one."""
        slots = self.find(keys)
        return np.unique(slots[slots >= 0])

    def with_room_for(self, extra: int) -> "KeyIndex":
        """This index if more keys fit, or else a larger copy. Growing by a third keeps to 48 bytes a key."""
        old, needed = self.capacity, self.count + extra
        if needed > MAX_CAPACITY:
            raise OverflowError(f"A table holds {MAX_CAPACITY} keys, not {needed}. Evict keys, or shard it.")
        if needed <= old:
            return self
        capacity = min(max(needed, old * 4 // 3, MIN_CAPACITY), MAX_CAPACITY)
        grown, slots = copy.copy(self), self.slots()
        grown.keys = np.concatenate([self.keys, np.arange(old + 1, capacity), [self.free]], dtype=np.int64)
        grown.generations = _extended(self.generations, capacity)
        grown.columns = {name: _extended(column, capacity) for name, column in self.columns.items()}
        grown._free = np.array([old], np.int64)
        grown._buckets, grown._floors = self._new_buckets(capacity)
        run(routines.enter_slots, *grown._map, slots, len(slots))
        return grown

    def exchange(self, change: Change, leaving: np.ndarray, arriving: np.ndarray) -> np.ndarray:
        """Frees distinct slots that are in use, and returns slots for distinct keys that have none.

        A change holds at most one exchange on an index, and the keys must fit.
        """
        count = self.count - len(leaving) + len(arriving)
        assert count <= self.capacity
        if not (len(leaving) or len(arriving)):
            return NONE
        reused, freed = leaving[: len(arriving)], leaving[len(arriving) :]
        unused = np.empty(len(arriving) - len(reused), np.int64)
        rest = run(routines.list_free, self.keys, self.free, len(unused), unused)
        slots, links = _words(np.concatenate([reused, unused])), np.append(freed, rest)
        generations = np.empty(len(slots), np.int32)
        run(routines.next_generations, self.generations, slots, _words(arriving), len(slots), generations)
        if len(leaving):
            run(routines.drop_keys, *self._map, NONE, 0)  # compiles it now, since a write must not fail
            change.call(run, routines.drop_keys, *self._map, self.keys[leaving], len(leaving))
            change.put(self.keys, freed, links[1:])
            change.put(self.generations, freed, -self.generations[freed])
            for column in self.columns.values():
                change.put(column, leaving, 0)
        change.put(self.keys, slots, arriving)
        change.put(self.generations, slots, generations)
        change.call(run, routines.enter_slots, *self._map, slots, len(slots))
        change.put(self._free, 0, links[0])
        change.set(self, count=count)
        return slots

    def touch(self, change: Change, slots: np.ndarray | slice, clock: int) -> None:
        """Records a use of these slots."""
        change.put(self.column("last_used", np.int32), slots, np.int64(clock).astype(np.int32))

    def idle(self, change: Change, clock: int, limit: int) -> np.ndarray:
        """The slots last used more than `limit` steps ago. The caller frees them in the same change."""
        used, found = self.column("last_used", np.int32), np.empty(self.capacity, np.int64)
        floors = self._floors.copy()
        count = run(routines.find_idle, self.generations, used, len(used), floors, clock, limit, found)
        change.set(self, _floors=floors)
        return found[:count].copy()
