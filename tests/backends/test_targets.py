"""Kernels compile for other processors with no unresolved symbol, and baseline x86-64 gives the same bits."""

import platform
import struct
import subprocess
import sys
import textwrap

import ml_dtypes
import numpy as np
import pytest
from support.sampling import every

import stepfuse as sf
from stepfuse.backends.llvm import driver, jit, kernel
from stepfuse.explanation import recipe_for
from stepfuse.runtime import batches

TARGETS = [
    jit.Target("x86_64-unknown-linux-gnu", "x86-64"),
    jit.Target("aarch64-unknown-linux-gnu", "generic"),
]
DTYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "float32": np.float32, "float64": np.float64}


@sf.rule(state=("m",))
def everything(param, grad, state, *, lr=0.1):
    state.m = 0.5 * state.m + sf.erf(grad) + sf.tanh(param // 0.5)
    size = sf.log1p(sf.exp(param)) ** lr + sf.log(sf.norm(grad)) * sf.max(param)
    return param - lr * state.m * sf.sqrt(sf.abs(size))


VARIANTS = [
    *((everything, dtype, {}) for dtype in DTYPES),
    *(
        (sf.rules.adamw, dtype, {"master_weights": True, "max_grad_norm": 1.0})
        for dtype in ("float16", "bfloat16")
    ),
    *((sf.rules.sgd, dtype, {"stochastic_rounding": True}) for dtype in ("float16", "bfloat16")),
    (sf.rules.lion, "float32", {"state_dtype": "int8"}),
]


def undefined_symbols(elf):
    (table,), (entry_size, count) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<HH", elf, 0x3A)
    sections = [struct.unpack_from("<IIQQQQI", elf, table + index * entry_size) for index in range(count)]
    ((*_, offset, size, link),) = (section for section in sections if section[1] == 2)
    symbols = (struct.unpack_from("<IBBH", elf, place) for place in range(offset + 24, offset + size, 24))
    names = elf[sections[link][4] :]
    return {names[name : names.index(0, name)].decode() for name, _, _, section in symbols if section == 0}


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.triple)
@pytest.mark.parametrize("names", every(2, [("adafactor", "prodigy", "radam"), sf.rules.__all__]))
def test_no_symbol_is_unresolved(target, names):
    used = undefined_symbols(jit.compile_object(driver.ROUTINES.text(), target, optimize=True))
    built_in = [(getattr(sf.rules, name), "float32", {}) for name in names]
    for rule, dtype, options in (*VARIANTS, *built_in):
        used |= undefined_symbols(
            jit.compile_object(kernel.Module(recipe_for(rule, dtype, options).update, target).text, target)
        )
    assert {"pow", "memcpy"} <= used <= set(jit.EXTERNAL_SYMBOLS)


@pytest.fixture
def switch_to_baseline(monkeypatch):
    if platform.machine() != "x86_64":
        pytest.skip("runs x86-64 code")

    def switch():
        monkeypatch.setenv("STEPFUSE_CPU", "x86-64")
        jit.host.cache_clear()
        kernel.compiled.cache_clear()
        batches.shared_jobs.cache_clear()
        assert not jit.host().native_half

    yield switch
    jit.host.cache_clear()
    kernel.compiled.cache_clear()
    batches.shared_jobs.cache_clear()


def test_baseline_x86_64_gives_the_same_bits(switch_to_baseline):
    def results():
        for rule, dtype, options in VARIANTS:
            param, *grads = np.random.default_rng(0).normal(size=(4, 999)).astype(DTYPES[dtype])
            stepper = sf.Stepper(rule, [param], **options)
            for grad in grads:
                stepper.step([grad])
            yield param.tobytes()

    native = list(results())
    switch_to_baseline()
    assert list(results()) == native


@pytest.mark.parametrize("baseline", [False, True])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_value_and_midpoint_converts_exactly(dtype, baseline, request):
    if baseline:
        request.getfixturevalue("switch_to_baseline")()
    assign = sf.rule(lambda param, grad, state: grad)
    patterns = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    wide = np.zeros(len(patterns), np.float32)
    sf.Stepper(assign, [wide]).step([patterns])
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(wide, patterns.astype(np.float32))
        half_step = 1 << (12 if dtype is np.float16 else 15)
        near = [(wide.view(np.uint32) + (half_step + nudge)).view(np.float32) for nudge in (-1, 0, 1)]
        values = np.concatenate([wide, wide[1:] / 2 + wide[:-1] / 2, *near, np.float32([1e38, 1e-38])])
        narrow = np.zeros(len(values), dtype)
        sf.Stepper(assign, [narrow], stochastic_rounding=False).step([values])
        np.testing.assert_array_equal(narrow.astype(np.float32), values.astype(dtype).astype(np.float32))


@pytest.mark.parametrize(
    "text",
    [
        "declare void @absent_helper()\ndefine void @f() {\n call void @absent_helper()\n ret void\n}",
        "define i64 @f() {\n %a = add i64 %b, 1\n %b = add i64 %a, 1\n ret i64 %b\n}",
    ],
)
def test_bad_code_is_an_exception_and_not_a_crash(text):
    with pytest.raises(RuntimeError):
        jit.load(text, ["f"])


def test_kernels_link_when_the_free_pages_are_gigabytes_apart():
    script = """
        import mmap, numpy as np, stepfuse as sf
        held = []
        for number in range(4):
            pages = []
            for _ in range(8):
                held.append(mmap.mmap(-1, 3 << 30, flags=mmap.MAP_PRIVATE, prot=0))
                pages += [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(300)]
            held += pages
            for page in pages[150::300]:
                page.close()
            param = np.ones(20, np.float32)
            rule = sf.rule(lambda p, g, s: p * (number + 0.5) + sf.exp(g - 1))
            sf.Stepper(rule, [param]).step([param.copy()])
            assert param[0] == number + 1.5
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True, timeout=60)
