"""Runs one program over some tensors."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from stepfuse import backends
from stepfuse.backends.llvm.job import LlvmJob
from stepfuse.backends.work import Buffer, Library, Task
from stepfuse.lang.program import Program

# CPU jobs by the layout that they were built for. Building one costs more than running it on a small tensor.
_idle: dict[Hashable, LlvmJob] = {}
_MOST_IDLE = 256


def _layout(program: Program, task: Task) -> Hashable:
    """All that a work table takes from a task, but for addresses."""
    strides = [task.buffers[slot.name].strides for slot in program.slots]
    return task.shape, task.group, task.lead.strides, *strides, *[task.facts[name] for name in program.facts]


def launch(
    library: Library,
    program: Program,
    tasks: Sequence[Task],
    numbers: Sequence[Mapping[str, Any]],
    differentiable: bool = False,
) -> None:
    """Runs every pass. `numbers` holds the arguments by name, for each group of tasks."""
    backend = "eager" if differentiable else backends.choose(tasks[0].lead.device)
    keeps = backend == "llvm" and all(task.rows is None for task in tasks)
    key = (type(library), program, *(_layout(program, task) for task in tasks)) if keeps else None
    # A job leaves the table while it runs, so that two threads never share one.
    idle = _idle.pop(key, None)
    job = backends.bind(backend, program, tasks, library) if idle is None else idle
    arguments = [[row[name] for name in job.program.arguments] for row in numbers]
    if isinstance(job, LlvmJob):
        job.table.rebase(tasks)
        job.run_all(arguments)
        if len(_idle) >= _MOST_IDLE:
            _idle.clear()
        if keeps:
            _idle[key] = job
        return
    with library.recording(differentiable):
        for index in range(len(job.program.passes)):
            job.run(index, arguments)


def broadcast(buffer: Buffer, shape: tuple[int, ...]) -> Buffer:
    """The buffer with a shape that its own broadcasts to."""
    strides = [0 if size == 1 else stride for size, stride in zip(buffer.shape, buffer.strides)]
    return buffer._replace(shape=shape, strides=(*[0] * (len(shape) - len(strides)), *strides))
