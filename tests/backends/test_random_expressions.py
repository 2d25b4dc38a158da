"""Seeded random rules: LLVM against the eager back end, and both against NumPy in float64."""

import functools
import importlib.util
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
from support.sampling import every

import stepfuse as sf

NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in sf.__all__ if hasattr(np, name) and name != "atan2"},
    atan2=np.arctan2,
    erf=np.vectorize(math.erf),
    rsqrt=lambda x: x**-0.5,
    norm=np.linalg.norm,
)
# Each keeps values moderate, and has a moderate slope or branches on an input, so float32 stays comparable.
FORMS = [
    lambda f, a, b, p: a + b,
    lambda f, a, b, p: a - 0.5 * b,
    lambda f, a, b, p: f.tanh(a) * b,
    lambda f, a, b, p: a / (1 + b**2),
    lambda f, a, b, p: -f.abs(a) + f.sign(p) * b,
    lambda f, a, b, p: f.sqrt(1 + a * a) - f.rsqrt(2 + f.abs(b)),
    lambda f, a, b, p: f.exp(-f.abs(a)) + f.expm1(f.tanh(b)),
    lambda f, a, b, p: f.log(1.5 + f.erf(a)) * f.log1p(f.abs(b)),
    lambda f, a, b, p: (1 + f.abs(a)) ** f.tanh(b),
    lambda f, a, b, p: f.minimum(a, b) + f.maximum(a, 0.25),
    lambda f, a, b, p: f.clip(a, -0.5, 1 + f.abs(b)),
    lambda f, a, b, p: f.where((p > 0.25) | ~(p >= -1), a, b),
    lambda f, a, b, p: f.where((p != 0) & (p <= 0.5), 2.0, a),
    lambda f, a, b, p: a - f.mean(b * p),
    lambda f, a, b, p: a / (1 + f.norm(b)) + f.tanh(f.sum(p * p * f.abs(b))),
    lambda f, a, b, p: f.max(a) - b,
]


def expression(seed, functions, leaves):
    generator, values = random.Random(seed), list(leaves)
    for _ in range(7):
        form = generator.choice(FORMS)
        values.append(form(functions, generator.choice(values[-2:]), generator.choice(values), leaves[0]))
    return values[-1], values[-3]


@pytest.mark.parametrize("seed", range(40))
def test_random_rules_agree(seed, monkeypatch):
    @sf.rule(state={"memory": sf.State(0.5)})
    def rule(param, grad, state, *, rate):
        result, state.memory = expression(seed, sf, (param, rate, state.step, state.memory, grad))
        return result

    generator = np.random.default_rng(seed)
    size = generator.choice([1, 15, 16, 17, 100, 1031])
    start, grad = generator.normal(size=(2, size)).astype(np.float32)
    leaves = (start.astype(float), 0.3, 1.0, np.full(size, 0.5), grad.astype(float))
    expected = [np.broadcast_to(value, size) for value in expression(seed, NUMPY, leaves)]
    for backend, dtype, tolerance in (("eager", "f8", 1e-12), ("llvm", "f8", 1e-12), ("llvm", "f4", 1e-5)):
        monkeypatch.setenv("STEPFUSE_BACKEND", backend)
        stepper = sf.Stepper(rule, [start.astype(dtype)], rate=0.3)
        stepper.step([grad.astype(dtype)])
        found = stepper.params[0], stepper.state[0]["memory"]
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


EDGES = np.array(
    [0.0, -0.0, 1e-40, 1e-30, 0.5, 1, -1, 2, -2, -2.5, 3, 88, 89, -100, 1e30, -1e30, np.inf, -np.inf, np.nan]
)


@pytest.mark.parametrize(
    "name", ["exp", "expm1", "log", "log1p", "tanh", "erf", "sqrt", "minimum", "maximum", "pow", "atan2"]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_at_their_edges(name, dtype):
    arity = 2 if name in ("minimum", "maximum", "pow", "atan2") else 1
    ours, theirs = (pow, np.power) if name == "pow" else (getattr(sf, name), getattr(NUMPY, name))
    x, y = (grid.astype(dtype) for grid in np.meshgrid(EDGES, EDGES))
    with np.errstate(all="ignore"):
        expected = theirs(*(x.astype(float), y.astype(float))[:arity]).astype(dtype)
    sf.Stepper(sf.rule(lambda param, grad, state: ours(*(param, grad)[:arity])), [x]).step([y])
    # A power's error grows with its exponent times the logarithm of its base.
    np.testing.assert_allclose(x, expected, rtol=1e-5 if name == "pow" else 3e-7, atol=3e-45)


@pytest.mark.parametrize("size", [1, 17, 70_000])
def test_a_maximum_ignores_padding_and_keeps_nan(size):
    rule = sf.rule(lambda param, grad, state: sf.max(grad))
    params, grads = np.zeros((2, size)), np.full((2, size), -3.0)
    grads[1, size // 2] = np.nan
    sf.Stepper(rule, list(params)).step(list(grads))
    np.testing.assert_array_equal(params[:, -1], [-3, np.nan])


NUMPY_ALONG = SimpleNamespace(
    **{
        **vars(NUMPY),
        **{
            name: functools.partial(getattr(np, name), keepdims=True)
            for name in ("sum", "mean", "max", "min")
        },
        "norm": lambda x, axis: np.sqrt(np.sum(x * x, axis, keepdims=True)),
    }
)
REDUCING_FORMS = [
    lambda f, a, b, axis: a - f.mean(b, axis=axis),
    lambda f, a, b, axis: f.tanh(f.sum(a * b, axis=axis) / 50),
    lambda f, a, b, axis: a / (1 + f.norm(b, axis=axis)),
    lambda f, a, b, axis: f.max(a, axis=axis) - f.min(b, axis=axis),
    lambda f, a, b, axis: f.where(f.max(b, axis=axis) > 9, b, f.exp(a - f.max(a, axis=axis))),
]
# Rows of 1, 3, 64 and 70,001, more rows than a chunk holds, and stacks of matrices.
SHAPES = [(5, 1), (70, 3), (1100, 64), (3, 70_001), (70_001, 2), (1, 9), (2, 35, 130), (3, 4, 5, 17), (33,)]


def expression_with_axes(seed, functions, leaves, ranks):
    """`ranks` are the leaves' numbers of axes. Each result is a value and its number of axes."""
    generator, values = random.Random(seed), list(zip(leaves, ranks))
    for _ in range(6):
        (a, first), (b, second) = generator.choice(values[-2:]), generator.choice(values)
        if generator.random() < 0.4:
            form = generator.choice(FORMS[:11])
            values.append((form(functions, a, b, b) + 0 * (a + b), max(first, second)))
            continue
        low, high = sorted(generator.choices(range(-min(first, second), 0), k=2))
        axis = low if low == high else tuple(range(low, high + 1))
        value = generator.choice(REDUCING_FORMS)(functions, a, b, axis)
        values.append((value + 0 * functions.max(a + b, axis=axis), max(first, second)))
    return values[-1][0], values[-3][0]


def in_any_layout(array, generator):
    """The same numbers with the axes in another order in memory, and perhaps with gaps."""
    order = generator.permutation(array.ndim) if generator.random() < 0.5 else np.arange(array.ndim)
    gap = generator.choice([1, 1, 2])
    memory = np.zeros((*np.array(array.shape)[order], gap), array.dtype)[..., 0]
    result = memory.transpose(np.argsort(order))
    result[...] = array
    return result


def routes(size):
    yield from (("eager", "f8", 1e-11), ("llvm", "f8", 1e-11), ("llvm", "f4", 3e-5))
    if size < 1500 and importlib.util.find_spec("triton"):
        importlib.import_module("triton.language")  # before the interpreter is switched on
        yield "triton", "f8", 1e-11


@pytest.mark.parametrize("seed", every(5, range(36)))
def test_random_rules_with_axes_agree(seed, monkeypatch):
    shape, generator = SHAPES[seed % len(SHAPES)], np.random.default_rng(seed)
    kept = int(generator.integers(-len(shape), 0))

    def update(f, param, grad, memory):
        result, other = expression_with_axes(seed, f, (param, memory, grad), [len(shape)] * 3)
        return result + 0 * grad, memory + f.mean(other + 0 * grad, axis=kept)

    @sf.rule(state={"memory": sf.State(0.5, axis=kept)})
    def rule(param, grad, state):
        result, state.memory = update(sf, param, grad, state.memory)
        return result

    start, grad = generator.normal(size=(2, *shape)).astype(np.float32).astype(float)
    expected = update(NUMPY_ALONG, start, grad, np.full_like(start, 0.5).mean(kept, keepdims=True))
    for backend, dtype, tolerance in routes(start.size):
        monkeypatch.setenv("STEPFUSE_BACKEND", backend)
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        stepper = sf.Stepper(rule, [in_any_layout(start.astype(dtype), generator)])
        stepper.step([in_any_layout(grad.astype(dtype), generator)])
        for found, wanted in zip((stepper.params[0], stepper.state[0]["memory"]), expected):
            assert found.shape == wanted.shape
            np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance, err_msg=backend)


@pytest.mark.parametrize("seed", every(5, range(100, 136)))
def test_random_kernels_with_axes_and_broadcasting_agree(seed, monkeypatch):
    shape, generator = SHAPES[seed % len(SHAPES)], np.random.default_rng(seed)
    shapes = [shape]
    while len(shapes) < 3:
        own = tuple(size if generator.random() < 0.6 else 1 for size in shape)[
            generator.integers(len(shape)) :
        ]
        shapes.append(own if math.prod(own) > 1 else shape)  # one element would be a number
    ranks = list(map(len, shapes))
    kernel = sf.kernel(lambda x, y, z: expression_with_axes(seed, sf, (z, y, x), ranks[::-1])[0] + 0 * x)
    arrays = [generator.normal(size=own).astype(np.float32).astype(float) for own in shapes]
    expected = expression_with_axes(seed, NUMPY_ALONG, arrays[::-1], ranks[::-1])[0] + 0 * arrays[0]
    for backend, dtype, tolerance in routes(expected.size):
        monkeypatch.setenv("STEPFUSE_BACKEND", backend)
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        found = kernel(*(in_any_layout(array.astype(dtype), generator) for array in arrays))
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance, err_msg=backend)
