"""torch's operators that a region can hold, as formulas with torch's signatures.

Each raises `TypeError` for arguments that it does not cover, and that call then stays torch's.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stepfuse.lang import functions, reductions, rows
from stepfuse.lang.expr import Expr, Value
from stepfuse.rules import layers


def _require(condition: bool) -> None:
    if not condition:
        raise TypeError("these arguments are for torch")


def _require_last_axis(x: Expr, dim: Any) -> None:
    axes = list(dim) if isinstance(dim, (tuple, list)) else [dim]
    _require(all(type(axis) is int for axis in axes) and axes in ([-1], [x.ndim - 1]))


def _activation(formula: Callable[[Expr], Expr]) -> Callable[..., Expr]:
    return lambda input, inplace=False: formula(input)  # a call that works in place never gets here


def _gelu(input: Expr, approximate: str = "none") -> Expr:
    return layers.gelu_tanh(input) if approximate == "tanh" else layers.gelu(input)


def _power(input: Expr, exponent: float) -> Expr:
    _require(type(exponent) in (int, float) and exponent in (-2, -1, -0.5, 0.5, 2, 3, 4))
    return input**exponent


def _mean(input: Expr, dim: Any, keepdim: bool) -> Expr:
    _require_last_axis(input, dim)
    _require(keepdim is True)
    return reductions.mean(input, -1)


def _sum(input: Expr, dim: Any, keepdim: bool) -> Expr:
    _require_last_axis(input, dim)
    _require(keepdim is True)
    return reductions.sum(input, -1)


def _variance(
    input: Expr, dim: Any, unbiased: bool = True, keepdim: bool = False, correction: int = 1
) -> Expr:
    _require(unbiased is False or (type(correction) is int and correction == 0))
    return _mean((input - _mean(input, dim, keepdim)) ** 2, dim, keepdim)


def _softmax(input: Expr, dim: Any, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Expr:
    _require_last_axis(input, dim)
    _require(type(_stacklevel) is int and dtype in (None, torch.float32))
    return layers.softmax(input, log=False)


def _layer_norm(
    input: Expr,
    normalized_shape: Sequence[int],
    weight: Expr | None = None,
    bias: Expr | None = None,
    eps: Value = 1e-5,
) -> Expr:
    _require(len(normalized_shape) == 1)
    return layers.layer_norm(input, weight, bias, eps)


def _rms_norm(
    input: Expr, normalized_shape: Sequence[int], weight: Expr | None = None, eps: Value | None = None
) -> Expr:
    _require(len(normalized_shape) == 1)
    return layers.rms_norm(input, weight, torch.finfo(torch.float32).eps if eps is None else eps)


def rotate_half(x: Tensor) -> Tensor:
    """The halves `(a, b)` of the last axis as `(-b, a)`."""
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def rotate_pairs(x: Tensor) -> Tensor:
    """Each pair `(a, b)` of neighbours along the last axis as `(-b, a)`."""
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


def dropout(x: Tensor, p: float, seed: Tensor) -> Tensor:
    """Dropout that has been given its seed. Outside a region, torch draws the mask."""
    return functional.dropout(x, p)


def spellings(names: str) -> list[Any]:
    """The targets by which a graph may call the operators with these names: functions, and methods' names."""
    owners = (torch, functional, operator)
    found = [getattr(owner, name) for name in names.split() for owner in owners if hasattr(owner, name)]
    return [*found, *names.split()]


def _table(formulas: dict[str, Callable[..., Expr]]) -> dict[Any, Callable[..., Expr]]:
    return {target: formula for names, formula in formulas.items() for target in spellings(names)}


CASTS = frozenset(spellings("to type type_as float half bfloat16"))

# These give torch's very bits. One of them alone is therefore left to torch.
EXACT = {
    **_table(
        {
            "add": operator.add,
            "sub": operator.sub,
            "mul": operator.mul,
            "div truediv": operator.truediv,
            "neg": operator.neg,
            "abs": operator.abs,
            "square": lambda input: input * input,
            "relu": _activation(layers.relu),
            "clamp clip": lambda input, min=None, max=None: functions.clip(input, min, max),
            "masked_fill": lambda input, mask, value: functions.where(mask, value, input),
            "to": lambda input, dtype: input,
            "contiguous": lambda input: input,
        }
    ),
    torch.where: functions.where,
    rotate_half: rows.rotate_half,
    rotate_pairs: rows.rotate_pairs,
}
# These need whole rows of the region's own shape.
ALONG_ROWS = {
    **_table({"mean": _mean, "sum": _sum, "var": _variance, "softmax": _softmax}),
    **{functional.layer_norm: _layer_norm, functional.rms_norm: _rms_norm, torch.rms_norm: _rms_norm},
    **{rotate_half: rows.rotate_half, rotate_pairs: rows.rotate_pairs, dropout: layers.dropout},
}
FORMULAS: dict[Any, Callable[..., Expr]] = {
    **EXACT,
    **ALONG_ROWS,
    **_table(
        {name: getattr(functions, name) for name in ("sqrt", "rsqrt", "exp", "log", "log1p", "tanh", "erf")}
    ),
    **_table({name: _activation(getattr(layers, name)) for name in ("silu", "mish", "selu")}),
    **_table({"sigmoid": layers.sigmoid, "gelu": _gelu, "pow": _power, "reciprocal": lambda x: 1 / x}),
}
# torch's own gradients of these read the operands, so a model cannot have overwritten them.
SAVE_OPERANDS = frozenset(spellings("pow square abs log log1p erf silu gelu mish layer_norm"))
