"""The table that users see: a torch module round a store."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar, cast

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from stepfuse.bridge.tensors import private
from stepfuse.nn.embedding import exports, lookup, sharing, snapshot
from stepfuse.nn.embedding.arguments import Settings, Start, flat_keys, flat_rows, whole_number
from stepfuse.nn.embedding.change import Change
from stepfuse.nn.embedding.hook import TableHook, watch_optimizers
from stepfuse.nn.embedding.index import MIN_CAPACITY
from stepfuse.nn.embedding.store import Store
from stepfuse.nn.fused import FLOATS

Method = TypeVar("Method", bound=Callable[..., Any])


def locked(method: Method) -> Method:
    """Runs a table's method inside its store's `run`."""

    @functools.wraps(method)
    def wrapper(table: "HashEmbedding", *arguments: Any, **keywords: Any) -> Any:
        def call() -> Any:
            if table.weight is not table._store.weight:
                raise RuntimeError(
                    "The table's weight was replaced, so its rows no longer match their keys. Change rows "
                    "with put() or load_state_dict(), share the whole module to tie weights, and keep it out "
                    "of FSDP."
                )
            return method(table, *arguments, **keywords)

        return table._store.run(call)

    return cast(Method, wrapper)


def _noting_choices(constructor: Method) -> Method:
    """Records which keywords were given, since even a default value outlasts a load if it was asked for."""

    @functools.wraps(constructor)
    def wrapper(table: "HashEmbedding", *arguments: Any, **keywords: Any) -> None:
        constructor(table, *arguments, **keywords)
        table._store.settings.chosen = tuple(sorted(keywords.keys() & {"admit_after", "evict_after"}))

    return cast(Method, wrapper)


class HashEmbedding(torch.nn.Module):
    """An embedding with a row of its own for any int64 key: `table(keys)[..., :] = row[keys[...]]`.

    In training mode a new key gets a row. Any element-wise stepfuse optimizer updates the rows that a step
    looked up, and no others. A key without a row reads as its initial row, and gets no gradient.

    Args:
        embedding_dim: The length of a row.
        initializer: `"normal"`, `"zeros"`, `"ones"`, a number, or a function from n keys to n rows.
        std: The standard deviation of `"normal"`.
        seed: With the key, it fixes a `"normal"` row. By default it is drawn from torch's generator.
        admit_after: A key gets a row once lookups have named it this many times, repeats included.
        evict_after: A key loses its row after this many optimizer steps in a row that did not use it.
        capacity: The number of rows to allocate at first.
        device: Where the rows live. The index stays on the host.
        dtype: The rows' floating-point type.

    Example:
        >>> table = HashEmbedding(4)
        >>> table(torch.tensor([[7, -1], [2**62, 7]])).shape
        torch.Size([2, 2, 4])
        >>> len(table)
        3
    """

    weight: torch.nn.Parameter
    _saved_names: ClassVar[tuple[str, ...]] = snapshot.NAMES
    __iter__ = None  # or Python would iterate for ever with table[0], table[1], ...

    @_noting_choices
    def __init__(
        self,
        embedding_dim: int,
        *,
        initializer: Start = "normal",
        std: float = 1.0,
        seed: int | None = None,
        admit_after: int = 1,
        evict_after: int | None = None,
        capacity: int = MIN_CAPACITY,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.embedding_dim = whole_number("embedding_dim", embedding_dim, 1)
        capacity = max(whole_number("capacity", capacity, 0), 1)
        if dtype is not None and dtype not in FLOATS:
            raise TypeError(f"dtype={dtype!r} cannot hold a table's rows. Give one of {FLOATS}.")
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu"))
        settings = Settings(initializer, std, seed, admit_after, evict_after)
        with torch.inference_mode(False):
            rows = torch.zeros(capacity, self.embedding_dim, device=device, dtype=dtype)
            self.weight = torch.nn.Parameter(rows)
            self._store = Store(self.weight, settings)
            self._connect(TableHook(self._store))

    @private.untraced  # the lookup is native code with side effects, so it runs between graphs
    def forward(self, keys: Any) -> torch.Tensor:
        """The rows of integer keys of any shape, along a new last axis."""
        flat, shape = flat_keys(keys)
        self._refuse_ddp()
        return self._lookup(flat, self.training).view(*shape, self.embedding_dim)

    @private.untraced
    def bag(
        self,
        keys: Any,
        offsets: Any = None,
        mode: str = "mean",
        per_sample_weights: torch.Tensor | None = None,
        *,
        include_last_offset: bool = False,
    ) -> torch.Tensor:
        """One row for each bag of keys, as `torch.nn.functional.embedding_bag` gives. An empty bag is zero.

        Keys are inserted and counted as in any lookup.

        Args:
            keys: A vector that `offsets` cuts into or a matrix with a bag in each row.
            offsets: Where each bag starts. The first is 0.
            mode: `"sum"`, `"mean"` or `"max"`.
            per_sample_weights: A factor for each key, with `mode="sum"`. It may require a gradient.
            include_last_offset: `offsets` ends with the number of keys.

        Example:
            >>> table = HashEmbedding(2, initializer="ones")
            >>> table.bag([7, 2**40, 7], [0, 2], mode="sum").tolist()
            [[2.0, 2.0], [1.0, 1.0]]
        """
        flat, shape = flat_keys(keys)
        starts = lookup.bag_starts(offsets, shape, include_last_offset)
        weights = lookup.checked_weights(per_sample_weights, mode, shape, self.weight)
        self._refuse_ddp()
        distinct = lookup.Distinct(flat)
        rows = self._lookup(distinct.keys, self.training, distinct.repeats)
        return lookup.pooled(rows, distinct, starts, mode, weights)

    def _lookup(self, keys: np.ndarray, insert: bool, repeats: np.ndarray | None = None) -> torch.Tensor:
        return lookup.Lookup.apply(self._checked_weight(), self._store, keys, insert, repeats)

    @locked
    def _checked_weight(self) -> torch.Tensor:
        return self.weight

    @private.untraced
    @locked
    def get(self, keys: Any, insert_default_value: bool = True) -> torch.Tensor:
        """A copy of the keys' rows, with no gradient. Without the flag, it acts as in evaluation mode."""
        flat, shape = flat_keys(keys)
        return self._lookup(flat, self.training and insert_default_value).view(*shape, self.embedding_dim)

    @private.untraced
    @locked
    def put(self, keys: Any, values: Any) -> None:
        """Inserts or overwrites rows, in either mode and past `admit_after`. A key's last row counts."""
        flat, shape = flat_keys(keys)
        self._store.put(flat, flat_rows("values", values, shape, self.weight))

    @private.untraced
    @locked
    def erase(self, keys: Any) -> None:
        """Forgets keys, with their gradients and optimizer state. Unknown keys are ignored."""
        self._store.erase(flat_keys(keys)[0])

    def __getitem__(self, keys: Any) -> torch.Tensor:
        return self.get(keys)

    def __setitem__(self, keys: Any, values: Any) -> None:
        self.put(keys, values)

    @locked
    def __contains__(self, key: Any) -> bool:
        flat, shape = flat_keys(key)
        if len(flat) != 1:
            raise ValueError(f"`in` takes one key, not shape {shape}. Use torch.isin(keys, table.keys()).")
        return bool(self._store.index.find(flat)[0] >= 0)

    @locked
    def __len__(self) -> int:
        return self._store.index.count

    def __bool__(self) -> bool:
        return True  # libraries write `if module:` to ask whether there is one

    @locked
    def keys(self) -> torch.Tensor:
        """The keys that have rows, in the order of `values()`."""
        index = self._store.index
        return self._store.beside(index.keys[index.slots()])

    @locked
    def values(self) -> torch.Tensor:
        """A copy of all rows."""
        return self._store.rows(self._store.index.slots())

    @locked
    def items(self) -> tuple[torch.Tensor, torch.Tensor]:
        """`keys()` and `values()`, at one moment."""
        return self.keys(), self.values()

    @property
    @locked
    def index_bytes(self) -> int:
        """The memory of all bookkeeping: everything but the rows, their gradient and optimizer state."""
        return self._store.index_bytes

    def _settings(self) -> dict[str, Any]:
        keywords = {name: value for name, value in vars(self._store.settings).items() if name != "chosen"}
        return {**keywords, "device": self.weight.device, "dtype": self.weight.dtype}

    def clone(self, initializer: Start | None = None) -> "HashEmbedding":
        """An empty table with the same settings, and another initializer if one is given."""
        changes = {} if initializer is None else {"initializer": initializer}
        twin = type(self)(self.embedding_dim, **{**self._settings(), **changes})
        twin._store.settings.chosen = self._store.settings.chosen
        return twin

    @locked
    def export_file(self, path: str | os.PathLike[str], incremental: bool = False) -> None:
        """Writes keys and rows as safetensors: all, or the changes since the last export or import."""
        exports.write(path, *exports.collect(self._store, incremental))

    @locked
    def import_file(self, path: str | os.PathLike[str]) -> None:
        """Takes on a full export's contents, or an incremental one's changes. On an error nothing changes."""
        exports.apply(self._store, *exports.read(path, self._store))

    def extra_repr(self) -> str:
        defaults = {"initializer": "normal", "std": 1.0, "admit_after": 1, "evict_after": None}
        shown = [f"{k}={v!r}" for k, v in self._settings().items() if defaults.get(k, v) != v]
        return ", ".join([str(self.embedding_dim), *shown])

    # What torch asks of a module: copies, conversion and checkpoints

    def _connect(self, hook: TableHook) -> None:
        """Makes the table known to optimizers and to multiprocessing."""
        self._store.hook = hook
        self._store.adopt(self._store.weight)
        watch_optimizers()
        sharing.register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._store.hook is None:  # a shallow copy has it already
            self._connect(self._new_hook())

    def _new_hook(self) -> TableHook:
        return TableHook(self._store)

    def _refuse_ddp(self) -> None:
        wrapper = DistributedDataParallel._get_active_ddp_module()
        if wrapper is not None and any(p is self.weight for p in wrapper._module_parameters):
            raise RuntimeError(
                f"This {type(self).__name__} is inside DistributedDataParallel, which would mix up rows: a "
                "slot holds a different key on each rank. Use a ShardedEmbedding or a frozen table, and call "
                "ShardedEmbedding.exclude_from_ddp(model) before wrapping."
            )

    @locked
    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        sample = fn(self.weight.detach().new_zeros(1, self.embedding_dim))
        if sample.is_cpu and sample.is_shared():
            raise RuntimeError(
                "share_memory() cannot apply to a hashed table: each process has its own index, so they "
                "would give one row to different keys. Leave the call out, and each process gets a copy. To "
                "train one table on several processes, use a ShardedEmbedding."
            )
        try:
            super()._apply(fn, recurse)
            self._store.adopt(self.weight)
        except BaseException:  # the weight may have been converted already
            self._store.adopt(self.weight)
            raise
        return self

    def _saved(self, keep_vars: bool) -> dict[str, Any]:
        # A view of the weight would go on changing, and its slots would pass to keys that the copy lacks.
        weight = self.weight if keep_vars else self.weight.detach().clone()
        return {"weight": weight, **snapshot.take(self._store)}

    def _checked(self, saved: Mapping[str, Any]) -> snapshot.Snapshot:
        return snapshot.check(saved, self._store)

    @locked
    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: value for name, value in self._saved(keep_vars).items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        given = {name.removeprefix(prefix): v for name, v in state_dict.items() if name.startswith(prefix)}
        known = (*self._saved_names, *self._modules)
        unexpected_keys.extend(prefix + name for name in given if name.split(".")[0] not in known)
        if not all(name in given for name in self._saved_names):
            # Rows without their keys mean nothing, so all of it loads or none.
            missing_keys.extend(prefix + name for name in self._saved_names)
            return
        if error := self._load(given, bool(local_metadata.get("assign_to_params_buffers"))):
            error_msgs.append(f"{prefix}weight: {error}")

    @locked
    def _load(self, saved: Mapping[str, Any], assign: bool) -> str | None:
        """Loads a checkpoint, or says what is wrong with it."""
        try:
            checked = self._checked(saved)
        except ValueError as error:
            return str(error)
        change, weight = Change(), self.weight
        if assign:
            weight = torch.nn.Parameter(checked.weight.detach()[:0], weight.requires_grad)
            change.put(self._parameters, "weight", weight)
        checked.install(change, self._store, weight)
        self._store.commit(change)
        return None
