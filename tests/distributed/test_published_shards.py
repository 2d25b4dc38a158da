"""Matrix rules and the published optimizers under FSDP2 and ZeRO, against one process."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import processes
from support.optimizers import ready
from support.sharding import drawn, mesh, whole
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import stepfuse as sf

OPTIONS = {
    "MuonAdamW": {"lr": 0.05},
    "SOAP": {"lr": 0.05, "precondition_frequency": 2, "eps": 1e-3},
    "CAME": {"lr": 0.05},
    "Prodigy": {"d0": 0.01},
    "AdamWScheduleFree": {"lr": 0.05, "warmup_steps": 4},
    "AdEMAMix": {"lr": 0.05, "t_alpha_beta3": 5},
}


class Network(nn.Module):
    """Over three ranks its shards are uneven or empty. Its gradients are its inputs, exactly."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(
            nn.Conv1d(2, 7, 3), nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 2), nn.Linear(2, 5)
        )

    def forward(self, step):
        grads = drawn([param.shape for param in self.parameters()], torch.float32, step)
        return sum((param * (grad * 16).round() / 16).sum() for param, grad in zip(self.parameters(), grads))


def build(name, seed, sharded):
    model = fully_shard(Network(seed), mesh=mesh()) if sharded else Network(seed)
    params = sf.optim.muon_groups(model) if name == "MuonAdamW" else model.parameters()
    return model, getattr(sf.optim, name)(params, **OPTIONS[name])


def advance(model, optimizer, steps):
    for step in steps:
        ready(optimizer)
        model(step).backward()
        optimizer.step()
        optimizer.zero_grad()
    if hasattr(optimizer, "eval"):
        optimizer.eval()
    return [whole(param) for param in model.parameters()]


def saved(name, folder, steps):
    advance(*(run := build(name, 0, True)), range(steps))
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(*run))), checkpoint_id=folder)
    return advance(*run, range(steps, 6))


def resumed(name, folder, steps):
    state = dict(zip(("model", "optimizer"), get_state_dict(*(run := build(name, 1, True)))))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(*run, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return advance(*run, range(steps, 6))


@pytest.mark.parametrize(("name", "steps"), [*((name, 3) for name in OPTIONS), ("SOAP", 1), ("Prodigy", 0)])
def test_fsdp2_matches_one_process_and_resumes_at_another_world_size(name, steps, tmp_path):
    expected = advance(*build(name, 0, False), range(6))
    torch.testing.assert_close(processes.run(3, saved, name, tmp_path, steps)[-1], expected)
    torch.testing.assert_close(processes.run(2, resumed, name, tmp_path, steps)[-1], expected)


def groups_behind_ddp():
    model = Network(0)
    groups = [sf.optim.muon_groups(each)[0] for each in (model, nn.parallel.DistributedDataParallel(model))]
    return [[tuple(param.shape) for param in group["params"]] for group in groups]


def test_muon_groups_sees_through_ddp():
    assert processes.run(2, groups_behind_ddp)[0] == [[(7, 2, 3), (7, 7), (7, 7), (2, 7)]] * 2


def prodigy_under_zero():
    """One rank has no gradient until the rate has grown."""
    ours = [nn.Parameter(weight) for weight in drawn([(5, 3), (4,)], torch.float32, 0)]
    theirs = copy.deepcopy(ours)
    zero = ZeroRedundancyOptimizer(ours, sf.optim.Prodigy, d0=0.01, norm_group=dist.group.WORLD)
    for params, optimizer in ((ours, zero), (theirs, sf.optim.Prodigy(theirs, d0=0.01))):
        for step in range(8):
            for param in params[: 1 + step // 5]:
                param.grad = param.detach().clone()
            optimizer.step()
        assert optimizer.param_groups[0]["d"] > 0.02
    torch.testing.assert_close(ours, theirs)


def test_prodigys_rate_reaches_a_rank_without_gradients():
    processes.run(2, prodigy_under_zero)
