"""AdaSum's "grad" mode: every `.grad` becomes the combination of all ranks'."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from stepfuse.bridge.tensors import shards
from stepfuse.distributed.adasum.buckets import Bucket
from stepfuse.distributed.adasum.rank_agreement import DENSE


def _named_rows(param: torch.Tensor, dims: int, group: Any) -> torch.Tensor:
    """Which rows any rank's sparse gradient names. A lazy optimizer updates those, even if they are zero."""
    named = torch.zeros(param.shape[:dims], dtype=torch.int32, device=param.device)
    if param.grad is not None:
        named[tuple(param.grad.to_sparse_coo()._indices())] = 1
    return shards.all_reduce(named, "sum", (group,)) > 0


def _new_gradient(param: torch.Tensor, combined: torch.Tensor, form: int, group: Any) -> torch.Tensor:
    dtype = getattr(param, "grad_dtype", param.dtype) or combined.dtype
    if form == DENSE:
        return torch.empty_like(param, dtype=dtype).copy_(combined)
    named = _named_rows(param, form, group)
    return torch.sparse_coo_tensor(
        named.nonzero().T, combined[named].to(dtype), param.shape, check_invariants=False, is_coalesced=True
    )


def _is_writable(grad: torch.Tensor | None) -> bool:
    """Whether a gradient is dense, and is no broadcast of fewer elements."""
    return grad is not None and grad.layout is torch.strided and 0 not in grad.stride()


@torch.no_grad()
def combine(
    buckets: Sequence[Bucket], params: Sequence[torch.Tensor], forms: Sequence[int], factor: float, group: Any
) -> None:
    """Combines the gradients, each multiplied by `factor`. One that is None counts as zero."""
    grads: list[Any] = [param.grad for param in params]
    addresses = [grad.data_ptr() if _is_writable(grad) else None for grad in grads]
    users = Counter(addresses)
    for bucket in buckets:
        for position, part in zip(bucket.positions, bucket.parts):
            grad = grads[position]
            if grad is None:
                part.zero_()
            else:
                part.copy_(grad if grad.layout is torch.strided else grad.to_dense())
        if factor != 1:
            bucket.vector.mul_(factor)
        bucket.combine()
        for position, part in zip(bucket.positions, bucket.parts):
            if addresses[position] is not None and users[addresses[position]] == 1:
                grads[position].copy_(part)
            else:
                params[position].grad = _new_gradient(params[position], part, forms[position], group)
