"""Takes keys to the ranks that own them, brings rows back, and returns gradients the same way."""

import os
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable

from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.bridge.tensors.shards import transport_device
from stepfuse.distributed.groups import get_rank, get_world_size
from stepfuse.nn.embedding import routines

T = TypeVar("T")


class Peers:
    """The ranks that share a table. In a world of one nothing is sent, and no process group is needed."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group, self.rank, self.size = group, get_rank(group), get_world_size(group)
        self.routes = 0  # how many the ranks have made together
        self._process = os.getpid()
        if self.rank < 0:
            raise ValueError(f"group={group!r} does not hold this process. Build the table on its ranks.")

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _process=os.getpid())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Peers":
        return self

    @property
    def alone(self) -> bool:
        """Whether there are no others. It raises if the world is no longer the one that the rows lie in."""
        now = (get_rank(self.group), get_world_size(self.group))
        if now != (self.rank, self.size):
            raise RuntimeError(
                f"This table was built as rank {self.rank} of {self.size}, and is now on rank {now[0]} of "
                f"{now[1]}. Build it after init_process_group(), and move rows with a checkpoint."
            )
        if self.size > 1 and os.getpid() != self._process:
            raise RuntimeError(
                f"This process was forked from rank {self.rank}, and would speak on that rank's connections. "
                "Use a ShardedEmbedding in the ranks' own processes, and not in a DataLoader's workers."
            )
        return self.size == 1

    def owners(self, keys: np.ndarray) -> np.ndarray:
        owners = np.empty(len(keys), np.int64)
        keys = np.require(keys, np.int64, ("C", "A"))
        routines.run(routines.pick_shards, keys, len(keys), self.size, owners)
        return owners

    def owns(self, keys: np.ndarray) -> np.ndarray:
        return self.owners(keys) == self.rank

    def all_to_all(self, tensor: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        """Sends each rank its run of rows, and gives those received in the order of ranks."""
        if self.alone:
            return tensor
        device = transport_device(self.group, tensor.device)
        result = tensor.new_empty(sum(received), *tensor.shape[1:], device=device)
        dist.all_to_all_single(result, tensor.to(device).contiguous(), received, sent, self.group)
        return result.to(tensor.device)

    def announce(self, call: str, counts: list[int] | None = None) -> list[int]:
        """Tells each rank how many keys are coming, and checks that all are making the same call."""
        code, ones = zlib.crc32(call.encode()), [1] * self.size
        notes = torch.tensor([(count, code) for count in counts or ones], device="cpu")
        received, codes = self.all_to_all(notes, ones, ones).T.tolist()
        if others := [rank for rank, theirs in enumerate(codes) if theirs != code]:
            raise RuntimeError(
                f"Rank {self.rank} called {call}, while ranks {others} called something else. All ranks "
                "must make the same calls on a ShardedEmbedding, in the same mode, if need be with no keys. "
                "All must step it together too: keep it out of ZeroRedundancyOptimizer, and use "
                "ShardedGradScaler in place of GradScaler."
            )
        return received

    def gather(self, call: str, action: Callable[[], T], undo: Callable[[], None] = lambda: None) -> list[T]:
        """Every rank's result of an action. If it fails on one rank, all call `undo` and raise.

        An interrupt or a lost connection undoes nothing, since the other ranks may have gone on.
        """
        if not self.alone:
            self.announce(call)
        result = failure = None
        try:
            result = action()
        except Exception as error:
            failure = error
        outcomes: list[Any] = [(result, failure and repr(failure))] * self.size
        if not self.alone:
            dist.all_gather_object(outcomes, outcomes[0], self.group)
        if any(message is not None for _, message in outcomes):
            undo()
        if failure is not None:
            raise failure
        for rank, (_, message) in enumerate(outcomes):
            if message is not None:
                raise RuntimeError(f"{call} failed on rank {rank}: {message}")
        return [value for value, _ in outcomes]


class KeyRoute:
    """One call's keys, each sent once to its owner.

    Attributes:
        keys: The keys that this rank owns, from all ranks in their order.
        repeats: How often the sender's batch named each of those.
        places: For each of this rank's own keys, its place among those sent.
        name: Tells this call from all others, and is the same on every rank.
    """

    def __init__(self, peers: Peers, call: str, keys: np.ndarray, counts: np.ndarray | None = None) -> None:
        distinct, which = np.unique(keys, return_inverse=True)
        repeats = np.bincount(which, counts, len(distinct)).astype(np.int64)
        owners = peers.owners(distinct)
        order = np.argsort(owners, kind="stable")
        self.peers, self.places = peers, torch.from_numpy(np.argsort(order)[which])
        self._sent = np.bincount(owners, minlength=peers.size).tolist()
        self._received = peers.announce(call, self._sent)
        peers.routes += 1
        self.name = f"call {peers.routes}, {call}"
        pairs = torch.from_numpy(np.stack([distinct[order], repeats[order]], axis=1))
        self.keys, self.repeats = self.to_owners(pairs).numpy().T.copy()

    def to_owners(self, rows: torch.Tensor) -> torch.Tensor:
        return self.peers.all_to_all(rows, self._sent, self._received)

    def from_owners(self, rows: torch.Tensor) -> torch.Tensor:
        return self.peers.all_to_all(rows, self._received, self._sent)

    def last_of(self, rows: torch.Tensor) -> torch.Tensor:
        """For each key sent, the last of its rows."""
        _, from_end = np.unique(self.places.numpy()[::-1], return_index=True)
        return rows[torch.from_numpy(len(rows) - 1 - from_end)]


class Fetch(torch.autograd.Function):
    """From the rows that others asked this rank for, to the rows that it asked for."""

    @staticmethod
    def forward(ctx: Any, owned: torch.Tensor, route: KeyRoute) -> torch.Tensor:
        ctx.route = route
        return route.from_owners(owned).index_select(0, route.places.to(owned.device))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, rows: torch.Tensor) -> tuple[torch.Tensor, None]:
        route = ctx.route
        # Ranks whose losses use different lookups would give one's gradients to the other's keys.
        route.peers.announce(f"backward through {route.name}")
        _, sums = TORCH.merge_rows(route.places.to(rows.device), rows)
        return route.to_owners((sums / route.peers.size).to(rows.dtype)), None
