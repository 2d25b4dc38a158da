"""Counts a kernel's registers and machine instructions for an H100. This needs no GPU."""

from __future__ import annotations

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from stepfuse.backends.triton.compiler import compile_kernel
from stepfuse.backends.triton.operators import Source

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(.+?)\s*;", re.MULTILINE)
_BRANCH = re.compile(r"\bBRA\b.*0x([0-9a-f]+)$")


class Cost(NamedTuple):
    """What one thread of a kernel needs."""

    registers: int
    spilled_bytes: int
    instructions: list[str]
    main_loop: list[str]  # the longest loop that loads 128 bits at a time, or else that stores, or else all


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
    wide, storing = ([loop for loop in loops if name in " ".join(loop)] for name in ("LDG.E.128", "STG"))
    everything = list(code.values())
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", text)[0]
    return Cost(int(registers), int(stack), everything, max(wide or storing or [everything], key=len))
