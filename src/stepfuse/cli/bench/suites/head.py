"""The loss head: its time against its bare products, its memory under each kind of loss, and TRL's step."""

import functools
import importlib
import importlib.util
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from stepfuse.bridge.tensors import products
from stepfuse.cli.bench import language_models
from stepfuse.cli.bench.fresh import in_new_process, peak_bytes
from stepfuse.cli.bench.report import RATIO, Column, Table
from stepfuse.cli.bench.settings import Settings
from stepfuse.cli.bench.timing import Work, medians, milliseconds
from stepfuse.integrations.prepare import prepare
from stepfuse.nn import fuse

Shape = tuple[int, int, int]  # tokens, width and words

_ON_A_CPU, _ON_A_GPU, _NARROW = (1024, 768, 50257), (8192, 2048, 128256), (1024, 128, 32000)
_MEGABYTES = [Column("torch_mb", "torch"), Column("stepfuse_mb", "stepfuse")]


def _loss(logits: Tensor, target: Tensor, **options: Any) -> Tensor:
    return F.cross_entropy(logits.float().flatten(0, 1), target.flatten(), **options)


_FORMS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cross-entropy": _loss,
    "label smoothing": functools.partial(_loss, label_smoothing=0.1),
    "evaluation": _loss,
    "the last token": lambda z, y: z[:, -1].softmax(-1).multinomial(1),
    "(N, C, T)": lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
    "logits[mask]": lambda z, y: F.cross_entropy(z[y % 4 > 0], y[y % 4 > 0]),
    "log_softmax, gather": lambda z, y: z.log_softmax(-1).gather(-1, y[..., None]).mean(),
    "log_softmax, nll_loss": lambda z, y: F.nll_loss(z.log_softmax(-1).flatten(0, 1), y.flatten()),
    "a temperature": lambda z, y: _loss(z / 0.7, y),
    "a z-loss": lambda z, y: _loss(z, y) + 1e-4 * z.logsumexp(-1).square().mean(),
    "entropy": lambda z, y: _loss(z, y) + (z.softmax(-1) * z.log_softmax(-1)).sum(-1).mean(),
    "entropy with an epsilon": lambda z, y: (z.softmax(-1) * (z.softmax(-1) + 1e-9).log()).sum(-1).mean(),
    "an accuracy": lambda z, y: _loss(z, y) * (z.argmax(-1) != y).float().mean(),
    "an added bias": lambda z, y: _loss(z + torch.ones(z.shape[-1], device=z.device), y),
}


def _problem(shape: Shape, settings: Settings, is_fused: bool) -> tuple[torch.nn.Linear, Tensor, Tensor]:
    tokens, width, words = shape[0], settings.scaled(shape[1]), max(settings.scaled(shape[2]), 1024)
    device, dtype = settings.device, getattr(torch, settings.dtype)
    layer = torch.nn.Linear(width, words, False, device, dtype)
    if is_fused:
        fuse(layer)
    hidden = torch.randn(4, tokens // 4, width, dtype=dtype, device=device, requires_grad=True)
    return layer, hidden, torch.randint(words, hidden.shape[:2], device=device)


def _pass(form: str, layer: torch.nn.Linear, hidden: Tensor, target: Tensor) -> None:
    with torch.set_grad_enabled(form not in ("evaluation", "the last token")):
        logits = layer(hidden)
        value = _FORMS[form](logits, target)
    del logits
    if value.requires_grad:
        torch.autograd.grad(value, (hidden, layer.weight))


def _added_megabytes(settings: Settings, shape: Shape, form: str, is_fused: bool) -> float:
    """The peak beyond the arguments and the compiler."""
    _pass(form, *_problem((32, 8, 8192), settings, is_fused))
    problem = _problem(shape, settings, is_fused)
    before = peak_bytes(settings)
    _pass(form, *problem)
    return max(peak_bytes(settings) - before, 1) / 1e6


def _peaks(settings: Settings, shape: Shape, form: str = "cross-entropy") -> dict[str, float]:
    peaks = [in_new_process(_added_megabytes, settings, shape, form, is_fused) for is_fused in (False, True)]
    return {"torch_mb": peaks[0], "stepfuse_mb": peaks[1], "ratio": peaks[1] / peaks[0]}


def _liger(layer: torch.nn.Linear, hidden: Tensor, target: Tensor, size: int) -> None:
    loss = importlib.import_module("liger_kernel.transformers.functional").liger_fused_linear_cross_entropy
    value = loss(hidden.flatten(0, 1), layer.weight, target.flatten(), chunk_mem_const=size)
    torch.autograd.grad(value, (hidden, layer.weight))


def _speed(settings: Settings, shape: Shape) -> Table:
    problem = _problem(shape, settings, is_fused=True)
    weight = problem[0].weight
    subject = f"{shape[0]:,} x {weight.shape[1]:,} x {len(weight):,}, {settings.dtype}"
    work: dict[str, Work] = {
        "products": language_models.bare_products([weight], shape[0]),
        "stepfuse": functools.partial(_pass, "cross-entropy", *problem),
    }
    if not products.is_widened(weight.dtype, weight.device):  # or torch's would take minutes
        work["torch"] = functools.partial(_pass, "cross-entropy", *_problem(shape, settings, is_fused=False))
    if settings.on_gpu and importlib.util.find_spec("liger_kernel"):
        for size in (1, 8, 16, 32, 64):
            work[f"Liger-Kernel, chunk_mem_const={size}"] = functools.partial(_liger, *problem, size)
    found = medians(work, settings)
    shown = [Column("ms", "time"), Column("products_ms", "products alone"), RATIO]
    table = Table("head", f"Milliseconds for the loss head, forward plus backward: {subject}", shown)
    bare, bound = found.pop("products"), 1.15 if settings.on_gpu else 1.25
    for name, time in found.items():
        table.add(name, (bound,) if name == "stepfuse" else (), ms=time, products_ms=bare, ratio=time / bare)
    return table


def _trl_step(settings: Settings, is_served: bool) -> tuple[float, float]:
    """Milliseconds, and megabytes beyond the model, with TRL's default settings."""
    trl, datasets, tokenizers = map(importlib.import_module, ("trl", "datasets", "tokenizers"))
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, "end"))
    tokenizer = importlib.import_module("transformers").PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="end"
    )
    model = language_models.build(language_models.Case("SmolLM2, 6 layers", dtype="float32"), settings)
    del model.model.layers[2:]
    tokens = torch.randint(model.config.vocab_size, (4, 512))
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
        # Without bfloat16 products TRL's default would take minutes, and flatter us.
        has_bfloat16 = not products.is_widened(torch.bfloat16, settings.device)
        place = {"use_cpu": not settings.on_gpu, "bf16": has_bfloat16}
        arguments = trl.SFTConfig(folder, max_steps=1, per_device_train_batch_size=4, **place, **quiet)
        rows = datasets.Dataset.from_dict({"input_ids": tokens.tolist()})
        trainer = trl.SFTTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
        if is_served:
            prepare(trainer)
        before = peak_bytes(settings)
        trainer.train()
        return milliseconds(trainer.train, settings), max(peak_bytes(settings) - before, 1) / 1e6


def _trl(settings: Settings) -> Table:
    shown = [Column("stepfuse", "stepfuse"), Column("trl", "TRL"), RATIO]
    table = Table("head_trl", "TRL's SFT step: SmolLM2-135M cut to two layers, 4 x 512 tokens", shown)
    if not importlib.util.find_spec("trl"):
        table.skip("SFTTrainer", "trl is not installed")
        return table
    ours, theirs = (in_new_process(_trl_step, settings, is_served) for is_served in (True, False))
    for name, mine, other in zip(("milliseconds", "peak megabytes"), ours, theirs):
        table.add(name, () if settings.on_gpu else (0.4,), stepfuse=mine, trl=other, ratio=mine / other)
    return table


def head(settings: Settings) -> list[Table]:
    shape = _ON_A_GPU if settings.on_gpu else _ON_A_CPU
    title = "Megabytes that the head adds, with its gradients"
    memory = Table("head_memory", f"{title}, as the tokens grow", [*_MEGABYTES, RATIO])
    for tokens in (256, 1024, 2048, 4096, 8192, 32768) if settings.on_gpu else (256, 1024, 4096):
        memory.add(f"{tokens:,} tokens", (1.0,), **_peaks(settings, (tokens, *shape[1:])))
    forms = Table("head_forms", f"{title}, for each way to write a loss: 1,024 x 128 x 32,000", _MEGABYTES)
    for form in _FORMS:
        forms.add(form, () if settings.on_gpu else (100,), **_peaks(settings, _NARROW, form))
    return [_speed(settings, shape), memory, forms, _trl(settings)]
