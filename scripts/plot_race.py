"""Races optimizers to tuned AdamW's final held-out loss, and plots loss against seconds.

    python scripts/plot_race.py

Each optimizer gets the same search on the first seed: three rates a factor of 2 apart, and more until the
best has a worse one on either side. That rate then runs on three seeds. Steps are timed afterwards, taking
turns, so that a busy spell hits all alike. Finished runs are kept in a file, and are not repeated.
"""

from __future__ import annotations

import argparse
import functools
import json
import math
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from stepfuse import optim
from stepfuse.cli.arguments import positive_int
from stepfuse.cli.demo.data import batches, load_text
from stepfuse.cli.demo.model import ByteTransformer
from stepfuse.cli.demo.training import evaluate, loss_of, train

ROOT = Path(__file__).parents[1]
NAMES = ("AdamW", "MuonAdamW", "SOAP", "AdamWScheduleFree", "AdEMAMix", "CAME", "Prodigy")
SEEDS, EVALUATIONS, MOST_RATES = 3, 10, 7
PERIOD = 10  # steps in a timed sample, so that each holds one of SOAP's refreshes


@functools.cache
def texts() -> tuple[torch.Tensor, torch.Tensor]:
    """The training text, and its last twentieth, which is held out."""
    text = load_text()
    return text[: len(text) * 19 // 20], text[len(text) * 19 // 20 :]


def middle_rate(name: str) -> float:
    return 1.0 if name == "Prodigy" else 4e-3  # Prodigy's is a factor on its own estimate


def training(name: str, rate: float, seed: int, steps: int, batch: int) -> Iterator[tuple[Any, Any]]:
    """Takes a step each time it is advanced, and gives the model and the optimizer."""
    model = ByteTransformer(seed=seed)
    params = optim.muon_groups(model) if name == "MuonAdamW" else model.parameters()
    options = {"AdamWScheduleFree": {"warmup_steps": steps // 10}, "AdEMAMix": {"t_alpha_beta3": steps}}
    optimizer = getattr(optim, name)(params, lr=rate, weight_decay=0.0, **options.get(name, {}))
    data = batches(texts()[0], batch, seed=seed)
    if name != "AdamWScheduleFree":
        yield from ((model, optimizer) for _ in train(model, optimizer, data, steps))
        return
    for sample in islice(data, steps):
        optimizer.train()
        optimizer.zero_grad()
        loss_of(model, sample).backward()
        optimizer.step()
        yield model, optimizer


class Runs:
    """Held-out losses at each tenth of a run."""

    def __init__(self, path: Path, steps: int, batch: int) -> None:
        self.path, self.steps, self.batch = path, steps, batch
        self.marks = [math.ceil(steps * part / EVALUATIONS) for part in range(1, EVALUATIONS + 1)]
        self.kept = json.loads(path.read_text()) if path.exists() else {}

    def curve(self, name: str, rate: float, seed: int) -> list[float]:
        key = f"{name} lr={rate:g} seed={seed} steps={self.steps} batch={self.batch}"
        if key not in self.kept:
            losses = {}
            for step, (model, optimizer) in enumerate(training(name, rate, seed, self.steps, self.batch), 1):
                if step in self.marks:
                    if hasattr(optimizer, "eval"):
                        optimizer.eval()
                    losses[step] = evaluate(model, batches(texts()[1], self.batch, seed=SEEDS), 8)
            self.kept[key] = [losses[mark] for mark in self.marks]
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_text(json.dumps(self.kept))
            print(f"{key}: {self.kept[key][-1]:.4f}", flush=True)
        return self.kept[key]

    def best_rate(self, name: str) -> float:
        rates = [middle_rate(name) * factor for factor in (0.5, 1, 2)]
        while True:
            best = min(rates, key=lambda rate: np.nan_to_num(self.curve(name, rate, 0)[-1], nan=math.inf))
            if rates[0] < best < rates[-1] or len(rates) == MOST_RATES:
                return best
            rates = sorted([*rates, best / 2 if best == rates[0] else best * 2])


def seconds_a_step(rates: dict[str, float], batch: int, rounds: int) -> dict[str, float]:
    """The median time of forward, backward and step, once the kernels are compiled."""
    steps = PERIOD * (rounds + 2)
    runs = {name: training(name, rate, 0, steps, batch) for name, rate in rates.items()}
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for count in (PERIOD + 1, *[PERIOD] * rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            list(islice(run, count))
            samples[name].append((time.perf_counter() - start) / count)
    return {name: float(np.median(own[1:])) for name, own in samples.items()}


def steps_to(target: float, marks: list[int], curve: list[float]) -> float:
    """Where the line between evaluations first reaches the target."""
    for index, loss in enumerate(curve):
        if loss <= target:
            before = max(0, index - 1)
            return float(np.interp(target, [loss, curve[before]], [marks[index], marks[before]]))
    return math.inf


def plot(curves: dict[str, np.ndarray], marks: list[int], seconds: dict[str, float], path: Path) -> None:
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, own in curves.items():
        times = seconds[name] * np.array(marks)
        (line,) = axes.plot(times, own.mean(0), label=name, color="black" if name == "AdamW" else None)
        axes.fill_between(times, own.min(0), own.max(0), color=line.get_color(), alpha=0.15, linewidth=0)
    axes.axhline(curves["AdamW"][:, -1].mean(), color="black", linestyle=":", linewidth=1)
    axes.set(xlabel="seconds", ylabel="nats per byte", title="Held-out loss: mean and range of three seeds")
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=NAMES[1:], help="the optimizers to race against AdamW")
    parser.add_argument("--steps", type=positive_int, default=200)
    parser.add_argument("--batch", type=positive_int, default=16, help="sequences of 64 bytes in a step")
    parser.add_argument("--rounds", type=positive_int, default=5, help="timed samples of each optimizer")
    parser.add_argument("--runs", type=Path, default=ROOT / "build/race.json")
    parser.add_argument("--output", type=Path, default=ROOT / "docs/figures/race.png")
    arguments = parser.parse_args()

    runs, rates, curves = Runs(arguments.runs, arguments.steps, arguments.batch), {}, {}
    for name in ("AdamW", *arguments.names):
        rates[name] = runs.best_rate(name)
        curves[name] = np.array([runs.curve(name, rates[name], seed) for seed in range(SEEDS)])
    seconds = seconds_a_step(rates, arguments.batch, arguments.rounds)
    plot(curves, runs.marks, seconds, arguments.output)

    print("| optimizer | best rate | final loss | ms a step | time to AdamW's final loss, by seed |")
    print("|---|---|---|---|---|")
    for name, own in curves.items():
        needed = [steps_to(goal[-1], runs.marks, list(curve)) for goal, curve in zip(curves["AdamW"], own)]
        shares = [steps * seconds[name] / (arguments.steps * seconds["AdamW"]) for steps in needed]
        shown = ", ".join(f"{share:.2f}" if share < math.inf else "not reached" for share in shares)
        print(f"| {name} | {rates[name]:g} | {own[:, -1].mean():.3f} | {1e3 * seconds[name]:.0f} | {shown} |")


if __name__ == "__main__":
    main()
