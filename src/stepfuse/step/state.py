"""One parameter's state, and the one place that allocates it.

Nothing here changes the caller's mapping. A step that fails or is skipped therefore leaves no trace.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from stepfuse.backends.work import Access
from stepfuse.compiler.recipe import Recipe, assignment
from stepfuse.compiler.storage import LOW_BIT, Format, Storage
from stepfuse.ir.dtypes import compute_dtype
from stepfuse.ir.extents import ARRAY, TENSOR, Shape
from stepfuse.ir.graph import BLOCK, Fresh, Node, Slot, attributes, unspread
from stepfuse.lang.state import GENERATIONS
from stepfuse.runtime import disk
from stepfuse.runtime.adapter import Adapter
from stepfuse.runtime.executor import Launch
from stepfuse.runtime.gradients import describe_floats
from stepfuse.runtime.tasks import Buffer, Rows, Shard, Task
from stepfuse.step.request import Group, Offload


class _PerRow(Format):
    """A vector with a number for each row."""

    def shape(self, slot: Slot, param_shape: Shape) -> Shape:
        return param_shape[:1]


# For each row of a hashed table, the owner that its state belongs to.
SEEN_GENERATIONS = _PerRow(GENERATIONS, "int32", frozenset({-1}))


def _is_zero(start: Node) -> bool:
    return unspread(start).op == "const" and repr(unspread(start).attr) == "0.0"


def storage_for(group: Group, shape: Shape, shard: Shard | None, is_table: bool) -> Storage:
    """The group's storage, as far as low-bit blocks can serve this parameter."""
    storage = group.storage
    if storage.state_dtype not in LOW_BIT or not (group.lazy or is_table or shard):
        return storage
    if shard is not None and not shard.whole_rows:
        # Blocks would straddle ranks, and a checkpoint could not be cut again for another world size.
        return storage._replace(state_dtype="float32")
    if len(shape) > 1 and math.prod(shape[1:]) <= BLOCK // 2:  # a 4-bit block takes 32 bytes
        storage = storage._replace(state_dtype="int8")
    return storage._replace(separate_rows=True)


class ParamState:
    """A parameter, and a working copy of its state.

    Attributes:
        arrays: The state mapping, as it will be stored.
        buffers: The arrays that have been checked or made.
        device: Where the state is kept.
    """

    def __init__(
        self,
        adapter: Adapter,
        group: Group,
        param: Any,
        position: int,
        offload: Offload | None,
        write: bool = True,
    ) -> None:
        self.adapter, self._param = adapter, param
        self._differentiable = group.differentiable and write
        self.name = group.label(param, position)
        self.param = buffer = describe_floats(adapter, param, self.name, write)
        if offload and buffer.shard is not None:
            raise ValueError(f"offload cannot hold sharded {self.name}. Use FSDP's own CPU offload.")
        self.table = adapter.table(param)
        if self.table is not None and self.table.groups:
            cuts = tuple((ranks, -len(buffer.shape)) for ranks in self.table.groups)
            self.param = buffer = buffer._replace(shard=Shard(cuts, buffer.shape, 0))
        self.device = "cpu" if offload else buffer.device
        self.directory = offload.directory if offload else None
        self.storage = storage_for(group, buffer.shape, buffer.shard, self.table is not None)
        origin, shard = 0, buffer.shard
        if shard is not None and shard.shape[1:] == buffer.shape[1:]:
            origin = shard.origin
        elif shard is not None:  # its elements are not consecutive in the whole, so it takes noise of its own
            position += (shard.origin + 1) * 1_000_003 % 2**32
        self.constants: dict[Any, float] = {"position": position, "origin": origin}
        self.arrays: dict[str, Any] = {}
        self.buffers: dict[str, Buffer] = {}

    def label(self, name: str) -> str:
        return f"state {name!r} of {self.name}"

    def device_of(self, slot: Slot) -> str:
        is_wide_scalar = slot.dtype == "float64" and slot.extent == TENSOR
        return self.adapter.wide_device(self.device) if is_wide_scalar else self.device

    def allocate(self, form: Format, slot: Slot) -> Buffer:
        """Gives one slot new zeros."""
        array = self.adapter.allocate(self._param, form, slot, self.device_of(slot), self.directory)
        self.arrays[slot.name] = array
        self.buffers[slot.name] = self.adapter.describe(array, self.label(slot.name))
        return self.buffers[slot.name]

    def visiting(self, rows: Rows | None, inputs: Mapping[str, Buffer] = {}) -> dict[str, Buffer]:
        """The parameter and its state, as a task with these rows sees them."""
        buffers = {"param": self.param, **self.buffers, **inputs}
        if rows is None or not rows.lazy:
            return buffers
        return {
            name: buffer._replace(access=Access.GATHERED) if buffer.shape else buffer
            for name, buffer in buffers.items()
        }

    def assign(
        self,
        form: Format,
        value: Node,
        numbers: Mapping[Any, Any],
        sources: Mapping[str, Buffer] = {},
        rows: Rows | None = None,
    ) -> None:
        """Stores a value that may depend on the parameter, on state, and on other `sources`."""
        program = assignment(form, value, compute_dtype(self.param.dtype))
        known = {**self.visiting(rows), **sources}
        buffers = {slot.name: known[slot.name] for slot in program.slots}
        if "param" in buffers and self.param.device != self.device:
            local = self.adapter.convert(self.param.array, self.param.dtype, self.device)
            buffers["param"] = self.adapter.describe(local, self.name)
        if "param" in buffers and form.extent in (TENSOR, ARRAY):  # a scalar may be kept on another device
            buffers = {"param": buffers["param"], **buffers}
        shard = self.param.shard if self.table is None else None
        task = Task(self.param.shape, buffers, self.constants, rows=rows, shard=shard)
        Launch(self.adapter, [(program, task)], self._differentiable).run([numbers])
        for buffer in buffers.values():
            disk.release(buffer.address)

    def computed(self, value: Node, dtype: str, numbers: Mapping[Any, Any]) -> Any:
        """A new array like the parameter, which holds a value that depends on it and on its state."""
        result = Format("<result>", dtype)
        self.allocate(result, result.slots[0])
        with self.adapter.recording(False):
            self.assign(result, value, numbers)
        del self.buffers[result.name]
        return self.arrays.pop(result.name)

    def decoded(self, form: Format, arrays: Mapping[str, Any], dtype: str = "float32") -> Any:
        """A new array like the parameter, with the values that a format keeps among some arrays."""
        value = form.load().node
        for slot in attributes([value], "load", "load_bits"):
            if slot.name != "param":
                label = self.label(slot.name)
                self.buffers[slot.name] = self.adapter.describe(arrays[slot.name], label, write=False)
        return self.computed(value, dtype, {})

    def complete(self, recipe: Recipe, numbers: Mapping[Any, Any]) -> None:
        """Creates the state that the recipe uses and that is not there yet."""
        for form, slot in self.extra_slots(recipe.param):
            if slot.name not in self.buffers:
                self.allocate(form, slot)
        for name, form in recipe.state.items():
            fresh = self.constants[Fresh(name)] = form.slots[0].name not in self.buffers
            if fresh:
                for slot in form.slots:
                    self.allocate(form, slot)
                if not _is_zero(recipe.starts[name]):
                    self.assign(form, recipe.starts[name], numbers)

    def extra_slots(self, param: Format) -> list[tuple[Format, Slot]]:
        """The state that is no rule's: a master, and a table's generations."""
        extras = [(param, slot) for slot in param.slots[1:]]
        if self.table is not None:
            extras.append((SEEN_GENERATIONS, SEEN_GENERATIONS.slots[0]))
        return extras
