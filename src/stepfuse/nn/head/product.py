"""Logits that are not computed, with the sums over their words, which are computed once and shared."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from stepfuse.bridge.tensors import products
from stepfuse.nn.head import node
from stepfuse.nn.head.node import Shares, Swept
from stepfuse.nn.head.source import Source
from stepfuse.nn.head.sweep import Sums, Sweep

_FEWEST_SKIPPED = 1 / 32  # of the tokens. A later reduction that reads them needs a second weight gradient.


@dataclass(eq=False)
class Product:
    """`scale * z`, or `cap * tanh(scale * z)`, for `z = hidden @ weight[words].T + bias`.

    Methods take `rows`, a vector of distinct indices of tokens, and answer for those, in float64.
    """

    hidden: Tensor  # a matrix
    weight: Tensor
    bias: Tensor | None  # for the chosen words alone
    dtype: torch.dtype
    source: Source | None = None  # None if nothing but one loss will be asked for
    scale: float = 1.0
    cap: float | None = None
    words: slice | None = None
    _sums: Sums | None = field(default=None, init=False)
    _skipped: Tensor | None = field(default=None, init=False)  # a mask of the tokens that `_sums` lacks
    _untargeted: Sweep | None = field(default=None, init=False)  # whose backward can still take targets
    _scaled: dict[tuple[float, float | None], Product] = field(default_factory=dict, init=False)

    def but(self, **changes: Any) -> Product:
        return dataclasses.replace(self, **changes)

    def scaled(self, scale: float, cap: float | None) -> Product:
        """The same object each time, so that two reductions of `logits / temperature` share their sums."""
        if (scale, cap) == (self.scale, self.cap):
            return self
        return self._scaled.setdefault((scale, cap), self.but(scale=scale, cap=cap))

    def times(self, factor: float) -> Product:
        if self.cap is None:
            return self.scaled(self.scale * factor, None)
        return self.scaled(self.scale, self.cap * factor)

    @property
    def is_swept(self) -> bool:
        return self._sums is not None

    def _weight(self) -> Tensor:
        if self.source is not None:
            self.source.check()
        return self.weight if self.words is None else self.weight[self.words]

    def _sweep(self, target: Tensor | None = None) -> Sweep:
        if target is None:
            target = self.hidden.new_full((len(self.hidden),), -1, dtype=torch.int64)
        return Sweep(self.dtype, target, self.scale, self.cap)

    def spread(self, rows: Tensor | None, values: Tensor, others: int = 0) -> Tensor:
        """A vector for all the tokens, from one for some."""
        return (
            values
            if rows is None
            else values.new_full((len(self.hidden),), others).index_copy(0, rows, values)
        )

    def _run(
        self, sweep: Sweep, places: Tensor | None, shares: Shares | None, is_summed: bool = False
    ) -> Swept:
        """Sweeps some tokens, or all. The others get zeros."""
        hidden, habit = self.hidden, None if self.source is None else self.source.status
        if places is not None:
            hidden, sweep.target = hidden.index_select(0, places), sweep.target[places]
            shares = shares and shares.changed(lambda vector: vector[places])
        loss, *vectors = _flat(node.run(sweep, (hidden, self._weight(), self.bias), shares, is_summed, habit))
        losses, *sums = (None if vector is None else self.spread(places, vector) for vector in vectors)
        return Swept(loss, losses, Sums(*sums))

    def _first_run(self, sweep: Sweep, shares: Shares | None, is_summed: bool = False) -> Swept:
        """Sweeps with targets. A CPU skips the tokens that have none; a GPU would wait to count them."""
        places, skipped = None, sweep.target < 0
        fewest = 0 if self.source is None else _FEWEST_SKIPPED * len(skipped)
        if skipped.is_cpu and fewest < skipped.sum() < len(skipped):
            places = (~skipped).nonzero()[:, 0]
        swept = self._run(sweep, places, shares, is_summed)
        self._sums, self._skipped = swept.sums, None if places is None else skipped
        return swept

    def sums(self, rows: Tensor) -> Sums:
        """The sums of all the tokens, which are right at least for these."""
        if self._sums is None:
            sweep = self._sweep()
            self._sums, self._untargeted = self._run(sweep, None, None).sums, sweep
        elif self._skipped is not None and self._skipped[rows].any():
            rest = self._run(self._sweep(), self._skipped.nonzero()[:, 0], None).sums
            self._sums, self._skipped = Sums(*map(torch.add, self._sums, rest)), None
        return self._sums

    def values(self, rows: Tensor) -> Tensor:
        """All the logits of some tokens."""
        return self._sweep().plain(self.hidden.index_select(0, rows), self._weight(), self.bias)

    def elements(self, rows: Tensor, words: Tensor) -> Tensor:
        """One logit for each pair of a token and a word, by a dot product that rounds as a sweep does."""
        working = products.working_dtype(self.dtype, rows.device)
        wide = torch.promote_types(working, torch.float32)
        hidden, weight = self.hidden.index_select(0, rows), self._weight().index_select(0, words)
        found = (hidden.to(working).to(wide) * weight.to(working).to(wide)).sum(1)
        if self.bias is not None:
            found = found + self.bias.index_select(0, words).to(working)
        return self._sweep().finished(found + (found.to(working) - found).detach()).double()

    def picked(self, rows: Tensor, words: Tensor) -> Tensor:
        """One word's logit for each token. Its gradient joins that of the sums, where that has room."""
        if self._sums is None:
            return self._first_run(self._sweep(self.spread(rows, words, -1)), None).sums.picked[rows]
        if self._untargeted is None:
            return self.elements(rows, words)
        self._untargeted.target, self._untargeted = self.spread(rows, words, -1), None
        with torch.no_grad():
            values = self.elements(rows, words)
        return self._sums.picked[rows] + values  # which is zero, with a gradient

    def log_probabilities(self, rows: Tensor, words: Tensor) -> Tensor:
        if self._sums is not None:
            return self.picked(rows, words) - self.sums(rows).logsum[rows]
        ones = self.spread(rows, torch.ones_like(rows, dtype=torch.float64))
        return -self._first_run(self._sweep(self.spread(rows, words, -1)), Shares(ones, ones)).losses[rows]

    def cross_entropy(
        self,
        rows: Tensor | None,
        target: Tensor,
        weight: Tensor | None,
        ignore_index: int,
        reduction: str,
        label_smoothing: float,
        is_trained: bool = True,
    ) -> Tensor:
        """torch's function, of checked arguments. Without a source, `rows` is None, for all the tokens."""
        words = len(range(len(self.weight))[self.words or slice(None)])
        target, shares, term = node.read_labels(
            target, words, weight, ignore_index, reduction, label_smoothing
        )
        weighs_total = weight is not None and label_smoothing > 0
        if rows is not None and self._sums is not None and not weighs_total:
            picked, sums = (
                self.picked(rows, target.clamp(min=0)),
                self.sums(rows[target >= 0] if rows.is_cpu else rows),
            )
            losses = shares.losses(Sums(sums.logsum[rows], picked, sums.total[rows]))
            return losses if reduction == "none" else losses.sum() + term
        sweep = self._sweep(self.spread(rows, target, -1))
        if self.source is None:
            sweep.count = 4 if label_smoothing else 3
        if weight is not None and weighs_total:
            sweep.class_weights = weight.to(torch.promote_types(self.dtype, torch.float32), copy=True)
        # Gradients that are taken early wait for backward. A loss that is taken in pieces would hold many.
        is_summed = reduction != "none" and is_trained and not (self.source and self.source.has_loss)
        owner = self.but() if weighs_total else self  # since nobody else could use its `total`
        swept = owner._first_run(sweep, shares.changed(lambda vector: self.spread(rows, vector)), is_summed)
        if reduction != "none":
            return swept.loss + term
        return swept.losses if rows is None else swept.losses[rows]


def _flat(swept: Swept) -> tuple[Any, ...]:
    return swept.loss, swept.losses, *swept.sums
