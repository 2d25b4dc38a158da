"""The base of Paddle's schedulers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from stepfuse.bridge.tensors.private import untraced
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
        if not isinstance(learning_rate, (float, int)):
            raise TypeError(f"learning_rate={learning_rate!r} is not a number. Give a float.")
        if not learning_rate >= 0:
            raise ValueError(f"learning_rate={learning_rate!r} is out of range. Give a rate of at least 0.")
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
