"""Cuts a sharded table's checkpoint again for another world size.

The table and its optimizer state are cut by the same rule: a rank takes its own keys from each old shard in
turn, in slot order. So they agree on the new slots, whichever is loaded first.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from stepfuse.distributed.embedding.exchange import Peers
from stepfuse.nn.embedding.index import KeyIndex
from stepfuse.nn.embedding.snapshot import Snapshot

State = dict[str, Any]


def _own_slots(peers: Peers, keys: np.ndarray, generations: np.ndarray) -> np.ndarray:
    return np.flatnonzero((generations > 0) & peers.owns(keys))


def _joined_index(parts: list[tuple[KeyIndex, np.ndarray]]) -> KeyIndex:
    """The chosen slots of each index, and a free one, since an index is never without slots."""
    keys = np.concatenate([*(index.keys[slots] for index, slots in parts), [-1]])
    generations = np.concatenate([*(index.generations[slots] for index, slots in parts), [0]])
    joined, start = KeyIndex(keys, generations, len(keys) - 1), 0
    for index, slots in parts:
        for name, column in index.columns.items():
            joined.column(name, column.dtype.type)[start : start + len(slots)] = column[slots]
        start += len(slots)
    return joined


def recut_table(peers: Peers, shards: Iterable[Snapshot]) -> Snapshot:
    """This rank's table, from the old shards. Only one shard's rows are needed at a time."""
    rows, indexes, waiting, erased = [], [], [], []
    for shard in shards:
        slots = _own_slots(peers, shard.index.keys, shard.index.generations)
        rows.append(shard.weight[torch.from_numpy(slots)])
        indexes.append((shard.index, slots))
        waiting.append((shard.waiting, _own_slots(peers, shard.waiting.keys, shard.waiting.generations)))
        erased.append(shard.erased[peers.owns(shard.erased)])
    weight = torch.cat([*rows, torch.zeros_like(shard.weight[:1])])
    facts = (shard.seed, shard.clock, shard.export_id, shard.settings)  # the same on every rank
    return Snapshot(weight, _joined_index(indexes), _joined_index(waiting), np.concatenate(erased), *facts)


def by_rows(state: Mapping[str, Any]) -> State:
    """The part of a table's optimizer state that has a row for each slot. The rest is equal on all ranks."""
    return {name: value for name, value in state.items() if isinstance(value, torch.Tensor) and value.ndim}


def recut_state(peers: Peers, shards: Iterable[tuple[torch.Tensor, torch.Tensor, State]]) -> State:
    """This rank's rows of optimizer state, from each old shard's keys, generations and rows of state."""
    parts = defaultdict(list)
    for keys, generations, state in shards:
        slots = torch.from_numpy(_own_slots(peers, keys.numpy(force=True), generations.numpy(force=True)))
        for name, value in state.items():
            # State lags a table that has grown. Zeros there read as an unseen generation, and start afresh.
            picked = value.new_zeros(len(slots), *value.shape[1:])
            held = slots[slots < len(value)]
            picked[: len(held)] = value[held]
            parts[name].append(picked)
    return {
        name: torch.cat([*pieces, pieces[0].new_zeros(1, *pieces[0].shape[1:])])
        for name, pieces in parts.items()
    }
