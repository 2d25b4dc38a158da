"""`prepare`: sets up Hugging Face's `Trainer`, or one of its subclasses, to train with stepfuse."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from stepfuse import nn, optim
from stepfuse.optim.core.base import FusedOptimizer

AnyTrainer = TypeVar("AnyTrainer")

# Keywords that the trainer acts on itself, with its names for them.
_TRAINERS_OWN = {"lr": "learning_rate", "weight_decay": "weight_decay", "max_grad_norm": "max_grad_norm"}
# The models whose outputs TRL's trainers subtract from the policy's, so that all must round alike.
_REFERENCES = ("ref_model", "teacher_model")


def _is_default(args: Any, name: str) -> bool:
    return any(own.name == name and own.default == getattr(args, name) for own in dataclasses.fields(args))


def _moments(args: Any, optimizer: type, keywords: dict[str, Any]) -> dict[str, Any]:
    """The trainer's betas and epsilon, where the optimizer has Adam's and `keywords` do not give them."""
    defaults = {name: own.default for name, own in inspect.signature(optimizer).parameters.items()}
    found: dict[str, Any] = {}
    if isinstance(defaults.get("betas"), tuple):
        found["betas"] = (args.adam_beta1, args.adam_beta2, *defaults["betas"][2:])
        if isinstance(defaults.get("eps"), float):
            found["eps"] = args.adam_epsilon
    used = {**found, **keywords}
    for name, setting in (("betas", "adam_beta1"), ("betas", "adam_beta2"), ("eps", "adam_epsilon")):
        if not _is_default(args, setting) and (name not in found or used[name] != found[name]):
            reason = f"{name}={used[name]!r} is given too" if name in found else "it has no such setting"
            raise ValueError(
                f"The trainer has {setting}={getattr(args, setting)!r}, which {optimizer.__name__} would not "
                f"use: {reason}. Drop {setting}."
            )
    return found


def _split_for_muon(model: torch.nn.Module, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The trainer's groups, each cut in two so that embeddings and heads go to AdamW."""
    matrices, others = optim.muon_groups(model)
    hidden, split = set(matrices["params"]), []
    for group in groups:
        split.append({**group, **matrices, "params": [p for p in group["params"] if p in hidden]})
        split.append({**group, **others, "params": [p for p in group["params"] if p not in hidden]})
    return [group for group in split if group["params"]]


class _OptimizerChoice:
    """Takes the place of one trainer's `get_optimizer_cls_and_kwargs`, which it calls when training starts.

    Settings are read only then, so later changes and hyper-parameter searches count.
    """

    def __init__(self, trainer: Any, optimizer: type, keywords: dict[str, Any]) -> None:
        self._trainer, self._optimizer, self._keywords = trainer, optimizer, keywords

    def __call__(self, args: Any, model: torch.nn.Module | None = None) -> tuple[type, dict[str, Any]]:
        trainer, optimizer = self._trainer, self._optimizer
        theirs = inspect.getattr_static(type(trainer), "get_optimizer_cls_and_kwargs").__get__(trainer)
        is_adamw = args.optim in ("adamw_torch", "adamw_torch_fused")
        is_chosen = args.optim in ("sgd", "adagrad", "rmsprop") and args.optim == optimizer.__name__.lower()
        if not (is_adamw or is_chosen):
            raise ValueError(
                f"The trainer has optim={getattr(args.optim, 'value', args.optim)!r}, which is not "
                f"{optimizer.__name__}. Drop optim, and give sf.prepare the optimizer and its keywords, such "
                "as optimizer=sf.optim.Adafactor or state_dtype='int8'."
            )
        if is_adamw and args.optim_args:
            raise ValueError(f"optim_args={args.optim_args!r} would not be used. Give sf.prepare keywords.")
        kind, settings = theirs(args, model)
        if is_adamw and kind is not torch.optim.AdamW:
            raise ValueError(
                f"{type(trainer).__name__} chooses {kind.__name__} as its optimizer. Call sf.nn.fuse on its "
                "model in place of sf.prepare."
            )
        if is_adamw:
            settings = {name: value for name, value in settings.items() if name not in ("fused", "foreach")}
            if optimizer is not optim.AdamW or {"betas", "eps"} & self._keywords.keys():
                del settings["betas"], settings["eps"]
                settings.update(_moments(args, optimizer, self._keywords))
        if args.weight_decay and "weight_decay" not in inspect.signature(optimizer).parameters:
            raise ValueError(
                f"{optimizer.__name__} cannot take the trainer's weight_decay={args.weight_decay}. Drop it."
            )
        if issubclass(optimizer, optim.Prodigy) and _is_default(args, "learning_rate"):
            raise ValueError(f"Prodigy would be slowed by learning_rate={args.learning_rate}. Give lr=1.")
        if issubclass(optimizer, optim.MuonAdamW) and model is not None:
            groups = settings.get("optimizer_dict") or _decay_groups(trainer, model)
            settings["optimizer_dict"] = _split_for_muon(model, groups)
        return optimizer, {**settings, **self._keywords}


def _decay_groups(trainer: Any, model: torch.nn.Module) -> list[dict[str, Any]]:
    decayed = set(trainer.get_decay_parameter_names(model))
    trained = [(name, param) for name, param in model.named_parameters() if param.requires_grad]
    return [
        {"params": [p for name, p in trained if name in decayed], "weight_decay": trainer.args.weight_decay},
        {"params": [p for name, p in trained if name not in decayed], "weight_decay": 0.0},
    ]


def _require_free_choice(trainer: Any) -> None:
    """Refuses a trainer that has been given something else in place of what `prepare` sets up."""
    if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None:
        raise ValueError(
            "The trainer has an optimizer already. Call sf.prepare before train(), and give it the class and "
            "its keywords in place of the trainer's optimizers or optimizer_cls_and_kwargs."
        )
    if trainer.is_deepspeed_enabled:
        raise ValueError("The trainer uses DeepSpeed, which builds its own optimizer. Use FSDP2 or DDP.")
    if trainer.args.use_liger_kernel:
        raise ValueError("use_liger_kernel=True replaces the layers that sf.prepare fuses. Drop it.")


def _with_settings(args: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """Moves the keywords that the trainer acts on itself into its arguments' names."""
    settings = {}
    for name, setting in _TRAINERS_OWN.items():
        if name not in keywords:
            continue
        value = settings[setting] = keywords.pop(name) or 0.0
        if value != getattr(args, setting) and getattr(args, setting) and not _is_default(args, setting):
            raise ValueError(
                f"{name}={value!r} contradicts the trainer's {setting}={getattr(args, setting)!r}. Drop one."
            )
    return settings


def _fusing(model_init: Callable[..., torch.nn.Module], trainer: Any) -> Callable[..., torch.nn.Module]:
    @functools.wraps(model_init)
    def make(*trial: Any) -> torch.nn.Module:
        model = model_init(*trial)
        trainer.stepfuse_report = nn.fuse(model)
        return model

    return make


def prepare(trainer: AnyTrainer, optimizer: Any = optim.AdamW, **keywords: Any) -> AnyTrainer:
    """Sets up a trainer of Hugging Face's, TRL's or sentence-transformers' in place, and returns it.

    It fuses the model and any reference model, and adds `StepfuseCallback`. The optimizer is built when
    training starts, from the trainer's own rate, betas, epsilon and decay. The trainer's clipping and logged
    norms stay as they are. A setting that cannot be honoured is an error. `trainer.stepfuse_report` is the
    model's report from `sf.nn.fuse`. A second call replaces the first one's optimizer and keywords.

    Args:
        trainer: A `transformers.Trainer` that has not made its optimizer yet.
        optimizer: A class of `sf.optim`, or one from `from_rule`.
        **keywords: The optimizer's other hyper-parameters and step keywords, such as `state_dtype="int8"`.
    """
    import transformers

    from stepfuse.integrations.transformers import StepfuseCallback

    own: Any = trainer
    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(
            f"trainer is a {type(own).__name__}. Give a transformers.Trainer, or one of its subclasses. "
            "Elsewhere, call sf.nn.fuse(model) and use an optimizer from sf.optim."
        )
    if not (isinstance(optimizer, type) and issubclass(optimizer, FusedOptimizer)):
        raise TypeError(f"optimizer={optimizer!r} is not a class of sf.optim. Give one, such as its AdamW.")
    _require_free_choice(own)
    settings = _with_settings(own.args, keywords)
    clip = settings.get("max_grad_norm", own.args.max_grad_norm)
    if clip and keywords.get("in_backward") and not keywords.get("offload"):
        raise ValueError(
            f"The trainer has max_grad_norm={clip}, but in_backward=True applies each gradient before the "
            "whole norm is known. Use grad_dtype='int8', or set max_grad_norm=0 and give max_tensor_norm."
        )
    choice = _OptimizerChoice(own, optimizer, keywords)
    args = copy.copy(own.args)
    vars(args).update(settings)
    trial = {name: value for name, value in choice(args, own.model)[1].items() if name != "optimizer_dict"}
    optimizer([torch.zeros(2, 2, requires_grad=True)], **trial)  # so that a bad keyword is refused now

    vars(own.args).update(settings)
    own.get_optimizer_cls_and_kwargs = choice
    own.stepfuse_report = nn.fuse(own.model)
    for name in _REFERENCES:
        if isinstance(reference := getattr(own, name, None), torch.nn.Module) and reference is not own.model:
            nn.fuse(reference)
    if own.model_init is not None:
        own.model_init = _fusing(own.model_init, own)
    if not any(isinstance(callback, StepfuseCallback) for callback in own.callback_handler.callbacks):
        own.add_callback(StepfuseCallback())
    return own
