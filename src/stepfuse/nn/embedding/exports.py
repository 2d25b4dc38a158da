"""Full and incremental exports: keys and rows, with no slots and no optimizer state.

A table keeps a 64-bit digest of each row as it was last exported, and compares them at the next export. That
costs a read of the table, but it notices every change, whoever made it and whenever.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, replace

import numpy as np
import torch

from stepfuse.nn.embedding import files, routines
from stepfuse.nn.embedding.arguments import FLOATS
from stepfuse.nn.embedding.index import run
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


def _id(checksum: str) -> int:
    return int(checksum[:15], 16) or 1


def _digests(store: Store, slots: np.ndarray) -> np.ndarray:
    digests, step = np.empty(len(slots), np.int64), max(1, _CHUNK // store.weight.shape[1])
    for start in range(0, len(slots), step):
        rows = store.rows(slots[start : start + step]).cpu().contiguous().view(torch.uint8)
        if rows.shape[1] % 8:
            rows = torch.nn.functional.pad(rows, (0, -rows.shape[1] % 8))
        run(routines.digest_rows, rows.numpy(), len(rows), rows.shape[1] // 8, digests[start:])
    return digests


def collect(store: Store, incremental: bool) -> tuple[Export, np.ndarray]:
    """The next export, and its rows' digests. The table is unchanged until `confirm`."""
    slots, erased, base = store.index.slots(), np.empty(0, np.int64), store.export_id if incremental else 0
    digests = _digests(store, slots)
    if base:
        changed = digests != store.index.column("digests", np.int64)[slots]
        slots, digests = slots[changed], digests[changed]
        erased = np.concatenate([erased, *store.erased])
        erased = np.unique(erased[store.index.find(erased) < 0])
    return Export(
        store.index.keys[slots], store.rows(slots).cpu(), erased, store.initializer.seed, base
    ), digests


def confirm(store: Store, export: Export, digests: np.ndarray, export_id: int) -> None:
    """Makes an export that has been written the base of the next."""
    store.index.column("digests", np.int64)[store.index.find(export.keys)] = digests
    store.export_id, store.erased = export_id, []


def write(path: str | os.PathLike[str], export: Export) -> int:
    """Writes an export, and returns its id."""
    keys, erased = torch.from_numpy(export.keys), torch.from_numpy(export.erased)
    tensors = {"keys": keys, "values": export.values, "erased": erased}
    return _id(files.write(path, _KIND, tensors, seed=str(export.seed), base=str(export.base)))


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
    export = Export(keys.numpy(), values, erased.numpy(), int(facts["seed"]), int(facts["base"]))
    if export.base not in (0, store.export_id):
        raise ValueError(
            f"{path} is an incremental export, and does not follow the file that this table last imported or "
            "exported. Import the full export first, then each incremental one in order."
        )
    return export, _id(facts["sha256"])


def apply(store: Store, export: Export, export_id: int) -> None:
    """Brings the table to the exporter's state. A key that stays keeps its slot."""
    index, rows = store.index, export.values.to(store.weight.device, store.weight.dtype)
    found = index.find(export.keys)
    if export.base:
        leaving = index.find(export.erased)
        leaving = np.unique(leaving[leaving >= 0])
    else:
        leaving = np.setdiff1d(index.slots(), found)
    store.reserve(int((found < 0).sum()) - len(leaving))
    # These erasures are part of the base, so the next export need not repeat them.
    index.column("digests", np.int64)[leaving] = 0
    store.remove(leaving)
    store.write(export.keys, rows)
    slots = index.find(export.keys)
    index.column("digests", np.int64)[slots] = _digests(store, slots)
    store.initializer = replace(store.initializer, seed=export.seed)
    store.export_id, store.erased = export_id, store.erased if export.base else []
