"""Knows whether this process was forked. OpenMP's pool does not survive a fork, and waiting for it hangs."""

from __future__ import annotations

import os

_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def is_child() -> bool:
    """Whether a fork has happened since stepfuse was imported."""
    return _forked
