"""Full and incremental exports: keys, rows and settings, with no slots and no optimizer state.

A table keeps a 64-bit digest of each row as it was last exported, and compares them at the next export. That
costs a read of the table, but it notices every change, whoever made it and whenever.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass

import numpy as np
import torch

from stepfuse.nn.embedding import files, routines, settings
from stepfuse.nn.embedding.arguments import FLOATS
from stepfuse.nn.embedding.change import Change
from stepfuse.nn.embedding.index import NONE, run
from stepfuse.nn.embedding.settings import TableSettings
from stepfuse.nn.embedding.store import Store

_KIND = "table export"
_CHUNK = 2**22  # elements digested at a time


@dataclass
class Export:
    """What a file holds. `base` is the id of the export that it follows, or 0 if it is full."""

    keys: np.ndarray
    values: torch.Tensor
    erased: np.ndarray
    seed: int
    base: int
    settings: TableSettings | None  # format 1 has none


def _id(checksum: str) -> int:
    return int(checksum[:15], 16) or 1


def _digests(store: Store, rows: torch.Tensor, picked: np.ndarray) -> np.ndarray:
    digests, step = np.empty(len(picked), np.int64), max(1, _CHUNK // rows.shape[1])
    for start in range(0, len(picked), step):
        chunk = rows.index_select(0, store.beside(picked[start : start + step]))
        chunk = chunk.cpu().contiguous().view(torch.uint8)
        if chunk.shape[1] % 8:
            chunk = torch.nn.functional.pad(chunk, (0, -chunk.shape[1] % 8))
        run(routines.digest_rows, chunk.numpy(), len(chunk), chunk.shape[1] // 8, digests[start:])
    return digests


def collect(store: Store, incremental: bool) -> tuple[Export, np.ndarray]:
    """The next export, and its rows' digests. The table is unchanged until `confirm`."""
    slots, erased, base = store.index.slots(), NONE, store.export_id if incremental else 0
    digests = _digests(store, store.weight.data, slots)
    if base:
        changed = digests != store.index.column("digests", np.int64)[slots]
        slots, digests = slots[changed], digests[changed]
        erased = np.concatenate([erased, *store.erased])
        erased = np.unique(erased[store.index.find(erased) < 0])
    keys, rows = store.index.keys[slots], store.rows(slots).cpu()
    return Export(keys, rows, erased, store.initializer.seed, base, TableSettings.of(store)), digests


def confirm(store: Store, export: Export, digests: np.ndarray, checksum: str) -> None:
    """Makes an export that has been written the base of the next."""
    change = Change()
    change.put(store.index.column("digests", np.int64), store.index.find(export.keys), digests)
    change.set(store, export_id=_id(checksum), erased=[])
    store.commit(change)


def write(path: str | os.PathLike[str], export: Export, written: Callable[[str], None]) -> str:
    """Writes an export, and returns its checksum. `written` is as for `files.write`."""
    assert export.settings is not None
    keys, erased = torch.from_numpy(export.keys), torch.from_numpy(export.erased)
    tensors = {"keys": keys, "values": export.values, "erased": erased}
    facts = {
        "seed": str(export.seed),
        "base": str(export.base),
        "settings": json.dumps(asdict(export.settings)),
    }
    return files.write(path, _KIND, tensors, facts, written)


def read(path: str | os.PathLike[str], store: Store) -> tuple[Export, int]:
    """An export that fits this table, and its id."""
    tensors, facts = files.read(path, _KIND)
    keys, values, erased = tensors["keys"], tensors["values"], tensors["erased"]
    width = store.weight.shape[1]
    if values.shape != (len(keys), width) or values.dtype not in FLOATS:
        raise ValueError(
            f"{path} has rows of shape {tuple(values.shape[1:])}, and this table has embedding_dim={width}. "
            "Import it into a table of its own width."
        )
    saved = None if facts["stepfuse_format"] == "1" else TableSettings(**json.loads(facts["settings"]))
    export = Export(keys.numpy(), values, erased.numpy(), int(facts["seed"]), int(facts["base"]), saved)
    if export.base not in (0, store.export_id):
        raise ValueError(
            f"{path} is an incremental export, and does not follow the file that this table last imported or "
            "exported. Import the full export first, then each incremental one in order."
        )
    settings.check(store, saved)
    return export, _id(facts["sha256"])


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
    change.set(store, export_id=export_id, erased=list(store.erased) if export.base else [])
    untimed = [store.index, store.waiting] if store.evict_after is None else []
    settings.restore(change, store, export.seed, export.settings, store.clock, untimed)
    store.commit(change)
