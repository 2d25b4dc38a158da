"""Quick programs use the GPU's own arithmetic, and strict ones never do."""

import re

import pytest

import stepfuse as sf
from stepfuse.compiler.lowering import lower
from stepfuse.compiler.program import program_for
from stepfuse.ir.graph import Slot
from stepfuse.lang.expr import leaf

X, Y = (leaf("load", Slot(name, "float32")) for name in "xy")
OUT = Slot("out", "float32")


def operators(value):
    program = program_for({OUT: value.node}, "float32", quick=True)
    return {current.op for current in lower(program.sweeps[-1], True, program.quick).body}


def test_a_product_is_fused_with_a_sum_unless_it_may_have_to_cancel():
    assert "fma" in operators(X * Y + X) & operators(X - X * Y) & operators(X * Y - X)
    assert "fma" not in operators(X * Y - X * Y) | operators(X * Y - sf.max(X * Y))


def test_float64_is_always_strict():
    assert not program_for({OUT: X.node}, "float64", quick=True).quick


@pytest.mark.parametrize("quick", [False, True])
def test_only_a_quick_program_has_approximate_instructions(quick):
    pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from stepfuse.backends.triton.launch import compile_kernel
    from stepfuse.backends.triton.sweep import sources

    program = program_for({OUT: (sf.exp(X) / sf.sqrt(X * Y + 1)).node}, "float32", quick=quick)
    text = compile_kernel(sources(program, 0, False)[-1], GPUTarget("cuda", 90, 32)).asm["ptx"]
    for instruction in (r"fma\.rn", r"ex2\.approx", r"sqrt\.approx", r"div\.full"):
        assert bool(re.search(instruction, text)) == quick
