"""The layers on Triton, and fused models on a GPU, against torch."""

import pytest
import torch
from support.blocks import regions
from support.gpu import assert_same_as_llvm, randn
from support.layers import at_any_size, has_fused_head, is_compiled
from support.models import assert_alike, batch, gradients, outcome, tiny, twins
from torch.nn import functional

import stepfuse as sf

ours = sf.nn.functional


def target(x):
    return torch.tensor([3, -100, 69, 0, 12], device=x.device)


def head(f, x, y, w):
    if f is ours:
        return f.linear_cross_entropy(x, w * w[:, None], target(x), w, label_smoothing=0.1)
    return f.cross_entropy(f.linear(x, w * w[:, None], w), target(x), label_smoothing=0.1)


LAYERS = {
    "rms_norm": lambda f, x, y, w: f.rms_norm(x, [70], w, 0.3),
    "layer_norm": lambda f, x, y, w: f.layer_norm(x, [70], w, y[0], 0.3),
    "softmax": lambda f, x, y, w: f.softmax(x, -1),
    "log_softmax": lambda f, x, y, w: f.log_softmax(x, -1),
    "cross_entropy": lambda f, x, y, w: f.cross_entropy(x, target(x), label_smoothing=0.1),
    "swiglu": lambda f, x, y, w: f.swiglu(x, y) if f is ours else f.silu(x) * y,
    "head": head,
}


def both_ways(layer, library, device, dtype):
    shapes = [(5, 70), (5, 70), (70,)]
    leaves = [(randn(shape, k, dtype, device) / 2).requires_grad_() for k, shape in enumerate(shapes)]
    output = layer(library, *leaves)
    assert (is_compiled(output) or has_fused_head(output)) == (library is ours)
    grads = torch.autograd.grad(output, leaves, randn(output.shape, 9, dtype, device), materialize_grads=True)
    return [value.detach().double().cpu() for value in (output, *grads)]


@pytest.mark.parametrize("name", LAYERS)
def test_layers_follow_torch(device, name):
    with at_any_size():
        found = both_ways(LAYERS[name], ours, device, torch.float32)
    exact = both_ways(LAYERS[name], functional, "cpu", torch.float64)
    torch.testing.assert_close(found, exact, rtol=1e-5, atol=1e-5)


def test_dropout_makes_the_cpus_mask_from_the_same_seed(device, monkeypatch):
    def scenario(device):
        return both_ways(lambda f, x, y, w: f.dropout(x, 0.25), ours, device, torch.float32)

    monkeypatch.setattr(torch, "randint", lambda high, shape, device: torch.tensor(2**50 + 1, device=device))
    assert_same_as_llvm(scenario, device)


@pytest.mark.gpu
def test_our_kernels_are_the_default_and_a_graph_draws_new_masks():
    x, weight = (torch.randn(shape, device="cuda", requires_grad=True) for shape in ((64, 512), (512,)))
    assert all(map(is_compiled, (ours.rms_norm(x, [512], weight), ours.swiglu(x, x), ours.dropout(x))))

    def step():
        output = ours.dropout(ours.swiglu(ours.rms_norm(x, [512], weight), x))
        return output.detach(), *torch.autograd.grad(output.sum(), (x, weight))

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output, *_ = step()
    graph.replay()
    first = output.clone()
    graph.replay()
    both = (first != 0) & (output != 0)
    assert 0.2 < both.float().mean() < 0.3 and torch.equal(first[both], output[both])


@pytest.mark.gpu
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_head_is_as_accurate_as_torchs_in_less_memory(dtype, reduction):
    x, weight = randn((8192, 256), 0, dtype, "cuda"), randn((32000, 256), 1, dtype, "cuda") / 16
    labels = torch.randint(32000, (8192,), device="cuda")

    def run(function, kind):
        leaves = [tensor.detach().to(kind).requires_grad_() for tensor in (x, weight)]
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        grads = torch.autograd.grad(function(*leaves).float().mean() * 1024, leaves)
        return grads, torch.cuda.max_memory_allocated() - before

    def plain(x, weight):
        return functional.cross_entropy(x @ weight.T, labels, reduction=reduction)

    (exact, _), (theirs, most) = run(plain, torch.float64), run(plain, dtype)
    found, peak = run(lambda x, w: ours.linear_cross_entropy(x, w, labels, reduction=reduction), dtype)
    assert peak < 0.7 * most
    for mine, torchs, value in zip(found, theirs, exact):
        assert (mine - value).norm() < max(1.5 * (torchs - value).norm(), 1e-5 * value.norm())


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2"])
def test_a_fused_model(kind):
    pytest.importorskip("transformers")
    # Smaller blocks and heads are left to torch.
    fused, plain = twins(tiny(kind, hidden_size=128, vocab_size=2051).cuda())
    given = batch(length=64, device="cuda")
    assert has_fused_head(fused(**given).loss)
    assert_alike(outcome(fused, given), outcome(plain, given), 1e-4)
    for model in (fused, plain):
        model.zero_grad()
        model.gradient_checkpointing_enable()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**given).loss
        loss.backward()
    assert_alike(gradients(fused), gradients(plain), 5e-2)


@pytest.mark.gpu
def test_a_fused_block_never_waits_and_a_graph_draws_new_masks():
    block = torch.nn.Sequential(torch.nn.RMSNorm(512), torch.nn.Linear(512, 512), torch.nn.Dropout()).cuda()
    x = torch.randn(64, 512, device="cuda")
    sf.nn.fuse(block)

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            output = block(x)
        assert regions(output) == 2
        return output.detach(), *torch.autograd.grad(output.sum(), block[1].bias)

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # a wait would raise
        output, grad = step()
    graph.replay()
    first = output != 0
    graph.replay()
    assert 0.2 < (first & (output != 0)).float().mean() < 0.3
    torch.testing.assert_close(grad, 2.0 * (output != 0).sum(0), rtol=0, atol=2)
