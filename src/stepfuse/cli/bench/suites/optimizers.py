"""Each optimizer's step against torch's or its own package's, and against the memory limit."""

import importlib.util
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from stepfuse.cli.bench import catalog, workload
from stepfuse.cli.bench.report import PAIR, RATIO, STEPFUSE, Column, Table, pair
from stepfuse.cli.bench.settings import Settings, gpt2_matrices, llama_matrices
from stepfuse.cli.bench.timing import Work, medians, race, repeat
from stepfuse.cli.bench.workload import LIMIT, OURS, TORCH
from stepfuse.cli.demo.model import Transformer, loss_of
from stepfuse.compat import mindspore, paddle

_MOMENTUM = {"learning_rate": 1e-3, "momentum": 0.9}
# Each class, the name of its argument for the parameters, its other arguments, and the optimizer of ours
# that must move the same bytes.
_PORTS: dict[str, tuple[Any, str, dict[str, float], str]] = {
    "mindspore.Adam": (mindspore.Adam, "params", {}, "Adam"),
    "mindspore.LazyAdam": (mindspore.LazyAdam, "params", {}, "Adam"),
    "mindspore.AdamWeightDecay": (mindspore.AdamWeightDecay, "params", {"weight_decay": 0.01}, "AdamW"),
    "mindspore.AdamOffload": (mindspore.AdamOffload, "params", {}, "Adam"),
    "mindspore.AdaMax": (mindspore.AdaMax, "params", {}, "Adamax"),
    "mindspore.ASGD": (mindspore.ASGD, "params", {}, "ASGD"),
    "mindspore.Momentum": (mindspore.Momentum, "params", _MOMENTUM, "SGD"),
    "paddle.AdamW": (paddle.AdamW, "parameters", {}, "AdamW"),
    "paddle.Adam": (paddle.Adam, "parameters", {}, "Adam"),
    "paddle.Momentum": (paddle.Momentum, "parameters", _MOMENTUM, "SGD"),
    "paddle.LarsMomentum": (paddle.LarsMomentum, "parameter_list", _MOMENTUM, "LARS"),
}
_PACKAGES = {"AdamWScheduleFree": "schedulefree", "Prodigy": "prodigyopt", "CAME": "came_pytorch"}
_PERIOD = 10  # SOAP refreshes its bases once in this many steps, so a sample takes them all


def _limit_table(name: str, settings: Settings, peers: list[Column]) -> Table:
    title = f"Milliseconds a step: {settings.subject}, {settings.dtype}"
    yardstick = "a device-to-device copy" if settings.on_gpu else "torch's in-place add_"
    note = f"The limit is the time to move the rule's bytes per element at the speed of {yardstick}."
    return Table(name, title, [STEPFUSE, *peers, *LIMIT], [note])


def _bounds(settings: Settings, *on_cpu: float) -> tuple[float, ...]:
    """Targets for the time over the limit, which says nothing of tensors that stay in the cache."""
    if settings.shapes in ("small", "lora"):
        return ()
    return (1.15,) if settings.on_gpu else on_cpu


def dense(settings: Settings) -> Iterator[Table]:
    params, table = workload.parameters(settings), _limit_table("dense", settings, TORCH)
    table.notes.append("SGD has momentum 0.9, and `custom` is AdaBelief, written as a user's own rule.")
    fused = Table("fused", "AdamW against torch's fused AdamW, in milliseconds", PAIR)
    for name in settings.named(catalog.DENSE, catalog.NOT_DENSE):
        steps = workload.contenders(name, params, settings)
        times, limit = workload.against_limit(name, steps, params, settings)
        table.add(name, _bounds(settings, 1.2, 1.05), **workload.against_torch(times) | limit)
        if name == "AdamW":
            fused.add(name, [1.0 if settings.on_gpu else 1.05], **pair(times[OURS], times["fused"]))
        if name == "AdamW" and settings.on_gpu:
            fused.add("AdamW, alone", [1.0], **race(steps[OURS], steps["fused"], settings))
            fused.notes.append("A step alone starts and ends on an idle GPU. All other steps are queued.")
        del steps  # their state takes gigabytes
    yield from (table, fused)


def compat(settings: Settings) -> Iterator[Table]:
    params, table = workload.parameters(settings), _limit_table("compat", settings, [])
    named = [(f"weight{index}", param) for index, param in enumerate(params)]
    for name, (kind, keyword, arguments, twin) in _PORTS.items():
        if not (settings.on_gpu and kind is mindspore.AdamOffload):  # which runs on the host
            steps = {OURS: kind(**{keyword: named}, **arguments).step}
            _, values = workload.against_limit(twin, steps, params, settings)
            table.add(name, _bounds(settings, 1.2), **values)
    yield table


def matrix(settings: Settings) -> Iterator[Table]:
    title = f"Adafactor and Muon, milliseconds a step, {settings.dtype}"
    table, limit = (
        Table("matrix", title, [STEPFUSE, *TORCH, RATIO]),
        _limit_table("matrix_limit", settings, []),
    )
    names = [name for name in settings.optimizers if name in catalog.MATRIX] or catalog.MATRIX
    if "Adafactor" in names:
        params = workload.parameters(settings)
        steps = workload.contenders("Adafactor", params, settings)
        times, values = workload.against_limit("Adafactor", steps, params, settings)
        table.add("Adafactor", [0.5], **workload.against_torch(times))
        limit.add("Adafactor", [1.4], **values)
    small, count = (settings.scaled(64), settings.scaled(256)), 4 if settings.on_gpu else 1
    cases: dict[str, Any] = {f"Muon, 48 matrices of {small[0]} x {small[1]}": (48 * [small], 0.6)}
    for width in (768, 2048) if settings.on_gpu else (256, 768):
        block = llama_matrices if width == 2048 else gpt2_matrices
        cases[f"Muon, width {settings.scaled(width)}"] = count * block(settings.scaled(width)), 0.9
    table.notes.append(
        f"At each width, Muon has the matrices of {count} of GPT-2's blocks, or Llama's at 2,048."
    )
    for label, (shapes, target) in cases.items() if "Muon" in names else ():
        times = medians(
            workload.contenders("Muon", workload.parameters(settings, shapes), settings), settings
        )
        table.add(label, [target], **workload.against_torch(times))
        if "width" in label and times["default"] > 100:
            break  # on a CPU without bfloat16 products, torch's would take minutes at the next width
    yield from (table, limit)


def _with_package(name: str, params: Any, count: int = 1) -> dict[str, Work]:
    optimizers, package = {OURS: workload.make(name, params)}, _PACKAGES.get(name, "pytorch_optimizer")
    if importlib.util.find_spec(package):
        optimizers[package] = getattr(importlib.import_module(package), name)(
            params, **catalog.hypers_of(name)
        )
    for optimizer in optimizers.values():
        getattr(optimizer, "train", lambda: None)()
    return {key: partial(repeat, optimizer.step, count) for key, optimizer in optimizers.items()}


def published(settings: Settings) -> Iterator[Table]:
    limit, note = _limit_table("published_limit", settings, []), f"SOAP's times are for {_PERIOD} steps."
    table = Table("published", limit.title, [STEPFUSE, Column("torch_ms", "its package"), RATIO], [note])

    def add(label: str, name: str, times: dict[str, float], *targets: float) -> None:
        if (package := _PACKAGES.get(name, "pytorch_optimizer")) in times:
            table.add(label, targets, **pair(times[OURS], times[package]))
        else:
            table.skip(label, f"its package is not installed (pip install {package.replace('_', '-')}).")

    for name in [name for name in settings.optimizers if name in catalog.PUBLISHED] or catalog.PUBLISHED:
        if name != "SOAP":
            params = workload.parameters(settings)
            times, values = workload.against_limit(name, _with_package(name, params), params, settings)
            add(name, name, times)
            limit.add(name, _bounds(settings, 1.3), **values)
            continue
        for depth, width in ((1, 384), (3, 192), (12, 64)):
            params = workload.parameters(settings, depth * gpt2_matrices(settings.scaled(width)))
            times = medians(_with_package(name, params, _PERIOD), settings)
            add(f"SOAP, {depth} of GPT-2's blocks at width {width}", name, times, 0.8)
    yield from (table, limit)


def training(settings: Settings) -> Iterator[Table]:
    words = settings.scaled(50257)
    model = Transformer(12 * settings.scaled(64), 6, 12, 1024, words, is_tied=True).to(settings.device)
    params, rate = list(model.parameters()), 1e-6  # low, so that many steps leave the numbers ordinary

    def backward(sequences: int) -> None:
        tokens = torch.randint(words, (sequences, 128), device=settings.device)
        model.zero_grad()
        loss_of(model, (tokens, tokens)).backward()

    passes = {f"{n * 128:,} tokens": partial(backward, n) for n in (1, 8, 64)[: 2 + settings.on_gpu]}
    ours = workload.make("AdamW", params, lr=rate, max_grad_norm=1.0).step
    times = medians({**passes, OURS: ours, "torch": workload.clipped(params, lr=rate, fused=True)}, settings)
    title = "Milliseconds a training step with only the optimizer changed: DistilGPT2's dimensions, float32"
    table = Table("training", title, PAIR, ["Each is forward and backward, plus AdamW with clipping."])
    for name in passes:
        table.add(name, (), **pair(times[name] + times[OURS], times[name] + times["torch"]))
    yield table
