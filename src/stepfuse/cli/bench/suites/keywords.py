"""The step keywords: their time against torch's way to do the same, and the memory that they save."""

import importlib
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from stepfuse import optim
from stepfuse.bridge.tensors import products
from stepfuse.cli.bench import language_models, workload
from stepfuse.cli.bench.fresh import Failure, in_new_process, peak_bytes
from stepfuse.cli.bench.report import PAIR, RATIO, Column, Table
from stepfuse.cli.bench.settings import Settings
from stepfuse.cli.bench.timing import Work, race
from stepfuse.nn import fuse

Keywords = dict[str, Any]

_CLIP: Keywords = {"max_grad_norm": 1.0}
_INT8, _INT4 = {"state_dtype": "int8"}, {"state_dtype": "int4"}
_MASTERS, _CODED, _EARLY = {**_CLIP, "master_weights": True}, {"grad_dtype": "int8"}, {"in_backward": True}
_ON_DISK: Keywords = {"offload": "disk", "offload_dir": "."}  # /tmp is often in memory
_BYTES = Column("bytes_per_parameter", "bytes a parameter", ".2f")


def _fused(params: list[Any]) -> Work:
    return torch.optim.AdamW(params, fused=True).step


def _clipped(params: list[Any]) -> Work:
    return workload.clipped(params, fused=True)


def _mastered(params: list[Any]) -> Work:
    masters = [param.detach().float() for param in params]
    wide_grads = [torch.empty_like(master) for master in masters]
    for master, grad in zip(masters, wide_grads):
        master.grad = grad
    grads, update = [param.grad for param in params], _clipped(masters)

    @torch.no_grad()
    def step() -> None:
        torch._foreach_copy_(wide_grads, grads)
        update()
        torch._foreach_copy_(params, masters)

    return step


def _averaged(params: list[Any]) -> Work:
    weights, update = [param.detach() for param in params], _clipped(params)
    averages = [weight.clone() for weight in weights]
    return lambda: (update(), torch._foreach_lerp_(averages, weights, 1e-3))


# Our keywords, torch's recipe, and the targets on a CPU for the ratio of the times.
_MIXED: dict[str, tuple[Keywords, Callable[[list[Any]], Work], tuple[float, ...]]] = {
    "float32, clipping": (_CLIP, _clipped, (0.75, 0.7)),
    "float32, clipping, average": ({**_CLIP, "ema_decay": 0.999}, _averaged, ()),
    "bfloat16, masters, clipping": (_MASTERS, _mastered, (0.5, 0.42)),
    "bfloat16, masters, clipping, int8": (_MASTERS | _INT8, _mastered, ()),
    "bfloat16, stochastic": ({"state_dtype": "bfloat16"}, _fused, (1.0, 0.8)),
    "bfloat16, stochastic, int8": (_INT8, _fused, (1.0,)),
    "bfloat16, stochastic, int4": (_INT4, _fused, (1.0,)),
}


def mixed(settings: Settings) -> Iterator[Table]:
    note = (
        "torch's fused step has clip_grad_norm_, copies and lerp round it, but no low bits and no rounding."
    )
    speed = Table("mixed", f"AdamW with step keywords, milliseconds a step: {settings.subject}", PAIR, [note])
    size = Table("bytes", "AdamW's weight, gradient, master and state. The usual recipe takes 16", [_BYTES])
    for name, (keywords, rival, targets) in _MIXED.items():
        params = workload.parameters(settings, dtype=name.partition(",")[0])
        optimizer = optim.AdamW(params, **keywords)
        if settings.on_gpu:
            targets = targets[:1] if rival in (_mastered, _fused) else ()
        speed.add(name, targets, **race(optimizer.step, rival(params), settings))
        held = sum(value.nbytes for state in optimizer.state.values() for value in state.values())
        size.add(name, bytes_per_parameter=2 * params[0].itemsize + held / sum(map(torch.numel, params)))
    yield from (speed, size)


def _network(settings: Settings, dtype: torch.dtype, layers: int) -> nn.Module:
    width = max(8, round(2048 * settings.scale**0.5))
    return nn.Sequential(*(nn.Linear(width, width, False, settings.device, dtype) for _ in range(layers)))


def _step(model: Any, optimizer: Any, tokens: int, passes: int) -> None:
    for _ in range(passes):
        hidden = model[0].weight.new_ones(tokens, model[0].in_features)
        for layer in model:
            hidden = hidden + layer(hidden).tanh()
        hidden.float().square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def _peak(settings: Settings, keywords: Keywords, save: str = "", load: str = "") -> list[float]:
    """The growth of the peak, in bytes a parameter: from the start, and from after a tiny model's steps."""
    starts = []
    for own in (replace(settings, scale=settings.scale / 1024), settings):
        starts.append(peak_bytes(settings))
        model = _network(own, torch.bfloat16, 48)
        optimizer = optim.AdamW(model.parameters(), **keywords)
        if load and own is settings:
            optimizer.load_state_dict(torch.load(load, map_location="cpu"))
        for _ in range(3):
            _step(model, optimizer, 1, passes=2 if "max_grad_norm" in keywords else 1)
    if save:
        torch.save(optimizer.state_dict(), save)
    return [(peak_bytes(settings) - start) / sum(map(torch.numel, model.parameters())) for start in starts]


_PEAKS: dict[str, tuple[Keywords, tuple[float, ...]]] = {
    "masters, clipping": (_MASTERS, ()),
    "int8 state, clipping": (_CLIP | _INT8, ()),
    "int8 state and gradients, clipping": (_CLIP | _INT8 | _CODED, (5.5,)),
    "int4 state, int8 gradients, clipping": (_CLIP | _INT4 | _CODED, (4.5,)),
    "int8 state, in backward": ({**_INT8, **_EARLY}, (4.3,)),
    "int4 state, in backward": ({**_INT4, **_EARLY}, (3.3,)),
    "masters, clipping, on disk, in backward": (_MASTERS | _ON_DISK | _EARLY, (2.5,)),
}


def _peaks(settings: Settings) -> Iterator[Table]:
    title = "Growth of the peak memory in a new process, for AdamW on 201M bfloat16 parameters"
    note = "The libraries and the compiler are a fixed cost of the first step. Clipped steps have two passes."
    table = Table("peak", title, [Column("with_libraries", "with the libraries", ".2f"), _BYTES], [note])
    for name, (keywords, targets) in _PEAKS.items():
        cold, warm = in_new_process(_peak, settings, keywords)
        table.add(name, targets, with_libraries=cold, bytes_per_parameter=warm)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        trained, _ = in_new_process(_peak, settings, _MASTERS, f"{folder}/optimizer.pt")
        resumed, _ = in_new_process(_peak, settings, _MASTERS, "", f"{folder}/optimizer.pt")
    resume = Table("resume", "The peak at resume, against training's", [RATIO])
    resume.add("masters, clipping", [1.1], ratio=resumed / trained)
    yield from (table, resume)


def _rewriting(file: Any, length: int) -> Work:
    """Reads a file and writes it back, through a buffer that stays in the cache."""
    buffer = bytearray(4 << 20)
    for _ in range(0, length, len(buffer)):
        file.write(buffer)

    def work() -> None:
        for offset in range(0, length, len(buffer)):
            os.preadv(file.fileno(), [buffer], offset)
            os.pwrite(file.fileno(), buffer, offset)

    return work


def memory(settings: Settings) -> Iterator[Table]:
    yield from _peaks(settings)
    title = "Low-bit AdamW against torch's fused bfloat16, milliseconds a step on 32M elements"
    table = Table("low_bit", title, PAIR)
    for row in ((768,), (257,), (53,), (8,), (1,), (1, 3, 3)):
        shape = (settings.scaled((1 << 22) // torch.Size(row).numel()), *row)
        params = workload.parameters(settings, 8 * [shape], "bfloat16")
        for dtype, target in (("int8", 1.1), ("int4", 1.5)):
            times = race(optim.AdamW(params, state_dtype=dtype).step, _fused(params), settings)
            table.add(f"{dtype}, rows of {row}", [target if row == (768,) else 2 * target], **times)
    yield table

    def training(dtype: torch.dtype, passes: int, keywords: Keywords) -> Work:
        model = _network(settings, dtype, layers=8)
        optimizer = optim.AdamW(model.parameters(), **keywords)
        return lambda: _step(model, optimizer, 8192 if settings.on_gpu else 128, passes)

    note = "Disk is set against reading and writing the same bytes there. Both go through the page cache."
    heads = [Column("stepfuse_ms", "with"), Column("torch_ms", "without"), RATIO]
    table = Table("memory_costs", "What saving memory costs, in milliseconds", heads, [note])
    early, late = (training(torch.float32, 1, keywords) for keywords in (_EARLY, {}))
    table.add("a whole step in backward", [1.03], **race(early, late, settings))
    fast = products.working_dtype(torch.bfloat16, torch.device(settings.device))  # for fast products
    coded, plain = (training(fast, 2, _CLIP | _INT8 | keywords) for keywords in (_CODED, {}))
    table.add("a clipped step of two passes with int8 gradients", [1.05], **race(coded, plain, settings))
    params = workload.parameters(settings, dtype="bfloat16")
    with tempfile.TemporaryFile(dir=".", buffering=0) as file:
        on_disk = optim.AdamW(params, master_weights=True, **_ON_DISK).step
        rewrite = _rewriting(file, 10 * sum(map(torch.numel, params)))
        table.add("a step on disk", [1.3], **race(on_disk, rewrite, settings))
    yield table


def _model_peak(settings: Settings, case: Any, recipe: Keywords | str) -> dict[str, float]:
    """The growth of the peak from before the model exists."""
    importlib.import_module("transformers.models.llama.modeling_llama")
    start, model = peak_bytes(settings), language_models.build(case, settings)
    if isinstance(recipe, dict):
        fuse(model)
        optimizer: Any = optim.AdamW(model.parameters(), **recipe)
    elif recipe == "torch":
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    else:
        optimizer = importlib.import_module("bitsandbytes").optim.AdamW8bit(model.parameters())
    tokens = torch.randint(model.config.vocab_size, (case.sequences, case.length), device=model.device)
    for _ in range(2):
        for _ in range(2):
            model(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    growth = peak_bytes(settings) - start
    return {"gigabytes": growth / 1e9, "bytes_per_parameter": growth / model.num_parameters()}


def peaks(settings: Settings) -> Iterator[Table]:
    case = language_models.Case("Llama 3.2 1B" if settings.shapes == "llama1b" else "SmolLM2-135M", 1, 4)
    title = f"Growth of the peak memory for AdamW, with clipping and two accumulated passes: {case}"
    note = "torch's state is bfloat16, and bitsandbytes' has 8 bits."
    table = Table("model_peaks", title, [Column("gigabytes", "GB", ".2f"), _BYTES], [note])
    recipes: dict[str, Keywords | str] = {
        "torch": "torch",
        "bitsandbytes": "bitsandbytes",
        "int8 state": _INT8,
    }
    recipes |= {"int8 state and gradients": _INT8 | _CODED, "int4 state, int8 gradients": _INT4 | _CODED}
    for name, recipe in recipes.items():
        try:
            table.add(name, (), **in_new_process(_model_peak, settings, case, recipe))
        except Failure as failure:
            table.skip(name, str(failure))
    yield table
