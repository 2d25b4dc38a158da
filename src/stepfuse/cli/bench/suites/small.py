"""Many small tensors, where a step's cost is its checks and calls."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

from torch.nn import Parameter

from stepfuse.cli.bench import catalog, columns, workload
from stepfuse.cli.bench.report import Table
from stepfuse.cli.bench.settings import Settings
from stepfuse.cli.bench.timing import Work, medians, progress, queued_medians


def _gradient_mover(params: Sequence[Parameter]) -> Work:
    """Gives each parameter its gradient at another address, as `zero_grad()` and `backward()` do."""
    grads = [param.grad for param in params if param.grad is not None]
    # A prime number of copies, so that no contender meets the same one at each of its turns.
    copies = itertools.cycle([[grad.clone() for grad in grads] for _ in range(7)])

    def move() -> None:
        for param, grad in zip(params, next(copies)):
            param.grad = grad.detach()

    return move


def _adapters(settings: Settings) -> Table:
    params = workload.parameters(dataclasses.replace(settings, shapes="lora"))
    title = (
        f"AdamW against torch's fused AdamW, in milliseconds: {len(params)} LoRA matrices, {settings.dtype}"
    )
    table = Table("lora", title, columns.PAIR)
    steps = {
        "ours": workload.ours("AdamW", params).step,
        "torch": workload.theirs("AdamW", params, "fused").step,
    }
    for name, measure in (("alone", medians), ("queued", queued_medians))[: 1 + settings.on_gpu]:
        times = measure(steps, settings)
        table.add(f"AdamW, {name}", [1.0], **columns.pair(times["ours"], times["torch"]))
    return table


def run(settings: Settings) -> list[Table]:
    settings = dataclasses.replace(settings, shapes="small")
    params = workload.parameters(settings)
    title = f"Milliseconds a step: {len(params):,} tensors of {params[0].numel()} elements, {settings.dtype}"
    table = Table("small", title, [columns.STEPFUSE, *columns.TORCH, columns.RATIO])
    for name in settings.named(["AdamW"], catalog.NOT_DENSE):
        progress(f"  {name}")
        steps = workload.contenders(name, params, settings)
        targets = (0.75, 0.4) if name == "AdamW" else ()
        table.add(name, targets, **workload.against_torch(medians(steps, settings)))
        moving = medians(steps, settings, before=_gradient_mover(params))
        table.add(f"{name}, new gradient tensors each step", targets, **workload.against_torch(moving))
    return [table, _adapters(settings)]
