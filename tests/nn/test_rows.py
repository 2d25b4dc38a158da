"""Integer inputs, shifted reads and explicit rounding, on the CPU, against torch."""

import numpy as np
import pytest
import torch
from support.rows import CASES, inputs_for, results
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import stepfuse as sf
from stepfuse.lang.formula import Formula
from stepfuse.nn import fused
from stepfuse.nn.function import evaluate, fill
from stepfuse.runtime.cache import Cache


@pytest.fixture(params=["llvm", "eager", "unfused"])
def route(request, monkeypatch):
    if request.param == "unfused":
        monkeypatch.setattr(fused, "launch_for", lambda *args: None)
        monkeypatch.setattr(fused, "calls", Cache(0))
    else:
        monkeypatch.setenv("STEPFUSE_BACKEND", request.param)


@pytest.mark.parametrize("width", [6, 64])
@pytest.mark.parametrize("name", CASES)
def test_formulas_follow_torch(route, name, width):
    ours, theirs, shapes = CASES[name]
    inputs = inputs_for(shapes, width)
    found = results(sf.nn.pointwise(ours), inputs)
    assert_close(found, results(theirs, inputs, torch.float64), rtol=2e-5, atol=2e-5, check_dtype=False)


def test_shifted_reads_of_any_strides_and_of_long_rows():
    shifted = sf.nn.pointwise(lambda x, y: sf.roll(x, 3) * y + sf.rotate_half(x))
    for x in (
        torch.randn(37, 5).T,
        torch.randn(3, 9, 74)[:, ::2, :37],
        torch.randn(70_001),
        torch.randn(3, 1),
    ):
        y, half = torch.randn(*x.shape, 2)[..., 0], x.shape[-1] // 2
        assert_close(shifted(x, y), x.roll(3, -1) * y + torch.cat([-x[..., half:], x[..., :half]], -1))


def test_shifts_have_derivatives_of_any_order():
    function = sf.nn.pointwise(lambda x, w: sf.rotate_half(sf.flip(x * w) ** 2) * sf.roll(x, 1))
    inputs = [torch.randn(shape).double().requires_grad_() for shape in ((2, 5), (5,))]
    assert gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


def test_a_shifted_array_may_be_written_in_place():
    x = np.arange(80.0).reshape(2, 40)
    expected = x[:, ::-1].copy()
    sf.kernel(inplace=((0, 0),))(lambda x: sf.flip(x))(x)
    np.testing.assert_array_equal(x, expected)
    y = torch.tensor(expected)
    fill(Formula(lambda x: sf.roll(x, 17)), {"x": y}, [y])
    np.testing.assert_array_equal(y, np.roll(expected, 17, -1))


def test_random_numbers_move_with_their_elements(route):
    noise = sf.nn.pointwise(lambda x, seed: (lambda r: (r, sf.roll(r, 2)))(x * sf.rand(seed)))
    plain, rolled = noise(torch.ones(3, 7), 5)
    assert torch.equal(rolled, plain.roll(2, -1))


@pytest.mark.parametrize("large", [2**24, 2**31, 2**40, -(2**33)])
def test_integers_are_compared_exactly(route, large):
    compare = sf.nn.pointwise(lambda a, b: (a == b, a != b, a < b, a <= b, a > b))
    a = large + torch.arange(-3, 4)
    for b in (a[:, None], a[4], a[4:5], large + 1):
        expected = [(value * 1.0) for value in (a == b, a != b, a < b, a <= b, a > b)]
        assert_close(compare(a, b), expected)


def test_a_label_finds_its_column_beyond_what_float32_counts():
    hits = sf.nn.pointwise(lambda x, label: sf.sum(sf.column(x) == label, axis=-1))
    x = torch.empty(1, 2**24 + 4, dtype=torch.bfloat16)
    assert hits(x, torch.tensor([[2**24 + 1], [2**24]])).tolist() == [[1], [1]]


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32], ids=str)
def test_every_integer_type_is_read(route, dtype):
    counts, x = torch.tensor([0, 1, 200, 3] * 5).to(dtype), torch.randn(3, 20)
    assert_close(
        sf.nn.pointwise(lambda x, n: sf.where(n, x * n, -1.0))(x, counts), (x * counts).where(counts != 0, -1)
    )


def test_a_seed_may_be_a_tensor(route):
    noise, x, seed = sf.nn.pointwise(lambda x, seed: x * sf.rand(seed)), torch.ones(4, 9), 2**45 + 1
    assert torch.equal(noise(x, torch.tensor(seed)), noise(x, seed))
    assert not torch.equal(noise(x, torch.tensor(seed + 1)), noise(x, seed))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rounding_inside_a_formula(route, dtype):
    x = torch.randn(100, requires_grad=True)
    found = sf.nn.pointwise(lambda x: sf.rounded(x * 3, dtype) - 1)(x)
    assert torch.equal(found, (x * 3).to(dtype).float() - 1)
    assert torch.equal(torch.autograd.grad(found.sum(), x)[0], torch.full_like(x, 3))


def test_each_output_has_its_own_dtype_and_order_and_may_be_saved(route):
    def block(x, skip):
        return x + skip, (x + skip) * sf.rsqrt(sf.mean((x + skip) ** 2, axis=-1))

    formula, saved = Formula(block, saves_outputs=True), []
    x, skip = torch.randn(2, 3, 4, 5).requires_grad_(), torch.randn(2, 3, 4, 5)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()) or t, lambda t: t):
        total, normed = evaluate(
            formula, {"x": x, "skip": skip}, (torch.float32, torch.half), (None, (0, 2, 1, 3))
        )
    assert (total.stride(), normed.stride(), normed.dtype) == (x.stride(), (60, 5, 15, 1), torch.half)
    assert saved == [total.data_ptr()]
    expected = torch.nn.functional.rms_norm(x + skip, [5], eps=0).half()
    assert_close(*(torch.autograd.grad(value[..., 0].sum(), x) for value in (normed, expected)))


def test_misuse_is_named():
    with pytest.raises(ValueError, match="length 5, so it has no pairs"):
        sf.nn.pointwise(lambda x: sf.rotate_pairs(x))(torch.ones(5))
    with pytest.raises(ValueError, match=r"int8.*not a float type"):
        sf.nn.pointwise(lambda x: sf.rounded(x, "int8"))(torch.ones(5))
    with pytest.raises(TypeError, match=r"sf\.roll is for formulas"):
        sf.Stepper(sf.rule()(lambda param, grad, state: sf.roll(grad, 1)), [np.ones(3)]).step([np.ones(3)])
