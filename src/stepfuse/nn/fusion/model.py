"""Gives each module of a model a `forward` that runs the class's own inside a scope, and takes it away."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from stepfuse.bridge.tensors import private
from stepfuse.nn.fusion import scope, survey
from stepfuse.nn.fusion.report import Entry, Report
from stepfuse.nn.fusion.scope import PLAN, Plan
from stepfuse.nn.head import install, remove


@functools.lru_cache(maxsize=1024)
def _function(original: Callable[..., Any]) -> Callable[..., Any]:
    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return scope.run(module, *args, **kwargs)

    # No `__wrapped__`, which Accelerate would follow when it takes its own wrapper off.
    vars(forward).update(__signature__=inspect.signature(original))
    return forward


class FusedForward:
    """Passes for a bound method, which trainers and tracers inspect. A real one would not be pickled."""

    __name__ = "forward"

    def __init__(self, module: nn.Module) -> None:
        self.__self__ = module

    @property
    def __func__(self) -> Callable[..., Any]:
        return _function(type(self.__self__).forward)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        module, plan = self.__self__, getattr(self.__self__, PLAN, None)
        return plan.previous if plan and plan.previous else MethodType(type(module).forward, module)

    @property
    def __code__(self) -> Any:
        return type(self.__self__).forward.__code__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return scope.run(self.__self__, *args, **kwargs)


def replicate(module: nn.Module) -> nn.Module:
    """A replica for `DataParallel`. It is unfused, since the `forward` that it inherits is the original's."""
    replica = getattr(type(module), private.REPLICATE)(module)
    _restore(replica)
    return replica


def _restore(module: nn.Module) -> None:
    own = vars(module)
    own.pop(private.REPLICATE, None)
    if not isinstance(own.get("forward"), FusedForward):  # someone has wrapped it, and will go on calling it
        own[PLAN] = Plan(own[PLAN].previous, is_enabled=False)
    elif previous := own.pop(PLAN).previous:
        own["forward"] = previous
    else:
        del own["forward"]


def _require_module(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Give a torch.nn.Module.")


def _runs(module: nn.Module) -> bool:
    """Whether its `forward` is an ordinary method. Containers and scripted modules have none."""
    forward = inspect.getattr_static(type(module), "forward")
    return isinstance(forward, FunctionType) and forward is not nn.Module.forward


def _owner(modules: dict[str, nn.Module], name: str) -> tuple[str, str] | None:
    """The nearest module above this one that runs, and the path from there."""
    parts = name.split(".") if name else []
    for count in reversed(range(len(parts))):
        if (above := ".".join(parts[:count])) in modules:
            return above, ".".join(parts[count:])
    return None


def fuse(model: nn.Module) -> Report:
    """Makes a model train faster and in less memory, in place, and returns a printable report.

    Norms, activations, dropout, attention, linear layers and the loss head are fused where that computes the
    same. Parameters, their names, hooks and checkpoints do not change, and outputs still give `logits`. In
    evaluation mode under `no_grad`, the model runs as if it were not fused.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.RMSNorm(8), torch.nn.Dropout(0.1), torch.nn.Tanh())
        >>> report = fuse(model)
        >>> [entry.kind for entry in report.fused]
        ['RMSNorm', 'Dropout']
    """
    _require_module(model)
    modules = {name: module for name, module in model.named_modules() if _runs(module)}
    heads, plans = survey.find_heads(model), {}
    fused: list[Entry] = []
    left: list[Entry] = []
    for name, module in modules.items():
        previous = vars(module)[PLAN].previous if PLAN in vars(module) else vars(module).get("forward")
        reason = "its forward has been replaced" if previous else survey.try_translation(module)
        plan = plans[name] = Plan(previous, translates=reason is None, has_gate=survey.has_gate(module))
        owner = _owner(modules, name)
        if owner is not None and any(module is head for head in heads):
            plans[owner[0]].head = owner[1]
            finding = survey.describe_head(module)
        else:
            finding = survey.describe(module, plan, reason, owner is not None and plans[owner[0]].has_gate)
        (fused if finding.is_fused else left).append(Entry(name, type(module).__name__, finding.note))
    for name, module in modules.items():
        own = vars(module)
        if PLAN not in own:
            own["forward"] = FusedForward(module)
        own[PLAN], own[private.REPLICATE] = plans[name], functools.partial(replicate, module)
    install(model)
    return Report(fused, left)


def unfuse(model: nn.Module) -> None:
    """Undoes `fuse`, in place."""
    _require_module(model)
    remove(model)
    for module in model.modules():
        if PLAN in vars(module):
            _restore(module)
