"""An activation that waits for the product that makes it a gate."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stepfuse.bridge.tensors import private
from stepfuse.nn.fusion.deferred import Deferred, Pending, defer
from stepfuse.nn.layers import elementwise, gates

PRODUCTS = (Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul)
ACTIVATIONS = (functional.silu, functional.gelu)


class _Gate(Pending):
    def __init__(self, activation: Callable[..., Tensor], gated: Callable[..., Tensor], gate: Tensor) -> None:
        super().__init__(activation, [gate])
        self._gated = gated

    def absorb(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        others = [arg for arg in args if isinstance(arg, Tensor) and not isinstance(arg, Deferred)]
        if func in PRODUCTS and (len(args), len(others), kwargs) == (2, 1, {}) and self.is_waiting():
            return self._gated(self.inputs[0], others[0])
        return None


def defer_activation(func: Any, input: Tensor, inplace: bool = False, **options: Any) -> Deferred | None:
    """`silu` or `gelu`, deferred; or None if it is better computed now."""
    if inplace or options.get("approximate", "none") not in ("none", "tanh") or private.has_forward_mode():
        return None
    if not (gates.is_worth_fusing(input) and input.requires_grad):
        return None
    like = torch.empty(input.shape, dtype=input.dtype, device="meta")
    if func is functional.silu:
        return defer(_Gate(func, gates.swiglu, input), like)
    activation, gated = (
        functools.partial(function, **options) for function in (elementwise.gelu, gates.geglu)
    )
    return defer(_Gate(activation, gated, input), like)
