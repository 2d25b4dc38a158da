"""Lets the language's functions compute on real arrays, while a rule is run as ordinary Python."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from stepfuse.lang.expr import tracing

Function = TypeVar("Function", bound=Callable[..., Any])

# While a rule is being debugged, the object whose methods stand in for the functions of the same names.
plain_functions: ContextVar[Any] = ContextVar("plain_functions", default=None)
# Every step looks, and `os.environ.get` takes a microsecond to find nothing.
_ENVIRONMENT, _VARIABLE = vars(os.environ)["_data"], os.environ.encodekey("STEPFUSE_DEBUG")


def is_debugging() -> bool:
    """Whether `STEPFUSE_DEBUG` asks for rules to run as ordinary Python."""
    if _VARIABLE not in _ENVIRONMENT:
        return False
    setting = os.environ.get("STEPFUSE_DEBUG", "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"STEPFUSE_DEBUG={setting!r} is not a flag. Give 1 or 0.")
    return setting == "1"


def has_plain_form(function: Function) -> Function:
    """Hands a function's calls to `plain_functions`, while there are any."""

    @functools.wraps(function)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        plain = plain_functions.get()
        if plain is None or tracing.get(None) is not None:
            return function(*args, **kwargs)
        return getattr(plain, function.__name__)(*args, **kwargs)

    return dispatch  # type: ignore[return-value]
