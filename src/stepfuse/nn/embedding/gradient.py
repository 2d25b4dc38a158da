"""Keeps a table's `.grad` true to its slots, which come and go between backward passes and steps."""

from __future__ import annotations

import torch

from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.nn.embedding.change import Change


def sparse(weight: torch.Tensor, slots: torch.Tensor, rows: torch.Tensor, merged: bool) -> torch.Tensor:
    """A gradient for these slots of the weight. `merged` says that they are distinct and ascending."""
    return torch.sparse_coo_tensor(
        slots[None], rows, weight.shape, device=weight.device, check_invariants=False, is_coalesced=merged
    )


def summed(weight: torch.Tensor, slots: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """A sparse gradient in new memory, with each slot's rows added in the order given."""
    distinct, sums = TORCH.merge_rows(slots, rows)
    if sums.data_ptr() == rows.data_ptr():  # unscaling and clipping write to a gradient
        sums = sums.clone()
    return sparse(weight, distinct, sums.to(weight.dtype), merged=True)


def by_rows(grad: torch.Tensor) -> bool:
    """Whether a gradient is sparse, and names whole rows."""
    return grad.is_sparse and grad.sparse_dim() == 1


def accumulate(change: Change, weight: torch.Tensor, new: torch.Tensor) -> None:
    """Adds a merged sparse gradient to `.grad`, which is dense only if the weight was also used directly."""
    old, slots, rows = weight.grad, new._indices()[0], new._values()
    if old is None:
        change.set(weight, grad=new)
    elif by_rows(old):
        slots, rows = torch.cat([old._indices()[0], slots]), torch.cat([old._values(), rows])
        change.set(weight, grad=summed(weight, slots, rows))
    else:
        dense = old.to_dense()
        change.put(dense, slots, dense[slots] + rows)
        change.set(weight, grad=dense)


def discard(change: Change, weight: torch.Tensor, leaving: torch.Tensor, arriving: torch.Tensor) -> None:
    """Takes slots that change owner out of `.grad`, so that no key inherits another's."""
    grad = weight.grad
    if grad is None:
        return
    if not by_rows(grad):
        dense = grad.to_dense()
        change.put(dense, torch.cat([leaving, arriving]), 0)  # a dense gradient covers free slots too
        change.set(weight, grad=dense)
    elif len(leaving):
        named = grad._indices()[0]
        kept = ~torch.isin(named, leaving)
        if not kept.all():
            change.set(weight, grad=sparse(weight, named[kept], grad._values()[kept], grad.is_coalesced()))


def lengthened(grad: torch.Tensor | None, grown: torch.Tensor) -> torch.Tensor | None:
    """The same gradient for a weight that has more rows."""
    if grad is None:
        return None
    if by_rows(grad):
        return sparse(grown, grad._indices()[0], grad._values(), grad.is_coalesced())
    return torch.nn.functional.pad(grad.to_dense(), (0, 0, 0, len(grown) - len(grad)))
