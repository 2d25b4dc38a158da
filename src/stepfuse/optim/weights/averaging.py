"""Uses the weight average that `ema_decay` keeps."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import torch

from stepfuse.bridge.tensors import private_sharded
from stepfuse.lang.state import AVERAGE, AVERAGE_COUNT

if TYPE_CHECKING:
    from stepfuse.optim.core.base import FusedOptimizer

Averages = dict[torch.Tensor, torch.Tensor]


def require_average(optimizer: FusedOptimizer) -> None:
    """Refuses an optimizer that keeps no average of the model's weights."""
    if not any(group.storage.ema for group in optimizer._groups()):
        raise RuntimeError(
            "This optimizer has ema_decay=None, so it keeps no average. Pass ema_decay=0.999, say."
        )
    if optimizer._origin.is_flattened(optimizer.param_groups):
        raise ValueError(
            "A trainer, such as DeepSpeed, has put flat copies in place of the model's parameters, so the "
            "average is of those. Use FSDP2 (fully_shard), or keep the average outside the optimizer."
        )


def averages(optimizer: FusedOptimizer) -> Averages:
    """Each parameter's average. One that has never been updated is its own average, and is left out."""
    require_average(optimizer)
    return {param: state[AVERAGE] for param, state in optimizer._held_state().items() if AVERAGE in state}


def reset(optimizer: FusedOptimizer) -> None:
    """Makes each average its parameter's present value, and starts its warm-up again."""
    for param, average in averages(optimizer).items():
        average.copy_(param.detach())
        optimizer.state[param].setdefault(AVERAGE_COUNT, torch.zeros(())).zero_()


def _require_model(optimizer: FusedOptimizer, model: torch.nn.Module, state: dict[str, Any]) -> None:
    """Refuses a model whose live weights would pass for its average."""
    held = {id(param) for _, param in optimizer._members()}
    saved = set(map(id, state.values()))
    own = dict(model.named_parameters())
    if held.isdisjoint(saved) or any(map(private_sharded.is_managed_by_fsdp1, own.values())):
        raise ValueError(
            f"The optimizer does not hold the tensors in the state_dict() of this {type(model).__name__}, so "
            "it has nothing in their place. Give the model that it trains. Under FSDP1, call "
            "model.state_dict() inside `with optimizer.averaged():`, and copy the result there."
        )
    if optimizer.norm_group is None:
        return
    for name, param in own.items():
        if param.requires_grad and id(param) not in held:
            raise ValueError(
                f"The state of {name!r} is on another rank of norm_group. Load the whole optimizer's "
                "state_dict() into a plain optimizer, and ask that one."
            )


def export(
    optimizer: FusedOptimizer, model: torch.nn.Module, replacements: Averages, keep_dtypes: bool
) -> dict[str, Any]:
    """A copy of the model's state, with other values for some parameters. Tied weights stay tied."""
    state = model.state_dict(keep_vars=True)
    _require_model(optimizer, model, state)
    copies: dict[int, torch.Tensor] = {}
    for name, value in state.items():
        if not isinstance(value, torch.Tensor):
            state[name] = copy.deepcopy(value)
            continue
        if id(value) not in copies:
            new = replacements.get(value, value).detach()
            copies[id(value)] = new.to(value.device, value.dtype if keep_dtypes else new.dtype, copy=True)
        state[name] = copies[id(value)]
    return state
