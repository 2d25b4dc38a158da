"""Random programs on lazy logits, with views, writes in place and custom functions, against real logits."""

import copy
import random

import pytest
import torch
from support.models import gradients
from torch.nn import functional as F

from stepfuse.nn import head

WORDS = 23


class Doubled(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: 2 * x)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: -grad)


class HalvedInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(0.5)

    backward = staticmethod(lambda ctx, grad: grad / 2)


class Passed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: 3 * grad)


class Scaled(torch.autograd.Function):
    """Changes the history in place, and not the values."""

    forward = staticmethod(lambda ctx, x: ctx.mark_dirty(x) or x)
    backward = staticmethod(lambda ctx, grad: 3 * grad)


def words_of(z):
    return z.shape.index(WORDS)


def ramp(*shape):
    return torch.linspace(0.5, 1.5, torch.Size(shape).numel(), dtype=torch.float64).view(shape)


def labels(z, keepdim=False):
    shape = z.shape[: words_of(z)] + (1,) * keepdim + z.shape[words_of(z) + 1 :]
    return (torch.arange(torch.Size(shape).numel()) * 7 % WORDS).view(shape)


def cross_entropy(z, **options):
    z = z.movedim(words_of(z), -1).reshape(-1, WORDS)
    return F.cross_entropy(z, labels(z).where(labels(z) != 7, -100), **options)


STEPS = [
    lambda z: z[1:],
    lambda z: z[-1],
    lambda z: z[:, -1],
    lambda z: z[None],
    lambda z: z[[1, 1, 0]],
    lambda z: z[torch.arange(len(z)) != 1],
    lambda z: z.transpose(0, -1),
    lambda z: z.flatten(0, 1),
    lambda z: z.contiguous(),
    lambda z: z.clone(),
    lambda z: z.detach(),
    lambda z: z / 0.7,
    lambda z: -z,
    lambda z: z + 1,
    lambda z: z.tanh(),
    lambda z: z.sigmoid(),
    lambda z: z * z.detach(),
    lambda z: z[1:] - z[:-1],
    lambda z: z.view_as(z),
    lambda z: z.chunk(2)[-1],
    lambda z: z.expand(2, *z.shape),
    lambda z: z.detach().mul_(1.1),
    lambda z: z.__setitem__(0, 0.5) or z,
    lambda z: z if z._is_view() else z.register_hook(torch.neg) and z,  # torch may crash on a view
    lambda z: z.detach().requires_grad_(),
    Passed.apply,
    Scaled.apply,
    lambda z: z.exp(),
    lambda z: z + ramp(WORDS),
    lambda z: z * ramp(*labels(z, True).shape),
    lambda z: z - z.logsumexp(words_of(z), keepdim=True),
    lambda z: z.log_softmax(words_of(z)),
    lambda z: z.softmax(words_of(z)),
    lambda z: z.softmax(words_of(z)) * z,
    lambda z: z.mul_(1.5),
    lambda z: z.clamp_(min=-0.5),
    torch.no_grad()(lambda z: z * 2),
    Doubled.apply,
    Reversed.apply,
    HalvedInPlace.apply,
]
READS = [
    cross_entropy,
    lambda z: cross_entropy(z, label_smoothing=0.2, reduction="none"),
    lambda z: z.logsumexp(words_of(z)),
    lambda z: z.gather(words_of(z), labels(z, True)),
    lambda z: z.sum(words_of(z)),
    lambda z: z.mean(),
    lambda z: z.max(words_of(z)).values,
    lambda z: z.var(words_of(z)),
    lambda z: z.sin(),
]


def run(model, seed):
    choose, total = random.Random(seed), 0
    logits = model(ramp(4, 3, 4).mul(9).sin())
    tensors = [logits.clone() if logits._is_view() else logits]  # a write to torch's view drops its hooks
    for _ in range(7):
        z = choose.choice(tensors[-3:])
        if choose.random() < 0.65:
            found = choose.choice(STEPS)(z)
            tensors += [found] * (WORDS in found.shape and found.numel() > 0)
        else:
            found = choose.choice(READS)(z)
            total = total + (found * ramp(*found.shape)).sum()
    total = total + cross_entropy(tensors[-1]) + cross_entropy(choose.choice(tensors)) + model[0].bias.sum()
    total.backward()
    return {"loss": total.detach(), **gradients(model)}


@pytest.mark.parametrize(
    "seeds", [range(150), pytest.param(range(150, 3000), marks=pytest.mark.slow)], ids=str
)
@pytest.mark.filterwarnings("ignore:The fused head computes all its logits")
def test_values_and_gradients(monkeypatch, seeds):
    monkeypatch.setattr(head.hooks, "_MANY_WORDS", WORDS)
    torch.manual_seed(0)
    model, compared = torch.nn.Sequential(torch.nn.Linear(4, WORDS).double()), 0
    for seed in seeds:
        plain, fused = copy.deepcopy(model), copy.deepcopy(model)
        head.install(fused)
        try:
            expected = run(plain, seed)
        except (RuntimeError, IndexError):  # torch refuses the program
            continue
        torch.testing.assert_close(run(fused, seed), expected, rtol=1e-8, atol=1e-8, msg=f"seed {seed}")
        compared += 1
    assert compared > len(seeds) / 3
