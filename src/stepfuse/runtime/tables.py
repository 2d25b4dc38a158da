"""What a step needs from a hashed table, whose rows change owner. `adapter.table(param)` finds it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol


class Table(Protocol):
    """The table that a parameter holds the rows of. A row's number in the parameter is its slot.

    A step calls `before_step` and `by_slots` before it reads anything else, and `after_step` once the rows
    are written. It makes none of these calls for a table that has no gradient.
    """

    @property
    def generations(self) -> Any:
        """An int32 for each slot, on the parameter's device. It changes when the slot gets a new key."""

    @property
    def groups(self) -> tuple[Any, ...]:
        """The process groups that the parameter's norms span."""

    def before_step(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """Readies the rows, and gives the state to use: arrays that another process shares are copied."""

    def by_slots(self, grad: Any, name: str) -> Any:
        """Turns `(keys, values)` into a sparse gradient, and leaves any other gradient as it is."""

    def after_step(self, slots: Any) -> None:
        """Counts a step that was not skipped. `slots` are the rows that it named, or None if it was dense."""

    def gather(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """The parameter's state as a checkpoint holds it. Ranks that share the table call it together."""

    def scatter(self, saved: Mapping[str, Any]) -> Mapping[str, Any]:
        """This rank's state, from what `gather` gave."""


class KeylessTable:
    """A table's weight that has parted from its keys, as in the pickle of an optimizer alone."""

    def __init__(self, generations: Any) -> None:
        self.generations = generations

    @property
    def groups(self) -> tuple[Any, ...]:
        return ()

    def before_step(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        return state

    def by_slots(self, grad: Any, name: str) -> Any:
        if isinstance(grad, (tuple, Mapping)):
            raise ValueError(
                f"{name} names keys, but its parameter has parted from its table. Keep the table, and copy "
                "or pickle it together with its optimizer."
            )
        return grad

    def after_step(self, slots: Any) -> None:
        """There are no keys to age."""

    def gather(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        return state

    def scatter(self, saved: Mapping[str, Any]) -> Mapping[str, Any]:
        if "shards" in saved:
            raise ValueError(
                "The checkpoint holds a ShardedEmbedding's state for a parameter that is a HashEmbedding's. "
                "Load it for a ShardedEmbedding, which also runs in one process."
            )
        return saved
