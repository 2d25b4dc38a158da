"""A cache of bounded size, for prepared launches."""

import contextlib
from collections.abc import Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Cache(Generic[Value]):
    """Drops what was put back longest ago. A value leaves while it is in use, so threads never share one."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._values: dict[Hashable, Value] = {}

    def get(self, key: Hashable) -> Value | None:
        """For a value that threads may share. It stays, and grows no younger."""
        return self._values.get(key)

    def take(self, key: Hashable) -> Value | None:
        return self._values.pop(key, None)

    def put(self, key: Hashable, value: Value) -> Value:
        self._values[key] = value
        if len(self._values) > self.capacity:
            with contextlib.suppress(RuntimeError, KeyError):  # another thread got there first
                del self._values[next(iter(self._values))]
        return value
