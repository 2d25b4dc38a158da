"""Logits that are not computed, with the sums over their words, which are computed once and shared."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from stepfuse.bridge.tensors import products
from stepfuse.nn.head import node
from stepfuse.nn.head.node import Shares
from stepfuse.nn.head.source import Source
from stepfuse.nn.head.sweep import Sums, Sweep

_FEWEST_SKIPPED = 1 / 32  # of the tokens. A later reduction that reads them needs a second weight gradient.


def _taken(vectors: Any, rows: Tensor) -> Any:
    return type(vectors)(*(None if vector is None else vector.index_select(0, rows) for vector in vectors))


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
    _variants: dict[str, Product] = field(default_factory=dict, init=False)

    def _variant(self, **changes: Any) -> Product:
        """The same object each time, so that two reductions of `logits / temperature` share their sums."""
        key = repr({name: value for name, value in changes.items() if name != "bias"})
        return self._variants.setdefault(key, replace(self, **changes))

    def times(self, number: float) -> Product:
        if number == 1:
            return self
        return (
            self._variant(scale=self.scale * number)
            if self.cap is None
            else self._variant(cap=self.cap * number)
        )

    def capped(self) -> Product:
        return self._variant(cap=1.0)

    def of_words(self, words: slice) -> Product:
        return self._variant(words=words, bias=None if self.bias is None else self.bias[words])

    def of_tokens(self, index: Tensor) -> Product:
        return replace(self, hidden=self.hidden.index_select(0, index))

    def with_factor(self, factor: Tensor) -> Product:
        factor = factor.reshape(()).clone()
        return replace(
            self, hidden=self.hidden * factor, bias=None if self.bias is None else self.bias * factor
        )

    def with_bias(self, bias: Tensor) -> Product:
        return replace(self, bias=bias / self.scale + (0 if self.bias is None else self.bias))

    @property
    def is_swept(self) -> bool:
        return self._sums is not None

    def _weight(self) -> Tensor:
        if self.source is not None:
            self.source.check()
        return self.weight if self.words is None else self.weight[self.words]

    def _spread(self, rows: Tensor, values: Tensor, others: int = 0) -> Tensor:
        """A vector for all the tokens, from one for some."""
        return values.new_full((len(self.hidden),), others).index_copy(0, rows, values)

    def _sweep(self, rows: Tensor, words: Tensor) -> Sweep:
        return Sweep(self.dtype, self._spread(rows, words, -1), self.scale, self.cap)

    def _run(self, sweep: Sweep, places: Tensor | None, shares: Any = None, is_summed: bool = False) -> Sums:
        """Sweeps some tokens, or all. The others get zeros."""
        hidden, status = self.hidden, None if self.source is None else self.source.status
        if places is not None:
            hidden, sweep.target = hidden.index_select(0, places), sweep.target[places]
            shares = shares and _taken(shares, places)
        sums = node.run(sweep, (hidden, self._weight(), self.bias), shares, is_summed, status)
        if places is None:
            return sums
        return Sums(*(v if v is None or v is sums.loss else self._spread(places, v) for v in sums))

    def _first_run(self, sweep: Sweep, shares: Shares | None = None, is_summed: bool = False) -> Sums:
        """Sweeps with targets. A CPU skips the tokens that have none; a GPU would wait to count them."""
        places, skipped = None, sweep.target < 0
        fewest = 0 if self.source is None else _FEWEST_SKIPPED * len(skipped)
        if skipped.is_cpu and fewest < skipped.sum() < len(skipped):
            places, self._skipped = (~skipped).nonzero()[:, 0], skipped
        sums = self._run(sweep, places, shares, is_summed)
        self._sums = sums._replace(losses=None, loss=None)
        return sums

    def sums(self, rows: Tensor, is_needed: Tensor | bool = True) -> Sums:
        """The sums of these tokens. Those of one that is not needed may be zero."""
        if self._sums is None:
            self._untargeted = self._sweep(rows[:0], rows[:0])
            self._sums = self._run(self._untargeted, None)
        elif self._skipped is not None and (self._skipped[rows] & is_needed).any():
            rest = self._run(self._sweep(rows[:0], rows[:0]), self._skipped.nonzero()[:, 0])
            self._sums, self._skipped = Sums(*map(node.added, self._sums, rest)), None
        return _taken(self._sums, rows)

    def _elements(self, rows: Tensor, words: Tensor) -> Tensor:
        """One logit for each pair of a token and a word, by a dot product that rounds as a sweep does."""
        working = products.working_dtype(self.dtype, rows.device)
        wide = torch.promote_types(working, torch.float32)
        hidden, weight = self.hidden.index_select(0, rows), self._weight().index_select(0, words)
        found = (hidden.to(working).to(wide) * weight.to(working).to(wide)).sum(1)
        if self.bias is not None:
            found = found + self.bias.index_select(0, words).to(working)
        return self._sweep(rows, words).finished(found + (found.to(working) - found).detach()).double()

    def picked(self, rows: Tensor, words: Tensor) -> Tensor:
        """One word's logit for each token. Its gradient joins that of the sums, where that has room."""
        if self._sums is None:
            return self._first_run(self._sweep(rows, words)).picked.index_select(0, rows)
        if self._untargeted is None:
            return self._elements(rows, words)
        self._untargeted.target, self._untargeted = self._spread(rows, words, -1), None
        with torch.no_grad():
            values = self._elements(rows, words)
        return self._sums.picked.index_select(0, rows) + values  # which is zero, with a gradient

    def log_probabilities(self, rows: Tensor, words: Tensor) -> Tensor:
        if self._sums is not None:
            return self.picked(rows, words) - self.sums(rows).logsum
        ones = self._spread(rows, torch.ones_like(rows, dtype=torch.float64))
        return -self._first_run(self._sweep(rows, words), Shares(ones, ones)).losses.index_select(0, rows)

    def cross_entropy(
        self,
        rows: Tensor,
        target: Tensor,
        weight: Tensor | None,
        ignore_index: int,
        reduction: str,
        label_smoothing: float,
        is_trained: bool = True,
    ) -> Tensor:
        """torch's function, of checked arguments."""
        words = len(range(len(self.weight))[self.words or slice(None)])
        target, shares, term = node.read_labels(
            target, words, weight, ignore_index, reduction, label_smoothing
        )
        weighs_total = weight is not None and label_smoothing > 0
        if self._sums is not None and not weighs_total:
            picked = self.picked(rows, target.clamp(min=0))
            losses = shares.losses(self.sums(rows, target >= 0)._replace(picked=picked))
            return losses if reduction == "none" else losses.sum() + term
        sweep = self._sweep(rows, target)
        if self.source is None:
            sweep.count = 4 if label_smoothing else 3
        if weight is not None and weighs_total:
            sweep.class_weights = weight.to(torch.promote_types(self.dtype, torch.float32), copy=True)
        # Gradients that are taken early wait for backward. A loss that is taken in pieces would hold many.
        is_summed = reduction != "none" and is_trained and not (self.source and self.source.has_loss)
        owner = replace(self) if weighs_total else self  # since nobody else could use its `total`
        shares = Shares(*(None if share is None else self._spread(rows, share) for share in shares))  # type: ignore[arg-type]
        sums = owner._first_run(sweep, shares, is_summed)
        return sums.losses.index_select(0, rows) if reduction == "none" else sums.loss + term
