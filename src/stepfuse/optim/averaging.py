"""Uses the weight average that `ema_decay` keeps."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch

from stepfuse.bridge.tensors import shards
from stepfuse.optim.groups import GroupedOptimizer

Averages = dict[torch.Tensor, torch.Tensor]


def averages(optimizer: GroupedOptimizer) -> Averages:
    """Each parameter's average. One that has never been updated is its own average, and is left out."""
    if not any(group.storage.ema for group in optimizer._groups()):
        raise RuntimeError(
            "This optimizer has ema_decay=None, so it keeps no average. Pass ema_decay=0.999, say."
        )
    return {param: state["sf_ema"] for param, state in optimizer.state.items() if "sf_ema" in state}


@contextlib.contextmanager
def swapped(replacements: Averages) -> Iterator[None]:
    """Holds other values in the parameters for a while. The weights wait beside the averages."""
    weights = {param: param.detach().to(value.device, copy=True) for param, value in replacements.items()}
    try:
        _assign(replacements)
        yield
    finally:
        _assign(weights)


@torch.no_grad()
def _assign(values: Averages) -> None:
    for param, value in values.items():
        param.copy_(value)
    shards.drop_gathered_copies(values)


def export(replacements: Averages, model: torch.nn.Module) -> dict[str, Any]:
    """The model's state, with replacements in the parameters' own types. Tied weights stay tied."""
    state = model.state_dict(keep_vars=True)
    copies: dict[int, torch.Tensor] = {}
    for name, value in state.items():
        if not isinstance(value, torch.Tensor):
            state[name] = copy.deepcopy(value)
            continue
        if id(value) not in copies:
            copies[id(value)] = (
                replacements.get(value, value).detach().to(value.device, value.dtype, copy=True)
            )
        state[name] = copies[id(value)]
    return state
