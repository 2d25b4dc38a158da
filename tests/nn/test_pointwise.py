"""`pointwise` and the symbolic derivatives, against the same formula under torch's autograd."""

import copy
import functools
import math
import pickle
import random
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import stepfuse as sf
from stepfuse.nn import fused
from stepfuse.runtime.cache import Cache

SAME_NAMES = "sqrt rsqrt exp expm1 log log1p tanh erf abs sign minimum maximum clip where sum mean max norm"
TORCH = types.SimpleNamespace(**{name: getattr(torch, name) for name in SAME_NAMES.split()})

# One output for each operator, so that all share a kernel or two.
OPERATIONS = {
    "arithmetic": lambda f, a, b: (a + b, a - b, a * b, a / b, -a, a**3, a**-2, a**0.5, a % 0.75),
    "powers": lambda f, a, b: (a**b, a**2.5, 2.0**b, f.sqrt(a), f.rsqrt(a)),
    "library": lambda f, a, b: (f.exp(a), f.expm1(a), f.log(a), f.log1p(a), f.tanh(b), f.erf(b)),
    "kinks": lambda f, a, b: (
        f.abs(a),
        f.sign(a),
        f.minimum(a, b),
        f.maximum(a, b),
        f.where(a > b, a, 2 * b),
    ),
    "clips": lambda f, a, b: (f.clip(a, 0.0, 1.0), f.clip(a, min=b), f.clip(a, max=b)),
    "reductions": lambda f, a, b: (f.sum(a * b), f.mean(b * b), f.sum(b), a / f.norm(b), f.exp(a - f.max(b))),
}


@sf.nn.pointwise
def swiglu(gate, up, beta=1.0):
    return gate * (0.5 + 0.5 * sf.tanh(beta * gate / 2)) * up


def torch_swiglu(gate, up, beta=1.0):
    return gate * torch.sigmoid(beta * gate) * up


def square(x):
    return x * x


@functools.cache
def both(formula):
    return sf.nn.pointwise(lambda a, b: formula(sf, a, b)), functools.partial(formula, TORCH)


def results(function, *inputs):
    """The outputs, and the gradients of all float tensors for output gradients that differ per element."""
    inputs = [
        x.detach().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs
    ]
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    seeds = [
        ((torch.arange(y.numel()) + k) % 7 / 4 + 0.5).reshape(y.shape).to(y) for k, y in enumerate(outputs)
    ]
    leaves = [x for x in inputs if torch.is_tensor(x) and x.requires_grad]
    return *outputs, *torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True)


@pytest.fixture(params=["llvm", "eager", "unfused"])
def route(request, monkeypatch):
    if request.param == "unfused":
        monkeypatch.setattr(fused, "launch_for", lambda *args: None)
        monkeypatch.setattr(fused, "calls", Cache(0))
    else:
        monkeypatch.setenv("STEPFUSE_BACKEND", request.param)


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_operator(route, name, dtype):
    ours, theirs = both(OPERATIONS[name])
    a, b = torch.rand(5, 7, dtype=dtype) + 0.5, torch.rand(5, 7, dtype=dtype) + 0.5
    assert_close(results(ours, a, b), results(theirs, a, b))


@pytest.mark.parametrize("name", OPERATIONS)
def test_gradcheck_to_second_order(name):
    inputs = [(torch.rand(shape).double() + 0.5).requires_grad_() for shape in ((2, 3), (3,))]
    ours, _ = both(OPERATIONS[name])
    options = {"fast_mode": True, "check_undefined_grad": False}
    assert gradcheck(ours, inputs, check_forward_ad=True, **options)
    assert gradgradcheck(lambda a, b: sum(ours(a, b)), inputs, **options)


def test_third_derivatives_and_batched_gradients():
    inputs = [torch.randn(shape).double().requires_grad_() for shape in ((2, 3), (3,), ())]
    assert gradcheck(swiglu, inputs, check_batched_grad=True, check_forward_ad=True)
    assert gradgradcheck(swiglu, inputs, check_fwd_over_rev=True, fast_mode=True)
    x = inputs[0]
    value = sf.nn.pointwise(lambda x: x**4)(x)
    for _ in range(3):
        (value,) = torch.autograd.grad(value.sum(), x, create_graph=True)
    assert_close(value, 24 * x)


@pytest.mark.parametrize("name", ["kinks", "clips"])
def test_ties_and_nan_follow_torch(route, name):
    if name == "clips" and torch.__version__ >= "2.14":
        pytest.skip("torch 2.14 changed clamp's gradient at its bounds")
    values = torch.tensor([-1e30, -1.0, 0.0, 0.5, 1.0, math.inf, math.nan])
    a, b = torch.cartesian_prod(values, values).T
    ours, theirs = both(OPERATIONS[name])
    assert_close(results(ours, a, b), results(theirs, a, b), equal_nan=True)


def test_powers_and_norms_at_zero():
    ours, theirs = both(lambda f, a, b: a**b)
    a, b = torch.tensor([0.0, 0.0, 0.0, 2.0]), torch.tensor([0.0, 1.0, 2.5, 0.0])
    assert_close(results(ours, a, b), results(theirs, a, b))
    ours, theirs = both(lambda f, a, b: f.norm(a) + f.max(b))
    assert_close(results(ours, a * 0, a), results(theirs, a * 0, a))
    assert_close(results(ours, a, a * 0), results(theirs, a, a * 0))


def test_the_side_not_taken_never_reaches_a_gradient(route):
    x = torch.tensor([-1e30, -1.0, 0.0, 4.0, 1e30])
    guarded = sf.nn.pointwise(lambda x: sf.where(x > 0, sf.sqrt(x), sf.exp(x)))
    clipped = sf.nn.pointwise(lambda x: sf.sqrt(sf.maximum(x - 3, 0.0)))
    jacobian = functools.partial(torch.autograd.functional.jacobian, inputs=x)
    assert_close(jacobian(guarded), torch.tensor([0.0, math.exp(-1), 1.0, 0.25, 0.0]).diag())
    assert_close(jacobian(clipped), torch.tensor([0.0, 0.0, 0.0, 0.5, 0.0]).diag())
    second = torch.autograd.functional.hessian(lambda x: guarded(x).sum(), x)
    assert_close(second, torch.tensor([0.0, math.exp(-1), 1.0, -1 / 32, 0.0]).diag())


@pytest.mark.parametrize("seed", range(12))
def test_random_formulas_with_shared_parts(seed):
    def formula(f, a, b):
        draw, made = random.Random(seed), [a, b]
        for _ in range(12):
            x, y, z = (draw.choice(made[-5:]) for _ in range(3))
            choices = [
                x + y,
                x * f.tanh(y),
                x / (1 + y * y),
                f.where(x > 0.3, y, z),
                f.clip(x, -0.6, 0.7) - y,
            ]
            made.append(draw.choice([*choices, f.maximum(x, y), f.erf(x), x - f.mean(y) / 2]))
        return made[-1] + made[-2] * a + b

    ours, theirs = both(formula)
    a, b = torch.randn(6, 9).double(), torch.randn(9).double()
    assert_close(results(ours, a, b), results(theirs, a, b))


@pytest.mark.parametrize(
    "shapes",
    [
        [(4, 1, 3), (5, 1)],
        [(), (7,)],
        [(), ()],
        [(1, 1), (1,)],
        [(0, 3), (3,)],
        [(0,), ()],
        [(4099,), (2, 1)],
    ],
    ids=str,
)
def test_broadcasting(route, shapes):
    inputs = [torch.randn(shape).double() for shape in shapes]
    assert_close(results(swiglu, *inputs), results(torch_swiglu, *inputs))


def test_any_strides():
    x = torch.randn(6, 6, 40)
    views = [
        x[..., :6],
        x[..., 1:7].mT,
        x[..., ::7],
        x[:1, :, 3:9].expand(6, 6, 6),
        x[0, 0, 5].expand(6, 6, 6),
    ]
    for gate in [*views, views[0]._neg_view()]:
        for up in views:
            assert_close(results(swiglu, gate, up), results(torch_swiglu, gate, up))
    last = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert swiglu(last, 2.0).stride() == last.stride()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (torch.bfloat16, torch.bfloat16),
        (torch.float16, torch.float16),
        (torch.float16, torch.bfloat16),
        (torch.float32, torch.float64),
        (torch.bfloat16, torch.int64),
        (torch.float32, torch.bool),
    ],
    ids=str,
)
@pytest.mark.parametrize("shape", [(300, 3), (3,), ()], ids=str)
def test_types_promote_as_in_torch(first, second, shape):
    gate, up = (torch.randn(300, 3) * 3).to(first), (torch.randn(shape) * 3).to(second)
    found = results(swiglu, gate, up)
    assert [tensor.dtype for tensor in found] == [tensor.dtype for tensor in results(torch_swiglu, gate, up)]
    compute = torch.promote_types(found[0].dtype, torch.float32)
    for tensor, expected in zip(found, results(torch_swiglu, gate.to(compute), up.to(compute))):
        narrow = min(tensor.dtype, compute, key=lambda dtype: dtype.itemsize)
        assert_close(tensor.to(narrow), expected.to(narrow))


def test_integers_alone_give_the_default_type():
    assert_close(sf.nn.pointwise(square)(torch.arange(3)), torch.tensor([0.0, 1.0, 4.0]))


def test_numbers_are_read_at_each_call_and_branches_pick_kernels():
    traces = []

    @sf.nn.pointwise
    def leaky(x, slope, *, mode="plain", shifts=(0, 0)):
        traces.append(mode)
        y = sf.where(x > 0, x, slope * x) if slope != 1 else x
        return y + shifts[0] if mode == "plain" else y * shifts[1]

    x = torch.tensor([-2.0, 3.0], requires_grad=True)
    outputs = [leaky(x, slope) for slope in (0.5, 0.25, np.float32(2))]
    assert [torch.autograd.grad(y.sum(), x)[0].tolist() for y in outputs] == [[0.5, 1], [0.25, 1], [2, 1]]
    assert len(traces) == 1
    assert leaky(slope=1, x=x, mode="scaled", shifts=(0, 2.0)).tolist() == [-4, 6]


def test_only_the_inputs_are_saved_and_each_direction_is_one_kernel(monkeypatch):
    gate, up = torch.randn(50, requires_grad=True), torch.randn(50, requires_grad=True)
    saved, runs, run = [], [], fused.TensorLaunch.run
    monkeypatch.setattr(fused.TensorLaunch, "run", lambda *args: runs.append(args) or run(*args))
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
        swiglu(gate, up).sum().backward()
    assert [tensor.data_ptr() for tensor in saved] == [gate.data_ptr(), up.data_ptr()]
    assert len(runs) == 2


def test_outputs_are_new_tensors_and_inputs_are_watched(route):
    x = torch.ones(3, requires_grad=True) * 2
    same, constant = sf.nn.pointwise(lambda x: (x, 1.5))(x)
    same.add_(1)
    assert (x.tolist(), constant.tolist()) == ([2.0] * 3, [1.5] * 3)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        same.sum().backward()


def test_checkpointing_and_sparse_gradients():
    inputs = torch.randn(4, 3), torch.randn(4, 3)
    expected = results(torch_swiglu, *inputs)
    assert_close(results(functools.partial(checkpoint, swiglu, use_reentrant=False), *inputs), expected)

    def rows(sparse):
        keys = torch.tensor([2, 0, 2])
        return lambda *args: torch.nn.functional.embedding(keys, swiglu(*args), sparse=sparse)

    assert_close(results(rows(True), *inputs), results(rows(False), *inputs))


def test_autocast():
    def block(function, x, weight):
        with torch.autocast("cpu", torch.bfloat16):
            return function(*torch.nn.functional.linear(x, weight).chunk(2, -1))

    def rounded_once(gate, up):
        return torch_swiglu(gate.float(), up.float()).bfloat16()

    inputs = torch.randn(5, 4), torch.randn(6, 4)
    assert_close(*(results(functools.partial(block, f), *inputs) for f in (swiglu, rounded_once)))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_torch_compile_with_changing_shapes_and_numbers(backend):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda a, b, beta: swiglu(a + 1, b, beta=beta) * 2, fullgraph=True, backend=backend
    )
    for step in range(10):  # more than torch would recompile for
        inputs = torch.randn(2 + step, 3), torch.randn(3), 0.55 + step / 8
        expected = results(lambda a, b, beta: torch_swiglu(a + 1, b, beta) * 2, *inputs)
        assert_close(results(compiled, *inputs), expected)


def test_torch_compile_follows_branches_and_keeps_the_gradients():
    @sf.nn.pointwise
    def branchy(x, limit):
        return sf.where(x > 0, sf.sqrt(x), x) if limit > 1 else x * limit, sf.mean(x * x)

    compiled = torch.compile(branchy, fullgraph=True, backend="aot_eager")
    for size, limit in ((5, 2.0), (6, 0.5), (7, 3.0)):
        x = torch.randn(size)
        assert_close(results(compiled, x, limit), results(branchy, x, limit))


def test_torch_compile_tells_formulas_apart():
    compiled = torch.compile(lambda function, x: function(x), fullgraph=True, backend="aot_eager")
    for formula in (square, lambda x: x + 1, lambda x: x - 1):
        assert compiled(sf.nn.pointwise(formula), torch.tensor([3.0])).item() == formula(3.0)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo reads it on any input
def test_a_compiled_function_can_run_the_backward_of_an_eager_call():
    finish = torch.compile(lambda y: (y * 2).sum().backward(), backend="aot_eager")
    x = torch.randn(11, requires_grad=True)
    finish(sf.nn.pointwise(square)(x))
    assert_close(x.grad, 4 * x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_functional_transforms_and_tracers():
    gate, up = torch.randn(4, 3), torch.randn(3)
    func = torch.func
    for transform in (
        lambda f: func.vmap(func.grad(lambda a, b: f(a, b).sum(), argnums=(0, 1)), in_dims=(0, None)),
        func.jacrev,
        func.jacfwd,
        func.hessian,
        lambda f: func.jacfwd(func.jacfwd(f)),
        lambda f: make_fx(lambda a, b: f(a, b))(gate * 0, up * 0),
        lambda f: torch.jit.trace(lambda a, b: f(a, b), (gate[:2], up)),
    ):
        assert_close(transform(swiglu)(gate, up), transform(torch_swiglu)(gate, up))
    assert swiglu(gate.to("meta"), up.to("meta")).shape == (4, 3)


def test_threads_share_a_function():
    inputs = [torch.randn(20_000) for _ in range(40)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: swiglu(x, x, float(x[0])), inputs))
    assert_close(found, [torch_swiglu(x, x, float(x[0])) for x in inputs])


def test_copies_and_pickles():
    assert pickle.loads(pickle.dumps(swiglu)) is copy.deepcopy(swiglu) is swiglu
    wrapped = sf.nn.pointwise(square)
    for clone in (pickle.loads(pickle.dumps(wrapped)), copy.deepcopy(sf.nn.pointwise(lambda x: x * x))):
        assert clone(torch.tensor([3.0])).item() == 9


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ((torch.ones(2), torch.ones(3)), ValueError, r"gate \(2,\), up \(3,\) do not broadcast"),
        ((torch.ones(2), torch.ones(2, device="meta")), ValueError, "up is on meta"),
        ((torch.ones(2), torch.ones(2) * 1j), TypeError, "up has dtype torch.complex64"),
        ((torch.ones(2).to_sparse(), 1.0), TypeError, "gate is a torch.sparse_coo"),
        ((torch.ones(2), np.ones(2)), TypeError, "up is a ndarray"),
        ((torch.ones(2), [torch.ones(())]), TypeError, r"up\[0\] is a tensor inside"),
        ((1.0, 2.0), TypeError, "swiglu was given no tensor"),
        ((torch.ones(2),), TypeError, "up"),
    ],
)
def test_bad_arguments(inputs, error, message):
    with pytest.raises(error, match=message):
        swiglu(*inputs)


def test_bad_formulas_and_freed_storage():
    with pytest.raises(TypeError, match="not a function"):
        sf.nn.pointwise(3)
    with pytest.raises(TypeError, match=r"sf\.where"):
        sf.nn.pointwise(lambda x: x if x > 0 else -x)(torch.ones(2))
    for size in (1, 64):
        x = torch.ones(size)
        swiglu(x, x)
        x.untyped_storage().resize_(0)
        with pytest.raises((ValueError, RuntimeError), match="storage"):
            swiglu(x, x)


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPERATIONS)
def test_every_operator_on_a_gpu(name):
    ours, theirs = both(OPERATIONS[name])
    a, b = torch.rand(50, 7, device="cuda") + 0.5, torch.rand(50, 7, device="cuda") + 0.5
    assert_close(results(ours, a.double(), b.double()), results(theirs, a.double(), b.double()))
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        gate, up = a.to(dtype), b[0].to(dtype)
        expected = results(torch_swiglu, gate.float(), up.float(), torch.tensor(1.5))
        assert_close(results(swiglu, gate, up, torch.tensor(1.5))[:3], [x.to(dtype) for x in expected[:3]])


def test_a_formula_may_call_another_pointwise_function():
    sigmoid = sf.nn.pointwise(lambda x, slope=1.0: 0.5 + 0.5 * sf.tanh(slope * x / 2))
    swish = sf.nn.pointwise(lambda x: x * sigmoid(x, slope=2.0))
    x = torch.linspace(-3, 3, 7, dtype=torch.float64, requires_grad=True)
    assert_close(swish(x), x * torch.sigmoid(2 * x))
    assert gradcheck(swish, x)
