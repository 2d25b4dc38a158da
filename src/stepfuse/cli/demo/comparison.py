"""Runs the demo's two trainings side by side, and prints how they went."""

import statistics
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from stepfuse import nn, optim
from stepfuse.bridge.tensors import products
from stepfuse.cli.demo.model import Batch, Transformer, batches, load_text, loss_of, words_of

LEARNING_RATE, BATCH_SIZE = 2e-3, 4
_CONTEXT, _VOCABULARY = 128, 16384
_CURVE_ROWS, _BAR_WIDTH = 12, 24


class StepRecord(NamedTuple):
    """What one training step gave, and took."""

    loss: float
    optimizer_seconds: float
    seconds: float


def train(
    model: torch.nn.Module, optimizer: Any, data: Iterable[Batch], steps: int, autocast: bool = False
) -> Iterator[StepRecord]:
    """Takes one step each time it is advanced. The rate rises for a tenth of the run, then falls to 0."""
    warmup = max(1, steps // 10)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warmup, (steps - step) / max(1, steps - warmup))
    )
    for batch in islice(data, steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = loss_of(model, batch)
        loss.backward()
        ready = time.perf_counter()
        optimizer.step()
        end = time.perf_counter()
        schedule.step()
        yield StepRecord(loss.item(), end - ready, end - start)


def _curves(histories: Mapping[str, Sequence[StepRecord]], steps: int) -> list[str]:
    """Each run's mean loss over equal parts of the training, as numbers and bars."""
    parts = np.array_split(np.arange(steps), min(steps, _CURVE_ROWS))
    means = [[statistics.fmean(run[i].loss for i in part) for run in histories.values()] for part in parts]
    longest = max(map(max, means))
    lines = [f"{'step':>7}  " + "".join(f"{name + ' loss':<{_BAR_WIDTH + 10}}" for name in histories)]
    for part, losses in zip(parts, means):
        bars = (f"{loss:.4f} {'#' * round(_BAR_WIDTH * loss / longest):<{_BAR_WIDTH + 3}}" for loss in losses)
        lines.append(f"{part[-1] + 1:>7}  {''.join(bars)}")
    return [line.rstrip() for line in lines]


def _times(histories: Mapping[str, Sequence[StepRecord]]) -> list[str]:
    lines = [f"{'median time':<16}{'stepfuse':>12}{'torch':>12}{'stepfuse / torch':>20}"]
    for label, field in (("optimizer", "optimizer_seconds"), ("whole step", "seconds")):
        ours, theirs = (statistics.median(getattr(s, field) for s in run) for run in histories.values())
        lines.append(f"{label:<16}{1e3 * ours:>9.2f} ms{1e3 * theirs:>9.2f} ms{ours / theirs:>20.2f}")
    return lines


def _with_stepfuse(model: torch.nn.Module) -> torch.optim.Optimizer:
    nn.fuse(model)
    return optim.AdamW(model.parameters(), lr=LEARNING_RATE, max_grad_norm=1.0)


def _with_torch(model: torch.nn.Module) -> torch.optim.Optimizer:
    def clip(*_: object) -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    optimizer.register_step_pre_hook(clip)
    return optimizer


def compare(path: str | None, steps: int, dtype: str | None = None) -> None:
    """Trains on the same batches from the same weights, taking turns so that both meet the same load."""
    text = load_text(path)
    tokens, runs = words_of(text, _VOCABULARY), {}
    autocast = products.processor().native_bfloat16 if dtype is None else dtype == "bfloat16"
    for name, recipe in (("stepfuse", _with_stepfuse), ("torch", _with_torch)):
        model = Transformer(256, 4, context=_CONTEXT, vocabulary=_VOCABULARY, is_tied=True)
        runs[name] = train(model, recipe(model), batches(tokens, BATCH_SIZE, _CONTEXT), steps, autocast)
    size = sum(param.numel() for param in model.parameters())
    source = "Python's standard library" if path is None else ascii(path)
    print(f"Training a {size / 1e6:.1f}M-parameter transformer on {len(text):,} bytes of {source},")
    print(f"{'under bfloat16 autocast' if autocast else 'in float32'}, twice from the same start:")
    print("  stepfuse  sf.nn.fuse(model), and sf.optim.AdamW with max_grad_norm")
    print("  torch     the eager model, clip_grad_norm_, and torch.optim.AdamW with fused=True", flush=True)

    histories: dict[str, list[StepRecord]] = {name: [] for name in runs}
    with tqdm(range(steps), unit="step", mininterval=0.5) as progress:
        for _ in progress:
            for name, run in runs.items():
                histories[name].append(next(run))
            progress.set_postfix({name: f"{run[-1].loss:.3f}" for name, run in histories.items()}, False)

    print("", *_curves(histories, steps), "", *_times(histories), "", sep="\n")
    if steps < 3:
        print("With so few steps, stepfuse's median includes compiling its kernels.")
    print("`stepfuse bench --suite steps` times DistilGPT2 and SmolLM2 in the same way.")
