"""One run of an operator on tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from stepfuse.ir.extents import Shape
from stepfuse.lang.formula import Operator


class Invocation:
    """All that the run needs, but for its tensors.

    Attributes:
        shape: To which the tensors broadcast.
        outputs: Each output's shape and dtype.
        cache: What others have worked out for this run. Runs that differ in their numbers alone share it.
    """

    __slots__ = ("cache", "compute", "device", "numbers", "operator", "outputs", "shape")

    def __init__(
        self,
        operator: Operator,
        shape: Shape,
        device: torch.device,
        compute: str,
        outputs: Sequence[tuple[Shape, torch.dtype]],
        numbers: Mapping[str, Any],
        cache: dict[Any, Any] | None = None,
    ) -> None:
        self.operator, self.shape, self.device, self.compute = operator, shape, device, compute
        self.outputs, self.numbers = tuple(outputs), numbers
        self.cache = {} if cache is None else cache

    def with_numbers(self, numbers: Mapping[str, Any]) -> Invocation:
        if not numbers:
            return self
        return Invocation(
            self.operator, self.shape, self.device, self.compute, self.outputs, numbers, self.cache
        )

    def derived(self, operator: Operator, outputs: Sequence[tuple[Shape, torch.dtype]]) -> Invocation:
        return Invocation(operator, self.shape, self.device, self.compute, outputs, self.numbers)
