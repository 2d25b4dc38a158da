"""Ways to write a loss, against the plain model: values, gradients, and whether the logits are computed."""

import contextlib
import copy
import math
from unittest import mock

import pytest
import torch
from support.layers import ONE_TILE
from support.models import WORDS, Plain, assert_alike, batch, gradients
from torch.nn import functional as F
from transformers.trainer_pt_utils import LabelSmoother

from stepfuse.bridge.tensors import products
from stepfuse.nn import head
from stepfuse.nn.head import lazy, sweep

CLASS_WEIGHTS = torch.linspace(0.5, 2, WORDS)
BANNED = torch.arange(WORDS) < 3
TEMPERATURES = torch.tensor([0.5, 1.0, 2.0])[:, None, None]


def loss(z, y, **options):
    return F.cross_entropy(z.reshape(-1, z.shape[-1]), y.reshape(-1), **options)


def uneven(values):
    return values.flatten() @ torch.linspace(-1, 2, values.numel(), dtype=values.dtype)


def at(y):
    return y.clamp(min=3)[..., None]


def entropy(z):
    return -(z.softmax(-1) * z.log_softmax(-1)).sum(-1)


def accuracy(z, y):
    with torch.no_grad():
        return (torch.argmax(input=z, axis=-1) * torch.linspace(0, 0.01, y.shape[-1])).mean()


def divided_in_place(z, y):
    doubled = 2 * z
    z /= 0.7
    z.mul_(1.5)
    return loss(z, y) + loss(doubled, y)


def last_token_edited(z, y):
    last = z[:, -1]
    last[:, :3] = -math.inf
    return F.cross_entropy(last, y[:, -1])


def selective(z, y):
    return uneven(z.gather(-1, at(y))[..., 0] - torch.stack([row.logsumexp(-1) for row in z]))


LAZY = {
    "plain": loss,
    "shifted": lambda z, y: loss(z[..., :-1, :].contiguous(), y[:, 1:]),
    "last token": lambda z, y: loss(z[:, -1], y[:, -1]),
    "scaled and capped": lambda z, y: loss(2 * torch.tanh(z.float() / 0.3) * 1.5, y),
    "negated": lambda z, y: loss(-z * 2, y),
    "in place": divided_in_place,
    "options": lambda z, y: loss(z, y, weight=CLASS_WEIGHTS, label_smoothing=0.2, reduction="sum"),
    "smoothed": lambda z, y: loss(z, y, label_smoothing=0.2) + z.mean(),
    "smoothed later": lambda z, y: z.logsumexp(-1).mean() + loss(z, y, label_smoothing=0.2),
    "uneven": lambda z, y: uneven(loss(z, y, reduction="none")),
    "twice": lambda z, y: loss(z, y) + 3 * loss(z[:, 1:], y[:, :-1]),
    "all ignored": lambda z, y: loss(z, torch.full_like(y, -100), reduction="sum") + loss(z, y),
    "z-loss": lambda z, y: loss(z, y) + z.logsumexp(-1).square().mean(),
    "z-loss first": lambda z, y: torch.logsumexp(z, dim=-1).square().mean() + loss(z, y),
    "classes second": lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
    "permuted": lambda z, y: uneven(F.cross_entropy(z.permute(1, 2, 0)[1:], y.T[:-1], reduction="none")),
    "masked tokens": lambda z, y: F.cross_entropy(z[y > 0], y[y > 0]),
    "few tokens": lambda z, y: F.cross_entropy(z[y > 100], y[y > 100]),
    "repeated tokens": lambda z, y: loss(z[[0, 0, 2]], y),
    "selected": lambda z, y: loss(z.index_select(0, torch.tensor([2, 1])).narrow(1, -5, 3), y[:2, :3]),
    "in pieces": lambda z, y: sum(map(loss, z.chunk(3, 1), y.chunk(3, 1))),
    "fewer words": lambda z, y: loss(z[..., :-1], y.clamp(max=WORDS - 2)),
    "later words": lambda z, y: loss(z[..., 1:], y.clamp(max=WORDS - 2)),
    "banned words": lambda z, y: loss(z.masked_fill(BANNED, -math.inf), y),
    "added bias": lambda z, y: loss(z / 2 + CLASS_WEIGHTS[None], y),
    "temperatures": lambda z, y: loss(z / torch.tensor(0.7), y),
    "gathered": lambda z, y: uneven(z.log_softmax(-1).gather(-1, at(y))),
    "gathered twice": lambda z, y: uneven(F.log_softmax(z, 2).gather(2, torch.cat([at(y), at(y - 9)], 2))),
    "taken": lambda z, y: uneven(z.softmax(-1).take_along_dim(at(y), -1).log()),
    "indexed": lambda z, y: uneven(z.flatten(0, 1).log_softmax(1)[torch.arange(y.numel()), at(y).flatten()]),
    "selective": selective,
    "nll": lambda z, y: F.nll_loss(F.log_softmax(z / 0.7, dim=-1).view(-1, WORDS), y.view(-1)),
    "by hand": lambda z, y: uneven((z - z.logsumexp(-1, keepdim=True)).gather(-1, at(y))),
    "stabilized": lambda z, y: uneven((z - z.max(-1, keepdim=True).values).exp().sum(-1).log()),
    "the Trainer's smoothing": lambda z, y: LabelSmoother(0.2)({"logits": z}, y, shift_labels=True),
    "entropy": lambda z, y: loss(z, y) - uneven(entropy(z / 0.7)),
    "entropy of sums": lambda z, y: uneven(z.logsumexp(-1) - torch.sum(F.softmax(z, dim=-1) * z, dim=-1)),
    "entropy of logs": lambda z, y: uneven((lambda p: (p.log() * -p).sum(-1))(z.softmax(-1))),
    "entr": lambda z, y: torch.special.entr(z.log_softmax(-1).exp()).sum(),
    "detached entropy": lambda z, y: entropy(z.detach()).mean() * loss(z, y),
    "accuracy": lambda z, y: loss(z, y) * accuracy(z, y),
    "accuracy first": lambda z, y: accuracy(z, y) * loss(z, y),
    "confidence": lambda z, y: uneven(z.softmax(-1).amax(-1)),
    "top logit": lambda z, y: uneven(z.log_softmax(-1).max(-1).values) * loss(z, y),
    "capped twice": lambda z, y: loss((z * 3).tanh().tanh(), y, weight=CLASS_WEIGHTS, label_smoothing=0.1),
    "capped by a sigmoid": lambda z, y: uneven(loss(30 * torch.sigmoid(z / 7.5), y, reduction="none")),
    "clamped": lambda z, y: loss(z.clamp(-0.5, 0.5), y),
    "entropy with an epsilon": lambda z, y: (lambda p: p * (p + 1e-9).log())(z.softmax(-1)).sum(-1).mean(),
    "a distribution": lambda z, y: (lambda d: uneven(d.entropy() + d.log_prob(at(y)[..., 0])))(
        torch.distributions.Categorical(logits=z)
    ),
    "focal": lambda z, y: F.nll_loss(((1 - z.softmax(-1)) ** 2 * z.log_softmax(-1)).transpose(1, 2), y),
    "softmax over classes second": lambda z, y: F.nll_loss(
        z.transpose(1, 2).log_softmax(1)[..., 1:], y[:, 1:]
    ),
    "top five": lambda z, y: (
        uneven(z.topk(5).values) * (z.topk(5, -1)[1] == at(y)).any(-1).float().mean().exp()
    ),
    "squared": lambda z, y: z.square().mean() + uneven(z.std(-1)) + uneven(z.norm(dim=-1)),
    "checked": lambda z, y: loss(z, y) * z.isfinite().all() * z.detach().abs().max() * (z > 0).sum(),
    "some words": lambda z, y: uneven(z[..., [5, -2]]) + uneven(z.index_select(-1, torch.tensor([7]))),
    "weighed tokens": lambda z, y: uneven((z.log_softmax(-1) * (y > 0)[..., None]).gather(-1, at(y))),
    "neighbours": lambda z, y: (z[:, 1:].softmax(-1).detach() * z[:, :-1].log_softmax(-1)).sum(-1).mean(),
    "divergence": lambda z, y: F.kl_div(z.log_softmax(-1), (z / 2).softmax(-1), reduction="batchmean"),
    "in place, through a view": lambda z, y: loss(z.view(-1, WORDS).div_(0.7), y),
}


def masked(z, y):
    z[..., 2] = -1e4
    return loss(z, y)


def changed_after_a_view(z, y):
    flat = z.view(-1, WORDS)
    z.mul_(2)
    return loss(flat, y)


def changed_through(view):
    def finish(z, y):
        earlier, sibling = z * 3, z[:, -2:]
        sibling.square().sum()
        view(z).mul_(2)
        return loss(sibling, y[:, -2:]) + loss(z, y) + loss(earlier, y)

    return finish


def changed_after_a_part(z, y):
    last = z[:, -1]
    first = last.square().mean().detach()
    z.relu_()
    return first * loss(last, y[:, -1])


def squeezed_in_place(z, y):
    z.unsqueeze_(0).squeeze_(0).transpose_(1, 2)
    return F.cross_entropy(z, y)


def assigned(z, y):
    z.data = z.data * 2
    return loss(z, y)


COMPUTED = {
    "across tokens": lambda z, y: uneven(z.softmax(1).cumsum(1)[..., 4]),
    "sorted": lambda z, y: uneven(z.sort(-1).values[..., :9]),
    "dropped": lambda z, y: loss(F.normalize(F.pad(z, (0, 1))), y),
    "soft targets": lambda z, y: F.cross_entropy(z.mT, (z / 2).softmax(-1).mT),
    "masked": masked,
    "squeezed in place": squeezed_in_place,
    "assigned": assigned,
    "changed through a part": changed_through(lambda z: z[:, -1]),
    "changed through a nested part": changed_through(lambda z: z.view(-1, WORDS)[11]),
    "changed through a view": changed_through(lambda z: z[:, 1:]),
    "changed through a word": changed_through(lambda z: z[..., 5]),
}
LAZY["changed after a view"] = changed_after_a_view
LAZY["changed after a part"] = changed_after_a_part
LAZY["changed through a cast"] = changed_through(lambda z: z.float())
LAZY["changed in a copy"] = changed_through(lambda z: z[:, 1:].reshape(-1, WORDS))


def pair(**options):
    torch.manual_seed(0)
    plain = Plain(**options)
    fused = copy.deepcopy(plain)
    head.install(fused)
    return fused, plain


def outcome(model, finish):
    given = batch()
    model.zero_grad()
    value = finish(model(given["input_ids"]), given["labels"])
    value.backward()
    return {"loss": value.detach(), **gradients(model)}


def in_one_tile(is_on=True):
    return mock.patch.dict(sweep._CHUNKING, {"cpu": ONE_TILE}) if is_on else contextlib.nullcontext()


@pytest.mark.parametrize("name", LAZY)
def test_no_logits_are_computed(name):
    fused, plain = pair()
    expected = outcome(plain, LAZY[name])
    for is_one_tile in (False, True, False):  # by the third step, the head knows what to expect
        with in_one_tile(is_one_tile):
            assert_alike(outcome(fused, LAZY[name]), expected)
    assert head.describe(fused)[-1][1]
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), mock.patch.object(lazy._Memory, "whole", side_effect=AssertionError):
            found = LAZY[name](fused(batch()["input_ids"]), batch()["labels"])
        assert not found.requires_grad
        torch.testing.assert_close(found, expected["loss"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", COMPUTED)
def test_computed_logits_are_right_and_name_their_line_once(name):
    fused, plain = pair()
    with pytest.warns(UserWarning, match="computes all its logits") as said:
        found = outcome(fused, COMPUTED[name])
    assert [warning.filename for warning in said] == [__file__]
    assert_alike(found, outcome(plain, COMPUTED[name]))
    outcome(fused, COMPUTED[name])
    _, is_fused, note = head.describe(fused)[-1]
    assert not is_fused and "all its logits were computed" in note


def test_the_last_token_is_edited_alone():
    fused, plain = pair()
    with mock.patch.object(lazy._Memory, "whole", side_effect=AssertionError):
        assert_alike(outcome(fused, last_token_edited), outcome(plain, last_token_edited))
    assert head.describe(fused)[-1][1:] == (False, "loss head: the gradient of all its logits was computed")


def test_a_student_and_a_teacher():
    found = []
    for student in pair():
        teacher = copy.deepcopy(student)
        teacher.norm.weight.data.neg_()

        def distilled(z, y, teacher=teacher):
            with torch.no_grad():
                goal = teacher(batch()["input_ids"])[:, :-1].softmax(-1)
            return -(goal * z[:, :-1].log_softmax(-1)).sum(-1).mean()

        found.append(outcome(student, distilled))
    assert_alike(*found)


@pytest.mark.parametrize("name", ["plain", "gathered", "entropy", "z-loss", "the Trainer's smoothing"])
def test_a_frozen_head(name):
    models = pair()
    for model in models:
        model.head.requires_grad_(False)
    assert_alike(*(outcome(model, LAZY[name]) for model in models))


@pytest.mark.parametrize("shape", [(), (3, 1, 1)])
def test_a_learned_temperature_and_bias(shape):
    found = []
    for model in pair():
        model.head.bias = None if shape else model.head.bias
        model.temperature = torch.nn.Parameter(TEMPERATURES.clone() if shape else torch.tensor(0.7))
        model.shift = torch.nn.Parameter(CLASS_WEIGHTS.clone())
        found.append(outcome(model, lambda z, y, m=model: loss(z / m.temperature + m.shift, y)))
    assert_alike(*found)


@pytest.mark.parametrize(
    ("name", "is_frozen", "first", "later"),
    [
        ("plain", False, 3, 3),
        ("classes second", False, 3, 3),
        ("nll", False, 3, 3),
        ("z-loss first", False, 4, 4),
        ("z-loss", False, 6, 4),
        ("selective", False, 4, 4),
        ("the Trainer's smoothing", False, 4, 4),
        ("accuracy", False, 3, 3),
        ("gathered", False, 4, 4),
        ("gathered", True, 2, 2),
    ],
)
def test_reductions_share_their_products(name, is_frozen, first, later):
    model, counts = pair()[0], []
    model.head.requires_grad_(not is_frozen)
    for _ in range(2):
        with mock.patch.object(sweep, "products", wraps=products) as made:
            outcome(model, lambda z, y: LAZY[name](z, y.clamp(min=3)))
        pairs = [call.args[:2] for call in made.product.call_args_list]
        pairs += [call.args[1:3] for call in made.add_product.call_args_list]
        counts.append(round(sum(a.numel() * b.shape[1] for a, b in pairs) / (36 * 16 * WORDS)))
    assert counts == [first, later]


@pytest.mark.parametrize("name", ["plain", "gathered", "entropy", "z-loss first"])
def test_second_derivatives(name):
    found = []
    for model in pair():
        value = LAZY[name](model(batch()["input_ids"]), batch()["labels"])
        first = torch.autograd.grad(value, list(model.parameters()), create_graph=True)
        sum(grad.square().sum() for grad in first).backward()
        found.append(gradients(model))
    assert_alike(*found, 1e-4)


@pytest.mark.parametrize(
    "name", ["plain", "nll", "gathered", "z-loss first", "entropy", "temperatures", "added bias"]
)
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_has_torchs_types_and_accuracy(name, autocast):
    models = [model if autocast else model.bfloat16() for model in pair()]
    exact = outcome(copy.deepcopy(models[1]).float(), LAZY[name])
    with torch.autocast("cpu", torch.bfloat16, autocast):
        found, theirs = (outcome(model, LAZY[name]) for model in models)
    for key, value in exact.items():
        assert found[key].dtype == theirs[key].dtype
        assert (found[key] - value).norm() <= 2 * (theirs[key] - value).norm() + 4e-3 * value.norm(), key


def test_a_policy_and_its_frozen_reference_agree_exactly():
    policy = pair()[0].bfloat16()
    reference, given = copy.deepcopy(policy).eval().requires_grad_(False), batch()

    def log_probabilities(model):
        return (
            model(given["input_ids"])[:, :-1].float().log_softmax(-1).gather(-1, at(given["labels"][:, 1:]))
        )

    with torch.no_grad():
        expected = log_probabilities(reference)
    assert torch.equal(log_probabilities(policy), expected)
    policy.head.requires_grad_(False)
    assert torch.equal(log_probabilities(policy), expected)


def test_argmax_takes_the_first_of_equal_words_and_any_nan():
    fused, plain = pair()
    for value in (50.0, math.nan):
        for model in (fused, plain):
            model.head.weight.data[[60, 61, 120]] = 0
            model.head.bias.data[[60, 61, 120]] = value
        for is_one_tile in (False, True):
            with in_one_tile(is_one_tile):
                assert torch.equal(*(model(batch()["input_ids"]).argmax(-1) for model in (fused, plain)))


@pytest.mark.parametrize(
    ("use", "error"),
    [
        (lambda z, y: loss(z, y + WORDS), IndexError),
        (lambda z, y: z.log_softmax(-1).gather(-1, y[..., None]), RuntimeError),
        (lambda z, y: z[:, :-1].view(-1, WORDS), RuntimeError),
        (lambda z, y: z[7], IndexError),
        (lambda z, y: z.softmax(5), IndexError),
    ],
)
@pytest.mark.filterwarnings("ignore:The fused head computes all its logits")
def test_torchs_errors(use, error):
    for model in pair():
        with pytest.raises(error):
            use(model(batch()["input_ids"]), batch()["labels"])
