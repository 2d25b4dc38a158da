"""Checks that the operators add to those of any kernel, which would also take flags, None and tuples."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from numbers import Real
from typing import Any

from stepfuse.kernels import is_array


def scalar(name: str, value: Any) -> Any:
    """The value, if it is a number or an array. The kernel checks that an array has one element."""
    if isinstance(value, Real):
        return float(value)
    if not hasattr(value, "shape"):
        raise TypeError(f"{name}={value!r} is not a number. Give a number, or an array of one element.")
    return value


def scalars(**values: Any) -> dict[str, Any]:
    return {name: scalar(name, value) for name, value in values.items()}


def listed(name: str, values: Any, count: int | None = None) -> list[Any]:
    """A list with an item for each tensor."""
    if is_array(values) or isinstance(values, (str, Mapping, Set)) or not isinstance(values, Iterable):
        raise TypeError(f"{name} is a {type(values).__name__}. Give a list, even for one tensor.")
    values = list(values)
    if count is not None and len(values) != count:
        raise ValueError(f"{name} has {len(values)} entries for {count} params. Give one for each.")
    return values


def per_tensor(name: str, values: Any, count: int) -> list[Any]:
    """A scalar for each tensor, from a list, a vector, or one scalar for all."""
    if is_array(values) and len(values.shape) == 1 and values.shape[0] != 1:
        values = [values[index] for index in range(values.shape[0])]
    if not isinstance(values, (list, tuple)):
        return [scalar(name, values)] * count
    return [scalar(f"{name}[{index}]", value) for index, value in enumerate(listed(name, values, count))]
