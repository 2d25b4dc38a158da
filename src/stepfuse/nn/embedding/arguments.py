"""What callers give a table: keys, rows and settings. All is checked before it reaches native code."""

import functools
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from stepfuse.bridge.tensors.private import is_plain
from stepfuse.nn.embedding import routines

Start = str | float | Callable[[torch.Tensor], torch.Tensor]
FUNCTION = "function"  # in a file, it stands for a callable initializer
_CONSTANTS = {"zeros": 0.0, "ones": 1.0}
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint32, torch.uint16, torch.uint8)


def whole_number(name: str, value: Any, low: int, high: int = 2**31 - 1) -> int:
    """An integer argument in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name}={value!r} is not an integer. Give one in [{low}, {high}].")
    if not low <= int(value) <= high:
        raise ValueError(f"{name}={value!r} is out of range. Give an integer in [{low}, {high}].")
    return int(value)


def _tensor(name: str, value: Any, dtype: torch.dtype | None, remedy: str) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        tensor = value
    else:
        try:
            given = value.copy() if isinstance(value, np.ndarray) else value  # torch lacks negative strides
            tensor = torch.as_tensor(given, dtype=dtype, device="cpu")
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise TypeError(f"{name} ({type(value).__name__}) cannot be read: {error}. {remedy}") from None
    if not is_plain(tensor):
        raise TypeError(
            f"{name} ({type(tensor).__name__}, {tensor.layout}, on {tensor.device}) is not a dense tensor "
            f"with real storage. {remedy}"
        )
    return tensor.detach().resolve_neg()


def flat_keys(keys: Any, name: str = "keys") -> tuple[np.ndarray, tuple[int, ...]]:
    """A private copy of the keys as one run of int64 on the host, and their shape."""
    remedy = "Give integers in [-2**63, 2**63), such as an int64 tensor."
    tensor = _tensor(name, keys, None, remedy)
    if tensor.dtype not in _INTEGERS and (isinstance(keys, torch.Tensor) or tensor.numel()):
        raise TypeError(f"{name} has dtype {tensor.dtype}. {remedy}")
    copy = tensor.to("cpu", torch.int64, copy=True, memory_format=torch.contiguous_format)
    return copy.numpy().reshape(-1), tuple(tensor.shape)


def flat_rows(name: str, values: Any, shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
    """Values for keys of `shape`, as a matrix with the width, dtype and device of `like`."""
    wanted = (*shape, like.shape[1])
    remedy = f"Give real numbers of shape {wanted}, one row for each key."
    tensor = _tensor(name, values, like.dtype, remedy)
    if tensor.is_complex():
        raise TypeError(f"{name} has dtype {tensor.dtype}. {remedy}")
    if tensor.shape != wanted:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}. {remedy}")
    return tensor.to(like.device, like.dtype).reshape(-1, like.shape[1])


@functools.cache
def _normal_quantiles() -> np.ndarray:
    """Picking from a list needs no floating point, so a row has the same bits in any batch."""
    levels = (torch.arange(2**16, dtype=torch.float64, device="cpu") + 0.5) / 2**16
    return torch.special.ndtri(levels).float().numpy()


@dataclass
class Settings:
    """A table's keywords, which travel with its rows in every kind of file."""

    initializer: Start
    std: float
    seed: int
    admit_after: int
    evict_after: int | None
    chosen: tuple[str, ...] = ()  # of the last two, those given to the constructor; no file replaces them

    def __post_init__(self) -> None:
        start = self.initializer
        remedy = "Give 'normal', 'zeros', 'ones', a finite number, or a function from keys to rows."
        if isinstance(start, str | Real):
            named = start in ("normal", *_CONSTANTS)
            if not (named or (isinstance(start, Real) and math.isfinite(start))):
                raise ValueError(f"initializer={start!r} is not known. {remedy}")
        elif not callable(start):
            raise TypeError(f"initializer={start!r} is not supported. {remedy}")
        if not isinstance(self.std, Real):
            raise TypeError(f"std={self.std!r} is not a number. Give a finite number of 0 or more.")
        if not 0 <= self.std < math.inf:
            raise ValueError(f"std={self.std!r} is out of range. Give a finite number of 0 or more.")
        self.seed = whole_number("seed", self.seed, -(2**63), 2**63 - 1)
        self.admit_after = whole_number("admit_after", self.admit_after, 1)
        if self.evict_after is not None:
            self.evict_after = whole_number("evict_after", self.evict_after, 1)

    def first_rows(self, keys: np.ndarray, like: torch.Tensor) -> torch.Tensor:
        """The rows that keys start with, in the width, dtype and device of `like`, whenever they arrive."""
        start, shape = self.initializer, (len(keys), like.shape[1])
        if not len(keys):
            return like.new_empty(shape)
        if callable(start):
            rows = start(torch.tensor(keys, device=like.device))
            return flat_rows("The initializer's result", rows, shape[:1], like)
        if start != "normal":
            return like.new_full(shape, _CONSTANTS[start] if isinstance(start, str) else start)
        drawn = np.empty(shape, np.float32)
        routines.run(routines.draw_rows, keys, len(keys), self.seed, _normal_quantiles(), shape[1], drawn)
        return torch.from_numpy(drawn).mul_(self.std).to(like.device, like.dtype)

    def saved(self) -> dict[str, Any]:
        """What a file holds beside the seed, from format 2 on."""
        start = FUNCTION if callable(self.initializer) else self.initializer
        return {
            "initializer": start if isinstance(start, str) else float(start),
            "std": float(self.std),
            "admit_after": self.admit_after,
            "evict_after": self.evict_after,
        }

    def after_loading(self, seed: int, saved: Mapping[str, Any]) -> "Settings":
        """The settings that a file leaves the table with. It warns if the table will lose an initializer."""
        kept = (*self.chosen, "initializer", "std") if callable(self.initializer) else self.chosen
        taken = {name: value for name, value in saved.items() if name not in kept}
        if taken.get("initializer") == FUNCTION:
            raise ValueError(
                f"The saved table's initializer is a function, which no file can hold, and this table has "
                f"initializer={self.initializer!r}. Nothing was loaded. Build the table with that function, "
                "so that unknown keys read as they did."
            )
        new = replace(self, seed=seed, **taken)
        if (self.initializer, self.std) not in (("normal", 1.0), (new.initializer, new.std)):
            warnings.warn(
                f"The saved table's initializer={new.initializer!r} and std={new.std} replace this table's "
                f"{self.initializer!r} and {self.std}. To keep one through loading, give a function.",
                stacklevel=2,
            )
        return new
