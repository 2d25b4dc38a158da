"""Attention on the CPU, by the kernels of `attention_kernel.py`. It saves no scores and no dropout mask.

Whether a call is ours follows from one sequence's shape, and never from the batch's size or autograd's mode,
so training, recomputation and evaluation round alike.
"""

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from stepfuse.backends.llvm.loops import LANES
from stepfuse.backends.llvm.matrices import TILE
from stepfuse.bridge.tensors import private, products
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.nn.fused import PLAIN
from stepfuse.nn.layers.attention_kernel import Record, Variant, compiled
from stepfuse.nn.layers.dropout import draw_seed
from stepfuse.nn.layers.linear import is_ours
from stepfuse.nn.layers.replay import gradients_of

# In a sequence. torch is faster with fewer, and its fused float32 kernel with up to four times as many.
_FEWEST_QUERIES, _FEWEST_SCORES = 24, 1 << 14
_LARGEST_HEAD = 512  # a block of queries must fit on a thread's stack
_ITEMS = {torch.float32: "float", torch.bfloat16: "bfloat", torch.bool: "i8"}


def _bits(number: float) -> int:
    return int(struct.unpack("I", struct.pack("f", number))[0])


def _readable(tensor: Tensor, dtype: torch.dtype, width: int) -> Tensor:
    """The tensor, or a copy, with dense rows of this type that zeros fill to this width."""
    tensor = tensor.resolve_neg().to(dtype)
    if tensor.shape[-1] < width:
        tensor = functional.pad(tensor, (0, width - tensor.shape[-1]))
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


class _Attention(NamedTuple):
    is_causal: bool
    scale: float
    p: float
    seed: int

    def run(self, inputs: Sequence[Tensor], mask: Tensor | None, results: Sequence[Tensor]) -> None:
        """Computes the output. Given its gradient as a fourth input, it computes the other three's.

        A fourth result gets the scores' gradients. It must be zeros in float32, with whole tiles of keys.
        """
        (batch, heads, queries, size), (_, groups, keys, value_size) = inputs[0].shape, inputs[2].shape
        is_paired = inputs[0].dtype is torch.bfloat16 and products.processor().has_pairs
        dtype = torch.bfloat16 if is_paired else torch.float32
        width, all_keys = (-(-count // TILE) * TILE for count in (max(size, value_size), keys))
        tensors = [_readable(tensor, dtype, width) for tensor in inputs]
        if mask is not None:
            kind = torch.bool if mask.dtype is torch.bool else torch.float32
            mask = _readable(mask.expand(*mask.shape[:-1], keys), kind, all_keys)
            mask = mask.expand(batch, heads, queries, -1)
        tensors.insert(3, tensors[0] if mask is None else mask)
        targets = [
            result
            if (result.dtype, result.shape[3], result.stride(3)) == (dtype, width, 1)
            else result.new_empty((*result.shape[:3], width), dtype=dtype)
            for result in results[:3]
        ]
        is_backward, threads = len(results) > 1, TORCH.threads()
        masking = "" if mask is None else _ITEMS[mask.dtype]
        kernel = compiled(Variant(is_backward, _ITEMS[dtype], width, masking, self.p > 0, len(results) > 3))
        share = heads // groups if is_backward or batch * groups >= 4 * threads.limit else 1
        tasks, pitch = batch * heads // share, all_keys + LANES  # so that lines fall in different cache sets
        scratch = products.empty(
            (min(threads.limit, tasks), kernel.lines, pitch), torch.float32, inputs[0].device
        )
        record = Record(
            heads_per_task=share,
            heads=heads,
            heads_per_key=heads // groups,
            queries=queries,
            keys=keys,
            ahead=1 if self.is_causal else keys,
            scratch=scratch.data_ptr(),
            lines=kernel.lines,
            pitch=pitch,
            seed=self.seed,
            threshold=int(self.p * 2**32),
            scale=_bits(self.scale),
            gain=_bits(1 / (1 - self.p)),
        )
        words = list(record)
        for tensor in (*tensors, *targets, *results[3:]):
            words += [tensor.data_ptr(), *tensor.stride()[:3]]
        kernel.code.run(threads, tasks, words)
        for result, target in zip(results, targets):
            if target is not result:
                result.copy_(target[..., : result.shape[3]])

    def plain(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """The same result, by operators that autograd can differentiate any number of times."""
        shape = (*query.shape[:3], key.shape[2])
        key, value = (t.float().repeat_interleave(shape[1] // t.shape[1], 1) for t in (key, value))
        scores = query.float() @ key.mT * self.scale
        if self.is_causal:
            mask = scores.new_ones(shape[2:], dtype=torch.bool).tril()
        if mask is not None:
            scores = scores.where(mask, -math.inf) if mask.dtype is torch.bool else scores + mask
        is_blind = scores.isneginf().all(-1, keepdim=True)
        weights = scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)
        if self.p:
            weights = weights * self._kept(shape) / (1 - self.p)
        return (weights @ value).to(query.dtype)

    def _kept(self, shape: tuple[int, ...]) -> Tensor:
        """The dropout's mask. With equal scores and the identity as values, the output shows it."""
        like: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}
        query, key = (
            torch.zeros(shape[0], count, length, 1, **like) for count, length in (shape[1:3], (1, shape[3]))
        )
        shown, identity = torch.empty(shape, **like), torch.eye(shape[3], **like).expand(shape[0], 1, -1, -1)
        for value, result in zip(identity.split(2 * TILE, -1), shown.split(2 * TILE, -1)):
            self.run((query, key, value), None, (result,))
        return shown > 0


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, how: _Attention, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> Tensor:
        # These are the layouts of torch's results: its fused kernel takes no dropout.
        output = query.new_empty((*query.shape[:3], value.shape[3])) if how.p else torch.empty_like(query)
        how.run((query, key, value), mask, (output,))
        ctx.how = how
        ctx.save_for_backward(query, key, value, mask)
        return output

    @staticmethod
    @private.untraced_once_imported
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, mask = ctx.saved_tensors
        if torch.is_grad_enabled() or not is_ours(grad):  # a second derivative, or a batch of gradients
            with torch.autocast("cpu", enabled=False):
                return None, *gradients_of(ctx.how.plain, (*inputs, mask), grad, ctx.needs_input_grad[1:])
        grads = [torch.empty_like(tensor) for tensor in inputs]
        if not ctx.needs_input_grad[4]:
            ctx.how.run((*inputs, grad), mask, grads)
            return None, *grads, None
        keys = inputs[1].shape[2]
        slopes = grad.new_zeros((*grad.shape[:3], -(-keys // TILE) * TILE), dtype=torch.float32)
        ctx.how.run((*inputs, grad), mask, [*grads, slopes])
        return None, *grads, slopes[..., :keys].sum_to_size(mask.shape).to(mask.dtype)


def _are_usual(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool) -> bool:
    if not is_ours(query, key, value):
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
    if not (type(mask) in PLAIN and private.is_plain(mask) and mask.is_cpu):
        return False
    pairs = zip(reversed(mask.shape), (key.shape[2], length, heads, batch))
    is_typed = mask.dtype in (torch.bool, torch.float32, query.dtype)
    return is_typed and 2 <= mask.ndim <= 4 and all(own in (1, full) for own, full in pairs)


def _pays(query: Tensor, key: Tensor, value: Tensor, dtype: torch.dtype, has_dropout: bool) -> bool:
    """With dropout torch has no fused kernel. Without, its kernel is slow only where its products are."""
    (_, heads, length, size), threads = query.shape, TORCH.threads()
    factor = 4 if dtype is torch.float32 and not has_dropout else 1
    is_large = length >= factor * _FEWEST_QUERIES and heads * length * key.shape[2] >= factor * _FEWEST_SCORES
    can_run = max(size, value.shape[3]) <= _LARGEST_HEAD and bool(threads.openmp or threads.limit == 1)
    is_slow = products.processor().is_zen or products.is_widened(dtype, query.device)
    return is_large and can_run and (has_dropout or is_slow)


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
    """`dropout(softmax(query @ key.mT * scale + mask)) @ value`. What would not pay is left to torch."""
    options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
    by_torch = functools.partial(
        functional.scaled_dot_product_attention, query, key, value, attn_mask, dropout_p, is_causal, **options
    )
    is_valid = 0 <= dropout_p < 1 and not (is_causal and attn_mask is not None)
    if not (is_valid and _are_usual(query, key, value, attn_mask, enable_gqa)):
        return by_torch()
    is_autocast = torch.is_autocast_enabled("cpu")
    dtype = torch.get_autocast_dtype("cpu") if is_autocast else query.dtype
    is_typed = is_autocast or key.dtype == value.dtype == dtype
    if not (is_typed and _pays(query, key, value, dtype, dropout_p > 0)):
        return by_torch()
    # Where torch saves a copy for backward, the caller is free to overwrite the original.
    copy = dropout_p > 0 and torch.is_grad_enabled()
    tensors, mask = [tensor.to(dtype, copy=copy) for tensor in (query, key, value)], attn_mask
    if mask is not None and mask.dtype is torch.bool:
        mask = mask.clone()
    elif mask is not None:
        mask = mask.to(dtype if is_autocast else mask.dtype, copy=copy)
    if not (dropout_p or private.has_fused_attention(*tensors, mask, 0.0, is_causal, **options)):
        return by_torch()
    scale = query.shape[3] ** -0.5 if scale is None else scale
    how = _Attention(is_causal, scale, float(dropout_p), draw_seed() if dropout_p else 0)
    return _Attend.apply(how, *tensors, mask)
