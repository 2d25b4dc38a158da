"""Finds the rule that a command line names."""

from __future__ import annotations

import importlib
import os
import runpy
import sys

from stepfuse import rules
from stepfuse.cli.arguments import UsageError
from stepfuse.lang.rule import Rule


def folded(name: str) -> str:
    """A name without its case and separators, so that `PowerSign` is `power_sign`."""
    return name.lower().replace("_", "").replace("-", "")


def _users_rule(text: str) -> Rule:
    place, _, name = text.rpartition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # `python -m` looks there, and the installed script should agree
    try:
        names = runpy.run_path(place) if place.endswith(".py") else vars(importlib.import_module(place))
    except Exception as error:  # the user's module may raise anything
        raise UsageError(f"{place!r} cannot be imported: {type(error).__name__}: {error}") from None
    if not isinstance(names.get(name), Rule):
        found = ", ".join(key for key, value in names.items() if isinstance(value, Rule))
        remedy = f"Its rules are: {found}." if found else "Decorate the function with @sf.rule."
        raise UsageError(f"{place!r} has no rule named {name!r}. {remedy}")
    return names[name]


def find_rule(text: str) -> Rule:
    """A built-in rule by its name, or a user's by `module:name` or `file.py:name`."""
    if ":" in text:
        return _users_rule(text)
    for name in rules.__all__:
        if folded(name) == folded(text):
            return getattr(rules, name)
    raise UsageError(f"{text!r} is not a rule. Give module:name, or one of: {', '.join(rules.__all__)}.")
