"""MindSpore's schedules, which are functions of the step `s` from 0 up, and its other forms of rate."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from stepfuse.compat.base import cosine, polynomial, require
from stepfuse.optim.core.ranges import Range

POSITIVE, NON_NEGATIVE = Range(ends="()"), Range(ends="[)")


def number(name: str, value: Any, allowed: Range, kinds: tuple[type, ...] = (float, int)) -> Any:
    """A checked number, as the first of its `kinds`. MindSpore is strict about those."""
    wanted = f"a value of type {' or '.join(kind.__name__ for kind in kinds)}"
    require(isinstance(value, kinds) and not isinstance(value, bool), name, value, wanted, TypeError)
    require(allowed.holds(value), name, value, f"a value in {allowed}")
    return kinds[0](value)


def flag(name: str, value: Any) -> bool:
    require(isinstance(value, bool), name, value, "True or False", TypeError)
    return value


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
        self.decay_steps = number("decay_steps", decay_steps, POSITIVE, (int,))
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
        self.decay_steps = number("decay_steps", decay_steps, POSITIVE, (int,))
        require(min_lr < max_lr, "min_lr", min_lr, f"a rate below max_lr={max_lr}")

    def construct(self, global_step: int) -> float:
        return cosine(self.max_lr, self.min_lr, min(global_step / self.decay_steps, 1))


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
        self.decay_steps = number("decay_steps", decay_steps, POSITIVE, (int,))
        self.power = number("power", power, POSITIVE)
        self.update_decay_steps = flag("update_decay_steps", update_decay_steps)

    def construct(self, global_step: int) -> float:
        rates = self.learning_rate, self.end_learning_rate
        return polynomial(*rates, global_step, self.decay_steps, self.power, self.update_decay_steps)


class WarmUpLR(LearningRateSchedule):
    """`learning_rate * min(s / warmup_steps, 1)`, so the first step's rate is 0.

    Example:
        >>> WarmUpLR(1.0, 4)(1)
        0.25
    """

    def __init__(self, learning_rate: float, warmup_steps: int) -> None:
        self.learning_rate = number("learning_rate", learning_rate, NON_NEGATIVE)
        self.warmup_steps = number("warmup_steps", warmup_steps, POSITIVE, (int,))

    def construct(self, global_step: int) -> float:
        return self.learning_rate * min(global_step / self.warmup_steps, 1)


class RateList(LearningRateSchedule):
    """One given rate for each step."""

    def __init__(self, rates: list[float]) -> None:
        self.rates = rates

    def construct(self, global_step: int) -> float:
        if global_step >= len(self.rates):
            raise RuntimeError(
                f"The list of learning rates has {len(self.rates)} entries, and this is step "
                f"{global_step + 1}. Give a rate for every step, or a schedule."
            )
        return self.rates[global_step]


def rate(name: str, value: Any) -> float | torch.Tensor | LearningRateSchedule:
    """A checked rate. A 0-d tensor is kept, so that it is read at every step."""
    if isinstance(value, LearningRateSchedule):
        return value
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
        if value.ndim > 1:
            raise ValueError(f"{name} has shape {tuple(value.shape)}. Give one rate, or one for each step.")
        checked = rate(name, value.tolist())
        return value if isinstance(value, torch.Tensor) and value.ndim == 0 else checked
    if isinstance(value, (int, float)):
        return number(name, value, NON_NEGATIVE)
    is_list = isinstance(value, Iterable) and not isinstance(value, (str, bytes, Mapping, set))
    require(is_list, name, value, "a number, a tensor, a rate for each step, or a schedule", TypeError)
    items = [item.tolist() if hasattr(item, "tolist") else item for item in value]
    require(bool(items), name, items, "a rate for each step")
    return RateList([number(f"{name}[{index}]", item, NON_NEGATIVE) for index, item in enumerate(items)])
