"""Moves a trainer's model between its training weights and its evaluation weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from stepfuse.bridge.tensors import private_sharded
from stepfuse.optim.core.base import FusedOptimizer
from stepfuse.optim.saving import checkpoint
from stepfuse.optim.weights.swap import Shown


class _Hook:
    """A module's hook, which does nothing in a copy or a pickle of the module."""

    def __init__(self, method: Callable[..., None] | None = None) -> None:
        self._method = method

    def __call__(self, *args: Any) -> None:
        if self._method is not None:
            self._method(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


class Modes:
    """The evaluation weights are the average if there is one, or else a schedule-free optimizer's own.

    A trainer may save at any moment, and does not always tell its callbacks. So while it trains, the model's
    and the optimizers' `state_dict()` give what they would with the evaluation weights swapped in.

    Attributes:
        averages: Whether some optimizer keeps an average.
    """

    def __init__(self) -> None:
        self._optimizers: list[FusedOptimizer] = []
        self._handles: list[Any] = []
        self._shown: dict[torch.Tensor, Shown] | None = None  # for the present weights, once asked for
        self._is_training = self._has_loaded = self._is_flat = self.averages = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Modes, ()  # it serves one run, in one process

    def begin(self, model: torch.nn.Module, optimizers: Iterable[Any]) -> None:
        """Starts a run, once any checkpoint has been loaded."""
        self._release()
        given = list(map(_unwrapped, optimizers))
        self._optimizers = [own for own in given if isinstance(own, FusedOptimizer)]
        if given and not self._optimizers:
            raise TypeError(
                f"The trainer's optimizers are {[type(own).__name__ for own in given]}, so stepfuse's "
                "callback has nothing to do. Give it one of stepfuse's, or drop the callback."
            )
        for optimizer in self._optimizers:
            optimizer._swap.require_unwritten()
        self.averages = any(own._swap.has_average for own in self._optimizers)
        if not (self.averages or any(own._swap.has_modes for own in self._optimizers)):
            return
        # FSDP1 builds the model's state from flat shards, so there the weights must really be swapped.
        self._is_flat = any(map(private_sharded.is_managed_by_fsdp1, model.parameters()))
        for module in model.modules():
            if list(module.parameters(recurse=False)):
                self._handles.append(module.register_state_dict_post_hook(_Hook(self._save_module)))
                self._handles.append(module.register_load_state_dict_pre_hook(_Hook(self._note_load)))
        for optimizer in self._optimizers:
            self._handles.append(optimizer.register_state_dict_post_hook(self._save_optimizer))
            self._handles.append(optimizer.register_step_post_hook(self._forget))

    def train(self) -> None:
        """Puts the training weights back, bit for bit."""
        self._show(evaluation=False)

    def evaluate(self) -> None:
        self._show(evaluation=True)

    def pause(self) -> None:
        """Ends a batch, after which the trainer may save."""
        if self._is_flat:
            self.evaluate()

    def end(self, has_loaded: bool = False) -> None:
        """Leaves the evaluation weights in the model, or those that the trainer has just loaded."""
        for optimizer in self._optimizers if has_loaded else ():
            optimizer._swap.adopt()
            if optimizer._swap.has_average:
                optimizer.reset_average()
        if not has_loaded:
            self.evaluate()
        self._release()

    def _show(self, evaluation: bool) -> None:
        for swap in (optimizer._swap for optimizer in self._optimizers):
            keep = "model" if self._has_loaded and swap.is_written() else "live"
            swap.show(average=evaluation and swap.has_average, evaluation=evaluation, keep=keep)
        self._is_training, self._has_loaded, self._shown = not evaluation, False, None

    def _release(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._optimizers, self._shown = [], None
        self._is_training = self._has_loaded = self._is_flat = False

    def _forget(self, *_: Any) -> None:
        self._shown = None

    def _note_load(self, *_: Any) -> None:
        self._is_training, self._has_loaded, self._shown = False, True, None

    def _evaluation_weights(self) -> dict[torch.Tensor, Shown]:
        """What `evaluate` would put in the parameters that still hold their training weights."""
        if not self._is_training or self._is_flat:
            return {}
        if self._shown is None:
            self._shown = {p: shown for own in self._optimizers for p, shown in own._swap.preview().items()}
        return self._shown

    def _save_module(self, module: torch.nn.Module, saved: dict[str, Any], prefix: str, _: Any) -> None:
        shown = self._evaluation_weights()
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            if param in shown and saved.get(prefix + name, param) is not param:  # as with `keep_vars`
                saved[prefix + name] = shown[param].weights

    def _save_optimizer(self, optimizer: Any, saved: dict[str, Any]) -> None:
        shown = self._evaluation_weights()
        for group, entry in zip(optimizer.param_groups, saved["param_groups"]):
            for param, key in zip(group["params"], entry["params"]):
                if param in shown:
                    saved["state"][key][shown[param].key] = param.detach()
            if shown and optimizer._swap.has_modes:
                entry["train_mode"] = False
        checkpoint.mark_swapped(saved)


def _unwrapped(optimizer: Any) -> Any:
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer
