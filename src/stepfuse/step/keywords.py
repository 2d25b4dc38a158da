"""The keywords that every optimizer takes: their ranges, and which of them combine."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any

import numpy as np

from stepfuse.compiler.storage import LOW_BIT, Storage
from stepfuse.ir.dtypes import dtype_name
from stepfuse.lang.rule import Rule
from stepfuse.runtime import disk
from stepfuse.step.request import Group, Offload, StepOptions

STATE_DTYPES = ("float32", "bfloat16", *LOW_BIT)
# These may differ between parameter groups. The others span the whole step.
PER_GROUP = (
    "max_tensor_norm",
    "ema_decay",
    "ema_warmup",
    "master_weights",
    "stochastic_rounding",
    "state_dtype",
    "lazy",
)
# These may be assigned between steps. The others decide where and how the state is kept.
_ASSIGNABLE = ("max_grad_norm", "max_tensor_norm", "skip_nonfinite", "loss_scale", "ema_decay")
_CONFLICTS = {
    ("master_weights", "stochastic_rounding"): "a master copy keeps the bits that rounding would drop",
    ("ema_decay", "lazy"): "the average of the rows that a step leaves out would go stale",
    ("offload", "lazy"): "offloading moves whole tensors, so a step would not be lazy",
}
_RANGES = {
    "max_grad_norm": ("None, or a number above 0", lambda value: value > 0),
    "max_tensor_norm": ("None, or a number above 0", lambda value: value > 0),
    "loss_scale": ("a finite number above 0", lambda value: 0 < value < math.inf),
    "ema_decay": ("None, or a number in [0, 1]", lambda value: 0 <= value <= 1),
}


def _check_number(name: str, value: Any) -> None:
    wanted, holds = _RANGES[name]
    is_array = hasattr(value, "shape") and math.prod(value.shape) == 1
    if isinstance(value, bool) or not (isinstance(value, Real) or is_array):
        raise TypeError(f"{name}={value!r} is not a number. Give {wanted}.")
    if not getattr(value, "is_cuda", False) and not holds(value):  # reading a GPU's value would wait
        raise ValueError(f"{name}={value!r} is out of range. Give {wanted}.")


def needs_all_gradients(what: str) -> ValueError:
    """The error for something that an update during backward cannot do."""
    return ValueError(
        f"{what} cannot be combined with in_backward=True alone: it needs all the gradients at once. Add "
        "offload='cpu' or offload='disk', which holds them until step(). To clip without that, use "
        "max_tensor_norm."
    )


@dataclass(frozen=True)
class Keywords:
    """Checked values of the step keywords, which docs/step-keywords.md describes."""

    max_grad_norm: Any = None
    skip_nonfinite: bool = False
    loss_scale: Any = 1.0
    ema_decay: Any = None
    master_weights: bool = False
    stochastic_rounding: bool = False
    state_dtype: Any = None
    lazy: bool = False
    offload: str | None = None
    norm_group: Any = None
    max_tensor_norm: Any = None
    ema_warmup: bool = False
    in_backward: bool = False
    offload_dir: Any = None

    def __post_init__(self) -> None:
        for name in _RANGES:
            if getattr(self, name) is not None or name == "loss_scale":
                _check_number(name, getattr(self, name))
        for name in (
            "skip_nonfinite",
            "master_weights",
            "stochastic_rounding",
            "lazy",
            "ema_warmup",
            "in_backward",
        ):
            if not isinstance(getattr(self, name), (bool, np.bool_)):
                raise TypeError(f"{name}={getattr(self, name)!r} is not a flag. Give True or False.")
        if self.state_dtype is not None and dtype_name(self.state_dtype) not in STATE_DTYPES:
            raise ValueError(
                f"state_dtype={self.state_dtype!r} is not supported. Give None or one of {STATE_DTYPES}."
            )
        if self.offload not in (None, "cpu", "disk"):
            raise ValueError(f"offload={self.offload!r} is not supported. Give None, 'cpu' or 'disk'.")
        if self.offload_dir is not None and self.offload != "disk":
            raise ValueError(f"offload_dir={self.offload_dir!r} would not be used. Pass offload='disk' too.")
        in_use = self.in_use
        for name in ("max_grad_norm", "skip_nonfinite"):
            if name in in_use and self.in_backward and self.offload is None:
                raise needs_all_gradients(f"{name}={getattr(self, name)!r}")
        for pair, reason in _CONFLICTS.items():
            if all(name in in_use for name in pair):
                first, second = (f"{name}={getattr(self, name)!r}" for name in pair)
                raise ValueError(f"{first} cannot be combined with {second}: {reason}. Drop one of them.")

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in NAMES}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Version 0.1.0 also pickled what it had worked out from these.
        vars(self).update({name: value for name, value in state.items() if name in NAMES})

    @property
    def in_use(self) -> list[str]:
        """The names of the keywords that are not at their defaults."""
        values = {name: getattr(self, name) for name in NAMES}
        values["loss_scale"] = self.scale
        return [name for name, value in values.items() if value is not None and value is not False]

    @property
    def scale(self) -> Any:
        """The loss scale, or None if it is the number 1."""
        return None if isinstance(self.loss_scale, Real) and self.loss_scale == 1 else self.loss_scale

    @functools.cached_property
    def storage(self) -> Storage:
        dtype = None if self.state_dtype is None else dtype_name(self.state_dtype)
        ema = self.ema_decay is not None
        warmup = ema and self.ema_warmup
        return Storage(ema, self.master_weights, self.stochastic_rounding, dtype, ema_warmup=warmup)

    @functools.cached_property
    def step_options(self) -> StepOptions:
        directory = None if self.offload_dir is None else os.path.abspath(self.offload_dir)
        offload = None if self.offload is None else Offload(directory)
        return StepOptions(
            self.max_grad_norm, self.skip_nonfinite, self.scale, None, offload, self.norm_group
        )

    def group(self, rule: Rule, params: Sequence[Any], hypers: Mapping[str, Any]) -> Group:
        storage, limit = self.storage, self.max_tensor_norm
        return Group(rule, params, hypers, storage, self.ema_decay, self.lazy, max_tensor_norm=limit)

    def check_param(self, is_complex: bool, dtype: str, is_table: bool) -> None:
        """Refuses the keywords that cannot apply to a parameter."""
        narrow = self.storage.state_dtype in ("bfloat16", *LOW_BIT)
        if is_complex and (
            narrow or (dtype == "complex32" and (self.master_weights or self.stochastic_rounding))
        ):
            raise ValueError(
                f"A {dtype} parameter cannot have 16-bit or low-bit storage options: there is no such "
                "complex type. Give it a group with state_dtype=None and neither masters nor rounding."
            )
        for name in ("ema_decay", "offload") if is_table else ():
            if name in self.in_use:
                raise ValueError(
                    f"{name}={getattr(self, name)!r} cannot apply to a hashed table, which is updated "
                    "lazily: "
                    f"{_CONFLICTS[name, 'lazy']}. Give the table a group, or an optimizer, without {name}."
                )

    def assigned(self, rule: Rule, name: str, value: Any) -> Keywords:
        """These keywords with one changed between steps, if it may be."""
        if name in rule._defaults:
            raise AttributeError(
                f"{name}={value!r} cannot be assigned here, because {rule.__name__} has a hyper-parameter of "
                "that name. Set that in param_groups, or in a Stepper's hypers."
            )
        if name not in _ASSIGNABLE and value is not getattr(self, name):
            raise AttributeError(
                f"{name}={value!r} cannot be assigned after construction. Pass it to a new optimizer, and "
                "load this one's state_dict() there."
            )
        return replace(self, **{name: value})

    def for_group(self, rule: Rule, group: Mapping[str, Any]) -> Keywords:
        """These keywords with a parameter group's own values in their place."""
        own = {name: group[name] for name in PER_GROUP if name in group and name not in rule._defaults}
        return replace(self, **own) if own else self


NAMES = tuple(field.name for field in fields(Keywords))


def separate(rule: Rule, options: Mapping[str, Any]) -> tuple[Keywords, dict[str, Any]]:
    """Splits keyword arguments into step keywords and the rest. A rule's own names go to the rule."""
    ours = {name: value for name, value in options.items() if name in NAMES and name not in rule._defaults}
    if ours.get("offload") == "disk":
        disk.check_directory(ours.get("offload_dir"))
    return Keywords(**ours), {name: value for name, value in options.items() if name not in ours}


def _attribute(name: str) -> Any:
    def read(owner: KeywordAttributes) -> Any:
        return getattr(owner._keywords, name)

    def write(owner: KeywordAttributes, value: Any) -> None:
        owner._set_keyword(name, value)

    may = "may" if name in _ASSIGNABLE else "may not"
    read.__doc__ = f"The step keyword. It {may} be assigned between steps."
    read.__name__, read.__qualname__ = name, f"KeywordAttributes.{name}"
    return property(read, write)


class KeywordAttributes:
    """Makes each step keyword an attribute, so that an assignment is never silently ignored."""

    _keywords: Keywords

    max_grad_norm = _attribute("max_grad_norm")
    skip_nonfinite = _attribute("skip_nonfinite")
    loss_scale = _attribute("loss_scale")
    ema_decay = _attribute("ema_decay")
    master_weights = _attribute("master_weights")
    stochastic_rounding = _attribute("stochastic_rounding")
    state_dtype = _attribute("state_dtype")
    lazy = _attribute("lazy")
    offload = _attribute("offload")
    norm_group = _attribute("norm_group")
    max_tensor_norm = _attribute("max_tensor_norm")
    ema_warmup = _attribute("ema_warmup")
    in_backward = _attribute("in_backward")
    offload_dir = _attribute("offload_dir")

    def _set_keyword(self, name: str, value: Any) -> None:
        raise NotImplementedError
