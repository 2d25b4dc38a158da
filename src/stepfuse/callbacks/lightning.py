"""The callback for Lightning's `Trainer`."""

from __future__ import annotations

import copy
from typing import Any

import torch
from lightning.pytorch import Callback

from stepfuse.callbacks.modes import Modes

__all__ = ["StepfuseCallback"]


class StepfuseCallback(Callback):
    """Makes Lightning validate, choose and save the weight average, or schedule-free weights.

    A checkpoint's `state_dict` holds those weights, and its optimizer states the training weights, so
    resuming is exact. The model is left with the evaluation weights when `fit` ends.
    """

    def __init__(self) -> None:
        self._is_training = False

    def _switch(self, trainer: Any, training: bool) -> None:
        # Outside `fit`, the model may hold a checkpoint that the optimizers know nothing of.
        if trainer.state.fn == "fit" and trainer.optimizers:
            modes = Modes(trainer.optimizers)
            if training:
                modes.train()
            else:
                modes.evaluate()
            self._is_training = training

    def on_train_batch_start(self, trainer: Any, *given: Any) -> None:
        self._switch(trainer, training=True)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        with torch.inference_mode(False):  # the training weights must stay ordinary tensors
            self._switch(trainer, training=False)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._switch(trainer, training=False)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if not self._is_training:
            return
        with torch.inference_mode(False):
            self._switch(trainer, training=False)
            try:
                weights = copy.deepcopy(trainer.strategy.lightning_module_state_dict())
                checkpoint["state_dict"].update(weights)
                if "optimizer_states" in checkpoint:
                    checkpoint["optimizer_states"] = [
                        _detached(trainer.strategy.optimizer_state(own)) for own in trainer.optimizers
                    ]
            finally:
                self._switch(trainer, training=True)


def _detached(saved: dict[str, Any]) -> dict[str, Any]:
    """A saved optimizer that keeps its entries when the live one drops them."""
    if "state" not in saved:
        return saved
    return {**saved, "state": {key: copy.copy(state) for key, state in saved["state"].items()}}
