"""The settings that travel with a table's rows, in every kind of file from format 2 on."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace

import numpy as np

from stepfuse.nn.embedding.arguments import whole_number
from stepfuse.nn.embedding.change import Change
from stepfuse.nn.embedding.index import KeyIndex
from stepfuse.nn.embedding.initializer import Initializer
from stepfuse.nn.embedding.store import Store

FUNCTION = "function"  # stands for a callable initializer, which no file holds
_KINDS = ("normal", "zeros", "ones", FUNCTION, "number")  # files hold a place in this list
WORDS = 5


@dataclass(frozen=True)
class TableSettings:
    """A table's keywords as plain values, apart from the seed, which format 1 holds too."""

    initializer: str | float
    std: float
    admit_after: int
    evict_after: int | None

    def __post_init__(self) -> None:
        Initializer("normal" if self.initializer == FUNCTION else self.initializer, self.std, 0)
        whole_number("admit_after", self.admit_after, 1)
        if self.evict_after is not None:
            whole_number("evict_after", self.evict_after, 1)

    @classmethod
    def of(cls, store: Store) -> TableSettings:
        start = store.initializer.start
        if callable(start):
            start = FUNCTION
        elif not isinstance(start, str):
            start = float(start)
        return cls(start, float(store.initializer.std), store.admit_after, store.evict_after)

    def words(self) -> list[int]:
        """The settings as 64-bit words."""
        kind, number = (
            (self.initializer, 0) if isinstance(self.initializer, str) else ("number", self.initializer)
        )
        floats = np.array([number, self.std], np.float64).view(np.int64).tolist()
        return [_KINDS.index(kind), *floats, self.admit_after, self.evict_after or 0]

    @classmethod
    def from_words(cls, words: np.ndarray) -> TableSettings:
        kind, _, _, admit_after, evict_after = words.tolist()
        number, std = words[1:3].view(np.float64).tolist()
        if not 0 <= kind < len(_KINDS):
            raise ValueError(f"its initializer is of kind {kind}")
        return cls(
            number if _KINDS[kind] == "number" else _KINDS[kind], std, admit_after, evict_after or None
        )


def check(store: Store, saved: TableSettings | None) -> None:
    """Refuses saved settings that this table cannot take on, and warns if it will lose an initializer."""
    ours = TableSettings.of(store)
    if saved is None or ours.initializer == FUNCTION:
        return
    if saved.initializer == FUNCTION:
        raise ValueError(
            f"The saved table's initializer is a function, which no file can hold, and this table has "
            f"initializer={ours.initializer!r}. Nothing was loaded. Build the table with that function, so "
            "that unknown keys read as they did."
        )
    if (ours.initializer, ours.std) not in (("normal", 1.0), (saved.initializer, saved.std)):
        warnings.warn(
            f"The saved table's initializer={saved.initializer!r} and std={saved.std} replace this table's "
            f"{ours.initializer!r} and {ours.std}. To keep an initializer through loading, give a function.",
            stacklevel=2,
        )


def restore(
    change: Change, store: Store, seed: int, saved: TableSettings | None, clock: int, untimed: list[KeyIndex]
) -> None:
    """Takes on checked settings. `untimed` are the indexes that have not recorded their keys' last use."""
    saved = saved or TableSettings.of(store)
    initializer = replace(store.initializer, seed=seed)
    if not callable(initializer.start):
        initializer = Initializer(saved.initializer, saved.std, seed)
    admit_after = store.admit_after if "admit_after" in store.chosen else saved.admit_after
    evict_after = store.evict_after if "evict_after" in store.chosen else saved.evict_after
    change.set(store, initializer=initializer, admit_after=admit_after, evict_after=evict_after)
    if evict_after is not None:
        for index in untimed:
            index.touch(change, slice(None), clock)
