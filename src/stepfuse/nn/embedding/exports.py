"""Full and incremental exports: keys, rows and settings, with no slots and no optimizer state.

A table keeps a 64-bit digest of each row as it was last exported, and compares them at the next export. That
costs a read of the table, but it notices every change, whoever made it and whenever.
"""

import json
import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from stepfuse.nn.embedding import files, routines
from stepfuse.nn.embedding.arguments import Settings
from stepfuse.nn.embedding.change import Change
from stepfuse.nn.embedding.index import NONE
from stepfuse.nn.embedding.store import Store
from stepfuse.nn.fused import FLOATS

_KIND = "table export"
_CHUNK = 2**22  # elements digested at a time


class Export(NamedTuple):
    """What a file holds."""

    keys: np.ndarray
    values: torch.Tensor
    erased: np.ndarray
    settings: Settings
    base: int  # the id of the export that it follows, or 0 if it is full


def _id(checksum: str) -> int:
    return int(checksum[:15], 16) or 1


def _digests(store: Store, rows: torch.Tensor, picked: np.ndarray) -> np.ndarray:
    digests, step = np.empty(len(picked), np.int64), max(1, _CHUNK // rows.shape[1])
    for start in range(0, len(picked), step):
        chunk = rows.index_select(0, store.beside(picked[start : start + step]))
        chunk = chunk.cpu().contiguous().view(torch.uint8)
        if chunk.shape[1] % 8:
            chunk = torch.nn.functional.pad(chunk, (0, -chunk.shape[1] % 8))
        routines.run(routines.digest_rows, chunk.numpy(), len(chunk), chunk.shape[1] // 8, digests[start:])
    return digests


def collect(store: Store, incremental: bool) -> tuple[Export, Callable[[str], None]]:
    """The next export, and a function to call with its file's checksum, to make it the base of the next."""
    slots, erased, base = store.index.slots(), NONE, store.export_id if incremental else 0
    digests = _digests(store, store.weight.data, slots)
    if base:
        changed = digests != store.index.column("digests", np.int64)[slots]
        slots, digests = slots[changed], digests[changed]
        erased = np.concatenate([erased, *store.erased])
        erased = np.unique(erased[store.index.find(erased) < 0])
    keys = store.index.keys[slots]

    def confirm(checksum: str) -> None:
        change = Change()
        change.put(store.index.column("digests", np.int64), store.index.find(keys), digests)
        change.set(store, export_id=_id(checksum), erased=[])
        store.commit(change)

    return Export(keys, store.rows(slots).cpu(), erased, store.settings, base), confirm


def write(path: str | os.PathLike[str], export: Export, confirm: Callable[[str], None]) -> str:
    """Writes an export, and returns its checksum."""
    keys, values, erased, settings, base = export
    tensors = {"keys": torch.from_numpy(keys), "values": values, "erased": torch.from_numpy(erased)}
    facts = {"seed": str(settings.seed), "base": str(base), "settings": json.dumps(settings.saved())}
    return files.write(path, _KIND, tensors, facts, confirm)


def read(path: str | os.PathLike[str], store: Store) -> tuple[Export, int]:
    """An export that fits this table, with the settings that the table will have, and its id."""
    tensors, facts = files.read(path, _KIND)
    keys, values, width, base = tensors["keys"], tensors["values"], store.weight.shape[1], int(facts["base"])
    if values.shape != (len(keys), width) or values.dtype not in FLOATS:
        raise ValueError(
            f"{path} has rows of shape {tuple(values.shape[1:])}, and this table has embedding_dim={width}. "
            "Import it into a table of its own width."
        )
    if base not in (0, store.export_id):
        raise ValueError(
            f"{path} is an incremental export, and does not follow the file that this table last imported or "
            "exported. Import the full export first, then each incremental one in order."
        )
    saved = json.loads(facts.get("settings", "{}"))  # format 1 has none
    settings = store.settings.after_loading(int(facts["seed"]), saved)
    return Export(keys.numpy(), values, tensors["erased"].numpy(), settings, base), _id(facts["sha256"])


def apply(store: Store, export: Export, export_id: int) -> None:
    """Brings the table to the exporter's state. A key that stays keeps its slot."""
    rows = export.values.to(store.weight.device, store.weight.dtype)
    if export.base:
        leaving = store.index.slots_of(export.erased)
    else:
        leaving = np.setdiff1d(store.index.slots(), store.index.find(export.keys))
    change = Change()
    slots = store.write(change, export.keys, rows, leaving)
    change.put(store.index.column("digests", np.int64), slots, _digests(store, rows, np.arange(len(rows))))
    # The file's erasures are part of the base, so the next export need not repeat them.
    erased = list(store.erased) if export.base else []
    change.set(store, export_id=export_id, erased=erased, settings=export.settings)
    if store.settings.evict_after is None and export.settings.evict_after is not None:
        for index in (store.index, store.waiting):  # they have not recorded their keys' last use
            index.touch(change, slice(None), store.clock)
    store.commit(change)
