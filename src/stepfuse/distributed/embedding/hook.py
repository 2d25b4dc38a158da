"""What optimizers find on a sharded table's weight."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from stepfuse.distributed.embedding.exchange import Peers
from stepfuse.distributed.embedding.shards import State, by_rows, recut_state
from stepfuse.nn.embedding.hook import TableHook
from stepfuse.nn.embedding.store import Store


class ShardedHook(TableHook):
    """Implements `step.tables.HashedTable` across the ranks that share a table."""

    def __init__(self, store: Store, peers: Peers) -> None:
        super().__init__(store)
        self._peers = peers

    @property
    def groups(self) -> tuple[Any, ...]:
        return () if self._peers.alone else (self._peers.group or dist.group.WORLD,)

    def _to_owners(self, keys: np.ndarray, rows: torch.Tensor) -> tuple[np.ndarray, torch.Tensor]:
        """Averages over the ranks, as backward does. Repeats stay apart, since MindSpore decays each."""
        peers, store = self._peers, self.store()
        if store is None or peers.alone:
            return keys, rows
        owners = peers.owners(keys)
        order = np.argsort(owners, kind="stable")
        sent = np.bincount(owners, minlength=peers.size).tolist()
        call = f"a step on (keys, values) of the table with seed {store.initializer.seed}"
        received = peers.announce(f"{call} and rows of {rows.shape[1]}", sent)
        # The type follows the weight, since a rank with no keys may have given any.
        wide = rows[store.beside(order)].to(torch.promote_types(store.weight.dtype, torch.float32))
        own_keys = peers.all_to_all(torch.from_numpy(keys[order]), sent, received).numpy()
        return own_keys, peers.all_to_all(wide / peers.size, sent, received)

    def gather(self, state: Mapping[str, Any]) -> State:
        """The weight's optimizer state on all ranks, in a form that any one of them can save."""
        store, rows = self.store(), by_rows(state)
        if store is None:
            raise RuntimeError(
                "The optimizer's ShardedEmbedding has been deleted. Keep it until after saving."
            )

        def own() -> tuple[torch.Tensor, torch.Tensor, State]:
            keys, generations = map(torch.from_numpy, (store.index.keys, store.index.generations))
            return keys.clone(), generations.clone(), {k: v.to("cpu", copy=True) for k, v in rows.items()}

        shards = tuple(self._peers.gather("optimizer.state_dict()", lambda: store.run(own)))
        scalars = {name: value for name, value in state.items() if name not in rows}
        return {**scalars, "shards": shards} if rows else scalars

    def scatter(self, saved: Mapping[str, Any]) -> State:
        """This rank's part of what `gather` gave, at any world size."""
        state = dict(saved)
        shards = state.pop("shards", None)
        if shards is None:
            if by_rows(state) and self._peers.size > 1:
                raise ValueError(
                    "The checkpoint holds a HashEmbedding's optimizer state, whose rows name no keys, so it "
                    f"cannot be cut for {self._peers.size} ranks. Load it for a ShardedEmbedding in one "
                    "process, and save it from there."
                )
            return state
        if len(shards) == self._peers.size:
            return {**state, **shards[self._peers.rank][2]}
        return {**state, **recut_state(self._peers, shards)}
