"""Logits that are computed only if someone reads them.

A call that a handler knows gives another lazy tensor, or a reduction. Any other call computes the logits,
with autograd's ordinary graph, and goes on with real tensors.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from stepfuse.bridge.tensors import private, private_sharded
from stepfuse.nn.head import forms, reductions  # noqa: F401  (both register handlers)
from stepfuse.nn.head.forms import Call, Form
from stepfuse.nn.head.pending import Pending, instances, mapped, recording
from stepfuse.nn.head.product import Product
from stepfuse.nn.head.source import Source, Status
from stepfuse.nn.layers.linear import linear

_PROPERTIES = "shape dtype device layout ndim nbytes requires_grad grad_fn is_leaf _base"
_KINDS = "is_cpu is_cuda is_meta is_mps is_nested is_sparse is_quantized"
_METHODS = "size dim ndimension numel nelement element_size is_floating_point is_complex get_device __len__"
# The questions that a tensor can answer without its values.
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in f"{_PROPERTIES} {_KINDS}".split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    torch.is_floating_point,
    torch.numel,
}
_IN_PLACE = {
    getattr(Tensor, name): getattr(Tensor, twin)
    for twin, names in {
        "mul": ("mul_", "__imul__"),
        "div": ("div_", "__itruediv__"),
        "add": ("add_", "__iadd__"),
        "sub": ("sub_", "__isub__"),
        "tanh": ("tanh_",),
        "masked_fill": ("masked_fill_",),
    }.items()
    for name in names
}
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_signature = functools.cache(inspect.signature)


class _Defer(torch.autograd.Function):
    """Puts a lazy tensor in the graph, for a custom autograd function, which takes it as it is."""

    @staticmethod
    def forward(ctx: Any, pending: Pending, *inputs: Tensor) -> Tensor:
        ctx.pending, ctx.is_outdated, pending.node = pending, False, weakref.ref(ctx)
        ctx.set_materialize_grads(False)
        like = pending.form.like
        # It claims its device, but is on none. So `other.data = lazy` raises, and takes no null pointer.
        lazy = private.hollow_tensor(
            Lazy, like.shape, strides=like.stride(), dtype=like.dtype, device="meta", dispatch_device=True
        )
        lazy.pending, lazy.place = pending, pending.form.rows.device
        return lazy

    @staticmethod
    @private.untraced_once_imported
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[1:]
        if grad is None:
            return (None,) * (1 + len(wanted))
        _require_current(ctx)
        if ctx.pending is not None:
            ctx.pending.compute("a custom autograd function", anew=True)
        start, ends = ctx.edges
        ends = [end for end, is_wanted in zip(ends, wanted) if is_wanted]
        found = iter(torch.autograd.grad([start], ends, [grad], True, create_graph=torch.is_grad_enabled()))
        return None, *[next(found) if is_wanted else None for is_wanted in wanted]


class _Graft(torch.autograd.Function):
    """Gives a tensor the history of another, which stands for the same values."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, other: Tensor) -> Tensor:
        ctx.is_outdated = False
        ctx.mark_dirty(tensor)
        ctx.set_materialize_grads(False)
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is not None:
            _require_current(ctx)
        return None, grad


def _require_current(ctx: Any) -> None:
    if ctx.is_outdated:
        raise RuntimeError(
            "A fused model's logits were changed in place through a view, and given to a custom autograd "
            "function. Clone them first."
        )


class Lazy(Tensor):
    """Stands for the value of a `Pending`, wherever a tensor can."""

    pending: Pending
    place: torch.device
    own_node: Any = None  # its `grad_fn`, unless a custom autograd function has since given it another
    history: Any = None  # of the real tensor, when the two last agreed

    @classmethod
    @private.untraced_once_imported
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, args, kwargs or {})
        lazies = instances((args, call.kwargs), Lazy)
        # There are none if they are in some other container. Those reach `__torch_dispatch__`.
        if not lazies or (func in _METADATA and lazies[0].pending.result is None):
            with private.without_subclass_dispatch():
                return func(*args, **call.kwargs)
        if func in (Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad):
            found: Any = _watch(call)
        elif all(lazy.pending.is_waiting() and not _has_new_history(lazy) for lazy in lazies):
            found = _in_place(call) if func in _IN_PLACE else _put_off(call, lazies)
        else:
            found = None
        return _on_real_tensors(call, lazies) if found is None else found

    @classmethod
    @private.untraced_once_imported
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.prim.device.default:
            return args[0].place
        args, kwargs = mapped((args, kwargs or {}), Lazy, lambda lazy: lazy.pending.value(str(func)))
        return func(*args, **kwargs)


def _node(lazy: Lazy) -> Any:
    with private.without_subclass_dispatch():
        return lazy.grad_fn


def _has_new_history(lazy: Lazy) -> bool:
    return _node(lazy) is not lazy.own_node


def _follow(lazy: Lazy, other: Tensor) -> None:
    with recording(True), private.without_subclass_dispatch():
        _Graft.apply(lazy, other)
    lazy.own_node = _node(lazy)


def _agree(lazy: Lazy) -> None:
    """A custom function, or a write in place, gives only one of a lazy tensor and its value a new history."""
    value = lazy.pending.result
    if _has_new_history(lazy):
        with recording(True):
            value = lazy.pending.result = _Graft.apply(value if value.requires_grad else value.data, lazy)
        lazy.own_node = _node(lazy)
    elif value.requires_grad and (lazy.history or lazy.pending.history) != (value.grad_fn, True):
        _follow(lazy, value)
    lazy.history = value.grad_fn, value.requires_grad


def _on_real_tensors(call: Call, lazies: list[Lazy]) -> Any:
    reader = getattr(call.func, "__name__", "a call")
    reader = getattr(call.func, "__self__", call.func).__name__ if reader == "__get__" else reader
    for lazy in lazies:
        lazy.pending.value(reader)
        node, is_own = lazy.own_node, not _has_new_history(lazy)
        _agree(lazy)
        if is_own and node is not None and node is not lazy.own_node and not torch.is_grad_enabled():
            node.is_outdated = True  # this may be a custom function's forward, which has taken that node
    args, kwargs = mapped((call.args, call.kwargs), Lazy, lambda lazy: lazy.pending.result)
    result = call.func(*args, **kwargs)
    for lazy in lazies:
        _agree(lazy)
    return result


def _new(call: Call, form: Form, source: Source, is_recorded: bool) -> Lazy:
    def put_aside(tensor: Tensor) -> Any:
        return tensor.pending if isinstance(tensor, Lazy) else tensor

    pending = Pending(
        Call(call.func, *mapped((call.args, call.kwargs), Tensor, put_aside)), form, source, is_recorded
    )
    with torch.set_grad_enabled(is_recorded and not form.is_detached), private.without_subclass_dispatch():
        lazy = _Defer.apply(pending, *instances((call.args, call.kwargs), Tensor))
    lazy.own_node = _node(lazy)
    return lazy


def _piece(func: Any, index: int, *args: Any, **kwargs: Any) -> Tensor:
    return func(*args, **kwargs)[index]


def _put_off(call: Call, lazies: list[Lazy]) -> Any:
    """The call's result, or None if that needs the logits."""
    func, args, kwargs, _ = call
    kwargs = {_NUMPY_NAMES.get(name, name): value for name, value in kwargs.items()}
    args = args or ((kwargs.pop("input"),) if "input" in kwargs else ())
    if (handler := forms.HANDLERS.get(func)) is None or not args or private.has_transform():
        return None
    call = Call(func, *mapped((args, kwargs), Lazy, lambda lazy: lazy.pending.form))
    try:
        first = _signature(handler).bind(call, *call.args, **call.kwargs).arguments.get("form")
    except TypeError:  # an argument that the handler does not cover
        return None
    if first is not None and not isinstance(first, Form):
        return None
    source, is_recorded = lazies[0].pending.source, torch.is_grad_enabled()
    is_detached = not is_recorded or all(lazy.pending.form.is_detached for lazy in lazies)
    # What one reduction computes, a later one may need the gradient of.
    with recording(bool(source.trained) or is_recorded):
        found = handler(call._replace(is_detached=is_detached), *call.args, **call.kwargs)
        if found is call.args[0]:
            return args[0]
        if found is None or (isinstance(found, list) and any(form is None for form in found)):
            return None
        if not isinstance(found, (Form, list)):
            results = [
                t.detach() if is_detached else t for t in ([found] if isinstance(found, Tensor) else found)
            ]
            source.has_loss |= results[0].requires_grad
            return results[0] if isinstance(found, Tensor) else type(found)(results)
        # The call may be repeated much later, when its other tensors have changed.
        args, kwargs = mapped((args, kwargs), Tensor, lambda t: t if isinstance(t, Lazy) else t.clone())
        results = []
        for index, form in enumerate(found if isinstance(found, list) else [found]):
            step = functools.partial(_piece, func, index) if isinstance(found, list) else func
            form = form._replace(is_detached=True) if source.trained and not is_recorded else form
            results.append(_new(Call(step, args, kwargs), form, source, is_recorded))
    return tuple(results) if isinstance(found, list) else results[0]


def _in_place(call: Call) -> Lazy | None:
    """`logits /= temperature` and its kin, for logits that share their memory with no other lazy tensor."""
    lazy = call.args[0]
    if not isinstance(lazy, Lazy) or (lazy.own_node is not None and not torch.is_grad_enabled()):
        return None
    pending = lazy.pending
    if pending.base is not None or pending.parts or any(child.base is pending for child in pending.children):
        return None
    changed = _put_off(call._replace(func=_IN_PLACE[call.func]), instances((call.args, call.kwargs), Lazy))
    if changed is None or (changed.shape, changed.dtype) != (lazy.shape, lazy.dtype):
        return None
    lazy.pending = changed.pending
    _follow(lazy, changed)
    return lazy


def _watch(call: Call) -> RemovableHandle | None:
    """Hooks on the logits' gradient need the logits, unless they only wait for backward to begin."""
    watched = instances(call.args[1] if call.func is torch.autograd.grad else call.args[0], Lazy)
    hook = call.args[-1] if call.func is Tensor.register_hook else None
    if (
        private_sharded.is_fsdp_hook(hook)
        and watched[0].pending.result is None
        and watched[0].pending.source.trained
    ):
        return watched[0].pending.source.trained[0].register_hook(hook)
    if not private_sharded.is_fsdp_hook(hook) and any(lazy.pending.is_bypassed() for lazy in watched):
        raise RuntimeError(
            f"{call.func.__name__}() would miss the loss's gradient, since a fused model computes its loss "
            "without the logits. Call retain_grad() on the logits before the loss is taken, or register any "
            "forward hook on the model's head, which then computes them."
        )
    return None


def _linear(dtype: torch.dtype, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        return linear(hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


def lazy_linear(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, status: Status, is_sharded: bool
) -> Lazy:
    """`linear(hidden, weight, bias)`, for checked arguments whose product has `dtype`."""
    is_recorded = torch.is_grad_enabled()
    with recording(is_recorded):
        source = Source(hidden, weight, bias, status, is_sharded)
        product = Product(source.hidden.view(-1, hidden.shape[-1]), source.weight, source.bias, dtype, source)
        call = Call(functools.partial(_linear, dtype), (source.hidden, source.weight, source.bias), {})
        return _new(call, forms.whole(product, hidden.shape[:-1]), source, is_recorded)
