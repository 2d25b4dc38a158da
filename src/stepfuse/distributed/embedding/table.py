"""A hashed table whose rows live on their owner ranks: a parameter server's job, with no server."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from stepfuse.bridge.tensors import private
from stepfuse.distributed.embedding import checkpoints
from stepfuse.distributed.embedding.checkpoints import State, by_rows, recut_state, recut_table
from stepfuse.distributed.embedding.exchange import Fetch, KeyRoute, Peers
from stepfuse.nn.embedding import HashEmbedding, exports, snapshot
from stepfuse.nn.embedding.arguments import flat_keys, flat_rows
from stepfuse.nn.embedding.hook import TableHook
from stepfuse.nn.embedding.store import Store
from stepfuse.nn.embedding.table import locked


class ShardedHook(TableHook):
    """What optimizers find on the weight. It implements `step.tables.HashedTable` across the ranks."""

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
        call = f"a step on (keys, values) of the table with seed {store.settings.seed}"
        received = peers.announce(f"{call} and rows of {rows.shape[1]}", sent)
        # The type follows the weight, since a rank with no keys may have given any.
        wide = rows[store.beside(order)].to(torch.promote_types(store.weight.dtype, torch.float32))
        own_keys = peers.all_to_all(torch.from_numpy(keys[order]), sent, received).numpy()
        return own_keys, peers.all_to_all(wide / peers.size, sent, received)

    def gather(self, state: Mapping[str, Any]) -> State:
        """The weight's optimizer state on all ranks, in a form that any one of them can save."""
        store, rows = self.store(), by_rows(state)
        if store is None:
            raise RuntimeError("The optimizer's ShardedEmbedding has been deleted. Keep it while you save.")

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


class ShardedEmbedding(HashEmbedding):
    """A `HashEmbedding` in which each key's row lives on one rank, and is updated by that rank's optimizer.

    A row's gradient is `sum(rank's gradient for rank in group) / len(group)`, as under DDP. All ranks call
    the constructor, lookups and their backward passes, `get`, `put`, `erase`, `state_dict` and the methods
    for files together, each with keys of its own or none. `len`, `in` and listings cover this rank's rows.

    Args:
        embedding_dim: The length of a row.
        group: The ranks that share the table. By default the world, which may be a world of one.
        options: The keywords of `HashEmbedding`. The first rank's `seed` counts.

    Example:
        >>> table = ShardedEmbedding(4)
        >>> table(torch.tensor([3, 2**40, 3])).shape
        torch.Size([3, 4])
    """

    # Under these two names, torch.distributed.checkpoint carries contents of a size that it cannot foresee.
    _saved_names = ("weight", "_extra_state")

    def __init__(self, embedding_dim: int, group: dist.ProcessGroup | None = None, **options: Any) -> None:
        super().__init__(embedding_dim, **options)
        self._peers, store = Peers(group), self._store
        self._last_lookup = store.clock
        settings = (self.embedding_dim, self.weight.dtype, store.settings.saved())
        seeds = self._peers.gather(f"ShardedEmbedding{settings}", lambda: store.settings.seed)
        store.settings.seed = seeds[0]
        self._connect(self._new_hook())

    def _new_hook(self) -> ShardedHook:
        return ShardedHook(self._store, self._peers)

    def _load_from_state_dict(self, state_dict: State, prefix: str, *rest: Any, **named: Any) -> None:
        if all(prefix + name in state_dict for name in snapshot.NAMES):  # a HashEmbedding's, so one shard
            state_dict = dict(state_dict)
            whole = {name: state_dict.pop(prefix + name) for name in snapshot.NAMES}
            state_dict.update({f"{prefix}weight": whole["weight"], f"{prefix}_extra_state": (whole,)})
        super()._load_from_state_dict(state_dict, prefix, *rest, **named)

    @staticmethod
    def exclude_from_ddp(model: torch.nn.Module) -> None:
        """Tells DistributedDataParallel to leave sharded and frozen tables alone. Call it before wrapping."""
        names = [
            f"{name}.weight"
            for name, module in model.named_modules(remove_duplicate=False)
            if isinstance(module, ShardedEmbedding)
            or (isinstance(module, HashEmbedding) and not module.weight.requires_grad)
        ]
        ignored = [*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *names]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)

    def _lookup(self, keys: np.ndarray, insert: bool, repeats: np.ndarray | None = None) -> torch.Tensor:
        tracked = torch.is_grad_enabled() and self.weight.requires_grad
        # A step that only some ranks took has parted the replicas of the model beside the table.
        stepped, self._last_lookup = self._store.clock != self._last_lookup, self._store.clock
        call = f"a lookup (inserting: {insert}, with gradient: {tracked}, after a step: {stepped})"
        route = KeyRoute(self._peers, f"{call} on {self._label}", keys, repeats)
        return Fetch.apply(super()._lookup(route.keys, insert, route.repeats), route)

    @property
    def _label(self) -> str:
        """What tells a model's tables apart, on every rank alike."""
        seed = self._store.settings.seed
        return f"the table with seed {seed} and rows of {self.embedding_dim} {self.weight.dtype}"

    @private.untraced
    def put(self, keys: Any, values: Any) -> None:
        """Inserts or overwrites rows. Where ranks give the same key, the last rank's row counts."""
        flat, shape = flat_keys(keys)
        rows = flat_rows("values", values, shape, self.weight)
        route = KeyRoute(self._peers, f"put() on {self._label}", flat)
        super().put(route.keys, route.to_owners(route.last_of(rows)))

    @private.untraced
    def erase(self, keys: Any) -> None:
        """Forgets the keys that any rank gives."""
        super().erase(KeyRoute(self._peers, f"erase() on {self._label}", flat_keys(keys)[0]).keys)

    def global_len(self) -> int:
        """The number of rows on all ranks. All call it together."""
        return sum(self._peers.announce("global_len()", [len(self)] * self._peers.size))

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "group": self._peers.group}

    @locked
    def get_extra_state(self) -> tuple[dict[str, torch.Tensor], ...]:
        """Every rank's contents, which is what `state_dict` holds."""

        def own() -> dict[str, torch.Tensor]:
            return {"weight": self.weight.detach().to("cpu", copy=True), **snapshot.take(self._store)}

        return tuple(self._peers.gather("state_dict()", own))

    def _saved(self, keep_vars: bool) -> dict[str, Any]:
        weight = self.weight if keep_vars else self.weight.new_empty(0, self.embedding_dim)
        return {"weight": weight, "_extra_state": self.get_extra_state()}

    def _checked(self, saved: Mapping[str, Any]) -> snapshot.Snapshot:
        shards, peers = saved["_extra_state"], self._peers
        if not (isinstance(shards, tuple | list) and shards and all(isinstance(s, Mapping) for s in shards)):
            raise ValueError("The checkpoint holds no shards. Load a ShardedEmbedding's state_dict().")
        if len(shards) == peers.size:
            return snapshot.check(shards[peers.rank], self._store)
        return recut_table(peers, (snapshot.check(shard, self._store) for shard in shards))

    @locked
    def save(self, directory: str | os.PathLike[str], optimizer: torch.optim.Optimizer | None = None) -> None:
        """Replaces the checkpoint in a shared directory, atomically. Each rank writes its own rows."""
        checkpoints.save_directory(Path(directory), self._peers, self._store, optimizer)

    @locked
    def load(self, directory: str | os.PathLike[str], optimizer: torch.optim.Optimizer | None = None) -> None:
        """Loads what `save` wrote, at any world size. On an error, no rank changes anything."""
        checkpoints.load_directory(Path(directory), self._peers, self._store, optimizer)

    @locked
    def export_file(self, path: str | os.PathLike[str], incremental: bool = False) -> None:
        """Has the first rank write one file for the whole table, which a `HashEmbedding` can import."""
        call, peers = f"export_file(incremental={bool(incremental)})", self._peers
        own, confirm = exports.collect(self._store, incremental)
        keys, rows, erased = zip(*peers.gather(call, lambda: (own.keys, own.values, own.erased)))
        whole = own._replace(keys=np.concatenate(keys), values=torch.cat(rows), erased=np.concatenate(erased))
        checksums = peers.gather(call, lambda: "" if peers.rank else exports.write(path, whole, confirm))
        if peers.rank:
            confirm(checksums[0])

    @locked
    def import_file(self, path: str | os.PathLike[str]) -> None:
        """Imports any table's export. Each rank reads the file, and keeps its own keys."""
        found = []
        self._peers.gather("import_file()", lambda: found.append(exports.read(path, self._store)))
        ((export, export_id),) = found
        own = self._peers.owns(export.keys)
        values = export.values[torch.from_numpy(own)]
        exports.apply(self._store, export._replace(keys=export.keys[own], values=values), export_id)
