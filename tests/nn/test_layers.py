"""The activations and losses against torch's, on the compiled path (forced, and by size) and off it."""

import copy
import inspect
import itertools
import math
import os
import pickle
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import stepfuse as sf
from stepfuse.nn import fused
from stepfuse.nn.layers import elementwise, pairwise
from stepfuse.nn.routing import Route

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
ACTIVATIONS = [
    *[
        (name, {})
        for name in ("ReLU", "SELU", "GELU", "SiLU", "Mish", "LogSigmoid", "Hardsigmoid", "Hardswish")
    ],
    ("GELU", {"approximate": "tanh"}),
    ("Softshrink", {"lambd": 0.3}),
    ("Hardshrink", {"lambd": 0.3}),
]
IN_PLACE = ["ReLU", "SELU", "SiLU", "Mish", "Hardsigmoid", "Hardswish"]
LOSSES = ["L1Loss", "MSELoss", "BCEWithLogitsLoss"]
REDUCTIONS = ["none", "mean", "sum"]
TORCHS_OWN = [
    *("Identity", "Linear", "Embedding", "Dropout", "Fold", "Unfold", "Upsample", "Softmax", "LogSoftmax"),
    *("PReLU", "GroupNorm", "LayerNorm", "BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "MaxPool2d"),
    *("AvgPool2d", "AdaptiveAvgPool1d", "AdaptiveAvgPool2d"),
]
TESTED_ELSEWHERE = {
    *(
        "fuse",
        "unfuse",
        "functional",
        "RMSNorm",
        "CrossEntropyLoss",
        "LinearCrossEntropyLoss",
        "SwiGLU",
        "GEGLU",
    )
}
each_activation = pytest.mark.parametrize(("name", "options"), ACTIVATIONS, ids=str)


@pytest.fixture
def forced(monkeypatch):
    for route in (*vars(elementwise).values(), *vars(pairwise).values()):
        if isinstance(route, Route):
            monkeypatch.setattr(route, "forced", True)


@pytest.fixture
def kernels(monkeypatch):
    """A list that grows by one for each compiled kernel that runs."""
    calls, run = [], fused.TensorLaunch.run
    monkeypatch.setattr(fused.TensorLaunch, "run", lambda *args: calls.append(args[0]) or run(*args))
    return calls


@pytest.fixture
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def pair(name, **options):
    return getattr(sf.nn, name)(**options), getattr(torch.nn, name)(**options)


def results(layer, *inputs):
    """The output, and every input's gradient for an output gradient that differs per element."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output = layer(*inputs)
    seed = (torch.arange(output.numel()) % 7 / 4 + 0.5).reshape(output.shape).to(output)
    return output, *torch.autograd.grad(output, inputs, seed)


def exact(layer, *inputs):
    found = results(copy.deepcopy(layer).double(), *(tensor.double() for tensor in inputs))
    return tuple(tensor.to(inputs[0].dtype) for tensor in found)


def repeated(values, dtype):
    """Whole vectors only: for NaN, torch's scalar tails disagree with its own vector loops."""
    return torch.tensor(values, dtype=dtype).repeat(128)


def test_every_export_is_covered_and_torchs_own_are_not_wrapped():
    ours = {name for name, _ in ACTIVATIONS} | set(LOSSES)
    assert set(sf.nn.__all__) == ours | set(TORCHS_OWN) | {"pointwise", "HashEmbedding"} | TESTED_ELSEWHERE
    assert all(getattr(sf.nn, name) is getattr(torch.nn, name) for name in TORCHS_OWN)
    for name in ours:
        mine, theirs = pair(name)
        assert isinstance(mine, type(theirs)) and type(mine) is not type(theirs)
        assert inspect.signature(type(mine)) == inspect.signature(type(theirs))
        assert list(inspect.signature(mine.forward).parameters) == list(
            inspect.signature(theirs.forward).parameters
        )
        assert repr(pickle.loads(pickle.dumps(mine))) == repr(theirs)


@pytest.mark.parametrize("name", [name for name, _ in ACTIVATIONS] + LOSSES)
def test_pickles_may_name_a_layers_old_module(name):
    module = "losses" if name in LOSSES else "activations"
    assert pickle.loads(f"cstepfuse.nn.{module}\n{name}\n.".encode()) is getattr(sf.nn, name)


@each_activation
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_values_and_gradients(forced, kernels, name, options, dtype):
    ours, theirs = pair(name, **options)
    x = torch.cat([torch.linspace(-25, 25, 2001), torch.randn(2098)]).to(dtype)
    if "shrink" in name and dtype.itemsize == 2:
        assert_close(results(ours, x), results(theirs, x), rtol=0, atol=0)
        return
    # torch's Hardsigmoid has a float32 sixth in its float64 gradient, which the default tolerance admits.
    assert_close(results(ours, x), exact(theirs, x))
    assert len(kernels) == 2


@each_activation
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_kinks_huge_values_and_nan(forced, name, options, dtype):
    ours, theirs = pair(name, **options)
    kinks = torch.tensor([0.0, 0.3, 3.0, 20.0], dtype=dtype)
    sizes = torch.cat([kinks, kinks.nextafter(kinks + 1), kinks.nextafter(kinks * 0)]).tolist()
    sizes += [1e-30, 44.5, 88.0, 89.0, 104.0, 800.0, 1e30, math.nan]
    x = repeated(sizes + [-size for size in sizes], dtype)
    assert_close(results(ours, x), results(theirs, x), equal_nan=True)


@each_activation
def test_infinities_wherever_torch_has_an_answer(forced, name, options):
    x = repeated([math.inf, -math.inf], torch.float32)
    for found, expected in zip(*(results(layer, x) for layer in pair(name, **options))):
        assert_close(found[~expected.isnan()], expected[~expected.isnan()])


@pytest.mark.parametrize("name", ["SELU", "Mish", "LogSigmoid"])
def test_huge_gradients_at_huge_values(forced, name):
    x = torch.tensor([-1e30, 1e30], requires_grad=True)
    assert_close(*(torch.autograd.grad(layer(x), x, torch.full((2,), 1e30)) for layer in pair(name)))


@pytest.mark.parametrize("name", ["SELU", "SiLU", "Mish", "LogSigmoid"])
def test_tails_keep_their_relative_accuracy(forced, name):
    ours, theirs = pair(name)
    x = torch.cat([torch.linspace(-80, -5, 300), torch.linspace(5, 80, 300), -torch.logspace(-30, -2, 300)])
    assert_close(results(ours, x), exact(theirs, x), rtol=1e-5, atol=0)


@each_activation
def test_second_derivatives(forced, name, options):
    ours, theirs = pair(name, **options)
    x = torch.tensor([-30, -4, -1.3, -0.1, 0.2, 0.9, 2.5, 5, 30], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(ours, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(ours, x)
    if name not in ("Hardsigmoid", "ReLU", "Softshrink", "Hardshrink"):
        zero = torch.zeros((), dtype=torch.float64)
        assert_close(*(torch.autograd.functional.hessian(layer, zero) for layer in (ours, theirs)))


@pytest.mark.parametrize(
    ("name", "options", "size"),
    [
        ("Mish", {}, 1 << 15),
        ("SELU", {}, 1 << 18),
        ("LogSigmoid", {}, 1 << 18),
        ("GELU", {"approximate": "tanh"}, 1 << 17),
        ("L1Loss", {"reduction": "sum"}, 1 << 19),
        ("MSELoss", {"reduction": "sum"}, 1 << 21),
        ("BCEWithLogitsLoss", {"reduction": "none"}, 1 << 17),
        ("BCEWithLogitsLoss", {"pos_weight": torch.arange(64.0)}, 1 << 17),
    ],
)
def test_size_picks_the_kernel(one_thread, kernels, name, options, size):
    ours, theirs = pair(name, **options)
    x = torch.randn(size) * 3
    if getattr(ours, "reduction", "none") == "none":
        x[:5] = torch.tensor([0.0, 1e30, -1e30, math.nan, -0.0])
    inputs = [tensor.view(-1, 64) for tensor in ((x, torch.rand(size)) if name in LOSSES else (x,))]
    results(ours, *(tensor[:16] for tensor in inputs))
    assert not kernels
    assert_close(results(ours, *inputs), results(theirs, *inputs), equal_nan=True)
    assert len(kernels) == 2


@pytest.mark.parametrize("name", ["Mish", "LogSigmoid"])
def test_layouts_follow_torch(forced, name):
    ours, theirs = pair(name)
    x = torch.randn(3, 4, 5, 6)
    last = x.contiguous(memory_format=torch.channels_last)
    for view in (
        last,
        last[:, :2],
        x.mT,
        x[..., ::2],
        x[:1].expand(2, 4, 5, 6),
        x[0, 0, 0, 0],
        x[:0],
        x._neg_view(),
    ):
        found, expected = results(ours, view), results(theirs, view)
        assert_close(found, expected)
        assert found[0].stride() == expected[0].stride()


@pytest.mark.parametrize("name", IN_PLACE)
@pytest.mark.parametrize("force", [True, False])
def test_in_place(request, name, force):
    if force:
        request.getfixturevalue("forced")
    ours, theirs = pair(name, inplace=True)

    def on_a_slice(layer):
        def run(x):
            hidden = x * 2
            part = hidden[:, 1:4]
            assert layer(part) is part
            return hidden

        return run

    x = torch.randn(9, 5) * 2
    assert_close(results(on_a_slice(ours), x), results(on_a_slice(theirs), x))
    written = x.clone()
    assert ours(written) is written and written._version == 1
    assert_close(written, theirs(x.clone()))
    leaf = x.clone().requires_grad_()
    with pytest.raises(RuntimeError, match="leaf Variable"):
        ours(leaf)
    assert torch.equal(leaf, x)
    with pytest.raises(RuntimeError, match="more than one element"):
        ours(x[:1].expand(4, 5))


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_losses(forced, kernels, name, reduction, dtype):
    ours, theirs = pair(name, reduction=reduction)
    x, target = (torch.randn(37, 11) * 4).to(dtype), torch.rand(37, 11).to(dtype)
    x[0], x[1] = 0.0, target[1]
    assert_close(results(ours, x, target), exact(theirs, x, target))
    assert len(kernels) == 2


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_losses_at_extremes_and_on_nothing(forced, name, reduction):
    ours, theirs = pair(name, reduction=reduction)
    for value in (0.0, 1e30, -1e30, math.nan):
        x, target = repeated([value] * 3, torch.float32), repeated([0.0, 0.25, 1.0], torch.float32)
        assert_close(results(ours, x, target), results(theirs, x, target), equal_nan=True)
    empty = torch.empty(0, 3)
    assert_close(results(ours, empty, empty), results(theirs, empty, empty), equal_nan=True)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_weights_broadcast(forced, kernels, reduction):
    x, target = torch.randn(6, 4, 5) * 4, torch.rand(6, 4, 5)
    x[0, 0], x[1, 0] = 0.0, torch.tensor([1e30, -1e30, 100.0, -100.0, math.nan if reduction == "none" else 1])
    shapes = [(None, (5,)), ((6, 1, 1), None), ((6, 4, 5), (4, 1)), ((), (1,))]
    for chosen in shapes:
        weight, pos_weight = (None if shape is None else torch.rand(shape) * 3 for shape in chosen)
        ours, theirs = pair("BCEWithLogitsLoss", weight=weight, pos_weight=pos_weight, reduction=reduction)
        assert_close(results(ours, x, target), exact(theirs, x, target), equal_nan=True)
        assert_close(ours.state_dict(), theirs.state_dict())
    assert len(kernels) == 2 * len(shapes)


@pytest.mark.parametrize("name", LOSSES)
def test_losses_second_derivatives(forced, name):
    options = {"pos_weight": torch.rand(3).double() * 3} if name == "BCEWithLogitsLoss" else {}
    inputs = [torch.rand(2, 3).double().sub(shift).requires_grad_() for shift in (0.5, 0.0)]
    assert torch.autograd.gradgradcheck(pair(name, **options)[0], inputs)


@pytest.mark.parametrize("name", LOSSES[:2])
def test_a_target_that_broadcasts_warns(forced, name):
    ours, theirs = pair(name)
    x, target = torch.randn(4, 3), torch.randn(3)
    with pytest.warns(UserWarning, match="target size"):
        found = results(ours, x, target)
    assert_close(found, results(lambda x, target: theirs(x, target.expand(4, 3)), x, target))


@pytest.mark.parametrize(
    ("name", "options", "inputs"),
    [
        ("GELU", {"approximate": "fast"}, [torch.ones(3)]),
        ("Softshrink", {"lambd": -1.0}, [torch.ones(3)]),
        ("Mish", {}, [torch.ones(3, dtype=torch.int64)]),
        ("Mish", {}, [[1.0]]),
        ("MSELoss", {"reduction": "most"}, [torch.ones(3), torch.ones(3)]),
        ("BCEWithLogitsLoss", {}, [torch.ones(3), torch.ones(3, 1)]),
        ("BCEWithLogitsLoss", {}, [torch.ones(3), torch.ones(3, dtype=torch.int64)]),
        ("BCEWithLogitsLoss", {"weight": torch.ones(2, 3)}, [torch.ones(3), torch.ones(3)]),
        ("BCEWithLogitsLoss", {"pos_weight": torch.ones(2)}, [torch.ones(3), torch.ones(3)]),
        ("BCEWithLogitsLoss", {"weight": torch.ones(3, requires_grad=True)}, [torch.ones(3), torch.ones(3)]),
    ],
)
def test_errors_are_torchs(forced, name, options, inputs):
    caught = []
    for layer in pair(name, **options):
        with pytest.raises((RuntimeError, TypeError, ValueError)) as error:
            layer(*inputs)
        caught.append((error.type, str(error.value)))
    assert caught[0] == caught[1]


def test_autocast_gives_torchs_types(forced, kernels):
    x, target = torch.randn(5, 7), torch.rand(5, 7)
    with torch.autocast("cpu", torch.bfloat16):
        for (name, options), dtype in itertools.product(ACTIVATIONS, (torch.float32, torch.bfloat16)):
            assert_close(*(layer(x.to(dtype)) for layer in pair(name, **options)))
        kernels.clear()
        for name, dtype in itertools.product(LOSSES, (torch.float32, torch.bfloat16)):
            assert_close(*(results(layer, x.bfloat16(), target.to(dtype)) for layer in pair(name)))
    assert len(kernels) == 12


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_tracers_see_torchs_operators(forced, kernels):
    def build(nn):
        return torch.nn.Sequential(*(getattr(nn, name)(**options) for name, options in ACTIVATIONS[1:6]))

    x, model = torch.randn(8, 3) * 3, build(sf.nn)
    expected = results(build(torch.nn), x)
    for traced in (
        torch.compile(model, fullgraph=True, backend="aot_eager"),
        torch.export.export(model, (x[:4],), dynamic_shapes=[{0: torch.export.Dim("batch")}]).module(),
        torch.fx.symbolic_trace(model),
        torch.func.vmap(model),
        torch.jit.trace(model, x, check_trace=False),
        torch.jit.script(build(sf.nn)),
    ):
        assert_close(results(traced, x), expected)
    ours, theirs = pair("BCEWithLogitsLoss", pos_weight=torch.rand(3))
    for traced in (torch.compile(ours, fullgraph=True, backend="aot_eager"), torch.jit.script(ours)):
        assert_close(results(traced, x, x.sigmoid()), results(theirs, x, x.sigmoid()))
    assert not kernels


@pytest.mark.slow
def test_naming_a_back_end_forces_the_formulas():
    code = (
        "import torch, stepfuse as sf; print(sf.nn.ReLU()(torch.ones(2, requires_grad=True)).grad_fn.name())"
    )
    environment = {**os.environ, "STEPFUSE_BACKEND": "llvm"}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.stdout.strip() == "PointwiseBackward"
