"""Gated activations (Shazeer, 2020). Each is one kernel, and does not save the activation."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from stepfuse.nn.routing import Route, is_eager
from stepfuse.rules import layers

_GATED = Route(layers.gated, decisive=True, cuda=1, float32=1, bfloat16=1, float16=1)
_GELUS = {"none": layers.gelu, "tanh": layers.gelu_tanh}


def _are_usual(gate: Tensor, up: Tensor) -> bool:
    return _GATED.takes(gate) and is_eager(gate, up) and (up.shape, up.dtype) == (gate.shape, gate.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`.

    Example:
        >>> swiglu(torch.tensor([0.0, 2.0]), torch.tensor([3.0, 10.0]))
        tensor([ 0.0000, 17.6159])
    """
    if _are_usual(gate, up):
        return _GATED.run(gate, up=up, activation=layers.silu)
    return functional.silu(gate) * up


def geglu(gate: Tensor, up: Tensor, approximate: str = "none") -> Tensor:
    """`gelu(gate, approximate) * up`.

    Example:
        >>> geglu(torch.tensor([0.0, 2.0]), torch.tensor([3.0, 10.0]))
        tensor([ 0.0000, 19.5450])
    """
    if approximate in _GELUS and _are_usual(gate, up):
        return _GATED.run(gate, up=up, activation=_GELUS[approximate])
    return functional.gelu(gate, approximate=approximate) * up


def reglu(gate: Tensor, up: Tensor) -> Tensor:
    """`relu(gate) * up`.

    Example:
        >>> reglu(torch.tensor([0.0, 2.0]), torch.tensor([3.0, 10.0]))
        tensor([ 0., 20.])
    """
    if _are_usual(gate, up):
        return _GATED.run(gate, up=up, activation=layers.relu)
    return torch.relu(gate) * up


class SwiGLU(nn.Module):
    """`silu(gate) * up`, for two tensors. It has no parameters.

    Example:
        >>> SwiGLU()(*torch.tensor([2.0, 10.0]).chunk(2))
        tensor([17.6159])
    """

    def __init__(self) -> None:
        super().__init__()

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return swiglu(gate, up)


class GEGLU(nn.Module):
    """`gelu(gate, approximate) * up`, for two tensors. It has no parameters.

    Example:
        >>> GEGLU()(*torch.tensor([2.0, 10.0]).chunk(2))
        tensor([19.5450])
    """

    def __init__(self, approximate: str = "none") -> None:
        if approximate not in _GELUS:
            raise ValueError(f"approximate={approximate!r} is not supported. Give 'none' or 'tanh'.")
        super().__init__()
        self.approximate = approximate

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return geglu(gate, up, self.approximate)

    def extra_repr(self) -> str:
        return f"approximate={self.approximate!r}"
