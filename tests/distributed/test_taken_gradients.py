"""Taken gradients under FSDP2 and DDP: replicas stay equal, or the first step is refused."""

import contextlib
import math
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from support import processes
from support.sharding import drawn, mesh, snapshot
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import stepfuse as sf
from stepfuse.bridge.tensors import shards
from stepfuse.bridge.tensors.stand_in import gradients_of

CODED, HELD, SPENT = {"grad_dtype": "int8"}, {"in_backward": True, "offload": "cpu"}, {"in_backward": True}


def network():
    torch.manual_seed(0)  # two ranks hold 17 and 16 of the first weight's rows, and 1 and 0 of the last's
    return nn.Sequential(nn.Linear(70, 33, bias=False), nn.Tanh(), nn.Linear(33, 1, bias=False))


def loss(model, seed):
    return model(drawn([(4, 70)], torch.float32, 10 * seed + dist.get_rank())[0]).square().mean()


def sharded(name, keywords, limit, options):
    model = network()
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh())
    optimizer, norms = getattr(sf.optim, name)(model.parameters(), **keywords, **options), []
    for step in range(3):
        with optimizer.accumulating():
            loss(model, 5 + step).backward()
        loss(model, step).backward()
        assert not keywords or all(
            own.plain is None for own in gradients_of(p.grad for p in model.parameters())
        )
        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), limit).full_tensor()))
        if dist.get_rank() == 0 and "in_backward" not in keywords:  # as a log might
            model[0].weight.grad.to_local().flatten()
        optimizer.step()
        if "in_backward" in keywords:
            assert float(optimizer.grad_norm) == pytest.approx(norms[-1], rel=1e-5)
        optimizer.zero_grad(set_to_none=step == 0)
    return snapshot(list(model.parameters()), optimizer), norms, model[0].weight.full_tensor().detach()


@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "Muon"])
def test_in_backward_under_fsdp2_gives_the_ordinary_steps_bits(name):
    found, expected = (
        processes.run(2, sharded, name, own, math.inf, {"max_tensor_norm": 0.1})[0] for own in (SPENT, {})
    )
    torch.testing.assert_close(found[0], expected[0], rtol=0, atol=0)
    assert found[1] == pytest.approx(expected[1], rel=1e-5)


@pytest.mark.parametrize(
    ("name", "options"),
    [("LAMB", {"eps": 0.1, "state_dtype": "int8", "max_grad_norm": 0.05}), ("Adafactor", {})],
)
def test_codes_under_fsdp2(name, options):
    found, expected = (processes.run(2, sharded, name, own, 0.1, options)[0] for own in (CODED, {}))
    assert found[1] == pytest.approx(expected[1], rel=0.01)
    assert (found[2] - expected[2]).norm() < 0.05 * (expected[2] - network()[0].weight).norm()


def test_a_hook_waits_for_fsdp2s_copy_to_the_host(monkeypatch):
    part, waits = torch.zeros(3), []
    grad = SimpleNamespace(device_mesh=SimpleNamespace(device_type="cuda"), placements=(), _local_tensor=part)
    stream = SimpleNamespace(synchronize=lambda: waits.append(1))
    monkeypatch.setattr(shards, "is_distributed", lambda tensor: True)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda: stream)
    assert shards.arrived(grad, grad) is part and waits


class Branching(nn.Module):
    def __init__(self, branches):
        super().__init__()
        self.common, self.rare, self.branches = network(), nn.Linear(70, 70), branches

    def forward(self, x):
        return self.common(x if self.branches and dist.get_rank() == 1 else self.rare(x))


def replicated(keywords, options):
    model = Branching(options.get("find_unused_parameters"))
    start = nn.utils.parameters_to_vector(model.parameters()).detach()
    wrapped = model if options.get("by hand") else DistributedDataParallel(model, **options)
    optimizer = sf.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, **keywords)
    for step in range(3):
        with contextlib.nullcontext() if {"by hand", "static_graph"} & {*options} else wrapped.no_sync():
            loss(wrapped, 5 + step).backward()
        loss(wrapped, step).backward()
        if wrapped is model:
            for work in [dist.all_reduce(param.grad.data, async_op=True) for param in model.parameters()]:
                work.wait()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad(set_to_none=step == 0)
    return nn.utils.parameters_to_vector(model.parameters()).detach() - start


WAYS = [
    {},
    {"gradient_as_bucket_view": True},
    {"find_unused_parameters": True},
    {"find_unused_parameters": True, "gradient_as_bucket_view": True},
    {"static_graph": True},
]


@pytest.mark.parametrize("options", [*WAYS, {"by hand": True}], ids=str)
def test_replicas_stay_equal(options):
    expected = processes.run(2, replicated, {}, options)[0]
    for keywords, tolerance in ((CODED, 0.02), (HELD, 0)):
        first, second = processes.run(2, replicated, keywords, options)
        assert torch.equal(first, second)
        assert (first - expected).norm() <= tolerance * expected.norm()


def reduced_in_hooks(keywords):
    model, works = network(), []

    def reduce(param):
        works.append(dist.all_reduce(param.grad, async_op=True))

    model[0].weight.register_post_accumulate_grad_hook(reduce)
    optimizer = sf.optim.SGD(model.parameters(), lr=0.1, **keywords)
    model[2].weight.register_post_accumulate_grad_hook(reduce)
    for step in range(3):
        loss(model, step).backward()
        while works:
            works.pop().wait()
        optimizer.step()
        optimizer.zero_grad(set_to_none=step == 0)
    return model.state_dict()


@pytest.mark.parametrize("keywords", [CODED, HELD], ids=list)
def test_a_reduction_that_a_hook_starts_is_not_lost(keywords):
    found, expected = (processes.run(2, reduced_in_hooks, own) for own in (keywords, {}))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def refused(options):
    model = network()
    optimizer = sf.optim.AdamW(model.parameters(), **SPENT)
    wrapped = DistributedDataParallel(model, **options or {})
    with pytest.raises(RuntimeError, match=r"DDP.*grad_dtype"):
        if options is None:
            with wrapped.no_sync():
                loss(wrapped, 1).backward()
        loss(wrapped, 0).backward()
    assert not optimizer.state
    torch.testing.assert_close(model.state_dict(), network().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("options", [*WAYS, None], ids=str)
def test_in_backward_alone_is_refused_under_ddp_before_any_weight_changes(options):
    processes.run(2, refused, options)
