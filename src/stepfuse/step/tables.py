"""A step's dealings with a hashed table, whose rows change owner. `adapter.table(param)` finds it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from stepfuse.compiler.recipe import NEW_ROWS, Recipe
from stepfuse.ir.extents import TENSOR
from stepfuse.ir.graph import Size
from stepfuse.lang.state import GENERATIONS
from stepfuse.runtime.tasks import Buffer, Rows
from stepfuse.step.state import ParamState


class HashedTable:
    """The table that a parameter holds the rows of. A row's number in the parameter is its slot.

    A step calls `before_step` and `by_slots` before it reads anything else, and `after_step` once the rows
    are written. It makes none of these calls for a table that has no gradient. This base class serves a
    weight that has parted from its keys, as in the pickle of an optimizer alone.
    """

    def __init__(self, generations: Any) -> None:
        self.generations = generations  # an int32 for each slot, which changes when that gets a new key

    @property
    def groups(self) -> tuple[Any, ...]:
        """The process groups that the parameter's norms span."""
        return ()

    def before_step(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """Readies the rows, and gives the state to use: arrays that another process shares are copied."""
        return state

    def by_slots(self, grad: Any, name: str) -> Any:
        """Turns `(keys, values)` into a sparse gradient, and leaves any other gradient as it is."""
        if isinstance(grad, (tuple, Mapping)):
            raise ValueError(
                f"{name} names keys, but its parameter has parted from its table. Keep the table, and copy "
                "or pickle it together with its optimizer."
            )
        return grad

    def after_step(self, slots: Any) -> None:
        """Counts a step that was not skipped. `slots` are the rows that it named, or None if it was dense."""

    def gather(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """The parameter's state as a checkpoint holds it. Ranks that share the table call it together."""
        return state

    def scatter(self, saved: Mapping[str, Any]) -> Mapping[str, Any]:
        """This rank's state, from what `gather` gave."""
        if "shards" in saved:
            raise ValueError(
                "The checkpoint holds a ShardedEmbedding's state for a parameter that is a HashEmbedding's. "
                "Load it for a ShardedEmbedding, which also runs in one process."
            )
        return saved


class TableUpdate:
    """One table's part in one step, and all that the updater knows of tables. It adds to the task's
    `buffers`, and gives its `shard`."""

    def __init__(self, state: ParamState, recipe: Recipe, rows: Rows | None) -> None:
        assert state.table is not None
        self._state, self._table, self._recipe, self._rows = state, state.table, recipe, rows
        adapter, count = state.adapter, rows.indices.size if rows else state.param.shape[0]
        self.buffers: dict[str, Buffer] = {}
        self.shard = state.param.shard
        if NEW_ROWS in recipe.update.slots:
            flags = adapter.zeros((count, 1), "float32", state.device)
            self.buffers[NEW_ROWS.name] = adapter.describe(flags, "flags")
        if self.shard and any(isinstance(name, Size) for name in recipe.update.constants):
            # A mean runs over all ranks' rows.
            total = adapter.all_reduce(adapter.convert(count, "float64", "cpu"), "sum", self._table.groups)
            self.shard = self.shard._replace(shape=(int(total), *state.param.shape[1:]))

    def before_update(self, numbers: Mapping[Any, Any]) -> None:
        """Starts afresh the rows that have changed owner, and flags them for `state.fresh`."""
        state, recipe, rows = self._state, self._recipe, self._rows
        seen, owners = state.buffers[GENERATIONS].array, self._table.generations
        named = state.adapter.arange(len(seen), state.device) if rows is None else rows.indices.array
        is_new = seen[named] != owners[named]
        stale = named[is_new]
        if not len(stale):
            return
        if NEW_ROWS in recipe.update.slots:
            self.buffers[NEW_ROWS.name].array[:, 0] = is_new
        started = {slot.name for form in recipe.state.values() for slot in form.slots}
        for name, buffer in state.buffers.items():
            if len(buffer.shape) > 1 and len(buffer.array) == len(seen) and name not in started:
                buffer.array[stale] = 0
        renewed = Rows(state.adapter.describe(stale, state.name, write=False), 1, lazy=True)
        for name, form in recipe.state.items():
            if form.extent != TENSOR:
                state.assign(form, recipe.starts[name], numbers, rows=renewed)
        seen[stale] = owners[stale]

    def after_update(self) -> None:
        rows = self._rows
        self._table.after_step(rows.indices.array if rows is not None and rows.dims == 1 else None)
