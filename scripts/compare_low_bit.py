"""Trains with each low-precision recipe from several seeds, and prints the held-out losses.

    python scripts/compare_low_bit.py [words|distilgpt2] [--steps N] [--seeds 3] [--recipes int8 int4]

The baseline is torch's AdamW on float32 weights. Every other recipe has bfloat16 weights, rounded
stochastically. All are fused. Each step adds up two passes, and clips their gradient's global norm. `words`
is a small transformer that learns Python's standard library word by word.
DistilGPT2 (350 MB) is downloaded on the first run, and fine-tuned on Python's language reference.
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import stepfuse as sf
from stepfuse.cli.arguments import positive_int
from stepfuse.cli.demo.model import Transformer, batches, load_text, loss_of, words_of

BASELINE = "torch-float32"
RECIPES: dict[str, dict[str, Any]] = {
    "float32": {"state_dtype": "float32"},
    "int8": {"state_dtype": "int8"},
    "int4": {"state_dtype": "int4"},
    "int8+gradients": {"state_dtype": "int8", "grad_dtype": "int8"},
    "int4+gradients": {"state_dtype": "int4", "grad_dtype": "int8"},
}
PASSES, VOCABULARY = 2, 4096


class Problem(NamedTuple):
    """Something to learn. A seed sets the order of the batches, and any random weights or dropout."""

    model: Callable[[int], nn.Module]
    batches: Callable[[int], Iterator[Any]]
    held_out: list[Any]
    loss: Callable[[nn.Module, Any], Tensor]
    rate: float
    steps: int


def words() -> Problem:
    def model(seed: int) -> nn.Module:
        return Transformer(width=64, depth=2, vocabulary=VOCABULARY, is_tied=True, seed=seed)

    text = words_of(load_text(), VOCABULARY)
    split = len(text) * 19 // 20
    held_out = list(islice(batches(text[split:], 8, seed=99), 40))
    return Problem(model, lambda seed: batches(text[:split], 4, seed=seed), held_out, loss_of, 3e-3, 300)


def distilgpt2() -> Problem:
    from compare_fused import MODEL, RATE, split_rows
    from transformers import AutoModelForCausalLM

    def shuffled(seed: int) -> Iterator[Tensor]:
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
        return cycle(rows[order].split(1))

    rows, held_out = split_rows()
    return Problem(
        lambda seed: AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        shuffled,
        list(held_out.split(2)),
        lambda model, batch: model(batch, labels=batch).loss,
        RATE,
        40,
    )


def held_out_loss(problem: Problem, recipe: str, seed: int) -> float:
    """Trains at a rate that rises for a tenth of the run and then falls to zero, and evaluates in float32."""
    model, steps = problem.model(seed).train(), problem.steps
    sf.nn.fuse(model)  # which also spares a processor without bfloat16 instructions torch's slow products
    if recipe == BASELINE:
        optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), problem.rate)
    else:
        params = model.bfloat16().parameters()
        optimizer = sf.optim.AdamW(params, problem.rate, **RECIPES[recipe])
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / steps, (steps - step) / (0.9 * steps), 1)
    )
    torch.manual_seed(seed)
    data = problem.batches(seed)
    for _ in range(steps):
        for batch in islice(data, PASSES):
            (problem.loss(model, batch) / PASSES).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.float().eval()
    with torch.no_grad():
        return statistics.fmean(problem.loss(model, batch).item() for batch in problem.held_out)


def main() -> None:
    problems = {"words": words, "distilgpt2": distilgpt2}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", choices=problems, default="words")
    parser.add_argument("--steps", type=positive_int, help="by default 300 for words, and 40 for DistilGPT2")
    parser.add_argument("--seeds", type=positive_int, default=3)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    options = parser.parse_args()
    problem = problems[options.model]()
    problem = problem._replace(steps=options.steps or problem.steps)
    print(f"| recipe | held-out loss by seed | mean against {BASELINE} |\n|---|---|---:|")
    means = {}
    for recipe in (BASELINE, *options.recipes):
        losses = [held_out_loss(problem, recipe, seed) for seed in range(options.seeds)]
        means[recipe] = statistics.fmean(losses)
        listed = ", ".join(f"{loss:.4f}" for loss in losses)
        print(f"| {recipe} | {listed} | {means[recipe] / means[BASELINE] - 1:+.2%} |", flush=True)


if __name__ == "__main__":
    main()
