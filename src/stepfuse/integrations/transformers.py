"""The callback for Hugging Face's `Trainer`."""

from typing import Any

from transformers import TrainerCallback

from stepfuse.integrations import fsdp, trainers
from stepfuse.integrations.modes import Modes
from stepfuse.optim.gradients.spent import Spender

_IS_AHEAD = "stepfuse_is_ahead"


class StepfuseCallback(TrainerCallback):
    """Makes the `Trainer` evaluate, choose and save the weight average, or schedule-free weights.

    A checkpoint's model files hold those weights, and its optimizer file the training weights, so resuming is
    exact. The model is left with the evaluation weights when training ends.
    """

    def __init__(self) -> None:
        self._modes = Modes()
        self._spenders: list[Spender] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._modes.begin(given["model"], [given["optimizer"]])
        is_sharded = any(map(fsdp.is_sharded, given["model"].parameters()))
        if self._modes.has_average and is_sharded and args.save_strategy != "no" and not args.save_only_model:
            raise ValueError(
                "FSDP's checkpoints cannot hold the training weights beside a model of averages. Set "
                "save_only_model=True, or drop the callback and save optimizer.averaged_state_dict(model)."
            )
        consumers = [optimizer._consumer for optimizer in self._modes.optimizers]
        self._spenders = [consumer for consumer in consumers if isinstance(consumer, Spender)]
        if self._spenders and args.max_grad_norm:
            raise trainers.refusal(f"max_grad_norm={args.max_grad_norm}")
        for spender in self._spenders:
            spender.discards = _IS_AHEAD in state.stateful_callbacks
        if args.eval_on_start:
            self._modes.evaluate()

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._modes.train()
        self._modes.note_weights()  # the Trainer tells no callback of an exception
        for spender in self._spenders:
            spender.is_idle = False
        # On SIGTERM the Trainer saves between backward and step(), and a resumed run repeats that batch.
        # With in_backward the saved weights have had its gradients already.
        if self._spenders:
            state.stateful_callbacks[_IS_AHEAD] = {}

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        state.stateful_callbacks.pop(_IS_AHEAD, None)
        self._modes.note_weights()
        for spender in self._spenders:
            spender.discards, spender.is_idle = False, True

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._modes.pause()
        if control.should_evaluate or control.should_save:
            self._modes.evaluate()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._modes.evaluate()

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._modes.end(args.load_best_model_at_end and state.best_model_checkpoint is not None)
