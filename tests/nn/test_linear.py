"""The linear layer behaves as torch's towards the code round it."""

import pytest
import torch
from support.layers import on_processor
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from stepfuse.backends.llvm import jit
from stepfuse.bridge.tensors import private, products
from stepfuse.nn.layers.linear import linear

DETECT = products.processor.__wrapped__


@pytest.fixture(autouse=True, params=["avx2", "zen5"])
def _processor(request):
    with on_processor(request.param):
        yield


def arguments(*leading, dtype=torch.float32):
    return [(torch.randn(shape) / 4).to(dtype).requires_grad_() for shape in ((*leading, 256), (256, 256))]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("leading", [(256,), (4, 64)])
def test_a_hook_on_the_result_survives_an_in_place_operator(leading, dtype):
    tensors = arguments(*leading, dtype=dtype)
    found, expected = linear(*tensors), functional.linear(*tensors)
    assert found.grad_fn.name() == "_LinearBackward" and found.stride() == expected.stride()
    for result in (found, expected):
        result.register_hook(torch.neg)
        result.mul_(2)
    assert_close(*(torch.autograd.grad(y.sum(), tensors) for y in (found, expected)), rtol=1e-2, atol=1e-3)


def test_second_derivatives():
    def curvature(function):
        grads = torch.autograd.grad(function(*tensors).square().mean(), tensors, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), tensors)

    tensors = arguments(4, 64)
    assert_close(curvature(linear), curvature(functional.linear))


def test_a_flop_counter_sees_every_product_in_either_pass():
    tensors = arguments(256)
    earlier = linear(*tensors)
    with FlopCounterMode(display=False) as counter:
        (linear(*tensors) + earlier).sum().backward()
    assert counter.get_total_flops() == 5 * 2 * 256**3


@pytest.mark.parametrize("answer", [False, True])
def test_on_arm_torch_is_asked_about_bfloat16(answer, monkeypatch):
    monkeypatch.setattr(jit, "host", lambda: jit.Target("aarch64-unknown-linux-gnu", "generic", "+neon"))
    monkeypatch.setattr(private, "onednn_has_bfloat16", lambda: answer)
    assert DETECT().native_bfloat16 is answer
