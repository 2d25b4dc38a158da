"""The one way in which other weights are put in the parameters, and the live ones back."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from stepfuse.bridge.tensors import private, private_sharded, shards
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.integrations.fsdp import GatheredCopies
from stepfuse.lang.state import AVERAGE, AVERAGE_COUNT, EVALUATION_CHECKSUM, LIVE_WEIGHTS, TRAINING_WEIGHTS
from stepfuse.step.checkpoints import evaluation_weights
from stepfuse.step.request import TracedGroup

if TYPE_CHECKING:
    from stepfuse.optim.core.base import FusedOptimizer

# Weights to put in a parameter, after the key of its state under which the live ones wait meanwhile.
Shown = tuple[str, Tensor]


class _Member(NamedTuple):
    position: int
    traced: TracedGroup
    param: Tensor
    state: dict[str, Any]
    is_evaluating: bool


def _checksum(param: Tensor) -> int | None:
    """It is the same on any device. FSDP1's parameters have none, since it changes their memory itself."""
    if private_sharded.is_managed_by_fsdp1(param):
        return None
    bits = shards.local(param).detach().contiguous().view(-1).view(torch.int16)
    return int(sum(piece.sum(dtype=torch.int32) for piece in bits.split(1 << 22)))


class _Mark:
    """Tells whether a parameter has been written. Only its values show a write through `.data`."""

    def __init__(self, param: Tensor) -> None:
        self._version, self._dtype, self._sum = private.version(param), param.dtype, _checksum(param)

    def differs(self, param: Tensor) -> bool:
        is_converted = param.dtype != self._dtype
        return private.version(param) != self._version or not (is_converted or _checksum(param) == self._sum)


def _waiting(state: dict[str, Any]) -> Tensor | None:
    """A parameter's live weights, if it holds others."""
    return state.get(TRAINING_WEIGHTS, state.get(LIVE_WEIGHTS))


def _drop_waiting(state: dict[str, Any]) -> None:
    for name in (LIVE_WEIGHTS, TRAINING_WEIGHTS, EVALUATION_CHECKSUM):
        state.pop(name, None)


class Swap:
    """Which weights an optimizer's parameters hold.

    There are two switches, and the order in which they are set does not matter. A parameter holds its average
    if that is on, or else the rule's evaluation weights in evaluation mode, or else its live weights. The
    live ones wait in the state, where checkpoints find them. The second switch is each group's
    `"train_mode"`.

    Attributes:
        holds_average: The first switch.
        is_whole: Whether every parameter is known to follow the switches.
    """

    def __init__(self, optimizer: FusedOptimizer) -> None:
        self._optimizer: Any = optimizer  # a weak proxy
        self.has_modes = optimizer._rule._evaluation is not None
        self._gathered = GatheredCopies()
        self.holds_average, self.is_whole = False, True
        self._marks: list[tuple[Tensor, _Mark]] = []  # of the parameters, as the last swap left them

    @property
    def has_average(self) -> bool:
        optimizer = self._optimizer
        return any(optimizer._keywords_of(group).storage.ema for group in optimizer.param_groups)

    def watch_shards(self) -> None:
        if self.has_modes or self.has_average:
            self._gathered.watch(param for group in self._optimizer.param_groups for param in group["params"])

    def averages(self) -> dict[Tensor, Tensor]:
        """Each parameter's average. One that has never been updated is its own average, and is left out."""
        optimizer = self._optimizer
        if not self.has_average:
            raise RuntimeError(
                "This optimizer has ema_decay=None, so it keeps no average. Pass ema_decay=0.999, say."
            )
        if optimizer._origin.is_flattened(optimizer.param_groups):
            raise ValueError(
                "A trainer, such as DeepSpeed, has put flat copies in place of the model's parameters, so "
                "the average is of those. Use FSDP2 (fully_shard), or keep the average outside the optimizer."
            )
        return {param: state[AVERAGE] for param, state in optimizer._held_state().items() if AVERAGE in state}

    def reset_average(self) -> None:
        """Makes each average its parameter's present value, and starts its warm-up again."""
        self._optimizer._require_between_steps("reset_average()")
        for param, average in self.averages().items():
            average.copy_(param.detach())
            self._optimizer.state[param].setdefault(AVERAGE_COUNT, torch.zeros(())).zero_()
        if self.holds_average:
            self.adopt()

    def _modes(self) -> list[bool]:
        """For each group, whether it is in evaluation mode."""
        return [self.has_modes and not group["train_mode"] for group in self._optimizer.param_groups]

    def _members(self) -> Iterator[_Member]:
        optimizer = self._optimizer
        modes = [mode for mode, group in zip(self._modes(), optimizer.param_groups) for _ in group["params"]]
        for position, (traced, param) in enumerate(optimizer._members()):
            if state := optimizer.state.get(param):
                yield _Member(position, traced, param, state, modes[position])

    def require_live(self, action: str) -> None:
        if self.holds_average or not self.is_whole:
            raise RuntimeError(
                f"{action} needs the live weights, but the model holds others, as it does inside `with "
                "optimizer.averaged():`, and as a trainer's callback leaves and saves it. Leave the block, "
                "use that callback here too, or call optimizer.swap_out_average() before the forward pass."
            )

    def is_written(self) -> bool:
        """Whether a parameter has been written since other weights were put in it."""
        return any(mark.differs(param) for param, mark in self._marks)

    def require_unwritten(self) -> None:
        if self.is_written():
            method = "swap_out_average" if self.holds_average else "train"
            raise RuntimeError(
                "The model's weights were written while the live ones waited in the optimizer, so it must be "
                f"told which to keep. Call optimizer.{method}(keep='model') if you have loaded weights, or "
                f"optimizer.{method}(keep='live') to undo the change."
            )

    @private.untraced
    def show(self, average: bool | None = None, evaluation: bool | None = None, keep: Any = None) -> None:
        """Sets the switches that are given. `keep` says which weights are live if the model was written."""
        if keep not in (None, "live", "model"):
            raise ValueError(f"keep={keep!r} is not supported. Give None, 'live' or 'model'.")
        with self._optimizer._updater.turn:
            modes = self._modes()
            average = self.holds_average if average is None else average
            evaluation = self.has_modes and (any(modes) if evaluation is None else evaluation)
            if keep == "model":
                self.adopt()
            if self.is_whole and average == self.holds_average and set(modes) == {evaluation}:
                return
            self._optimizer._require_between_steps("A swap of weights")
            if average and not self.holds_average:
                self.averages()  # which refuses if there are none
            if keep is None:
                self.require_unwritten()
            with torch.inference_mode(False), torch.no_grad():  # what waits must stay an ordinary tensor
                self._write(average, evaluation)

    def _write(self, average: bool, evaluation: bool) -> None:
        """If this raises halfway, every live weight is in its parameter or waiting, and it can run again."""
        members, restored = list(self._members()), []
        self._gathered.drop(member.param for member in members)
        for member in members:
            is_lost = member.is_evaluating and _waiting(member.state) is None and not self._recover(member)
            if is_lost and "step" in member.state:
                raise RuntimeError(
                    "The checkpoint was saved in evaluation mode, and its training weights have not been "
                    "loaded. Load all of it, or save after optimizer.train()."
                )
        self.is_whole, self._marks = False, []
        for member in members:
            param, live = member.param, _waiting(member.state)
            if live is not None:
                param.copy_(live)
            if (shown := self._shown(member, average, evaluation)) is None:
                restored.append(member.state)
                continue
            live = self._copy(param) if live is None else live
            _drop_waiting(member.state)
            member.state[shown[0]] = live
            param.copy_(shown[1])
        for state in restored:
            _drop_waiting(state)
        for group in (*self._optimizer.param_groups, self._optimizer.defaults) if self.has_modes else ():
            group["train_mode"] = not evaluation
        TORCH.mark_written([member.param for member in members])
        self._finish(average)

    def _finish(self, holds_average: bool) -> None:
        self.holds_average, self.is_whole = holds_average, True
        states = self._optimizer._held_state().items()
        self._marks = [(param, _Mark(param)) for param, state in states if _waiting(state) is not None]

    def _copy(self, weights: Tensor) -> Tensor:
        return weights.detach().to("cpu" if self._optimizer.offload else weights.device, copy=True)

    def _shown(self, member: _Member, average: bool, evaluation: bool) -> Shown | None:
        """What a parameter that has its live weights is to hold instead."""
        position, traced, param, state, _ = member
        if average and AVERAGE in state:
            return LIVE_WEIGHTS, state[AVERAGE]
        offload = self._optimizer._keywords.step_options.offload
        weights = evaluation_weights(TORCH, traced, param, position, state, offload) if evaluation else None
        return None if weights is None else (TRAINING_WEIGHTS, weights)

    def _recover(self, member: _Member) -> bool:
        """Works out the live weights from the evaluation weights in a parameter, if the rule can."""
        live = self._optimizer._live_weights_for(member.param, member.state, member.traced.group.hypers)
        if live is not None:
            member.state[TRAINING_WEIGHTS] = self._copy(live)
        return live is not None

    def adopt(self) -> None:
        """Makes training go on from what the model holds. In evaluation mode those are evaluation weights."""
        with self._optimizer._updater.turn, torch.inference_mode(False), torch.no_grad():
            for member in self._members():
                _drop_waiting(member.state)
                if member.is_evaluating and not self._recover(member):
                    member.state[TRAINING_WEIGHTS] = self._copy(member.param)
            self._finish(holds_average=False)

    def preview(self) -> dict[Tensor, Shown]:
        """What both switches would put in the parameters that hold their live weights. It changes nothing."""
        with self._optimizer._updater.turn:
            live = [member for member in self._members() if _waiting(member.state) is None]
            return {own.param: shown for own in live if (shown := self._shown(own, True, self.has_modes))}

    def give_back(self, incoming: dict[Tensor, dict[str, Any]]) -> None:
        """Restores the live weights that a load would drop, unless the model has been loaded already."""
        for param, mark in self._marks:
            live = _waiting(self._optimizer.state.get(param, {}))
            if live is not None and _waiting(incoming.get(param, {})) is None and not mark.differs(param):
                self._gathered.drop([param])
                param.detach().copy_(live)
                TORCH.mark_written([param])

    def follow_state(self) -> None:
        """Takes the switches from state that has been loaded, and with it the model is taken to be loaded."""
        states = self._optimizer._held_state().values()
        self.holds_average = any(state.get(LIVE_WEIGHTS) is not None for state in states)
        self.is_whole, self._marks = all(_waiting(state) is None for state in states), []
        self.watch_shards()
