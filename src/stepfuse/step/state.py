"""One parameter's state, and the one place that checks, converts and allocates it.

Nothing here changes the caller's mapping. A step that fails or is skipped therefore leaves no trace.
"""

import copy
import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from stepfuse.backends.geometry import is_flat
from stepfuse.backends.work import Access
from stepfuse.compiler.recipe import Dtypes, Recipe, assignment, formats
from stepfuse.compiler.storage import (
    LOW_BIT,
    Format,
    Quantized,
    Scalar,
    Shaped,
    Storage,
    coded_formats,
    keys_of,
    param_format,
)
from stepfuse.ir.dtypes import ITEMSIZE, compute_dtype
from stepfuse.ir.extents import ARRAY, ELEMENT, TENSOR, Shape
from stepfuse.ir.graph import BLOCK, Fresh, Node, Slot, attributes, unspread
from stepfuse.lang.rule_graph import Trace
from stepfuse.lang.state import AVERAGE, AVERAGE_COUNT, GENERATIONS, WEIGHT_KEYS
from stepfuse.runtime import disk
from stepfuse.runtime.adapter import Adapter
from stepfuse.runtime.batches import Launch
from stepfuse.runtime.gradients import describe_floats
from stepfuse.runtime.tasks import Buffer, Rows, Shard, Task
from stepfuse.step.request import Group, Offload

_MOST_COPIED = 16 << 20  # bytes at once, into a file
_WARMED_UP = 2.0**60  # a count of updates at which the average's warm-up allows any decay
_LOAD_IT_WHOLE = "Load a whole checkpoint, or clear this parameter's state."
_LOAD_ITS_OWN = "Load the checkpoint that belongs to this model, or clear this parameter's state."


class _PerRow(Format):
    """A vector with a number for each row."""

    def shape(self, slot: Slot, param_shape: Shape) -> Shape:
        return param_shape[:1]


# For each row of a hashed table, the owner that its state belongs to.
SEEN_GENERATIONS = _PerRow(GENERATIONS, "int32", frozenset({-1}))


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
        grows: Whether it holds a hashed table's rows, whose number changes.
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
        self.adapter, self.group, self._param = adapter, group, param
        self._records = group.differentiable and write  # for autograd
        self.name = group.label(param, position)
        self.param = buffer = describe_floats(adapter, param, self.name, write)
        if offload and buffer.shard is not None:
            raise ValueError(f"offload cannot hold sharded {self.name}. Use FSDP's own CPU offload.")
        self.table = adapter.table(param)
        self.grows = self.table is not None
        if self.grows and self.table.groups:
            cuts = tuple((ranks, -len(buffer.shape)) for ranks in self.table.groups)
            self.param = buffer = buffer._replace(shard=Shard(cuts, buffer.shape, 0))
        self.is_offloaded, self.device = bool(offload), "cpu" if offload else buffer.device
        self.directory = offload.directory if offload else None
        self.storage = storage_for(group, buffer.shape, buffer.shard, self.grows)
        origin, shard = 0, buffer.shard
        if shard is not None and shard.shape[1:] == buffer.shape[1:]:
            origin = shard.origin
        elif shard is not None:  # its elements are not consecutive in the whole, so it takes noise of its own
            position += (shard.origin + 1) * 1_000_003 % 2**32
        self.constants: dict[Any, float] = {"position": position, "origin": origin}
        self.arrays: dict[str, Any] = {}
        self.buffers: dict[str, Buffer] = {}

    def label(self, name: str) -> str:
        return self.name if name == "param" else f"state {name!r} of {self.name}"

    def _device_of(self, slot: Slot) -> str:
        is_wide_scalar = slot.dtype == "float64" and slot.extent == TENSOR
        return self.adapter.wide_device(self.device) if is_wide_scalar else self.device

    def allocate(self, form: Format, slot: Slot) -> Buffer:
        """Gives one slot new zeros."""
        array = self.adapter.allocate(self._param, form, slot, self._device_of(slot), self.directory)
        self.arrays[slot.name] = array
        self.buffers[slot.name] = self.adapter.describe(array, self.label(slot.name))
        return self.buffers[slot.name]

    def visiting(self, rows: Rows | None, inputs: Mapping[str, Buffer] = {}) -> dict[str, Buffer]:
        """The parameter and its state, as a task with these rows sees them."""
        buffers = {"param": self.param, **self.buffers, **inputs}
        if rows is None or not rows.lazy:
            return buffers
        return {name: b._replace(access=Access.GATHERED) if b.shape else b for name, b in buffers.items()}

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
        shape, shard, records = self.param.shape, None if self.grows else self.param.shard, self._records
        task = Task(program, shape, buffers, self.constants, rows=rows, shard=shard, differentiable=records)
        Launch(self.adapter, [task]).run([numbers])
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
        for form, slot in self._extra_slots(recipe.param):
            if slot.name not in self.buffers:
                self.allocate(form, slot)
        for name, form in recipe.state.items():
            fresh = self.constants[Fresh(name)] = form.slots[0].name not in self.buffers
            if fresh:
                for slot in form.slots:
                    self.allocate(form, slot)
                start = unspread(recipe.starts[name])
                if start.op != "const" or repr(start.attr) != "0.0":
                    self.assign(form, recipe.starts[name], numbers)

    def _extra_slots(self, param: Format) -> list[tuple[Format, Slot]]:
        """The state that is no rule's: a master, and a table's generations."""
        extras = [(param, slot) for slot in param.slots[1:]]
        return [*extras, (SEEN_GENERATIONS, SEEN_GENERATIONS.slots[0])] if self.grows else extras

    # The state that is there already

    def adopt(self, trace: Trace, given: Mapping[str, Any], own: Collection[int] | None = None) -> str:
        """Checks a state mapping, converts it to the group's formats, and returns the type of its scalars.

        Args:
            own: Given only if the arrays belong to a checkpoint. All are then copied, into the parameter's
                memory layout, but for those at these addresses, which the parameter has already.
        """
        self._loading, self._own = own is not None, own or ()
        # None is how torch marks a buffer that is not there yet.
        self.arrays = {name: v for name, v in given.items() if v is not None or name not in trace.state}
        coded = coded_formats(self.arrays)
        if self.storage.state_dtype in LOW_BIT and any(form.separate_rows for form in coded.values()):
            self.storage = self.storage._replace(separate_rows=True)  # cutting anew would round again
        if AVERAGE in self.arrays and not self._loading:  # one that had no warm-up goes on without
            self.arrays.setdefault(AVERAGE_COUNT, _WARMED_UP)
        names = [name for name, spec in trace.state.items() if spec.zero_dim and name in self.arrays]
        scalars = {name: self._scalar(name) for name in names}
        held = [found.dtype for found in scalars.values() if found is not None]  # none is ever narrowed
        least = self.group.scalar_dtype or self.param.dtype
        dtypes = Dtypes(self.param.dtype, None, compute_dtype(least, *held))
        wanted = {}
        for name, form in formats(trace, self.storage, dtypes).items():
            if not isinstance(form, (Scalar, Shaped)):
                wanted[name] = form
            elif isinstance(form, Scalar) and name in self.arrays:
                self._keep_scalar(form, scalars[name] if name in scalars else self._scalar(name))
            elif isinstance(form, Shaped) and name in self.arrays and name in trace.starts:
                self._keep_shaped(form)
        self._convert(wanted, coded, {*trace.starts, AVERAGE})
        for form, slot in self._extra_slots(param_format(self.param.dtype, self.storage)):
            if slot.name in self.arrays:
                self._keep(form, slot, self._describe(form, slot))
        for name in self.arrays.keys() - self.buffers.keys():
            if name in WEIGHT_KEYS:
                del self.arrays[name]
            elif self._loading:
                self.arrays[name] = copy.deepcopy(self.arrays[name])
        return dtypes.scalars

    def _scalar(self, name: str) -> Buffer | None:
        """A scalar's buffer, or None if it is a Python number."""
        if isinstance(self.arrays[name], Real):
            return None
        found = self.adapter.describe(self.arrays[name], self.label(name), write=not self._loading)
        if found.size != 1:
            raise ValueError(f"{self.label(name)} has shape {found.shape}. It must hold one number.")
        return found

    def _keep_scalar(self, form: Format, found: Buffer | None) -> None:
        (slot,) = form.slots
        wanted = (slot.dtype, self._device_of(slot))
        if found is not None and (found.dtype, found.device) == wanted and not self._loading:
            self.buffers[slot.name] = found
        else:
            value = self.arrays[slot.name] if found is None else found.array.reshape(())
            self.allocate(form, slot).array[...] = self.adapter.convert(value, *wanted)

    def _keep_shaped(self, form: Shaped) -> None:
        (slot,), label = form.slots, self.label(form.name)
        found = describe_floats(self.adapter, self.arrays[slot.name], label, not self._loading)
        shape = (found.shard or found).shape
        if shape != form.own_shape or bool(found.shard) != bool(self.param.shard and shape):
            raise ValueError(
                f"{label} has shape {shape}, where the rule needs {form.own_shape}, sharded if the parameter "
                f"is. {_LOAD_ITS_OWN}"
            )
        if self._may_keep(found, slot):
            self.buffers[slot.name] = found
        else:
            self._copy(found, self.allocate(form, slot), ...)

    def _describe(self, form: Format, slot: Slot) -> Buffer:
        """Checks one slot's array. A slot with no dtype takes any float."""
        label, shape = self.label(slot.name), form.shape(slot, self.param.shape)
        if slot.name not in self.arrays:
            raise ValueError(f"{label} is missing. {_LOAD_IT_WHOLE}")
        describe = type(self.adapter).describe if slot.dtype else describe_floats
        buffer = describe(self.adapter, self.arrays[slot.name], label, not self._loading)
        if slot.dtype and buffer.dtype != slot.dtype:
            raise TypeError(f"{label} has dtype {buffer.dtype}, not {slot.dtype}. Load it without casting.")
        fixed = slice(1 if self.grows else 0, None)
        if len(buffer.shape) != len(shape) or buffer.shape[fixed] != shape[fixed]:
            raise ValueError(
                f"{label} has shape {buffer.shape}, where the parameter needs {shape}. {_LOAD_ITS_OWN}"
            )
        return buffer

    def _may_keep(self, found: Buffer, slot: Slot) -> bool:
        """Whether an array is the optimizer's own, has the slot's type, and lies where it should."""
        if self.directory is not None and found.size and found.shape and not disk.holds(found.address):
            return False
        is_own = not self._loading or (found.size > 0 and found.address in self._own)
        return is_own and (found.dtype, found.device) == (slot.dtype, self._device_of(slot))

    def _keep(self, form: Format, slot: Slot, found: Buffer) -> Buffer:
        """Keeps an array, or copies it if it belongs to a checkpoint, another device or a smaller table."""
        shape = form.shape(slot, self.param.shape)
        fits = found.shape == shape and (not slot.per_block or is_flat(shape, found.strides))
        if fits and self._may_keep(found, slot):
            self.buffers[slot.name] = found
        elif self._loading and found.shape > shape:  # the table may be loaded after its optimizer
            self.arrays[slot.name] = self.adapter.convert(found.array, slot.dtype, self._device_of(slot))
            self.buffers[slot.name] = found
        else:
            shared = ... if found.shape == shape else slice(min(found.shape[0], shape[0]))
            self._copy(found, self.allocate(form, slot), shared)
        return self.buffers[slot.name]

    def _copy(self, source: Buffer, target: Buffer, part: Any) -> None:
        if self.directory is None or not target.shape:
            target.array[part] = source.array[part]
        else:  # a few rows at a time, so that they alone are in memory
            rows, row_bytes = target.shape[0], math.prod(target.shape[1:]) * ITEMSIZE[source.dtype]
            count = max(1, _MOST_COPIED // max(1, row_bytes))
            for start in range(0, rows, count):
                target.array[start : start + count] = source.array[start : start + count]
                disk.release(target.address)
                if source.device == "cpu" and is_flat(source.shape, source.strides):
                    disk.evict(source.address + start * row_bytes, min(count, rows - start) * row_bytes)
        disk.release(source.address)

    def _held(self, wanted: Format, coded: Quantized | None) -> tuple[Format, list[Buffer]] | None:
        """The format that some state is in now, and its arrays."""
        name, extent = wanted.name, wanted.extent
        if name in self.arrays:
            buffer = self._describe(Format(name, "", extent), Slot(name, ""))
            return Format(name, buffer.dtype if extent == ELEMENT else wanted.dtype, extent), [buffer]
        if coded is not None:
            return coded, [self._describe(coded, slot) for slot in coded.slots]
        if lone := sorted(self.arrays.keys() & keys_of(name)):
            raise ValueError(
                f"{self.label(name)} has only {lone}. Of {sorted(set(keys_of(name)))}, it needs its values, "
                f"or codes with their scales. {_LOAD_IT_WHOLE}"
            )
        return None

    def _must_change(self, found: Format, buffers: list[Buffer], wanted: Format, in_use: bool) -> bool:
        """State that this step's branches do not use stays as it is, unless it may be relative to other."""
        shape = self.param.shape
        if self._loading:  # it is exact, so other blocks, an older code or more rows wait for the step
            is_larger = self.grows and buffers[0].shape[0] > shape[0]
            if is_larger or found.slots == wanted.slots or found.dtype == self.storage.state_dtype == "int4":
                return False
        layouts = [[(slot, form.shape(slot, shape)) for slot in form.slots] for form in (found, wanted)]
        return layouts[0] != layouts[1] and (in_use or found.dtype == "int4")

    def _convert(self, wanted: dict[str, Format], coded: dict[str, Quantized], in_use: set[str]) -> None:
        """Checks the arrays of the state that is there, and brings them to these formats."""
        held = {name: own for name in wanted if (own := self._held(wanted[name], coded.get(name)))}
        changing = {name for name in held if self._must_change(*held[name], wanted[name], name in in_use)}
        together = {name for name, (found, _) in held.items() if "int4" in (found.dtype, wanted[name].dtype)}
        if changing & together:  # a 4-bit moment is relative to its divisor
            changing |= together
        sources = {}
        for name, (found, buffers) in held.items():
            is_readable = (found.dtype, self.device) == (buffers[0].dtype, buffers[0].device)
            if name not in changing or self.grows or not is_readable:
                buffers = [self._keep(found, slot, buffer) for slot, buffer in zip(found.slots, buffers)]
            if name in changing:
                sources[name] = buffers[0]
        for name in sources.keys() & coded.keys() - self.arrays.keys():  # a kernel has one kind of block
            decoded = self.decoded(coded[name], self.arrays, compute_dtype(self.param.dtype))
            sources[name] = self.adapter.describe(decoded, self.label(name))
        for slot in [slot for name in sources for slot in held[name][0].slots]:
            del self.arrays[slot.name]
            self.buffers.pop(slot.name, None)
        # The old and new arrays may share a name, so the old ones go by another in the program.
        old = {f"old {name}": buffer for name, buffer in sources.items()}
        values = {n: Format(f"old {n}", b.dtype, wanted[n].extent).load().node for n, b in sources.items()}
        for name, value in values.items():
            form = wanted[name]
            for slot in form.slots:
                self.allocate(form, slot)
            if isinstance(form, Quantized) and form.partner in values:
                form = replace(form, divisor=values[form.partner])
            self.assign(form, value, {}, old)
