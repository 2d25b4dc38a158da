"""Checks on what the user typed."""

from __future__ import annotations

import argparse

from stepfuse import backends
from stepfuse.backends.llvm import jit


class UsageError(ValueError):
    """A fault in the command line. It is shown in one line, with exit code 2."""


def positive_int(text: str) -> int:
    """An argparse type for counts."""
    try:
        value = int(text)
    except ValueError:
        value = 0
    if not 0 < value < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count. Give a whole number, 1 or more.")
    return value


def check_environment() -> None:
    """Refuses a bad `STEPFUSE_BACKEND` or `STEPFUSE_CPU` before any work starts."""
    try:
        backends.forced()
        jit.host()
    except ValueError as error:
        raise UsageError(str(error)) from None
