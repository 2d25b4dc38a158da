"""Lookups that autograd can run backward, whatever has happened to the table in between.

For bags, each distinct key is looked up once, so no array holds a row for every key of a batch.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from stepfuse.bridge.tensors import private
from stepfuse.nn.embedding.arguments import flat_keys
from stepfuse.nn.embedding.store import Store

_MODES = ("sum", "mean", "max")


class Lookup(torch.autograd.Function):
    """Backward writes `.grad` itself: autograd would insist on the size that the weight once had."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, store: Store, keys: np.ndarray, insert: bool, repeats: np.ndarray | None
    ) -> Tensor:
        def read() -> Tensor:
            # Activation checkpointing repeats a lookup during backward, and that is no new sighting.
            is_sighting = insert and private.backward_pass() == -1
            slots = store.visit(keys, repeats) if is_sighting else store.index.find(keys)
            ctx.store, ctx.departures = store, store.departures
            ctx.keys, ctx.slots, ctx.generations = keys, slots, store.index.generations[slots]
            return store.read(keys, slots)

        return store.run(read)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, rows: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.store.run(_deliver, ctx, rows), None, None, None, None


def _deliver(ctx: Any, rows: Tensor) -> Tensor | None:
    """Adds the rows' gradient to `.grad`, or returns it, for the keys that have kept their slots."""
    store, slots = ctx.store, ctx.slots
    kept = slots >= 0
    if store.departures != ctx.departures:
        kept &= store.index.find(ctx.keys) == slots
        kept[kept] = store.index.generations[slots[kept]] == ctx.generations[kept]
    if not kept.all():
        slots, rows = slots[kept], rows[torch.from_numpy(kept)]
    grad = store.summed(store.beside(slots), rows.to(store.weight.device))
    try:
        private.will_run(ctx.next_functions[0][0])
    except RuntimeError:  # it refuses just under `torch.autograd.grad`, which wants `.grad` left alone
        return grad
    store.accumulate(slots, grad)
    return None


def bag_starts(offsets: Any, shape: tuple[int, ...], include_last_offset: bool) -> np.ndarray:
    """Where each bag starts among the flat keys, and then their number."""
    if len(shape) == 2 and offsets is None:
        return np.arange(shape[0] + 1, dtype=np.int64) * shape[1]
    if len(shape) != 1 or offsets is None:
        raise ValueError(
            f"keys has shape {shape}, and offsets is {'missing' if offsets is None else 'given'}. Give a "
            "vector of keys with offsets, or a matrix of keys without."
        )
    given, given_shape = flat_keys(offsets, "offsets")
    found = given if include_last_offset else np.append(given, shape[0])
    is_vector = len(given_shape) == 1 and len(found) > 0
    if not (is_vector and found[0] == 0 and found[-1] == shape[0] and (found[:-1] <= found[1:]).all()):
        end = "ends at" if include_last_offset else "stays within"
        raise ValueError(
            f"offsets={np.array2string(given.reshape(given_shape), threshold=12)} does not cut {shape[0]} "
            f"keys into bags. Give a vector that starts at 0, never falls, and {end} {shape[0]}."
        )
    return found


def checked_weights(weights: Any, mode: str, shape: tuple[int, ...], like: Tensor) -> Tensor | None:
    """The keys' factors, if there are any, as a vector."""
    if mode not in _MODES:
        raise ValueError(f"mode={mode!r} is not supported. Give one of {_MODES}.")
    if weights is None:
        return None
    if mode != "sum":
        raise ValueError(f'per_sample_weights cannot be combined with mode={mode!r}. Give mode="sum".')
    if not (isinstance(weights, Tensor) and weights.is_floating_point() and weights.layout is torch.strided):
        kind = getattr(weights, "dtype", type(weights).__name__)
        raise TypeError(f"per_sample_weights is of type {kind}. Give a dense floating-point tensor.")
    if weights.shape != shape:
        raise ValueError(f"per_sample_weights has shape {tuple(weights.shape)}. Give the keys' own, {shape}.")
    return weights.to(like.device, torch.promote_types(like.dtype, torch.float32)).reshape(-1)


class Distinct:
    """A batch's `keys` without repeats, and how many `repeats` each had.

    `places` has the place in `keys` of each of the batch's, and `order` the batch's positions sorted by key.
    """

    def __init__(self, batch: np.ndarray) -> None:
        ordered, self.order = torch.sort(torch.from_numpy(batch), stable=True)
        keys, places, repeats = torch.unique_consecutive(ordered, return_inverse=True, return_counts=True)
        self.keys, self.repeats = keys.numpy(), repeats.numpy()
        self.places = torch.empty_like(places).scatter_(0, self.order, places)


def _sums(rows: Tensor, places: Tensor, starts: Tensor, weights: Tensor | None) -> Tensor:
    return functional.embedding_bag(
        places, rows.contiguous(), starts, mode="sum", per_sample_weights=weights, include_last_offset=True
    )


class _Sums(torch.autograd.Function):
    """Backward is a sum over bags too: for each key, over the bags that name it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor | None, distinct: Distinct, starts: Tensor) -> Tensor:
        ctx.distinct, ctx.starts = distinct, starts
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weights)
        return _sums(rows.detach(), distinct.places.to(rows.device), starts, weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weights), distinct, device = ctx.saved_tensors, ctx.distinct, grad.device
        bag_of = torch.repeat_interleave(ctx.starts.diff(), output_size=len(distinct.order))
        for_rows = for_weights = None
        if ctx.needs_input_grad[0]:
            order = distinct.order.to(device)
            runs = torch.from_numpy(np.append(0, distinct.repeats.cumsum())).to(device)
            for_rows = _sums(grad, bag_of[order], runs, None if weights is None else weights[order])
        if ctx.needs_input_grad[1]:
            for_weights = (grad[bag_of] * rows[distinct.places.to(device)]).sum(1)
        return for_rows, for_weights, None, None


def pooled(rows: Tensor, distinct: Distinct, starts: np.ndarray, mode: str, weights: Tensor | None) -> Tensor:
    """Each bag's row, from the rows of the distinct keys. 16-bit rows are added up in float32."""
    offsets = torch.from_numpy(starts).to(rows.device)
    wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
    if mode == "max":
        places = distinct.places.to(rows.device)
        result = functional.embedding_bag(places, wide, offsets, mode="max", include_last_offset=True)
    else:
        result = _Sums.apply(wide, weights, distinct, offsets)
    if mode == "mean":
        result = result / offsets.diff().clamp(min=1)[:, None]
    return result.to(rows.dtype)
