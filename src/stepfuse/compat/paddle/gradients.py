"""Which gradients a step uses. Paddle clears them to zeros, so being there does not make one count."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from stepfuse.bridge.tensors import private, private_traced
from stepfuse.optim.core.graph import Given


def is_frozen(param: Tensor) -> bool:
    """Paddle's `stop_gradient`. A plain tensor is not frozen: its gradient is set by hand."""
    return not param.requires_grad and isinstance(param, torch.nn.Parameter)


def without_frozen(params: Sequence[Tensor], given: Given | None) -> Given | None:
    """Hides the gradients of frozen parameters, on whose zeros decay and momentum would carry on."""
    frozen = [param for param in params if is_frozen(param)]
    if not frozen:
        return given
    pairs = dict(given or {id(param): (param, param.grad) for param in params})
    pairs.update({id(param): (pairs[id(param)][0], None) for param in frozen})
    return pairs


class Cleared:
    """The zeros that `clear_grad` left, known by their identity and version."""

    def __init__(self, grads: Iterable[Tensor | None] = ()) -> None:
        self._seen = {
            id(grad): (weakref.ref(grad), private.version(grad)) for grad in grads if grad is not None
        }

    def _holds(self, grad: Tensor) -> bool:
        reference, version = self._seen.get(id(grad), (None, None))
        return reference is not None and reference() is grad and private.version(grad) == version

    def are_all_of(self, grads: Iterable[Tensor | None]) -> bool:
        """Whether there are such zeros, and no other gradient. It never waits for a device."""
        return bool(self._seen) and all(grad is None or self._holds(grad) for grad in grads)


def _all_zero(grads: Iterable[Tensor]) -> bool:
    # Smallest first, so that the usual answer costs one short sweep.
    return not any(
        private.has_entries(grad) if grad.is_sparse else grad.any() for grad in sorted(grads, key=torch.numel)
    )


def _leaves(loss: Tensor) -> dict[int, Tensor]:
    """The tensors whose gradients the loss's graph accumulates, by id."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(below for below, _ in node.next_functions)
    return {id(node.variable): node.variable for node in seen if hasattr(node, "variable")}


@private.untraced
def _backward(loss: Tensor, params: Sequence[Tensor]) -> None:
    """Gives gradients to `params` alone, since the loss's other leaves may be another optimizer's."""
    own, leaves = set(map(id, params)), _leaves(loss)
    if own <= leaves.keys():
        loss.backward(inputs=params)
        return
    # `inputs` would skip a parameter that is not in the graph, as under a reentrant checkpoint or FSDP.
    others = [(leaf, leaf.grad) for key, leaf in leaves.items() if key not in own]
    try:
        for leaf, _ in others:
            leaf.grad = None
        loss.backward()
    finally:
        for leaf, grad in others:
            leaf.grad = grad


def compute_if_missing(loss: Tensor, params: Sequence[Tensor]) -> bool:
    """Runs the backward pass unless gradients have arrived already, and says whether it did."""
    grads = [param.grad for param in params if param.grad is not None]
    # By value, since FSDP and writes through `.data` fill a cleared gradient without moving its version.
    if grads and (torch.compiler.is_compiling() or not loss.requires_grad or not _all_zero(grads)):
        return False
    trainable = [param for param in params if param.requires_grad]
    if torch.compiler.is_compiling() and private_traced.traces_backward():
        loss.backward(inputs=trainable)  # without that setting, any backward pass ends the graph
        return True
    try:
        _backward(loss, trainable)
    except RuntimeError as error:
        # The zeros were the result of a backward pass, which has freed the graph.
        if not grads or "a second time" not in str(error):
            raise
        return False
    return True
