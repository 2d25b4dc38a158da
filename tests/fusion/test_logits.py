"""Logits that are computed only when they are read, whatever a model or its user does with them."""

import copy
import io
import weakref

import pytest
import torch
from support.layers import has_fused_head
from support.models import WORDS, Plain, assert_alike, batch, gradients, outcome, tiny, twins
from torch.nn import functional
from torch.testing import assert_close

import stepfuse as sf

CLASS_WEIGHTS = torch.linspace(0.5, 2, WORDS)


def loss(logits, labels, **options):
    return functional.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1), **options)


def masked(z, y):
    z[..., 2] = -1e4
    return loss(z, y)


def changed_after_a_view(z, y):
    flat = z.view(-1, WORDS)
    z.mul_(2)
    return loss(flat, y)


def changed_through_a_view(z, y):
    z[:, :4].mul_(2)
    return loss(z, y)


def changed_through_a_cast(z, y):
    z.float().mul_(2)
    return loss(z, y)


FUSED = {
    "plain": loss,
    "shifted": lambda z, y: loss(z[..., :-1, :].contiguous(), y[:, 1:]),
    "last token": lambda z, y: loss(z[:, -1], y[:, -1]),
    "scaled and capped": lambda z, y: loss(2 * torch.tanh(z.float() / 0.3) * 1.5, y),
    "negated": lambda z, y: loss(z * -2, y),
    "options": lambda z, y: loss(z, y, weight=CLASS_WEIGHTS, label_smoothing=0.2, reduction="sum"),
    "uneven": lambda z, y: loss(z, y, reduction="none") @ torch.linspace(-1, 2, y.numel()),
    "twice": lambda z, y: loss(z, y) + 3 * loss(z[:, 1:], y[:, :-1]),
    "z-loss": lambda z, y: loss(z, y) + z.logsumexp(-1).square().mean(),
    "all ignored": lambda z, y: loss(z, torch.full_like(y, -100), reduction="sum") + loss(z, y),
}
UNFUSED = {
    "fewer words": lambda z, y: loss(z[..., :-1], y.clamp(max=WORDS - 2)),
    "later words": lambda z, y: loss(z[..., 1:], y.clamp(max=WORDS - 2)),
    "classes second": lambda z, y: functional.cross_entropy(z.transpose(1, 2), y),
    "probabilities": lambda z, y: functional.cross_entropy(z[0], CLASS_WEIGHTS.softmax(0).expand(12, -1)),
    "capped twice": lambda z, y: loss((z * 3).tanh().tanh(), y),
    "rounded": lambda z, y: loss(z.half().float(), y),
    "picked": lambda z, y: loss(z[y > 0], y[y > 0]),
    "masked": masked,
    "changed after a view": changed_after_a_view,
    "changed through a view": changed_through_a_view,
    "changed through a cast": changed_through_a_cast,
}


@pytest.mark.parametrize("name", [*FUSED, *UNFUSED])
def test_any_way_to_a_loss(name):
    fused, plain = twins(Plain({**FUSED, **UNFUSED}[name]))
    assert has_fused_head(fused(**batch())) == (name in FUSED)
    tolerance = 1e-3 if name == "rounded" else 2e-5
    assert_alike(*(outcome(model, loss_of=lambda value: value) for model in (fused, plain)), tolerance)


def test_logits_that_leave_without_a_loss_are_an_ordinary_tensor():
    assert type(twins(Plain())[0](**batch())) is torch.Tensor


def reloaded(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()))


READERS = {
    "argmax": lambda z: z.argmax(-1),
    "numpy": lambda z: z.detach().cpu().numpy(),
    "list": lambda z: z[0, 0].tolist(),
    "cat": lambda z: torch.cat([z, z]),
    "keyword": lambda z: torch.add(torch.ones(1), other=z),
    "iterated": lambda z: list(z)[1],
    "data": lambda z: z.data,
    "saved": reloaded,
    "copied": lambda z: copy.deepcopy(z.detach()),
    "layout": lambda z: (z.shape, z.stride(), z.is_contiguous(), z.requires_grad),
    "repr": lambda z: "tensor([[[" in repr(z),
}


@pytest.mark.parametrize("name", READERS)
def test_logits_read_after_the_step_are_those_of_the_forward_pass(name):
    found = []
    for model in twins(Plain(lambda z, y: (loss(z, y), z))):
        value, logits = model(**batch())
        value.backward()
        sf.optim.SGD(model.parameters(), lr=1.0).step()
        found.append(READERS[name](logits))
    assert_close(*found, rtol=1e-5, atol=1e-5)


def test_stepping_in_backward():
    found = []
    for model in twins(Plain(lambda z, y: (loss(z, y), z))):
        optimizer = sf.optim.SGD(model.parameters(), lr=1.0, in_backward=True)
        value, logits = model(**batch())
        value.backward()
        optimizer.step()
        found.append({"logits": logits, **model.state_dict()})
    assert_alike(*found)


def test_a_second_loss_on_the_logits_adds_its_gradient():
    fused, plain = twins(tiny("llama"))

    def both(output):
        return 3 * output.loss + output.logits.square().mean() + loss(output.logits, batch(1)["labels"])

    assert_alike(outcome(fused, loss_of=both), outcome(plain, loss_of=both))


def test_two_backward_passes_and_second_derivatives():
    found = []
    for model in twins(Plain(loss)):
        value = model(**batch())
        value.backward(retain_graph=True)
        (2 * value).backward(retain_graph=True)
        first = torch.autograd.grad(value, list(model.parameters()), create_graph=True)
        sum(grad.square().sum() for grad in first).backward()
        found.append(gradients(model))
    assert_alike(*found)


def test_a_custom_function_takes_the_logits():
    class Doubled(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    models = twins(Plain(lambda z, y: loss(Doubled.apply(z), y)))
    assert_alike(*(outcome(model, loss_of=lambda value: value) for model in models))


@pytest.mark.parametrize("alias", [torch.Tensor.detach, lambda weight: weight.data])
def test_logits_that_can_no_longer_be_computed_raise(alias):
    model = twins(Plain(lambda z, y: (loss(z, y), z)))[0]
    logits = model(**batch())[1]
    alias(model.head.weight).add_(1)
    with pytest.raises(RuntimeError, match="changed in place"):
        logits.sum()


@pytest.mark.parametrize("inside", [False, True])
def test_the_logits_gradient_is_right_or_refused(inside):
    def finish(z, y):
        if inside:
            z.retain_grad()
        return loss(z, y), z

    outputs = [model(**batch()) for model in twins(Plain(finish))]
    if not inside:
        with pytest.raises(RuntimeError, match="forward hook"):
            outputs[0][1].retain_grad()
        return
    sum(value for value, _ in outputs).backward()
    assert_close(outputs[0][1].grad, outputs[1][1].grad)


def test_dropping_the_output_frees_it_at_once():
    output = twins(tiny("gpt2"))[0](**batch())
    value, pending = output.loss, weakref.ref(output.logits.pending)
    del output
    assert pending() is None and has_fused_head(value)
