"""The one way in which other weights are put in the parameters, and the live ones back."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from stepfuse.bridge.tensors import private
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.integrations.fsdp import GatheredCopies
from stepfuse.lang.state import AVERAGE, EVALUATION_CHECKSUM, LIVE_WEIGHTS, TRAINING_WEIGHTS
from stepfuse.optim.weights import averaging
from stepfuse.step.checkpoints import evaluation_weights
from stepfuse.step.request import TracedGroup

if TYPE_CHECKING:
    from stepfuse.optim.core.base import FusedOptimizer


class Shown(NamedTuple):
    """Weights to put in a parameter, and the key of its state under which the live ones wait meanwhile."""

    key: str
    weights: Tensor


class _Member(NamedTuple):
    position: int
    traced: TracedGroup
    param: Tensor
    state: dict[str, Any]
    is_evaluating: bool


def waiting(state: dict[str, Any]) -> Tensor | None:
    """A parameter's live weights, if it holds others."""
    return state.get(TRAINING_WEIGHTS, state.get(LIVE_WEIGHTS))


def _set_waiting(state: dict[str, Any], key: str | None = None, live: Tensor | None = None) -> None:
    for name in (LIVE_WEIGHTS, TRAINING_WEIGHTS, EVALUATION_CHECKSUM):
        state.pop(name, None)
    if key is not None:
        state[key] = live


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
        self._optimizer = optimizer  # a weak proxy
        self.has_modes = optimizer._rule._evaluation is not None
        self.gathered = GatheredCopies()
        self.holds_average, self.is_whole = False, True
        self._versions: list[tuple[Tensor, object]] = []  # of the parameters, as the last swap left them

    @property
    def has_average(self) -> bool:
        return any(group.storage.ema for group in self._optimizer._groups())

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
        """Whether a parameter has been written in place since other weights were put in it."""
        return any(private.version(param) != version for param, version in self._versions)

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
                averaging.require_average(self._optimizer)
            if keep is None:
                self.require_unwritten()
            with torch.inference_mode(False), torch.no_grad():  # what waits must stay an ordinary tensor
                self._write(average, evaluation)

    def _write(self, average: bool, evaluation: bool) -> None:
        """If this raises halfway, every live weight is in its parameter or waiting, and it can run again."""
        members, keys = list(self._members()), []
        self.gathered.drop(member.param for member in members)
        for member in members:
            if member.is_evaluating and waiting(member.state) is None:
                self._recover(member)
        self.is_whole, self._versions = False, []
        for member in members:
            param, live = member.param, waiting(member.state)
            if live is not None:
                param.copy_(live)
            shown = self._shown(member, average, evaluation)
            if shown is not None:
                _set_waiting(member.state, shown.key, self._copy(param) if live is None else live)
                param.copy_(shown.weights)
            keys.append(shown and shown.key)
        for member, key in zip(members, keys):
            if key is None:
                _set_waiting(member.state)
        for group in (*self._optimizer.param_groups, self._optimizer.defaults) if self.has_modes else ():
            group["train_mode"] = not evaluation
        TORCH.mark_written([member.param for member in members])
        self.holds_average, self.is_whole = average, True
        self._note_versions()

    def _note_versions(self) -> None:
        states = self._optimizer._held_state().items()
        self._versions = [(p, private.version(p)) for p, state in states if waiting(state) is not None]

    def _copy(self, weights: Tensor) -> Tensor:
        return weights.detach().to("cpu" if self._optimizer.offload else weights.device, copy=True)

    def _shown(self, member: _Member, average: bool, evaluation: bool) -> Shown | None:
        """What a parameter that has its live weights is to hold instead."""
        position, traced, param, state, _ = member
        if average and AVERAGE in state:
            return Shown(LIVE_WEIGHTS, state[AVERAGE])
        offload = self._optimizer._keywords.step_options.offload
        weights = evaluation_weights(TORCH, traced, param, position, state, offload) if evaluation else None
        return None if weights is None else Shown(TRAINING_WEIGHTS, weights)

    def _recover(self, member: _Member) -> None:
        """Finds the live weights that a checkpoint from evaluation mode has left out."""
        live = self._optimizer._live_weights_for(member.param, member.state, member.traced.group.hypers)
        if live is not None:
            _set_waiting(member.state, TRAINING_WEIGHTS, self._copy(live))
        elif "step" in member.state:
            raise RuntimeError(
                "The checkpoint was saved in evaluation mode, and its training weights have not been loaded. "
                "Load all of it, or save after optimizer.train()."
            )

    def adopt(self) -> None:
        """Makes training go on from what the model holds. In evaluation mode those are evaluation weights."""
        with self._optimizer._updater.turn, torch.inference_mode(False), torch.no_grad():
            for _, traced, param, state, is_evaluating in self._members():
                _set_waiting(state)
                if is_evaluating:
                    live = self._optimizer._live_weights_for(param, state, traced.group.hypers)
                    _set_waiting(state, TRAINING_WEIGHTS, self._copy(param if live is None else live))
            self.holds_average, self.is_whole = False, True
            self._note_versions()

    def preview(self) -> dict[Tensor, Shown]:
        """What both switches would put in the parameters that hold their live weights. It changes nothing."""
        found = {}
        with self._optimizer._updater.turn:
            for member in self._members():
                if waiting(member.state) is None and (shown := self._shown(member, True, self.has_modes)):
                    found[member.param] = shown
        return found

    def give_back(self, incoming: dict[Tensor, dict[str, Any]]) -> None:
        """Restores the live weights that a load would drop, unless the model has been loaded already."""
        for param, version in self._versions:
            live = waiting(self._optimizer.state.get(param, {}))
            is_dropped = waiting(incoming.get(param, {})) is None
            if live is not None and is_dropped and private.version(param) == version:
                self.gathered.drop([param])
                param.detach().copy_(live)
                TORCH.mark_written([param])

    def follow_state(self) -> None:
        """Takes the switches from state that has been loaded, and with it the model is taken to be loaded."""
        states = self._optimizer._held_state().values()
        self.holds_average = any(state.get(LIVE_WEIGHTS) is not None for state in states)
        self.is_whole, self._versions = all(waiting(state) is None for state in states), []
