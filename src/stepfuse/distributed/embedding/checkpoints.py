"""A sharded table's checkpoints: cut again for another world size, and as a directory.

The table and its optimizer state are cut by the same rule: a rank takes its own keys from each old shard in
turn, in slot order. So they agree on the new slots, whichever is loaded first.

A directory serves tables that no single rank could hold. Each rank writes a file under a new name. Replacing
the manifest, which lists them, then commits them all.
"""

import contextlib
import json
import re
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from stepfuse.distributed.embedding.exchange import Peers
from stepfuse.nn.embedding import files, snapshot
from stepfuse.nn.embedding.change import Change
from stepfuse.nn.embedding.index import KeyIndex
from stepfuse.nn.embedding.snapshot import Snapshot
from stepfuse.nn.embedding.store import Store

State = dict[str, Any]
_MANIFEST, _MANIFEST_KIND, _SHARD_KIND = "manifest.safetensors", "sharded table", "table shard"
_SHARD_NAME = re.compile(r"shard-\d+-[0-9a-f]{16}\.safetensors")
_STATE = "optimizer."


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
    facts = (shard.clock, shard.export_id, shard.settings)  # the same on every rank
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


def _kind_of(optimizer: Optimizer | None, weight: torch.Tensor) -> str:
    if optimizer is None:
        return ""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer={optimizer!r} is not an optimizer. Give the one that trains the table.")
    if not any(param is weight for group in optimizer.param_groups for param in group["params"]):
        raise ValueError(
            f"optimizer ({type(optimizer).__name__}) lacks the table's weight. Give the one that trains it."
        )
    return type(optimizer).__name__


def save_directory(directory: Path, peers: Peers, store: Store, optimizer: Optimizer | None) -> None:
    kind = _kind_of(optimizer, store.weight)
    name = f"shard-{peers.rank}-{secrets.token_hex(8)}.safetensors"

    def remove_shard() -> None:
        with contextlib.suppress(OSError):
            (directory / name).unlink()

    def write_shard() -> tuple[str, str]:
        state = {} if optimizer is None else optimizer.state.get(store.weight, {})
        tensors = {_STATE + name: torch.as_tensor(value) for name, value in state.items()}
        tensors.update(snapshot.take(store), weight=store.weight)
        directory.mkdir(parents=True, exist_ok=True)
        return name, files.write(directory / name, _SHARD_KIND, tensors, {})

    shards = dict(peers.gather("save()", write_shard, remove_shard))
    committed: list[str] = []
    late_errors: list[Exception] = []

    def commit() -> None:
        if peers.rank:
            return
        if missing := [name for name in shards if not (directory / name).exists()]:
            raise FileNotFoundError(f"Rank 0 cannot see {missing} in {directory}. Give a shared directory.")
        facts = {"shards": json.dumps(shards), "optimizer": kind}
        try:
            files.write(directory / _MANIFEST, _MANIFEST_KIND, {}, facts, committed.append)
        except Exception as error:
            if not committed:
                raise
            late_errors.append(error)  # the manifest names the new shards, so they must stay

    def tidy() -> None:
        if late_errors:
            raise late_errors[0]
        if committed:
            files.remove_abandoned(directory, others_have_finished=True)
            for path in directory.iterdir():
                if _SHARD_NAME.fullmatch(path.name) and path.name not in shards:
                    path.unlink()

    peers.gather("save()", commit, remove_shard)
    peers.gather("save()", tidy)


def _read_shard(path: Path, checksum: str) -> tuple[files.Tensors, State]:
    tensors, facts = files.read(path, _SHARD_KIND)
    if facts["sha256"] != checksum:
        raise ValueError(f"{path} belongs to another checkpoint. Nothing was loaded. Use another copy.")
    return tensors, {k.removeprefix(_STATE): v for k, v in tensors.items() if k.startswith(_STATE)}


def _read(directory: Path, peers: Peers, store: Store, optimizer: Optimizer | None) -> tuple[Snapshot, State]:
    kind = _kind_of(optimizer, store.weight)
    _, facts = files.read(directory / _MANIFEST, _MANIFEST_KIND)
    if kind not in ("", facts["optimizer"]):
        raise ValueError(
            f"{directory} holds the state of {facts['optimizer'] or 'no optimizer'}, not of {kind}. "
            "Give the optimizer that it was saved with, or none."
        )
    listed = [(directory / name, checksum) for name, checksum in json.loads(facts["shards"]).items()]
    if len(listed) == peers.size:
        tensors, state = _read_shard(*listed[peers.rank])
        return snapshot.check(tensors, store), state
    scalars: State = {}
    states = []

    def tables() -> Iterator[Snapshot]:
        for path, checksum in listed:
            tensors, state = _read_shard(path, checksum)
            rows = by_rows(state)
            scalars.update({name: value for name, value in state.items() if name not in rows})
            states.append((tensors["keys"], tensors["generations"], rows))  # mapped from the file, not copied
            yield snapshot.check(tensors, store)

    table = recut_table(peers, tables())
    return table, {**scalars, **recut_state(peers, states)} if kind else {}


def load_directory(directory: Path, peers: Peers, store: Store, optimizer: Optimizer | None) -> None:
    found = []
    # No rank changes anything until all have read their part.
    peers.gather("load()", lambda: found.append(_read(directory, peers, store, optimizer)))
    ((table, state),) = found
    change = Change()
    table.install(change, store, store.weight)
    if optimizer is not None:
        # The next step checks these, and converts them to the optimizer's storage.
        copies = {name: value.to(store.weight.device, copy=True) for name, value in state.items()}
        change.put(optimizer.state, store.weight, copies)
    store.commit(change)
