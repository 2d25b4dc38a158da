"""Looks for inf and NaN in a rank's gradients, before any optimizer has acted on them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from stepfuse import backends
from stepfuse.backends.work import Job, Task
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.lang.storage import measurement
from stepfuse.runtime.adapter import IRREGULAR
from stepfuse.runtime.gradients import describe_floats


def _values(grad: torch.Tensor | None) -> torch.Tensor | None:
    # Repeated rows may overflow only once they are summed.
    return grad if grad is None or grad.layout is torch.strided else grad.to_sparse_coo().coalesce().values()


class Detector:
    """Reads gradients once. Its work tables last while their layouts do, wherever they lie in memory."""

    def __init__(self) -> None:
        self._layout: Any = None
        self._jobs: list[tuple[Job, list[int]]] = []

    def overflows(self, grads: Sequence[torch.Tensor | None]) -> bool:
        """Whether any of them holds an inf or a NaN."""
        values = list(map(_values, grads))
        addresses, fingerprints = TORCH.survey(values).T
        layout = backends.forced(), fingerprints.tobytes()
        if layout == self._layout:
            jobs = self._jobs
            for job, positions in jobs:
                job.repoint("grad", addresses[positions], np.ones(len(positions), bool))
        else:
            kinds: dict[tuple[str, str, str], dict[int, Task]] = defaultdict(dict)
            for position, value in enumerate(values):
                if value is not None:
                    grad = describe_floats(TORCH, value, f"the gradient of parameter {position}", write=False)
                    kind = backends.choose(grad.device), grad.dtype, grad.device
                    kinds[kind][position] = Task(grad.shape, {"grad": grad})
            jobs = [
                (backends.bind(backend, measurement(dtype), list(tasks.values()), TORCH), list(tasks))
                for (backend, dtype, _), tasks in kinds.items()
            ]
            # An irregular gradient is read through a copy, and an eager job holds on to its arrays.
            lasting = IRREGULAR not in fingerprints and all(kind[0] != "eager" for kind in kinds)
            self._layout, self._jobs = (layout, jobs) if lasting else (None, [])
        with torch.no_grad():
            for job, _ in jobs:
                job.run(0, [[]])
        return not all(torch.as_tensor(job.totals)[:, -1].isfinite().all() for job, _ in jobs)
