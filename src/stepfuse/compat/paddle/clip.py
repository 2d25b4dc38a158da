"""Paddle's gradient clips. An optimizer applies one inside its update, and leaves `.grad` alone."""

from __future__ import annotations

from stepfuse.rules.paddle import Clip


def _limit(clip_norm: float) -> float:
    if not float(clip_norm) > 0:
        raise ValueError(f"clip_norm={clip_norm!r} is out of range. Give a number above 0.")
    return float(clip_norm)


class ClipGradBase:
    """What `grad_clip` takes."""

    def _argument(self) -> Clip:
        """The clip, as the rules take it."""
        raise NotImplementedError


class ClipGradByGlobalNorm(ClipGradBase):
    """Scales gradients by `clip_norm / max(norm, clip_norm)`. The norm spans one parameter group.

    Example:
        >>> ClipGradByGlobalNorm(1.0).clip_norm
        1.0
    """

    def __init__(self, clip_norm: float) -> None:
        self.clip_norm = _limit(clip_norm)

    def _argument(self) -> Clip:
        return "global_norm", self.clip_norm


class ClipGradByNorm(ClipGradBase):
    """Scales each gradient by `clip_norm / max(norm, clip_norm)`, with that gradient's own norm.

    Example:
        >>> ClipGradByNorm(2).clip_norm
        2.0
    """

    def __init__(self, clip_norm: float) -> None:
        self.clip_norm = _limit(clip_norm)

    def _argument(self) -> Clip:
        return "norm", self.clip_norm


class ClipGradByValue(ClipGradBase):
    """Limits each element of a gradient to `[min, max]`. `min` defaults to `-max`.

    Example:
        >>> ClipGradByValue(0.5).min
        -0.5
    """

    def __init__(self, max: float, min: float | None = None) -> None:
        if min is None and not max > 0:
            raise AssertionError(f"max={max!r} has no min to go with it. Give a max above 0, or a min.")
        self.max = float(max)
        self.min = -self.max if min is None else float(min)
        if not self.min <= self.max:
            raise ValueError(f"min={min!r} is above max={max!r}. Give max first, as in Paddle.")

    def _argument(self) -> Clip:
        return "value", self.min, self.max
