"""Compiles the kernels for GPUs that are not here, and reads their assembly."""

import re
from types import SimpleNamespace

import pytest
import torch
from support.random_formulas import compiled, random_results
from support.rows import CASES, inputs_for, results
from support.sampling import every

import stepfuse as sf
from stepfuse import backends
from stepfuse.compiler.gradient_code import GradientCode, encoding
from stepfuse.explanation import recipe_for
from stepfuse.ir.dtypes import ITEMSIZE
from stepfuse.ir.graph import walk

pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget

from stepfuse.backends.triton import direct
from stepfuse.backends.triton.launch import carrier, compile_kernel
from stepfuse.backends.triton.sweep import sources
from stepfuse.cli.gpu_kernels import cost_of

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
STORAGE = {
    "float32": ("float32", {}),
    "masters": ("bfloat16", {"master_weights": True, "max_grad_norm": 1.0, "skip_nonfinite": True}),
    "int8": ("float16", {"stochastic_rounding": True, "state_dtype": "int8"}),
    "int4": ("float32", {"state_dtype": "int4"}),
    "float64": ("float64", {"skip_nonfinite": True, "ema_decay": 0.9}),
}
WIDE_PTX = r"\b{}\.global\S*\.(?:v4\.[bfu]32|v2\.[bfu]64)"
WIDE_AMD = r"\b(?:global|buffer)_{}_dwordx4"


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))


def wide_moves(slots):
    """The 128-bit moves that a thread's eight elements need. Eight bytes make only 64 bits."""
    return sum(ITEMSIZE[slot.dtype] // 2 for slot in slots if not (slot.extent or slot.per_block))


def scalar_operators(sweep):
    return {value.op for value in walk([*sweep.uniforms, *sweep.scalar_stores.values()])}


def check(rule, storage, target, mapped):
    dtype, options = STORAGE[storage]
    for program in recipe_for(getattr(sf.rules, rule), dtype, options).programs:
        for number, stage in enumerate(program.sweeps):
            kernels = sources(program, number, mapped)
            built = [compile_kernel(source, TARGETS[target]).asm for source in kernels]
            assert all(asm.get("cubin") or asm["hsaco"] for asm in built)
            if stage.extent or stage.needs_lines:
                continue
            if target == "gfx942":
                text, load, store = (
                    built[0]["amdgcn"],
                    WIDE_AMD.format("load"),
                    WIDE_AMD.format("store"),
                )
            else:
                text, load, store = built[0]["ptx"], WIDE_PTX.format("ld"), WIDE_PTX.format("st")
                loose = re.findall(r"\b(?:fma\.\S+|\w+\S*\.(?:ftz|approx|full)\S*)(?=\s+%)", text)
                # The scalars' `pow` is the device library's, which refines estimates in float64.
                if "pow" in scalar_operators(stage):
                    loose = [name for name in loose if not name.endswith(".f64")]
                assert program.quick or not loose
            assert len(re.findall(load, text)) >= wide_moves(stage.reads) > 0
            assert len(re.findall(store, text)) >= wide_moves(stage.array_stores)


@pytest.mark.parametrize(
    ("rule", "storage", "mapped", "target"),
    [
        ("adamw", "float32", True, "sm_90"),
        ("lamb", "masters", False, "sm_90"),
        ("lion", "int8", False, "gfx942"),
        ("sgd", "float64", False, "sm_80"),
    ],
)
def test_aligned_tiles_move_128_bits_in_strict_arithmetic(rule, storage, mapped, target):
    check(rule, storage, target, mapped)


@pytest.mark.parametrize("state_dtype", ["int8", "int4"])
def test_low_bit_adamw_takes_few_instructions_and_registers(state_dtype):
    options = {"stochastic_rounding": True, "state_dtype": state_dtype}
    (source,) = sources(recipe_for(sf.rules.adamw, "bfloat16", options).update, 0, False)
    cost = cost_of(source)
    # The loop stores one 128-bit vector of weights, so each thread takes eight elements.
    assert sum("STG.E.128" in line for line in cost.main_loop) == 1
    assert 30 < len(cost.main_loop) / 8 <= 110 and cost.registers <= 80
    assert not re.search(r"\b(LDL|STL|CALL)\b", " ".join(cost.main_loop))


def test_adding_to_a_gradients_codes_takes_few_instructions():
    """It moves four bytes an element, in the time of about 40 instructions."""
    (source,) = sources(encoding(GradientCode(), "bfloat16", adds=True), 1, False)
    cost = cost_of(source)
    assert sum("STG.E.64" in line for line in cost.main_loop) == 1  # eight codes
    assert len(cost.main_loop) / 8 <= 45 and cost.registers <= 64


def test_sums_along_both_axes_take_few_instructions_without_maps():
    """Adafactor's first pass reads four bytes an element, in the time of about 40 instructions.

    Triton 3.6 takes 56 and 128 registers, and 3.7 takes 61 and 138. With maps they would be 275 and 255.
    """
    source, _ = sources(recipe_for(sf.rules.adafactor, "float32", {}).update, 0, False)
    cost = cost_of(source)
    assert len(cost.main_loop) * source.threads / source.tile <= 62 and cost.registers <= 138


@pytest.mark.parametrize("target", TARGETS)
def test_the_carrier_compiles(target):
    asm = compile_kernel(carrier(), TARGETS[target]).asm
    assert asm.get("cubin") or asm["hsaco"]


@pytest.mark.parametrize("target", every(3, ["sm_90", "sm_80", "gfx942"]))
def test_every_float64_function_is_in_the_device_library(target):
    @sf.rule()
    def everything(param, grad, state):
        return (
            sf.exp(grad)
            + sf.expm1(grad)
            + sf.log(grad)
            + sf.log1p(grad)
            + sf.tanh(grad) ** sf.erf(sf.max(param))
        )

    program = recipe_for(everything, "float64", {}).update
    for number in range(len(program.sweeps)):
        for source in sources(program, number, False):
            asm = compile_kernel(source, TARGETS[target]).asm
            assert asm.get("cubin") or asm["hsaco"]


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("rule", sf.rules.__all__)
def test_every_rule_compiles(rule, storage, target):
    check(rule, storage, target, mapped=storage in ("int8", "float64"))


@pytest.fixture
def planned(monkeypatch):
    """Collects the kernels that a GPU would run for formulas, and runs none."""
    found = []

    def plan(name, program, layout, *others):
        if kernels := direct.plan(program, layout):
            found.extend(kernel.source for kernel in kernels[0])
        else:
            found.extend(
                own for number in range(len(program.sweeps)) for own in sources(program, number, True)
            )
        return SimpleNamespace(run=lambda *args: None)

    monkeypatch.setattr(backends, "direct", plan)
    return found


@pytest.mark.parametrize("target", every(2, ["sm_90", "gfx942"]))
@pytest.mark.parametrize("name", ["normed rotary", "pairs", "labels"])
def test_row_kernels_move_128_bits(planned, name, target):
    function, _, shapes = CASES[name]
    results(compiled(function, True), inputs_for(shapes, 20_000 if name == "labels" else 64), torch.bfloat16)
    for source in planned:
        asm = compile_kernel(source, TARGETS[target]).asm
        if source.name == "rows" and target == "sm_90":
            assert re.search(WIDE_PTX.format("ld"), asm["ptx"])
            assert asm["ptx"].count("ld.global.b16") <= 1  # the gradient of a row's loss
    assert len(planned) >= 2


@pytest.mark.parametrize("seed", every(40, range(40)))
def test_random_formulas_compile(planned, seed):
    """The interpreter accepts shapes and types that the compiler refuses."""
    random_results(seed, "cpu")
    assert planned and all(compile_kernel(source, TARGETS["sm_90"]).asm["cubin"] for source in planned)


@pytest.mark.slow
@pytest.mark.parametrize("width", [1, 6, 5120])
@pytest.mark.parametrize("name", CASES)
def test_layers_compile_at_any_width(planned, name, width):
    function, _, shapes = CASES[name]
    results(
        compiled(function, True), inputs_for(shapes, width + (name == "pairs" and width % 2)), torch.float16
    )
    assert planned and all(compile_kernel(source, TARGETS["sm_90"]).asm["cubin"] for source in planned)
