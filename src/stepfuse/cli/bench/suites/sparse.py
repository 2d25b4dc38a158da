"""Row-sparse steps and hashed tables, on Zipf-distributed ids."""

from __future__ import annotations

import gc
import itertools
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from stepfuse import nn, optim
from stepfuse.cli.bench import columns
from stepfuse.cli.bench.report import Column, Table
from stepfuse.cli.bench.settings import Settings
from stepfuse.cli.bench.timing import Work, medians, progress

_IDS, _ROWS, _WIDTH = 65_536, 2_000_000, 64
_BAG = 16  # ids
_EXPONENT = 1.1
# Steps take turns with this many batches, so that a step's rows are not still in the cache.
_BATCHES = 8
# A prime that scatters the popular ids over the table.
_STRIDE = 2_654_435_761


def _batches(rows: int, settings: Settings) -> Iterator[Tensor]:
    ranks = np.random.default_rng(0).zipf(_EXPONENT, (_BATCHES, settings.scaled(_IDS)))
    return itertools.cycle(torch.from_numpy(ranks % rows * _STRIDE % rows).to(settings.device))


def _upstream(settings: Settings) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(settings.scaled(_IDS), _WIDTH, generator=generator).to(settings.device)


def _sparse_step(weight: Tensor, optimizer: torch.optim.Optimizer, settings: Settings) -> Work:
    """A step on the gradient that `Embedding(sparse=True)` leaves, with its repeated rows unmerged."""
    batches, values = _batches(len(weight), settings), _upstream(settings)

    def step() -> None:
        weight.grad = torch.sparse_coo_tensor(
            next(batches)[None], values, weight.shape, check_invariants=False
        )
        optimizer.step()

    return step


def _lazy_adam(weight: Tensor, settings: Settings) -> Work:
    return _sparse_step(weight, optim.Adam([weight], lazy=True), settings)


def _weight(rows: int, settings: Settings) -> Tensor:
    return torch.ones(rows, _WIDTH, device=settings.device, requires_grad=True)


def _free_bytes(settings: Settings) -> int | None:
    """Memory that is free on the device, if the system tells."""
    if settings.on_gpu:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(settings.device)[0]
    listing = Path("/proc/meminfo")
    found = re.search(r"MemAvailable:\s*(\d+) kB", listing.read_text() if listing.exists() else "")
    return 1024 * int(found[1]) if found else None


def _against_sparse_adam(rows: int, settings: Settings) -> dict[str, float]:
    weight = _weight(rows, settings)
    theirs = _sparse_step(weight, torch.optim.SparseAdam([weight]), settings)
    times = medians({"ours": _lazy_adam(weight, settings), "torch": theirs}, settings)
    return columns.pair(times["ours"], times["torch"])


def _growth(rows: int, settings: Settings) -> Table:
    sizes = [Column("small_ms", f"{rows:,} rows"), Column("large_ms", f"{10 * rows:,} rows"), columns.RATIO]
    table = Table("sparse_growth", "Milliseconds a step as the table grows", sizes)
    gc.collect()
    # Both tables, each with two moments, and a tenth to spare.
    needed, free = 1.1 * 11 * rows * _WIDTH * 4 * 3, _free_bytes(settings)
    if free is not None and free < needed:
        table.skip("lazy Adam", f"it needs {needed / 1e9:.0f} GB, and {free / 1e9:.0f} GB are free.")
        return table
    steps = {"small": rows, "large": 10 * rows}
    times = medians({key: _lazy_adam(_weight(n, settings), settings) for key, n in steps.items()}, settings)
    ratio = times["large"] / times["small"]
    table.add("lazy Adam", [1.5], small_ms=times["small"], large_ms=times["large"], ratio=ratio)
    return table


def _training_step(
    layer: Callable[[Tensor], Tensor], optimizer: torch.optim.Optimizer, settings: Settings, bag: int = 1
) -> Work:
    batches, upstream = _batches(settings.scaled(_ROWS), settings), _upstream(settings)[::bag].contiguous()

    def step() -> None:
        optimizer.zero_grad()
        layer(next(batches)).backward(upstream)
        optimizer.step()

    return step


def _hashed(rows: int, settings: Settings) -> tuple[dict[str, float], dict[str, float]]:
    """The times of a training step, and the size of the index, with every key already in the table."""
    plain = torch.nn.Embedding(rows, _WIDTH, sparse=True, device=settings.device)
    hashed = nn.HashEmbedding(_WIDTH, device=settings.device)
    hashed.put(torch.arange(rows, device=settings.device), plain.weight.detach())
    steps = {
        "ours": _training_step(hashed, optim.Adam(hashed.parameters(), lazy=True), settings),
        "torch": _training_step(plain, torch.optim.SparseAdam(plain.parameters()), settings),
    }
    times = medians(steps, settings)
    index = {"keys": len(hashed), "bytes_per_key": hashed.index_bytes / len(hashed)}
    return columns.pair(times["ours"], times["torch"]), index


def _bags(rows: int, settings: Settings) -> dict[str, float]:
    """The times of a training step on the means of bags, with every key already in the table."""
    plain = torch.nn.EmbeddingBag(rows, _WIDTH, sparse=True, device=settings.device)
    hashed = nn.HashEmbedding(_WIDTH, device=settings.device)
    hashed.put(torch.arange(rows, device=settings.device), plain.weight.detach())
    offsets = torch.arange(0, settings.scaled(_IDS), _BAG, device=settings.device)
    sides: dict[str, tuple[Callable[..., Tensor], torch.optim.Optimizer]] = {
        "ours": (hashed.bag, optim.SparseAdam(hashed.parameters())),
        "torch": (plain, torch.optim.SparseAdam(plain.parameters())),
    }
    steps = {
        name: _training_step(partial(layer, offsets=offsets), optimizer, settings, _BAG)
        for name, (layer, optimizer) in sides.items()
    }
    times = medians(steps, settings)
    return columns.pair(times["ours"], times["torch"])


def run(settings: Settings) -> list[Table]:
    rows = settings.scaled(_ROWS)
    title = f"Milliseconds a step: {settings.scaled(_IDS):,} Zipf ids into {rows:,} x {_WIDTH}, float32"
    note = "torch's side is SparseAdam, with Embedding(sparse=True) or EmbeddingBag(sparse=True)."
    speed = Table("sparse", title, columns.PAIR, [note])
    sizes = [Column("keys", "keys", ","), Column("bytes_per_key", "bytes a key", ".1f")]
    index = Table("hash_index", "The memory of HashEmbedding's index", sizes)

    progress("  lazy Adam")
    speed.add("lazy Adam step", [0.33], **_against_sparse_adam(rows, settings))
    progress("  HashEmbedding")
    times, size = _hashed(rows, settings)
    speed.add("HashEmbedding forward, backward and step", [1.0], **times)
    index.add("index", [48], **size)
    progress("  bags")
    gc.collect()
    speed.add(f"the same in bags of {_BAG}", [1.0], **_bags(rows, settings))
    progress("  ten times the rows")
    return [speed, _growth(rows, settings), index]
