"""The callback for Hugging Face's `Trainer`."""

from __future__ import annotations

from typing import Any

from transformers import TrainerCallback

from stepfuse.bridge.tensors import private, shards
from stepfuse.callbacks.modes import Modes

__all__ = ["StepfuseCallback"]


class StepfuseCallback(TrainerCallback):
    """Makes the `Trainer` evaluate, choose and save the weight average, or schedule-free weights.

    A checkpoint's model files hold those weights, and its optimizer file the training weights, so resuming is
    exact. The model is left with the evaluation weights when training ends.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        modes = Modes([given["optimizer"]])
        params = list(given["model"].parameters())
        is_sharded = any(shards.is_distributed(p) or private.is_managed_by_fsdp1(p) for p in params)
        if modes.averaging and is_sharded and args.save_strategy != "no" and not args.save_only_model:
            raise ValueError(
                "FSDP's checkpoints cannot hold the training weights beside a model of averages. Set "
                "save_only_model=True, or drop the callback and save optimizer.averaged_state_dict(model)."
            )
        if args.eval_on_start:
            modes.evaluate()

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        Modes([given["optimizer"]]).train()

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if control.should_evaluate or control.should_save:
            Modes([given["optimizer"]]).evaluate()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        Modes([given["optimizer"]]).evaluate()

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            for optimizer in Modes([given["optimizer"]]).averaging:
                optimizer.reset_average()  # the model holds the best checkpoint's average by now
