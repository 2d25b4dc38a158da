"""The row that a key starts with. It depends on the key and the seed, never on when the key arrived."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

import numpy as np
import torch

from stepfuse.nn.embedding import routines
from stepfuse.nn.embedding.arguments import flat_rows
from stepfuse.nn.embedding.index import run

Start = str | float | Callable[[torch.Tensor], torch.Tensor]
_CONSTANTS = {"zeros": 0.0, "ones": 1.0}


@functools.cache
def _normal_quantiles() -> np.ndarray:
    """Picking from a list needs no floating point, so a row has the same bits in any batch."""
    levels = (torch.arange(2**16, dtype=torch.float64, device="cpu") + 0.5) / 2**16
    return torch.special.ndtri(levels).float().numpy()


@dataclass(frozen=True)
class Initializer:
    """Checked values of a table's `initializer`, `std` and `seed`."""

    start: Start
    std: float
    seed: int

    def __post_init__(self) -> None:
        remedy = "Give 'normal', 'zeros', 'ones', a finite number, or a function from keys to rows."
        if isinstance(self.start, str | Real):
            named = self.start in ("normal", *_CONSTANTS)
            if not (named or (isinstance(self.start, Real) and math.isfinite(self.start))):
                raise ValueError(f"initializer={self.start!r} is not known. {remedy}")
        elif not callable(self.start):
            raise TypeError(f"initializer={self.start!r} is not supported. {remedy}")
        if not isinstance(self.std, Real):
            raise TypeError(f"std={self.std!r} is not a number. Give a finite number of 0 or more.")
        if not 0 <= self.std < math.inf:
            raise ValueError(f"std={self.std!r} is out of range. Give a finite number of 0 or more.")

    def rows(self, keys: np.ndarray, like: torch.Tensor) -> torch.Tensor:
        """The keys' first rows, with the width, dtype and device of `like`."""
        shape = (len(keys), like.shape[1])
        if not len(keys):
            return like.new_empty(shape)
        if callable(self.start):
            rows = self.start(torch.tensor(keys, device=like.device))
            return flat_rows("The initializer's result", rows, shape[:1], like)
        if self.start != "normal":
            return like.new_full(shape, _CONSTANTS[self.start] if isinstance(self.start, str) else self.start)
        drawn = np.empty(shape, np.float32)
        run(routines.draw_rows, keys, len(keys), self.seed, _normal_quantiles(), shape[1], drawn)
        return torch.from_numpy(drawn).mul_(self.std).to(like.device, like.dtype)
