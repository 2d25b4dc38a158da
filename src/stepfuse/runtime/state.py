"""One parameter's state: checks what exists, converts it to the form asked for, and creates the rest.

Nothing here changes the caller's mapping. A step that fails or is skipped therefore leaves no trace.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from stepfuse.backends.work import Buffer, Rows, Shard, Task
from stepfuse.lang.dtypes import compute_dtype
from stepfuse.lang.graph import Node, Slot
from stepfuse.lang.quantize import scales_shape
from stepfuse.lang.rule import Shaped
from stepfuse.lang.storage import (
    Cell,
    Quantized,
    Recipe,
    Storage,
    Stored,
    assignment,
    stored_param,
    stored_state,
)
from stepfuse.runtime.adapter import Adapter
from stepfuse.runtime.gradients import describe_floats, is_contiguous
from stepfuse.runtime.launch import launch
from stepfuse.runtime.request import Group

FORMAT = 1  # the version of the state layouts that torch does not have
GENERATIONS = Slot("generations", "int32")
_OPTIONAL = ("sf_ema", "sf_master", "master_bits")


def require_known_format(version: Any) -> None:
    """Refuses a checkpoint whose layouts are newer than this code."""
    if version != FORMAT:
        raise ValueError(
            f"The checkpoint has stepfuse_format {version!r}, and this release reads {FORMAT}. "
            "Upgrade stepfuse."
        )


def _is_zero(start: Node) -> bool:
    value = start.args[0] if start.op == "spread" else start
    return value.op == "const" and repr(value.attr) == "0.0"


class ParamState:
    """A working copy of a state mapping, brought into line with its parameter and group.

    Args:
        loading: The arrays belong to a checkpoint: copy them all, into the parameter's memory layout.
    """

    def __init__(
        self,
        adapter: Adapter,
        group: Group,
        param: Any,
        position: int,
        state: Mapping[str, Any],
        offload: bool,
        loading: bool = False,
    ) -> None:
        self._adapter, self._param, self._loading = adapter, param, loading
        self._differentiable = group.differentiable and not loading
        self.name = f"parameter {position}"
        self.param = buffer = describe_floats(adapter, param, self.name, write=not loading)
        if offload and buffer.shard is not None:
            raise ValueError(f"offload='cpu' cannot hold sharded {self.name}. Use FSDP's own CPU offload.")
        self.table = table = adapter.table(param)
        if table is not None and table.groups:
            self.param = buffer = buffer._replace(shard=Shard(table.groups, buffer.shape, 0, whole_rows=True))
        self.device = "cpu" if offload else buffer.device
        self.generations: Any = None if table is None else table.generations
        self.storage = group.storage
        if self.storage.state_dtype == "int8" and buffer.shard is not None and not buffer.shard.whole_rows:
            # Blocks would straddle ranks, and a checkpoint could not be cut again for another world size.
            self.storage = self.storage._replace(state_dtype="float32")
        origin, whole = (buffer.shard.origin, buffer.shard.shape) if buffer.shard else (0, buffer.shape)
        self.facts: dict[str, float] = {"position": position, "origin": origin, "size": math.prod(whole)}
        self.facts["rows"] = math.prod(whole[:1])
        self._shapes = {
            name: spec.shape for name, spec in group.rule._state.items() if isinstance(spec, Shaped)
        }
        # None is how torch marks a buffer that is not there yet.
        self.arrays = {k: v for k, v in state.items() if v is not None or k not in group.rule._state}
        self.buffers: dict[str, Buffer] = {}
        self._conform(group)
        if loading:
            self.arrays.update({k: copy.deepcopy(v) for k, v in self.arrays.items() if k not in self.buffers})

    def _conform(self, group: Group) -> None:
        declared = group.rule._state
        cells = [
            name for name in ("step", *(n for n in declared if declared[n].scalar)) if name in self.arrays
        ]
        found = [self._describe_cell(name) for name in cells]
        wanted = group.cell_dtype or self.param.dtype
        self.cell_dtype = compute_dtype(wanted, *(cell.dtype for cell in found if cell is not None))
        for name, cell in zip(cells, found):
            self._conform_cell(Slot(name, self.cell_dtype, "tensor"), cell)
        for name in self._shapes.keys() & self.arrays.keys():
            self._conform_own_shape(name)
        elementwise = [name for name, spec in declared.items() if not (spec.scalar or name in self._shapes)]
        for name in elementwise + ["sf_ema"] * self.storage.ema:
            self._conform_elementwise(stored_state(name, self.param.dtype, self.storage))
        extras = stored_param(self.param.dtype, self.storage).slots[1:]
        for slot in (*extras, *[GENERATIONS] * (self.generations is not None)):
            if slot.name in self.arrays:
                self._adopt(slot, self._describe(slot, exact=True))
        for name in _OPTIONAL:
            if name not in self.buffers:
                self.arrays.pop(name, None)

    def _label(self, name: str) -> str:
        return f"state {name!r} of {self.name}"

    def _describe_cell(self, name: str) -> Buffer | None:
        if isinstance(self.arrays[name], Real):
            return None
        cell = self._adapter.describe(self.arrays[name], self._label(name), write=not self._loading)
        if cell.size != 1:
            raise ValueError(f"{self._label(name)} has shape {cell.shape}. It must hold one number.")
        return cell

    def _conform_cell(self, slot: Slot, cell: Buffer | None) -> None:
        if cell is not None and not self._loading and (cell.dtype, cell.device) == (slot.dtype, self.device):
            self.buffers[slot.name] = cell
            return
        value = self.arrays[slot.name] if cell is None else cell.array.reshape(())
        self._allocate(slot).array[...] = value

    def _shape(self, slot: Slot) -> tuple[int, ...]:
        if slot is GENERATIONS:
            return self.param.shape[:1]
        if slot.name in self._shapes:
            return self._shapes[slot.name](self.param.shape)
        return scales_shape(self.param.shape) if slot.per == "block" else self.param.shape

    def _describe(self, slot: Slot, exact: bool) -> Buffer:
        label, shape = self._label(slot.name), self._shape(slot)
        if slot.name not in self.arrays:
            raise ValueError(f"{label} is missing. Load a whole checkpoint, or clear this parameter's state.")
        describe = type(self._adapter).describe if exact else describe_floats
        buffer = describe(self._adapter, self.arrays[slot.name], label, not self._loading)
        if exact and buffer.dtype != slot.dtype:
            raise TypeError(f"{label} has dtype {buffer.dtype}, not {slot.dtype}. Load it without casting.")
        grows = self.generations is not None
        if len(buffer.shape) != len(shape) or buffer.shape[grows:] != shape[grows:]:
            raise ValueError(
                f"{label} has shape {buffer.shape}, where the parameter needs {shape}. "
                "Load the checkpoint that belongs to this model, or clear this parameter's state."
            )
        return buffer

    def _allocate(self, slot: Slot) -> Buffer:
        if slot is GENERATIONS or slot.name in self._shapes:
            array = self._adapter.zeros(self._shape(slot), slot.dtype, self.device)
        else:
            array = self._adapter.allocate(self._param, slot, self.device)
        self.arrays[slot.name] = array
        self.buffers[slot.name] = self._adapter.describe(array, self._label(slot.name))
        return self.buffers[slot.name]

    def _adopt(self, slot: Slot, found: Buffer) -> Buffer:
        """Keeps an array, or copies it if it belongs to a checkpoint, another device or a smaller table."""
        shape, scattered = self._shape(slot), slot.per == "block" and not is_contiguous(found)
        fits = (found.device, found.shape, found.dtype) == (self.device, shape, slot.dtype)
        if fits and not (self._loading or scattered):
            self.buffers[slot.name] = found
            return found
        if self._loading and found.shape > shape:  # the table may be loaded after its optimizer
            self.arrays[slot.name] = self._adapter.convert(found.array, slot.dtype, self.device)
            self.buffers[slot.name] = found
            return found
        target = self._allocate(slot)
        shared = ... if found.shape == shape else slice(min(found.shape[0], shape[0]))
        target.array[shared] = found.array[shared]
        return target

    def _own_shape_slot(self, name: str) -> Slot:
        """Such state is small, so any storage option keeps it in full precision."""
        plain = self.storage._replace(ema=False) == Storage()
        return Slot(name, self.param.dtype if plain else compute_dtype(self.param.dtype))

    def _conform_own_shape(self, name: str) -> None:
        slot = self._own_shape_slot(name)
        self._adopt(slot, self._describe(slot, exact=False))

    def _conform_elementwise(self, wanted: Stored) -> None:
        found: Stored = Quantized(wanted.name, "int8")
        if wanted.name in self.arrays:
            buffers = [self._describe(Slot(wanted.name, ""), exact=False)]
            found = Stored(wanted.name, buffers[0].dtype)
        elif any(slot.name in self.arrays for slot in found.slots):
            buffers = [self._describe(slot, exact=True) for slot in found.slots]
        else:
            return
        sources = {slot.name: self._adopt(slot, buffer) for slot, buffer in zip(found.slots, buffers)}
        if found.slots == wanted.slots or buffers[0].shape > self.param.shape:
            return
        for name in sources:
            del self.arrays[name], self.buffers[name]
        # The old and new arrays may share a name, so the old ones go by another in the program.
        renamed = type(found)(f"old {found.name}", found.dtype)
        self._create(wanted, renamed.load().node, {f"old {name}": b for name, b in sources.items()}, {})

    def _assign(
        self,
        form: Stored,
        value: Node,
        sources: Mapping[str, Buffer],
        numbers: Mapping[str, Any],
        rows: Rows | None,
    ) -> None:
        program = assignment(form, value, compute_dtype(self.param.dtype))
        known = {"param": self.param, **self.buffers, **sources}
        buffers = {slot.name: known[slot.name] for slot in program.slots}
        if "param" in buffers and self.param.device != self.device:
            local = self._adapter.convert(self.param.array, self.param.dtype, self.device)
            buffers["param"] = self._adapter.describe(local, self.name)
        if program.reductions and self.param.shard is not None:
            raise ValueError(
                f"{self._label(form.name)} starts from a reduction, which a shard cannot compute alone. "
                f"Compute it in the rule, under state.fresh({form.name!r})."
            )
        task = Task(self.param.shape, buffers, self.facts, rows=rows)
        launch(self._adapter, program, [task], [numbers], self._differentiable)

    def _create(
        self, form: Stored, start: Node, sources: Mapping[str, Buffer], numbers: Mapping[str, Any]
    ) -> None:
        for slot in form.slots:
            self._allocate(slot)
        if not _is_zero(start):
            self._assign(form, start, sources, numbers, None)

    def complete(self, recipe: Recipe, numbers: Mapping[str, Any]) -> None:
        """Creates the state that the recipe uses and that is not there yet."""
        for slot in (*recipe.param.slots[1:], *[GENERATIONS] * (self.generations is not None)):
            if slot.name not in self.buffers:
                self._allocate(slot)
        for name in (name for excursion in recipe.excursions for name in excursion.state):
            if name not in self.buffers:
                self._allocate(self._own_shape_slot(name))
        for name, form in recipe.state.items():
            fresh = self.facts[f"fresh:{name}"] = form.slots[0].name not in self.buffers
            if fresh:
                self._create(form, recipe.starts[name], {}, numbers)

    def renew_rows(self, recipe: Recipe, rows: Rows | None, numbers: Mapping[str, Any]) -> None:
        """Gives start values to those of a table's rows that have changed owner since they were last seen."""
        adapter, seen = self._adapter, self.buffers[GENERATIONS.name].array
        named = adapter.arange(len(seen), self.device) if rows is None else rows.indices.array
        stale = named[seen[named] != self.generations[named]]
        if not len(stale):
            return
        started = {slot.name for name, form in recipe.state.items() for slot in form.slots}
        for name, buffer in self.buffers.items():
            if len(buffer.shape) > 1 and name not in started:
                buffer.array[stale] = 0
        renewed = Rows(adapter.describe(stale, self.name, write=False), 1, lazy=True)
        for name, form in recipe.state.items():
            if not isinstance(form, Cell):
                self._assign(form, recipe.starts[name], {}, numbers, renewed)
        seen[stale] = self.generations[stale]
