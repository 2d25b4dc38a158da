"""Trains the byte transformer with each storage option, plots the losses, and prints the final ones.

    python scripts/plot_storage.py

It exits with an error if masters, stochastic rounding or int8 state ends more than 2% from float32.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from tqdm import tqdm

from stepfuse import optim
from stepfuse.cli.arguments import positive_int
from stepfuse.cli.demo.data import batches, load_text
from stepfuse.cli.demo.model import ByteTransformer
from stepfuse.cli.demo.training import evaluate, train

TOLERANCE = 0.02
# Lower than the demo's. At that rate updates are so large that even plain bfloat16 keeps up.
LEARNING_RATE = 3e-4


class Option(NamedTuple):
    dtype: torch.dtype
    optimizer: type[torch.optim.Optimizer]
    keywords: dict[str, Any]
    has_target: bool = False


MASTERS = {"master_weights": True}
OPTIONS = {
    "float32": Option(torch.float32, optim.AdamW, {}),
    "torch, plain bfloat16": Option(torch.bfloat16, torch.optim.AdamW, {}),
    "masters": Option(torch.bfloat16, optim.AdamW, MASTERS, True),
    "stochastic rounding": Option(torch.bfloat16, optim.AdamW, {"stochastic_rounding": True}, True),
    "masters, bfloat16 state": Option(
        torch.bfloat16, optim.AdamW, {**MASTERS, "state_dtype": torch.bfloat16}
    ),
    "masters, int8 state": Option(torch.bfloat16, optim.AdamW, {**MASTERS, "state_dtype": torch.int8}, True),
}


def run(name: str, text: torch.Tensor, steps: int, rate: float) -> tuple[list[float], float]:
    """The training losses, and the final loss on the last twentieth of the text, which is held out."""
    option, split = OPTIONS[name], len(text) * 19 // 20
    model = ByteTransformer().to(option.dtype)
    optimizer = option.optimizer(model.parameters(), lr=rate, **option.keywords)
    history = tqdm(train(model, optimizer, batches(text[:split]), steps), name, steps, leave=False)
    return [step.loss for step in history], evaluate(model, batches(text[split:], seed=1), 50)


def plot(curves: dict[str, list[float]], path: Path) -> None:
    steps = len(curves["float32"])
    window = max(1, steps // 16)
    smooth = {name: np.convolve(curve, np.ones(window) / window, "valid") for name, curve in curves.items()}
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, curve in smooth.items():
        style = {"color": "black", "linestyle": "--", "zorder": 3} if name == "float32" else {}
        left.plot(range(window, steps + 1), curve, label=name, linewidth=1.3, **style)
        right.plot(range(window, steps + 1), 100 * (curve / smooth["float32"] - 1), linewidth=1.3, **style)
    left.set(xlabel="step", ylabel="nats per byte", title=f"Training loss (mean of {window} steps)")
    right.set(xlabel="step", ylabel="%", title="Difference from float32")
    left.legend(frameon=False)
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=positive_int, default=500)
    parser.add_argument("--lr", type=float, default=LEARNING_RATE)
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "docs/figures/storage.png")
    arguments = parser.parse_args()

    text = load_text()
    results = {name: run(name, text, arguments.steps, arguments.lr) for name in OPTIONS}
    plot({name: curve for name, (curve, _) in results.items()}, arguments.output)

    missed = []
    print("| storage | final held-out loss | against float32 |\n|---|---|---|")
    for name, (_, loss) in results.items():
        change = loss / results["float32"][1] - 1
        print(f"| {name} | {loss:.4f} | {change:+.2%} |")
        if OPTIONS[name].has_target and not abs(change) <= TOLERANCE:
            missed.append(name)
    if missed:
        raise SystemExit(f"Not within {TOLERANCE:.0%} of float32: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
