"""Keeps a table's `.grad` true to its slots, which come and go between backward passes and steps."""

from __future__ import annotations

import torch

from stepfuse.bridge.tensors.adapter import TORCH


def _sparse(weight: torch.Tensor, slots: torch.Tensor, rows: torch.Tensor, merged: bool) -> torch.Tensor:
    return torch.sparse_coo_tensor(
        slots[None], rows, weight.shape, device=weight.device, check_invariants=False, is_coalesced=merged
    )


def summed(weight: torch.Tensor, slots: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """A sparse gradient in new memory, with each slot's rows added in the order given."""
    distinct, sums = TORCH.merge_rows(slots, rows)
    if sums.data_ptr() == rows.data_ptr():  # unscaling and clipping write to a gradient
        sums = sums.clone()
    return _sparse(weight, distinct, sums.to(weight.dtype), merged=True)


def _by_rows(grad: torch.Tensor) -> bool:
    return grad.is_sparse and grad.sparse_dim() == 1


def accumulate(weight: torch.Tensor, new: torch.Tensor) -> None:
    """Adds a sparse gradient to `.grad`, which is dense only if the weight has also been used directly."""
    old = weight.grad
    if old is None:
        weight.grad = new
    elif _by_rows(old):
        slots = torch.cat([old._indices()[0], new._indices()[0]])
        weight.grad = summed(weight, slots, torch.cat([old._values(), new._values()]))
    else:
        weight.grad = old.to_dense().add_(new)


def discard(weight: torch.Tensor, slots: torch.Tensor) -> None:
    """Takes these slots out of `.grad`, so that their next owners cannot inherit it."""
    grad = weight.grad
    if grad is None:
        return
    if _by_rows(grad):
        named = grad._indices()[0]
        kept = ~torch.isin(named, slots)
        if not kept.all():
            weight.grad = _sparse(weight, named[kept], grad._values()[kept], grad.is_coalesced())
    else:
        weight.grad = grad.to_dense().index_fill_(0, slots, 0)


def lengthened(grad: torch.Tensor | None, grown: torch.Tensor) -> torch.Tensor | None:
    """The same gradient for a weight that has more rows."""
    if grad is None:
        return None
    if _by_rows(grad):
        return _sparse(grown, grad._indices()[0], grad._values(), grad.is_coalesced())
    return torch.nn.functional.pad(grad.to_dense(), (0, 0, 0, len(grown) - len(grad)))
