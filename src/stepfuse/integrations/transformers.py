"""The callback for Hugging Face's `Trainer`."""

from __future__ import annotations

from typing import Any

from transformers import TrainerCallback

from stepfuse.integrations import fsdp
from stepfuse.integrations.modes import Modes


class StepfuseCallback(TrainerCallback):
    """Makes the `Trainer` evaluate, choose and save the weight average, or schedule-free weights.

    A checkpoint's model files hold those weights, and its optimizer file the training weights, so resuming is
    exact. The model is left with the evaluation weights when training ends.
    """

    def __init__(self) -> None:
        self._modes = Modes()

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._modes.begin(given["model"], [given["optimizer"]])
        is_sharded = any(map(fsdp.is_sharded, given["model"].parameters()))
        if self._modes.has_average and is_sharded and args.save_strategy != "no" and not args.save_only_model:
            raise ValueError(
                "FSDP's checkpoints cannot hold the training weights beside a model of averages. Set "
                "save_only_model=True, or drop the callback and save optimizer.averaged_state_dict(model)."
            )
        if args.eval_on_start:
            self._modes.evaluate()

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._modes.train()

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._modes.pause()
        if control.should_evaluate or control.should_save:
            self._modes.evaluate()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._modes.evaluate()

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._modes.end(args.load_best_model_at_end and state.best_model_checkpoint is not None)
