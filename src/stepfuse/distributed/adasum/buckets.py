"""Fused buckets, in which many tensors travel as one vector and still combine one by one.

They travel by recursive halving. At each level, two neighbouring blocks of ranks merge. Each block holds its
own combined vector, cut into one span for each rank. If the blocks are equally large, partners swap halves of
their spans. A shorter last block hands its spans to the block before it, and waits. The result returns along
the same paths, in reverse. So no rank sends more than twice the vector, whatever the number of ranks.
"""

import functools
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.bridge.tensors.shards import transport_device
from stepfuse.compiler.program import Program, program_for
from stepfuse.compiler.storage import Format
from stepfuse.ir.dtypes import dtype_name
from stepfuse.rules.adasum import adasum
from stepfuse.runtime.batches import Launch
from stepfuse.runtime.tasks import Shard, Task

Transfers = Sequence[tuple[int, torch.Tensor]]  # (rank in the group, contiguous tensor) pairs
# The real numbers in a bucket, unless one tensor has more. More takes fewer messages, and more memory.
CAPACITY = 2**24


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


def wire_dtype(param: torch.Tensor) -> torch.dtype:
    """The type in which a parameter's update travels. 16 bits would be rounded again at every level."""
    return torch.promote_types(param.dtype, torch.float32)


def _reals(param: torch.Tensor) -> int:
    return param.numel() * (2 if param.is_complex() else 1)


@functools.cache
def _program(dtype: str, adds: bool) -> Program:
    # In float64, products of float32 numbers are exact, and can neither overflow nor underflow.
    combined = adasum(Format("a", dtype).load(), Format("b", dtype).load())
    out = Format("out", dtype)
    return program_for(out.stores((out.load() + combined if adds else combined).node), "float64")


def _at(vector: torch.Tensor, span: range, origin: int = 0) -> torch.Tensor:
    return vector[span.start - origin : span.stop - origin]


class _Merge:
    """One level of one bucket: its messages, and the job that combines the span that this rank keeps.

    The combination replaces that span of `own`, or is added to that of `out` if this is another vector.
    """

    def __init__(
        self, level: Level, spans: list[range], own: torch.Tensor, inbox: torch.Tensor, out: torch.Tensor
    ) -> None:
        self.level = level
        self._given = [(peer, _at(own, span)) for peer, span in level.sends]
        self._taken = [(peer, _at(inbox, span, level.kept.start)) for peer, span in level.receives]
        program, work = _program(dtype_name(own.dtype), adds=out is not own), []
        # Every rank has a task for every tensor, be it empty, so that their sums line up.
        for span in spans:
            piece = overlap(span, level.kept) or level.kept[:0]
            ours = TORCH.describe(_at(own, piece), "a bucket")
            theirs = TORCH.describe(_at(inbox, piece, level.kept.start), "a bucket")
            a, b = (ours, theirs) if level.is_first else (theirs, ours)
            buffers = {"out": TORCH.describe(_at(out, piece), "a bucket"), "a": a, "b": b}
            shard = Shard(((None, -1),), (len(span),), piece.start - span.start)
            work.append(Task(program, (len(piece),), buffers, shard=shard))
        self._launch = Launch(TORCH, work)

    def combine(self, group: Any) -> None:
        def add_partners(sums: torch.Tensor, *_: Any) -> torch.Tensor:
            theirs = torch.empty_like(sums)
            for partner in self.level.partners:
                exchange([(partner, sums)], [(partner, theirs)], group)
                sums += theirs
            return sums

        exchange(self._given, self._taken, group)
        self._launch.run(all_reduce=add_partners)

    def share(self, result: torch.Tensor, group: Any) -> None:
        """Sends finished spans back the way that they came."""
        returned = [(peer, _at(result, span)) for peer, span in self.level.receives]
        exchange(returned, [(peer, _at(result, span)) for peer, span in self.level.sends], group)


class Bucket:
    """Some parameters' places in a vector. Buckets share that memory, so they are used one at a time.

    Attributes:
        parts: The vector, as views in the parameters' shapes. Each rank fills these with what it brings.
        results: Where the combination goes: into `parts`, or with `adds` onto memory of the bucket's own.
    """

    def __init__(
        self, params: Mapping[int, torch.Tensor], memory: torch.Tensor, group: Any, adds: bool
    ) -> None:
        self.positions = list(params)
        self._group = group
        ends = list(accumulate(map(_reals, params.values()), initial=0))
        spans = [range(start, stop) for start, stop in pairwise(ends)]
        self.vector, inbox = memory[: ends[-1]], memory[ends[-1] :]
        self._result = torch.empty_like(self.vector) if adds else self.vector
        self.parts, self.results = (
            [_at(vector, span).view(wire_dtype(p)).view(p.shape) for span, p in zip(spans, params.values())]
            for vector in (self.vector, self._result)
        )
        *earlier, last = levels(dist.get_rank(group), dist.get_world_size(group), ends[-1])
        self._merges = [_Merge(level, spans, self.vector, inbox, self.vector) for level in earlier]
        self._merges.append(_Merge(last, spans, self.vector, inbox, self._result))

    def combine(self) -> None:
        """Brings the AdaSum of all ranks' `parts` to `results`.

        One rank computes each element of the result, and the others copy it, so all agree to the last bit.
        """
        for merge in self._merges:
            merge.combine(self._group)
        for merge in reversed(self._merges):
            merge.share(self._result, self._group)


def fuse(params: Mapping[int, torch.Tensor], group: Any, adds: bool) -> list[Bucket]:
    """Buckets for parameters, which are given by position."""
    kinds: dict[tuple[torch.dtype, torch.device], list[dict[int, torch.Tensor]]] = {}
    filled: dict[tuple[torch.dtype, torch.device], int] = {}
    for position, param in params.items():
        kind = wire_dtype(param), param.device
        if kind not in kinds or filled[kind] + _reals(param) > CAPACITY:
            kinds.setdefault(kind, []).append({})
            filled[kind] = 0
        kinds[kind][-1][position] = param
        filled[kind] += _reals(param)
    buckets = []
    for (dtype, device), members in kinds.items():
        longest = max(sum(map(_reals, member.values())) for member in members)
        # At most half of a vector arrives at once.
        memory = torch.empty(longest + (longest + 1) // 2, dtype=dtype.to_real(), device=device)
        buckets += [Bucket(member, memory, group, adds) for member in members]
    return buckets
