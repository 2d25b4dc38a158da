"""Fine-tunes DistilGPT2 fused and unfused, from several seeds, and prints the held-out losses.

    python scripts/compare_fused.py [--steps 200] [--seeds 3]

The text is Python's language reference. A seed sets the order of the batches and the dropout masks. The
model (350 MB) is downloaded on the first run.
"""

from __future__ import annotations

import argparse
import pydoc_data.topics
import statistics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import stepfuse as sf

MODEL, LENGTH, RATE = "distilbert/distilgpt2", 128, 5e-5


def split_rows() -> tuple[torch.Tensor, torch.Tensor]:
    """Rows to train on, and rows to hold out. Topics repeat one another, so each paragraph is taken once."""
    paragraphs = dict.fromkeys("\n\n".join(pydoc_data.topics.topics.values()).split("\n\n"))
    tokens = AutoTokenizer.from_pretrained(MODEL)("\n\n".join(paragraphs), verbose=False)["input_ids"]
    rows = torch.tensor(tokens).unfold(0, LENGTH, LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[32:], rows[:32]


@torch.no_grad()
def held_out_loss(model: torch.nn.Module, rows: torch.Tensor) -> float:
    model.eval()
    return statistics.fmean(model(batch, labels=batch).loss.item() for batch in rows.split(2))


def finetuned(
    rows: torch.Tensor, steps: int, seed: int, is_fused: bool, state_dtype: str | None = None
) -> torch.nn.Module:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    if is_fused:
        sf.nn.fuse(model)
    optimizer = sf.optim.AdamW(model.parameters(), RATE, max_grad_norm=1.0, state_dtype=state_dtype)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    torch.manual_seed(seed)
    order = torch.randperm(len(rows))
    for step in range(steps):
        batch = rows[order[step % len(rows)]][None]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    training, held_out = split_rows()
    print(f"Before training: {held_out_loss(AutoModelForCausalLM.from_pretrained(MODEL), held_out):.4f}\n")
    print("| seed | fused | unfused |\n|---|---:|---:|", flush=True)
    for seed in range(options.seeds):
        fused, unfused = (
            held_out_loss(finetuned(training, options.steps, seed, flag), held_out) for flag in (True, False)
        )
        print(f"| {seed} | {fused:.4f} | {unfused:.4f} |", flush=True)


if __name__ == "__main__":
    main()
