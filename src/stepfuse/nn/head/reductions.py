"""The calls that reduce a form along its words, and so give an ordinary tensor.

A form with a shortcut is answered from its product's sums. Any other runs torch's own operators on a chunk
of tokens at a time. A function that returns None asks for the logits themselves.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stepfuse.bridge.tensors import private
from stepfuse.nn.head import forms
from stepfuse.nn.head.forms import LOG_SOFTMAX, LOGITS, SOFTMAX, Chunk, Form
from stepfuse.nn.layers import labels
from stepfuse.nn.layers.cross_entropy import loss_dtype


class _ByChunks(torch.autograd.Function):
    """Joins `reduce(part, tensors)` for each part. Backward computes each again, and sums in float32."""

    @staticmethod
    def forward(ctx: Any, reduce: Callable[..., Any], parts: list[slice], *tensors: Any) -> tuple[Any, ...]:
        ctx.reduce, ctx.parts = reduce, parts
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        joined: list[Tensor] = []
        for part in parts:  # results that were kept one by one would pin each chunk's memory in the heap
            found = reduce(part, tensors)
            joined = joined or [own.new_empty((parts[-1].stop, *own.shape[1:])) for own in found]
            for whole, own in zip(joined, found):
                whole[part] = own
        return tuple(joined)

    @staticmethod
    @private.untraced_once_imported
    def backward(ctx: Any, grad: Tensor | None, *of_indices: None) -> tuple[Tensor | None, ...]:
        totals: list[Any] = [None] * len(ctx.needs_input_grad)
        if grad is None:
            return tuple(totals)
        places = [place for place, is_wanted in enumerate(ctx.needs_input_grad) if is_wanted]
        is_recording = torch.is_grad_enabled()
        with torch.enable_grad():  # one tensor may depend on another, and views keep that path out
            views = [None, None, *(t if t is None else t.view_as(t) for t in ctx.saved_tensors)]
        for part in ctx.parts:
            with torch.enable_grad():
                values = ctx.reduce(part, views[2:])[0]
            wanted: Any = [views[place] for place in places]
            found = torch.autograd.grad(values, wanted, grad[part], None, is_recording, allow_unused=True)
            for place, share in zip(places, found):
                if totals[place] is not None:
                    totals[place] += share
                elif share is not None:
                    totals[place] = share.to(_wide(share.dtype), copy=True)
            del found, share
        return tuple(totals)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _by_chunks(form: Form, function: Callable[..., Any], *columns: Tensor) -> tuple[Tensor, ...]:
    """The results of `function(values, *columns)`, where each has a row for each of the form's tokens."""
    term, keys, rows = form.term, list(form.tensors), form.rows.flatten()
    size = max(16, form.width // (8 if rows.is_cpu else 2))  # autograd holds a dozen arrays for a chunk
    columns = tuple(column.clone() for column in columns)

    def reduce(part: slice, tensors: Sequence[Any]) -> tuple[Tensor, ...]:
        values = Chunk(rows[part], dict(zip(keys, tensors))).of(term)
        with torch.autocast(rows.device.type, enabled=False):
            found = function(values, *(column[part] for column in columns))
        return (found,) if isinstance(found, Tensor) else tuple(found)

    for source in form.sources:
        source.check()
    parts = [slice(start, min(start + size, len(rows))) for start in range(0, len(rows), size)]
    with torch.set_grad_enabled(not form.is_detached):
        return _ByChunks.apply(reduce, parts, *form.tensors.values())


def _placed(form: Form, values: Tensor, keepdim: bool) -> Tensor:
    """A row of results for each token, along the axis that the words had."""
    values = values.view(*form.rows.squeeze(form.axis).shape, -1).movedim(-1, form.axis)
    return (values if keepdim else values.squeeze(form.axis)).contiguous()


def _totals(form: Form, dtype: torch.dtype) -> Tensor:
    """Each token's sum over the words."""
    if form.shortcut and form.shortcut.factors in (
        LOGITS,
        LOG_SOFTMAX,
        LOGITS + SOFTMAX,
        LOG_SOFTMAX + SOFTMAX,
    ):
        product, (first, *weights), number = form.shortcut
        sums = product.sums(form.rows.flatten())
        totals, mass = (sums.expected, 1) if weights else (sums.total, form.words)
        return number * (totals if (first,) == LOGITS else totals - mass * sums.logsum)
    wide = _wide(dtype) if dtype.is_floating_point else dtype
    return _by_chunks(form, lambda values: values.sum(1, dtype=wide))[0]


def _sum(
    name: str, form: Form, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None
) -> Tensor | None:
    """`sum` or `mean`, over the words and any other axes."""
    dims = list(dim or range(form.like.ndim))
    dtype = dtype or (form.like.dtype if form.like.is_floating_point() else torch.int64)
    if not any(map(form.is_words, dims)) or not (dtype.is_floating_point or form.shortcut is None):
        return None
    totals = _totals(form, dtype).view(form.rows.shape)
    return (totals.sum(dims, keepdim) if name == "sum" else totals.mean(dims, keepdim) / form.words).to(dtype)


def _along_words(name: str, operator: Any, form: Form, options: dict[str, Any]) -> Any:
    dim, keepdim = options.get("dim", -1 if name == "topk" else None), options.pop("keepdim", False)
    if name in ("any", "all", "max", "min") and dim is None and form.is_detached and not options:
        return operator(_by_chunks(form, lambda values: operator(values).expand(len(values)))[0])
    dims = dim if isinstance(dim, list) else [dim]
    if len(dims) != 1 or not form.is_words(dims[0]) or not 0 < 4 * options.get("k", 1) <= form.words:
        return None
    rows, dtype = form.rows.flatten(), form.like.dtype
    if name == "logsumexp" and (product := form.product_of(LOGITS)):
        found: Any = [product.sums(rows).logsum.to(dtype)]
    elif name in ("argmax", "max") and (product := form.product_of(LOGITS, LOG_SOFTMAX, SOFTMAX)):
        best = product.sums(rows).best.long()
        found = [best] if name == "argmax" else [_picked(form, best[:, None]), best]
    else:
        along = {**options, "dim": [1] if isinstance(dim, list) else 1}
        found = _by_chunks(form, functools.partial(operator, **along))
    found = tuple(_placed(form, values, keepdim or name == "topk") for values in found)
    return found[0] if len(found) == 1 else found


def _picked(form: Form, words: Tensor) -> Tensor:
    """The values of some words, which are in a row for each token."""
    if not form.shortcut or words.shape[1] > 1 or len(form.shortcut.factors) > 1:
        return _by_chunks(form, lambda values, words: values.gather(1, words), words)[0]
    product, factors, number = form.shortcut
    pick = product.picked if factors == LOGITS else product.log_probabilities
    values = pick(form.rows.flatten(), words.flatten())
    return (number * (values.exp() if factors == SOFTMAX else values)).to(form.like.dtype)


def _all_words(form: Form) -> Tensor:
    shape = [size if dim == form.axis else 1 for dim, size in enumerate(form.like.shape)]
    return torch.arange(form.words, device=form.rows.device).view(shape).expand(form.like.shape)


def _gather(form: Form, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor | None:
    if sparse_grad or not (form.is_words(dim) and 0 < 4 * index.numel() <= form.like.numel()):
        return None
    words = _all_words(form).gather(dim, index).movedim(dim, -1)  # with torch's checks
    if words.shape[:-1] != form.rows.squeeze(dim).shape:  # an index may leave out the last tokens
        form = form._replace(rows=form.rows[tuple(map(slice, index.shape))])
    return _placed(form, _picked(form, words.reshape(-1, words.shape[-1])), keepdim=True)


def _index(form: Form, indices: Sequence[Tensor | None]) -> Form | Tensor | None:
    """`form[...]` with tensors. It is another form if they choose tokens alone."""
    masks = [part is not None and part.dtype in (torch.bool, torch.uint8) for part in indices]
    parts: list[Any] = []  # for each axis
    for part, is_mask in zip(indices, masks):
        parts += [part] * part.ndim if is_mask and part is not None else [part]
    index = tuple(slice(None) if part is None else part for part in indices)
    given = [part for part in indices if part is not None]
    if all(part is None for part in parts[form.axis :]):
        return forms.indexed(form, index, is_distinct=sum(masks) == len(given))
    words = parts[form.axis]
    if words is None or words.dtype not in (torch.int64, torch.int32):
        return None
    if len(given) == 1 and words.ndim == 1:  # the same words for each token
        few = 4 * len(words) <= form.words
        return _gather(form, form.axis, _all_words(form)[index]) if few else None
    if any(part is None for part in parts) or len(parts) < form.like.ndim:
        return None
    rows, words = form.rows.expand(form.like.shape)[index], _all_words(form)[index]
    if not 0 < rows.numel() <= form.rows.numel():
        return None
    return _picked(form._replace(rows=rows).selected(is_distinct=False), words.reshape(-1, 1)).view(
        rows.shape
    )


def _index_select(form: Form, dim: int, index: Tensor) -> Form | Tensor | None:
    size = form.like.shape[dim]
    index = torch.arange(size, device=index.device).index_select(0, index)  # with torch's checks
    return _index(form, [None] * (dim % form.like.ndim) + [index])


_SELECTIONS: dict[str, Callable[..., Any]] = {
    "gather": _gather,
    "index": _index,
    "index_select": _index_select,
}
_EXTREMES = ("argmax", "argmin", "max", "min", "amax", "amin", "topk", "any", "all")
_ALONG_WORDS = (*_EXTREMES, "logsumexp", "var", "std", "linalg_vector_norm")


def of_operator(name: str, operator: Any, form: Form, options: dict[str, Any]) -> Any:
    """The result of one of ATen's operators, given its other arguments by name."""
    if name in _SELECTIONS:
        return _SELECTIONS[name](form, **options)
    if name in ("sum", "mean"):
        return _sum(name, form, **options)
    return _along_words(name, operator, form, options) if name in _ALONG_WORDS else None


def of_loss(
    function: Callable[..., Tensor],
    form: Form,
    target: Tensor,
    weight: Tensor | None,
    size_average: bool | None,
    ignore_index: int,
    reduce: bool | None,
    reduction: str,
    **smoothing: float,
) -> Tensor | None:
    """The result of `cross_entropy` or `nll_loss`, which pass all their arguments on to a subclass."""
    rows, amount = form.rows.squeeze(form.axis), smoothing.get("label_smoothing", 0.0)
    dtype = loss_dtype(form.like.dtype, rows.device)
    if not (
        form.like.is_floating_point()
        and (size_average, reduce, form.axis) == (None, None, min(form.like.ndim - 1, 1))
        and reduction in labels.REDUCTIONS
        and (weight is None or (type(weight) is Tensor and weight.dtype in (dtype, form.like.dtype)))
        and labels.are_usual(target, form.words, weight, rows, amount)
        and target.shape == rows.shape
    ):
        return None
    target, kinds = target.flatten(), [LOG_SOFTMAX, *[LOGITS] * (function is functional.cross_entropy)]
    if product := form.product_of(*kinds):
        options = weight, ignore_index, reduction, amount
        loss = product.cross_entropy(rows.flatten(), target, *options, is_trained=not form.is_detached)
    else:
        wide = _wide(dtype)
        weight = None if weight is None else weight.to(wide, copy=True)
        each = functools.partial(function, weight=weight, ignore_index=ignore_index, reduction="none")
        divisor = labels.counted(target, form.words, weight, ignore_index, wide)[1].sum()
        loss = _by_chunks(form, lambda values, part: each(values.to(wide), part, **smoothing), target)[0]
        loss = loss if reduction == "none" else loss.sum() / (divisor if reduction == "mean" else 1)
    return (loss.view(rows.shape) if reduction == "none" else loss).to(dtype)
