"""Logits that are computed only when they are read, whatever a model or its user does with them."""

import copy
import io
import weakref

import pytest
import torch
from support.layers import has_fused_head
from support.models import Plain, assert_alike, batch, gradients, outcome, tiny, twins
from torch.nn import functional
from torch.testing import assert_close

import stepfuse as sf

pytestmark = pytest.mark.filterwarnings("ignore:The fused head computes all its logits")


def loss(logits, labels, **options):
    return functional.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1), **options)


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
    "formatted": lambda z: float(f"{z[0, 0, 0]:.2f}"),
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
def test_the_logits_gradient_may_be_asked_for_at_any_time(inside):
    def finish(z, y):
        if inside:
            z.retain_grad()
        return loss(z[:, 1:] / 2, y[:, 1:]) + z.logsumexp(-1).square().mean() + z.square().mean(), z

    found = []
    for model in twins(Plain(finish)):
        value, logits = model(**batch())
        asked = torch.autograd.grad(value, logits, retain_graph=True)[0]
        logits.register_hook(torch.neg)
        logits.retain_grad()
        value.backward()
        found.append({"asked": asked, "kept": logits.grad, **gradients(model)})
    assert_alike(*found)


def test_backward_into_the_logits_alone():
    found = []
    for model in twins(Plain(lambda z, y: (loss(z, y), z))):
        value, logits = model(**batch())
        value.backward(inputs=[logits])
        found.append(logits.grad)
    assert_close(*found)


def test_a_late_second_derivative_for_the_logits_is_refused():
    value, logits = twins(Plain(lambda z, y: (loss(z, y), z)))[0](**batch())
    with pytest.raises(RuntimeError, match="retain_grad"):
        torch.autograd.grad(value, logits, create_graph=True)


def test_foreign_memory_is_refused_or_right():
    fused, plain = (model(**batch()) for model in twins(Plain()))
    with pytest.raises(RuntimeError):
        torch.empty(0).data = fused
    with pytest.raises(RuntimeError, match="without an underscore"):
        fused[None].squeeze_(0)
    assert_close(torch.from_dlpack(fused.detach()), plain.detach())


def test_dropping_the_output_frees_it_at_once():
    output = twins(tiny("gpt2"))[0](**batch())
    value, memory = output.loss, weakref.ref(output.logits.memory)
    del output
    assert memory() is None and has_fused_head(value)
