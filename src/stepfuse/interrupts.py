"""Makes Ctrl-C, and every other Python signal handler, take effect between whole changes.

Inside `with uninterrupted:` a signal is only noted. Its handler runs as the outermost such block ends, so a
handler that raises, or that saves a checkpoint, never meets half a step. Python runs handlers on the main
thread alone, so on other threads there is nothing to hold back.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps these in Python, at thirty times the cost
import ctypes
import os
import threading
import time
from collections.abc import Callable
from itertools import compress
from types import FrameType
from typing import Any

from stepfuse import forks

# A block may hang, as in a collective that no other rank joins. Ctrl-C gets through if it is pressed again
# after this many seconds.
PATIENCE = 30.0

_SIGNALS = sorted(_signal.valid_signals())
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: 0
# Only Python's handlers are replaced. The system's are put back, since `faulthandler` or a native library
# may own them.
_action = ctypes.create_string_buffer(256)  # room for any system's `struct sigaction`


class _Uninterrupted:
    """A reentrant context manager. It has one instance, as a process has one set of handlers."""

    def __init__(self) -> None:
        self._handlers: dict[int, Callable[..., Any]] = {}  # those that `_note` stands in for
        self._stand_in = self._note  # one object, so that it can be recognized
        self._reset()

    def _reset(self) -> None:
        self._main = threading.main_thread().ident
        self._depth = 0
        self._waiting: dict[int, tuple[float, FrameType | None]] = {}

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self._depth:
            since, _ = self._waiting.setdefault(number, (time.monotonic(), frame))
            if number != _signal.SIGINT or time.monotonic() - since < PATIENCE:
                return
            del self._waiting[number]
        self._handlers[number](number, frame)

    def __enter__(self) -> None:
        if threading.get_ident() != self._main:
            return
        if not self._depth:
            found = list(map(_signal.getsignal, _SIGNALS))
            self._held = list(compress(_SIGNALS, map(callable, found)))
            for number, handler in zip(self._held, filter(callable, found)):
                if handler is not self._stand_in:
                    self._handlers[number] = handler
                _sigaction(number, None, _action)
                _signal.signal(number, self._stand_in)
                _sigaction(number, _action, None)
        self._depth += 1  # last: until now a handler may raise, and then no `__exit__` would follow

    def __exit__(self, *error: object) -> None:
        if threading.get_ident() != self._main or not self._depth:
            return
        if self._depth > 1:
            self._depth -= 1
            return
        try:
            self._depth = 0
            for number in self._held:
                if _signal.getsignal(number) is self._stand_in:  # else the block has set a handler of its own
                    _sigaction(number, None, _action)
                    _signal.signal(number, self._handlers[number])
                    _sigaction(number, _action, None)
        finally:
            if self._waiting:
                self._deliver()

    def _deliver(self) -> None:
        """Runs the waiting handlers in the order of their signals. One that raises does not stop the rest."""
        number = next(iter(self._waiting))
        _, frame = self._waiting.pop(number)
        try:
            self._handlers[number](number, frame)
        finally:
            if self._waiting:
                self._deliver()


uninterrupted = _Uninterrupted()

if hasattr(os, "register_at_fork"):  # the child's main thread is the one that forked, and no block is its own
    os.register_at_fork(after_in_child=uninterrupted._reset)


class Turn(forks.Lock):
    """A reentrant lock whose holder is uninterrupted, so no thread or handler sees its work half done."""

    def __enter__(self) -> None:
        uninterrupted.__enter__()
        try:
            self._lock.acquire()
        except BaseException:
            uninterrupted.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        self._lock.release()
        uninterrupted.__exit__()
