"""`@sf.kernel`: outputs, bindings, broadcasting, reductions and refusals."""

import pickle

import numpy as np
import pytest
import torch

import stepfuse as sf

RANDOM = np.random.default_rng(0)


@sf.kernel(inplace=((0, 0),))
def axpy(y, x, a=1.0):
    return y + a * x


@sf.kernel(inplace=((0, 2), (1, 0)))
def rotate(a, b):
    return a, a * b, b, sf.sum(a)


@sf.kernel
def statistics(x, y):
    return sf.sum(x), sf.mean(x), sf.norm(x), sf.max(x), sf.sum(x * y), (x - sf.mean(x)) / sf.norm(y)


@sf.kernel(inplace=((0, 0),))
def accumulate(total, x):
    return total + sf.sum(x * x)


@pytest.fixture(params=["llvm", "eager"])
def backend(request, monkeypatch):
    monkeypatch.setenv("STEPFUSE_BACKEND", request.param)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("size", [1, 9, 70])
def test_any_output_goes_to_any_input(xp, backend, dtype, size):
    first, second = RANDOM.integers(-3, 4, (2, size))
    a, b = xp.make(first, dtype), xp.make(second, dtype)
    new_b, product, new_a, total = rotate(a, b)
    assert new_a is a and new_b is b
    assert (product.dtype, total.dtype, tuple(total.shape)) == (a.dtype, a.dtype, ())
    found = [xp.read(array).tolist() for array in (a, b, product, total)]
    assert found == [second.tolist(), first.tolist(), (first * second).tolist(), first.sum()]


@pytest.mark.parametrize(
    "shapes", [((4, 5), (4, 5)), ((5,), (3, 5)), ((3, 1), (1, 7)), ((2, 3, 4), (3, 1)), ((6,), (1, 1))]
)
def test_reductions_count_a_broadcast_element_once(xp, backend, shapes):
    x, y = (RANDOM.normal(size=shape) for shape in shapes)
    norm = np.linalg.norm(y)
    swept = np.broadcast_to((x - x.mean()) / norm, np.broadcast_shapes(*shapes))
    expected = x.sum(), x.mean(), np.linalg.norm(x), x.max(), (x * y).sum(), swept
    for found, wanted in zip(statistics(xp.make(x, "float64"), xp.make(y, "float64")), expected):
        assert tuple(found.shape) == wanted.shape
        np.testing.assert_allclose(xp.read(found), wanted, rtol=1e-12, atol=1e-14)


def test_what_depends_on_scalars_alone_has_no_dimensions(xp):
    *_, total, centered = statistics(xp.make([2]), xp.make([3, 4]))
    assert (xp.read(total).tolist(), xp.read(centered).tolist()) == (14, 0)


def test_reductions_over_many_chunks_and_over_none(xp):
    values = RANDOM.integers(-8, 9, 200_003)
    total = xp.make([2.0])
    assert accumulate(total, xp.make(values)) is total
    accumulate(total, xp.make(np.zeros((0, 3))))
    assert xp.read(total).tolist() == [2 + (values**2).sum()]


def test_a_reduction_fills_a_larger_destination(xp):
    assert xp.read(accumulate(xp.make([[0, 1], [2, 3]]), xp.make([1, 2]))).tolist() == [[5, 6], [7, 8]]


def test_scalars_are_read_at_each_call_and_pick_branches(xp):
    @sf.kernel
    def scaled(x, factor, *, offset=None):
        x = x * factor if factor > 0 else -x
        return x if offset is None else x + offset

    factor, x = xp.make([2], "int64"), xp.make([1, 2])
    assert xp.read(scaled(x, factor)).tolist() == [2, 4]
    assert xp.read(scaled(xp.make([3]), factor)).tolist() == [6]
    factor[0] = -1
    assert xp.read(scaled(x, factor, offset=xp.make(0.5, "float64"))).tolist() == [-0.5, -1.5]
    with pytest.raises(ValueError, match=r"offset has shape \(2,\)"):
        scaled(x, 1, offset=x)


def test_views_pair_by_index_and_keep_their_gaps(xp, backend):
    base, x = xp.make(np.zeros((4, 6))), np.arange(12).reshape(3, 4)
    axpy(base[:, ::2], xp.make(x).T, 2)
    axpy(base[:, 1], base[:, 0])
    expected = np.zeros((4, 6))
    expected[:, ::2], expected[:, 1] = 2 * x.T, 2 * x[0]
    assert (xp.read(base) == expected).all()


def test_negative_strides_and_unaligned_memory():
    y = np.zeros(41, np.uint8)[1:].view(np.float32)
    axpy(y[::-1], np.arange(10, dtype=np.float32))
    assert y.tolist() == list(range(9, -1, -1))


def test_a_destination_may_be_an_input_exactly(xp):
    y = xp.make([1, 2, 3])
    axpy(y, y[:], 2)
    axpy(y, y, y[0:1])
    assert xp.read(y).tolist() == [12, 24, 36]


def test_mixed_dtypes_on_request(xp):
    add = sf.kernel(mixed_dtypes=True)(lambda a, b: a + b)
    assert xp.read(add(xp.make([1, 2], "float16"), xp.make([2**-20, 0]))).tolist() == [1 + 2**-20, 2]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda y, make: axpy(y, make(np.ones(3))), ValueError, "do not broadcast"),
        (lambda y, make: axpy(y[0], make(np.ones((4, 4)))), ValueError, "cannot broadcast"),
        (lambda y, make: axpy(y[0, :1], make(np.ones(4))), ValueError, "cannot broadcast"),
        (lambda y, make: axpy(y, make(np.ones(4), "float64")), TypeError, "x has dtype float64"),
        (lambda y, make: axpy(y[1:], y[:-1]), ValueError, "share memory"),
        (lambda y, make: axpy(y, y.T), ValueError, "share memory"),
        (lambda y, make: axpy(y, y[0]), ValueError, "share memory"),
        (lambda y, make: rotate(y, y), ValueError, "share memory"),
        (lambda y, make: rotate(y[:2], y[1:3]), ValueError, "share memory"),
        (lambda y, make: axpy(1.0, y), TypeError, "y is a float"),
        (lambda y, make: axpy(make([1, 2], "int32"), 1), TypeError, "y has dtype int32"),
        (lambda y, make: axpy(y), TypeError, "missing"),
        (lambda y, make: statistics(1, 2), TypeError, "no array"),
        (lambda y, make: sf.kernel(inplace=((0, 1),))(lambda a: a + 1)(y), ValueError, "out of range"),
        (lambda y, make: sf.kernel(inplace=((0, 0),))(lambda a: None)(y), TypeError, "returned None"),
        (lambda y, make: sf.kernel(lambda a: a if a > 0 else -a)(y), TypeError, r"sf\.where"),
    ],
)
def test_a_bad_call_writes_nothing(xp, call, error, message):
    y = xp.make(np.ones((4, 4)))
    with pytest.raises(error, match=message):
        call(y, xp.make)
    assert (xp.read(y) == 1).all()


@pytest.mark.parametrize(
    ("inplace", "error"),
    [
        (((2, 0),), ValueError),
        (((-1, 0),), ValueError),
        (((0, -1),), ValueError),
        (((0, 0), (1, 0)), ValueError),
        (((0, 0), (0, 1)), ValueError),
        ((0, 0), TypeError),
        (True, TypeError),
    ],
)
def test_bad_bindings_fail_at_once(inplace, error):
    with pytest.raises(error, match="inplace"):
        sf.kernel(inplace=inplace)(lambda a, b, *, c: (a, b))


def test_read_only_and_expanded_destinations():
    first, frozen = np.ones(2), np.zeros(2)
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="b is read-only"):
        rotate(first, frozen)
    assert axpy(first, frozen).tolist() == [1, 1]
    with pytest.raises(ValueError, match="overlap"):
        axpy(torch.ones(1).expand(3), 1.0)


def test_autograd_notices_a_write_even_after_a_numpy_argument():
    weight = torch.nn.Parameter(torch.ones(2))
    loss = (weight * weight).sum()
    _, product, *_ = rotate(np.full(2, 3, np.float32), weight)
    assert product.tolist() == [3, 3] and not product.requires_grad
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_kernel_pickles_by_name():
    kernel = sf.ops._assign_add
    assert pickle.loads(pickle.dumps(kernel)) is kernel


def test_an_input_is_the_destination_whatever_its_axes_of_length_one():
    values = np.arange(3.0)
    axpy(values[None], values)
    axpy(values[:, None], values.reshape(3, 1))
    assert values.tolist() == [0.0, 4.0, 8.0]


def test_an_argument_may_be_called_self():
    assert sf.kernel(lambda self, other: self - other)(self=np.ones(2), other=3).tolist() == [-2.0, -2.0]
