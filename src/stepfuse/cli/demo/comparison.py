"""Runs the demo's two trainings side by side, and prints how they went."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from tqdm import tqdm

from stepfuse import optim
from stepfuse.cli.demo.data import batches, load_text
from stepfuse.cli.demo.model import ByteTransformer
from stepfuse.cli.demo.training import LEARNING_RATE, Step, train

_CURVE_ROWS = 12
_BAR_WIDTH = 24

Histories = Mapping[str, Sequence[Step]]


def _curves(histories: Histories, steps: int) -> list[str]:
    """Each run's mean loss over equal parts of the training, as numbers and bars."""
    parts = np.array_split(np.arange(steps), min(steps, _CURVE_ROWS))
    means = [[statistics.fmean(run[i].loss for i in part) for run in histories.values()] for part in parts]
    longest = max(map(max, means))
    lines = [f"{'step':>7}  " + "".join(f"{name + ' loss':<{_BAR_WIDTH + 10}}" for name in histories)]
    for part, losses in zip(parts, means):
        bars = (f"{loss:.4f} {'#' * round(_BAR_WIDTH * loss / longest):<{_BAR_WIDTH + 3}}" for loss in losses)
        lines.append(f"{part[-1] + 1:>7}  {''.join(bars)}")
    return [line.rstrip() for line in lines]


def _times(histories: Histories) -> list[str]:
    lines = [f"{'median time':<16}{'stepfuse':>12}{'torch':>12}{'torch / stepfuse':>20}"]
    for label, field in (("optimizer", "optimizer_seconds"), ("whole step", "seconds")):
        ours, theirs = (statistics.median(getattr(s, field) for s in run) for run in histories.values())
        lines.append(f"{label:<16}{1e3 * ours:>9.2f} ms{1e3 * theirs:>9.2f} ms{theirs / ours:>19.2f}x")
    return lines


def compare(path: str | None, steps: int) -> None:
    """Trains on the same batches from the same weights, taking turns so that both meet the same load."""
    text = load_text(path)
    runs = {}
    for name, adamw in (("stepfuse", optim.AdamW), ("torch", torch.optim.AdamW)):
        model = ByteTransformer()
        runs[name] = train(model, adamw(model.parameters(), lr=LEARNING_RATE), batches(text), steps)
    size = sum(param.numel() for param in model.parameters())
    source = "Python's standard library" if path is None else ascii(path)
    print(f"Training a {size / 1e6:.1f}M-parameter transformer on {len(text):,} bytes of {source},")
    print("with stepfuse.optim.AdamW and with torch.optim.AdamW, from the same start.", flush=True)

    histories: dict[str, list[Step]] = {name: [] for name in runs}
    with tqdm(range(steps), unit="step", mininterval=0.5) as progress:
        for _ in progress:
            for name, run in runs.items():
                histories[name].append(next(run))
            progress.set_postfix({name: f"{run[-1].loss:.3f}" for name, run in histories.items()}, False)

    print("", *_curves(histories, steps), "", *_times(histories), "", sep="\n")
    if steps < 3:
        print("With so few steps, stepfuse's median includes compiling its kernel.")
    print("This is torch's default AdamW. `stepfuse bench` also times its fastest, and the other optimizers.")
