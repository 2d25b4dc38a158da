"""Trains with float32, 8-bit and 4-bit AdamW state from several seeds, and prints the held-out losses.

    python scripts/compare_low_bit.py demo|distilgpt2 [--steps N] [--seeds 3] [--states int8 int4]

Weights are float32, so the state alone differs. DistilGPT2 (350 MB) is downloaded on the first run.
"""

from __future__ import annotations

import argparse
import statistics

import stepfuse as sf
from stepfuse.cli.demo.data import batches, load_text
from stepfuse.cli.demo.model import ByteTransformer
from stepfuse.cli.demo.training import LEARNING_RATE, evaluate, train


def demo(state_dtype: str, seed: int, steps: int) -> float:
    text, model = load_text(), ByteTransformer(seed=seed)
    split = len(text) * 19 // 20
    optimizer = sf.optim.AdamW(model.parameters(), LEARNING_RATE, state_dtype=state_dtype)
    list(train(model, optimizer, batches(text[:split], seed=seed), steps))
    return evaluate(model, batches(text[split:], seed=99), 50)


def distilgpt2(state_dtype: str, seed: int, steps: int) -> float:
    from compare_fused import finetuned, held_out_loss, split_rows

    training, held_out = split_rows()
    return held_out_loss(finetuned(training, steps, seed, True, state_dtype), held_out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=["demo", "distilgpt2"])
    parser.add_argument("--steps", type=int, help="by default 500 for the demo, and 200 for DistilGPT2")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--states", nargs="+", default=["int8", "int4"])
    options = parser.parse_args()
    run, steps = (demo, 500) if options.model == "demo" else (distilgpt2, 200)
    print("| state | held-out loss by seed | mean against float32 |\n|---|---|---:|")
    means = {}
    for name in ("float32", *options.states):
        losses = [run(name, seed, options.steps or steps) for seed in range(options.seeds)]
        means[name] = statistics.fmean(losses)
        listed = ", ".join(f"{loss:.4f}" for loss in losses)
        print(f"| {name} | {listed} | {means[name] / means['float32'] - 1:+.2%} |", flush=True)


if __name__ == "__main__":
    main()
