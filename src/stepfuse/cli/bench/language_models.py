"""Hugging Face's language models with random weights, and the recipes that train them."""

from __future__ import annotations

import ctypes
import statistics
import time
from typing import Any, NamedTuple

import torch

from stepfuse import nn, optim
from stepfuse.bridge.tensors import products
from stepfuse.cli.bench.fresh import peak_bytes
from stepfuse.cli.bench.settings import Settings
from stepfuse.cli.bench.timing import Work, milliseconds

OURS, TORCH, KEPT, COMPILED = "stepfuse", "torch", "torch, freed memory kept", "torch.compile"
# Low, so that many steps on one batch leave the model's numbers ordinary.
_RATE = 1e-6
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # glibc's


class Case(NamedTuple):
    model: str
    dtype: str
    sequences: int = 4
    length: int = 256

    def __str__(self) -> str:
        return f"{self.model}, {self.dtype}, {self.sequences} x {self.length}"


def _config(name: str, settings: Settings) -> Any:
    import transformers

    size = 2 * settings.scaled(32)  # of a head
    common: dict[str, Any] = {"bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    if name == "DistilGPT2":
        sizes: dict[str, Any] = {"n_embd": 12 * size, "n_layer": settings.scaled(6)}
        return transformers.GPT2Config(vocab_size=settings.scaled(50257), **sizes, **common)
    sizes = {
        "hidden_size": 9 * size,
        "intermediate_size": 24 * size,
        "num_hidden_layers": settings.scaled(30),
    }
    sizes.update(num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)
    return transformers.LlamaConfig(vocab_size=settings.scaled(49152), **sizes, **common)


def build(case: Case, settings: Settings) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    config, dtype = _config(case.model, settings), getattr(torch, case.dtype)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(settings.device).train()


def step_of(recipe: str, model: Any, case: Case) -> Work:
    """A whole step: forward, backward, clipping and AdamW. It changes the model."""
    params = list(model.parameters())
    tokens = torch.randint(model.config.vocab_size, (case.sequences, case.length), device=model.device)
    optimizer: torch.optim.Optimizer
    if recipe == OURS:
        nn.fuse(model)
        optimizer = optim.AdamW(params, _RATE, max_grad_norm=1.0)
    else:
        optimizer = torch.optim.AdamW(params, _RATE, fused=True)
    if recipe == COMPILED:
        model.compile()

    def step() -> None:
        model(tokens, labels=tokens).loss.backward()
        if recipe != OURS:
            torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def bare_products(weights: list[torch.Tensor], tokens: int) -> Work:
    """The three products of a linear layer with each weight, by the library and in the type that we use."""
    device = weights[0].device
    dtype = products.working_dtype(weights[0].dtype, device)
    matrices = [weight.detach().to(dtype) for weight in weights]
    sides = {side for matrix in matrices for side in matrix.shape}
    rows = {side: torch.randn(tokens, side, device=device).to(dtype) for side in sides}
    spare = torch.zeros(max(tokens * max(sides), *map(torch.numel, matrices)), dtype=dtype, device=device)

    def work() -> None:
        for matrix in matrices:
            grad, input = (rows[side] for side in matrix.shape)
            for a, b in ((input, matrix.t()), (grad, matrix), (grad.t(), input)):
                products.product(a, b, spare=spare)

    return work


def linear_weights(model: Any) -> list[torch.Tensor]:
    layers = [module for module in model.modules() if not isinstance(module, torch.nn.Embedding)]
    return [param for layer in layers for param in layer.parameters(recurse=False) if param.ndim == 2]


def alone(settings: Settings, recipe: str, case: Case) -> dict[str, float]:
    """A recipe's first step, its later ones and its peak memory. It is for a process of its own."""
    if recipe == KEPT:
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    model, start = build(case, settings), time.perf_counter()
    step = step_of(recipe, model, case)
    milliseconds(step, settings)
    first = time.perf_counter() - start
    later = statistics.median(milliseconds(step, settings) for _ in range(min(3, settings.repeats)))
    return {"step_ms": later, "extra_s": first - later / 1e3, "peak_mb": peak_bytes(settings) / 1e6}
