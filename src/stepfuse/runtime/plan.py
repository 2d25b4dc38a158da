"""Sorts checked parameters into jobs: one launch covers all tensors of a kind."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stepfuse import backends
from stepfuse.backends.llvm.job import LlvmJob
from stepfuse.backends.work import ArgumentRows, Job, Task
from stepfuse.lang.program import Program
from stepfuse.lang.storage import measurement
from stepfuse.runtime.adapter import Adapter
from stepfuse.runtime.binding import Binding
from stepfuse.runtime.overlap import Footprint, span

# Makes the job for a back end's name, a program and its tasks.
JobMaker = Callable[[str, Program, Sequence[Task], Adapter], Job]


class Batch:
    """A job, and the parameters that its rows stand for."""

    def __init__(
        self, adapter: Adapter, make: JobMaker, program: Program, members: Sequence[tuple[Binding, Task]]
    ) -> None:
        first = members[0][0]
        self._adapter = adapter
        self.device = first.task.lead.device
        self.process_groups = first.task.lead.shard.groups if first.task.lead.shard else ()
        self.positions = np.array([binding.position for binding, _ in members])
        self.active = np.ones(len(members), bool)
        numbers = {group: row for row, group in enumerate(dict.fromkeys(task.group for _, task in members))}
        self._groups = list(numbers)
        tasks = [replace(task, group=numbers[task.group]) for _, task in members]
        self.job = make(first.backend, program, tasks, adapter)
        # With no other rank to wait for, the CPU can finish each tensor while it is in cache.
        self.stands_alone = isinstance(self.job, LlvmJob) and not self.process_groups
        self._indices: dict[str, Any] = {}

    def indices(self, device: str) -> Any:
        """The positions, as an array on a device."""
        found = self._indices.get(device)
        if found is None:
            found = self._adapter.convert(self.positions, "int64", device)
            if not self._adapter.capturing():  # only a replay would fill it
                self._indices[device] = found
        return found

    def repoint(self, addresses: np.ndarray, active: np.ndarray) -> None:
        self.active = active[self.positions]
        self.job.repoint("grad", addresses[self.positions], self.active)

    def _arguments(self, numbers: Sequence[Mapping[str, Any]]) -> ArgumentRows:
        names = self.job.program.arguments
        return [[numbers[group][name] for name in names] for group in self._groups]

    def run(self, index: int, numbers: Sequence[Mapping[str, Any]]) -> None:
        self.job.run(index, self._arguments(numbers))

    def finish(self, numbers: Sequence[Mapping[str, Any]]) -> None:
        """Runs the pass that stores. A job that `stands_alone` runs its earlier passes here too."""
        if isinstance(self.job, LlvmJob) and self.stands_alone:
            self.job.run_all(self._arguments(numbers))
        else:
            self.run(len(self.job.program.passes) - 1, numbers)


class Plan:
    """The jobs for some bindings. Raises ValueError if they would write the same memory."""

    def __init__(self, adapter: Adapter, bindings: Iterable[Binding], make: JobMaker, measure: bool) -> None:
        self._adapter = adapter
        self._make = make
        self.bindings = sorted(bindings, key=lambda binding: binding.position)
        self.footprint = Footprint([item for binding in self.bindings for item in binding.written])
        self.reads_group_norm = any(binding.recipe.reads_group_norm for binding in self.bindings)
        self._measure = measure
        self.positions = np.array([binding.position for binding in self.bindings], np.int64)
        grads = [binding.task.buffers["grad"] for binding in self.bindings]
        self._grad_spans = np.array([span(grad) for grad in grads], np.int64).reshape(-1, 2)
        self._grad_addresses = np.array([grad.address for grad in grads], np.int64)

    def endangered(self, footprints: Iterable[Footprint], addresses: np.ndarray | None = None) -> np.ndarray:
        """The positions whose gradients, perhaps at new addresses, may lie in memory that the step writes."""
        spans = self._grad_spans
        if addresses is not None:
            spans = spans + (addresses[self.positions] - self._grad_addresses)[:, None]
        hit = np.zeros(len(spans), bool)
        for footprint in footprints:
            hit |= footprint.touches(spans[:, 0], spans[:, 1])
        return self.positions[hit]

    def _batches(self, make: JobMaker, work: Iterable[tuple[Program, Binding, Task]]) -> list[Batch]:
        kinds: dict[tuple[Any, ...], list[tuple[Binding, Task]]] = defaultdict(list)
        for program, binding, task in work:
            param = binding.task.lead
            kinds[program, binding.backend, param.device, param.shard and param.shard.groups].append(
                (binding, task)
            )
        return [Batch(self._adapter, make, kind[0], members) for kind, members in kinds.items()]

    @functools.cached_property
    def updates(self) -> list[Batch]:
        """The jobs that run the rules, apart from rules that call the array library."""
        fused = (binding for binding in self.bindings if not binding.recipe.excursions)
        return self._batches(
            self._make, ((binding.recipe.program, binding, binding.task) for binding in fused)
        )

    @functools.cached_property
    def measurements(self) -> list[Batch]:
        """The jobs that read the gradients for their norm, if the step needs it."""
        if not (self._measure or self.reads_group_norm):
            return []
        grads = ((binding, binding.task.buffers["grad"]) for binding in self.bindings)
        return self._batches(
            backends.bind, ((measurement(g.dtype), b, Task(g.shape, {"grad": g})) for b, g in grads)
        )
