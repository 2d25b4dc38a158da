"""The keywords that every optimizer takes: their defaults and ranges, and which of them combine."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from stepfuse import forks
from stepfuse.compiler.storage import LOW_BIT, Storage
from stepfuse.ir.dtypes import dtype_name
from stepfuse.lang.rule import Rule
from stepfuse.runtime import disk
from stepfuse.step.request import Group, Offload, StepOptions

# Raises unless the named keyword may have this value.
Check = Callable[[str, Any], None]


def _number(wanted: str, holds: Callable[[Any], bool]) -> Check:
    def check(name: str, value: Any) -> None:
        is_array = hasattr(value, "shape") and math.prod(value.shape) == 1
        if isinstance(value, bool) or not (isinstance(value, Real) or is_array):
            raise TypeError(f"{name}={value!r} is not a number. Give {wanted}.")
        if not getattr(value, "is_cuda", False) and not holds(value):  # reading a GPU's value would wait
            raise ValueError(f"{name}={value!r} is out of range. Give {wanted}.")

    return check


def _flag(name: str, value: Any) -> None:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name}={value!r} is not a flag. Give True or False.")


def _dtype(*names: str) -> Check:
    def check(name: str, value: Any) -> None:
        if dtype_name(value) not in names:
            raise ValueError(f"{name}={value!r} is not supported. Give None or one of {names}.")

    return check


def _place(name: str, value: Any) -> None:
    if value not in ("cpu", "disk"):
        raise ValueError(f"{name}={value!r} is not supported. Give None, 'cpu' or 'disk'.")


_LIMIT = _number("None, or a number above 0", lambda value: value > 0)
_SCALE = _number("a finite number above 0", lambda value: 0 < value < math.inf)
_DECAY = _number("None, or a number in [0, 1]", lambda value: 0 <= value <= 1)


KEYWORDS: dict[str, Keyword] = {}  # filled by their declarations


class Keyword(property):
    """The declaration of one step keyword, which is also its attribute on an optimizer.

    Args:
        per_group: Whether a parameter group may have a value of its own.
        assignable: Whether it may change between steps.
        saved: Whether it shapes training, and so goes in checkpoints. The others say where things are kept.
    """

    def __init__(
        self,
        default: Any,
        check: Check | None = None,
        *,
        per_group: bool = False,
        assignable: bool = False,
        saved: bool = True,
    ) -> None:
        self.default, self.check = default, check
        self.per_group, self.assignable, self.saved = per_group, assignable, saved

    def __set_name__(self, owner: type, name: str) -> None:
        def read(owner: KeywordAttributes) -> Any:
            return getattr(owner._keywords, name)

        def write(owner: KeywordAttributes, value: Any) -> None:
            owner._set_keyword(name, value)

        may = "may" if self.assignable else "may not"
        read.__doc__ = f"The step keyword. It {may} be assigned between steps."
        read.__name__, read.__qualname__ = name, f"{owner.__name__}.{name}"
        super().__init__(read, write)
        KEYWORDS[name] = self


class KeywordAttributes:
    """The step keywords. Each is an attribute, so that an assignment is never silently ignored."""

    max_grad_norm = Keyword(None, _LIMIT, assignable=True)
    max_tensor_norm = Keyword(None, _LIMIT, per_group=True, assignable=True)
    skip_nonfinite = Keyword(False, _flag, assignable=True)
    loss_scale = Keyword(1.0, _SCALE, assignable=True)
    ema_decay = Keyword(None, _DECAY, per_group=True, assignable=True)
    ema_warmup = Keyword(True, _flag, per_group=True)
    master_weights = Keyword(False, _flag, per_group=True)
    stochastic_rounding = Keyword(None, _flag, per_group=True)  # by default, unless there are masters
    state_dtype = Keyword(None, _dtype("float32", "bfloat16", *LOW_BIT), per_group=True)
    lazy = Keyword(False, _flag, per_group=True)
    grad_dtype = Keyword(None, _dtype("int8"))
    in_backward = Keyword(False, _flag, saved=False)
    offload = Keyword(None, _place, saved=False)
    offload_dir = Keyword(None, saved=False)
    norm_group = Keyword(None, saved=False)

    _keywords: Keywords
    # The names that the constructor was given, which a load leaves alone. Older pickles do not say.
    _chosen: Collection[str] = KEYWORDS

    def _set_keyword(self, name: str, value: Any) -> None:
        raise NotImplementedError


NAMES = tuple(KEYWORDS)
PER_GROUP = tuple(name for name in NAMES if KEYWORDS[name].per_group)
_ALTERNATIVES = ("master_weights", "stochastic_rounding")  # to choose one is to decline the other
_CONFLICTS = {
    _ALTERNATIVES: "a master copy keeps the bits that rounding would drop",
    ("ema_decay", "lazy"): "the average of the rows that a step leaves out would go stale",
    ("grad_dtype", "in_backward"): "each is a way to take the gradients out of memory",
    ("offload", "lazy"): "offloading moves whole tensors, so a step would not be lazy",
}
KEEP_GRADIENTS = (
    "To keep the gradients until step(), use grad_dtype='int8' in place of in_backward, or add offload='cpu'."
)


def needs_all_gradients(what: str) -> ValueError:
    """The error for something that an update during backward cannot do."""
    return ValueError(
        f"{what} cannot be combined with in_backward=True alone: it needs all the gradients at once. "
        f"{KEEP_GRADIENTS} To clip within backward, use max_tensor_norm."
    )


class Keywords:
    """Checked values of the step keywords, each as an attribute. It never changes.

    Attributes:
        given: The values that were asked for. The others have their defaults.
    """

    def __init__(self, rounds_by_default: bool = True, /, **given: Any) -> None:
        self.given, self._rounds_by_default = given, rounds_by_default
        for name, keyword in KEYWORDS.items():
            value = given.get(name, keyword.default)
            if keyword.check is not None and value is not keyword.default:
                keyword.check(name, value)
            setattr(self, name, value)
        if given.get("stochastic_rounding") is None:
            self.stochastic_rounding = rounds_by_default and not self.master_weights
        self._check_together()

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def _check_together(self) -> None:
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

    @property
    def in_use(self) -> list[str]:
        """The names of the keywords that have been turned on."""
        values = {**self.given, "loss_scale": self.scale}
        return [name for name, value in values.items() if value is not None and value is not False]

    @property
    def scale(self) -> Any:
        """The loss scale, or None if it is the number 1."""
        return None if isinstance(self.loss_scale, Real) and self.loss_scale == 1 else self.loss_scale

    @forks.cached_property
    def storage(self) -> Storage:
        dtype = None if self.state_dtype is None else dtype_name(self.state_dtype)
        ema = self.ema_decay is not None
        warmup = ema and self.ema_warmup
        return Storage(ema, self.master_weights, self.stochastic_rounding, dtype, ema_warmup=warmup)

    @forks.cached_property
    def step_options(self) -> StepOptions:
        directory = None if self.offload_dir is None else os.path.abspath(self.offload_dir)
        offload = None if self.offload is None else Offload(directory)
        norm, skips = self.max_grad_norm, self.skip_nonfinite
        return StepOptions(norm, skips, self.scale, offload=offload, norm_group=self.norm_group)

    def group(self, rule: Rule, params: Sequence[Any], hypers: Mapping[str, Any]) -> Group:
        storage, limit = self.storage, self.max_tensor_norm
        return Group(rule, params, hypers, storage, self.ema_decay, self.lazy, max_tensor_norm=limit)

    def check_param(self, is_complex: bool, dtype: str, is_table: bool) -> None:
        """Refuses the keywords that cannot apply to a parameter."""
        narrow = self.storage.state_dtype in ("bfloat16", *LOW_BIT)
        if is_complex and (narrow or (dtype == "complex32" and self.master_weights)):
            raise ValueError(
                f"A {dtype} parameter cannot have 16-bit or low-bit storage options: there is no such "
                "complex type. Give it a group with state_dtype=None and no masters."
            )
        for name in ("ema_decay", "offload") if is_table else ():
            if name in self.in_use:
                raise ValueError(
                    f"{name}={getattr(self, name)!r} cannot apply to a hashed table, which is updated "
                    "lazily: "
                    f"{_CONFLICTS[name, 'lazy']}. Give the table a group, or an optimizer, without {name}."
                )

    def replace(self, **changes: Any) -> Keywords:
        return Keywords(self._rounds_by_default, **{**self.given, **changes})

    def resumed(self, saved: Mapping[str, Any], chosen: Collection[str]) -> Keywords:
        """These keywords with a checkpoint's in their place, but for the `chosen` names."""
        if not saved:
            return self
        fixed = {name for name, keyword in KEYWORDS.items() if keyword.saved and not keyword.assignable}
        kept = {name: value for name, value in self.given.items() if name in chosen or name not in fixed}
        restored = restorable(saved, {n: v for n, v in kept.items() if n in chosen or hasattr(v, "shape")})
        try:
            return Keywords(self._rounds_by_default, **{**kept, **restored})
        except ValueError as error:
            raise cannot_resume(restored, error) from None

    def assigned(self, rule: Rule, name: str, value: Any) -> Keywords:
        """These keywords with one changed between steps, if it may be."""
        if name in rule._defaults:
            raise AttributeError(
                f"{name}={value!r} cannot be assigned here, because {rule.__name__} has a hyper-parameter of "
                "that name. Set that in param_groups, or in a Stepper's hypers."
            )
        if not KEYWORDS[name].assignable and value is not getattr(self, name):
            raise AttributeError(
                f"{name}={value!r} cannot be assigned after construction. Pass it to a new optimizer, and "
                "load this one's state_dict() there."
            )
        return self.replace(**{name: value})

    def for_group(self, rule: Rule, group: Mapping[str, Any]) -> Keywords:
        """These keywords with a parameter group's own values in their place."""
        own = {name: group[name] for name in PER_GROUP if name in group and name not in rule._defaults}
        if group.get("differentiable"):  # autograd cannot follow the rounding
            return Keywords(False, **{**self.given, **own})
        return self.replace(**own) if own else self


def storable(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of some keywords that go in a checkpoint, as values that any loader accepts."""
    found = {}
    for name, value in values.items():
        if not KEYWORDS[name].saved:
            continue
        if isinstance(value, (bool, np.bool_)):
            value = bool(value)
        elif value is not None:
            value = dtype_name(value) if name.endswith("_dtype") else float(value)
        found[name] = value
    return found


def restorable(saved: Mapping[str, Any], chosen: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's keywords, without those that the caller has chosen otherwise."""
    if unknown := saved.keys() - KEYWORDS:
        raise ValueError(f"The checkpoint has the unknown step keywords {sorted(unknown)}. Upgrade stepfuse.")
    overruled = set(chosen)
    if any(map(chosen.get, _ALTERNATIVES)):
        overruled.update(_ALTERNATIVES)
    if chosen.get("in_backward"):
        overruled.add("grad_dtype")
    return {name: value for name, value in saved.items() if name not in overruled and KEYWORDS[name].saved}


def cannot_resume(restored: Mapping[str, Any], error: ValueError) -> ValueError:
    """The error for keywords from a checkpoint that the optimizer cannot take."""
    return ValueError(
        f"The checkpoint was trained with {dict(restored)}, which cannot go on here. {error} To leave one "
        "of the checkpoint's keywords out, give the constructor another value for it, such as None."
    )


def separate(
    rule: Rule, options: Mapping[str, Any], rounds_by_default: bool = True
) -> tuple[Keywords, dict[str, Any]]:
    """Splits keyword arguments into step keywords and the rest. A rule's own names go to the rule."""
    ours = {name: value for name, value in options.items() if name in NAMES and name not in rule._defaults}
    if ours.get("offload") == "disk":
        disk.check_directory(ours.get("offload_dir"))
    rest = {name: value for name, value in options.items() if name not in ours}
    return Keywords(rounds_by_default, **ours), rest
