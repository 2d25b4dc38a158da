"""Models of well-known shapes with random weights, and the recipes that train them."""

import ctypes
import importlib
import itertools
import statistics
import time
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from stepfuse import nn, optim
from stepfuse.bridge.tensors import products
from stepfuse.cli.bench.fresh import peak_bytes
from stepfuse.cli.bench.settings import Settings
from stepfuse.cli.bench.timing import Work, milliseconds

OURS, UNFUSED, IN_BACKWARD = "stepfuse", "unfused", "in backward"  # these use our optimizer
TORCH, COMPILED, LIGER = "torch", "torch.compile", "Liger-Kernel"
# Low, so that many steps on one batch leave the model's numbers ordinary.
_RATE = 1e-6
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # glibc's

# The kind, words, layers, width, feed-forward width, heads, key heads, and the size of a head.
_SHAPES: dict[str, tuple[Any, ...]] = {
    "DistilGPT2": ("gpt2", 50257, 6, 768, 3072, 12, 12, 64),
    "SmolLM2-135M": ("llama", 49152, 30, 576, 1536, 9, 3, 64),
    "SmolLM2, 6 layers": ("llama", 49152, 6, 576, 1536, 9, 3, 64),
    "Llama of width 128": ("llama", 1024, 4, 128, 384, 4, 4, 32),
    "Llama 3.2 1B": ("llama", 128256, 16, 2048, 8192, 32, 8, 64),
    "Qwen3-0.6B": ("qwen3", 151936, 28, 1024, 3072, 16, 8, 128),
    "BERT, 4 layers": ("bert", 30522, 4, 768, 3072, 12, 12, 64),
    "Mixtral of width 512": ("mixtral", 32000, 2, 512, 1024, 8, 2, 64),
    "DiT-B, 4 layers": ("dit", 1000, 4, 768, 3072, 12, 12, 64),
}


class Case(NamedTuple):
    model: str
    sequences: int = 4
    length: int = 256
    dtype: str = "bfloat16"
    is_checkpointed: bool = False
    changes_length: bool = False

    def __str__(self) -> str:
        notes = ["checkpointing"] * self.is_checkpointed + ["changing lengths"] * self.changes_length
        return ", ".join([self.model, self.dtype, f"{self.sequences} x {self.length}", *notes])


class _ModulatedBlock(torch.nn.Module):
    """A diffusion transformer's block (Peebles and Xie, 2023). A condition shifts, scales and gates it."""

    def __init__(self, width: int, inner: int, heads: int) -> None:
        super().__init__()
        self.modulation, self.heads = torch.nn.Linear(width, 6 * width), heads
        self.qkv, self.out = torch.nn.Linear(width, 3 * width), torch.nn.Linear(width, width)
        self.up, self.down = torch.nn.Linear(width, inner), torch.nn.Linear(inner, width)

    def forward(self, x: torch.Tensor, condition: torch.Tensor) -> torch.Tensor:
        shift, scale, gate, *later = self.modulation(functional.silu(condition))[:, None].chunk(6, -1)
        hidden = self.qkv(functional.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift)
        query, key, value = hidden.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value)
        x = x + gate * self.out(mixed.transpose(1, 2).flatten(2))
        shift, scale, gate = later
        hidden = self.up(functional.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift)
        return x + gate * self.down(functional.gelu(hidden, approximate="tanh"))


def build(case: Case, settings: Settings) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    kind, words, layers, width, inner, heads, groups, size = _SHAPES[case.model]
    small, dtype = 2 * settings.scaled(size // 2), getattr(torch, case.dtype)
    if kind == "dit":  # its blocks are nearly all its work
        blocks = [_ModulatedBlock(heads * small, inner * small // size, heads) for _ in range(layers)]
        return torch.nn.ModuleList(blocks).to(settings.device, dtype)
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=settings.scaled(words),
        num_hidden_layers=settings.scaled(layers),
        hidden_size=width * small // size,
        intermediate_size=inner * small // size,
        num_attention_heads=heads,
        num_key_value_heads=groups,
        head_dim=small,
        max_position_embeddings=max(1024, 2 * case.length),
        tie_word_embeddings=True,
        use_cache=False,
    )
    maker: Any = transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM
    with torch.device(settings.device):
        model = maker.from_config(config, dtype=dtype).train()
    if case.is_checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def _loss(model: Any, sequences: int, length: int, **options: Any) -> torch.Tensor:
    if hasattr(model, "config"):
        tokens = torch.randint(model.config.vocab_size, (sequences, length), device=model.device)
        return model(tokens, labels=tokens, **options).loss
    weight = model[0].out.weight
    patches = weight.new_empty(sequences, length, len(weight)).uniform_(-1, 1).requires_grad_()
    condition = patches[:, 0].detach()
    for block in model:
        patches = block(patches, condition)
    return patches.float().square().mean()


def step_of(recipe: str, model: Any, case: Case) -> Work:
    """A whole step: forward, backward, clipping and AdamW. With changing lengths, it is two steps."""
    params, options = list(model.parameters()), {}
    optimizer: torch.optim.Optimizer
    if recipe in (OURS, IN_BACKWARD):
        nn.fuse(model)
    if recipe in (OURS, UNFUSED):
        optimizer = optim.AdamW(params, _RATE, max_grad_norm=1.0)
    elif recipe == IN_BACKWARD:
        optimizer = optim.AdamW(params, _RATE, max_tensor_norm=1.0, in_backward=True)
    else:
        optimizer = torch.optim.AdamW(params, _RATE, fused=True)
    if recipe == COMPILED:
        for block in next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList)):
            block.compile(dynamic=False)
        if hasattr(model, "loss_function"):
            model.loss_function = torch.compile(model.loss_function, dynamic=False)
    elif recipe == LIGER:
        liger = importlib.import_module("liger_kernel.transformers")
        getattr(liger, f"apply_liger_kernel_to_{model.config.model_type}")(model=model)
        options["chunk_mem_const"] = 32  # its head, in large chunks
    changes = itertools.cycle(range(1, case.length // 2))

    def step() -> None:
        change = next(changes)
        for length in (case.length - change, case.length + change) if case.changes_length else (case.length,):
            _loss(model, case.sequences, length, **options).backward()
            if type(optimizer) is torch.optim.AdamW:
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


def _products_of(model: Any, case: Case) -> Work:
    """Those of the layers that every token passes, and of the experts that each is sent to."""
    weights = []
    for name, module in model.named_modules():
        if not (isinstance(module, torch.nn.Embedding) or "modulation" in name):  # it has a row an image
            for param in module.parameters(recurse=False):
                if param.ndim == 3:
                    weights += list(param[: model.config.num_experts_per_tok])
                elif param.ndim == 2:
                    weights.append(param)
    return bare_products(weights, case.sequences * case.length)


def alone(settings: Settings, recipe: str, case: Case) -> dict[str, float]:
    """A recipe's first step, its later ones and its peak memory. It is for a process of its own."""
    if recipe == COMPILED and not settings.on_gpu:  # freed memory is kept, which spares torch its page faults
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)

    def median(work: Work) -> float:
        milliseconds(work, settings)
        return statistics.median(milliseconds(work, settings) for _ in range(min(5, settings.repeats)))

    model, start = build(case, settings), time.perf_counter()
    step = step_of(recipe, model, case)
    milliseconds(step, settings)
    first, later = time.perf_counter() - start, median(step)
    found = {"step_ms": later, "extra_s": first - later / 1e3, "peak_mb": peak_bytes(settings) / 1e6}
    return {**found, "products_ms": median(_products_of(model, case))} if recipe == OURS else found
