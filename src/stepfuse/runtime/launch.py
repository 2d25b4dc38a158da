"""Runs one program over some tensors, with nothing kept."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from stepfuse import backends
from stepfuse.backends.work import Buffer, Job, Library, Task
from stepfuse.lang.program import Program


def launch(
    library: Library,
    program: Program,
    tasks: Sequence[Task],
    numbers: Sequence[Mapping[str, Any]],
    differentiable: bool = False,
) -> Job:
    """Runs every pass. `numbers` holds the arguments by name, for each group of tasks."""
    backend = "eager" if differentiable else backends.choose(tasks[0].lead.device)
    job = backends.bind(backend, program, tasks, library)
    arguments = [[row[name] for name in job.program.arguments] for row in numbers]
    with library.recording(differentiable):
        for index in range(len(job.program.passes)):
            job.run(index, arguments)
    return job


def broadcast(buffer: Buffer, shape: tuple[int, ...]) -> Buffer:
    """The buffer with a shape that its own broadcasts to."""
    strides = [0 if size == 1 else stride for size, stride in zip(buffer.shape, buffer.strides)]
    return buffer._replace(shape=shape, strides=(*[0] * (len(shape) - len(strides)), *strides))
