"""Trains the byte transformer with averaged gradients and with AdaSum, plots the losses, and prints the last.

    torchrun --standalone --nproc-per-node 4 scripts/plot_adasum.py

Every run has the same initial weights, batches, optimizer and schedule. Each rank draws its own batches.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from tqdm import tqdm

import stepfuse as sf
from stepfuse.cli.arguments import positive_int
from stepfuse.cli.demo.data import batches, load_text
from stepfuse.cli.demo.model import ByteTransformer
from stepfuse.cli.demo.training import LEARNING_RATE, evaluate, train

MODES = {"averaging (DDP)": None, "AdaSum, grad": "grad", "AdaSum, delta": "delta"}
SMOOTHING = 5  # steps


def run(name: str, text: torch.Tensor, steps: int, rate: float) -> tuple[np.ndarray, float]:
    """The training loss of each step and the final held-out loss, both averaged over the ranks."""
    rank, cut = dist.get_rank(), len(text) * 9 // 10
    model = ByteTransformer()
    optimizer = sf.optim.AdamW(model.parameters(), lr=rate)
    if MODES[name] is None:
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        optimizer = sf.distributed.AdaSum(optimizer, MODES[name])
    progress = train(model, optimizer, batches(text[:cut], seed=rank), steps)
    losses = [step.loss for step in tqdm(progress, name, steps, disable=True if rank else None)]
    totals = torch.tensor([*losses, evaluate(model, batches(text[cut:], seed=rank))])
    dist.all_reduce(totals)
    means = totals.numpy() / dist.get_world_size()
    return means[:-1], float(means[-1])


def plot(curves: dict[str, np.ndarray], rate: float, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, losses in curves.items():
        window = min(SMOOTHING, len(losses))
        smooth = np.convolve(losses, np.full(window, 1 / window), "valid")
        axes.plot(range(window, len(losses) + 1), smooth, label=name)
    axes.set_title(f"The byte transformer on {dist.get_world_size()} ranks: AdamW, peak rate {rate:g}")
    axes.set(xlabel="step", ylabel=f"training loss, nats per byte (mean of {SMOOTHING} steps)")
    axes.grid(alpha=0.3)
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=positive_int, default=120)
    parser.add_argument("--lr", type=float, default=LEARNING_RATE)
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "docs/figures/adasum.png")
    arguments = parser.parse_args()

    sf.distributed.init_process_group()
    text = load_text()
    results = {name: run(name, text, arguments.steps, arguments.lr) for name in MODES}
    if dist.get_rank() == 0:
        plot({name: curve for name, (curve, _) in results.items()}, arguments.lr, arguments.output)
        print("| ranks combine by | final held-out loss |\n|---|---|")
        for name, (_, loss) in results.items():
            print(f"| {name} | {loss:.3f} |")
    sf.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
