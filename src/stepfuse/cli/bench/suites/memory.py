"""Peak memory of training and of resuming, and what the keywords that save it cost in time."""

from __future__ import annotations

import dataclasses
import os
import tempfile
from typing import Any

import torch
from torch import nn

from stepfuse import optim
from stepfuse.cli.bench import columns, workload
from stepfuse.cli.bench.fresh import in_new_process, peak_bytes
from stepfuse.cli.bench.report import Column, Table
from stepfuse.cli.bench.settings import Settings
from stepfuse.cli.bench.timing import Work, medians, progress

_WIDTH, _LAYERS = 2048, 48  # 201M parameters
_INT8, _INT4 = {"state_dtype": "int8"}, {"state_dtype": "int4"}
_CODED = {"grad_dtype": "int8", "max_grad_norm": 1.0}
_MASTERS = {"master_weights": True, "max_grad_norm": 1.0}
_ON_DISK: dict[str, Any] = {"offload": "disk", "offload_dir": "."}  # /tmp is often in memory
_PEAKS: dict[str, tuple[dict[str, Any], tuple[float, ...]]] = {
    "masters, clipping": (_MASTERS, ()),
    "stochastic, int8": (_INT8, ()),
    "stochastic, int8, int8 gradients, clipping": ({**_INT8, **_CODED}, (5.5,)),
    "stochastic, int4, int8 gradients, clipping": ({**_INT4, **_CODED}, (4.5,)),
    "stochastic, int8, in backward": ({**_INT8, "in_backward": True}, (4.3,)),
    "stochastic, int4, in backward": ({**_INT4, "in_backward": True}, (3.3,)),
    "masters, clipping, on disk, in backward": ({**_MASTERS, **_ON_DISK, "in_backward": True}, (2.5,)),
}
_ROWS = ((768,), (257,), (53,), (8,), (1,), (1, 3, 3))  # the shapes after their first axis


def _network(settings: Settings, dtype: torch.dtype, layers: int = _LAYERS) -> nn.Module:
    width = max(8, round(_WIDTH * settings.scale**0.5))
    return nn.Sequential(*(nn.Linear(width, width, False, settings.device, dtype) for _ in range(layers)))


def _step(model: Any, optimizer: Any, tokens: int = 1, passes: int = 1) -> None:
    def backward() -> None:
        weight = model[0].weight
        hidden = weight.new_ones(tokens, len(weight))
        for layer in model:
            hidden = hidden + layer(hidden).tanh()
        hidden.float().square().mean().backward()

    with optimizer.accumulating():
        for _ in range(passes - 1):
            backward()
    backward()
    optimizer.step()
    optimizer.zero_grad()


def _peak(settings: Settings, keywords: dict[str, Any], save: str = "", load: str = "") -> list[float]:
    """The growth of the peak, in bytes a parameter: from the start, and from after a tiny model's steps."""
    starts = []
    for own in (dataclasses.replace(settings, scale=settings.scale / 1024), settings):
        starts.append(peak_bytes(settings))
        model = _network(own, torch.bfloat16)
        optimizer = optim.AdamW(model.parameters(), **keywords)
        if load and own is settings:
            optimizer.load_state_dict(torch.load(load, map_location="cpu"))
        for _ in range(3):
            _step(model, optimizer, passes=2 if "max_grad_norm" in keywords else 1)
    if save:
        torch.save(optimizer.state_dict(), save)
    return [(peak_bytes(settings) - start) / workload.elements(list(model.parameters())) for start in starts]


def _peaks(settings: Settings) -> list[Table]:
    title = "Growth of the peak memory in a new process, for AdamW on 201M bfloat16 parameters"
    heads = [Column("with_libraries", "with the libraries", ".2f")]
    heads.append(Column("bytes_per_parameter", "bytes a parameter", ".2f"))
    note = "The libraries and the compiler are a fixed cost of the first step. Clipped steps have two passes."
    table = Table("peak", title, heads, [note])
    for name, (keywords, targets) in _PEAKS.items():
        progress(f"  {name}")
        cold, warm = in_new_process(_peak, settings, keywords)
        table.add(name, targets, with_libraries=cold, bytes_per_parameter=warm)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        path = os.path.join(folder, "optimizer.pt")
        trained, _ = in_new_process(_peak, settings, _MASTERS, path)
        resumed, _ = in_new_process(_peak, settings, _MASTERS, "", path)
    resume = Table("resume", "The peak at resume, against training's", [Column("ratio", "ratio", ".2f")])
    resume.add("masters, clipping", (1.1,), ratio=resumed / trained)
    return [table, resume]


def _low_bit(settings: Settings) -> Table:
    title = "Low-bit AdamW with stochastic rounding against torch's fused bfloat16, milliseconds a step"
    table = Table("low_bit", title, columns.PAIR, ["Each shape has 32M elements."])
    narrow = dataclasses.replace(settings, dtype="bfloat16")
    for row in _ROWS:
        params = workload.parameters(
            narrow, [(settings.scaled((1 << 22) // torch.Size(row).numel()), *row)] * 8
        )
        works = {own: optim.AdamW(params, state_dtype=own).step for own in ("int8", "int4")}
        times = medians({**works, "torch": torch.optim.AdamW(params, fused=True).step}, settings)
        for own, target in (("int8", 1.1), ("int4", 1.5)):
            targets = (target if row == (768,) else 2 * target,)
            table.add(
                f"{own}, (N, {', '.join(map(str, row))})", targets, **columns.pair(times[own], times["torch"])
            )
    return table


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


def _costs(settings: Settings) -> Table:
    heads = [
        Column("with_ms", "with", ".1f"),
        Column("without_ms", "without", ".1f"),
        Column("ratio", "ratio", ".2f"),
    ]
    note = "Disk is set against reading and writing the same bytes there. Both go through the page cache."
    table = Table("memory_costs", "What saving memory costs, in milliseconds", heads, [note])

    def add(name: str, target: float, ours: Work, other: Work) -> None:
        times = medians({"with": ours, "without": other}, settings)
        ratio = times["with"] / times["without"]
        table.add(name, (target,), with_ms=times["with"], without_ms=times["without"], ratio=ratio)

    def training(dtype: torch.dtype, passes: int, **keywords: Any) -> Work:
        model = _network(settings, dtype, layers=8)
        optimizer = optim.AdamW(model.parameters(), **keywords)
        return lambda: _step(model, optimizer, 8192 if settings.on_gpu else 128, passes)

    add("a whole step in backward", 1.03, *(training(torch.float32, 1, in_backward=f) for f in (True, False)))
    coded, plain = (
        training(torch.bfloat16, 2, **_INT8, **{**_CODED, "grad_dtype": d}) for d in ("int8", None)
    )
    add("a clipped step of two passes with int8 gradients", 1.05, coded, plain)
    params = workload.parameters(dataclasses.replace(settings, dtype="bfloat16"))
    with tempfile.TemporaryFile(dir=".", buffering=0) as file:
        on_disk = optim.AdamW(params, master_weights=True, **_ON_DISK).step
        add("a step on disk", 1.3, on_disk, _rewriting(file, 10 * workload.elements(params)))
    return table


def run(settings: Settings) -> list[Table]:
    return [*_peaks(settings), _low_bit(settings), _costs(settings)]
