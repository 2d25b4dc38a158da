"""`in_backward=True` is exact under FSDP2, and refused under DDP."""

import pytest
import torch
import torch.distributed as dist
from support import processes
from support.sharding import drawn, mesh, snapshot
from torch import nn
from torch.distributed.fsdp import fully_shard

import stepfuse as sf


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(70, 9, bias=False), nn.Tanh(), nn.Linear(9, 5, bias=False))


def loss(model, seed):
    return model(drawn([(4, 70)], torch.float32, 10 * seed + dist.get_rank())[0]).square().mean()


def sharded(name, in_backward):
    model = network()
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh())
    optimizer = getattr(sf.optim, name)(model.parameters(), max_tensor_norm=0.1, in_backward=in_backward)
    for step in range(3):
        with optimizer.accumulating():
            loss(model, 5 + step).backward()
        loss(model, step).backward()
        assert all((param.grad is None) == in_backward for param in model.parameters())
        optimizer.step()
        optimizer.zero_grad()
    return snapshot(list(model.parameters()), optimizer)


@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "Muon"])
def test_fsdp2_gives_the_ordinary_steps_bits(name):
    found, expected = (processes.run(2, sharded, name, flag)[0] for flag in (True, False))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def replicated(offload):
    model = network()
    optimizer = sf.optim.AdamW(model.parameters(), in_backward=True, offload=offload)
    wrapped = nn.parallel.DistributedDataParallel(model)
    with pytest.raises(RuntimeError, match="under DDP"):
        loss(wrapped, 0).backward()
    assert not optimizer.state
    torch.testing.assert_close(model.state_dict(), network().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("offload", [None, "cpu"])
def test_ddp_is_refused_before_any_weight_changes(offload):
    processes.run(2, replicated, offload)
