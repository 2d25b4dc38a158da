"""MindSpore's checks on arguments, with its error types."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from stepfuse.optim.core.ranges import Range

POSITIVE = Range(ends="()")
NON_NEGATIVE = Range(ends="[)")
FRACTION = Range(0, 1, "()")


def _within(name: str, value: Any, allowed: Range) -> None:
    if not allowed.holds(value):
        raise ValueError(f"{name}={value!r} is out of range. Give a value in {allowed}.")


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def number(name: str, value: Any, allowed: Range) -> float:
    """An int or a float, as a float."""
    if not is_number(value):
        raise TypeError(f"{name}={value!r} is a {type(value).__name__}. Give a float or an int.")
    _within(name, value, allowed)
    return float(value)


def strict_float(name: str, value: Any, allowed: Range) -> float:
    """A float, where MindSpore refuses even an int."""
    if not isinstance(value, float):
        raise TypeError(f"{name}={value!r} is a {type(value).__name__}. Give a float, as MindSpore requires.")
    return number(name, value, allowed)


def count(name: str, value: Any) -> int:
    """A number of steps."""
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name}={value!r} is a {type(value).__name__}. Give an int.")
    _within(name, value, POSITIVE)
    return value


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name}={value!r} is a {type(value).__name__}. Give True or False.")
    return value


def moment_settings(beta1: Any, beta2: Any, eps: Any) -> dict[str, Any]:
    """The group keys of Adam and its relatives."""
    betas = strict_float("beta1", beta1, FRACTION), strict_float("beta2", beta2, FRACTION)
    return {"betas": betas, "eps": strict_float("eps", eps, POSITIVE)}


def one_for_each(name: str, gradients: Any, parameters: int) -> tuple[Any, ...]:
    """The gradients that an optimizer is called with."""
    if isinstance(gradients, (torch.Tensor, Mapping)) or not isinstance(gradients, Iterable):
        raise TypeError(f"{name} is a {type(gradients).__name__}. Give a tuple, even of one.")
    given = tuple(gradients)
    if len(given) != parameters:
        raise ValueError(
            f"{name} has {len(given)} entries for {parameters} parameters. Give one for each of "
            "optimizer.parameters, with None for a parameter to leave out."
        )
    return given
