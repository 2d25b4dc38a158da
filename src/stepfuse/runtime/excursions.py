"""Runs rules that call the array library between kernels, one tensor at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from stepfuse.backends.work import Buffer, Task
from stepfuse.lang.graph import Slot
from stepfuse.runtime.adapter import Adapter
from stepfuse.runtime.binding import Binding
from stepfuse.runtime.launch import broadcast, launch


class _Scratch:
    """Memory that all tensors of a step use in turn, so that its pages are faulted in once."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._arrays: dict[tuple[Slot, str], Any] = {}

    def buffer(self, slot: Slot, task: Task) -> Buffer:
        adapter, lead = self._adapter, task.lead
        shape, size = ((), 1) if slot.per == "tensor" else (lead.shape, lead.size)
        key = (slot, lead.device)
        if key not in self._arrays:
            like = adapter.xp.broadcast_to(adapter.zeros((), slot.dtype, lead.device), (size,))
            self._arrays[key] = adapter.empty_like(like, slot.dtype)
        return adapter.describe(self._arrays[key][:size].reshape(shape), slot.name)


def run(adapter: Adapter, bindings: Sequence[Binding], numbers: Sequence[Mapping[str, Any]]) -> None:
    """Updates each parameter."""
    scratch = _Scratch(adapter)
    # The largest comes first, and so sets the size of the scratch.
    for binding in sorted(bindings, key=lambda binding: -binding.task.lead.size):
        values = [numbers[binding.task.group]]
        task = replace(binding.task, buffers=dict(binding.task.buffers), group=0)
        for excursion in binding.recipe.excursions:
            task.buffers.update({slot.name: scratch.buffer(slot, task) for slot in excursion.program.stores})
            launch(adapter, excursion.program, [task], values)
            arrays = [
                task.buffers[item.name].array if isinstance(item, Slot) else values[0][item]
                for item in excursion.arguments
            ]
            arrays += [task.buffers[name].array for name in excursion.state]
            for slot, result in zip(excursion.results, excursion.function(adapter.xp, *arrays), strict=True):
                buffer = adapter.describe(result, slot.name, write=False)
                if buffer.dtype != slot.dtype:
                    buffer = adapter.describe(adapter.convert(result, slot.dtype, buffer.device), slot.name)
                task.buffers[slot.name] = broadcast(buffer, task.shape)
        launch(adapter, binding.recipe.program, [task], values)
