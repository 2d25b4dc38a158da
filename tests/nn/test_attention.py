"""Attention on the CPU, against torch's in float64."""

import contextlib

import pytest
import torch
from support.layers import on_processor
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from stepfuse.backends.llvm import jit
from stepfuse.nn.layers import attention_kernel
from stepfuse.nn.layers.attention import scaled_dot_product_attention as ours

theirs = functional.scaled_dot_product_attention
QUERIES, KEYS = 102, 163
MASKS = {
    "none": lambda: {},
    "causal": lambda: {"is_causal": True, "scale": 0.3},
    "padding": lambda: {
        "attn_mask": (torch.arange(KEYS) < torch.tensor([[20], [KEYS], [0]])).view(3, 1, 1, -1)
    },
    "two axes": lambda: {"attn_mask": torch.ones(KEYS, QUERIES, dtype=torch.bool).triu(3).T},
    "whole queries": lambda: {"attn_mask": torch.rand(3, 1, QUERIES, 1) < 0.7},
    "added": lambda: {
        "attn_mask": torch.randn(1, 4, QUERIES, KEYS).bfloat16().float().log().nan_to_num(-torch.inf)
    },
}


@pytest.fixture(autouse=True)
def _where_it_pays():
    with on_processor("zen5"):
        yield


def inputs(dtype=torch.float32, size=32, value_size=32):
    shapes = (3, QUERIES, 4, size), (3, KEYS, 2, size), (3, KEYS, 2, value_size)
    return [torch.randn(shape).to(dtype).transpose(1, 2).requires_grad_() for shape in shapes]


def seeded(*tensors, **options):
    torch.manual_seed(1)
    return ours(*tensors, enable_gqa=True, **options)


def exact(query, key, value, *, dropout_p=0.0, **options):
    """With the identity as values, attention shows its weights, and so which of them ours drops."""
    identity = torch.eye(KEYS).expand(3, 2, KEYS, KEYS)
    wide = {k: v.double() if torch.is_tensor(v) and v.is_floating_point() else v for k, v in options.items()}
    weights = theirs(query.double(), key.double(), identity.double(), enable_gqa=True, **wide)
    if dropout_p:
        kept = seeded(query.detach().float() * 0, key.detach().float(), identity, dropout_p=dropout_p) > 0
        weights = weights * kept / (1 - dropout_p)
    return weights @ value.double().repeat_interleave(2, 1)


def both_ways(function, tensors, **options):
    output = function(*tensors, **options)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(2)).bfloat16()
    return output, *torch.autograd.grad(output, tensors, upstream.to(output.dtype))


def errors(found, expected):
    return [float((a - b).detach().norm() / b.detach().double().norm()) for a, b in zip(found, expected)]


@pytest.mark.parametrize("dropout_p", [0.0, 0.25])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 4e-3)])
@pytest.mark.parametrize("mask", MASKS)
def test_values_and_gradients(mask, dtype, tolerance, dropout_p):
    tensors, options = inputs(dtype), {**MASKS[mask](), "dropout_p": dropout_p}
    found = both_ways(seeded, tensors, **options)
    assert found[0].grad_fn.name() == "_AttendBackward"
    assert max(errors(found, both_ways(exact, tensors, **options))) < tolerance


@pytest.mark.parametrize(("dtype", "size", "value_size"), [(torch.float16, 8, 8), (torch.float32, 24, 10)])
def test_other_types_and_sizes_of_head(dtype, size, value_size):
    tensors = inputs(dtype, size, value_size)
    found, expected = (both_ways(function, tensors, dropout_p=0.25) for function in (seeded, exact))
    assert max(errors(found, expected)) < 8 * torch.finfo(dtype).eps


@pytest.mark.parametrize("shape", [(1, 4, QUERIES, KEYS), (3, 1, 1, KEYS), (QUERIES, KEYS)])
def test_a_trained_mask_gets_its_gradient_and_changes_no_dropout(shape):
    def masked(function):
        return lambda *tensors: function(*tensors[:3], attn_mask=tensors[3], dropout_p=0.25)

    tensors = [*inputs(), torch.nn.Parameter(torch.randn(shape))]
    found, expected = (both_ways(masked(function), tensors) for function in (seeded, exact))
    assert max(errors(found, expected)) < 1e-6
    assert torch.equal(masked(seeded)(*[tensor.detach() for tensor in tensors]), found[0])


def test_a_processor_without_wide_vectors_gets_the_same_values(monkeypatch):
    monkeypatch.setattr(jit, "host", lambda: jit.Target(jit.llvm.get_process_triple(), ""))
    monkeypatch.setattr("stepfuse.nn.layers.attention.compiled", attention_kernel.Kernel)
    tensors, options = inputs(), {**MASKS["padding"](), "dropout_p": 0.25}
    with on_processor("avx2"):
        found = both_ways(seeded, tensors, **options)
    monkeypatch.undo()
    assert max(errors(found, both_ways(exact, tensors, **options))) < 1e-6


def test_dropout_is_independent_along_every_axis():
    query, key, _ = inputs()
    kept = (seeded(query, key, torch.eye(KEYS).expand(3, 2, -1, -1), dropout_p=0.25) > 0).double()
    assert kept.mean() == pytest.approx(0.75, abs=0.01)
    for axis in range(4):
        assert (kept * kept.roll(1, axis)).mean() == pytest.approx(0.75**2, abs=0.01)
    assert not torch.equal(*(ours(query, query, query, dropout_p=0.25) for _ in range(2)))


def test_the_keys_mean_does_not_spoil_the_queries_gradient():
    query, key, value = inputs(torch.bfloat16)
    tensors = [query, key + 16, value + 16]
    found, expected = (both_ways(function, tensors, dropout_p=1e-12) for function in (seeded, exact))
    assert errors(found, expected)[1] < 1e-3


@pytest.mark.parametrize("dropout_p", [0.0, 0.25])
def test_the_result_has_torchs_layout_and_type(dropout_p):
    for dense, autocast in [(False, False), (True, False), (False, True)]:
        tensors = [tensor.contiguous() if dense else tensor for tensor in inputs()]
        with torch.autocast("cpu", enabled=autocast):
            found, expected = (f(*tensors, dropout_p=dropout_p, enable_gqa=True) for f in (ours, theirs))
        assert (found.stride(), found.dtype, found._is_view()) == (expected.stride(), expected.dtype, False)


def test_what_torch_does_not_save_may_be_overwritten():
    x, mask = inputs(torch.bfloat16)[0], torch.rand(QUERIES, QUERIES) < 0.5
    (expected,) = torch.autograd.grad(seeded(x, x, x, attn_mask=mask, dropout_p=0.25).sum(), x)
    y = x * 1
    output = seeded(y, y, y, attn_mask=mask, dropout_p=0.25)
    y += 1
    mask.fill_(True)
    assert torch.equal(torch.autograd.grad(output.sum(), x)[0], expected)


def test_bits_do_not_depend_on_the_mode_the_batch_or_the_threads():
    tensors = inputs(torch.bfloat16)
    expected = both_ways(seeded, tensors, is_causal=True)
    with torch.no_grad():
        assert torch.equal(seeded(*[tensor[1:2] for tensor in tensors], is_causal=True), expected[0][1:2])
    before = torch.get_num_threads()
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, before)
        torch.set_num_threads(7)
        assert_close(both_ways(seeded, tensors, is_causal=True), expected, rtol=0, atol=0)


def test_recomputation_draws_the_same_dropout():
    def recomputed(*tensors):
        torch.manual_seed(1)
        return checkpoint(ours, *tensors, dropout_p=0.25, enable_gqa=True, use_reentrant=False)

    tensors = inputs()
    assert_close(both_ways(recomputed, tensors), both_ways(seeded, tensors, dropout_p=0.25), rtol=0, atol=0)


@pytest.mark.parametrize("mask", ["causal", "padding"])
def test_second_derivatives(mask):
    def curvature(function):
        output = function(*tensors, **MASKS[mask](), dropout_p=0.25)
        grads = torch.autograd.grad(output.square().sum(), tensors, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), tensors)

    tensors = inputs()
    assert max(errors(curvature(seeded), curvature(exact))) < 1e-5


def test_a_nan_reaches_its_own_query_alone():
    query, key, value = (tensor.detach() for tensor in inputs())
    query[1, 2, QUERIES - 1, 0] = torch.nan
    assert seeded(query, key, value).isnan().any(-1).nonzero().tolist() == [[1, 2, QUERIES - 1]]


def test_a_flop_counter_sees_torchs_operators():
    def count(function):
        with FlopCounterMode(display=False) as counter:
            function(*inputs(), dropout_p=0.25, enable_gqa=True).sum().backward()
        return counter.get_total_flops()

    assert count(ours) == count(theirs) > 0
