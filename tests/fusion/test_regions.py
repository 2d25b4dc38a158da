"""Which operators become one region, what it saves, and that its results are torch's."""

import pytest
import torch
from support.blocks import WIDTH, Habit, both_ways, captured, checked, regions, sample
from support.models import assert_alike, twins
from torch import nn
from torch.nn import functional
from torch.testing import assert_close


@pytest.fixture(autouse=True)
def _captured():
    with captured():
        yield


def norm(m, x):
    wide = x.float()
    return m.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + m.eps)).to(x.dtype)


def residual(m, x):
    total = x + m.first(x)
    return total + m.second(norm(m, total))


def gate(m, x):
    return m.second(m.act(m.first(x)) * x)


def halves(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


def pairs(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2)


def rotary(rotate):
    def function(m, x):
        cos, sin = x.detach()[:1].cos(), x.detach()[:1].sin()
        query = norm(m, torch.stack((m.first(x), x), 2)).transpose(1, 2)
        return query * cos.unsqueeze(1) + rotate(query) * sin.unsqueeze(1)

    return function


def modulated(m, x):
    scale, shift = m.first(x[:, 0]), m.second(x[:, 1])
    return functional.layer_norm(x, [WIDTH]) * (1 + scale[:, None]) + shift[:, None]


def flattened(m, x):
    hidden = functional.gelu(x + m.bias, approximate="tanh")
    return torch.addmm(m.first.bias, hidden.view(-1, WIDTH), m.first.weight).view(x.shape)


def scores(m, x):
    allowed = torch.ones(x.shape[1:], dtype=torch.bool).tril()
    return (x * m.weight).masked_fill(~allowed, -torch.inf).softmax(-1)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


ONE_REGION = {
    "residual and norm": residual,
    "gate": gate,
    "rotary and norm": rotary(halves),
    "interleaved rotary": rotary(pairs),
    "modulation": modulated,
    "bias and activation": flattened,
    "masked softmax": scores,
}
MORE = {
    "gated norm": lambda m, x: norm(m, x * functional.silu(m.first(x))),
    "centred": lambda m, x: (x - x.mean(-1, True)) / (x.var(-1, keepdim=True, correction=0) + m.eps).sqrt(),
    "reflected": lambda m, x: (2 - x) * (3 / (1 + x * x)) - m.weight,
    "clamped": lambda m, x: x.clamp(max=0.5) * torch.sigmoid(m.weight * x.clamp(-1, 1)),
    "a 0-d parameter": lambda m, x: torch.tanh(x * m.weight[0]) * m.bias,
    "a row's factor": lambda m, x: torch.tanh(x * m.first(x)[..., :1]),
    "torch's norm": lambda m, x: functional.rms_norm(x, [WIDTH], m.weight).relu(),
}


@pytest.mark.parametrize("name", [*ONE_REGION, *map(slow, MORE)])
def test_work_that_crosses_modules_is_one_region(name):
    fused, _ = checked({**ONE_REGION, **MORE}[name])
    assert regions(fused(sample().requires_grad_())) == 1


def near_misses(m, x):
    """Each looks like something that a region holds, and is not."""
    rotations = [
        torch.cat((-x[..., :8], x[..., 8:]), -1),
        torch.cat((-x[..., 4:], x[..., :4]), -1),
        torch.cat((-x[..., 8:], x.flip(0)[..., :8]), -1),
        torch.stack((-x[..., 1::2], x[..., ::2]), -2).flatten(-2),
    ]
    others = [x.mean(-2, keepdim=True), x.var(-1, keepdim=True), x.softmax(1), torch.add(x, x, alpha=3)]
    others += [x.pow(2).mean(-1, keepdim=True).detach(), torch.div(x, 0.7, rounding_mode="floor")]
    others.append((x[..., :8].mean(-1, keepdim=True) + x.mean(-1, keepdim=True)) * 2)
    return torch.stack([torch.tanh(x * value) for value in (*rotations, *others)])


def test_what_no_region_holds_stays_torchs():
    checked(near_misses)


def test_a_changed_number_or_length_counts_at_once():
    fused, plain = twins(Habit(residual))
    for rows, fused.eps in ((5, 0.3), (7, 2.0), (9, 5.0)):
        plain.eps = fused.eps
        assert_alike(both_ways(fused, sample(rows)), both_ways(plain, sample(rows)))
    assert regions(fused(sample().requires_grad_())) == 1


def saved_elements(model, x):
    """Of those that autograd saves, but for parameters."""
    found, own = {}, {param.data_ptr() for param in model.parameters()}

    def pack(tensor):
        found[tensor.data_ptr()] = tensor.numel()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(x)
    return sum(count for address, count in found.items() if address not in own)


def adapted(m, x):
    """The gate's two inputs are sums, as under LoRA."""
    a, b, c, d = (x.cumsum(axis) for axis in (0, 1, 2, -1))
    return m.first(m.act(a + 2 * b) * (c + 2 * d))


@pytest.mark.parametrize(("function", "count"), [(residual, 2), (gate, 2), (adapted, 2)])
def test_only_the_fewest_arrays_are_saved(function, count):
    fused, _ = checked(function)
    assert saved_elements(fused, sample().requires_grad_()) == count * sample().numel()


def test_dropout_saves_no_mask_and_its_gradient_finds_the_same_one():
    fused, _ = twins(Habit(lambda m, x: functional.dropout(x + m.shift.abs(), 0.25) * 3))
    x = sample(200).abs().requires_grad_()
    y = fused(x)
    y.sum().backward()
    assert_close(x.grad, 4.0 * (y != 0))
    assert 0.23 < (y == 0).float().mean() < 0.27 and not torch.equal(fused(x), y)
    assert saved_elements(fused, x) == 1  # the seed


@pytest.mark.parametrize("function", [residual, slow(rotary(halves)), slow(adapted), slow(modulated)])
def test_second_derivatives(function):
    found = []
    for model in twins(Habit(function)):
        x = sample().requires_grad_()
        params = [x, model.first.weight]
        grads = torch.autograd.grad(model(x).sin().sum(), params, create_graph=True)
        found.append(dict(enumerate(torch.autograd.grad(sum(grad.square().sum() for grad in grads), params))))
    assert_alike(*found, 1e-4)


def test_a_result_has_torchs_strides_and_can_be_edited_in_place():
    def function(m, x):
        return torch.tanh(x.transpose(0, 1) * m.weight), m.first(norm(m, x))

    found = []
    for model in twins(Habit(function)):
        outputs = model(sample())
        assert not outputs[0]._is_view()
        outputs[1].relu_().sum().backward()
        found.append(([output.stride() for output in outputs], model.weight.grad))
    assert_close(*found)


@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float16)])
def test_each_operator_rounds_as_torchs_does(dtype):
    fused, plain = twins(Habit(lambda m, x: (x * m.weight + m.bias) * x - m.shift).to(dtype))
    assert torch.equal(fused(sample(50, dtype)), plain(sample(50, dtype)))


def test_autocast_gives_torchs_types():
    models = twins(Habit(residual))
    with torch.autocast("cpu", torch.bfloat16):
        outputs = [model(sample()) for model in models]
    sum(outputs).square().sum().backward()
    assert regions(outputs[0]) == 1
    assert_close(*outputs, rtol=0.02, atol=0.02)
    assert_alike(
        *({name: p.grad for name, p in model.named_parameters() if name != "bias"} for model in models), 0.02
    )


def test_it_is_a_back_end_of_torch_compile():
    plain = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU())
    compiled = torch.compile(plain, backend="stepfuse")
    assert regions(compiled(sample())) == 2
    assert_close(list(both_ways(compiled, sample()).values()), list(both_ways(plain, sample()).values()))
