"""Paddle's checks on arguments, with its error types."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping
from typing import Any

import torch

from stepfuse.compat.paddle.clip import ClipGradBase
from stepfuse.optim.core import ranges
from stepfuse.optim.core.ranges import ANY, RATE, Range, Ranges

_BETA = Range(0, 1, "[)")
RANGES: Ranges = {
    **dict.fromkeys(("lr", "learning_rate", "lr_ratio"), RATE),
    **dict.fromkeys(("beta1", "beta2"), _BETA),
    **dict.fromkeys(("epsilon", "weight_decay", "momentum", "lars_coeff", "lars_weight_decay"), Range()),
    "rescale_grad": ANY,
}
_FLAGS = ("amsgrad", "use_nesterov")


def settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Checked group keys, as plain numbers and flags. Tensors are kept, to be read at every step."""
    found = dict(given)
    if "weight_decay" in found and found["weight_decay"] is None:
        found["weight_decay"] = 0.0
    ranges.check(found, RANGES)
    for name, value in found.items():
        if name in _FLAGS:
            found[name] = bool(value)
        elif name in RANGES and (name == "weight_decay" or not isinstance(value, torch.Tensor)):
            found[name] = float(value)  # Paddle reads a tensor decay only once
    return found


def checked_clip(grad_clip: Any) -> ClipGradBase | None:
    if grad_clip is not None and not isinstance(grad_clip, ClipGradBase):
        raise TypeError(
            f"grad_clip={grad_clip!r} is not a clip. Give None, ClipGradByGlobalNorm, ClipGradByNorm or "
            "ClipGradByValue."
        )
    return grad_clip


def required_name(name: str | None, argument: str) -> str:
    if name is None:
        raise ValueError(f"{argument} goes by name, but a parameter has none. Give (name, parameter) pairs.")
    return name


class Callback:
    """A caller's function, needed only when a group is added. A lambda does not stop a pickle."""

    def __init__(self, argument: str, function: Callable[[Any], Any] | None) -> None:
        if function is not None and not callable(function):
            raise TypeError(f"{argument}={function!r} is not callable. Give a function, or None.")
        self._argument, self._function = argument, function

    def __call__(self, value: Any) -> Any:
        if self._function is None:
            raise RuntimeError(
                f"{self._argument} could not be pickled with this optimizer, so a new group cannot be added. "
                "Use a function defined at the top of a module."
            )
        return self._function(value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Callback:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            pickle.dumps(self._function)
        except (pickle.PicklingError, AttributeError, TypeError):
            return Callback, (self._argument, None)
        return Callback, (self._argument, self._function)
