"""The table that users see."""

from __future__ import annotations

import functools
import os
from typing import Any, cast

import numpy as np
import torch

from stepfuse.bridge.tensors import private
from stepfuse.nn.embedding import bags, edits, exports, lookup
from stepfuse.nn.embedding.arguments import FLOATS, flat_keys, flat_rows, whole_number
from stepfuse.nn.embedding.hook import TableHook
from stepfuse.nn.embedding.index import MIN_CAPACITY
from stepfuse.nn.embedding.initializer import Initializer, Start
from stepfuse.nn.embedding.module import Method, TableModule, locked
from stepfuse.nn.embedding.store import Store


def _noting_choices(constructor: Method) -> Method:
    """Records which keywords were given, since even a default value outlasts a load if it was asked for."""

    @functools.wraps(constructor)
    def wrapper(table: TableModule, *arguments: Any, **keywords: Any) -> None:
        constructor(table, *arguments, **keywords)
        table._store.chosen = tuple(name for name in ("admit_after", "evict_after") if name in keywords)

    return cast(Method, wrapper)


class HashEmbedding(TableModule):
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
        admit_after = whole_number("admit_after", admit_after, 1)
        evict_after = None if evict_after is None else whole_number("evict_after", evict_after, 1)
        if dtype is not None and dtype not in FLOATS:
            raise TypeError(f"dtype={dtype!r} cannot hold a table's rows. Give one of {FLOATS}.")
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu"))
        start = Initializer(initializer, std, whole_number("seed", seed, -(2**63), 2**63 - 1))
        with torch.inference_mode(False):
            rows = torch.zeros(capacity, self.embedding_dim, device=device, dtype=dtype)
            self.weight = torch.nn.Parameter(rows)
            self._store = Store(self.weight, start, admit_after, evict_after)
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
            keys: A vector that `offsets` cuts into bags, or a matrix with a bag in each row.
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
        starts = bags.starts(offsets, shape, include_last_offset)
        weights = bags.checked_weights(per_sample_weights, mode, shape, self.weight)
        self._refuse_ddp()
        distinct = bags.Distinct(flat)
        rows = self._lookup(distinct.keys, self.training, distinct.repeats)
        return bags.pooled(rows, distinct, starts, mode, weights)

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
        edits.put(self._store, flat, flat_rows("values", values, shape, self.weight))

    @private.untraced
    @locked
    def erase(self, keys: Any) -> None:
        """Forgets keys, with their gradients and optimizer state. Unknown keys are ignored."""
        edits.erase(self._store, flat_keys(keys)[0])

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
        store, start = self._store, self._store.initializer
        return {
            **{"initializer": start.start, "std": start.std, "seed": start.seed},
            **{"admit_after": store.admit_after, "evict_after": store.evict_after},
            **{"device": self.weight.device, "dtype": self.weight.dtype},
        }

    def clone(self, initializer: Start | None = None) -> HashEmbedding:
        """An empty table with the same settings, and another initializer if one is given."""
        changes = {} if initializer is None else {"initializer": initializer}
        twin = type(self)(self.embedding_dim, **{**self._settings(), **changes})
        twin._store.chosen = self._store.chosen
        return twin

    @locked
    def export_file(self, path: str | os.PathLike[str], incremental: bool = False) -> None:
        """Writes keys and rows as safetensors: all, or the changes since the last export or import."""
        export, digests = exports.collect(self._store, incremental)
        exports.write(path, export, functools.partial(exports.confirm, self._store, export, digests))

    @locked
    def import_file(self, path: str | os.PathLike[str]) -> None:
        """Takes on a full export's contents, or an incremental one's changes. On an error nothing changes."""
        exports.apply(self._store, *exports.read(path, self._store))

    def extra_repr(self) -> str:
        defaults = {"initializer": "normal", "std": 1.0, "admit_after": 1, "evict_after": None}
        shown = [f"{k}={v!r}" for k, v in self._settings().items() if defaults.get(k, v) != v]
        return ", ".join([str(self.embedding_dim), *shown])
