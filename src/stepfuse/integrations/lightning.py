"""The callback for Lightning's `Trainer`."""

from typing import Any

from lightning.pytorch import Callback

from stepfuse.integrations.modes import Modes


class StepfuseCallback(Callback):
    """Makes Lightning validate, choose and save the weight average, or schedule-free weights.

    A checkpoint's `state_dict` holds those weights, and its optimizer states the training weights, so
    resuming is exact. The model is left with the evaluation weights when `fit` ends.
    """

    def __init__(self) -> None:
        self._modes = Modes()

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._modes.begin(module, trainer.optimizers)

    def on_train_batch_start(self, trainer: Any, *given: Any) -> None:
        self._modes.train()

    def on_train_batch_end(self, trainer: Any, *given: Any) -> None:
        self._modes.pause()

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        # Outside `fit`, the model may hold a checkpoint that the optimizers know nothing of.
        if trainer.state.fn == "fit":
            self._modes.evaluate()

    def on_exception(self, trainer: Any, *given: Any) -> None:
        self._modes.note_weights()

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._modes.end()
