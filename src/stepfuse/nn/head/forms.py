"""What a lazy tensor stands for, and the calls that give another such form: views, selections and arithmetic.

Each handler takes a call's arguments, with forms in place of lazy tensors. It returns None if the call needs
the logits themselves, which is always right.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from stepfuse.nn.head.product import Product
from stepfuse.nn.routing import is_eager

Handler = Callable[..., Any]
HANDLERS: dict[Any, Handler] = {}


def handles(*names: str) -> Callable[[Handler], Handler]:
    """Registers a handler for the method and the functions of each name."""

    def register(handler: Handler) -> Handler:
        for owner in (Tensor, torch, functional, torch.special):
            HANDLERS.update({getattr(owner, name): handler for name in names if hasattr(owner, name)})
        return handler

    return register


class Line(NamedTuple):
    """`slope * logits + logsum * logsumexp(logits) + offset`. A tensor offset has one for each token."""

    slope: float = 1.0
    logsum: float = 0.0
    offset: Any = 0.0

    @property
    def is_number(self) -> bool:
        return not (self.slope or self.logsum or isinstance(self.offset, Tensor))

    def times(self, factor: float) -> Line:
        return Line(*(term * factor for term in self))

    def plus(self, other: Line) -> Line:
        return Line(*(mine + theirs for mine, theirs in zip(self, other)))

    def is_same(self, other: Line) -> bool:
        if isinstance(self.offset, Tensor) or isinstance(other.offset, Tensor):
            return self[:2] == other[:2] and self.offset is other.offset
        return self == other

    def at(self, logits: Any, logsum: Any, rows: Tensor) -> Any:
        value = self.offset[rows] if isinstance(self.offset, Tensor) else self.offset
        value = value + self.slope * logits if self.slope else value
        return value + self.logsum * logsum if self.logsum else value


LOGITS, LOG_SOFTMAX, ONE = Line(), Line(1.0, -1.0), Line(0.0, 0.0, 1.0)


class Form(NamedTuple):
    """`line`, or `line * exp(power)`, of some tokens' logits. So a softmax is `ONE * exp(LOG_SOFTMAX)`."""

    product: Product
    rows: Tensor  # the product's token at each place, all distinct. Along `axis` its size is 1.
    axis: int  # of the words
    like: Tensor  # the shape, strides and type, on the meta device
    line: Line = LOGITS
    power: Line | None = None  # its slope is 1
    is_detached: bool = False
    is_view: bool = False  # of the tensor that it was made from

    @property
    def is_plain(self) -> bool:
        return self.power is None and self.line.is_same(LOGITS)

    @property
    def has_offsets(self) -> bool:
        return any(line and isinstance(line.offset, Tensor) for line in (self.line, self.power))

    @property
    def needs_logsum(self) -> bool:
        return bool(self.line.logsum or (self.power and self.power.logsum))

    def is_words(self, dim: Any) -> bool:
        dim = dim[0] if isinstance(dim, (tuple, list)) and len(dim) == 1 else dim
        return type(dim) is int and dim in (self.axis, self.axis - self.like.ndim)

    def at(self, logits: Tensor, logsum: Tensor | None, rows: Tensor) -> Tensor:
        """The values where the logits are these."""
        value = self.line.at(logits, logsum, rows)
        return value if self.power is None else value * self.power.at(logits, logsum, rows).exp()

    def values(self, rows: Tensor) -> Tensor:
        """All the values of some of the product's tokens, as a matrix."""
        logits = self.product.values(rows)
        logsum = logits.logsumexp(1, keepdim=True) if self.needs_logsum else None
        values = (logits if self.is_plain else self.at(logits, logsum, rows[:, None])).to(self.like.dtype)
        return values.detach() if self.is_detached else values

    def new(self, dtype: torch.dtype | None = None, **changes: Any) -> Form:
        """An element-wise result, which has memory of its own with the axes in the same order."""
        order = sorted(range(self.like.ndim), key=lambda dim: -self.like.stride()[dim])
        like = _meta([self.like.shape[dim] for dim in order], dtype or self.like.dtype)
        like = like.permute([order.index(dim) for dim in range(like.ndim)])
        return self._replace(**{"like": like, "is_view": False, **changes})

    def with_unit_slope(self, keeps_shift: bool = True) -> Form | None:
        """The same with a slope of 1, so that the product's softmax is its own."""
        slope, logsum, offset = self.line
        if self.power is not None or not slope or (keeps_shift and logsum and slope != 1):
            return None
        line = Line(1.0, logsum, offset) if keeps_shift else LOGITS
        return self._replace(product=self.product.times(slope), line=line)

    def of_tokens(self, rows: Tensor, is_distinct: bool) -> Form | None:
        """The same for other rows. Few or repeated ones get a product of their own."""
        product = self.product
        is_distinct = is_distinct or (rows.is_cpu and len(rows.unique()) == rows.numel())
        is_many = 2 * rows.numel() > len(product.hidden)
        if not rows.numel() or (self.has_offsets and not is_distinct):
            return None
        if is_distinct and (is_many or product.is_swept or self.has_offsets):
            return self._replace(rows=rows)
        product = product.but(hidden=product.hidden.index_select(0, rows.flatten()))
        return self._replace(
            product=product, rows=torch.arange(rows.numel(), device=rows.device).view(rows.shape)
        )


class Call(NamedTuple):
    func: Any
    args: Any
    kwargs: dict[str, Any]
    is_detached: bool = False  # whether its result needs no gradient

    def on(self, tensor: Tensor) -> Any:
        """The same call of another tensor."""
        return self.func(tensor, *self.args[1:], **self.kwargs)

    def on_no_elements(self) -> Tensor:
        """The call of empty tensors. The result has the type and the device that torch would give."""

        def emptied(value: Any) -> Any:
            if isinstance(value, Form):
                return value.rows.new_empty((0,) * value.like.ndim, dtype=value.like.dtype)
            return value.new_empty((0,) * value.ndim) if isinstance(value, Tensor) and value.ndim else value

        return self.func(*map(emptied, self.args), **{name: emptied(v) for name, v in self.kwargs.items()})

    @property
    def dtype(self) -> torch.dtype:
        return self.on_no_elements().dtype


def _meta(shape: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def whole(product: Product, tokens: torch.Size) -> Form:
    rows = torch.arange(len(product.hidden), device=product.hidden.device).view(*tokens, 1)
    return Form(product, rows, len(tokens), _meta((*tokens, len(product.weight)), product.dtype))


# Views and copies. A handler that returns its own argument means that torch returns the tensor itself.


@handles("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
def _reshape(call: Call, form: Form, *_: Any, **__: Any) -> Form | None:
    like, axis = form.like, form.axis
    found = call.on(like if call.func is Tensor.view else _meta(like.shape, like.dtype))
    shape, leading = found.shape, math.prod(like.shape[:axis])
    axes = [
        dim for dim, size in enumerate(shape) if (size, math.prod(shape[:dim])) == (like.shape[axis], leading)
    ]
    if not axes or found.dtype != like.dtype:
        return None
    form = form._replace(rows=form.rows.reshape(*shape[: axes[0]], 1, *shape[axes[0] + 1 :]), axis=axes[0])
    try:
        return form._replace(like=like.view(shape), is_view=True)
    except RuntimeError:  # so `reshape` copies
        return form._replace(like=found, is_view=False)


@handles("transpose", "swapaxes", "swapdims", "permute", "movedim", "moveaxis", "t")
def _permute(call: Call, form: Form, *_: Any, **__: Any) -> Form:
    marked = call.on(_meta([1 + (dim == form.axis) for dim in range(form.like.ndim)], form.like.dtype))
    return form._replace(
        rows=call.on(form.rows), axis=marked.shape.index(2), like=call.on(form.like), is_view=True
    )


HANDLERS.update({Tensor.T.__get__: _permute, Tensor.mT.__get__: _permute})  # type: ignore[attr-defined]


@handles("contiguous")
def _contiguous(call: Call, form: Form) -> Form:
    return form if form.like.is_contiguous() else form.new(like=_meta(form.like.shape, form.like.dtype))


@handles("clone")
def _clone(call: Call, form: Form) -> Form:
    return form.new()


@handles("detach")
def _detach(call: Call, form: Form) -> Form:
    return form._replace(is_detached=True, is_view=True)


@handles("to", "type", "type_as", "float", "double", "bfloat16", "half", "cpu", "cuda")
def _cast(call: Call, form: Form, *_: Any, **options: Any) -> Form | None:
    found, dtype = call.on_no_elements(), form.like.dtype
    if not isinstance(found, Tensor) or found.device != form.rows.device or "memory_format" in options:
        return None
    if found.dtype not in (dtype, torch.promote_types(dtype, torch.float32), torch.float64):
        return None
    empty = found.new_empty((0,) * found.ndim, dtype=dtype)
    return form if found.dtype == dtype and call.on(empty) is empty else form.new(found.dtype)


# Selections


def index_parts(form: Form, index: Any) -> tuple[list[Any], int] | None:
    """An index with every axis written out, and the place in it of the words' part."""
    given = list(index) if type(index) is tuple else [index]
    for place, part in enumerate(given):
        if type(part) in (list, range) and len(part) and all(type(item) is int for item in part):
            given[place] = torch.tensor(part)
        elif type(part) is Tensor and part.ndim and part.dtype in (torch.bool, torch.int64, torch.int32):
            continue
        elif not (part is None or part is ... or type(part) in (int, slice)):
            return None
    counts = [0 if part is None or part is ... else part.ndim if is_mask(part) else 1 for part in given]
    gaps = [place for place, part in enumerate(given) if part is ...]
    gap, missing = gaps[0] if gaps else len(given), form.like.ndim - sum(counts)
    if missing < 0 or len(gaps) > 1:
        return None
    given[gap : gap + 1], counts[gap : gap + 1] = [slice(None)] * missing, [1] * missing
    place = next(place for place in range(len(given)) if sum(counts[: place + 1]) > form.axis)
    return None if is_mask(given[place]) else (given, place)


def is_mask(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dtype is torch.bool


def sliced(form: Form, parts: list[Any], place: int) -> Form | None:
    """`form[parts]`, where the words' part is a slice."""
    tensors = [part for part in parts if isinstance(part, Tensor)]
    if any(isinstance(part, Tensor) for part in parts[place:]):
        return None
    count = form.like.shape[form.axis]
    words = range(count)[parts[place]]
    if words != range(count):  # such as a padded vocabulary's own words
        product = form.product
        if form.needs_logsum or len(words) < 2 or words.step != 1 or product.words is not None:
            return None
        span = slice(words.start, words.stop)
        form = form._replace(
            product=product.but(words=span, bias=None if product.bias is None else product.bias[span])
        )
    rows = form.rows[(*parts[:place], slice(None), *parts[place + 1 :])]
    axis = rows.ndim - sum(type(part) is not int for part in parts[place:])
    if tensors:
        like = _meta((*rows.shape[:axis], len(words), *rows.shape[axis + 1 :]), form.like.dtype)
    else:
        like = form.like[tuple(parts)]
    return form._replace(axis=axis, like=like, is_view=not tensors).of_tokens(
        rows, all(map(is_mask, tensors))
    )


def _along(form: Form, dim: int, part: Any) -> Form | None:
    found = index_parts(form, (*[slice(None)] * range(form.like.ndim)[dim], part))
    return None if found is None or type(found[0][found[1]]) is not slice else sliced(form, *found)


@handles("select")
def _select(call: Call, form: Form, dim: int, index: int) -> Form | None:
    return _along(form, dim, index) if type(index) is int else None


@handles("index_select")
def _index_select(call: Call, form: Form, dim: int, index: Tensor) -> Form | None:
    if form.is_words(dim):
        return None
    call.on(form.rows)  # for its errors, since indexing would take a negative number
    return _along(form, dim, index)


@handles("narrow")
def _narrow(call: Call, form: Form, dim: int, start: int, length: int) -> Form | None:
    start = start + form.like.shape[dim] if start < 0 else start
    return _along(form, dim, slice(start, start + call.on(form.like).shape[dim]))


@handles("unbind")
def _unbind(call: Call, form: Form, dim: int = 0) -> list[Form | None]:
    return [_along(form, dim, index) for index in range(form.like.shape[dim])]


@handles("chunk", "split")
def _split(call: Call, form: Form, count: Any, dim: int = 0) -> list[Form | None]:
    sizes = [piece.shape[dim] for piece in call.on(form.like)]
    return [_along(form, dim, slice(sum(sizes[:k]), sum(sizes[: k + 1]))) for k in range(len(sizes))]


# Arithmetic


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and math.isfinite(value)


def _is_operand(form: Form, other: Any, shape: Any) -> bool:
    """Whether a tensor broadcasts to this shape, and can have the gradient that torch would give it."""
    if not (isinstance(other, Tensor) and is_eager(other) and other.ndim <= len(shape)):
        return False
    if (other.ndim and other.device != form.rows.device) or (form.is_detached and other.requires_grad):
        return False
    return all(size in (1, wanted) for size, wanted in zip(other.shape[::-1], shape[::-1]))


def _per_token(form: Form, other: Any) -> Tensor | None:
    """A copy with a number for each of the product's tokens, if the tensor is the same for all words."""
    if not _is_operand(form, other, form.rows.shape) or other.device != form.rows.device:
        return None
    return form.product.spread(form.rows.flatten(), other.expand(form.rows.shape).flatten().double())


def _are_aligned(a: Form, b: Form) -> bool:
    if (a.product, a.axis, a.like.shape, a.is_detached) != (b.product, b.axis, b.like.shape, b.is_detached):
        return False
    return a.rows is b.rows or (a.rows.is_cpu and torch.equal(a.rows, b.rows))


def _times(form: Form, other: Any) -> Form | None:
    if _is_number(other) and other:
        if form.is_plain:
            return form._replace(product=form.product.times(other))
        return form._replace(line=form.line.times(other))
    if isinstance(other, Form):
        weights, values = (form, other) if other.power is None else (other, form)
        if _are_aligned(form, other) and values.power is None and weights.line.is_number:
            return form._replace(line=values.line.times(weights.line.offset), power=weights.power)
        return None
    product = form.product  # a temperature that is a tensor goes into the hidden states
    if not form.is_plain or product.cap is not None or not _is_operand(form, other, form.rows.shape):
        return None
    if other.numel() == 1:
        factor = other.reshape(()).clone()
        bias = None if product.bias is None else product.bias * factor
        return form._replace(product=product.but(hidden=product.hidden * factor, bias=bias))
    if product.bias is not None or (factors := _per_token(form, other)) is None:
        return None
    return form._replace(product=product.but(hidden=product.hidden * factors[:, None].to(other.dtype)))


def _plus(form: Form, other: Any) -> Form | None:
    if form.power is not None:
        return None
    if isinstance(other, Form):
        line = form.line.plus(other.line)
        return (
            form._replace(line=line)
            if other.power is None and _are_aligned(form, other) and line.slope
            else None
        )
    offset = other if _is_number(other) else _per_token(form, other)
    if offset is not None:
        return form._replace(line=form.line.plus(Line(0.0, 0.0, offset)))
    product, count = form.product, form.like.shape[form.axis]
    shape = [count if dim == form.axis else 1 for dim in range(form.like.ndim)]
    if (
        form.line.logsum
        or product.cap is not None
        or not _is_operand(form, other, shape)
        or other.numel() != count
    ):
        return None
    bias = other.flatten() / (form.line.slope * product.scale)
    return form._replace(product=product.but(bias=bias if product.bias is None else product.bias + bias))


def _negated(value: Any) -> Any:
    if isinstance(value, Form):
        return value._replace(line=value.line.times(-1.0))
    return -value if _is_number(value) or (isinstance(value, Tensor) and is_eager(value)) else None


def _result(call: Call, form: Form | None) -> Form | None:
    return None if form is None else form.new(call.dtype)


@handles("mul", "multiply", "__mul__", "__rmul__")
def _mul(call: Call, a: Any, b: Any) -> Form | None:
    return _result(call, _times(a, b) if isinstance(a, Form) else _times(b, a))


@handles("div", "divide", "true_divide", "__truediv__")
def _div(call: Call, form: Form, other: Any) -> Form | None:
    if isinstance(other, Tensor) and _is_operand(form, other, form.rows.shape):
        return _result(call, _times(form, 1 / other))
    return _result(call, _times(form, 1 / other)) if _is_number(other) and other else None


@handles("add", "__add__", "__radd__")
def _add(call: Call, a: Any, b: Any) -> Form | None:
    return _result(call, _plus(a, b) if isinstance(a, Form) else _plus(b, a))


@handles("sub", "subtract", "__sub__")
def _sub(call: Call, a: Any, b: Any) -> Form | None:
    form, other = (a, b) if isinstance(a, Form) else (b, a)
    if isinstance(other, Tensor) and other.numel() > max(form.rows.numel(), form.like.shape[form.axis]):
        return None
    return _add(call, a, _negated(b))


@handles("neg", "negative", "__neg__")
def _neg(call: Call, form: Form) -> Form | None:
    return _result(call, _times(form, -1.0))


@handles("masked_fill")
def _masked_fill(call: Call, form: Form, mask: Tensor, value: Any) -> Form | None:
    """Words that are banned for all tokens."""
    is_ban = type(value) is float and value == -math.inf and form.is_plain and form.is_words(-1)
    if not (is_ban and is_mask(mask) and mask.shape == form.like.shape[-1:]):
        return None
    return _result(call, _plus(form, torch.zeros_like(mask, dtype=form.like.dtype).masked_fill(mask, value)))


@handles("tanh")
def _tanh(call: Call, form: Form) -> Form | None:
    product = form.product
    if not form.is_plain or product.cap is not None:
        return None
    return form.new(call.dtype, product=product.scaled(product.scale, 1.0))


@handles("exp")
def _exp(call: Call, form: Form) -> Form | None:
    unit = form.with_unit_slope()
    return unit and unit.new(call.dtype, line=ONE, power=unit.line)


@handles("log")
def _log(call: Call, form: Form) -> Form | None:
    if form.power is None or not form.line.is_same(ONE):
        return None
    return form.new(call.dtype, line=form.power, power=None)


@handles("entr")
def _entr(call: Call, form: Form) -> Form | None:
    if form.power is None or not form.line.is_same(ONE):
        return None
    return form.new(call.dtype, line=form.power.times(-1.0))


@handles("log_softmax")
def _log_softmax(call: Call, form: Form, dim: Any = None, *_: Any, **__: Any) -> Form | None:
    unit, dtype = form.with_unit_slope(keeps_shift=False), form.like.dtype
    if unit is None or not form.is_words(dim) or torch.promote_types(found := call.dtype, dtype) != found:
        return None
    return unit.new(like=_meta(form.like.shape, found), line=LOG_SOFTMAX)


@handles("softmax")
def _softmax(call: Call, form: Form, dim: Any = None, *_: Any, **__: Any) -> Form | None:
    found = _log_softmax(call, form, dim)
    return found and found._replace(line=ONE, power=LOG_SOFTMAX)
