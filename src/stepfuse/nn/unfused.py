"""Runs an operator with torch's own operators, for tensors that have no memory for a kernel to read.

Those are the tensors of `torch.compile`, `torch.export` and `torch.func`, and subclasses. Unlike the eager
back end, this writes nothing in place and reads no value, so it can be traced.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.lang.graph import REDUCTIONS, Node, walk
from stepfuse.lang.scalars import OPERATORS
from stepfuse.nn.operators import Invocation


def _apply(call: Invocation, current: Node, *args: Tensor) -> Tensor:
    op, wide = current.op, TORCH.wide_device(str(call.device))
    if op in ("const", "arg", "fact"):
        if current.kind == "bool":
            return torch.full((), current.attr, device=wide)
        # A product keeps a traced number symbolic, where `full` would compile again for each value.
        one = torch.ones((), dtype=torch.float64, device=wide)
        return one * (current.attr if op == "const" else call.numbers[current.attr])
    if op == "spread":
        return args[0].to(call.device, torch.bool if current.kind == "bool" else call.compute)
    if op in REDUCTIONS:
        values = args[0].to(wide).double().expand(call.shape)
        return values.max() if op == "max" else (values * values if op == "sumsq" else values).sum()
    function: Any = OPERATORS.get(op) or getattr(torch, op)
    return function(*args)


def run(call: Invocation, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The outputs, each a new tensor."""
    operator = call.operator
    order = walk(operator.outputs)
    uses = Counter([*operator.outputs, *(arg for current in order for arg in current.args)])
    values = {leaf: tensor.to(call.compute) for leaf, tensor in zip(operator.leaves, tensors)}
    for current in order:
        if current not in values:
            values[current] = _apply(call, current, *(values[arg] for arg in current.args))
        for arg in current.args:
            uses[arg] -= 1
            if not uses[arg]:
                del values[arg]
    return [
        values[output].expand(call.shape if output.element else ()).to(call.device, dtype, copy=True)
        for output, dtype in zip(operator.outputs, call.dtypes)
    ]
