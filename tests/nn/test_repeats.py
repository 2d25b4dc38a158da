"""A small call that is like the last one takes a short way, which must notice every difference."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import stepfuse as sf


def formula(x, y, gain=2.0, offset=0.5):
    return x * y * gain + offset if gain > 0 else x - y


def changed(how):
    x, y = torch.randn(2, 6, 6).unbind()
    x, y = x.clone().requires_grad_(), y.clone()
    return {
        "values": ((x, y), {}),
        "shape": ((x, y[0]), {}),
        "strides": ((x.T, y), {}),
        "dtype": ((x, y.double()), {}),
        "negative bit": ((x, torch._neg_view(y)), {}),
        "a number for a tensor": ((x, 3.0), {}),
        "number": ((x, y, 3.0), {}),
        "branch": ((x, y, -3.0), {}),
        "keyword": ((x, y), {"gain": 3.0}),
        "other keyword": ((x, y), {"offset": 3.0}),
    }[how]


KINDS = ["values", "shape", "strides", "dtype", "negative bit", "a number for a tensor"]
KINDS += ["number", "branch", "keyword", "other keyword"]


@pytest.mark.parametrize("before", ["values", "number", "keyword"])
def test_each_difference_is_noticed(before):
    fused = sf.nn.pointwise(formula)
    for how in KINDS:
        for args, kwargs in map(changed, [before, before, how, how]):
            found, expected = fused(*args, **kwargs), formula(*args, **kwargs)
            assert_close(found, expected)
            assert_close(*(torch.autograd.grad(value.square().sum(), args[0]) for value in (found, expected)))


def test_threads_keep_their_own_tensors_and_numbers():
    fused = sf.nn.pointwise(formula)

    def work(gain):
        x = torch.full((1024,), gain)
        return sum(bool(fused(x, x, gain).eq(gain**3 + 0.5).all()) for _ in range(300))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, (1.0, 2.0, 3.0))) == [300] * 3
