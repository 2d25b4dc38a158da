"""`@sf.kernel` on Triton, and arguments that stay in device memory."""

import math

import pytest
import torch
from support.gpu import assert_identical, assert_same_as_llvm, randn

import stepfuse as sf
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.compiler.program import program_for
from stepfuse.ir.extents import TENSOR
from stepfuse.ir.graph import Slot
from stepfuse.lang.expr import leaf
from stepfuse.runtime.batches import Launch
from stepfuse.runtime.tasks import Task

SPECIAL = [0.0, -0.0, 1.0, -1.0, 1e-40, -1e-40, 6e-8, 65520.0, 3e38, 2.5, math.inf, -math.inf, math.nan]


@sf.kernel
def arithmetic(x, y):
    picked = sf.where(((x < y) | (x == 1)) & ~(y >= 2), -x, sf.abs(y) * -0.0)
    return x / y, sf.sqrt(x), x * y + x, x // 2, 1 / picked, sf.minimum(x, y), sf.clip(x, max=math.inf)


@sf.kernel
def functions(x):
    return sf.exp(x), sf.expm1(x), sf.log(x), sf.log1p(x), sf.tanh(x), sf.erf(x), x**1.7


@sf.kernel
def scalar_functions(x, *, a):
    total = sf.exp(a) + sf.expm1(a) * 2 + sf.log(a) * 3 + sf.log1p(a) * 4 + sf.tanh(a) * 5 + sf.erf(a) * 6
    return sf.where((sf.sum(x) > 0) & (x > 0), x, total + a**1.7 + sf.sqrt(a) + a // 0.25)


@sf.kernel
def reductions(x):
    return sf.sum(x), sf.max(x), sf.norm(x - sf.mean(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_arithmetic_is_strict_ieee(device, dtype):
    def scenario(device):
        values = torch.cat([torch.tensor(SPECIAL), randn(27, 0)]).to(dtype).to(device)
        return arithmetic(values.repeat_interleave(40), values.repeat(40))

    assert_same_as_llvm(scenario, device)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-14)], ids=str)
def test_functions(device, dtype, tolerance):
    x = torch.cat([3 * randn(1100, 0, dtype), torch.tensor([0, 1e-20, math.inf, math.nan], dtype=dtype)])
    wide = x.double()
    expected = wide.exp(), wide.expm1(), wide.log(), wide.log1p(), wide.tanh(), wide.erf()
    *found, power = (result.cpu().double() for result in functions(x.to(device)))
    torch.testing.assert_close(found, list(expected), rtol=tolerance, atol=0, equal_nan=True)
    torch.testing.assert_close(power, wide**1.7, rtol=tolerance, atol=1e-30, equal_nan=True)


def test_functions_of_scalars(device):
    x, a = torch.tensor([5.0, -1.0], dtype=torch.float64, device=device), 0.6
    total = math.exp(a) + math.expm1(a) * 2 + math.log(a) * 3 + math.log1p(a) * 4 + math.tanh(a) * 5
    total += math.erf(a) * 6 + a**1.7 + math.sqrt(a) + 2
    assert scalar_functions(x, a=a).tolist() == pytest.approx([5.0, total], rel=1e-14)


def test_reductions_accumulate_in_float64(device):
    x = randn(20000, 0) - 10
    x[100], x[17000] = -1e9, -1e9
    wide = x.double()
    expected = [value.float() for value in (wide.sum(), wide.max(), (wide - wide.mean()).norm())]
    found = [value.cpu() for value in reductions(x.to(device))]
    torch.testing.assert_close(found, expected, rtol=2e-7, atol=0)
    x[100] = 1e9  # in float32, these two would swallow the rest
    assert float(reductions(x.to(device))[0]) == pytest.approx(float(x.double().sum()), rel=2e-7)


@pytest.mark.parametrize("place", [0, 9000, 9299])
def test_a_nan_wins_a_maximum(device, place):
    x = randn(9300, 0, device=device)
    x[place] = math.nan
    assert reductions(x)[1].isnan()


def test_reductions_of_nothing(device):
    assert [float(value) for value in reductions(torch.zeros(0, device=device))] == [0.0, -math.inf, 0.0]


def test_broadcast_and_in_place(device):
    @sf.kernel(inplace=((0, 0),), mixed_dtypes=True)
    def update(y, row, column):
        return y + row * column, sf.sum(row)

    y, column = randn((3, 9, 50), 0, device=device), randn((9, 1), 1, device=device)
    row = randn(50, 2, torch.bfloat16, device)
    expected = y + row.float() * column
    _, total = update(y, row, column)
    assert_identical(y, expected)
    torch.testing.assert_close(total, row.float().sum())


def test_a_swap_reads_before_it_writes(device):
    swap = sf.kernel(inplace=((0, 0), (1, 1)), mixed_dtypes=True)(lambda a, b: (b, a))
    a, b = randn(9300, 0, torch.bfloat16, device).float(), randn(9300, 1, torch.bfloat16, device)
    expected = b.float(), a.bfloat16()
    assert_identical(swap(a, b), expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int64], ids=str)
def test_kernels_read_arguments_and_skip_by_themselves(device, dtype):
    # The runtime reads CPU tensors on the host, so the interpreter gets to these paths only from below it.
    values, count = Slot("values", "float32"), Slot("count", "float32", TENSOR)
    stores = {
        values: (leaf("load", values) * leaf("arg", "factor")).node,
        count: (leaf("load", count) + 1).node,
    }
    program = program_for(stores, "float32", (leaf("arg", "skip") == 0).node)
    arrays = [
        {"values": torch.ones(1100, device=device), "count": torch.zeros((), device=device)} for _ in "ab"
    ]
    tasks = [
        Task(
            program, (1100,), {name: TORCH.describe(array, name) for name, array in own.items()}, group=group
        )
        for group, own in enumerate(arrays)
    ]
    factor = torch.tensor(-3, dtype=dtype, device=device)
    rows = [{"factor": factor, "skip": torch.tensor(skip, device=device)} for skip in (False, True)]
    Launch(TORCH, tasks).run(rows)
    assert [(own["values"].unique().tolist(), float(own["count"])) for own in arrays] == [([-3], 1), ([1], 0)]


def test_more_chunks_than_a_fold_takes_at_once(device, monkeypatch):
    monkeypatch.setattr("stepfuse.backends.direct", lambda *args: None)  # so that a job runs it
    size = 1025 * 8192 + 5
    if device == "cpu":  # a thousand chunks would take the interpreter too long
        monkeypatch.setattr("stepfuse.backends.triton.tasks._PARTIALS_AT_ONCE", 2)
        size = 2 * 8192 + 5
    assert float(sf.kernel(lambda x: sf.sum(x))(torch.ones(size, device=device))) == size
