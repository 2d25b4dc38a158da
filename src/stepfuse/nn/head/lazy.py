"""Logits that are computed only if someone reads them.

A lazy tensor is an ordinary tensor to autograd, which records each operator on it as usual. Below autograd,
a view or an element-wise operator gives another lazy tensor, and any other computes the values. A reduction
over the words needs none, and its gradient bypasses those records to go straight to the head.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stepfuse.bridge.tensors import private, private_sharded
from stepfuse.nn.head import forms, reductions
from stepfuse.nn.head.forms import Form
from stepfuse.nn.head.source import Source, Status
from stepfuse.nn.layers.linear import linear
from stepfuse.nn.layers.replay import gradients_of

aten = torch.ops.aten

_VIEW_NAMES = "alias detach expand permute select slice split split_with_sizes squeeze t transpose unbind"
_VIEWS = {*_VIEW_NAMES.split(), "unsqueeze", "view", "_unsafe_view"}
# Methods that reach a tensor's memory without an operator. Readers keep no hold on it.
_READERS = ("tolist", "__repr__", "__format__", "__reduce_ex__")
_SHARERS = "numpy __array__ __dlpack__ data_ptr untyped_storage storage share_memory_ apply_ map_"
_DIRECT = {getattr(Tensor, name) for name in (*_READERS, *_SHARERS.split())}
# After these, the gradient must pass through the logits.
_WATCHERS = (Tensor.register_hook, Tensor.retain_grad, Tensor.detach_, torch.detach_, torch.autograd.grad)
_BATCH_MEAN = {"reduction": "batchmean", "size_average": None, "reduce": None}
_MOST_PIECES = 16  # of the logits that get a product of their own, since each reads the whole weight
_TWIN = "_stepfuse_twin"


def mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """The value with each instance of `kind` changed, in its tuples, lists and dicts too."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)([mapped(item, kind, change) for item in value])
    return {key: mapped(item, kind, change) for key, item in value.items()} if type(value) is dict else value


def instances(value: Any, kind: type) -> list[Any]:
    items: list[Any] = []
    mapped(value, kind, items.append)
    return items


@contextlib.contextmanager
def _recording(is_recorded: bool = True) -> Iterator[None]:
    """Leaves inference mode too. What one reduction computes, a later one may need the gradient of."""
    with torch.inference_mode(False), torch.set_grad_enabled(is_recorded):
        yield


def _computed(form: Form) -> Tensor:
    with _recording(False):
        for source in form.sources:
            source.check()
        return form.computed()


class _Memory:
    """What a lazy tensor and its views share: a form, until its values are computed.

    A small view, such as the last token in generation, is computed alone. It is then the `part`, and may be
    written to. Reading anything else after that computes the rest.
    """

    def __init__(self, form: Form) -> None:
        self.form: Any = form
        self.values: Any = None
        self.is_tracked = not form.is_detached  # whether autograd records any of its tensors
        self.uses = [source.use for source in form.sources]
        self.writes = self.pieces = 0
        self.part: Any = None  # the layout of that view, and its values
        self.is_part_written = False

    def whole(self) -> Tensor:
        if self.values is None:
            form, source = self.form, self.form.sources[0]
            self.values, self.form = _computed(form), None
            if source.is_trained and 2 * form.like.numel() > source.count:
                source.status.unannounced = form.like.shape
            if self.is_part_written:
                _laid_out(self.values, self.part[0]).copy_(self.part[1])
            self.part = None
        return self.values

    def alone(self, like: Tensor) -> Tensor | None:
        """The values of a small view, unless it needs the whole."""
        if self.part is None or self.part[0] is not like:
            if self.values is not None or self.is_part_written or self.pieces >= _MOST_PIECES:
                return None
            if (form := forms.viewed(self.form, like)) is None:
                return None
            self.part, self.pieces = (like, _computed(form)), self.pieces + 1
        return self.part[1]


def _laid_out(values: Tensor, like: Tensor) -> Tensor:
    return values.as_strided(like.shape, like.stride(), like.storage_offset())


class Lazy(Tensor):
    """A view of a `_Memory`."""

    memory: _Memory
    like: Tensor  # the shape, strides, offset and type, on the meta device
    place: torch.device
    is_tracked: bool  # whether the operator that made it was recorded by autograd
    anchor: Tensor | None = None  # the layout of the small view that it lies in
    path: tuple[Callable[[Tensor], Tensor], ...] = ()  # the views that lead from there to here
    known: tuple[Any, Form | None] = (None, None)  # the memory's form, and its own that follows from that

    @staticmethod
    def __new__(cls: Any, memory: _Memory, like: Tensor, place: torch.device, is_tracked: bool) -> Lazy:
        # It claims its device, but is on none. So `other.data = lazy` raises, and takes no null pointer.
        with torch.inference_mode(False):
            lazy = private.hollow_like(cls, like, place)
        lazy.memory, lazy.like, lazy.place, lazy.is_tracked = memory, like, place, is_tracked
        for use in memory.uses if is_tracked else ():
            use.lazies[id(lazy)] = lazy
        return lazy

    def __deepcopy__(self, memo: Any) -> Tensor:
        with private.without_subclass_dispatch():
            return _value(self, is_shared=False).clone().requires_grad_(self.requires_grad)

    @classmethod
    @private.untraced
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        lazies = instances((args, kwargs), Lazy)
        with private.without_subclass_dispatch():
            found = _call(func, args, kwargs or {}, lazies)
        # Two wrappers lie between this function and its caller, and two more if `func` is written in Python.
        level = 6 if inspect.isfunction(func) else 4
        for use in (use for lazy in lazies for use in lazy.memory.uses):
            use.status.announce(getattr(func, "__name__", "a call"), level)
        return found

    @classmethod
    @private.untraced_once_imported
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.prim.device.default:
            return args[0].place
        kwargs = kwargs or {}
        with private.without_subclass_dispatch():
            # Inference mode skips the step at which torch writes one operator as others.
            found = func.decompose(*args, **kwargs) if torch.is_inference_mode_enabled() else NotImplemented
            if found is not NotImplemented:
                return found
            found = _put_off(func, args, kwargs) if func.namespace == "aten" else None
            return _on_values(func, args, kwargs) if found is None else found


def _form(lazy: Lazy, is_recorded: bool) -> Form | None:
    """The form that a call may use in place of a lazy tensor, if there is one."""
    memory = lazy.memory
    if memory.values is not None or memory.is_part_written or any(use.is_watched for use in memory.uses):
        return None
    # A checkpoint that began after the head's call runs twice, and must save the same tensors both times.
    if private.saved_tensor_hooks() not in (None, memory.form.sources[0].packing):
        return None
    # A custom autograd function, or `requires_grad_`, may have given it a history that its form lacks.
    is_rewritten = lazy.is_tracked and private.version(lazy) != memory.writes
    if is_recorded and (lazy.requires_grad != lazy.is_tracked or is_rewritten):
        return None
    if lazy.known[0] is not memory.form:
        form = memory.form if lazy.like is memory.form.like else forms.viewed(memory.form, lazy.like)
        if form is not None and lazy.anchor is not None and memory.pieces < _MOST_PIECES:
            form, memory.pieces = form.selected(is_distinct=True), memory.pieces + 1
        lazy.known = memory.form, form
    form = lazy.known[1]
    return form and form._replace(is_detached=not (is_recorded and lazy.is_tracked))


def _value(lazy: Lazy, is_shared: bool, is_written: bool = False) -> Tensor:
    """The real tensor. `is_shared` says that others may keep its memory, and write to it unseen."""
    memory, lazy.known = lazy.memory, (None, None)
    if not is_shared and lazy.anchor is not None and (values := memory.alone(lazy.anchor)) is not None:
        memory.is_part_written |= is_written
        return functools.reduce(lambda tensor, view: view(tensor), lazy.path, values)
    return _laid_out(memory.whole(), lazy.like)


def _assign(lazy: Lazy, values: Tensor) -> None:
    """`lazy.data = values`."""
    memory = copy.copy(lazy.memory)
    memory.form, memory.values, memory.part = None, values.detach(), None
    flat = values.new_empty(values.untyped_storage().nbytes() // values.itemsize, device="meta")
    other = Lazy(memory, _laid_out(flat, values), values.device, lazy.is_tracked)
    lazy.data, lazy.__dict__ = other, vars(other)


# Above autograd


def _call(func: Any, args: Any, kwargs: dict[str, Any], lazies: list[Lazy]) -> Any:
    if func in _DIRECT:
        value = _value(args[0], is_shared=func.__name__ not in _READERS).detach()
        return func(value.requires_grad_(args[0].requires_grad), *args[1:], **kwargs)
    if func == Tensor.data.__set__:  # type: ignore[attr-defined]
        return _assign(args[0], mapped(args[1], Lazy, lambda other: _value(other, is_shared=True)))
    if func in _WATCHERS and not private_sharded.is_fsdp_hook(args[-1]):
        for use in (use for lazy in lazies for use in lazy.memory.uses):
            use.is_watched = True
    is_loss = func in (functional.cross_entropy, functional.nll_loss) and isinstance(args[0], Lazy)
    if is_loss and len(lazies) == 1 and not private.has_transform():
        is_recorded = torch.is_grad_enabled()
        with _recording():
            form = _form(args[0], is_recorded)
            if form and (loss := reductions.of_loss(func, form, *args[1:], **kwargs)) is not None:
                return _bypassing(loss, form, func, args, kwargs)
    if func is functional.kl_div and args[0].ndim and _BATCH_MEAN.items() <= kwargs.items():
        # torch's division would follow the sum inside one call, and so miss its twin.
        return _call(func, args, kwargs | {"reduction": "sum"}, lazies) / len(args[0])
    found = func(*args, **kwargs)
    if type(found).__module__ == "torch.return_types":
        return type(found)([_twin(found[0]), *found[1:]])
    return _twin(found)


def _twin(found: Any) -> Any:
    """Autograd gives an operator's result the usual history. Its twin has the one that needs no logits."""
    if not isinstance(found, Tensor) or _TWIN not in vars(found) or private.version(found) != 0:
        return found
    twin, status = vars(found).pop(_TWIN)
    status.unannounced = None
    return twin


class _Bypass(torch.autograd.Function):
    """Passes on a reduction's result, and sends its gradient straight to the head.

    If someone has since asked for the gradient of the logits, it computes them and sends it through them.
    """

    @staticmethod
    def forward(ctx: Any, result: Tensor, lazy: Lazy, form: Form, reduce: Callable[..., Tensor]) -> Tensor:
        ctx.save_for_backward(*form.tensors.values())
        ctx.form = form._replace(tensors=dict.fromkeys(form.tensors), sources=(), shortcut=None)
        ctx.uses, ctx.reduce = lazy.memory.uses, reduce
        ctx.set_materialize_grads(False)
        return result.clone()

    @staticmethod
    @private.untraced_once_imported
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        # `backward(inputs=[logits])` tells no subclass, but makes the logits retain their gradient.
        is_retained = any(lazy.retains_grad for use in ctx.uses for lazy in list(use.lazies.values()))
        if grad is None or not (is_retained or any(use.is_watched for use in ctx.uses)):
            return grad, None, None, None
        if torch.is_grad_enabled():
            raise RuntimeError(
                "create_graph=True cannot give the gradient of a fused model's logits, since the loss was "
                "taken without them. Call retain_grad() on the logits before the loss is taken."
            )
        values = _computed(ctx.form._replace(tensors=dict(zip(ctx.form.tensors, ctx.saved_tensors))))
        values = values.to(torch.promote_types(values.dtype, grad.dtype)).requires_grad_()
        return None, *gradients_of(ctx.reduce, [values], grad, [True]), None, None


def _bypassing(result: Tensor, form: Form, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    if form.is_detached or not result.requires_grad:
        return result.detach()
    others, options = mapped((args[1:], kwargs), Tensor, Tensor.clone)

    def reduce(values: Tensor) -> Tensor:
        found = func(values, *others, **options)
        return found if isinstance(found, Tensor) else found[0]

    form.sources[0].has_loss = True
    return _Bypass.apply(result, args[0], form, reduce)


# Below autograd


def _view(lazy: Lazy, view: Callable[[Tensor], Any], like: Tensor, is_tracked: bool) -> Lazy:
    found = Lazy(lazy.memory, like, lazy.place, is_tracked)
    if lazy.anchor is not None:
        found.anchor, found.path = lazy.anchor, (*lazy.path, view)
    elif 2 * like.numel() <= lazy.memory.form.like.numel():
        found.anchor = like
    return found


def _views(func: Any, lazy: Lazy, args: Any, kwargs: dict[str, Any]) -> Lazy | list[Lazy]:
    def view(tensor: Tensor, index: int | None = None) -> Any:
        found = func(tensor, *args, **kwargs)
        return found if index is None else found[index]

    is_tracked = lazy.is_tracked and torch.is_grad_enabled() and func is not aten.detach.default
    if isinstance(found := view(lazy.like), Tensor):
        return _view(lazy, view, found, is_tracked)
    return [_view(lazy, functools.partial(view, index=k), like, is_tracked) for k, like in enumerate(found)]


def _put_off(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """An operator's result, or None if that needs the values of its lazy tensors."""
    name, lazy = func.overloadpacket.__name__, args[0] if args else None
    if name in _VIEWS and isinstance(lazy, Lazy):
        is_waiting = lazy.memory.values is None and func is not aten.view.dtype
        return _views(func, lazy, args[1:], kwargs) if is_waiting else None
    names, is_recorded = private.aliases(func), torch.is_grad_enabled()
    writes_others, is_random = any(list(names.values())[1:]), torch.Tag.nondeterministic_seeded in func.tags
    if writes_others or is_random or private.has_transform():
        return None
    with torch.overrides.enable_reentrant_dispatch(), private.without_subclass_dispatch(), _recording():
        if torch.Tag.pointwise in func.tags or name in ("_to_copy", "_softmax", "_log_softmax"):
            return _element_wise(name, func, args, kwargs, is_recorded)
        if not isinstance(lazy, Lazy) or instances((args[1:], kwargs), Lazy):
            return None
        options = dict(zip(list(names)[1:], args[1:])) | kwargs
        form = _form(lazy, is_recorded)
        found = form and reductions.of_operator(name, func, form, options)
        if form is None or found is None:
            return None
        if isinstance(found, Form):
            return Lazy(_Memory(found), found.like, lazy.place, not found.is_detached)
        first, *indices = (found,) if isinstance(found, Tensor) else found
        twin = _bypassing(first, form, func, args, kwargs)
    first = twin.detach().clone()
    if twin.requires_grad:
        # If the caller goes on with `first`, as one of torch's own functions may, backward needs the logits.
        status = form.sources[0].status
        vars(first)[_TWIN], status.unannounced = (twin, status), form.like.shape
    return (first, *indices) if indices else first


def _element_wise(name: str, func: Any, args: Any, kwargs: Any, is_recorded: bool) -> Lazy | None:
    """Puts off an operator that treats each token alone. One that works in place changes a memory's form."""
    lazies, is_in_place = instances(args, Lazy), name.endswith("_")
    if instances(kwargs, Tensor) or not lazies or (is_in_place and args[0] is not lazies[0]):
        return None
    known = {id(lazy): _form(lazy, is_recorded) for lazy in lazies}
    if None in known.values():
        return None
    operands = [known.get(id(value), value) for value in args]
    operands = operands if is_recorded else mapped(operands, Tensor, Tensor.detach)
    options = dict(kwargs)
    layout, extra = options.pop("memory_format", None), []
    if "softmax" in name:
        layout, extra = torch.contiguous_format, [1, operands.pop()]
        if not operands[0].is_words(operands.pop()):
            return None
    if options.get("pin_memory") or layout not in (None, torch.preserve_format, torch.contiguous_format):
        return None

    def operator(first: Any, *others: Any) -> Tensor:
        return func(first.clone() if is_in_place else first, *others, *extra, **options)

    kind = name.rstrip("_") if not options or name == "_to_copy" else "an operator with options"
    form = forms.applied(kind, operator, operands, layout is torch.contiguous_format)
    if form is None or not is_in_place:
        return form and Lazy(_Memory(form), form.like, lazies[0].place, not form.is_detached)
    lazy, memory = args[0], args[0].memory
    # The write must reach all of the memory, and autograd must see it as the memory's other views will.
    if lazy.like.numel() < memory.form.like.numel() or (memory.is_tracked and operands[0].is_detached):
        return None
    memory.form, memory.part, memory.writes = form._replace(like=lazy.like), None, memory.writes + 1
    memory.uses = [source.use for source in form.sources]
    memory.is_tracked = lazy.is_tracked = not form.is_detached
    return lazy


def _on_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    aliases = private.aliases(func)
    changes_layout = torch.Tag.inplace_view in func.tags and isinstance(args[0], Lazy)  # such as `squeeze_`
    if changes_layout and args[0].requires_grad and args[0]._base is not None:
        raise RuntimeError(
            f"{func} cannot change the layout of a view of a fused model's logits, since autograd would not "
            "follow. Use the form without an underscore, which returns a new view."
        )

    def real(name: str, value: Any) -> Any:
        is_written = aliases[name] is not None and aliases[name].is_write and not changes_layout
        is_shared = func.namespace != "aten" or (aliases[name] is not None and not is_written)
        return mapped(value, Lazy, lambda lazy: _value(lazy, is_shared, is_written))

    found = func(*map(real, aliases, args), **{name: real(name, value) for name, value in kwargs.items()})
    if changes_layout:
        with torch.overrides.enable_reentrant_dispatch(), private.without_subclass_dispatch():
            _assign(args[0], found)
    return found


class _Logits(torch.autograd.Function):
    """The linear layer, whose result is lazy."""

    @staticmethod
    def forward(ctx: Any, form: Form, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.set_materialize_grads(False)
        ctx.status = form.sources[0].status
        return Lazy(_Memory(form), form.like, hidden.device, not form.is_detached)

    @staticmethod
    @private.untraced_once_imported
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        if ctx.status.is_fused:
            ctx.status.tell(False, "the gradient of all its logits was computed")
        (hidden, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        rows = grad.reshape(-1, len(weight))
        return (
            None,
            linear(grad, weight.to(grad.dtype).t()) if wanted[1] else None,
            linear(rows.t(), hidden.reshape(len(rows), -1).to(grad.dtype).t()) if wanted[2] else None,
            rows.sum(0) if wanted[3] else None,
        )


def lazy_linear(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, status: Status, is_sharded: bool
) -> Lazy:
    """`linear(hidden, weight, bias)`, for checked arguments whose product has `dtype`."""
    with _recording(torch.is_grad_enabled()):
        source = Source(hidden, weight, bias, status, is_sharded)
        form = forms.of_head(source, dtype)._replace(is_detached=not source.is_trained)
        return _Logits.apply(form, source.hidden, source.weight, source.bias)
