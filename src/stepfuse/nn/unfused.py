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
from stepfuse.ir.graph import COLUMN, Node, unspread
from stepfuse.ir.interpreter import Interpreter
from stepfuse.nn.fused import Invocation, Numbers


class _Traceable(Interpreter):
    def __init__(self, call: Invocation, tensors: Sequence[Tensor], numbers: Numbers) -> None:
        sizes = {size: size_along(size.axes, call.shape) for size in call.operator.constants}
        super().__init__(TORCH, {**numbers, **sizes}, call.shape, call.compute, str(call.device))
        self._tensors = dict(zip(call.operator.leaves, tensors))

    def _given(self, leaf: Node) -> Any:
        if leaf.op != "input":
            return self.apply(leaf)
        return TORCH.arange(self.shape[-1], self.device) if leaf.attr.name == COLUMN else self._tensors[leaf]

    def apply(self, current: Node, *args: Any) -> Any:
        if current.op == "input":  # it takes the type of whatever it is spread to
            return self._given(current).to(getattr(torch, "float64" if current.is_scalar else self.compute))
        if current.op in ("eq", "ne", "lt", "le") and not any(unspread(arg).args for arg in current.args):
            given = [self._given(unspread(arg)) for arg in current.args]
            if all(side.ndim == 0 or not side.is_floating_point() for side in given):
                kinds = {side.is_floating_point() for side in given}
                if False in kinds:  # integers are compared exactly
                    args = tuple([side.double() if True in kinds else side for side in given])
        return super().apply(current, *args)

    def untyped(self, current: Node, value: Any = None) -> Any:
        if current.op in ("arg", "tensor_constant"):
            # A product keeps a traced number symbolic, where `full` would compile again for each value.
            return torch.ones((), dtype=torch.float64, device=self.wide) * self.numbers[current.attr]
        return super().untyped(current, value)


def run(call: Invocation, tensors: Sequence[Tensor], numbers: Numbers) -> tuple[Tensor, ...]:
    """The outputs, each a new tensor."""
    results = []
    values = _Traceable(call, tensors, numbers).run(call.operator.values)
    for node, value, (shape, dtype, order) in zip(call.operator.outputs, values, call.outputs):
        full = value.expand(shape_at(node.extent, call.shape)).reshape(shape).to(dtype)
        if order is not None:
            full = full.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])
        results.append(full.to(call.device, copy=True))
    return tuple(results)
