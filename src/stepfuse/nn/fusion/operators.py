"""torch's operators that a region can hold, as formulas with torch's signatures.

Each raises `TypeError` for arguments that it does not cover, and that call then stays torch's.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from stepfuse import backends
from stepfuse.bridge.tensors.private_capture import is_fake, storage_id
from stepfuse.ir.extents import ELEMENT, TENSOR
from stepfuse.ir.graph import Node, source
from stepfuse.lang import functions
from stepfuse.lang.expr import Expr, tracing
from stepfuse.lang.tracing import Paths, Ranks
from stepfuse.nn.fusion.nodes import calls, example, outline, spellings
from stepfuse.nn.layers.dropout import DROPOUT
from stepfuse.rules import layers

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_READABLE = (*_FLOATS, torch.bool, torch.int64)
_SYMBOLS = (torch.SymInt, torch.SymFloat)
_SHORTEST_ROW = 16
_EPSILON: Any = torch.finfo(torch.float32).eps


def _require(condition: bool) -> None:
    if not condition:
        raise TypeError("these arguments are for torch")


def _is_last_axis(x: Expr, dim: Any) -> bool:
    axes = list(dim) if isinstance(dim, (tuple, list)) else [dim]
    return all(type(axis) is int for axis in axes) and axes in ([-1], [x.ndim - 1])


def _activation(formula: Callable[[Expr], Expr]) -> Callable[..., Expr]:
    return lambda input, inplace=False: formula(input)  # a call that works in place never gets here


def _gelu(input: Expr, approximate: str = "none") -> Expr:
    return layers.gelu_tanh(input) if approximate == "tanh" else layers.gelu(input)


def _power(input: Expr, exponent: float) -> Expr:
    _require(type(exponent) in (int, float) and exponent in (-2, -1, -0.5, 0.5, 2, 3, 4))
    return input**exponent


def _sum(input: Expr, dim: Any, keepdim: bool) -> Expr:
    _require(_is_last_axis(input, dim) and keepdim is True)
    return functions.sum(input, -1)


def _mean(input: Expr, dim: Any, keepdim: bool) -> Expr:
    return _sum(input, dim, keepdim) / input.shape[-1]


def _variance(input: Expr, dim: Any, unbiased: Any = True, keepdim: Any = False, correction: Any = 1) -> Expr:
    _require(unbiased is False or (type(correction) is int and correction == 0))
    return _mean((input - _mean(input, dim, keepdim)) ** 2, dim, keepdim)


def _softmax(input: Expr, dim: Any, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Expr:
    _require(_is_last_axis(input, dim) and type(_stacklevel) is int and dtype in (None, torch.float32))
    return layers.softmax(input, log=False)


def _layer_norm(
    input: Expr, normalized_shape: Any, weight: Expr | None = None, bias: Expr | None = None, eps: Any = 1e-5
) -> Expr:
    _require(len(normalized_shape) == 1)
    return layers.layer_norm(input, weight, bias, eps)


def _rms_norm(input: Expr, normalized_shape: Any, weight: Expr | None = None, eps: Any = None) -> Expr:
    _require(len(normalized_shape) == 1)
    return layers.rms_norm(input, weight, _EPSILON if eps is None else eps)


def rotate_half(x: Tensor) -> Tensor:
    """The halves `(a, b)` of the last axis as `(-b, a)`."""
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def rotate_pairs(x: Tensor) -> Tensor:
    """Each pair `(a, b)` of neighbours along the last axis as `(-b, a)`."""
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


def dropout(x: Tensor, p: float, seed: Tensor) -> Tensor:
    """Dropout that has been given its seed. It has one mask, within a region or not."""
    return DROPOUT.run(x, p=p, seed=seed)


def _table(formulas: dict[str, Callable[..., Expr]]) -> dict[Any, Callable[..., Expr]]:
    return {target: formula for names, formula in formulas.items() for target in spellings(names)}


TRANSPOSES = spellings("transpose permute")
LAYOUTS = TRANSPOSES | {"contiguous"}

# These give torch's very bits.
_EXACT: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    "div truediv": operator.truediv,
    "square": lambda input: input * input,
    "relu": _activation(layers.relu),
    "clamp clip": lambda input, min=None, max=None: functions.clip(input, min, max),
    "masked_fill": lambda input, mask, value: functions.where(mask, value, input),
    "to": lambda input, dtype: input,
    "contiguous": lambda input: input,
}
_OTHERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(functions, name) for name in ("sqrt", "rsqrt", "exp", "log", "log1p", "tanh", "erf")},
    **{name: _activation(getattr(layers, name)) for name in ("silu", "mish", "selu", "hardswish")},
    **{"sigmoid": layers.sigmoid, "gelu": _gelu, "pow": _power, "reciprocal": lambda input: 1 / input},
    "addcmul": lambda input, tensor1, tensor2: input + tensor1 * tensor2,
}
# These need whole rows of the region's own shape.
ALONG_ROWS: dict[Any, Any] = {
    **_table({"mean": _mean, "sum": _sum, "var": _variance, "softmax": _softmax}),
    **{functional.layer_norm: _layer_norm, functional.rms_norm: _rms_norm, torch.rms_norm: _rms_norm},
    **{rotate_half: functions.rotate_half, rotate_pairs: functions.rotate_pairs, dropout: layers.dropout},
}
_FORMULAS = {**_table(_EXACT | _OTHERS), **ALONG_ROWS, torch.where: functions.where}
# One of these alone gains nothing. For the last two torch saves the result, as its reader may do anyway.
TORCHS_ALONE = {*_table(_EXACT), torch.where, *spellings("sigmoid softmax")}


def rounded_as(value: Node, dtype: torch.dtype) -> Node:
    return value if dtype is torch.float32 else functions.rounded(Expr(value), dtype).node


def expression(node: fx.Node, ndim: int, read: Callable[[fx.Node], Node]) -> Node:
    """The node's value, rounded as torch rounds it, from what `read` gives for its operands."""
    if calls(node, LAYOUTS):
        return read(node.all_input_nodes[0])
    token = tracing.set(Paths({}, Ranks(ndim), counts_steps=False))
    try:
        operands: Any = {item: Expr(read(item)) for item in node.all_input_nodes}
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), operands.get)
        return rounded_as(_FORMULAS[node.target](*args, **kwargs).node, example(node).dtype)
    finally:
        tracing.reset(token)


def _is_readable(tensor: Any, device: torch.device) -> bool:
    """Whether kernels read it as fast as torch does, which takes dense rows of some length."""
    if not (is_fake(tensor) and tensor.device == device and tensor.dtype in _READABLE):
        return False
    sizes = list(map(str, tensor.shape))
    if sizes[-1:] in ([], ["1"]):
        return "0" not in sizes
    is_short = sizes[-1].isdigit() and int(sizes[-1]) < _SHORTEST_ROW and not backends.forced()
    return str(tensor.stride(-1)) == "1" and "0" not in sizes and not is_short


def is_formula(node: fx.Node) -> bool:
    """Whether a region can compute this node."""
    result = example(node)
    if not (calls(node, _FORMULAS) and is_fake(result) and result.dtype in _FLOATS and result.ndim):
        return False
    operands = [item for item in map(example, node.all_input_nodes) if not isinstance(item, _SYMBOLS)]
    if result.device.type not in ("cpu", "cuda") or not operands:
        return False
    if not all(_is_readable(tensor, result.device) for tensor in (result, *operands)):
        return False
    if node.target != "contiguous" and storage_id(result) in map(storage_id, operands):  # it works in place
        return False
    if calls(node, ALONG_ROWS) and outline(node.all_input_nodes[0])[-1:] in ((), ("1",)):
        return False
    try:
        expression(node, result.ndim, lambda item: source(item.name, ELEMENT if outline(item) else TENSOR))
    except TypeError:
        return False
    return True
