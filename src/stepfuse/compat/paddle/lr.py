"""Paddle's schedulers, as in `paddle.optimizer.lr`. `s` counts calls of `step()`, from 0."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

from stepfuse.compat import curves
from stepfuse.compat.paddle.scheduler import LRScheduler

__all__ = [
    "CosineAnnealingDecay",
    "ExponentialDecay",
    "InverseTimeDecay",
    "LRScheduler",
    "LinearWarmup",
    "MultiStepDecay",
    "NaturalExpDecay",
    "NoamDecay",
    "PiecewiseDecay",
    "PolynomialDecay",
    "StepDecay",
]


def _require(
    holds: bool, name: str, value: object, wanted: str, error: type[Exception] = AssertionError
) -> None:
    """Paddle checks most ranges with `assert`, so that is the usual error."""
    if not holds:
        raise error(f"{name}={value!r} is not valid. Give {wanted}.")


def _count(name: str, value: int, wrong_type: type[Exception] = AssertionError) -> int:
    _require(isinstance(value, int), name, value, "an int", wrong_type)
    _require(value > 0, name, value, "an int above 0")
    return value


class _GammaDecay(LRScheduler):
    _gammas = (-math.inf, math.inf)

    def __init__(self, learning_rate: float, gamma: float, last_epoch: int = -1, verbose: bool = False):
        _require(self._gammas[0] < gamma < self._gammas[1], "gamma", gamma, f"a number in {self._gammas}")
        self.gamma = gamma
        super().__init__(learning_rate, last_epoch, verbose)


class ExponentialDecay(_GammaDecay):
    """`learning_rate * gamma ** s`.

    Example:
        >>> ExponentialDecay(1.0, 0.5, last_epoch=1)()
        0.25
    """

    _gammas = (0, 1)

    def get_lr(self) -> float:
        return self.base_lr * self.gamma**self.last_epoch


class NaturalExpDecay(_GammaDecay):
    """`learning_rate * exp(-gamma * s)`.

    Example:
        >>> round(NaturalExpDecay(1.0, 0.5, last_epoch=1)(), 4)
        0.3679
    """

    _gammas = (0, math.inf)

    def get_lr(self) -> float:
        return self.base_lr * math.exp(-self.gamma * self.last_epoch)


class InverseTimeDecay(_GammaDecay):
    """`learning_rate / (1 + gamma * s)`.

    Example:
        >>> InverseTimeDecay(1.0, 0.5, last_epoch=1)()
        0.5
    """

    def get_lr(self) -> float:
        return self.base_lr / (1 + self.gamma * self.last_epoch)


class StepDecay(LRScheduler):
    """`learning_rate * gamma ** (s // step_size)`.

    Example:
        >>> StepDecay(1.0, 2, gamma=0.5, last_epoch=2)()
        0.5
    """

    def __init__(
        self,
        learning_rate: float,
        step_size: int,
        gamma: float = 0.1,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        _require(gamma < 1, "gamma", gamma, "a number below 1", ValueError)
        self.step_size, self.gamma = _count("step_size", step_size, TypeError), gamma
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr * self.gamma ** (self.last_epoch // self.step_size)


class MultiStepDecay(LRScheduler):
    """`learning_rate * gamma ** k`, where `k` milestones are at most `s`.

    Example:
        >>> MultiStepDecay(1.0, [1, 2, 9], gamma=0.5, last_epoch=2)()
        0.25
    """

    def __init__(
        self,
        learning_rate: float,
        milestones: Sequence[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        _require(isinstance(milestones, (list, tuple)), "milestones", milestones, "a list", TypeError)
        rising = all(a < b for a, b in pairwise(milestones))
        _require(rising, "milestones", milestones, "steps in increasing order", ValueError)
        _require(gamma < 1, "gamma", gamma, "a number below 1", ValueError)
        self.milestones, self.gamma = list(milestones), gamma
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr * self.gamma ** sum(mark <= self.last_epoch for mark in self.milestones)


class PiecewiseDecay(LRScheduler):
    """`values[k]` until `s` reaches `boundaries[k]`, and the last value after the last boundary.

    Example:
        >>> PiecewiseDecay([2, 4], [1.0, 0.5, 0.1], last_epoch=1)()
        0.5
    """

    def __init__(
        self, boundaries: Sequence[int], values: Sequence[float], last_epoch: int = -1, verbose: bool = False
    ) -> None:
        _require(len(boundaries) > 0, "boundaries", boundaries, "at least one", ValueError)
        _require(len(values) > len(boundaries), "values", values, "one more than boundaries", ValueError)
        self.boundaries, self.values = list(boundaries), list(values)
        super().__init__(last_epoch=last_epoch, verbose=verbose)

    def get_lr(self) -> float:
        ahead = (value for mark, value in zip(self.boundaries, self.values) if self.last_epoch < mark)
        return next(ahead, self.values[-1])


class CosineAnnealingDecay(LRScheduler):
    """`eta_min + (learning_rate - eta_min) * (1 + cos(pi * s / T_max)) / 2`, which rises again after `T_max`.

    Example:
        >>> CosineAnnealingDecay(1.0, 2, last_epoch=3)()
        1.0
    """

    def __init__(
        self,
        learning_rate: float,
        T_max: int,
        eta_min: float = 0,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        _require(isinstance(eta_min, (float, int)), "eta_min", eta_min, "a number", TypeError)
        self.T_max, self.eta_min = _count("T_max", T_max, TypeError), float(eta_min)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return curves.cosine(self.base_lr, self.eta_min, self.last_epoch / self.T_max)


class PolynomialDecay(LRScheduler):
    """`(learning_rate - end_lr) * (1 - min(s, n) / n) ** power + end_lr`, where `n = decay_steps`.

    With `cycle`, `n` grows to the next multiple of `decay_steps` whenever `s` passes it.

    Example:
        >>> PolynomialDecay(1.0, 4, end_lr=0.0, last_epoch=0)()
        0.75
    """

    def __init__(
        self,
        learning_rate: float,
        decay_steps: int,
        end_lr: float = 1e-4,
        power: float = 1.0,
        cycle: bool = False,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        _require(power > 0, "power", power, "a number above 0")
        self.decay_steps = _count("decay_steps", decay_steps)
        self.end_lr, self.power, self.cycle = end_lr, power, cycle
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        rates = self.base_lr, self.end_lr
        return curves.polynomial(*rates, self.last_epoch, self.decay_steps, self.power, self.cycle)


class NoamDecay(LRScheduler):
    """`learning_rate * d_model ** -0.5 * min(s ** -0.5, s * warmup_steps ** -1.5)`, and 0 at first.

    Example:
        >>> NoamDecay(16, 4, last_epoch=3)()
        0.125
    """

    def __init__(
        self,
        d_model: int,
        warmup_steps: int,
        learning_rate: float = 1.0,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        _require(d_model > 0, "d_model", d_model, "a number above 0", ValueError)
        _require(warmup_steps > 0, "warmup_steps", warmup_steps, "a number above 0")
        self.d_model, self.warmup_steps = d_model, warmup_steps
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        step = self.last_epoch
        shape = min(step**-0.5, step * self.warmup_steps**-1.5) if step else 0.0
        return self.base_lr * self.d_model**-0.5 * shape


class LinearWarmup(LRScheduler):
    """A line from `start_lr` to `end_lr` while `s < warmup_steps`, then `learning_rate`.

    If that is a scheduler, it is read at `s - warmup_steps`.

    Example:
        >>> LinearWarmup(StepDecay(1.0, 1, gamma=0.5), 4, 0.0, 1.0, last_epoch=4)()
        0.5
    """

    def __init__(
        self,
        learning_rate: float | LRScheduler,
        warmup_steps: int,
        start_lr: float,
        end_lr: float,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        known = isinstance(learning_rate, (float, int, LRScheduler))
        _require(known, "learning_rate", learning_rate, "a number or a scheduler", TypeError)
        if not isinstance(learning_rate, LRScheduler):
            _require(learning_rate >= 0, "learning_rate", learning_rate, "a rate of at least 0", ValueError)
        _require(end_lr > start_lr, "end_lr", end_lr, f"a rate above start_lr={start_lr}")
        self.learning_rate, self.warmup_steps = learning_rate, _count("warmup_steps", warmup_steps)
        self.start_lr, self.end_lr = start_lr, end_lr
        super().__init__(start_lr, last_epoch, verbose)

    def get_lr(self) -> float:
        if self.last_epoch < self.warmup_steps:
            return self.start_lr + (self.end_lr - self.start_lr) * self.last_epoch / self.warmup_steps
        if not isinstance(self.learning_rate, LRScheduler):
            return self.learning_rate
        self.learning_rate.step(self.last_epoch - self.warmup_steps)
        return self.learning_rate()
