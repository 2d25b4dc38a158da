"""Gradients by running a function again under autograd, for what a fast backward pass cannot give."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def gradients_of(
    function: Callable[..., Tensor],
    tensors: Sequence[Tensor | None],
    upstream: Tensor,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The wanted tensors' gradients, which have gradients of their own if autograd is recording."""
    is_recording = torch.is_grad_enabled()
    with torch.enable_grad():
        # One tensor may depend on another, as on a tied weight. Views keep that path out of these gradients.
        views = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
        result = function(*views)
    leaves = [view for view in itertools.compress(views, wanted) if view is not None]
    found = iter(torch.autograd.grad(result, leaves, upstream, create_graph=is_recording))
    return [next(found) if flag else None for flag in wanted]
