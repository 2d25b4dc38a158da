"""Reads MindSpore's `params`: groups, their order, and the forms that a rate or a decay may take."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from stepfuse.compat.base import Named, named
from stepfuse.compat.mindspore.arguments import NON_NEGATIVE, flag, is_number, number
from stepfuse.compat.mindspore.schedules import LearningRateSchedule
from stepfuse.step.keywords import PER_GROUP

_KEYS = ("params", "lr", "weight_decay", "grad_centralization", *PER_GROUP)


class RateList(LearningRateSchedule):
    """One given rate for each step."""

    def __init__(self, rates: list[float]) -> None:
        self.rates = rates

    def construct(self, global_step: int) -> float:
        if global_step >= len(self.rates):
            raise RuntimeError(
                f"The list of learning rates has {len(self.rates)} entries, and this is step "
                f"{global_step + 1}. Give a rate for every step, or a schedule."
            )
        return self.rates[global_step]


def rate(name: str, value: Any) -> float | torch.Tensor | LearningRateSchedule:
    """A checked rate. A 0-d tensor is kept, so that it is read at every step."""
    if isinstance(value, LearningRateSchedule):
        return value
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
        if value.ndim > 1:
            raise ValueError(f"{name} has shape {tuple(value.shape)}. Give one rate, or one for each step.")
        checked = rate(name, value.tolist())
        return value if isinstance(value, torch.Tensor) and value.ndim == 0 else checked
    if is_number(value):
        return number(name, value, NON_NEGATIVE)
    if isinstance(value, (str, bytes, Mapping, set)) or not isinstance(value, Iterable):
        raise TypeError(
            f"{name}={value!r} is a {type(value).__name__}. Give a number, a tensor, a list with a rate for "
            "each step, or a LearningRateSchedule."
        )
    items = [item.tolist() if hasattr(item, "tolist") else item for item in value]
    if not items:
        raise ValueError(f"{name} is empty. Give a rate for each step.")
    return RateList([number(f"{name}[{index}]", item, NON_NEGATIVE) for index, item in enumerate(items)])


def decay(value: Any) -> float | LearningRateSchedule:
    """A checked weight decay."""
    return value if isinstance(value, LearningRateSchedule) else number("weight_decay", value, NON_NEGATIVE)


def require_equal_lengths(rates: Iterable[Any]) -> None:
    lengths = sorted({len(item.rates) for item in rates if isinstance(item, RateList)})
    if len(lengths) > 1:
        raise ValueError(f"The lists of learning rates have lengths {lengths}. Make them equally long.")


def members(params: Any, label: str) -> list[Named]:
    """Some parameters, of which there must be at least one."""
    found = [] if params is None else named(params, label)
    if not found:
        raise ValueError(f"{label} is empty or None. Give at least one parameter.")
    for index, (_, param) in enumerate(found):
        if not (isinstance(param, torch.nn.Parameter) or param.requires_grad):
            raise TypeError(f"{label}[{index}] is a plain tensor. Wrap it in torch.nn.Parameter.")
    return found


def settings(group: Any) -> dict[str, Any]:
    """A group's checked keys, other than `params`."""
    if not isinstance(group, Mapping):
        raise TypeError(f"A group is a {type(group).__name__}. Give a dict, with 'params' among its keys.")
    for key in (key for key in group if key not in _KEYS):
        raise KeyError(f"A group has the unknown key {key!r}. Use {_KEYS}, or 'order_params' alone.")
    if "params" not in group:
        raise KeyError(f"A group has the keys {list(group)} but no 'params'. List its parameters.")
    found = {key: value for key, value in group.items() if key != "params"}
    if "lr" in group:
        found["lr"] = rate("lr", group["lr"])
    if "weight_decay" in group:
        found["weight_decay"] = decay(group["weight_decay"])
    flag("grad_centralization", group.get("grad_centralization", False))
    return found


def separate(params: Any) -> tuple[list[Any], list[torch.Tensor], bool]:
    """The groups, the parameters that `order_params` lists, and whether the caller gave groups."""
    if params is None:
        raise ValueError("params is None. Give a list of parameters, or of groups.")
    if isinstance(params, (torch.Tensor, Mapping, set, str)) or not isinstance(params, Iterable):
        raise TypeError(f"params is a {type(params).__name__}. Give a list of parameters, or of groups.")
    items = list(params)
    if not any(isinstance(item, Mapping) for item in items):
        return [{"params": items}], [], False
    groups, order = [], []
    for item in items:
        if not isinstance(item, Mapping):
            raise TypeError(f"params holds a {type(item).__name__} among its dicts. Put it in a group.")
        if "order_params" not in item:
            groups.append(dict(item))
        elif len(item) > 1:
            raise ValueError(f"A group has the keys {list(item)}. Put 'order_params' in a dict of its own.")
        else:
            order = [member.param for member in named(item["order_params"], "order_params")]
    return groups, order, True
