"""Lists the GPU kernels of a rule or a layer, with what each costs on an H100. This needs no GPU."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from stepfuse.backends.geometry import row_major
from stepfuse.backends.triton import direct
from stepfuse.backends.triton.costs import cost_of
from stepfuse.backends.triton.operators import Source
from stepfuse.backends.triton.render import sources
from stepfuse.bridge.arrays import NUMPY
from stepfuse.compiler.recipe import Recipe
from stepfuse.ir.dtypes import compute_dtype
from stepfuse.ir.extents import Shape
from stepfuse.lang.formula import Formula, Operator, Signature, backward, backward_from_outputs
from stepfuse.lang.tracing import split
from stepfuse.rules import layers
from stepfuse.runtime.formulas import Work, program_and_layout
from stepfuse.runtime.tasks import Buffer

_HEADINGS = ("launch", "kernel", "threads", "registers", "spilled bytes", "instructions", "per element")


def table(title: str, kernels: Sequence[tuple[str, Source]]) -> str:
    """A line for each launch. The last column counts the main loop, or all of a kernel that has none."""
    rows: list[Sequence[object]] = [_HEADINGS]
    for role, source in kernels:
        cost = cost_of(source)
        each = f"{len(cost.main_loop) * source.threads / source.tile:.1f}" if source.tile else ""
        counts = (source.threads, cost.registers, cost.spilled_bytes, len(cost.instructions))
        rows.append((role, source.name, *counts, each))
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows)]
    lines = ["  ".join(str(cell).ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]
    return "\n".join([f"{title}, for sm_90: {len(kernels)} launch{'es' * (len(kernels) != 1)}", *lines])


def of_rule(recipe: Recipe) -> Iterator[tuple[str, Source]]:
    """The kernels of one step on contiguous tensors, however many. Library calls are not among them."""
    for program in recipe.programs:
        role = "update" if program is recipe.update else "sums"
        for number in range(len(program.sweeps)):
            yield from ((role, source) for source in sources(program, number, mapped=False))


def _direct(operator: Operator, shapes: Sequence[Shape], common: Shape, dtype: str) -> list[Source]:
    buffers = [Buffer(0, dtype, shape, row_major(shape), "cuda") for shape in shapes]
    program, layout, _ = program_and_layout(Work(operator, common, compute_dtype(dtype), buffers))
    return direct.kernels(program, layout)


def of_layer(
    function: Callable[..., Any], dtype: str, shape: Shape, others: Mapping[str, Any]
) -> Iterator[tuple[str, Source]]:
    """The kernels of a formula and of all its gradients. Each argument that is not given is a tensor."""
    names = [name for name in inspect.signature(function).parameters if name not in others]
    inputs = {name: shape[-1:] if name in ("weight", "bias") else shape for name in names}
    signature = Signature.of(inputs, shape)
    operator = Formula(function, spread_numbers=True, quick=True).trace(
        signature, *split(others, NUMPY.number)
    )
    outputs = [signature.output_shape(value) for value in operator.outputs]
    yield from (
        ("forward", source) for source in _direct(operator, [*inputs.values(), *outputs], shape, dtype)
    )

    given, wanted = (True,) * len(outputs), (True,) * len(inputs)
    if function in (layers.softmax, layers.dropout):
        reverse, taken = backward_from_outputs(operator, given, wanted, len(shape))
    else:
        reverse, taken = backward(operator, given, wanted, len(shape)), wanted
    shapes = [*itertools.compress([*inputs.values(), *outputs], taken), *outputs, *inputs.values()]
    yield from (("backward", source) for source in _direct(reverse, shapes, shape, dtype))
