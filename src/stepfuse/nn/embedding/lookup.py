"""A lookup that autograd can run backward, whatever has happened to the table in between."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.autograd.function import once_differentiable

from stepfuse.bridge.tensors import private
from stepfuse.nn.embedding import edits, gradient
from stepfuse.nn.embedding.change import Change
from stepfuse.nn.embedding.store import Store


def find(store: Store, keys: np.ndarray, insert: bool, repeats: np.ndarray | None) -> np.ndarray:
    """The keys' slots, or -1."""
    # Activation checkpointing repeats a lookup during backward, and that is no new sighting.
    if insert and private.backward_pass() == -1:
        return edits.visit(store, keys, repeats)
    return store.index.find(keys)


def _is_captured(accumulator: Any) -> bool:
    """Whether this is `torch.autograd.grad`, which wants the gradient back and `.grad` left alone."""
    try:
        private.will_run(accumulator)
    except RuntimeError:  # it refuses to answer for a leaf in just that case
        return True
    return False


class Lookup(torch.autograd.Function):
    """Backward writes `.grad` itself: autograd would insist on the size that the weight once had."""

    @staticmethod
    def forward(
        ctx: Any,
        weight: torch.Tensor,
        store: Store,
        keys: np.ndarray,
        insert: bool,
        repeats: np.ndarray | None,
    ) -> torch.Tensor:
        def read() -> torch.Tensor:
            slots = find(store, keys, insert, repeats)
            ctx.store, ctx.departures = store, store.departures
            ctx.keys, ctx.slots, ctx.generations = keys, slots, store.index.generations[slots]
            return store.read(keys, slots)

        return store.run(read)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, rows: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return ctx.store.run(_deliver, ctx, rows), None, None, None, None


def _deliver(ctx: Any, rows: torch.Tensor) -> torch.Tensor | None:
    """Adds the rows' gradient to `.grad`, or returns it, for the keys that have kept their slots."""
    store, slots = ctx.store, ctx.slots
    kept = slots >= 0
    if store.departures != ctx.departures:
        kept &= store.index.find(ctx.keys) == slots
        kept[kept] = store.index.generations[slots[kept]] == ctx.generations[kept]
    if not kept.all():
        slots, rows = slots[kept], rows[torch.from_numpy(kept)]
    grad = gradient.summed(store.weight, store.beside(slots), rows.to(store.weight.device))
    if _is_captured(ctx.next_functions[0][0]):
        return grad
    change = Change()
    edits.touch(change, store, slots)
    gradient.accumulate(change, store.weight, grad)
    store.commit(change)
    return None
