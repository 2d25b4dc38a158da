"""Serves TRL's head from ours.

TRL's trainers give a model a `forward` of their own, which returns each token's log-probability and a few
statistics. We give that model a copy of the function in which one name, that of the head, means ours. All
else in it still runs as TRL wrote it, and TRL itself is not changed.
"""

from __future__ import annotations

import functools
import importlib
import sys
import weakref
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from stepfuse.nn.head import hooks, node
from stepfuse.nn.head.sweep import Sweep
from stepfuse.nn.routing import is_eager

_KNOWN_VERSIONS = ("1.21.",)
_HEAD, _SKIPS_IGNORED = "_ChunkedLogProbFunction", "_use_triton"  # globals of TRL's `forward`
_SERVED = "it serves TRL's head, a chunk of tokens at a time"


class _Evenly(torch.autograd.Function):
    """Passes the losses on. If all get one gradient, that goes to their sum, whose products are done."""

    @staticmethod
    def forward(ctx: Any, losses: Tensor, loss: Tensor) -> Tensor:
        return losses.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        # This waits for a GPU, as TRL has just done for its metrics.
        return (None, grad[0]) if (grad == grad[0]).all() else (grad, None)


class _Head:
    """Stands for TRL's autograd function, and hands back to it what we do not cover."""

    def __init__(self, model: Any, theirs: Any, is_summed: bool) -> None:
        self.model, self.theirs, self.is_summed = weakref.ref(model), theirs, is_summed

    @torch.compiler.disable
    def apply(self, *args: Any) -> Any:
        hidden, weight, bias, target, temperature, _, cap, scale, outputs, support, scored, words = args
        hook = (model := self.model()) and hooks.hook_of(model.get_output_embeddings())
        if not hook:  # the model has been unfused
            return self.theirs.apply(*args)
        is_usual = support is None and scored is None and len(hidden) and is_eager(hidden, weight, bias)
        if not is_usual or hasattr(weight, "ds_id"):  # ZeRO-3 must gather the weight again in backward
            hook.status.tell(False, "TRL's own head ran, since ours does not cover the call")
            return self.theirs.apply(*args)
        hook.status.tell(True, _SERVED)
        kind = hidden.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
        tensors = hidden, *(t if t is None or words is None else t[:words] for t in (weight, bias))
        count = len(tensors[1])
        target, shares, _ = node.read_labels(target, count, None, -100, "none", 0.0)

        def sweep(factor: float) -> Sweep:
            scales = (scale * factor, None) if cap is None else (scale / cap, cap * factor)
            return Sweep(dtype, target, *scales)

        loss, losses, sums = node.run(sweep(1 / temperature), tensors, shares, self.is_summed, hook.status)
        found = {
            "log_probs": -(_Evenly.apply(losses, loss) if self.is_summed else losses),
            "entropy": sums.logsum - sums.expected,
            "log_sum_sq_probs": None,
            "mean_logits": sums.total.detach() / count,
        }
        if "log_sum_sq_probs" in outputs:
            with torch.no_grad():
                found["log_sum_sq_probs"] = (
                    node.run(sweep(2 / temperature), tensors).sums.logsum - 2 * sums.logsum
                )
        floats = [value.float() if name in ("log_probs", *outputs) else None for name, value in found.items()]
        return *floats, sums.best == target if "is_top1" in outputs else None, None


def _serve(model: nn.Module, accelerator: Any, is_summed: bool) -> bool:
    """Returns whether the model has TRL's `forward`, bare or in Accelerate's autocast."""
    own = vars(model)
    is_wrapped = "_original_forward" in own
    theirs = getattr(own.get("_original_forward" if is_wrapped else "forward"), "__func__", None)
    if not isinstance(theirs, FunctionType) or _HEAD not in theirs.__code__.co_names:
        return False
    names = vars(sys.modules[theirs.__globals__["__name__"]])
    changed = {
        _HEAD: _Head(model, names[_HEAD], is_summed),
        _SKIPS_IGNORED: lambda device: device.type == "cpu" or names[_SKIPS_IGNORED](device),
    }
    ours: Any = FunctionType(theirs.__code__, {**names, **changed}, closure=theirs.__closure__)
    ours.__kwdefaults__ = theirs.__kwdefaults__
    functools.update_wrapper(ours, type(model).forward)  # as TRL does, for those who read its signature
    if is_wrapped:
        own["_original_forward"] = MethodType(ours, model)
        ours = importlib.import_module("accelerate.utils").convert_outputs_to_fp32(
            accelerator.autocast()(ours)
        )
    own["forward"] = MethodType(ours, model)
    return True


def serve_heads(trainer: Any) -> None:
    """Serves the heads of a TRL trainer's fused policy and reference models. Their reports say what was done.

    Any other trainer is left as it is.
    """
    kinds = {kind.__name__ for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.")}
    roots = [
        root for root in (trainer.model, getattr(trainer, "ref_model", None)) if isinstance(root, nn.Module)
    ]
    if not kinds:
        return
    heads = [
        (parent, head) for root in roots for parent, head in hooks.named_heads(root) if hooks.hook_of(head)
    ]
    version = sys.modules["trl"].__version__
    is_summed = "SFTTrainer" in kinds and getattr(trainer.args, "loss_type", None) == "nll"
    is_frozen = not any(param.requires_grad for _, head in heads[:1] for param in head.parameters())
    for model, head in heads:
        status = hooks.hook_of(head).status  # type: ignore[union-attr]
        if not version.startswith(_KNOWN_VERSIONS):
            status.tell(
                False, f"TRL {version} is not a version that stepfuse knows, so its head is left alone"
            )
        elif trainer.accelerator.device.type != "cpu" and not (is_summed or is_frozen):
            status.tell(False, "TRL's head is left alone, since on a GPU ours would save it no product")
        elif _serve(model, trainer.accelerator, is_summed):
            status.tell(True, _SERVED)
