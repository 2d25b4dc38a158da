"""Handlers for the calls that reduce a form along its words, and so give an ordinary tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from stepfuse.nn.head.forms import LOG_SOFTMAX, Call, Form, handles, index_parts, sliced
from stepfuse.nn.layers import labels
from stepfuse.nn.layers.cross_entropy import loss_dtype


def _shaped(form: Form, values: Tensor, keepdim: bool) -> Tensor:
    return values.view(form.rows.shape if keepdim else form.rows.squeeze(form.axis).shape)


def _summed(call: Call, form: Form, dim: Any, keepdim: bool, is_mean: bool) -> Tensor | None:
    dims = list(range(form.like.ndim)) if dim is None else [dim] if type(dim) is int else list(dim)
    if not any(map(form.is_words, dims)) or not (dtype := call.dtype).is_floating_point:
        return None
    rows, count = form.rows.flatten(), form.like.shape[form.axis]
    sums = form.product.sums(rows)
    logsum = sums.logsum[rows]
    if form.power is None:
        values = count * form.line.at(sums.total[rows] / count, logsum, rows)
    else:  # the line's mean under the softmax, times the sum of the powers
        values = form.line.at(sums.expected[rows], logsum, rows) * form.power.at(logsum, logsum, rows).exp()
    values = values.view(form.rows.shape)
    return (values.mean(dims, keepdim) / count if is_mean else values.sum(dims, keepdim)).to(dtype)


@handles("sum")
def _sum(
    call: Call, form: Form, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor | None:
    return _summed(call, form, dim, keepdim, is_mean=False)


@handles("mean")
def _mean(
    call: Call, form: Form, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor | None:
    return _summed(call, form, dim, keepdim, is_mean=True)


@handles("logsumexp")
def _logsumexp(call: Call, form: Form, dim: Any, keepdim: bool = False) -> Tensor | None:
    unit, rows = form.with_unit_slope(), form.rows.flatten()
    if unit is None or not form.is_words(dim):
        return None
    logsum = unit.product.sums(rows).logsum[rows]
    return _shaped(form, unit.line.at(logsum, logsum, rows), keepdim).to(call.dtype)


@handles("argmax")
def _argmax(call: Call, form: Form, dim: Any = None, keepdim: bool = False) -> Tensor | None:
    is_rising = form.line.slope > 0 if form.power is None else form.line.is_number and form.line.offset > 0
    if not (is_rising and form.is_words(dim)):
        return None
    rows = form.rows.flatten()
    return _shaped(form, form.product.sums(rows).best[rows].long(), keepdim)


@handles("max")
def _max(call: Call, form: Form, dim: Any = None, keepdim: bool = False) -> Any:
    best, rows = _argmax(call, form, dim, keepdim), form.rows.flatten()
    if best is None:
        return None
    sums = form.product.sums(rows)
    top = sums.top[rows]
    if sums.logsum.requires_grad and not call.is_detached:
        again = form.product.elements(rows, best.flatten())
        top = top + (again - again.detach())
    return torch.return_types.max(
        (form.at(top, sums.logsum[rows], rows).view(best.shape).to(form.like.dtype), best)
    )


@handles("amax")
def _amax(call: Call, form: Form, dim: Any = None, keepdim: bool = False) -> Tensor | None:
    found = _max(call, form, dim, keepdim)
    return found and found.values


def _picked(form: Form, rows: Tensor, words: Tensor, is_distinct: bool) -> Tensor | None:
    """The values for pairs of a token and a word, in tensors of one shape."""
    shape, product, tokens = rows.shape, form.product, len(form.product.hidden)
    rows, words = rows.flatten(), words.flatten()
    if len(rows) <= tokens and (chosen := form.of_tokens(rows, is_distinct)) is not None:
        rows, product = chosen.rows, chosen.product
        if form.power is None and form.line.logsum == -form.line.slope:
            values = form.line._replace(logsum=0.0).at(product.log_probabilities(rows, words), None, rows)
            return values.view(shape).to(form.like.dtype)
        logits = product.picked(rows, words)
    elif 4 * len(rows) * product.hidden.shape[1] <= form.like.numel():  # several words for each token
        logits = product.elements(rows, words)
    else:
        return None
    logsum = product.sums(rows).logsum[rows] if form.needs_logsum else None
    return form.at(logits, logsum, rows).view(shape).to(form.like.dtype)


def _all_words(form: Form) -> Tensor:
    shape = [size if dim == form.axis else 1 for dim, size in enumerate(form.like.shape)]
    return torch.arange(shape[form.axis], device=form.rows.device).view(shape).expand(form.like.shape)


@handles("gather")
def _gather(call: Call, form: Form, dim: Any, index: Tensor) -> Tensor | None:
    if not (form.is_words(dim) and type(index) is Tensor and 0 < 4 * index.numel() <= form.like.numel()):
        return None
    words = _all_words(form).gather(dim, index)  # with torch's checks
    return _picked(form, form.rows.expand(form.like.shape).gather(dim, index), words, index.shape[dim] == 1)


@handles("take_along_dim")
def _take_along_dim(call: Call, form: Form, indices: Tensor, dim: Any = None) -> Tensor | None:
    if not (form.is_words(dim) and type(indices) is Tensor and indices.shape == form.rows.shape):
        return None
    return _picked(form, form.rows, _all_words(form).take_along_dim(indices, dim), True)


@handles("__getitem__")
def _getitem(call: Call, form: Form, index: Any) -> Form | Tensor | None:
    if (found := index_parts(form, index)) is None:
        return None
    parts, place = found
    if type(parts[place]) is slice:
        return sliced(form, parts, place)
    # An integer would give a view, through which the logits could be written.
    is_for_all_tokens = sum(isinstance(part, Tensor) for part in parts) == 1
    if type(parts[place]) is int or (
        is_for_all_tokens and 4 * parts[place].numel() > form.like.shape[form.axis]
    ):
        return None
    return _picked(
        form, form.rows.expand(form.like.shape)[tuple(parts)], _all_words(form)[tuple(parts)], False
    )


@handles("cross_entropy")
def _cross_entropy(
    call: Call,
    form: Form,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    unit, rows = form.with_unit_slope(keeps_shift=False), form.rows.squeeze(form.axis)
    dtype = loss_dtype(form.like.dtype, rows.device)
    if not (
        unit is not None
        and (size_average, reduce, form.axis) == (None, None, min(form.like.ndim - 1, 1))
        and reduction in labels.REDUCTIONS
        and (weight is None or (type(weight) is Tensor and weight.dtype in (dtype, form.like.dtype)))
        and labels.are_usual(target, form.like.shape[form.axis], weight, rows, label_smoothing)
        and target.shape == rows.shape
    ):
        return None
    options = weight, ignore_index, reduction, label_smoothing
    loss = unit.product.cross_entropy(
        rows.flatten(), target.flatten(), *options, is_trained=not call.is_detached
    )
    return (loss.view(target.shape) if reduction == "none" else loss).to(dtype)


@handles("nll_loss")
def _nll_loss(call: Call, form: Form, *args: Any, **options: Any) -> Tensor | None:
    return (
        _cross_entropy(call, form, *args, **options)
        if form.power is None and form.line.is_same(LOG_SOFTMAX)
        else None
    )
