"""A loss head's arithmetic: the losses and gradients of a few hundred tokens at a time.

A chunk of tokens has its logits made a tile of words at a time, and each tile is summed while it is in cache.
The tiles then become their own gradients, and go into the other two products. So there are three products in
all, as in the plain layer, and the memory does not grow with the tokens.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from stepfuse import backends
from stepfuse.bridge.tensors import products
from stepfuse.lang.formula import Formula
from stepfuse.nn.function import fill
from stepfuse.nn.layers.labels import Labels
from stepfuse.rules import tiles

_SUMS, _GRADIENT = Formula(tiles.head_sums), Formula(tiles.head_gradient)

_TILE = 4096  # words
_FEWEST_TOKENS = 128
_COLUMN_BYTES = {"cpu": 1024, "cuda": 4096}  # for each word, in a chunk's logits

Gradients = list[Tensor | None]  # of the input, the weight and the bias


@dataclass(frozen=True)
class Head:
    """How tokens that all count become losses. The logits are `scale * z`, or `cap * tanh(scale * z)`."""

    labels: Labels
    dtype: torch.dtype  # of the products, as the user sees them
    scale: float = 1.0
    cap: float | None = None

    def plain(self, input: Tensor, weight: Tensor, bias: Tensor | None, rows: slice = slice(None)) -> Tensor:
        """Some tokens' losses by torch's operators, which autograd can differentiate any number of times."""
        working, labels = products.working_dtype(self.dtype, input.device), self.labels
        with torch.autocast(input.device.type, enabled=False):
            bias = None if bias is None else bias.to(working)
            logits = functional.linear(input.to(working), weight.to(working), bias)
            logits = logits if self.scale == 1 else logits * self.scale
            logits = logits if self.cap is None else self.cap * logits.tanh()
            logarithms = functional.log_softmax(logits, -1, dtype=labels.hit.dtype)
            losses = -(labels.hit[rows] * logarithms.gather(1, labels.target[rows].long()))[:, 0]
            return losses if labels.smoothing is None else losses - logarithms @ labels.smoothing

    def run(
        self, tensors: Sequence[Tensor | None], upstream: Tensor, wanted: Sequence[bool]
    ) -> tuple[Tensor, Gradients]:
        """Each token's loss, and the wanted gradients of `(losses * upstream).sum()`, perhaps widened."""
        input, weight, bias = tensors
        assert input is not None and weight is not None
        working, wide, device = products.working_dtype(self.dtype, input.device), upstream.dtype, input.device
        # More tokens than features would make a chunk's logits larger than the weight.
        size = min(_COLUMN_BYTES[device.type] // working.itemsize, max(_FEWEST_TOKENS, input.shape[1]))
        # Two chunks round a 16-bit sum twice, as their two products would be. More need a wider one.
        is_short = len(input) <= 2 * size and weight.dtype == working
        # One chunk has nothing to add up, so bfloat16 is rounded once as it is written.
        is_whole = len(input) <= size and weight.dtype is torch.bfloat16
        grads: Gradients = [
            products.empty(tensor.shape, dtype, device) if flag and tensor is not None else None
            for tensor, dtype, flag in zip(
                tensors, (wide, weight.dtype if is_short or is_whole else wide, wide), wanted
            )
        ]
        losses = upstream.new_empty(len(input), dtype=torch.float64)
        chunks = [slice(start, start + size) for start in range(0, len(input), size)]
        if input.is_cpu or backends.forced():
            spare = products.empty((min(size, len(input)) * len(weight),), working, device)
            for rows in chunks:
                losses[rows] = self._by_tiles(
                    input[rows].to(working), weight, bias, rows, upstream, grads, spare
                )
        else:
            weight = weight.to(working)
            for rows in chunks:
                losses[rows] = self._by_torch([input[rows], weight, bias], rows, upstream, grads)
        return losses.to(wide), grads

    def _by_torch(self, tensors: Gradients, rows: slice, upstream: Tensor, grads: Gradients) -> Tensor:
        leaves = [
            t if t is None else t.detach().requires_grad_(g is not None) for t, g in zip(tensors, grads)
        ]
        # Whoever packs the model's saved tensors must not be handed these.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t):
            losses = self.plain(*leaves, rows=rows)  # type: ignore[arg-type, misc]
        if losses.requires_grad:
            losses.backward(upstream[rows])
        for leaf, total in zip(leaves, grads):
            if leaf is None or total is None or leaf.grad is None:
                continue
            if total is grads[0]:
                total[rows] = leaf.grad
            else:
                total.add_(leaf.grad) if rows.start else total.copy_(leaf.grad)
        return losses.detach()

    def _by_tiles(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: slice,
        upstream: Tensor,
        grads: Gradients,
        spare: Tensor,
    ) -> Tensor:
        labels, working = self.labels, input.dtype
        # Copies, since a view at each offset would need kernel plans of its own.
        target, hit, smoothing = labels.target[rows].clone(), labels.hit[rows].clone(), labels.smoothing
        columns = torch.arange(len(weight), dtype=hit.dtype, device=input.device)
        spans = [slice(start, start + _TILE) for start in range(0, len(weight), _TILE)]
        tops, totals, shares = input.new_empty((3, len(spans), len(input), 1), dtype=torch.float64)
        found = []
        for index, span in enumerate(spans):
            offsets = None if bias is None else bias[span].to(working)
            tile = products.product(
                input, weight[span].to(working).t(), offsets, spare[span.start * len(input) :]
            )
            values = {"x": tile, "column": columns[span], "target": target, "hit": hit}
            others = {"smoothing": None if smoothing is None else smoothing[span], "scale": self.scale}
            found.append({**values, **others, "cap": self.cap})
            fill(_SUMS, found[-1], (tops[index], totals[index], shares[index]))

        top = tops.amax(0)
        total = (totals * (tops - top).exp()).sum(0)
        mass = hit.double() if smoothing is None else hit + smoothing.sum(dtype=torch.float64).reshape(1)
        losses = (mass * top - shares.sum(0) + mass * total.log())[:, 0]
        if all(grad is None for grad in grads):
            return losses

        known = {
            "top": top.to(hit.dtype),
            "slope": (mass / total).to(hit.dtype),
            "upstream": upstream[rows, None].clone(),
        }
        for_input, for_weight, for_bias = grads
        for span, given in zip(spans, found):
            tile = given["x"]  # type: ignore[assignment]
            fill(_GRADIENT, {**given, **known}, (tile,))
            if for_input is not None:
                products.add_product(for_input[rows], tile, weight[span].to(working), first=not span.start)
            if for_weight is not None:
                products.add_product(for_weight[span], tile.t(), input, first=not rows.start)
            if for_bias is not None:
                sums = tile.sum(0, dtype=for_bias.dtype)
                for_bias[span] = for_bias[span] + sums if rows.start else sums
        return losses
