"""What a lazy tensor stands for, and how a view, a selection or an element-wise operator changes that.

A form never changes, and holds its own copies of small operands. A function that returns None in place of a
form asks for the logits themselves, which is always right.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfuse.bridge.tensors import private
from stepfuse.nn.fused import PLAIN
from stepfuse.nn.head.product import Product
from stepfuse.nn.head.source import Source
from stepfuse.nn.layers.linear import linear

Term = Callable[["Chunk"], Tensor]  # gives a row of values for each token of a chunk
Factors = tuple[str, ...]

LOGITS, LOG_SOFTMAX, SOFTMAX = ("logits",), ("log_softmax",), ("softmax",)
_FACTORS_AFTER: dict[tuple[str, Factors], Factors] = {
    ("_log_softmax", LOGITS): LOG_SOFTMAX,
    ("_log_softmax", LOG_SOFTMAX): LOG_SOFTMAX,
    ("_softmax", LOGITS): SOFTMAX,
    ("_softmax", LOG_SOFTMAX): SOFTMAX,
    ("exp", LOG_SOFTMAX): SOFTMAX,
    ("log", SOFTMAX): LOG_SOFTMAX,
}
_MOST_OPERATORS = 32  # in a row. Each reduction repeats them.


class Chunk:
    """Some tokens, and what has been computed for them. Terms find their tensors here, by `id`."""

    def __init__(self, tokens: Tensor, tensors: dict[int, Any]) -> None:
        self.tokens, self.tensors = tokens, tensors
        self._found: dict[Term, Tensor] = {}

    def of(self, term: Term) -> Tensor:
        if term not in self._found:
            with torch.autocast(self.tokens.device.type, enabled=False):
                self._found[term] = term(self)
        return self._found[term]


class Shortcut(NamedTuple):
    """Says that a form is `number` times some factors, each a function of a product whose sums are shared."""

    product: Product
    factors: Factors = LOGITS
    number: float = 1.0


class Form(NamedTuple):
    """A tensor with one axis of words. Each place along its other axes has one token's row of `term`."""

    term: Term
    tensors: dict[int, Any]  # that the term reads
    sources: tuple[Source, ...]
    tokens: int  # that the term has rows for
    width: int  # of the hidden states
    rows: Tensor  # the token at each place, all distinct. Along `axis` its size is 1.
    axis: int
    like: Tensor  # the shape, strides and type, on the meta device
    shortcut: Shortcut | None
    is_detached: bool = False
    depth: int = 0

    @property
    def words(self) -> int:
        return self.like.shape[self.axis]

    def is_words(self, dim: int | None) -> bool:
        return dim in (self.axis, self.axis - self.like.ndim)

    def product_of(self, *factors: Factors) -> Product | None:
        """The shortcut's product, if the form is just one of these functions of it."""
        shortcut = self.shortcut
        return shortcut.product if shortcut and shortcut.factors in factors and shortcut.number == 1 else None

    def spread(self, values: Tensor) -> Tensor:
        """A vector for all the term's tokens, from a tensor that broadcasts to `rows`."""
        values = values.expand(self.rows.shape).flatten()
        return values.new_zeros(self.tokens).index_copy(0, self.rows.flatten(), values)

    def computed(self) -> Tensor:
        """All the values, in memory of their own with the axes in the order of `like`."""
        order = _order(self.like)
        rows, axis = self.rows.permute(order), order.index(self.axis)
        matrix = rows.new_empty((rows.numel(), self.words), dtype=self.like.dtype)
        size = max(256, self.width)
        for part, tokens in zip(matrix.split(size), rows.flatten().split(size)):
            part.copy_(Chunk(tokens, self.tensors).of(self.term))
        values = matrix.view(*rows.squeeze(axis).shape, -1).movedim(-1, axis).contiguous()
        return values.movedim(list(range(len(order))), order)

    def on_its_own(self) -> Form:
        """The same with a term and a product for these rows alone, which may be few or repeated."""
        index, shortcut = self.rows.flatten(), self.shortcut
        if shortcut is not None:
            shortcut = shortcut._replace(product=shortcut.product.of_tokens(index))
        rows = torch.arange(len(index), device=index.device).view(self.rows.shape)
        return self._replace(term=_moved(self.term, index), tokens=len(index), rows=rows, shortcut=shortcut)

    def selected(self, is_distinct: bool) -> Form:
        """The same, for rows that have just been chosen. Few of them should not cost a sweep of all."""
        rows, is_swept = self.rows, self.shortcut is not None and self.shortcut.product.is_swept
        is_distinct = is_distinct or (rows.is_cpu and len(rows.unique()) == rows.numel())
        return self if is_distinct and (is_swept or 2 * rows.numel() > self.tokens) else self.on_its_own()


def _order(like: Tensor) -> list[int]:
    return sorted(range(like.ndim), key=lambda dim: -like.stride()[dim])


def _meta(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _moved(term: Term, index: Tensor) -> Term:
    return lambda chunk: Chunk(index.index_select(0, chunk.tokens), chunk.tensors).of(term)


def of_head(source: Source, dtype: torch.dtype) -> Form:
    hidden, weight, shape = source.hidden.flatten(0, -2), source.weight, source.hidden.shape[:-1]
    keys = id(hidden), id(weight), id(source.bias)

    def term(chunk: Chunk) -> Tensor:
        hidden, weight, bias = (chunk.tensors[key] for key in keys)
        hidden = hidden.index_select(0, chunk.tokens)
        return linear(hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))

    tensors = dict(zip(keys, (hidden, weight, source.bias)))
    tokens, width = hidden.shape
    rows, like = torch.arange(tokens, device=hidden.device), _meta((*shape, len(weight)), dtype)
    shortcut = Shortcut(Product(hidden, weight, source.bias, dtype, source))
    return Form(term, tensors, (source,), tokens, width, rows.view(*shape, 1), len(shape), like, shortcut)


# Views and selections


def viewed(form: Form, like: Tensor) -> Form | None:
    """The form of a view with this layout, of memory that a form fills.

    That memory is an array of (outer tokens, words, inner tokens). One axis of the view must run along the
    words, and no other may change the word.
    """
    inner, words = form.like.stride(form.axis), form.words
    outer, rest = divmod(int(like.storage_offset()), words * inner)
    first, within = divmod(rest, inner)
    strides = {dim: stride for dim, stride in enumerate(like.stride()) if like.shape[dim] > 1}
    axes = [dim for dim, stride in strides.items() if stride >= inner and stride % (words * inner)]
    last = within + sum((like.shape[dim] - 1) * stride for dim, stride in strides.items() if stride < inner)
    if len(axes) != 1 or strides[axes[0]] != inner or last >= inner or 0 in (like.numel(), *strides.values()):
        return None
    axis, count = axes[0], like.shape[axes[0]]
    if first + count > words:
        return None
    flat = form.rows.permute(_order(form.like)).contiguous()
    rows = flat.as_strided(
        (*like.shape[:axis], 1, *like.shape[axis + 1 :]),
        [stride if stride < inner else stride // words for stride in like.stride()],
        flat.storage_offset() + outer * inner + within,
    )
    if count < words:  # such as a padded vocabulary's own words
        whole, span, product = form.term, slice(first, first + count), form.product_of(LOGITS)
        shortcut = Shortcut(product.of_words(span)) if product and product.words is None else None
        form = form._replace(term=lambda chunk: chunk.of(whole)[:, span], shortcut=shortcut)
    return form._replace(rows=rows, axis=axis, like=like)


def indexed(form: Form, index: tuple[Any, ...], is_distinct: bool) -> Form | None:
    """`form[index]`, for an index of the axes before the words."""
    rows = form.rows[index]
    axis = form.axis + rows.ndim - form.rows.ndim
    like = _meta((*rows.shape[:axis], form.words, *rows.shape[axis + 1 :]), form.like.dtype)
    return form._replace(rows=rows, axis=axis, like=like).selected(is_distinct) if rows.numel() else None


# Element-wise operators


def _operand(lead: Form, value: Any, tensors: dict[int, Any]) -> Term | None:
    """An operator's argument, as a term for the tokens of `lead`. What that reads is added to `tensors`."""
    if isinstance(value, Form):
        if (value.like.shape, value.axis) != (lead.like.shape, lead.axis):
            return None
        tensors.update(value.tensors)
        term = value.term if _are_aligned(lead, value) else _moved(value.term, lead.spread(value.rows))
        return (lambda chunk: chunk.of(term).detach()) if value.is_detached else term
    if not isinstance(value, Tensor):
        return lambda chunk: value
    shape = (1,) * (lead.like.ndim - value.ndim) + value.shape
    if type(value) not in PLAIN or not private.is_plain(value) or len(shape) > lead.like.ndim:
        return None
    if value.ndim and value.device != lead.rows.device:
        return None
    is_per_token = value.ndim > 0 and all(size in (1, own) for size, own in zip(shape, lead.rows.shape))
    if not (is_per_token or value.ndim == 0 or value.numel() == shape[lead.axis] == lead.words):
        return None
    copy = lead.spread(value)[:, None] if is_per_token else (value.flatten() if value.ndim else value).clone()
    tensors[key := id(copy)] = copy
    if is_per_token:
        return lambda chunk: chunk.tensors[key].index_select(0, chunk.tokens)
    return lambda chunk: chunk.tensors[key]


def _are_aligned(a: Form, b: Form) -> bool:
    return a.rows is b.rows or (a.rows.is_cpu and torch.equal(a.rows, b.rows))


def _without_elements(value: Any) -> Any:
    if isinstance(value, Form):
        return value.rows.new_empty((0, 0), dtype=value.like.dtype)
    return value.new_empty((0, 0)) if isinstance(value, Tensor) and value.ndim else value


def applied(name: str, operator: Any, args: Sequence[Any], is_contiguous: bool) -> Form | None:
    """The form of `operator(*args)`, which treats each token's row alone. Some arguments are forms."""
    forms, tensors = [value for value in args if isinstance(value, Form)], dict[int, Any]()
    lead, depth = forms[0], 1 + max(form.depth for form in forms)
    operands: list[Any] = [_operand(lead, value, tensors) for value in args]
    if None in operands or depth > _MOST_OPERATORS:
        return None
    example = operator(*map(_without_elements, args))  # it has the type and device that torch would give
    if not isinstance(example, Tensor) or example.device != lead.rows.device or example.is_complex():
        return None
    has_gradient = any(not form.is_detached for form in forms)
    reads_trained = any(isinstance(value, Tensor) and value.requires_grad for value in args)
    shortcut = None
    # A shortcut gives a gradient to all its operands or to none, and rounds no further than the product.
    if has_gradient != lead.is_detached and (has_gradient or not reads_trained) and lead.shortcut:
        is_wide = torch.promote_types(lead.shortcut.product.dtype, example.dtype) == example.dtype
        others = [value for value in args if value is not lead]
        if is_wide and (args[0] is lead or name in ("add", "mul")) and len(others) == len(args) - 1 <= 1:
            shortcut = _shortcut_after(name, lead, lead.shortcut, *others)
    like = _meta(lead.like.shape, example.dtype)
    return lead._replace(
        term=lambda chunk: operator(*map(chunk.of, operands)),
        tensors=tensors,
        sources=tuple(dict.fromkeys(source for form in forms for source in form.sources)),
        like=like if is_contiguous else torch.empty_like(lead.like, dtype=example.dtype),
        shortcut=shortcut,
        is_detached=not (example.is_floating_point() and (has_gradient or reads_trained)),
        depth=depth,
    )


def _shortcut_after(name: str, form: Form, shortcut: Shortcut, other: Any = None) -> Shortcut | None:
    product, factors, number = shortcut
    if name in ("clone", "_to_copy"):
        return shortcut
    if name == "neg":
        name, other = "mul", -1.0
    if name in ("mul", "div") and isinstance(other, (int, float)) and other and math.isfinite(other):
        scale = other if name == "mul" else 1 / other
        return (
            Shortcut(product.times(scale))
            if factors == LOGITS
            else Shortcut(product, factors, number * scale)
        )
    if name == "mul" and isinstance(other, Form) and other.shortcut and other.shortcut.product is product:
        if not (_are_aligned(form, other) and form.is_detached == other.is_detached):
            return None
        both = tuple(sorted(factors + other.shortcut.factors))
        return Shortcut(product, both, number * other.shortcut.number)
    if factors == LOGITS and product.cap is None:
        if name == "tanh":
            return Shortcut(product.capped())
        if name in ("mul", "div") and isinstance(other, Tensor) and other.numel() == 1:
            return Shortcut(product.with_factor(other if name == "mul" else 1 / other))
        if name == "add" and isinstance(other, Tensor) and other.numel() == form.words > 1:
            is_per_word = (
                other.ndim >= form.like.ndim - form.axis and other.shape[form.axis - form.like.ndim] > 1
            )
            return Shortcut(product.with_bias(other.flatten())) if is_per_word else None
    after = _FACTORS_AFTER.get((name, factors))
    return Shortcut(product, after) if after and number == 1 else None
