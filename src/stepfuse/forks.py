"""What a fork leaves behind: locks that other threads held, and an OpenMP pool with no threads."""

from __future__ import annotations

import os
import threading
import weakref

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


def _enter_child() -> None:
    global _forked
    _forked = True
    for lock in list(_locks):
        lock._free_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_enter_child)


def is_child() -> bool:
    """Whether a fork has happened since stepfuse was imported. Waiting for OpenMP's pool would then hang."""
    return _forked
