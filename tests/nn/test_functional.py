"""Norms, softmax, cross-entropy, gates and dropout, against torch in float64."""

import inspect

import pytest
import torch
from support.layers import at_any_size, is_compiled
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import stepfuse as sf

ours = sf.nn.functional
TOLERANCES = {torch.float64: 1e-12, torch.float32: 3e-6, torch.bfloat16: 8e-3, torch.float16: 1e-3}


@pytest.fixture(autouse=True)
def _at_any_size():
    with at_any_size():
        yield


def labels(x):
    target = torch.arange(x[..., 0].numel()) * 7 % x.shape[-1]
    return target.index_fill(0, torch.tensor(1), -100)


def entropy(**options):
    return lambda f, x, y, w, b: f.cross_entropy(x.flatten(0, 1), labels(x), **options)


def gate(name, activation, **options):
    return lambda f, x, y, w, b: (
        getattr(f, name)(x, y, **options) if f is ours else activation(x, **options) * y
    )


LAYERS = {
    "rms_norm": lambda f, x, y, w, b: f.rms_norm(x, w.shape, w, 0.3),
    "rms_norm of two axes": lambda f, x, y, w, b: f.rms_norm(x, x.shape[1:], y[0], 0.3),
    "layer_norm": lambda f, x, y, w, b: f.layer_norm(x, w.shape, w, b, 0.3),
    "bare layer_norm": lambda f, x, y, w, b: f.layer_norm(x.mT, x.shape[1:2], eps=0.3),
    "softmax": lambda f, x, y, w, b: f.softmax(x, -1),
    "log_softmax": lambda f, x, y, w, b: f.log_softmax(x, 2),
    "cross_entropy": entropy(),
    "smoothed cross_entropy": entropy(reduction="none", label_smoothing=0.2),
    "swiglu": gate("swiglu", functional.silu),
    "geglu": gate("geglu", functional.gelu, approximate="tanh"),
    "reglu": gate("reglu", functional.relu),
}


def arguments(width, dtype):
    return [torch.randn(shape).to(dtype) for shape in [(2, 3, width)] * 2 + [(width,)] * 2]


def both_ways(function, tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    output = function(*leaves)
    upstream = (torch.arange(output.numel()) % 7 - 2.5).view(output.shape).to(output.dtype)
    return output, *torch.autograd.grad(output, leaves, upstream, materialize_grads=True)


def assert_near(found, exact, dtype, slack=1):
    for mine, value in zip(found, exact, strict=True):
        assert mine.dtype == dtype
        bound = slack * TOLERANCES[dtype] * max(1.0, value.abs().max().item())
        assert_close(mine.double(), value, rtol=0, atol=bound)


@pytest.mark.parametrize(
    "dtype",
    [torch.float32, torch.bfloat16]
    + [pytest.param(dtype, marks=pytest.mark.slow) for dtype in (torch.float64, torch.float16)],
    ids=str,
)
@pytest.mark.parametrize("name", LAYERS)
def test_values_and_gradients(name, dtype):
    for width in (3, 65, 4099):
        tensors = arguments(width, dtype)
        found = both_ways(lambda *args: LAYERS[name](ours, *args), tensors)
        exact = both_ways(lambda *args: LAYERS[name](functional, *args), [t.double() for t in tensors])
        assert is_compiled(found[0])
        # A log-softmax's gradient comes from its rounded output, here as in torch.
        assert_near(found, exact, dtype, slack=2 if name == "log_softmax" else 1)


@pytest.mark.parametrize("name", ["rms_norm", "softmax", "log_softmax", "smoothed cross_entropy"])
def test_second_derivatives(name):
    tensors = [tensor.requires_grad_() for tensor in arguments(3, torch.float64)]
    assert torch.autograd.gradgradcheck(lambda *args: LAYERS[name](ours, *args), tensors, fast_mode=True)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "cross_entropy"])
def test_masked_and_huge_scores(name):
    tensors = arguments(65, torch.float32)
    tensors[0][..., 1], tensors[0][0, 0, 5], tensors[0][1, 1] = -torch.inf, 1e30, -3e4
    found, expected = (both_ways(lambda *a, f=f: LAYERS[name](f, *a), tensors) for f in (ours, functional))
    assert_close(found, expected)


def test_a_large_mean_does_not_spoil_the_variance():
    x = 1000 + torch.randn(4, 65)
    assert_close(
        ours.layer_norm(x, [65]).double(), functional.layer_norm(x.double(), [65]), rtol=0, atol=2e-4
    )


def test_class_weights_and_bad_targets():
    x, weight, target = torch.randn(4, 65), torch.rand(65), torch.tensor([3, 64, 0, 7])
    losses = [
        kind(weight, ignore_index=0, label_smoothing=0.2)
        for kind in (sf.nn.CrossEntropyLoss, torch.nn.CrossEntropyLoss)
    ]
    assert_close(*(both_ways(lambda x, loss=loss: loss(x, target), [x]) for loss in losses))
    with pytest.raises(IndexError, match="Target 65"):
        ours.cross_entropy(x, target + 1)


@pytest.mark.parametrize("name", [*LAYERS, "dropout"])
def test_results_are_laid_out_as_torchs(name):
    layer = LAYERS.get(name, lambda f, x, y, w, b: f.dropout(x))
    x, y, w, b = arguments(5, torch.float32)
    x, y = (tensor.transpose(0, 1).contiguous().transpose(0, 1) for tensor in (x, y))
    assert layer(ours, x, y, w, b).stride() == layer(functional, x, y, w, b).stride()


def test_signatures_are_torchs():
    for name in ours.__all__:
        theirs = getattr(functional, name, None)
        if inspect.isfunction(theirs) and name != "linear_cross_entropy":
            mine, expected = (inspect.signature(f).parameters.values() for f in (getattr(ours, name), theirs))
            assert [(p.name, p.default) for p in mine] == [(p.name, p.default) for p in expected], name


def saved_elements(function, *tensors):
    """The size of what is saved for backward, beside the inputs and the output."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        output = function(*[tensor.requires_grad_() for tensor in tensors])
    known = {tensor.data_ptr() for tensor in (*tensors, output)}
    return sum(tensor.numel() for tensor in saved if tensor.data_ptr() not in known)


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm", "softmax", "cross_entropy", "swiglu"])
def test_nothing_large_is_saved(name):
    assert saved_elements(lambda *args: LAYERS[name](ours, *args), *arguments(65, torch.float32)) < 2 * 65


def test_dropout_is_fair_and_its_masks_are_independent():
    first, second = (ours.dropout(torch.ones(1000, 1000), 0.3) for _ in range(2))
    assert_close(first.unique(), torch.tensor([0, 1 / 0.7]))
    one, other = ((mask > 0).double() - 0.7 for mask in (first, second))
    for product in (one, one * other, one[1:] * one[:-1], one[:, 1:] * one[:, :-1], one * one.T.tril(-1)):
        assert abs(product.mean()) < 5 * product.std() / 1000
    assert one.mean(0).std() == pytest.approx((0.21 / 1000) ** 0.5, rel=0.1)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("layout", ["dense", "transposed", "expanded"])
def test_dropout_finds_its_mask_again(layout, reentrant):
    x = torch.ones(70, 90, requires_grad=True)
    view = {"dense": x, "transposed": x.T, "expanded": x[0, 0].expand(70, 90)}[layout]
    view.retain_grad()
    torch.manual_seed(3)
    y = (
        ours.dropout(view, 0.5)
        if reentrant is None
        else checkpoint(ours.dropout, view, use_reentrant=reentrant)
    )
    y.sum().backward()
    torch.manual_seed(3)
    assert torch.equal(y, ours.dropout(torch.ones(view.shape), 0.5)) and torch.equal(view.grad, y)


def test_dropouts_second_derivative():
    x, upstream = torch.ones(65, requires_grad=True), torch.randn(65, requires_grad=True)
    y = ours.dropout(x)
    (grad,) = torch.autograd.grad(y, x, upstream, create_graph=True)
    assert_close(torch.autograd.grad(grad.square().sum(), upstream)[0], 2 * upstream * y * y)


def test_dropouts_corners():
    x = torch.randn(65)
    assert saved_elements(ours.dropout, x.clone()) == 0
    assert ours.dropout(x, 0.0) is x and ours.dropout(x, training=False) is x
    assert not ours.dropout(x, 1.0).any()
    assert ours.dropout(x, inplace=True) is x and not x.all()
    with pytest.raises(ValueError, match="between 0 and 1"):
        ours.dropout(x, 1.5)
