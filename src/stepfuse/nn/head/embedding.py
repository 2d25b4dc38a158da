"""An embedding whose gradient joins that of a tied head, in place of filling a second table with zeros."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stepfuse.bridge.tensors import private, products
from stepfuse.nn.fused import PLAIN
from stepfuse.nn.routing import is_eager

_SMALLEST = 1 << 18  # elements in the table

# The autograd nodes of lookups. Each keeps its weight alive, and so can know it by its `id`.
_lookups: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _stream(tensor: Tensor) -> object:
    return torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None


def hand_over(weight_id: int, grad: Tensor) -> bool:
    """Gives a new gradient to a lookup that this backward pass has yet to reach, if there is one.

    The lookup adds its rows to it, and returns the sum to autograd in the ordinary way.
    """
    current = private.backward_pass()
    for node in [reference() for reference in _lookups.valuerefs()]:
        if node is None or node.weight_id != weight_id or current in node.totals:
            continue
        if current >= 0 and private.will_run(node) and node.stream == _stream(grad):
            node.totals[current] = grad
            return True
    return False


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, input: Tensor, padding_idx: int | None) -> Tensor:
        ctx.save_for_backward(input)
        ctx.weight_id, ctx.shape, ctx.padding_idx = id(weight), weight.shape, padding_idx
        ctx.stream = _stream(weight)  # on which its backward will run
        ctx.totals = {}  # for each backward pass, what was handed over, or None once this node has run
        _lookups[id(ctx)] = ctx
        return functional.embedding(input, weight, padding_idx)

    @staticmethod
    @private.untraced_once_imported
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        shape, current = ctx.shape, private.backward_pass()
        total, ctx.totals[current] = ctx.totals.get(current), None
        indices, rows = ctx.saved_tensors[0].reshape(-1).long(), grad.reshape(-1, shape[1])
        if ctx.padding_idx is not None:
            rows = rows.masked_fill((indices == ctx.padding_idx % shape[0])[:, None], 0)
        if torch.is_grad_enabled() or not is_eager(grad):
            return (rows.new_zeros(shape) if total is None else total).index_add(0, indices, rows), None, None
        if total is None:
            total = products.empty(shape, grad.dtype, grad.device).zero_()
        # Repeated words are summed in float32 at least, and rounded once. Each has one place among the
        # tokens, which unlike `unique` needs no wait for a GPU.
        places = torch.searchsorted(indices.sort().values, indices.contiguous())
        rows = rows.to(torch.promote_types(grad.dtype, torch.float32))
        sums = torch.ops.aten.embedding_dense_backward(rows, places, len(rows), -1, False)
        sums = sums.index_select(0, places).add_(total.index_select(0, indices))
        return total.index_copy_(0, indices, sums.to(total.dtype)), None, None


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """`weight[input]`."""
    if (
        (max_norm, scale_grad_by_freq, sparse) == (None, False, False)
        and is_eager(weight)
        and type(input) in PLAIN
        and private.is_plain(input)
        and not private.has_forward_mode()
        and input.numel()
        and weight.is_leaf
        and weight.requires_grad
        and weight.ndim == 2
        and weight.numel() >= _SMALLEST
    ):
        return _Embedding.apply(weight, input, padding_idx)
    return functional.embedding(input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
