"""Times AdaSum against a plain all-reduce of the same model. The target is at most 2 times.

    torchrun --standalone --nproc-per-node 2 scripts/bench_adasum.py

The contenders take turns, and each time is the slowest rank's. There are two baselines: one all-reduce of a
vector that is flat already, and the same with the copies from and into `.grad` that averaging a model takes.
AdaSum's time is that of a whole step round an optimizer that does nothing, so it includes the check for
overflow and every copy.
"""

from __future__ import annotations

import argparse
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import stepfuse as sf
from stepfuse.cli.demo.model import Transformer

BASELINES = ("flat all-reduce", "all-reduce of .grad")


class Idle(torch.optim.Optimizer):
    """Leaves the weights alone. AdaSum's work does not depend on their values."""

    def step(self, closure: Any = None) -> None:
        pass


def contenders(params: list[torch.nn.Parameter]) -> dict[str, Callable[[], object]]:
    flat = torch.zeros(sum(param.numel() for param in params), device=params[0].device)

    def averaged() -> None:
        grads = [param.grad.view(-1) for param in params]
        dist.all_reduce(torch.cat(grads, out=flat))
        for grad, part in zip(grads, flat.split([len(grad) for grad in grads])):
            torch.div(part, dist.get_world_size(), out=grad)

    return {
        BASELINES[0]: lambda: dist.all_reduce(flat),
        BASELINES[1]: averaged,
        "AdaSum, grad": sf.distributed.AdaSum(Idle(params, {}), "grad").step,
        "AdaSum, delta": sf.distributed.AdaSum(Idle(params, {}), "delta").step,
    }


def seconds(run: Callable[[], object], device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    dist.barrier()
    start = time.perf_counter()
    run()
    wait()
    taken = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(taken, dist.ReduceOp.MAX)
    return float(taken)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--width", type=int, default=512, help="of the transformer")
    parser.add_argument("--depth", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    device = torch.device(options.device)
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    sf.distributed.init_process_group()
    if dist.get_world_size() < 2:
        parser.error("there is one process, so nothing to combine: start it with torchrun")

    params = list(Transformer(options.width, options.depth).to(device).parameters())
    torch.manual_seed(dist.get_rank())
    for param in params:
        param.grad = torch.randn_like(param)
    runs = contenders(params)
    rounds = [{name: seconds(run, device) for name, run in runs.items()} for _ in range(options.rounds + 2)]
    del rounds[:2]  # these compile and allocate
    if dist.get_rank() == 0:
        size = sum(param.nbytes for param in params) / 1e6
        print(f"{dist.get_world_size()} ranks on {device}, {len(params)} tensors, {size:.0f} MB\n")
        print(f"| exchange | median ms | × {BASELINES[0]} | × {BASELINES[1]} |\n|---|---|---|---|")
        for name in runs:
            median = statistics.median(times[name] for times in rounds)
            ratios = [statistics.median(times[name] / times[base] for times in rounds) for base in BASELINES]
            print(f"| {name} | {1e3 * median:.1f} | {ratios[0]:.2f} | {ratios[1]:.2f} |")
    sf.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
