"""Takes training steps on all the weights of a random Llama, and prints the peak memory and the step time.

    pip install transformers
    python examples/train_llama_3b.py                                   # 3.2B parameters, under 12 GB
    python examples/train_llama_3b.py --size 1b --clip 1.0 --passes 2   # an ordinary loop, on 8-bit gradients
    python examples/train_llama_3b.py --size 1b --optimizer torch       # or bitsandbytes, to compare

Nothing is downloaded.
"""

from __future__ import annotations

import argparse
import resource
import sys
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import stepfuse as sf

SIZES = {  # the widths and depths of Llama 3.2
    "3b": {"hidden_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 24},
    "1b": {"hidden_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 32},
}
RATE = 1e-4


def build(size: str, device: str) -> torch.nn.Module:
    config = LlamaConfig(
        vocab_size=128_256,
        intermediate_size=8192,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        **SIZES[size],
    )
    config.use_cache = False
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def make_optimizer(name: str, model: torch.nn.Module, needs_gradients: bool) -> torch.optim.Optimizer:
    if name == "torch":  # with bfloat16 state, its leanest form
        return torch.optim.AdamW(model.parameters(), RATE, fused=True)
    if name == "bitsandbytes":
        import bitsandbytes

        return bitsandbytes.optim.AdamW8bit(model.parameters(), RATE)
    sf.nn.fuse(model)
    if needs_gradients:
        return sf.optim.AdamW(model.parameters(), RATE, state_dtype="int4", grad_dtype="int8")
    return sf.optim.AdamW(model.parameters(), RATE, state_dtype="int4", in_backward=True)


def peak_gigabytes(device: str) -> float:
    if device != "cpu":
        return torch.cuda.max_memory_allocated(device) / 1e9
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", choices=list(SIZES), default="3b")
    parser.add_argument("--optimizer", choices=["stepfuse", "torch", "bitsandbytes"], default="stepfuse")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--passes", type=int, default=1, help="backward passes to add up in each step")
    parser.add_argument("--clip", type=float, help="a limit for the gradients' global norm")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    torch.manual_seed(0)
    model = build(options.size, options.device)
    optimizer = make_optimizer(options.optimizer, model, options.passes > 1 or options.clip is not None)
    tokens = torch.randint(model.config.vocab_size, (1, options.tokens), device=options.device)
    print(f"{model.num_parameters() / 1e9:.2f}B parameters")
    for step in range(options.steps):
        start = time.perf_counter()
        for _ in range(options.passes):
            loss = model(tokens, labels=tokens).loss
            (loss / options.passes).backward()
        if options.clip is not None:
            torch.nn.utils.clip_grad_norm_(model.parameters(), options.clip)
        optimizer.step()
        optimizer.zero_grad()
        value, seconds = loss.item(), time.perf_counter() - start
        print(
            f"step {step}: loss {value:.3f}, {seconds:.2f} s, peak {peak_gigabytes(options.device):.2f} GB",
            flush=True,
        )


if __name__ == "__main__":
    main()
