"""Paddle's gradient clips. An optimizer applies one inside its update, and leaves `.grad` alone."""

from typing import Any

from stepfuse.compat.base import require
from stepfuse.lang import functions
from stepfuse.lang.expr import Expr
from stepfuse.lang.functions import minimum, norm
from stepfuse.lang.gradients import group_grad_norm

# None, ("value", low, high), ("norm", limit) or ("global_norm", limit).
Clip = tuple[Any, ...] | None


def clipped(grad: Expr, clip: Clip) -> Expr:
    """The gradient after one of Paddle's clips."""
    if clip is None:
        return grad
    kind, *limits = clip
    if kind == "value":
        return functions.clip(grad, *limits)
    return grad * minimum(limits[0] / (norm(grad) if kind == "norm" else group_grad_norm()), 1.0)


class ClipGradBase:
    """What `grad_clip` takes."""

    def _argument(self) -> Clip:
        """The clip, as the rules take it."""
        raise NotImplementedError


class _NormClip(ClipGradBase):
    _kind: str

    def __init__(self, clip_norm: float) -> None:
        self.clip_norm = float(clip_norm)
        require(self.clip_norm > 0, "clip_norm", clip_norm, "a number above 0")

    def _argument(self) -> Clip:
        return self._kind, self.clip_norm


class ClipGradByGlobalNorm(_NormClip):
    """Scales gradients by `clip_norm / max(norm, clip_norm)`. The norm spans one parameter group.

    Example:
        >>> ClipGradByGlobalNorm(1.0).clip_norm
        1.0
    """

    _kind = "global_norm"


class ClipGradByNorm(_NormClip):
    """Scales each gradient by `clip_norm / max(norm, clip_norm)`, with that gradient's own norm.

    Example:
        >>> ClipGradByNorm(2).clip_norm
        2.0
    """

    _kind = "norm"


class ClipGradByValue(ClipGradBase):
    """Limits each element of a gradient to `[min, max]`. `min` defaults to `-max`.

    Example:
        >>> ClipGradByValue(0.5).min
        -0.5
    """

    def __init__(self, max: float, min: float | None = None) -> None:
        require(min is not None or max > 0, "max", max, "a max above 0, or a min too", AssertionError)
        self.max = float(max)
        self.min = -self.max if min is None else float(min)
        require(self.min <= self.max, "min", min, f"at most max={max!r}, which comes first as in Paddle")

    def _argument(self) -> Clip:
        return "value", self.min, self.max
