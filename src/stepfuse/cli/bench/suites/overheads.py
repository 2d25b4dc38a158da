"""What a step costs besides its bytes: small tensors, changes between steps, the start, and other sizes."""

import itertools
import math
import os
import tracemalloc
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from stepfuse.cli.bench import catalog, workload
from stepfuse.cli.bench.fresh import in_new_process, peak_bytes
from stepfuse.cli.bench.report import PAIR, RATIO, STEPFUSE, Column, Table
from stepfuse.cli.bench.settings import Settings, Shape
from stepfuse.cli.bench.timing import Work, medians, milliseconds, queued_medians, race, using_threads
from stepfuse.cli.bench.workload import OURS, TORCH

_SECONDS = [Column("seconds", "seconds", ".3f")]


def small(settings: Settings) -> Iterator[Table]:
    params = workload.parameters(replace(settings, shapes="small"))
    # A prime number of copies, so that no contender meets the same one at each of its turns.
    copies = itertools.cycle([[torch.randn_like(param) for param in params] for _ in range(7)])

    def move_gradients() -> None:  # as `zero_grad()` and `backward()` do
        for param, grad in zip(params, next(copies)):
            param.grad = grad.detach()

    title = f"Milliseconds a step: {len(params):,} tensors of {params[0].numel()} elements, {settings.dtype}"
    table = Table("small", title, [STEPFUSE, *TORCH, RATIO])
    for name in settings.named(["AdamW"], catalog.NOT_DENSE):
        steps, targets = workload.contenders(name, params, settings), (0.75, 0.4) if name == "AdamW" else ()
        for label, before in ((name, None), (f"{name}, new gradient tensors each step", move_gradients)):
            table.add(label, targets, **workload.against_torch(medians(steps, settings, before)))
    yield table
    steps = workload.contenders("AdamW", workload.parameters(replace(settings, shapes="lora")), settings)
    table = Table(
        "lora", f"Milliseconds against torch's fused step: 448 LoRA matrices, {settings.dtype}", PAIR
    )
    for label, measure in (("alone", medians), ("queued", queued_medians))[: 1 + settings.on_gpu]:
        table.add(f"AdamW, {label}", [1.0], **race(steps[OURS], steps["fused"], settings, measure))
    yield table


def changes(settings: Settings) -> Iterator[Table]:
    params = workload.parameters(settings, [(4096,)] * settings.scaled(300))
    ours, theirs = workload.make("AdamW", params), torch.optim.AdamW(params, foreach=False)
    turns = itertools.cycle(params)

    def rebind() -> None:
        param = next(turns)
        param.data = param.data.clone()

    def flip(optimizer: torch.optim.Optimizer) -> None:
        group = optimizer.param_groups[0]
        group["weight_decay"] = 0.0 if group["weight_decay"] else 0.01
        optimizer.step()

    title = f"AdamW against torch's loop, milliseconds a step: {len(params)} tensors of 4,096 elements"
    table, rebinding = Table("changes", title, PAIR), partial(medians, before=rebind)
    table.add("one p.data rebound", [1.0], **race(ours.step, theirs.step, settings, rebinding))
    table.add("a branch flipped", [1.0], **race(partial(flip, ours), partial(flip, theirs), settings))
    yield table


def _first_steps(settings: Settings, names: list[str], variant: str, shapes: list[Shape]) -> list[float]:
    """Seconds from each optimizer's construction to the end of its first step."""
    params = workload.parameters(settings, shapes)

    def start(name: str) -> None:
        workload.make(name, params, variant).step()

    return [milliseconds(partial(start, name), settings) / 1e3 for name in names]


def allocated_bytes(work: Work) -> int:
    """All that torch allocates during one call, plus the peak of Python's and NumPy's during another."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would announce each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results is not None
    by_torch = sum(max(0, e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    tracemalloc.start()
    work()
    _, by_python = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return by_torch + by_python


def _warm_kilobytes(settings: Settings, name: str, keywords: dict[str, Any]) -> float:
    optimizer = workload.make(name, workload.parameters(settings), **keywords)
    optimizer.step()
    optimizer.step()
    return allocated_bytes(optimizer.step) / 1e3


def startup(settings: Settings) -> Iterator[Table]:
    note = "The rules share one new process, so the first also pays for the native loop that all of them use."
    table = Table("compile", "Seconds to trace and compile a rule, and step 64 elements", _SECONDS, [note])
    names = settings.named(catalog.DENSE, catalog.NOT_DENSE)
    for name, seconds in zip(names, in_new_process(_first_steps, settings, names, OURS, [(8, 8)])):
        table.add(name, () if settings.on_gpu else [0.3], seconds=seconds)
    yield table
    table = Table("first_step", f"Seconds to the end of AdamW's first step: {settings.subject}", _SECONDS)
    for label, variant in {OURS: OURS, "torch default": "default", "torch fused": "fused"}.items():
        table.add(label, seconds=in_new_process(_first_steps, settings, ["AdamW"], variant, [])[0])
    yield table
    labels = {"tenth_kb": "a tenth of the size", "full_kb": "full size", "growth_kb": "growth"}
    heads = [Column(key, label, ",.1f") for key, label in labels.items()]
    table = Table("allocation", f"Kilobytes that a warm step allocates: {settings.subject}", heads)
    cases: dict[str, Any] = {
        name: (name, {}) for name in settings.named(["AdamW", "LAMB"], catalog.NOT_DENSE)
    }
    cases["AdamW, clipping, int8"] = "AdamW", {"max_grad_norm": 1, "state_dtype": "int8"}
    cases["torch's default AdamW"] = "AdamW", {"variant": "default"}
    for label, case in cases.items():
        tenth, full = (_warm_kilobytes(replace(settings, scale=settings.scale / n), *case) for n in (10, 1))
        targets = () if "torch" in label else [4.0]  # Python's own small objects vary by about so much
        table.add(label, targets, tenth_kb=tenth, full_kb=full, growth_kb=full - tenth)
    yield table


def _peak_megabytes(settings: Settings, name: str, variant: str, shapes: Sequence[Shape]) -> float:
    params = workload.parameters(settings, shapes)
    before, optimizer = peak_bytes(settings), workload.make(name, params, variant)
    optimizer.step()
    optimizer.step()
    return (peak_bytes(settings) - before) / 1e6


def scaling(settings: Settings) -> Iterator[Table]:
    full, subject = settings.model_shapes(), f"{settings.subject}, {settings.dtype}"
    threads = {} if settings.on_gpu else {"one thread": 1, "two threads": 2}
    sizes: dict[str, list[Shape]] = {
        "full size": full,
        "a tenth of the size": replace(settings, scale=settings.scale / 10).model_shapes(),
        "ten times the tensors, same size": [(max(1, math.prod(shape) // 10),) for shape in 10 * full],
    }
    for name in settings.named(["AdamW"], catalog.NOT_DENSE):
        variants = [variant for variant in workload.variants(name, settings) if variant != "foreach"]
        heads = [Column(f"{own}_mb", own if own == OURS else f"torch {own}", ",.0f") for own in variants]
        memory = Table("peak_memory", f"{name}'s peak megabytes beyond the weights and gradients", heads)
        speed = Table("scaling", f"{name}, milliseconds a step: {subject}", [STEPFUSE, *TORCH, RATIO])
        for label in (*threads, *sizes):
            with using_threads(threads.get(label)):
                steps = workload.contenders(name, workload.parameters(settings, sizes.get(label)), settings)
                speed.add(label, **workload.against_torch(medians(steps, settings)))
        for label, shapes in sizes.items():
            peaks = {f"{v}_mb": in_new_process(_peak_megabytes, settings, name, v, shapes) for v in variants}
            memory.add(label, (), **peaks)
        yield from (speed, memory)
