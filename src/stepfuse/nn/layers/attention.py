"""Attention with dropout on the CPU, a block of queries at a time. It saves no scores and no mask.

Scores are float32 whatever the inputs, as in torch's own kernel. A block leaves out the keys that none of its
queries may see, which under a causal mask is over a third of the work.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from stepfuse.bridge.tensors import private, products
from stepfuse.bridge.tensors.pages import TEMPORARY, advise_huge
from stepfuse.lang.formula import Formula
from stepfuse.nn.function import evaluate, fill
from stepfuse.nn.fused import PLAIN
from stepfuse.nn.layers.dropout import draw_seed
from stepfuse.nn.layers.replay import gradients_of
from stepfuse.nn.routing import is_eager
from stepfuse.rules import attention

_FORWARD, _BACKWARD = Formula(attention.attention), Formula(attention.attention_gradient)
_BY_TORCH: Any = functional.scaled_dot_product_attention

_QUERIES = 64  # in a block, for each head
_MOST_SCORES = 1 << 20  # in a block, unless one sequence has more
_FEWEST_SCORES = 1 << 17  # in all; torch is faster with fewer


class _Block(NamedTuple):
    batch: slice
    queries: slice
    keys: int  # how many, from the first
    seed: int


def _packed(tensor: Tensor, groups: int) -> Tensor:
    """(batch, heads, time, size) as float32 matrices. Query heads that share their keys share a matrix."""
    packed = tensor.to(torch.float32, memory_format=torch.contiguous_format)
    return packed.reshape(len(tensor) * groups, -1, tensor.shape[-1])


@dataclass(frozen=True)
class _Attention:
    is_causal: bool
    scale: float
    p: float
    seed: int

    def blocks(self, query: Tensor, key: Tensor, mask: Tensor | None) -> Iterator[list[_Block]]:
        """The blocks of each few sequences."""
        (batch, heads, length, _), keys = query.shape, key.shape[2]
        step = max(1, _MOST_SCORES // (heads * min(length, _QUERIES) * keys))
        for first in range(0, batch, step):
            found = []
            for start in range(0, length, _QUERIES):
                some, queries = slice(first, first + step), slice(start, start + _QUERIES)
                seen = min(keys, length, queries.stop) if self.is_causal else keys
                if mask is not None and mask.dtype is torch.bool:
                    visible = mask.expand(batch, -1, length, keys)[some, :, queries].any((0, 1, 2)).nonzero()
                    # Rounded up, so that padding does not make each batch a new shape.
                    seen = min(keys, (int(visible[-1]) // _QUERIES + 1) * _QUERIES if len(visible) else 1)
                found.append(_Block(some, queries, seen, self.seed + first * length + start))
            yield found

    def scores(self, block: _Block, queries: Tensor, keys: Tensor, mask: Tensor | None, shape: Any) -> Tensor:
        """The block's masked scores, from packed queries and keys."""
        scores = torch.bmm(queries * self.scale, keys[:, : block.keys].mT)
        start = block.queries.start
        by_head = scores.view(-1, shape[1], min(_QUERIES, shape[2] - start), block.keys)
        if self.is_causal and start < block.keys:
            late = by_head[..., start:]
            late += scores.new_full(late.shape[2:], -math.inf).triu_(1)
        elif mask is not None:
            part = mask.expand(shape[0], -1, shape[2], keys.shape[1])[
                block.batch, :, block.queries, : block.keys
            ]
            by_head += torch.where(part, 0.0, -math.inf) if part.dtype is torch.bool else part
        return scores

    def plain(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """The same result, by operators that autograd can differentiate any number of times."""
        groups, stacks = key.shape[1], []
        for blocks in self.blocks(query, key, mask):
            keys, values, parts = (
                _packed(key[blocks[0].batch], groups),
                _packed(value[blocks[0].batch], groups),
                [],
            )
            for block in blocks:
                own = query[block.batch, :, block.queries]
                scores = self.scores(block, _packed(own, groups), keys, mask, query.shape)
                weights, _, scale = evaluate(_FORWARD, {"x": scores, "p": self.p, "seed": block.seed})
                parts.append((torch.bmm(weights, values[:, : block.keys]) * scale).view(*own.shape[:3], -1))
            stacks.append(torch.cat(parts, 2))
        return torch.cat(stacks).to(query.dtype)


def _new(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """A (batch, heads, time, size) tensor, whose heads and time lie in memory as those of `like` do."""
    if like.stride(1) >= like.stride(2):
        return products.empty(shape, like.dtype, like.device)
    _, heads, length, size = shape
    strides = (length * heads * size, size, heads * size, 1)
    return advise_huge(like.new_empty_strided(shape, strides), TEMPORARY)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, how: _Attention, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> Tensor:
        output, groups = _new((*query.shape[:3], value.shape[3]), query), key.shape[1]
        statistics = query.new_empty((2, *query.shape[:3], 1), dtype=torch.float32)
        with torch.autocast("cpu", enabled=False):
            for blocks in how.blocks(query, key, mask):
                keys, values = _packed(key[blocks[0].batch], groups), _packed(value[blocks[0].batch], groups)
                for block in blocks:
                    own = block.batch, slice(None), block.queries
                    scores = how.scores(block, _packed(query[own], groups), keys, mask, query.shape)
                    rows = scores.new_empty((2, *scores.shape[:2], 1))
                    fill(_FORWARD, {"x": scores, "p": how.p, "seed": block.seed}, (scores, *rows))
                    target = output[own]
                    target.copy_(torch.bmm(scores, values[:, : block.keys]).mul_(rows[1]).view(target.shape))
                    statistics[(slice(None), *own)] = rows.view(2, *target.shape[:3], 1)
        ctx.how = how
        ctx.save_for_backward(query, key, value, mask, output, statistics)
        return output

    @staticmethod
    @private.untraced_once_imported
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        how, (query, key, value, mask, output, statistics) = ctx.how, ctx.saved_tensors
        with torch.autocast("cpu", enabled=False):
            if torch.is_grad_enabled() or not is_eager(grad):
                return None, *gradients_of(
                    how.plain, (query, key, value, mask), grad, ctx.needs_input_grad[1:]
                )
            grads, groups = [_new(tensor.shape, tensor) for tensor in (query, key, value)], key.shape[1]
            for blocks in how.blocks(query, key, mask):
                batch = blocks[0].batch
                keys, values = _packed(key[batch], groups), _packed(value[batch], groups)
                for_keys, for_values = torch.zeros_like(keys), torch.zeros_like(values)
                for block in blocks:
                    own, seen = (batch, slice(None), block.queries), block.keys
                    queries, upstream = _packed(query[own], groups), _packed(grad[own], groups)
                    scores = how.scores(block, queries, keys, mask, query.shape)
                    slopes = torch.bmm(upstream, values[:, :seen].mT)
                    top, scale = (_packed(rows[own], groups) for rows in statistics)
                    level = (upstream * _packed(output[own], groups)).sum(-1, keepdim=True)
                    given = {"x": scores, "upstream": slopes, "top": top, "scale": scale, "level": level}
                    fill(_BACKWARD, {**given, "p": how.p, "seed": block.seed}, (scores, slopes))
                    for_values[:, :seen] += torch.bmm(scores.mT, upstream)
                    for_keys[:, :seen].add_(torch.bmm(slopes.mT, queries), alpha=how.scale)
                    target = grads[0][own]
                    target.copy_(torch.bmm(slopes, keys[:, :seen]).mul_(how.scale).view(target.shape))
                for target, found in zip(grads[1:], (for_keys, for_values)):
                    target[batch] = found.view(target[batch].shape)
        return None, *grads, None


def _are_usual(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool) -> bool:
    if not (is_eager(query, key, value) and query.is_cpu) or private.has_forward_mode():
        return False
    if any(t.ndim != 4 or not t.numel() or t.dtype is torch.float64 for t in (query, key, value)):
        return False
    (batch, heads, length, size), groups = query.shape, key.shape[1]
    if key.shape != (batch, groups, value.shape[2], size) or value.shape[:2] != (batch, groups):
        return False
    if groups != heads and not (enable_gqa and heads % groups == 0):
        return False
    if mask is None:
        return True
    if not (type(mask) in PLAIN and private.is_plain(mask) and mask.is_cpu) or mask.requires_grad:
        return False
    pairs = zip(reversed(mask.shape), (key.shape[2], length, heads, batch))
    is_typed = mask.dtype in (torch.bool, torch.float32, query.dtype)
    return is_typed and 2 <= mask.ndim <= 4 and all(own in (1, full) for own, full in pairs)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`dropout(softmax(query @ key.mT * scale + mask)) @ value`."""
    tensors, options = [query, key, value], {"scale": scale, "enable_gqa": enable_gqa}
    dtype = None
    if _are_usual(query, key, value, attn_mask, enable_gqa) and not (is_causal and attn_mask is not None):
        if torch.is_autocast_enabled("cpu"):
            dtype = torch.get_autocast_dtype("cpu")
        elif query.dtype == key.dtype == value.dtype:
            dtype = query.dtype
    if dtype and 0 < dropout_p < 1 and math.prod(query.shape[:3]) * key.shape[2] >= _FEWEST_SCORES:
        scale = query.shape[3] ** -0.5 if scale is None else scale
        how = _Attention(is_causal, scale, float(dropout_p), draw_seed())
        return _Attend.apply(how, *[tensor.to(dtype) for tensor in tensors], attn_mask)
    if dtype in (torch.bfloat16, torch.float16) and not products.processor().has_tiles:
        # Without dropout torch has a fused kernel, whose 16-bit form is the slower one.
        mask = attn_mask if attn_mask is None or attn_mask.dtype is torch.bool else attn_mask.float()
        with torch.autocast("cpu", enabled=False):
            wide = [tensor.float() for tensor in tensors]
            return _BY_TORCH(*wide, mask, dropout_p, is_causal, **options).to(dtype)
    return _BY_TORCH(*tensors, attn_mask, dropout_p, is_causal, **options)
