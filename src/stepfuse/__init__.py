"""Deep-learning optimizers, written once and compiled into fused, in-place kernels.

`import stepfuse` does not import torch: `optim`, `nn`, `distributed`, `compat`, `plan` and `prepare` load on
first use.
"""

from __future__ import annotations

import importlib
from typing import Any

from stepfuse import rules, stored_names
from stepfuse.bridge.extras import require_torch
from stepfuse.explanation import explain
from stepfuse.kernels import kernel
from stepfuse.lang.bits import rand, randn
from stepfuse.lang.calls import call, total
from stepfuse.lang.functions import (
    abs,
    atan2,
    clip,
    column,
    cos,
    erf,
    exp,
    expm1,
    flip,
    lerp,
    log,
    log1p,
    max,
    maximum,
    mean,
    min,
    minimum,
    norm,
    roll,
    rotate_half,
    rotate_pairs,
    rounded,
    rsqrt,
    sign,
    sin,
    sqrt,
    sum,
    tanh,
    where,
)
from stepfuse.lang.rule import Rule, rule
from stepfuse.lang.state import State
from stepfuse.stepper import Stepper

__version__ = "0.3.0"
__all__ = [
    "Rule",
    "State",
    "Stepper",
    "abs",
    "atan2",
    "call",
    "clip",
    "column",
    "cos",
    "erf",
    "exp",
    "explain",
    "expm1",
    "flip",
    "kernel",
    "lerp",
    "log",
    "log1p",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "norm",
    "rand",
    "randn",
    "roll",
    "rotate_half",
    "rotate_pairs",
    "rounded",
    "rsqrt",
    "rule",
    "rules",
    "sign",
    "sin",
    "sqrt",
    "sum",
    "tanh",
    "total",
    "where",
]
_LAZY = ("compat", "distributed", "nn", "ops", "optim")
_NEED_TORCH = {"plan": "stepfuse.forecast.recipes", "prepare": "stepfuse.integrations.prepare"}
stored_names.register()


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return importlib.import_module(f"stepfuse.{name}")
    if name in _NEED_TORCH:
        require_torch(f"sf.{name}")
        return getattr(importlib.import_module(_NEED_TORCH[name]), name)
    raise AttributeError(f"module 'stepfuse' has no attribute {name!r}")
