"""What a fork leaves behind: locks that other threads held, and an OpenMP pool with no threads."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

# A fork waits for whoever holds this. It is for work under locks that are not ours: LLVM's, and an import's.
postponed = threading.RLock()
_forked = False
_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


class Lock:
    """A reentrant lock that a forked child finds free, whichever thread held it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        self._lock.release()

    def _free_in_child(self) -> None:
        if self._lock.acquire(blocking=False):  # it was free, or the thread that forked holds it
            self._lock.release()
        else:
            self._lock = threading.RLock()


def cached_property(compute: Callable[[Any], T]) -> functools.cached_property[T]:
    """`functools.cached_property`, whose own lock, before Python 3.12, a fork would leave held."""
    found = functools.cached_property(compute)
    vars(found)["lock"] = Lock()
    return found


def _enter_child() -> None:
    global _forked
    _forked = True
    postponed.release()
    for lock in list(_locks):
        lock._free_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=postponed.acquire, after_in_parent=postponed.release, after_in_child=_enter_child
    )


def is_child() -> bool:
    """Whether a fork has happened since stepfuse was imported. Waiting for OpenMP's pool would then hang."""
    return _forked
