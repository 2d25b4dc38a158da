"""Recursive halving for any number of ranks: who sends which part of a vector to whom.

At each level, two neighbouring blocks of ranks merge. Each block holds its own combined vector, cut into one
span for each rank. If the blocks are equally large, partners swap halves of their spans. A shorter last block
hands its spans to the block before it, and waits. The result returns along the same paths, in reverse. So no
rank sends more than twice the vector, whatever the number of ranks.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from stepfuse.bridge.tensors.shards import transport_device

Transfers = Sequence[tuple[int, torch.Tensor]]  # (rank in the group, contiguous tensor) pairs


class Level(NamedTuple):
    """One rank's part in one merge."""

    sends: list[tuple[int, range]]
    receives: list[tuple[int, range]]  # together, the other block's values for `kept`
    kept: range
    is_first: bool  # whether this rank is in the first of the two blocks
    partners: list[int]  # adding each one's partial sums in turn gives sums over the whole vector


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def levels(rank: int, size: int, length: int) -> list[Level]:
    """The merges that a rank takes part in, for a vector of `length` elements."""
    spans, found = [range(length)] * size, []
    for depth in range((size - 1).bit_length()):
        width, before = 2**depth, list(spans)
        for base in range(0, size - width, 2 * width):
            first, second = range(base, base + width), range(base + width, min(base + 2 * width, size))
            even = len(second) == width
            for left, right in zip(first, second):
                middle = len(before[left]) // 2 if even else len(before[left])
                spans[left], spans[right] = before[left][:middle], before[left][middle:]
            if rank in first or rank in second:
                others = second if rank in first else first
                sends = [(peer, span) for peer in others if (span := overlap(before[rank], spans[peer]))]
                receives = [(peer, span) for peer in others if (span := overlap(before[peer], spans[rank]))]
                partners = [rank ^ 2**bit for bit in range(depth + even)] if even or rank in first else []
                found.append(Level(sends, receives, spans[rank], rank in first, partners))
    return found


def exchange(sends: Transfers, receives: Transfers, group: Any) -> None:
    """Sends some tensors and fills others, all at once."""
    transfers = [*receives, *sends]
    if not transfers:
        return
    device = transport_device(group, transfers[0][1].device, point_to_point=True)
    staged = [tensor.to(device) for _, tensor in transfers]
    operations = [
        dist.P2POp(dist.irecv if index < len(receives) else dist.isend, tensor, group=group, group_peer=peer)
        for index, ((peer, _), tensor) in enumerate(zip(transfers, staged))
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    for (_, tensor), arrived in zip(receives, staged):
        if arrived is not tensor:
            tensor.copy_(arrived)
