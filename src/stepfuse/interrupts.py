"""Makes Ctrl-C, and every other Python signal handler, take effect between whole changes.

Inside `with uninterrupted:` a signal is only noted. Its handler runs as the outermost such block ends, so a
handler that raises, or that saves a checkpoint, never meets half a step. Python runs handlers on the main
thread alone, so on other threads there is nothing to hold back.
"""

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

_NUMBERS = sorted(_signal.valid_signals())
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: 0
# Only Python's handlers are replaced. The system's are put back, since `faulthandler` or a native library
# may own them.
_action = ctypes.create_string_buffer(256)  # room for any system's `struct sigaction`


class _Signals:
    """What the main thread is holding back. It has one instance, as a process has one set of handlers."""

    def __init__(self) -> None:
        self.handlers: dict[int, Callable[..., Any]] = {}  # those that `note` stands in for
        self.held: list[int] = []
        self.stand_in = self.note  # one object, so that it can be recognized
        self.reset()

    def reset(self) -> None:
        self.main_thread = threading.main_thread().ident
        self.depth = 0
        self.waiting: dict[int, tuple[float, FrameType | None]] = {}

    def note(self, number: int, frame: FrameType | None) -> None:
        if self.depth:
            since, _ = self.waiting.setdefault(number, (time.monotonic(), frame))
            if number != _signal.SIGINT or time.monotonic() - since < PATIENCE:
                return
            del self.waiting[number]
        self.handlers[number](number, frame)

    def deliver(self) -> None:
        """Runs the waiting handlers in the order of their signals. One that raises does not stop the rest."""
        number = next(iter(self.waiting))
        _, frame = self.waiting.pop(number)
        try:
            self.handlers[number](number, frame)
        finally:
            if self.waiting:
                self.deliver()


_signals = _Signals()

if hasattr(os, "register_at_fork"):  # the child's main thread is the one that forked, and no block is its own
    os.register_at_fork(after_in_child=_signals.reset)


class Turn(forks.Lock):
    """A reentrant block that no signal handler cuts into. If it is `exclusive`, threads take it in turn."""

    def __init__(self, exclusive: bool = True) -> None:
        super().__init__()
        self._is_exclusive = exclusive

    def __enter__(self) -> None:
        if threading.get_ident() == _signals.main_thread:
            if not _signals.depth:
                found = list(map(_signal.getsignal, _NUMBERS))
                _signals.held = list(compress(_NUMBERS, map(callable, found)))
                for number, handler in zip(_signals.held, filter(callable, found)):
                    if handler is not _signals.stand_in:
                        _signals.handlers[number] = handler
                    _sigaction(number, None, _action)
                    _signal.signal(number, _signals.stand_in)
                    _sigaction(number, _action, None)
            _signals.depth += 1  # last: until now a handler may raise, and then no `__exit__` would follow
        if self._is_exclusive:
            try:
                self._lock.acquire()
            except BaseException:  # Ctrl-C has lost patience with another thread's turn
                uninterrupted.__exit__()
                raise

    def __exit__(self, *error: object) -> None:
        if self._is_exclusive:
            self._lock.release()
        if threading.get_ident() != _signals.main_thread or not _signals.depth:
            return
        try:
            _signals.depth -= 1
            for number in () if _signals.depth else _signals.held:
                if _signal.getsignal(number) is _signals.stand_in:  # else the block has set its own
                    _sigaction(number, None, _action)
                    _signal.signal(number, _signals.handlers[number])
                    _sigaction(number, _action, None)
        finally:
            if _signals.waiting and not _signals.depth:
                _signals.deliver()


uninterrupted = Turn(exclusive=False)
