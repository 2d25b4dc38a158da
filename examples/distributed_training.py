"""Trains one small network on several processes, in any of four ways.

    torchrun --standalone --nproc-per-node 2 examples/distributed_training.py --mode adasum
    torchrun --standalone --nproc-per-node 3 examples/distributed_training.py --mode fsdp --checkpoint run
    torchrun --standalone --nproc-per-node 2 examples/distributed_training.py --mode fsdp --checkpoint run \\
        --steps 120

The last command resumes the one before it, on fewer processes. Without torchrun, the world is one process.
"""

import argparse
import os
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import stepfuse as sf

BATCH = 120  # over all ranks
OPTIONS = {"lr": 3e-3, "max_grad_norm": 1.0, "skip_nonfinite": True}


def distribute(model, mode):
    """The model and its optimizer."""
    if mode == "adasum":  # it takes DDP's place
        return model, sf.distributed.AdaSum(sf.optim.AdamW(model.parameters(), **OPTIONS))
    model = fully_shard(model) if mode == "fsdp" else nn.parallel.DistributedDataParallel(model)
    if mode == "zero":  # each rank has some of the parameters, so the norm must cross ranks
        world = torch.distributed.group.WORLD
        return model, ZeroRedundancyOptimizer(model.parameters(), sf.optim.AdamW, norm_group=world, **OPTIONS)
    return model, sf.optim.AdamW(model.parameters(), **OPTIONS)


def save(model, optimizer, folder):
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)


def resume(model, optimizer, root):
    """Loads the last checkpoint that was written to its end, and returns its step."""
    step = max((int(path.parent.name) for path in root.glob("*/.metadata")), default=0)
    if step:
        weights, state = get_state_dict(model, optimizer)
        loaded = {"model": weights, "optimizer": state}
        dcp.load(loaded, checkpoint_id=root / str(step))
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    return step


def batch(step, device):
    """This rank's part of a step's batch, which is the same at any world size."""
    inputs = torch.randn(BATCH, 8, generator=torch.Generator().manual_seed(step))
    inputs = inputs.tensor_split(sf.distributed.get_world_size())[sf.distributed.get_rank()].to(device)
    return inputs, inputs[:, :4].sin() * inputs[:, 4:]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mode", choices=["ddp", "zero", "fsdp", "adasum"], default="ddp")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--checkpoint", type=Path, help="a folder to save in, and to resume from")
    options = parser.parse_args()
    if options.checkpoint and options.mode not in ("ddp", "fsdp"):
        parser.error(
            f"--checkpoint is for ddp and fsdp; docs/distributed.md says how {options.mode} is saved"
        )

    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    sf.distributed.init_process_group(timeout=timedelta(minutes=2))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 4))
    model, optimizer = distribute(model.to(device), options.mode)
    done = resume(model, optimizer, options.checkpoint) if options.checkpoint else 0

    for step in range(done + 1, options.steps + 1):
        inputs, targets = batch(step, device)
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 20 == 0:
            torch.distributed.all_reduce(total := loss.detach())
            if sf.distributed.get_rank() == 0:
                print(f"step {step}: loss {total / sf.distributed.get_world_size():.4f}")
            if options.checkpoint:
                save(model, optimizer, options.checkpoint / str(step))
    sf.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
