"""Moves a trainer's model between its training weights and its evaluation weights."""

import contextlib
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch

from stepfuse.bridge.tensors import private, private_sharded, shards
from stepfuse.optim.core import checkpoint
from stepfuse.optim.core.base import FusedOptimizer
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
    """

    def __init__(self) -> None:
        self._handles = contextlib.ExitStack()
        self._release()

    def _release(self) -> None:
        self._handles.close()
        self._is_attached = False
        self._model: torch.nn.Module | None = None
        self.optimizers: list[FusedOptimizer] = []
        self._is_training = self._has_loaded = self._is_flat = False
        self._samples: list[torch.Tensor] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Modes, ()  # it serves one run, in one process

    def begin(self, model: torch.nn.Module, optimizers: Iterable[Any]) -> None:
        """Starts a run, once any checkpoint has been loaded."""
        self._release()
        given = list(map(_unwrapped, optimizers))
        self.optimizers = [own for own in given if isinstance(own, FusedOptimizer)]
        if given and not self.optimizers:
            raise TypeError(
                f"The trainer's optimizers are {[type(own).__name__ for own in given]}, so stepfuse's "
                "callback has nothing to do. Give it one of stepfuse's, or drop the callback. sf.prepare "
                "adds it: there a subclass's create_optimizer must call self.get_optimizer_cls_and_kwargs."
            )
        for optimizer in self.optimizers:
            optimizer._swap.require_unwritten()
        self._model = model
        # FSDP1 builds the model's state from flat shards, so there the weights must really be swapped.
        self._is_flat = any(map(private_sharded.is_managed_by_fsdp1, model.parameters()))
        self._attach()

    @property
    def has_average(self) -> bool:
        return any(optimizer._swap.has_average for optimizer in self.optimizers)

    def _attach(self) -> None:
        """Adds the hooks once there are evaluation weights. An average may start in the middle of a run."""
        has_modes = any(optimizer._swap.has_modes for optimizer in self.optimizers)
        if self._is_attached or self._model is None or not (has_modes or self.has_average):
            return
        self._is_attached, hold = True, self._handles.enter_context
        # Trainers save the whole model, or what `torch.compile` has wrapped. Its parts keep their own state.
        for model in {self._model, getattr(self._model, "_orig_mod", self._model)}:
            hold(model.register_state_dict_post_hook(_Hook(self._save_model)))
        for module in self._model.modules():
            hold(module.register_load_state_dict_pre_hook(_Hook(self._note_load)))
        for optimizer in self.optimizers:
            hold(optimizer.register_state_dict_post_hook(self._save_optimizer))
            # The Trainer tells no callback that an evaluation begins, but calls these if they exist.
            if not has_modes:
                vars(optimizer).update(eval=self._evaluate_unasked, train=self.train)
                self._handles.callback(vars(optimizer).pop, "eval", None)
                self._handles.callback(vars(optimizer).pop, "train", None)

    def train(self) -> None:
        """Puts the training weights back, bit for bit, unless others have been loaded."""
        self._adopt_loaded()
        for optimizer in self.optimizers:
            optimizer._swap.show(average=False, evaluation=False, keep="live")
        self._is_training, self._has_loaded = True, False

    def evaluate(self) -> None:
        """Puts the evaluation weights in the model, unless others have just been loaded."""
        self._adopt_loaded()
        for swap in () if self._has_loaded else (optimizer._swap for optimizer in self.optimizers):
            swap.show(average=swap.has_average, evaluation=True, keep="live")
        self._is_training = False

    def _evaluate_unasked(self) -> None:
        if self._is_training and not self._is_trained_on():
            self.evaluate()

    def pause(self) -> None:
        """Ends a batch, after which the trainer may save."""
        self._attach()
        self._is_training, self._has_loaded = True, False
        if self._is_flat:
            self.evaluate()

    def note_weights(self) -> None:
        """Call it after the last step of a run that may stop with no `end`.

        If the model is then trained on, its `state_dict()` must not give this run's evaluation weights.
        """
        self._samples = _sampled(self._model) if self._is_attached and not self._is_flat else []

    def _is_trained_on(self) -> bool:
        now = _sampled(self._model) if self._samples else []
        is_same = (torch.equal(new, old.to(new)) for new, old in zip(now, self._samples))
        return len(now) != len(self._samples) or not all(is_same)

    def end(self, has_loaded_best: bool = False) -> None:
        """Leaves the evaluation weights in the model, or those that have just been loaded."""
        for optimizer in self.optimizers if has_loaded_best else ():
            optimizer._swap.adopt()
            if optimizer._swap.has_average:
                optimizer.reset_average()
        if not has_loaded_best:
            self.evaluate()
        self._release()

    def _note_load(self, module: torch.nn.Module, *_: Any) -> None:
        if any(param in own.state for own in self.optimizers for param in module.parameters(recurse=False)):
            self._is_training, self._has_loaded = False, True

    def _adopt_loaded(self) -> None:
        for optimizer in self.optimizers:
            if self._has_loaded and optimizer._swap.is_written():
                optimizer._swap.adopt()

    def _preview(self, optimizer: FusedOptimizer) -> dict[torch.Tensor, Shown]:
        is_needed = self._is_training and not self._is_flat and not self._is_trained_on()
        return optimizer._swap.preview() if is_needed else {}

    def _save_model(self, model: torch.nn.Module, saved: dict[str, Any], *_: Any) -> None:
        weights = {
            _memory(param): shown.to(param)
            for optimizer in self.optimizers
            for param, (_, shown) in self._preview(optimizer).items()
        }
        for name, value in saved.items() if weights else ():
            # With `keep_vars`, the caller wants the parameters themselves.
            if isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter):
                saved[name] = weights.get(_memory(value), value)

    def _save_optimizer(self, optimizer: Any, saved: dict[str, Any]) -> None:
        shown, keys = self._preview(optimizer), checkpoint.keys_in(optimizer, saved)
        for param, (name, _) in shown.items():
            saved["state"][keys[param]][name] = param.detach()
        for group in saved["param_groups"] if shown and optimizer._swap.has_modes else ():
            group["train_mode"] = False
        checkpoint.mark_swapped(saved)


def _sampled(model: Any) -> list[torch.Tensor]:
    """A few values of some trained weights. Versions would not do: fused optimizers leave them unchanged."""
    params = [param for param in model.parameters() if param.requires_grad][::-1]
    some = params[:: 1 + len(params) // 16]
    return [shards.local(param).detach().flatten()[-64:].clone() for param in some]


def _memory(tensor: torch.Tensor) -> Hashable:
    """What a parameter shares with its entry in a `state_dict()`, whose name a wrapper may have changed."""
    part = shards.local(tensor)
    return (part.data_ptr(), part.device, tensor.shape, tensor.dtype) if private.is_plain(part) else None


def _unwrapped(optimizer: Any) -> Any:
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer
