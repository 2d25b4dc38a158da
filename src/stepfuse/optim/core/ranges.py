"""Checks an optimizer's arguments. Messages begin as torch's do, so code that matches on them still works."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import torch

from stepfuse.lang.rule import Rule
from stepfuse.optim.core import graph
from stepfuse.step.keywords import NAMES


class Range(NamedTuple):
    """An interval, with `ends` such as "[)" to say which bounds it includes."""

    low: float = 0.0
    high: float = math.inf
    ends: str = "[]"
    complaint: str = "Invalid {name} value"

    def holds(self, value: float) -> bool:
        above = self.low <= value if self.ends[0] == "[" else self.low < value
        return above and (value <= self.high if self.ends[1] == "]" else value < self.high)

    def __str__(self) -> str:
        return f"{self.ends[0]}{self.low:g}, {self.high:g}{self.ends[1]}"


# A hyper-parameter that is a tuple has a range for each of its items.
Ranges = Mapping[str, Range | list[Range]]

ANY = Range(-math.inf)
RATE = Range(complaint="Invalid learning rate")
EPSILON = Range(complaint="Invalid epsilon value")
BETAS = [Range(0, 1, "[)", f"Invalid beta parameter at index {index}") for index in range(2)]
COMMON: Ranges = {"lr": RATE, "eps": EPSILON, "weight_decay": Range(), "momentum": Range(), "betas": BETAS}

# torch's choices between implementations. There is one implementation here, so most change nothing.
_TORCH_FLAGS = ("foreach", "fused", "capturable", "differentiable")


def _number(name: str, value: Any) -> float:
    if isinstance(value, torch.Tensor) or (hasattr(value, "shape") and hasattr(value, "item")):
        if math.prod(value.shape) != 1:
            raise ValueError(
                f"Tensor {name} must be 1-element, but has shape {tuple(value.shape)}. Give one number."
            )
        value = value.item()
    if not isinstance(value, Real):
        raise TypeError(f"{name}={value!r} is not a number. Give a float, or a tensor of one element.")
    return float(value)


def check(values: Mapping[str, Any], ranges: Ranges, types_only: bool = False) -> None:
    """Checks those values that have a range."""
    for name in (name for name in values if name in ranges):
        value, allowed = values[name], ranges[name]
        if isinstance(allowed, Range):
            items = [(name, value, allowed)]
        elif hasattr(value, "__len__") and len(value) == len(allowed):
            items = [(f"{name}[{index}]", value[index], part) for index, part in enumerate(allowed)]
        else:
            raise ValueError(
                f"{name}={value!r} has the wrong length. Give a tuple of {len(allowed)} numbers."
            )
        for label, item, part in items:
            if not part.holds(_number(label, item)) and not types_only:
                complaint = part.complaint.format(name=name, whole=value)
                shown = complaint if "{whole" in part.complaint else f"{complaint}: {item}"
                raise ValueError(f"{shown}. Give {label} a value in {part}.")


def check_group(group: dict[str, Any], ranges: Ranges) -> None:
    """Checks only the types of a group's own values, since torch lets them have any size."""
    check(group, ranges, types_only=True)
    for name in ranges.keys() & group.keys():
        if isinstance(ranges[name], list) and hasattr(group[name], "shape"):
            group[name] = tuple(group[name])  # such as an array of two betas


def checked_defaults(
    owner: str, rule: Rule, ranges: Ranges, named: Mapping[str, Any], others: Mapping[str, Any]
) -> dict[str, Any]:
    """A constructor's named arguments, and the others, which must be the rule's or torch's flags."""
    for name, value in others.items():
        if name not in _TORCH_FLAGS and name not in rule._defaults:
            known = ", ".join(dict.fromkeys([*named, *NAMES]))
            raise TypeError(f"{owner} has no argument {name!r} (given {value!r}). It takes: {known}.")
    values = {**named, **others}
    check(values, ranges)
    if values.get("fused") and values.get("differentiable"):
        raise RuntimeError("`fused` does not support `differentiable`. Drop one of them.")
    if values.get("fused") and values.get("foreach"):
        raise RuntimeError("`fused` and `foreach` cannot be `True` together. Neither is needed here.")
    return values


def checked_input(optimizer: Any, name: str, values: Any) -> dict[int, Any]:
    """One of the arguments of `feed`, by the parameters' ids."""
    params, inputs = graph.parameters(optimizer), list(optimizer._rule._inputs)
    if name not in inputs:
        raise TypeError(
            f"{type(optimizer).__name__} has no input {name!r}. Its rule takes {inputs}; see "
            "@sf.rule(inputs=...)."
        )
    if not isinstance(values, Mapping):
        values = [] if isinstance(values, torch.Tensor) else list(values)
        if len(values) != len(params):
            raise ValueError(
                f"{name} must list a tensor, or None, for each of the {len(params)} parameters. Or give a "
                "mapping from parameters to tensors."
            )
        values = dict(zip(params, values))
    if not set(map(id, values)) <= set(map(id, params)):
        raise ValueError(f"{name} has a key that is none of this optimizer's parameters. Use those.")
    return {id(param): value for param, value in values.items()}
