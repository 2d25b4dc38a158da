"""Small modules made of a function, and ways to compare them fused and unfused."""

import contextlib
import copy
from unittest import mock

import torch
from torch import nn

import stepfuse as sf
from stepfuse.nn.fusion import block, operators
from support.layers import nodes
from support.models import assert_alike, gradients

WIDTH = 16


@contextlib.contextmanager
def captured():
    """Blocks are captured, and their regions fused, however small they are."""
    with mock.patch.object(block, "_FEWEST", 0), mock.patch.object(operators, "_SHORTEST_ROW", 0):
        yield


def regions(tensor):
    """How many regions lie behind a tensor."""
    return nodes(tensor).count("FusedBackward")


class Habit(nn.Module):
    """It computes whatever it is told to, with a few parameters and layers to choose from."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.weight, self.bias = nn.Parameter(torch.randn(WIDTH)), nn.Parameter(torch.randn(WIDTH))
        self.first, self.second, self.act = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.SiLU()
        self.register_buffer("shift", torch.randn(WIDTH))
        self.eps, self.function = 0.3, function

    def forward(self, x):
        return self.function(self, x)


def sample(rows=5, dtype=torch.float32):
    return torch.randn(3, rows, WIDTH, generator=torch.Generator().manual_seed(rows)).to(dtype)


def both_ways(model, x):
    """The output and the gradients of one pass."""
    model.zero_grad()
    x = x.clone().requires_grad_()
    y = model(x)
    y.backward(torch.linspace(-1, 2, y.numel(), dtype=y.dtype).view(y.shape))
    return {"output": y.detach(), "input": x.grad, **gradients(model)}


def checked(function):
    """A fused module for the function and its report, once it has given the unfused module's results."""
    plain = Habit(function)
    fused = copy.deepcopy(plain)
    report = sf.nn.fuse(fused)
    assert_alike(both_ways(fused, sample()), both_ways(plain, sample()))
    return fused, report
