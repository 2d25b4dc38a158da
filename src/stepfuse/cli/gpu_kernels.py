"""Lists the GPU kernels of a rule or a layer, with what each costs on an H100. This needs no GPU."""

import inspect
import itertools
import re
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from stepfuse.backends.geometry import row_major
from stepfuse.backends.triton.direct import plan
from stepfuse.backends.triton.launch import compile_kernel
from stepfuse.backends.triton.source import Source
from stepfuse.backends.triton.sweep import sources
from stepfuse.bridge.arrays import NUMPY
from stepfuse.compiler.program import Program
from stepfuse.compiler.recipe import Recipe
from stepfuse.ir.dtypes import compute_dtype
from stepfuse.ir.extents import Shape
from stepfuse.lang.formula import Formula, Operator, Signature, backward, backward_from_outputs
from stepfuse.lang.tracing import split
from stepfuse.rules import layers
from stepfuse.runtime.formulas import Work, program_and_layout
from stepfuse.runtime.tasks import Buffer

_HEADINGS = ("launch", "kernel", "threads", "registers", "spilled bytes", "instructions", "per element")
_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(.+?)\s*;", re.MULTILINE)
_BRANCH = re.compile(r"\bBRA\b.*0x([0-9a-f]+)$")


class Cost(NamedTuple):
    """What one thread of a kernel needs."""

    registers: int
    spilled_bytes: int
    instructions: list[str]
    main_loop: list[str]  # the longest loop that loads 128 bits at a time, or else that loads, or else all


def cost_of(source: Source) -> Cost:
    """Compiles a kernel for `sm_90`, and reads its machine code with the `cuobjdump` that Triton ships."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(compile_kernel(source, GPUTarget("cuda", 90, 32)).asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-sass", "--dump-resource-usage", path]
        text = subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)
    code = {int(address, 16): line for address, line in _INSTRUCTION.findall(text) if line != "NOP"}
    loops = []
    for end, line in code.items():
        if branch := _BRANCH.search(line):
            loops.append([own for address, own in code.items() if int(branch[1], 16) <= address <= end])
    wide, loading = ([loop for loop in loops if name in " ".join(loop)] for name in ("LDG.E.128", "LDG"))
    everything = list(code.values())
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", text)[0]
    return Cost(int(registers), int(stack), everything, max(wide or loading or [everything], key=len))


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


def _of_job(role: str, program: Program) -> list[tuple[str, Source]]:
    return [(role, own) for number in range(len(program.sweeps)) for own in sources(program, number, False)]


def of_rule(recipe: Recipe) -> list[tuple[str, Source]]:
    """The kernels of one step on contiguous tensors, however many. Library calls are not among them."""
    sums = [kernel for program in recipe.programs[:-1] for kernel in _of_job("sums", program)]
    return sums + _of_job("update", recipe.update)


def of_layer(
    function: Callable[..., Any], dtype: str, shape: Shape, others: Mapping[str, Any]
) -> list[tuple[str, Source]]:
    """The kernels of a formula and of all its gradients. Each argument that is not given is a tensor."""

    def kernels(role: str, operator: Operator, shapes: Sequence[Shape]) -> list[tuple[str, Source]]:
        buffers = [Buffer(0, dtype, own, row_major(own), "cuda") for own in shapes]
        program, layout, _ = program_and_layout(Work(operator, shape, compute_dtype(dtype), buffers))
        planned = plan(program, layout)
        return [(role, kernel.source) for kernel in planned[0]] if planned else _of_job(role, program)

    names = [name for name in inspect.signature(function).parameters if name not in others]
    inputs = {name: shape[-1:] if name in ("weight", "bias") else shape for name in names}
    signature = Signature.of(inputs, shape)
    operator = Formula(function, spread_numbers=True, quick=True).trace(
        signature, *split(others, NUMPY.number)
    )
    outputs = [signature.output_shape(value) for value in operator.outputs]
    given, wanted = (True,) * len(outputs), (True,) * len(inputs)
    if function in (layers.softmax, layers.dropout):
        reverse, taken = backward_from_outputs(operator, given, wanted, len(shape))
    else:
        reverse, taken = backward(operator, given, wanted, len(shape)), wanted
    shapes = [*itertools.compress([*inputs.values(), *outputs], taken), *outputs, *inputs.values()]
    return kernels("forward", operator, [*inputs.values(), *outputs]) + kernels("backward", reverse, shapes)
