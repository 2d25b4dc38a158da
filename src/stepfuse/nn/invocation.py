"""One run of an operator on tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from stepfuse.lang.extents import Shape
from stepfuse.lang.formula import Operator


class Invocation:
    """All that the run needs, but for its tensors.

    Attributes:
        shape: To which the tensors broadcast.
        outputs: Each output's shape and dtype.
    """

    __slots__ = ("compute", "device", "numbers", "operator", "outputs", "shape")

    def __init__(
        self,
        operator: Operator,
        shape: Shape,
        device: torch.device,
        compute: str,
        outputs: Sequence[tuple[Shape, torch.dtype]],
        numbers: Mapping[str, Any],
    ) -> None:
        self.operator, self.shape, self.device, self.compute = operator, shape, device, compute
        self.outputs, self.numbers = tuple(outputs), numbers

    def derived(self, operator: Operator, outputs: Sequence[tuple[Shape, torch.dtype]]) -> Invocation:
        return Invocation(operator, self.shape, self.device, self.compute, outputs, self.numbers)
