"""Serves TRL's head from ours.

TRL's trainers give a model a `forward` of their own, which returns each token's log-probability and a few
statistics. We give that model a copy of the function in which one name, that of the head, means ours. All
else in it still runs as TRL wrote it, and TRL itself is not changed.
"""

import functools
import importlib
import sys
import weakref
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from stepfuse.bridge.tensors import private
from stepfuse.nn.head import hooks, node
from stepfuse.nn.head.source import Status
from stepfuse.nn.head.sweep import Sweep
from stepfuse.nn.routing import is_eager

_KNOWN_VERSIONS = ("1.21.",)
_HEAD, _SKIPS_IGNORED = "_ChunkedLogProbFunction", "_use_triton"  # globals of TRL's `forward`
_FOR_SFT = ("log_probs", "entropy", "is_top1")  # what the one trainer that sums its losses asks for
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

    def __init__(self, theirs: Any, status: Status, is_frozen: bool) -> None:
        self.theirs, self.status, self.is_frozen = theirs, status, is_frozen

    @private.untraced
    def apply(self, *args: Any) -> Any:
        hidden, weight, bias, target, temperature, _, cap, scale, outputs, support, scored, words = args
        is_summed, kind = outputs == _FOR_SFT, hidden.device.type
        is_usual = support is None and scored is None and len(hidden) and is_eager(hidden, weight, bias)
        if not is_usual or hasattr(weight, "ds_id"):  # ZeRO-3 must gather the weight again in backward
            self.status.tell(False, "TRL's own head ran, since ours does not cover the call")
            return self.theirs.apply(*args)
        if not (hidden.is_cpu or is_summed or self.is_frozen):
            self.status.tell(False, "TRL's own head ran, since on a GPU ours would save it no product")
            return self.theirs.apply(*args)
        self.status.tell(True, _SERVED)
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
        tensors = hidden, *(t if t is None or words is None else t[:words] for t in (weight, bias))
        target, shares, _ = node.read_labels(target, len(tensors[1]), None, -100, "none", 0.0)

        def sweep(factor: float) -> Sweep:
            scales = (scale * factor, None) if cap is None else (scale / cap, cap * factor)
            return Sweep(dtype, target, *scales)

        sums = node.run(sweep(1 / temperature), tensors, shares, is_summed, self.status)
        found = {
            "log_probs": -(_Evenly.apply(sums.losses, sums.loss) if is_summed else sums.losses),
            "entropy": sums.logsum - sums.expected,
            "log_sum_sq_probs": None,
            "mean_logits": sums.total.detach() / len(tensors[1]),
        }
        if "log_sum_sq_probs" in outputs:
            with torch.no_grad():
                found["log_sum_sq_probs"] = node.run(sweep(2 / temperature), tensors).logsum - 2 * sums.logsum
        floats = [value.float() if name in ("log_probs", *outputs) else None for name, value in found.items()]
        return *floats, sums.best == target if "is_top1" in outputs else None, None


def _serve(model: Any) -> None:
    """If TRL has replaced a model's `forward`, gives that our head if the model is fused, or else TRL's."""
    own, hook = vars(model), hooks.hook_of(model.get_output_embeddings())
    for place in ("forward", "_original_forward"):  # Accelerate keeps it there, and wraps it in autocast
        function: Any = getattr(own.get(place), "__func__", None)
        if isinstance(function, FunctionType) and function.__globals__["__name__"].startswith("trl."):
            break
    else:
        return
    status, version = hook and hook.status, sys.modules["trl"].__version__
    if status and not version.startswith(_KNOWN_VERSIONS):
        status.tell(False, f"TRL {version} is not a version that stepfuse knows, so its head is left alone")
        return
    if getattr(function.__globals__.get(_HEAD), "status", None) is status:
        return
    names = theirs = vars(sys.modules[function.__globals__["__name__"]])
    if status:
        trained = {param for param in model.parameters() if param.requires_grad}
        is_frozen = bool(trained) and trained.isdisjoint(model.get_output_embeddings().parameters())
        names = {**theirs, _HEAD: _Head(theirs[_HEAD], status, is_frozen)}
        names[_SKIPS_IGNORED] = lambda device: device.type == "cpu" or theirs[_SKIPS_IGNORED](device)
        status.tell(True, _SERVED)
    twin: Any = FunctionType(function.__code__, names, closure=function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    own[place] = MethodType(functools.update_wrapper(twin, type(model).forward), model)  # as TRL does
    if place != "forward":
        utils = importlib.import_module("accelerate.utils")
        autocast = utils.get_mixed_precision_context_manager(native_amp=True)
        own["forward"] = MethodType(utils.convert_outputs_to_fp32(autocast(twin)), model)


class _Train:
    """One model's `train`, which a trainer calls after it has replaced `forward`, and before it runs that."""

    def __init__(self, model: Any) -> None:
        self._model: Any = weakref.ref(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Train, (self._model(),)

    def __call__(self, mode: bool = True) -> nn.Module:
        _serve(model := self._model())
        return type(model).train(model, mode)


def follow(model: nn.Module) -> None:
    """Serves TRL's head, now or when a trainer brings it, if the model is fused. If not, gives it back."""
    for owner, head in hooks.named_heads(model):
        _serve(owner)
        if hooks.hook_of(head) and "trl" in sys.modules:
            vars(owner).setdefault("train", _Train(owner))
        elif isinstance(vars(owner).get("train"), _Train):
            del vars(owner)["train"]
