"""A table as named tensors. Slots and generations are kept, because optimizer state refers to them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stepfuse.nn.embedding.arguments import FUNCTION, Settings
from stepfuse.nn.embedding.change import Change
from stepfuse.nn.embedding.index import NONE, KeyIndex
from stepfuse.nn.embedding.store import Store
from stepfuse.nn.fused import FLOATS

FORMAT = 2
_HEADER_WORDS = {1: 5, FORMAT: 10}
_KINDS = ("normal", "zeros", "ones", FUNCTION, "number")  # of initializer; a header holds a place here
_VECTORS = {
    "header": torch.int64,  # format, seed, clock, first free slot, id of the last export, settings
    "keys": torch.int64,
    "generations": torch.int32,
    "last_used": torch.int32,  # empty without eviction
    "digests": torch.int64,  # empty before the first export
    "erased": torch.int64,
    "waiting_keys": torch.int64,
    "waiting_sightings": torch.int32,
    "waiting_last_used": torch.int32,
}
NAMES = ("weight", *_VECTORS)


def _as_words(initializer: Any, std: float, admit_after: int, evict_after: int | None) -> list[int]:
    kind, number = (initializer, 0) if isinstance(initializer, str) else ("number", initializer)
    floats = np.array([number, std], np.float64).view(np.int64).tolist()
    return [_KINDS.index(kind), *floats, admit_after, evict_after or 0]


def _from_words(words: np.ndarray) -> dict[str, Any]:
    kind, _, _, admit_after, evict_after = words.tolist()
    number, std = words[1:3].view(np.float64).tolist()
    if not 0 <= kind < len(_KINDS):
        raise ValueError(f"its initializer is of kind {kind}")
    saved = Settings(number, std, 0, admit_after, evict_after or None).saved()
    return saved if _KINDS[kind] == "number" else {**saved, "initializer": _KINDS[kind]}


def take(store: Store) -> dict[str, torch.Tensor]:
    """Copies of all but the weight."""
    index, waiting, places = store.index, store.waiting, store.waiting.slots()
    header = [FORMAT, store.settings.seed, store.clock, index.free, store.export_id]
    arrays = {
        "header": np.array([*header, *_as_words(**store.settings.saved())], np.int64),
        "keys": index.keys,
        "generations": index.generations,
        **index.columns,
        "erased": np.concatenate([NONE, *store.erased]),
        "waiting_keys": waiting.keys[places],
        **{f"waiting_{name}": column[places] for name, column in waiting.columns.items()},
    }
    if store.settings.evict_after is None:  # any such columns are out of date
        arrays.update(last_used=NONE, waiting_last_used=NONE)
    return {
        name: torch.tensor(arrays.get(name, NONE), dtype=kind, device="cpu")
        for name, kind in _VECTORS.items()
    }


@dataclass
class Snapshot:
    """A checked checkpoint. Only `weight` still shares memory with it."""

    weight: torch.Tensor
    index: KeyIndex
    waiting: KeyIndex
    erased: np.ndarray
    clock: int
    export_id: int
    settings: Settings  # those that the table will have

    def install(self, change: Change, store: Store, weight: torch.Tensor) -> None:
        """Replaces the store's contents. Its gradient goes too, since that names the old slots."""
        rows = self.weight.detach().to(weight, copy=True, memory_format=torch.contiguous_format)
        for index in (self.index, self.waiting):
            if self.settings.evict_after is not None and "last_used" not in index.columns:
                index.touch(change, slice(None), self.clock)
        change.set(weight, grad=None, data=rows)
        change.set(store, index=self.index, waiting=self.waiting, clock=self.clock, settings=self.settings)
        change.set(store, export_id=self.export_id, erased=[self.erased], departures=store.departures + 1)
        change.call(store.adopt, weight)


def _vector(tensor: torch.Tensor, name: str) -> np.ndarray:
    if tensor.dtype != _VECTORS[name] or tensor.ndim != 1:
        raise ValueError(f"{name} has dtype {tensor.dtype} and shape {tuple(tensor.shape)}")
    return tensor.numpy(force=True).copy()


def _fill(index: KeyIndex, places: np.ndarray | slice, name: str, column: np.ndarray, length: int) -> None:
    if len(column) not in (0, length):
        raise ValueError(f"{name} has length {len(column)}, not {length}")
    if len(column):
        index.column(name.removeprefix("waiting_"), column.dtype.type)[places] = column


def _indexes(arrays: Mapping[str, np.ndarray], free: int, rows: int) -> tuple[KeyIndex, KeyIndex]:
    """The index of the rows, and that of the keys which wait for one."""
    index, keys = KeyIndex(arrays["keys"], arrays["generations"], free), arrays["waiting_keys"]
    if not 0 < index.capacity == rows:
        raise ValueError(f"it has {rows} rows for {index.capacity} slots")
    if len(np.unique(keys)) != len(keys):
        raise ValueError("waiting_keys repeats a key")
    waiting, change = KeyIndex.empty().with_room_for(len(keys)), Change()
    places = waiting.exchange(change, NONE, keys)
    change.apply()
    for name in ("last_used", "digests"):
        _fill(index, slice(None), name, arrays[name], rows)
    for name in ("waiting_sightings", "waiting_last_used"):
        _fill(waiting, places, name, arrays[name], len(keys))
    return index, waiting


def check(tensors: Mapping[str, Any], store: Store) -> Snapshot:
    """Reads a checkpoint that fits this table, or raises ValueError."""
    width = store.weight.shape[1]
    for name in NAMES:
        value = tensors.get(name)
        if not isinstance(value, torch.Tensor) or value.is_meta or value.layout is not torch.strided:
            raise ValueError(f"The table's {name} is not a dense tensor with data. Load a whole checkpoint.")
    weight, version = tensors["weight"], tensors["header"].flatten()[:1].tolist()
    if not version or version[0] not in _HEADER_WORDS:
        raise ValueError(
            f"The table has format {version}, and this release reads {[*_HEADER_WORDS]}. Upgrade stepfuse."
        )
    if weight.shape[1:] != (width,) or weight.dtype not in FLOATS:
        raise ValueError(
            f"The checkpoint has rows of shape {tuple(weight.shape[1:])} and dtype {weight.dtype}, and this "
            f"table has embedding_dim={width}. Load the checkpoint that belongs to this model."
        )
    try:
        arrays = {name: _vector(tensors[name], name) for name in _VECTORS}
        header = arrays["header"]
        if len(header) != _HEADER_WORDS[version[0]]:
            raise ValueError(f"its header has length {len(header)}")
        seed, clock, free, export_id = header[1:5].tolist()
        if not 0 <= clock < 2**62:
            raise ValueError(f"its clock reads {clock}")
        saved = {} if version == [1] else _from_words(header[5:])
        index, waiting = _indexes(arrays, free, len(weight))
    except ValueError as error:
        raise ValueError(f"The table's checkpoint is damaged: {error}. Load another one.") from None
    settings = store.settings.after_loading(seed, saved)
    return Snapshot(weight, index, waiting, arrays["erased"], clock, export_id, settings)
