"""Gradients taken in backward, and state on disk, with the model on a GPU."""

import pytest
import torch
from support import gpu
from support.optimizers import assert_same, snapshot
from torch import nn

import stepfuse as sf

pytestmark = pytest.mark.gpu


def trained(**keywords):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(1600, 1600) for _ in range(6))).to("cuda", torch.bfloat16)
    optimizer = sf.optim.AdamW(model.parameters(), master_weights=True, max_tensor_norm=0.01, **keywords)
    for _ in range(3):
        with optimizer.accumulating():
            model(torch.randn(4, 1600).to("cuda", torch.bfloat16)).square().sum().backward()
        torch.cuda._sleep(50_000_000)  # so that the host runs ahead
        model(torch.randn(4, 1600).to("cuda", torch.bfloat16)).square().sum().backward()
        assert all(
            (type(param.grad) is not torch.Tensor) == optimizer.in_backward for param in model.parameters()
        )
        optimizer.step()
        optimizer.zero_grad()
    return snapshot(optimizer)


@pytest.mark.parametrize(
    "keywords", [{}, {"state_dtype": "int4"}, {"offload": "cpu"}, {"offload": "disk"}], ids=str
)
def test_in_backward_gives_the_ordinary_steps_bits(keywords, tmp_path):
    if keywords.get("offload") == "disk":
        keywords = {**keywords, "offload_dir": tmp_path}
    assert_same(trained(in_backward=True, **keywords), trained(**keywords))


def test_held_gradients_are_clipped_together():
    found, expected = (trained(in_backward=flag, offload="cpu", max_grad_norm=0.02) for flag in (True, False))
    torch.testing.assert_close(found, expected)


def test_skips_are_counted_and_named():
    def stepped(*values):
        params = [torch.ones(3, device="cuda") for _ in range(2)]
        optimizer = sf.optim.AdamW(params, skip_nonfinite=True, state_dtype="int4")
        for value in values:
            params[0].grad, params[1].grad = torch.ones_like(params[0]), torch.full_like(params[1], value)
            optimizer.step()
        return optimizer

    optimizer = stepped(torch.nan, 1.0, torch.inf)
    assert (optimizer.skipped_steps, optimizer.nonfinite) == (2, [1])
    gpu.assert_identical(gpu.snapshot(optimizer), gpu.snapshot(stepped(1.0)))


@pytest.mark.parametrize("keywords", [{"grad_dtype": "int8"}, {"in_backward": True}], ids=str)
def test_taken_gradients_replay_in_a_graph(keywords):
    def run(graphed):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 136), nn.Linear(136, 70)).cuda()
        optimizer, data = sf.optim.AdamW(model.parameters(), **keywords), torch.randn(8, 64).cuda()

        def iteration():
            model(data).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        torch.cuda.synchronize()
        with torch.cuda.stream(side := torch.cuda.Stream()):
            iteration()
            if graphed:
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
                    iteration()
            for _ in range(2):
                graph.replay() if graphed else iteration()
            return gpu.snapshot(optimizer)

    gpu.assert_identical(run(graphed=True), run(graphed=False))
