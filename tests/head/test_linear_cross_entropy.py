"""`linear_cross_entropy` against a linear layer and torch's cross-entropy, in float64."""

import pytest
import torch
from support.layers import PROCESSORS, has_fused_head, on_processor
from torch.nn import functional
from torch.testing import assert_close

import stepfuse as sf

ours = sf.nn.functional.linear_cross_entropy
WORDS = 131


def plain(input, linear_weight, target, bias=None, **options):
    return functional.cross_entropy(
        functional.linear(input, linear_weight, bias).movedim(-1, 1), target, **options
    )


def problem(shape=(3, 15), width=16, ignored=-100):
    tensors = [torch.randn(*shape, width), torch.randn(WORDS, width) / width**0.5, torch.randn(WORDS)]
    return tensors, torch.randint(WORDS, shape).masked_fill(torch.rand(shape) < 0.2, ignored)


def both_ways(function, tensors, target, dtype=None, scale=1.0, frozen=None, **options):
    leaves = [t.detach().to(dtype).requires_grad_(index != frozen) for index, t in enumerate(tensors)]
    if "weight" in options:
        options["weight"] = options["weight"].to(dtype)
    loss = function(leaves[0], leaves[1], target, leaves[2], **options)
    assert has_fused_head(loss) == (function is ours)
    upstream = scale * (torch.arange(loss.numel()) % 5 - 1.5).view(loss.shape)
    (loss * upstream).sum().backward()
    return [loss.detach(), *(leaf.grad for leaf in leaves if leaf.requires_grad)]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    "options",
    [{}, {"ignore_index": 7, "label_smoothing": 0.2}, {"weight": torch.rand(WORDS), "label_smoothing": 0.3}],
    ids=["plain", "smoothed", "weighted"],
)
def test_values_and_gradients(reduction, options):
    given = problem(ignored=options.get("ignore_index", -100))
    exact = both_ways(plain, *given, torch.float64, reduction=reduction, **options)
    for processor in PROCESSORS:
        with on_processor(processor):
            found = both_ways(ours, *given, reduction=reduction, **options)
        assert_close(found, [value.float() for value in exact], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("frozen", [0, 1, 2])
def test_frozen_tensors_and_float64(frozen):
    given = problem()
    assert_close(
        *(both_ways(f, *given, torch.float64, frozen=frozen) for f in (ours, plain)), rtol=0, atol=1e-13
    )


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("tokens", [16, 32, 900])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_gradients_are_as_accurate_as_torchs(dtype, tokens, processor):
    tensors, target = problem((tokens,))
    given = [tensor.to(dtype) for tensor in tensors], target
    exact, theirs = (both_ways(plain, *given, kind, scale=1024.0) for kind in (torch.float64, dtype))
    with on_processor(processor):
        found = both_ways(ours, *given, scale=1024.0)
    for mine, torchs, value in list(zip(found, theirs, exact))[1:]:
        assert mine.dtype == dtype
        assert (mine - value).norm() < 1.25 * (torchs - value).norm()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_all_labels_ignored(reduction):
    tensors, target = problem()
    found, expected = (both_ways(f, tensors, target.fill_(-100), reduction=reduction) for f in (ours, plain))
    assert_close(found, expected, equal_nan=True)


def test_huge_logits_and_banned_words():
    (x, weight, bias), target = problem()
    bias[:60] = -torch.inf  # a whole tile, and part of another
    given = [100 * x, weight, bias], target.where((target < 0) | (target >= 60), 99)
    exact = both_ways(plain, *given, torch.float64)
    assert_close(both_ways(ours, *given), [value.float() for value in exact], rtol=1e-4, atol=1e-4)


def test_ignored_tokens_are_never_read():
    (x, weight, bias), target = problem()
    expected = both_ways(plain, [x, weight, bias], target)
    x[target < 0] = torch.nan
    assert_close(both_ways(ours, [x, weight, bias], target), expected)


def test_strided_tensors_and_autocast():
    (x, weight, bias), target = problem()
    given = [x.mT.contiguous().mT, weight.T.contiguous().T, bias], target.T.contiguous().T
    assert_close(both_ways(ours, *given), both_ways(plain, *given))
    for processor in PROCESSORS:
        with on_processor(processor), torch.autocast("cpu", torch.bfloat16):
            assert_close(both_ways(ours, *given), both_ways(plain, *given), rtol=2e-2, atol=2e-3)


def test_memory_does_not_grow_with_the_tokens():
    def largest_allocation(tokens):
        (x, weight, bias), target = problem((tokens,), width=2)
        with torch.profiler.profile(profile_memory=True) as profile:
            both_ways(ours, [x, weight, bias], target)
        return max(event.self_cpu_memory_usage for event in profile.events())

    assert largest_allocation(200) == largest_allocation(20) < 20 * WORDS * 4


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"target": torch.tensor([0, WORDS])}, IndexError, "Target 131"),
        ({"target": torch.tensor([0, -1])}, IndexError, "Target -1"),
        ({"target": torch.tensor([0])}, ValueError, "batch_size"),
        ({"reduction": "max"}, ValueError, "reduction='max'"),
        ({"label_smoothing": 2.0}, ValueError, "label_smoothing=2.0"),
        ({"bias": torch.ones(WORDS), "linear_bias": torch.ones(WORDS)}, TypeError, "two names"),
    ],
)
def test_bad_arguments(changes, error, words):
    with pytest.raises(error, match=words):
        ours(torch.ones(2, 4), torch.ones(WORDS, 4), **{"target": torch.tensor([0, 1]), **changes})


def test_the_module():
    (x, _, _), target = problem()
    module = sf.nn.LinearCrossEntropyLoss(16, WORDS, bias=True, reduction="sum", label_smoothing=0.2)
    expected = plain(
        x, module.linear.weight, target, module.linear.bias, reduction="sum", label_smoothing=0.2
    )
    assert_close(module(x, target), expected)
