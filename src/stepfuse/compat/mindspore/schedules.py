"""MindSpore's schedules. Each is a function of the step `s`, counted from 0, and keeps no state."""

from __future__ import annotations

import math
from typing import Any

from stepfuse.compat import curves
from stepfuse.compat.mindspore.arguments import NON_NEGATIVE, POSITIVE, count, flag, number


class LearningRateSchedule:
    """The base of schedules. Override `construct`, and call the object for a step's rate.

    Example:
        >>> class Halving(LearningRateSchedule):
        ...     def construct(self, global_step):
        ...         return 0.5**global_step
        >>> Halving()(2)
        0.25
    """

    def construct(self, global_step: int) -> Any:
        """The rate of a step."""
        raise NotImplementedError(f"{type(self).__name__} gives no rate. Define construct(global_step).")

    def __call__(self, global_step: Any) -> float:
        step = global_step.item() if hasattr(global_step, "item") else global_step
        if step < 0:
            raise ValueError(f"global_step={step} is negative. Count steps from 0.")
        return float(self.construct(step))


class _PeriodicDecay(LearningRateSchedule):
    def __init__(
        self, learning_rate: float, decay_rate: float, decay_steps: int, is_stair: bool = False
    ) -> None:
        self.learning_rate = number("learning_rate", learning_rate, POSITIVE)
        self.decay_rate = number("decay_rate", decay_rate, POSITIVE)
        self.decay_steps = count("decay_steps", decay_steps)
        self.is_stair = flag("is_stair", is_stair)

    def _periods(self, step: int) -> float:
        return step // self.decay_steps if self.is_stair else step / self.decay_steps


class ExponentialDecayLR(_PeriodicDecay):
    """`learning_rate * decay_rate ** p`, where `p = s / decay_steps`, floored if `is_stair`.

    Example:
        >>> ExponentialDecayLR(1.0, 0.5, 10)(20)
        0.25
    """

    def construct(self, global_step: int) -> float:
        return self.learning_rate * self.decay_rate ** self._periods(global_step)


class InverseDecayLR(_PeriodicDecay):
    """`learning_rate / (1 + decay_rate * p)`, where `p = s / decay_steps`, floored if `is_stair`.

    Example:
        >>> InverseDecayLR(1.0, 0.5, 10)(20)
        0.5
    """

    def construct(self, global_step: int) -> float:
        return self.learning_rate / (1 + self.decay_rate * self._periods(global_step))


class NaturalExpDecayLR(_PeriodicDecay):
    """`learning_rate * exp(-decay_rate * s)`. With `is_stair`, `s` is floored to a multiple of `decay_steps`.

    MindSpore documents `s / decay_steps` in the exponent, but computes this.

    Example:
        >>> round(NaturalExpDecayLR(1.0, 0.5, 10)(2), 4)
        0.3679
    """

    def construct(self, global_step: int) -> float:
        steps = self._periods(global_step) * self.decay_steps
        return self.learning_rate * math.exp(-self.decay_rate * steps)


class CosineDecayLR(LearningRateSchedule):
    """Half a cosine wave from `max_lr` to `min_lr` over `decay_steps`, and `min_lr` from then on.

    Example:
        >>> CosineDecayLR(0.25, 1.0, 10)(30)
        0.25
    """

    def __init__(self, min_lr: float, max_lr: float, decay_steps: int) -> None:
        self.min_lr = number("min_lr", min_lr, NON_NEGATIVE)
        self.max_lr = number("max_lr", max_lr, POSITIVE)
        self.decay_steps = count("decay_steps", decay_steps)
        if min_lr >= max_lr:
            raise ValueError(f"min_lr={min_lr} is not below max_lr={max_lr}. Give the smaller rate first.")

    def construct(self, global_step: int) -> float:
        return curves.cosine(self.max_lr, self.min_lr, min(global_step / self.decay_steps, 1))


class PolynomialDecayLR(LearningRateSchedule):
    """`(learning_rate - end) * (1 - min(s, n) / n) ** power + end`, where `n = decay_steps`.

    With `update_decay_steps`, `n` grows to the next multiple of `decay_steps` whenever `s` passes it.

    Example:
        >>> PolynomialDecayLR(1.0, 0.0, 10, 2.0)(5)
        0.25
    """

    def __init__(
        self,
        learning_rate: float,
        end_learning_rate: float,
        decay_steps: int,
        power: float,
        update_decay_steps: bool = False,
    ) -> None:
        self.learning_rate = number("learning_rate", learning_rate, POSITIVE)
        self.end_learning_rate = number("end_learning_rate", end_learning_rate, NON_NEGATIVE)
        self.decay_steps = count("decay_steps", decay_steps)
        self.power = number("power", power, POSITIVE)
        self.update_decay_steps = flag("update_decay_steps", update_decay_steps)

    def construct(self, global_step: int) -> float:
        rates = self.learning_rate, self.end_learning_rate
        return curves.polynomial(*rates, global_step, self.decay_steps, self.power, self.update_decay_steps)


class WarmUpLR(LearningRateSchedule):
    """`learning_rate * min(s / warmup_steps, 1)`, so the first step's rate is 0.

    Example:
        >>> WarmUpLR(1.0, 4)(1)
        0.25
    """

    def __init__(self, learning_rate: float, warmup_steps: int) -> None:
        self.learning_rate = number("learning_rate", learning_rate, NON_NEGATIVE)
        self.warmup_steps = count("warmup_steps", warmup_steps)

    def construct(self, global_step: int) -> float:
        return self.learning_rate * min(global_step / self.warmup_steps, 1)
