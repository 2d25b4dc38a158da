"""Row-sparse steps and hashed tables, on Zipf-distributed ids."""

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
from stepfuse.cli.bench.report import PAIR, RATIO, Column, Table
from stepfuse.cli.bench.settings import Settings
from stepfuse.cli.bench.timing import Work, race

_IDS, _ROWS, _WIDTH, _BAG = 65_536, 2_000_000, 64, 16
_STRIDE = 2_654_435_761  # a prime that scatters the popular ids over the table


def _batches(rows: int, settings: Settings) -> tuple[Iterator[Tensor], Tensor]:
    """Eight batches of ids in turn, so that a step's rows are not still in the cache, and their gradient."""
    ranks = np.random.default_rng(0).zipf(1.1, (8, settings.scaled(_IDS)))
    ids = torch.from_numpy(ranks % rows * _STRIDE % rows).to(settings.device)
    return itertools.cycle(ids), torch.randn(ids.shape[1], _WIDTH, device=settings.device)


def _sparse_step(make: Callable[..., torch.optim.Optimizer], rows: int, settings: Settings) -> Work:
    """A step on the gradient that `Embedding(sparse=True)` leaves, with its repeated rows unmerged."""
    weight = torch.ones(rows, _WIDTH, device=settings.device, requires_grad=True)
    optimizer, (ids, values) = make([weight]), _batches(rows, settings)

    def step() -> None:
        weight.grad = torch.sparse_coo_tensor(next(ids)[None], values, weight.shape, check_invariants=False)
        optimizer.step()

    return step


def _hashed(rows: int, settings: Settings, speed: Table, index: Table) -> None:
    """Every key is in the table already."""
    (ids, upstream), device = _batches(rows, settings), settings.device
    plain, hashed = torch.nn.Embedding(rows, _WIDTH, device=device), nn.HashEmbedding(_WIDTH, device=device)
    hashed.put(torch.arange(rows, device=device), plain.weight.detach())
    ours, theirs = optim.SparseAdam(hashed.parameters()), torch.optim.SparseAdam(plain.parameters())

    def step(layer: Callable[[Tensor], Tensor], optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        output = layer(next(ids))
        output.backward(upstream[: len(output)])
        optimizer.step()

    lookup = partial(torch.nn.functional.embedding, weight=plain.weight, sparse=True)
    times = race(partial(step, hashed, ours), partial(step, lookup, theirs), settings)
    speed.add("HashEmbedding forward, backward and step", [1.0], **times)
    offsets = torch.arange(0, len(upstream), _BAG, device=device)
    bag = partial(torch.nn.functional.embedding_bag, weight=plain.weight, offsets=offsets, sparse=True)
    times = race(
        partial(step, partial(hashed.bag, offsets=offsets), ours), partial(step, bag, theirs), settings
    )
    speed.add(f"the same in bags of {_BAG}", [1.0], **times)
    index.add("index", [48], keys=len(hashed), bytes_per_key=hashed.index_bytes / len(hashed))


def _free_bytes(settings: Settings) -> int | None:
    """Memory that is free on the device, if the system tells."""
    gc.collect()
    if settings.on_gpu:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(settings.device)[0]
    listing = Path("/proc/meminfo")
    found = re.search(r"MemAvailable:\s*(\d+) kB", listing.read_text() if listing.exists() else "")
    return 1024 * int(found[1]) if found else None


def sparse(settings: Settings) -> Iterator[Table]:
    rows, lazy = settings.scaled(_ROWS), partial(_sparse_step, partial(optim.Adam, lazy=True))
    title = f"Milliseconds a step: {settings.scaled(_IDS):,} Zipf ids into {rows:,} x {_WIDTH}, float32"
    speed = Table("sparse", title, PAIR, ["torch's side is SparseAdam, with a sparse embedding or bag."])
    times = race(lazy(rows, settings), _sparse_step(torch.optim.SparseAdam, rows, settings), settings)
    speed.add("lazy Adam step", [0.33], **times)
    sizes = [Column("keys", "keys", ","), Column("bytes_per_key", "bytes a key", ".1f")]
    index = Table("hash_index", "The memory of HashEmbedding's index", sizes)
    _hashed(rows, settings, speed, index)
    sizes = [Column("stepfuse_ms", f"{10 * rows:,} rows"), Column("torch_ms", f"{rows:,} rows"), RATIO]
    growth = Table("sparse_growth", "Milliseconds a step as the table grows", sizes)
    # Both tables, each with two moments, and a tenth to spare.
    needed, free = 1.1 * 11 * rows * _WIDTH * 4 * 3, _free_bytes(settings)
    if free is not None and free < needed:
        growth.skip("lazy Adam", f"it needs {needed / 1e9:.0f} GB, and {free / 1e9:.0f} GB are free.")
    else:
        growth.add("lazy Adam", [1.5], **race(lazy(10 * rows, settings), lazy(rows, settings), settings))
    yield from (speed, growth, index)
