"""The one front end for formulas: from a call's arrays and numbers to a program, a task and new outputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stepfuse.compiler.program import Program, program_for
from stepfuse.ir.dtypes import SIXTEEN_BIT
from stepfuse.ir.extents import TENSOR, Shape, extent_within
from stepfuse.ir.graph import Slot, node, spread, substitute
from stepfuse.lang.formula import Operator
from stepfuse.runtime.adapter import Adapter
from stepfuse.runtime.tasks import Buffer, Task


class Output(NamedTuple):
    """One array that an operator gives."""

    shape: Shape
    dtype: str


def common_shape(shapes: Mapping[str, Shape], broadcast: Callable[..., Any] = np.broadcast_shapes) -> Shape:
    """The shape to which some arrays broadcast. Each goes by its name in errors."""
    first, *rest = shapes.values()
    if all(shape == first for shape in rest if len(shape)):
        return tuple(first)
    try:
        return tuple(broadcast(*shapes.values()))
    except (RuntimeError, ValueError):
        listed = ", ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items())
        raise ValueError(f"The shapes of {listed} do not broadcast together. Reshape one of them.") from None


@functools.lru_cache(maxsize=1024)
def _program(
    operator: Operator, inputs: tuple[Slot, ...], outputs: tuple[Slot, ...], compute: str
) -> Program:
    loads = {
        leaf: spread(node("load", attr=slot), leaf.extent) for leaf, slot in zip(operator.leaves, inputs)
    }
    values = substitute(operator.values, loads)
    return program_for({slot: spread(value, slot.extent) for slot, value in zip(outputs, values)}, compute)


def _new_array(adapter: Adapter, output: Output, is_scalar: bool, inputs: Sequence[Buffer]) -> Any:
    """An output, laid out as the first input of its shape is. Kernels store no 16-bit scalar."""
    dtype = "float32" if is_scalar and output.dtype in SIXTEEN_BIT else output.dtype
    for buffer in inputs:
        if buffer.shape == output.shape:
            return adapter.empty_like(buffer.array, dtype)
    return adapter.empty(int(np.prod(output.shape)), dtype, inputs[0].device)[0].reshape(output.shape)


def prepare(
    adapter: Adapter,
    operator: Operator,
    shape: Shape,
    compute: str,
    inputs: Sequence[Buffer],
    outputs: Sequence[Output | Buffer],
) -> tuple[Program, Task, list[Buffer]]:
    """The work for one call, and its outputs: the buffers that were given, and new ones for the rest.

    A 0-d input beside larger ones must be float32 or float64. A scalar output may need rounding to its dtype.
    """
    loads = [
        Slot(leaf.attr.name, buffer.dtype, TENSOR if shape and not buffer.shape else leaf.extent)
        for leaf, buffer in zip(operator.leaves, inputs)
    ]
    stores, results = [], []
    for index, (value, output) in enumerate(zip(operator.outputs, outputs)):
        if isinstance(output, Buffer):
            extent, buffer = extent_within(output.shape, shape), output
        else:
            array = _new_array(adapter, output, value.is_scalar, inputs)
            extent, buffer = value.extent, adapter.describe(array, "an output")
        stores.append(Slot(f"output {index}", buffer.dtype, extent))
        results.append(buffer)
    program = _program(operator, tuple(loads), tuple(stores), compute)
    # Elements are visited in the memory order of the first buffer, so those of full size go first.
    named = dict(zip([slot.name for slot in (*stores, *loads)], (*results, *inputs)))
    buffers = dict(sorted(named.items(), key=lambda item: item[1].shape != shape))
    return program, Task(shape, buffers), results
