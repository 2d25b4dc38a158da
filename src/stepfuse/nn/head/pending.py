"""A call that has been put off. Computing it repeats the calls that led to it, on real tensors."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from stepfuse.bridge.tensors import private
from stepfuse.nn.head.forms import Call, Form
from stepfuse.nn.head.source import Source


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
def recording(is_recorded: bool) -> Iterator[None]:
    """Leaves inference mode, and the inside of an operator. Both would hide what we do from autograd."""
    with torch.inference_mode(False), torch.set_grad_enabled(is_recorded):
        yield


class _Part(NamedTuple):
    """A view of a few tokens that was computed without the rest, such as the last token in generation."""

    values: Tensor
    version: object
    path: list[Callable[[Tensor], Tensor]]  # from the tensor whose memory it should share

    def is_written(self) -> bool:
        return private.version(self.values) != self.version


class Pending:
    """`func(*args, **kwargs)`, not yet computed. Lazy tensors among the arguments are `Pending` too."""

    def __init__(self, call: Call, form: Form, source: Source, is_recorded: bool) -> None:
        self.call: Any = call
        self.parents: list[Pending] = instances((call.args, call.kwargs), Pending)
        self.form: Any = form  # and `source`, until it is computed
        self.source: Any = source
        self.result: Any = None
        self.history: tuple[Any, bool] | None = None  # the result's, when it was new
        self.node: Callable[[], Any] = lambda: None  # a weak reference to its `_Defer`
        self.children: weakref.WeakSet[Pending] = weakref.WeakSet()
        self.base: Pending | None = (self.parents[0].base or self.parents[0]) if form.is_view else None
        self.parts: list[_Part] = []  # of a base
        self.part: _Part | None = None  # whose memory it shares
        self.is_few = bool(self.parents) and 2 * form.rows.numel() <= source.hidden.shape[:-1].numel()
        kind = form.rows.device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._is_recorded, self._was_bypassed = is_recorded, False
        for parent in self.parents:
            parent.children.add(self)

    def _is_overwritten(self) -> bool:
        return any(part is not self.part and part.is_written() for part in (self.base or self).parts)

    def is_bypassed(self) -> bool:
        """Whether some gradient goes to the head without passing through this tensor."""
        return self._was_bypassed if self.source is None else self.source.has_loss

    def is_waiting(self) -> bool:
        """Whether calls may still be put off. Not in a checkpoint that began since, as that runs twice."""
        if self.result is not None or self._is_overwritten():
            return False
        return private.saved_tensor_hooks() in (None, self.source.packing)

    def value(self, reader: str) -> Tensor:
        if self._is_overwritten():
            (self.base or self).compute(reader)
        elif self.result is None and not self.is_few:
            self.compute(reader)
        elif self.result is None and self.parents[0].is_few and len(self.parents) == 1:
            self.parents[0].value(reader)
        elif self.result is None:
            self._compute_alone(reader)
        return self.result

    @contextlib.contextmanager
    def _as_it_was(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(recording(self._is_recorded))
            stack.enter_context(torch.autocast(*self._autocast, cache_enabled=False))
            if private.saved_tensor_hooks() is not None:  # some checkpoint's, which counts what is saved
                stack.enter_context(saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
            yield

    def _compute_alone(self, reader: str) -> None:
        form, rows = self.form, self.form.rows.squeeze(self.form.axis)
        with self._as_it_was():
            values = form.values(rows.flatten()).view(*rows.shape, -1).movedim(-1, form.axis).contiguous()
        self.source.has_loss |= values.requires_grad
        if self.base is not None:
            path: list[Callable[[Tensor], Tensor]] = []
            step = self
            while step is not self.base:
                path.insert(0, step.call._replace(args=(None, *step.call.args[1:])).on)
                step = step.parents[0]
            self.part = _Part(values, private.version(values), path)
            self.base.parts.append(self.part)
        self._settle(values, reader, is_alone=True)

    def compute(self, reader: str, anew: bool = False) -> None:
        """Repeats the call on real tensors. With `anew`, even tokens that were computed alone are."""
        for parent in self.parents:
            parent.value(reader)
        if self.result is not None and not (anew and self.node().pending):  # a parent computes its children
            return
        if not self.parents:
            self.source.check()
            if self.source.trained:
                self.source.status.computes_all(self.form.like.shape, reader)
        self._run(reader)
        for part in filter(_Part.is_written, self.parts):
            with recording(part.values.requires_grad):
                functools.reduce(lambda tensor, step: step(tensor), part.path, self.result).copy_(part.values)
        self.parts = []

    def _run(self, reader: str) -> None:
        with self._as_it_was():
            arguments = mapped((self.call.args, self.call.kwargs), Pending, lambda parent: parent.result)
            # Views mark where this call's part of the graph ends.
            args, kwargs = arguments = mapped(arguments, Tensor, lambda tensor: tensor.view_as(tensor))
            result = self.call.func(*args, **kwargs)
            if (node := self.node()) is not None and result.requires_grad:
                ends = [
                    get_gradient_edge(t) if t.requires_grad else None for t in instances(arguments, Tensor)
                ]
                node.pending, node.edges = None, (get_gradient_edge(result), ends)
        self.part = None if self.base is None else self.parents[0].part
        self._settle(result, reader)

    def _settle(self, result: Tensor, reader: str, is_alone: bool = False) -> None:
        self._was_bypassed = self.is_bypassed()
        self.result, self.form, self.source = result, None, None
        self.history = result.grad_fn, result.requires_grad
        if self.base is None and not is_alone:
            self.call, self.parents = None, []
        for child in list(self.children):  # now, in case the result is then changed in place
            if child.base is not None and child.result is not None:
                child._run(reader)  # a part becomes a true view
            elif child.result is None:
                child.compute(reader)
