"""Runs an operator in the interpreter, for tensors that have no memory for a kernel to read.

Those are the tensors of `torch.compile`, `torch.export` and `torch.func`, and subclasses.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.ir.extents import shape_at, size_along
from stepfuse.ir.graph import Node
from stepfuse.ir.interpreter import Interpreter
from stepfuse.nn.invocation import Invocation


class _Traceable(Interpreter):
    def __init__(self, call: Invocation, tensors: Sequence[Tensor]) -> None:
        sizes = {size: size_along(size.axes, call.shape) for size in call.operator.constants}
        super().__init__(TORCH, {**call.numbers, **sizes}, call.shape, call.compute, str(call.device))
        self._tensors = dict(zip(call.operator.leaves, tensors))

    def apply(self, current: Node, *args: Any) -> Any:
        if current.op == "input":  # it takes the type of whatever it is spread to
            return self._tensors[current].to(getattr(torch, self.compute))
        return super().apply(current, *args)

    def untyped(self, current: Node, value: Any = None) -> Any:
        if current.op in ("arg", "tensor_constant"):
            # A product keeps a traced number symbolic, where `full` would compile again for each value.
            return torch.ones((), dtype=torch.float64, device=self.wide) * self.numbers[current.attr]
        return super().untyped(current, value)


def run(call: Invocation, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The outputs, each a new tensor."""
    results = []
    values = _Traceable(call, tensors).run(call.operator.values)
    for node, value, (shape, dtype) in zip(call.operator.outputs, values, call.outputs):
        full = value.expand(shape_at(node.extent, call.shape)).reshape(shape)
        results.append(full.to(dtype).to(call.device, copy=True))
    return results
