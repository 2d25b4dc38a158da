"""A head's arithmetic: sums over the words, and their gradients, for a chunk of tokens at a time.

A chunk's logits are made, summed, turned into their own gradient in place, and given to the other two
products. A CPU takes the words a tile at a time, while they are in cache. A GPU takes them all at once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from stepfuse.bridge.tensors import products
from stepfuse.lang.formula import Formula
from stepfuse.nn.function import fill
from stepfuse.rules import tiles

_SUMS, _GRADIENT, _ROW = (
    Formula(function, quick=True) for function in (tiles.head_sums, tiles.head_gradient, tiles.head_row)
)

Gradients = list[Tensor | None]  # of the hidden states, the weight and the bias


class Chunking(NamedTuple):
    """A chunk has as many tokens as the head has features, times `ratio`, within these limits."""

    ratio: int
    fewest: int
    column_bytes: int  # the most for each word, in a chunk's logits
    tile: int  # words


# A GPU's products need thousands of tokens to reach their speed.
_CHUNKING = {"cpu": Chunking(1, 128, 1024, 4096), "cuda": Chunking(2, 2048, 8192, 1 << 24)}


def chunk_tokens(width: int, dtype: torch.dtype, device: torch.device) -> int:
    ratio, fewest, column_bytes, _ = _CHUNKING[device.type]
    return min(column_bytes // products.working_dtype(dtype, device).itemsize, max(fewest, ratio * width))


def gradient_dtype(chunks: int, dtype: torch.dtype, stored: torch.dtype, device: torch.device) -> torch.dtype:
    """The type in which a weight of type `stored` has its gradient summed."""
    working = products.working_dtype(dtype, device)
    if chunks == 1 and dtype in (working, torch.bfloat16):
        return dtype  # there is nothing to add up, so it is rounded once as it is written
    # Two chunks round a 16-bit sum twice, as two batches would. More need a wider one.
    return working if chunks == 2 and stored == working else torch.promote_types(dtype, torch.float32)


class Sums(NamedTuple):
    """For each token, in float64. All but `top` and `best` have gradients."""

    logsum: Any  # `logsumexp` of the logits
    picked: Any  # the target's logit
    total: Any = None  # the logits' sum, under the class weights
    expected: Any = None  # the logits' mean under their own softmax
    top: Any = None
    best: Any = None  # `argmax`
    losses: Any = None
    loss: Any = None  # their sum, for all the tokens


@dataclass
class Sweep:
    """One pass over a head's logits, which are `scale * z` or `cap * tanh(scale * z)` of its product `z`."""

    dtype: torch.dtype  # of the product, as the user sees it
    target: Tensor  # a word for each token, or -1
    scale: float = 1.0
    cap: float | None = None
    class_weights: Tensor | None = None
    count: int = 6  # how many of `tiles.head_sums`' numbers are wanted

    def plain(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """All the logits by torch's operators, which autograd can differentiate any number of times."""
        working = products.working_dtype(self.dtype, hidden.device)
        with torch.autocast(hidden.device.type, enabled=False):
            bias = None if bias is None else bias.to(working)
            logits = functional.linear(hidden.to(working), weight.to(working), bias)
        return self.finished(logits)

    def finished(self, product: Tensor) -> Tensor:
        """The logits, in float32 at least, for some elements of the product."""
        logits = product.to(torch.promote_types(product.dtype, torch.float32))
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.cap is None else self.cap * logits.tanh()

    def forward(
        self, tensors: Sequence[Any], upstream: Sums | None, wanted: Sequence[bool]
    ) -> tuple[Sums, Gradients]:
        """The sums. If the gradients of the first three are known already, the wanted tensors' as well."""
        work = _Work(self, tensors, wanted, keeps_chunk=upstream is not None)
        found = torch.cat([work.summed(rows, upstream) for rows in work.chunks], 1)
        padded: list[Any] = [*found, *[None] * (6 - self.count)]
        top, odds, picked, total, moment, best = padded
        expected = None if moment is None else top + moment / odds
        return Sums(top + odds.log(), picked, total, expected, top, best), work.grads

    def backward(
        self, tensors: Sequence[Any], sums: Sums, upstream: Sums, wanted: Sequence[bool]
    ) -> Gradients:
        """The wanted tensors' gradients, by making the logits again."""
        work = _Work(self, tensors, wanted, keeps_chunk=False, is_backward=True)
        odds, of_logsum, of_moment = (sums.logsum - sums.top).exp(), upstream.logsum, None
        if upstream.expected is not None:
            of_logsum = of_logsum - upstream.expected * (sums.expected - sums.top)
            of_moment = upstream.expected / odds
        known = {"top": sums.top, "of_odds": of_logsum / odds, "of_moment": of_moment}
        known.update(of_target=upstream.picked, of_total=upstream.total)
        for rows in work.chunks:
            hidden, columns = work.hidden_of(rows), work.columns(known, rows)
            for words in work.tiles:
                tile = work.tile(hidden, rows, words)
                fill(_GRADIENT, {**tile, **columns}, (tile["x"],))
                work.add_gradients(tile["x"], hidden, rows, words)
        return work.grads


class _Work:
    """The arrays of one sweep."""

    def __init__(
        self,
        sweep: Sweep,
        tensors: Sequence[Any],
        wanted: Sequence[bool],
        keeps_chunk: bool,
        is_backward: bool = False,
    ) -> None:
        self.sweep, self.keeps_chunk = sweep, keeps_chunk
        self.hidden, self.weight, self.bias = hidden, weight, _ = tensors
        device, tile = hidden.device, _CHUNKING[hidden.device.type].tile
        self.working = products.working_dtype(sweep.dtype, device)
        self.wide = torch.promote_types(sweep.dtype, torch.float32)
        self.tiles = [slice(start, start + tile) for start in range(0, len(weight), tile)]
        size = chunk_tokens(hidden.shape[1], sweep.dtype, device)
        if is_backward:  # it holds one tile at a time, which can be taller in the same memory
            size *= min(len(self.tiles), 4)
        self.chunks = [slice(start, start + size) for start in range(0, len(hidden), size)]
        if len(self.tiles) == 1:
            self.weight = weight.to(self.working)
        dtypes = (
            self.working if len(self.tiles) == 1 else self.wide,
            gradient_dtype(len(self.chunks), sweep.dtype, weight.dtype, device),
            self.wide,
        )
        self.grads: Gradients = [
            products.empty(tensor.shape, dtype, device) if is_wanted else None
            for tensor, dtype, is_wanted in zip(tensors, dtypes, wanted)
        ]
        held_words = len(weight) if keeps_chunk else min(tile, len(weight))
        self.spare = products.empty((min(size, len(hidden)) * held_words,), self.working, device)

    def hidden_of(self, rows: slice) -> Tensor:
        return self.hidden[rows].to(self.working)

    def columns(self, vectors: dict[str, Tensor | None], rows: slice) -> dict[str, Tensor | None]:
        return {name: v if v is None else v[rows, None].to(self.wide) for name, v in vectors.items()}

    def tile(self, hidden: Tensor, rows: slice, words: slice) -> dict[str, Any]:
        """Multiplies, and returns the arguments that all the formulas have."""
        sweep, spare = self.sweep, self.spare[words.start * len(hidden) if self.keeps_chunk else 0 :]
        bias = None if self.bias is None else self.bias[words].to(self.working)
        return {
            "x": products.product(hidden, self.weight[words].to(self.working).t(), bias, spare),
            "target": (sweep.target[rows, None] - words.start).int(),
            "class_weights": None if sweep.class_weights is None else sweep.class_weights[words],
            "scale": sweep.scale,
            "cap": sweep.cap,
        }

    def summed(self, rows: slice, upstream: Sums | None) -> Tensor:
        """A chunk's sums, with one row for each of `tiles.head_sums`' numbers."""
        hidden, count = self.hidden_of(rows), self.sweep.count
        parts = hidden.new_empty((len(self.tiles), count, len(hidden), 1), dtype=self.wide)
        given = {} if upstream is None else {"of_target": upstream.picked, "of_total": upstream.total}
        if upstream is not None and len(self.tiles) == 1:
            tile = self.tile(hidden, rows, self.tiles[0])
            columns = self.columns({**given, "of_logsum": upstream.logsum}, rows)
            fill(_ROW, {**tile, **columns, "count": count}, (tile["x"], *parts[0]))
            self.add_gradients(tile["x"], hidden, rows, self.tiles[0])
            return parts[0, ..., 0].double()
        kept = []
        for words, part in zip(self.tiles, parts):
            tile = self.tile(hidden, rows, words)
            fill(_SUMS, {**tile, "count": count}, part.unbind())
            if upstream is not None:
                kept.append(tile)
        sums = _joined(parts[..., 0].double(), self.tiles[0].stop)
        if upstream is not None:
            known = {"top": sums[0], "of_odds": upstream.logsum[rows] / sums[1], "of_moment": None}
            columns = {**self.columns(given, rows), **self.columns(known, slice(None))}
            for words, tile in zip(self.tiles, kept):
                fill(_GRADIENT, {**tile, **columns}, (tile["x"],))
                self.add_gradients(tile["x"], hidden, rows, words)
        return sums

    def add_gradients(self, tile: Tensor, hidden: Tensor, rows: slice, words: slice) -> None:
        of_hidden, of_weight, of_bias = self.grads
        if of_hidden is not None:
            weight = self.weight[words].to(self.working)
            products.add_product(of_hidden[rows], tile, weight, first=not words.start)
        if of_weight is not None:
            products.add_product(of_weight[words], tile.t(), hidden, first=not rows.start)
        if of_bias is not None:
            sums = tile.sum(0, dtype=of_bias.dtype)
            of_bias[words] = of_bias[words] + sums if rows.start else sums


def _joined(parts: Tensor, tile_words: int) -> Tensor:
    """The sums over all words, from those of each tile."""
    if len(parts) == 1:
        return parts[0]
    top, first_tile = parts[:, 0].max(0)
    lower = parts[:, 0] - top
    odds = parts[:, 1] * lower.exp()
    sums = [top, odds.sum(0), *parts[:, 2:4].sum(0)]
    if parts.shape[1] == 6:
        sums.append((parts[:, 4] * lower.exp() + odds * lower).sum(0))
        sums.append(parts[:, 5].gather(0, first_tile[None])[0] + first_tile * tile_words)
    return torch.stack(sums)


def peak_bytes(
    tokens: int,
    width: int,
    words: int,
    dtype: torch.dtype,
    device: torch.device | str,
    training: bool = True,
    trains_weight: bool = True,
) -> int:
    """The most memory that a fused head's cross-entropy adds, beyond a gradient of `dtype` for its weight."""
    device = torch.device(device)
    working, size = products.working_dtype(dtype, device), chunk_tokens(width, dtype, device)
    held_words = words if training else min(words, _CHUNKING[device.type].tile)
    logits = min(size, tokens) * held_words * working.itemsize
    hidden = tokens * width * (dtype.itemsize + (4 if training else 0))
    if not training:
        return hidden + logits + words * width * dtype.itemsize  # the weight's copy
    summed = gradient_dtype(-(-tokens // size), dtype, dtype, device)
    if not trains_weight or summed == dtype:
        return hidden + logits
    # The wide sum meets the logits first, and the gradient that it is rounded to only once they are gone.
    return hidden + words * width * summed.itemsize + max(logits - words * width * dtype.itemsize, 0)
