"""A table as named tensors. Slots and generations are kept, because optimizer state refers to them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stepfuse.nn.embedding import settings
from stepfuse.nn.embedding.arguments import FLOATS
from stepfuse.nn.embedding.change import Change
from stepfuse.nn.embedding.index import NONE, KeyIndex
from stepfuse.nn.embedding.settings import TableSettings
from stepfuse.nn.embedding.store import Store

FORMAT = 2
_HEADER_WORDS = {1: 5, FORMAT: 5 + settings.WORDS}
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


def take(store: Store) -> dict[str, torch.Tensor]:
    """Copies of all but the weight."""
    index, waiting, places = store.index, store.waiting, store.waiting.slots()
    header = [FORMAT, store.initializer.seed, store.clock, index.free, store.export_id]
    arrays = {
        "header": np.array([*header, *TableSettings.of(store).words()], np.int64),
        "keys": index.keys,
        "generations": index.generations,
        **index.columns,
        "erased": np.concatenate([NONE, *store.erased]),
        "waiting_keys": waiting.keys[places],
        **{f"waiting_{name}": column[places] for name, column in waiting.columns.items()},
    }
    if store.evict_after is None:  # any such columns are out of date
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
    seed: int
    clock: int
    export_id: int
    settings: TableSettings | None  # format 1 has none

    def install(self, change: Change, store: Store, weight: torch.Tensor) -> None:
        """Replaces the store's contents. Its gradient goes too, since that names the old slots."""
        rows = self.weight.detach().to(
            weight.device, weight.dtype, copy=True, memory_format=torch.contiguous_format
        )
        untimed = [index for index in (self.index, self.waiting) if "last_used" not in index.columns]
        settings.restore(change, store, self.seed, self.settings, self.clock, untimed)
        change.set(weight, grad=None, data=rows)
        change.set(store, index=self.index, waiting=self.waiting, clock=self.clock)
        change.set(store, export_id=self.export_id, erased=[self.erased], departures=store.departures + 1)
        change.call(store.adopt, weight)


def _vector(tensors: Mapping[str, Any], name: str) -> np.ndarray:
    tensor = tensors[name]
    if tensor.dtype != _VECTORS[name] or tensor.ndim != 1:
        raise ValueError(f"{name} has dtype {tensor.dtype} and shape {tuple(tensor.shape)}")
    return tensor.numpy(force=True).copy()


def _column(arrays: Mapping[str, np.ndarray], name: str, length: int) -> np.ndarray | None:
    if len(arrays[name]) not in (0, length):
        raise ValueError(f"{name} has length {len(arrays[name])}, not {length}")
    return arrays[name] if len(arrays[name]) else None


def _parse(tensors: Mapping[str, Any]) -> Snapshot:
    arrays = {name: _vector(tensors, name) for name in _VECTORS}
    header = arrays["header"]
    if len(header) != _HEADER_WORDS[int(header[0])]:
        raise ValueError(f"its header has length {len(header)}")
    version, seed, clock, free, export_id = header[:5].tolist()
    saved = None if version == 1 else TableSettings.from_words(header[5:])
    index = KeyIndex(arrays["keys"], arrays["generations"], free)
    if not 0 < index.capacity == len(tensors["weight"]):
        raise ValueError(f"it has {len(tensors['weight'])} rows for {index.capacity} slots")
    if not 0 <= clock < 2**62:
        raise ValueError(f"its clock reads {clock}")
    for name in ("last_used", "digests"):
        if (column := _column(arrays, name, index.capacity)) is not None:
            index.columns[name] = column
    keys = arrays["waiting_keys"]
    if len(np.unique(keys)) != len(keys):
        raise ValueError("waiting_keys repeats a key")
    waiting, change = KeyIndex.empty().with_room_for(len(keys)), Change()
    places = waiting.exchange(change, NONE, keys)
    change.apply()
    for name in ("sightings", "last_used"):
        if (column := _column(arrays, f"waiting_{name}", len(keys))) is not None:
            waiting.column(name, np.int32)[places] = column
    return Snapshot(tensors["weight"], index, waiting, arrays["erased"], seed, clock, export_id, saved)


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
        parsed = _parse(tensors)
    except ValueError as error:
        raise ValueError(f"The table's checkpoint is damaged: {error}. Load another one.") from None
    settings.check(store, parsed.settings)
    return parsed
