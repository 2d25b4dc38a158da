"""Uses the weight average that `ema_decay` keeps."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

import torch

from stepfuse.bridge.tensors import private, shards
from stepfuse.lang.state import AVERAGE, AVERAGE_COUNT, LIVE_WEIGHTS

if TYPE_CHECKING:
    from stepfuse.optim.core.base import FusedOptimizer

Averages = dict[torch.Tensor, torch.Tensor]


def averages(optimizer: FusedOptimizer) -> Averages:
    """Each parameter's average. One that has never been updated is its own average, and is left out."""
    if not any(group.storage.ema for group in optimizer._groups()):
        raise RuntimeError(
            "This optimizer has ema_decay=None, so it keeps no average. Pass ema_decay=0.999, say."
        )
    if optimizer._origin.is_flattened(optimizer.param_groups):
        raise ValueError(
            "A trainer, such as DeepSpeed, has put flat copies in place of the model's parameters, so the "
            "average is of those. Use FSDP2 (fully_shard), or keep the average outside the optimizer."
        )
    return {param: state[AVERAGE] for param, state in optimizer._held_state().items() if AVERAGE in state}


@contextlib.contextmanager
def swapped(optimizer: FusedOptimizer) -> Iterator[None]:
    """Holds the averages in the parameters for a while. The weights wait beside the averages."""
    replacements = averages(optimizer)
    weights = {param: param.detach().to(value.device, copy=True) for param, value in replacements.items()}
    try:
        _assign(replacements)
        yield
    finally:
        _assign(weights)


@contextlib.contextmanager
def replacing(params: Collection[torch.Tensor]) -> Iterator[None]:
    """A block that gives parameters other values. FSDP must then drop the copies that it has gathered."""
    if any(map(private.is_managed_by_fsdp1, params)):
        private.drop_fsdp1_copies()
    with torch.no_grad():
        yield
    shards.drop_gathered_copies(params)


def swap_in(optimizer: FusedOptimizer) -> None:
    """Puts the averages in the parameters. The weights wait in the state, where checkpoints find them."""
    replacements = averages(optimizer)
    for param, average in replacements.items():
        optimizer.state[param].setdefault(LIVE_WEIGHTS, param.detach().to(average.device, copy=True))
    _assign(replacements)


def live_weights(optimizer: FusedOptimizer) -> Averages:
    """The weights that are waiting in the state."""
    states = optimizer._held_state().items()
    return {param: state[LIVE_WEIGHTS] for param, state in states if state.get(LIVE_WEIGHTS) is not None}


def _holds(param: torch.Tensor, state: dict[str, Any]) -> bool:
    """Whether the parameter still holds its average. A load may have dropped that, and then it must."""
    if AVERAGE not in state:
        return True
    own, average = shards.local(param), shards.local(state[AVERAGE])
    return torch.equal(own, average.to(own.device, own.dtype))


def swap_out(optimizer: FusedOptimizer) -> None:
    weights = live_weights(optimizer)
    _assign({param: live for param, live in weights.items() if _holds(param, optimizer.state[param])})
    for param in weights:
        del optimizer.state[param][LIVE_WEIGHTS]


def reset(optimizer: FusedOptimizer) -> None:
    """Makes each average its parameter's present value, and starts its warm-up again."""
    with torch.no_grad():
        for param, average in averages(optimizer).items():
            average.copy_(param)
            optimizer.state[param].pop(LIVE_WEIGHTS, None)
            if AVERAGE_COUNT in optimizer.state[param]:
                optimizer.state[param][AVERAGE_COUNT].zero_()


def _assign(values: Averages) -> None:
    with replacing(values):
        for param, value in values.items():
            param.copy_(value)


def _require_model(optimizer: FusedOptimizer, model: torch.nn.Module, state: dict[str, Any]) -> None:
    """Refuses a model whose live weights would pass for its average."""
    held = {id(param) for _, param in optimizer._members()}
    saved = set(map(id, state.values()))
    own = dict(model.named_parameters())
    if held.isdisjoint(saved) or any(map(private.is_managed_by_fsdp1, own.values())):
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
