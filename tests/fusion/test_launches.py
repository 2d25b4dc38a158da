"""Blocks on the GPU's back end, in Triton's interpreter: their results, and how many kernels they launch."""

from unittest import mock

import pytest
import torch
from support.blocks import Habit, both_ways, sample
from support.models import assert_alike, gradients, tiny, twins
from torch.nn import functional

pytest.importorskip("triton")

from stepfuse.backends.triton import direct, job

COUNTED = []  # prepared launches outlive a test, and go on counting here


@pytest.fixture
def launches(monkeypatch):
    """Counts direct launches. Any other kind needs a table from the host, so no CUDA graph could hold it."""
    monkeypatch.setenv("STEPFUSE_BACKEND", "triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    real = direct.launcher
    COUNTED.clear()

    def launcher(*args, **kwargs):
        launch = real(*args, **kwargs)
        return lambda *values, **options: (COUNTED.append(1), launch(*values, **options))[1]

    with mock.patch.object(direct, "launcher", launcher), mock.patch.object(job, "launcher", None):
        yield COUNTED


@pytest.mark.parametrize(
    ("kind", "count"), [("llama", 12), pytest.param("qwen3", 14, marks=pytest.mark.slow)]
)
def test_a_block_matches_in_few_launches(launches, kind, count):
    model = tiny(kind, num_hidden_layers=1).model
    x = torch.randn(2, 6, 32)
    angles, found = model.rotary_emb(x, torch.arange(6)[None]), []
    for block in twins(model.layers[0]):
        input = x.clone().requires_grad_()
        output = block(input, position_embeddings=angles)
        output.square().sum().backward()
        found.append({"output": output.detach(), "input": input.grad, **gradients(block)})
    assert_alike(*found)
    assert len(launches) == count


def test_dropout_and_modulation_need_nothing_from_the_host(launches):
    def function(m, x):
        hidden = functional.layer_norm(x + functional.dropout(x, 1e-9), [16]) * (1 + m.first(x[:, :1]))
        return m.second(hidden + m.bias)

    assert_alike(*(both_ways(model, sample()) for model in twins(Habit(function))))
    assert len(launches) == 4
