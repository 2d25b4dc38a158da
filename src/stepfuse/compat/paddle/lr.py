"""Paddle's schedulers, as in `paddle.optimizer.lr`. `s` counts calls of `step()`, from 0."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from stepfuse.bridge.tensors.private import untraced
from stepfuse.compat.base import cosine, polynomial, require
from stepfuse.step.checkpoints import FORMAT, require_known_format


class LRScheduler:
    """A rate that moves when told to: `scheduler()` is the rate, and `scheduler.step()` advances it.

    Subclasses define `get_lr()` from `base_lr` and `last_epoch`, which is `s` in the formulas.

    Args:
        last_epoch: The last step already taken. The default starts at `s = 0`.
        verbose: Print each new rate.

    Example:
        >>> class Halving(LRScheduler):
        ...     def get_lr(self):
        ...         return self.base_lr * 0.5**self.last_epoch
        >>> scheduler = Halving(1.0)
        >>> scheduler.step()
        >>> scheduler()
        0.5
    """

    def __init__(self, learning_rate: float = 0.1, last_epoch: int = -1, verbose: bool = False) -> None:
        require(isinstance(learning_rate, (float, int)), "learning_rate", learning_rate, "a float", TypeError)
        require(learning_rate >= 0, "learning_rate", learning_rate, "a rate of at least 0")
        self.base_lr = self.last_lr = float(learning_rate)
        self.last_epoch, self.verbose = last_epoch, verbose
        self.step()

    def __call__(self) -> float:
        return self.last_lr

    def get_lr(self) -> float:
        """The rate at `last_epoch`."""
        raise NotImplementedError(f"{type(self).__name__} gives no rate. Define get_lr().")

    @untraced  # a traced change would reach the optimizer only after the graph has run
    def step(self, epoch: int | None = None) -> None:
        """Moves on by one step, or to `epoch`."""
        epoch = self.last_epoch + 1 if epoch is None else int(epoch)
        if epoch < 0:
            raise ValueError(f"epoch={epoch} is negative. Count from 0, with last_epoch at least -1.")
        self.last_epoch = epoch
        self.last_lr = float(self.get_lr())
        if self.verbose:
            print(f"{type(self).__name__}: the rate of epoch {epoch} is {self.last_lr}")

    def state_dict(self) -> dict[str, Any]:
        """How far the schedule has got. Its shape belongs to the constructor."""
        return {"stepfuse_format": FORMAT, "last_epoch": int(self.last_epoch), "last_lr": self.last_lr}

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continues from `state_dict()`, or from what Paddle's own scheduler saved."""
        require_state(state_dict)
        self.last_epoch, self.last_lr = int(state_dict["last_epoch"]), float(state_dict["last_lr"])

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """`set_state_dict`, under torch's name."""
        self.set_state_dict(state_dict)


def require_state(state_dict: Any) -> None:
    """Refuses what is not a scheduler's checkpoint."""
    if not (isinstance(state_dict, Mapping) and {"last_epoch", "last_lr"} <= state_dict.keys()):
        raise RuntimeError(
            f"The scheduler's state is {state_dict!r}, without last_epoch and last_lr. "
            "Give what a scheduler's state_dict() returned."
        )
    require_known_format(state_dict.get("stepfuse_format", FORMAT))


def _count(name: str, value: int, wrong_type: type[Exception] = AssertionError) -> int:
    """A number of steps. Paddle checks most ranges with `assert`, so that is the usual error."""
    require(isinstance(value, int), name, value, "an int", wrong_type)
    require(value > 0, name, value, "an int above 0", AssertionError)
    return value


class _GammaDecay(LRScheduler):
    _gammas = (-math.inf, math.inf)

    def __init__(self, learning_rate: float, gamma: float, last_epoch: int = -1, verbose: bool = False):
        low, high = self._gammas
        require(low < gamma < high, "gamma", gamma, f"a number in {self._gammas}", AssertionError)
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
        require(gamma < 1, "gamma", gamma, "a number below 1")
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
        require(isinstance(milestones, (list, tuple)), "milestones", milestones, "a list", TypeError)
        rising = all(a < b for a, b in pairwise(milestones))
        require(rising, "milestones", milestones, "steps in increasing order")
        require(gamma < 1, "gamma", gamma, "a number below 1")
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
        require(len(boundaries) > 0, "boundaries", boundaries, "at least one")
        require(len(values) > len(boundaries), "values", values, "one more than boundaries")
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
        require(isinstance(eta_min, (float, int)), "eta_min", eta_min, "a number", TypeError)
        self.T_max, self.eta_min = _count("T_max", T_max, TypeError), float(eta_min)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return cosine(self.base_lr, self.eta_min, self.last_epoch / self.T_max)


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
        require(power > 0, "power", power, "a number above 0", AssertionError)
        self.decay_steps = _count("decay_steps", decay_steps)
        self.end_lr, self.power, self.cycle = end_lr, power, cycle
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        rates = self.base_lr, self.end_lr
        return polynomial(*rates, self.last_epoch, self.decay_steps, self.power, self.cycle)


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
        require(d_model > 0, "d_model", d_model, "a number above 0")
        require(warmup_steps > 0, "warmup_steps", warmup_steps, "a number above 0", AssertionError)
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
        require(known, "learning_rate", learning_rate, "a number or a scheduler", TypeError)
        if not isinstance(learning_rate, LRScheduler):
            require(learning_rate >= 0, "learning_rate", learning_rate, "a rate of at least 0")
        require(end_lr > start_lr, "end_lr", end_lr, f"a rate above start_lr={start_lr}", AssertionError)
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
