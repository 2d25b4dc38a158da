"""Fine-tunes DistilGPT2 under Hugging Face's Trainer, with bfloat16 weights and float32 masters.

    pip install transformers accelerate
    python examples/finetune_distilgpt2.py [--text FILE] [--steps 20]

It trains three times, each in a process of its own, and prints each recipe's step time and peak memory.
The model (350 MB) is downloaded on the first run.
"""

from __future__ import annotations

import argparse
import multiprocessing
import pydoc_data.topics
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import stepfuse as sf

STEPFUSE = "stepfuse: bfloat16 weights, masters"
AUTOCAST = "torch: float32 weights, bfloat16 autocast"
PLAIN = "torch: bfloat16 weights, no masters"
LEARNING_RATE = 5e-5


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.start = now()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds.append(now() - self.start)


def peak_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def finetune(recipe: str, rows: list[list[int]], options: argparse.Namespace) -> tuple[float, int, float]:
    """The median seconds a step, the peak memory, and the mean training loss."""
    dtype = torch.float32 if recipe == AUTOCAST else torch.bfloat16
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            output_dir=folder,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch_size,
            learning_rate=LEARNING_RATE,
            weight_decay=0.01,
            optim="adamw_torch_fused",
            bf16=recipe == AUTOCAST,
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = Trainer(
            model,
            arguments,
            train_dataset=[{"input_ids": row, "labels": row} for row in rows],
            callbacks=[stopwatch],
        )
        trainer.remove_callback(PrinterCallback)
        if recipe == STEPFUSE:
            sf.prepare(trainer, master_weights=True)
        loss = trainer.train().training_loss
    return statistics.median(stopwatch.seconds[1:] or stopwatch.seconds), peak_bytes(), loss


def read_text(path: Path | None) -> str:
    """The file, or the manual behind Python's `help()`."""
    if path is None:
        return "\n".join(pydoc_data.topics.topics.values())
    content = path.read_bytes()
    return content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's language reference)")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    options = parser.parse_args()
    if min(options.steps, options.batch_size) < 1 or options.length < 2:
        parser.error("--steps and --batch-size must be at least 1, and --length at least 2.")
    try:
        text = read_text(options.text)
    except (OSError, UnicodeError) as error:
        parser.error(f"--text {options.text} cannot be read: {error}. Name a UTF-8 text file.")

    tokens = AutoTokenizer.from_pretrained(options.model)(text, verbose=False)["input_ids"]
    rows = [
        tokens[end - options.length : end] for end in range(options.length, len(tokens) + 1, options.length)
    ]
    if not rows:
        parser.error(f"The text has {len(tokens)} tokens. Give at least {options.length}, or lower --length.")

    lines = ["| recipe | seconds a step | peak memory, MB | mean loss |", "|---|---:|---:|---:|"]
    for recipe in (STEPFUSE, AUTOCAST, PLAIN):
        print(f"Training with {recipe}", file=sys.stderr)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds, peak, loss = process.submit(finetune, recipe, rows, options).result()
        lines.append(f"| {recipe} | {seconds:.3f} | {peak / 1e6:,.0f} | {loss:.3f} |")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
