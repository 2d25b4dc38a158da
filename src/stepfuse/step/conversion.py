"""Checks the state that a parameter already has, and converts it to the formats that its group asks for."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from stepfuse.backends.geometry import is_flat
from stepfuse.compiler.recipe import Dtypes, formats
from stepfuse.compiler.storage import (
    LOW_BIT,
    Format,
    Quantized,
    Scalar,
    Shaped,
    coded_formats,
    keys_of,
    param_format,
)
from stepfuse.ir.dtypes import ITEMSIZE, compute_dtype
from stepfuse.ir.extents import ELEMENT
from stepfuse.ir.graph import Slot
from stepfuse.lang.rule_graph import Trace
from stepfuse.lang.state import AVERAGE, AVERAGE_COUNT, WEIGHT_KEYS
from stepfuse.runtime import disk
from stepfuse.runtime.gradients import describe_floats
from stepfuse.runtime.tasks import Buffer
from stepfuse.step.state import ParamState

_MOST_COPIED = 16 << 20  # bytes at once, into a file
_WARMED_UP = 2.0**60  # a count of updates at which the average's warm-up allows any decay


class _Converter:
    def __init__(self, state: ParamState, loading: bool, own: Collection[int]) -> None:
        self._state, self._loading, self._own = state, loading, own

    def _may_keep(self, found: Buffer) -> bool:
        """Whether an array is the optimizer's own, and is on disk if it should be."""
        if self._state.directory is not None and found.size and found.shape and not disk.holds(found.address):
            return False
        return not self._loading or (found.size > 0 and found.address in self._own)

    def _copy(self, source: Buffer, target: Buffer, part: Any) -> None:
        if self._state.directory is None or not target.shape:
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

    def scalar(self, name: str) -> Buffer | None:
        """A scalar's buffer, or None if it is a Python number."""
        state = self._state
        if isinstance(state.arrays[name], Real):
            return None
        found = state.adapter.describe(state.arrays[name], state.label(name), write=not self._loading)
        if found.size != 1:
            raise ValueError(f"{state.label(name)} has shape {found.shape}. It must hold one number.")
        return found

    def keep_scalar(self, form: Format, found: Buffer | None) -> None:
        state, (slot,) = self._state, form.slots
        fits = found is not None and (found.dtype, found.device) == (slot.dtype, state.device_of(slot))
        if found is not None and fits and not self._loading:
            state.buffers[slot.name] = found
            return
        value = state.arrays[slot.name] if found is None else found.array.reshape(())
        state.allocate(form, slot).array[...] = state.adapter.convert(
            value, slot.dtype, state.device_of(slot)
        )

    def describe(self, form: Format, slot: Slot, any_float: bool = False) -> Buffer:
        state = self._state
        label, shape = state.label(slot.name), form.shape(slot, state.param.shape)
        if slot.name not in state.arrays:
            raise ValueError(f"{label} is missing. Load a whole checkpoint, or clear this parameter's state.")
        describe = describe_floats if any_float else type(state.adapter).describe
        buffer = describe(state.adapter, state.arrays[slot.name], label, not self._loading)
        if not any_float and buffer.dtype != slot.dtype:
            raise TypeError(f"{label} has dtype {buffer.dtype}, not {slot.dtype}. Load it without casting.")
        fixed = 0 if state.table is None else 1  # a table may have grown since
        if len(buffer.shape) != len(shape) or buffer.shape[fixed:] != shape[fixed:]:
            raise ValueError(
                f"{label} has shape {buffer.shape}, where the parameter needs {shape}. "
                "Load the checkpoint that belongs to this model, or clear this parameter's state."
            )
        return buffer

    def keep(self, form: Format, slot: Slot, found: Buffer) -> Buffer:
        """Keeps an array, or copies it if it belongs to a checkpoint, another device or a smaller table."""
        state = self._state
        shape, device = form.shape(slot, state.param.shape), state.device_of(slot)
        fits = (found.device, found.shape, found.dtype) == (device, shape, slot.dtype)
        if fits and self._may_keep(found) and (is_flat(shape, found.strides) or not slot.per_block):
            state.buffers[slot.name] = found
        elif self._loading and found.shape > shape:  # the table may be loaded after its optimizer
            state.arrays[slot.name] = state.adapter.convert(found.array, slot.dtype, device)
            state.buffers[slot.name] = found
        else:
            shared = ... if found.shape == shape else slice(min(found.shape[0], shape[0]))
            self._copy(found, state.allocate(form, slot), shared)
        return state.buffers[slot.name]

    def keep_shaped(self, form: Shaped) -> None:
        state, (slot,) = self._state, form.slots
        label = state.label(slot.name)
        found = describe_floats(state.adapter, state.arrays[slot.name], label, not self._loading)
        shape = (found.shard or found).shape
        if shape != form.own_shape or bool(found.shard) != bool(state.param.shard and shape):
            raise ValueError(
                f"{label} has shape {shape}, where the rule needs {form.own_shape}, sharded if the parameter "
                "is. Load the checkpoint that belongs to this model, or clear this parameter's state."
            )
        if not self._may_keep(found) or (found.dtype, found.device) != (slot.dtype, state.device):
            self._copy(found, state.allocate(form, slot), ...)
        else:
            state.buffers[slot.name] = found

    def _held_format(self, wanted: Format, coded: Quantized | None) -> tuple[Format, list[Buffer]] | None:
        """The format that some state is in now, and its arrays."""
        state, name = self._state, wanted.name
        if name in state.arrays:
            buffer = self.describe(Format(name, "", wanted.extent), Slot(name, ""), any_float=True)
            dtype = buffer.dtype if wanted.extent == ELEMENT else wanted.dtype
            return Format(name, dtype, wanted.extent), [buffer]
        if coded is not None:
            return coded, [self.describe(coded, slot) for slot in coded.slots]
        if not state.arrays.keys().isdisjoint(keys_of(name)):
            raise ValueError(
                f"The codes or the scales of {state.label(name)} are missing. Load a whole checkpoint, or "
                "clear this parameter's state."
            )
        return None

    def _must_change(self, found: Format, buffer: Buffer, wanted: Format, in_use: bool) -> bool:
        """State that this step's branches do not use stays as it is, unless it may be relative to other."""
        state, shape = self._state, self._state.param.shape
        if self._loading and (
            found.slots == wanted.slots or found.dtype == state.storage.state_dtype == "int4"
        ):
            return False  # a load is exact, so other blocks or an older code wait for the step
        if state.table is not None and buffer.shape[0] > shape[0]:
            return False
        layouts = [[(slot, form.shape(slot, shape)) for slot in form.slots] for form in (found, wanted)]
        return layouts[0] != layouts[1] and (in_use or found.dtype == "int4")

    def convert(self, wanted: Mapping[str, Format], in_use: Collection[str]) -> None:
        """Checks the arrays of the state that is there, and brings them to these formats."""
        state, coded = self._state, coded_formats(self._state.arrays)
        held = {name: own for name in wanted if (own := self._held_format(wanted[name], coded.get(name)))}
        changing = {
            name
            for name, (found, buffers) in held.items()
            if self._must_change(found, buffers[0], wanted[name], name in in_use)
        }
        together = {name for name, (found, _) in held.items() if "int4" in (found.dtype, wanted[name].dtype)}
        if changing & together:  # a 4-bit moment is relative to its divisor
            changing |= together
        sources = {}
        for name, (found, buffers) in held.items():
            is_readable = (found.dtype, state.device) == (buffers[0].dtype, buffers[0].device)
            if name not in changing or state.table is not None or not is_readable:
                buffers = [self.keep(found, slot, buffer) for slot, buffer in zip(found.slots, buffers)]
            if name in changing:
                sources[name] = buffers[0]
        for name in sources.keys() & coded.keys() - state.arrays.keys():  # a kernel has one kind of block
            values = state.decoded(coded[name], state.arrays, compute_dtype(state.param.dtype))
            sources[name] = state.adapter.describe(values, state.label(name))
        for slot in [slot for name in sources for slot in held[name][0].slots]:
            del state.arrays[slot.name]
            state.buffers.pop(slot.name, None)
        self._encode(wanted, sources)

    def _encode(self, wanted: Mapping[str, Format], sources: Mapping[str, Buffer]) -> None:
        """Makes new state from plain arrays of its values."""
        # The old and new arrays may share a name, so the old ones go by another in the program.
        old = {f"old {name}": buffer for name, buffer in sources.items()}
        values = {
            name: Format(f"old {name}", buffer.dtype, wanted[name].extent).load().node
            for name, buffer in sources.items()
        }
        for name, value in values.items():
            form = wanted[name]
            for slot in form.slots:
                self._state.allocate(form, slot)
            if isinstance(form, Quantized) and form.partner in values:
                form = replace(form, divisor=values[form.partner])
            self._state.assign(form, value, {}, old)


def adopt(
    state: ParamState,
    trace: Trace,
    given: Mapping[str, Any],
    scalar_dtype: str | None,
    loading: bool = False,
    own: Collection[int] = (),
) -> str:
    """Fills a `ParamState` from a state mapping, and returns the type of its scalars.

    Args:
        scalar_dtype: The least type of scalar state. Scalars that are wider already stay so.
        loading: The arrays belong to a checkpoint: copy them all, into the parameter's memory layout.
        own: The addresses of arrays that the parameter has already, which a load need not copy.
    """
    # None is how torch marks a buffer that is not there yet.
    state.arrays = {
        name: value for name, value in given.items() if value is not None or name not in trace.state
    }
    coded = coded_formats(state.arrays).values()
    if state.storage.state_dtype in LOW_BIT and any(form.separate_rows for form in coded):
        state.storage = state.storage._replace(separate_rows=True)  # cutting anew would round again
    if AVERAGE in state.arrays and not loading:  # one that was kept without a warm-up goes on without
        state.arrays.setdefault(AVERAGE_COUNT, _WARMED_UP)
    converter = _Converter(state, loading, own)
    names = [name for name, spec in trace.state.items() if spec.zero_dim and name in state.arrays]
    scalars = {name: converter.scalar(name) for name in names}
    held = [found.dtype for found in scalars.values() if found is not None]
    dtypes = Dtypes(state.param.dtype, None, compute_dtype(scalar_dtype or state.param.dtype, *held))
    wanted = {}
    for name, form in formats(trace, state.storage, dtypes).items():
        if name in scalars:
            converter.keep_scalar(form, scalars[name])
        elif name == AVERAGE_COUNT and name in state.arrays:
            converter.keep_scalar(form, converter.scalar(name))
        elif isinstance(form, Shaped):
            if name in state.arrays and name in trace.starts:
                converter.keep_shaped(form)
        elif not isinstance(form, Scalar):
            wanted[name] = form
    converter.convert(wanted, {*trace.starts, AVERAGE})
    for form, slot in state.extra_slots(param_format(state.param.dtype, state.storage)):
        if slot.name in state.arrays:
            converter.keep(form, slot, converter.describe(form, slot))
    for name in WEIGHT_KEYS:
        if name not in state.buffers:
            state.arrays.pop(name, None)
    if loading:
        state.arrays.update({k: copy.deepcopy(v) for k, v in state.arrays.items() if k not in state.buffers})
    return dtypes.scalars
