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
from stepfuse.compiler.storage import LOW_BIT, Format, Quantized, Scalar, Shaped, param_format
from stepfuse.ir.dtypes import ITEMSIZE, compute_dtype
from stepfuse.ir.extents import ELEMENT
from stepfuse.ir.graph import Slot
from stepfuse.lang.state import AVERAGE, AVERAGE_COUNT, WEIGHT_KEYS
from stepfuse.lang.trace import Trace
from stepfuse.runtime import disk
from stepfuse.runtime.gradients import describe_floats
from stepfuse.runtime.tasks import Buffer
from stepfuse.step.state import ParamState

_MOST_COPIED = 16 << 20  # bytes at once, into a file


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

    def _held_format(self, wanted: Format) -> tuple[Format, list[Buffer]] | None:
        """The format that some state is in now, and its arrays."""
        state, name = self._state, wanted.name
        if name in state.arrays:
            buffer = self.describe(Format(name, "", wanted.extent), Slot(name, ""), any_float=True)
            return Format(name, buffer.dtype if wanted.extent == ELEMENT else wanted.dtype, wanted.extent), [
                buffer
            ]
        found = Quantized(name, "int4" if f"{name}_nibbles" in state.arrays else "int8")
        if not any(slot.name in state.arrays for slot in found.slots):
            return None
        scales = state.arrays.get(found.slots[1].name)
        found = replace(found, separate_rows=len(getattr(scales, "shape", ())) > 1)
        return found, [self.describe(found, slot) for slot in found.slots]

    def convert(self, wanted: Format, in_use: bool) -> None:
        """State that this step's branches do not use stays in the format that it has."""
        state, held = self._state, self._held_format(wanted)
        if held is None:
            return
        found, buffers = held
        is_wanted = [(slot, found.shape(slot, state.param.shape)) for slot in found.slots] == [
            (slot, wanted.shape(slot, state.param.shape)) for slot in wanted.slots
        ]
        # A load is exact, so other blocks of the same code wait for the step to cut them anew.
        stays = is_wanted or (self._loading and found.slots == wanted.slots)
        is_larger = state.table is not None and buffers[0].shape[0] > state.param.shape[0]
        is_readable = found.dtype == buffers[0].dtype and buffers[0].device == state.device
        if stays or not in_use or state.table is not None or not is_readable or len(buffers) > 1:
            buffers = [self.keep(found, slot, buffer) for slot, buffer in zip(found.slots, buffers)]
        if stays or not in_use or is_larger:
            return
        if isinstance(found, Quantized) and isinstance(wanted, Quantized):  # a kernel has one kind of block
            plain = Format(wanted.name, "float32")
            found, buffers = plain, self._recode(found, buffers, plain)
        self._recode(found, buffers, wanted)

    def _recode(self, found: Format, buffers: list[Buffer], wanted: Format) -> list[Buffer]:
        state = self._state
        for slot in found.slots:
            del state.arrays[slot.name]
            state.buffers.pop(slot.name, None)
        made = [state.allocate(wanted, slot) for slot in wanted.slots]
        # The old and new arrays may share a name, so the old ones go by another in the program.
        old = replace(found, name=f"old {found.name}")
        state.assign(wanted, old.load().node, {}, {slot.name: b for slot, b in zip(old.slots, buffers)})
        return made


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
    scales = [state.arrays.get(f"{name}_scales") for name in trace.state]
    if state.storage.state_dtype in LOW_BIT and any(len(getattr(s, "shape", ())) > 1 for s in scales):
        state.storage = state.storage._replace(separate_rows=True)  # cutting anew would round again
    converter = _Converter(state, loading, own)
    names = [name for name, spec in trace.state.items() if spec.zero_dim and name in state.arrays]
    scalars = {name: converter.scalar(name) for name in names}
    held = [found.dtype for found in scalars.values() if found is not None]
    dtypes = Dtypes(state.param.dtype, None, compute_dtype(scalar_dtype or state.param.dtype, *held))
    for name, form in formats(trace, state.storage, dtypes).items():
        if name in scalars:
            converter.keep_scalar(form, scalars[name])
        elif name == AVERAGE_COUNT and name in state.arrays:
            converter.keep_scalar(form, converter.scalar(name))
        elif isinstance(form, Shaped):
            if name in state.arrays and name in trace.starts:
                converter.keep_shaped(form)
        elif not isinstance(form, Scalar):
            converter.convert(form, name in trace.starts or name == AVERAGE)
    for form, slot in state.extra_slots(param_format(state.param.dtype, state.storage)):
        if slot.name in state.arrays:
            converter.keep(form, slot, converter.describe(form, slot))
    for name in WEIGHT_KEYS:
        if name not in state.buffers:
            state.arrays.pop(name, None)
    if loading:
        state.arrays.update({k: copy.deepcopy(v) for k, v in state.arrays.items() if k not in state.buffers})
    return dtypes.scalars
