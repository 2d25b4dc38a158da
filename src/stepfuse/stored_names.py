"""Where to find the classes that older releases' pickles name.

A pickle refers to a class by its module. Each module here has since moved, and an alias answers for it.
"""

from __future__ import annotations

import importlib
import sys
from types import MethodType, ModuleType
from typing import Any

_ACTIVATIONS = ["GELU", "SELU", "ReLU", "SiLU", "Mish", "LogSigmoid"]
_ACTIVATIONS += ["Softshrink", "Hardshrink", "Hardsigmoid", "Hardswish"]
# For each old module, its stored names and the module that has each now.
_MOVED = {
    "stepfuse.compat.mindspore.groups": {"RateList": "stepfuse.compat.mindspore.schedules"},
    "stepfuse.compat.paddle.adam": dict.fromkeys(["Adam", "AdamW"], "stepfuse.compat.paddle"),
    "stepfuse.compat.paddle.arguments": {"Callback": "stepfuse.compat.paddle.optimizers"},
    "stepfuse.compat.paddle.momentum": dict.fromkeys(["LarsMomentum", "Momentum"], "stepfuse.compat.paddle"),
    "stepfuse.compat.paddle.scheduler": {"LRScheduler": "stepfuse.compat.paddle"},
    "stepfuse.distributed.embedding_exchange": {"Peers": "stepfuse.distributed.embedding.exchange"},
    "stepfuse.lang.random": dict.fromkeys(["rand", "randn"], "stepfuse"),
    "stepfuse.lang.reductions": dict.fromkeys(["max", "mean", "min", "norm", "sum"], "stepfuse"),
    "stepfuse.lang.storage": {"Storage": __name__},
    "stepfuse.lang.totals": {"total": "stepfuse"},
    "stepfuse.nn.activations": dict.fromkeys(_ACTIVATIONS, "stepfuse.nn"),
    "stepfuse.nn.embedding.initializer": {"Initializer": __name__},
    "stepfuse.nn.fusion.model": {"FusedForward": __name__, "replicate": __name__},
    "stepfuse.nn.fusion.scope": {"Plan": __name__},
    "stepfuse.nn.layers.head": {"LinearCrossEntropyLoss": "stepfuse.nn.head.loss"},
    "stepfuse.nn.losses": dict.fromkeys(["BCEWithLogitsLoss", "L1Loss", "MSELoss"], "stepfuse.nn"),
    "stepfuse.ops.lars": {"lars_momentum": "stepfuse.ops"},
    "stepfuse.ops.single": dict.fromkeys(
        ["apply_momentum", "apply_power_sign", "assign_add"], "stepfuse.ops"
    ),
    "stepfuse.optim.adafactor": {"Adafactor": "stepfuse.optim"},
    "stepfuse.optim.ademamix": {"AdEMAMix": "stepfuse.optim"},
    "stepfuse.optim.came": {"CAME": "stepfuse.optim"},
    "stepfuse.optim.layerwise": dict.fromkeys(["LAMB", "LARS"], "stepfuse.optim"),
    "stepfuse.optim.model_groups": {"muon_groups": "stepfuse.optim"},
    "stepfuse.optim.prodigy": {"Prodigy": "stepfuse.optim"},
    "stepfuse.optim.schedule_free": {"AdamWScheduleFree": "stepfuse.optim"},
    "stepfuse.optim.signs": dict.fromkeys(["Lion", "PowerSign", "Rprop"], "stepfuse.optim"),
    "stepfuse.optim.sparse_adam": {"SparseAdam": "stepfuse.optim"},
    "stepfuse.rules.ademamix": {"ademamix": "stepfuse.rules"},
    "stepfuse.rules.layerwise": dict.fromkeys(["lamb", "lars"], "stepfuse.rules"),
    "stepfuse.rules.matrices": dict.fromkeys(["adafactor", "came"], "stepfuse.rules"),
    "stepfuse.rules.prodigy": {"prodigy": "stepfuse.rules"},
    "stepfuse.rules.schedule_free": {"adamw_schedule_free": "stepfuse.rules"},
    "stepfuse.rules.signs": dict.fromkeys(["lion", "power_sign", "rprop"], "stepfuse.rules"),
    "stepfuse.runtime.keywords": {"Keywords": __name__},
    "stepfuse.runtime.request": {"Controls": __name__},
}


class _Derived:
    """A record that release 0.1.0 worked out from the step keywords and stored. Nothing reads it."""

    def __init__(self, *fields: Any) -> None:
        pass


Controls = Storage = _Derived


class Initializer:
    """A table's `start`, `std` and `seed`, which its store now turns into its settings."""


class Keywords(dict[str, Any]):
    """The step keywords, which are now stored as a plain dict of those that were given."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Those releases stored every keyword. One that is off is taken to have been left at its default.
        for name, value in state.items():
            if not (value is None or value is False or isinstance(value, _Derived)):
                self[name] = value


class Plan:
    """What release 0.2.0 kept on each module of a fused model. `previous` is its earlier `forward`."""

    previous: Any = None


class FusedForward:
    """That release's `forward` for such a module. Its first call fuses the module anew."""

    __self__: Any

    @property
    def __wrapped__(self) -> Any:
        plan = vars(self.__self__).get("_stepfuse_plan", Plan)
        return plan.previous or MethodType(type(self.__self__).forward, self.__self__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward = self.__wrapped__
        if vars(self.__self__).get("forward") is self:
            importlib.import_module("stepfuse.nn").fuse(self.__self__)
        return forward(*args, **kwargs)


def forget_fusing(module: Any) -> None:
    """Takes off a module what release 0.2.0 put on it."""
    own = vars(module)
    if isinstance(own.get("forward"), FusedForward):
        del own["forward"], own["_replicate_for_data_parallel"]
        if previous := own.pop("_stepfuse_plan").previous:
            own["forward"] = previous


def replicate(module: Any) -> Any:
    """That release's way to copy such a module for `DataParallel`."""
    forget_fusing(module)
    return type(module)._replicate_for_data_parallel(module)


class _Alias(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _MOVED[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MOVED[self.__name__][name]), name)


def register() -> None:
    """Lets `pickle` import the old modules. Their classes are imported only when a pickle asks for them."""
    sys.modules.update({name: _Alias(name) for name in _MOVED})
