"""Calls a formula on tensors and numbers: checks them, promotes their types, and finds the operator."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.lang.formula import Formula, fact_value
from stepfuse.lang.tracing import split
from stepfuse.nn import autograd, operators
from stepfuse.nn.fused import FLOATS

_SYMBOLS = (torch.SymFloat, torch.SymInt)


def _require_real(name: str, tensor: Tensor) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"{name} is a {kind} tensor. Give a dense one.")
    dtype = tensor.dtype
    if dtype not in FLOATS and (dtype.is_floating_point or dtype.is_complex or tensor.is_quantized):
        raise TypeError(f"{name} has dtype {dtype}. Convert it to float16, bfloat16, float32 or float64.")


def _common_device(tensors: Mapping[str, Tensor]) -> torch.device:
    """As in torch, a 0-d tensor on the CPU goes with any device."""
    placed = {name: tensor for name, tensor in tensors.items() if tensor.ndim or not tensor.is_cpu}
    (first, lead), *rest = (placed or tensors).items()
    for name, tensor in rest:
        if tensor.device != lead.device:
            raise ValueError(f"{name} is on {tensor.device}, but {first} is on {lead.device}. Move one.")
    return lead.device


def _common_shape(tensors: Mapping[str, Tensor]) -> tuple[int, ...]:
    first, *rest = shapes = [tensor.shape for tensor in tensors.values()]
    if all(shape == first for shape in rest if len(shape)):
        return tuple(first)
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except (RuntimeError, ValueError):
        listed = ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(f"The shapes of {listed} do not broadcast together. Reshape one of them.") from None


def _result_type(tensors: Collection[Tensor]) -> torch.dtype:
    """As in torch: the floats with dimensions decide, then the 0-d floats, then the default."""
    floats = [tensor for tensor in tensors if tensor.dtype in FLOATS]
    dtypes = {tensor.dtype for tensor in floats if tensor.ndim} or {tensor.dtype for tensor in floats}
    return functools.reduce(torch.promote_types, dtypes) if dtypes else torch.get_default_dtype()


def _size_of(tensors: Mapping[str, Tensor], names: list[str]) -> int:
    return math.prod(_common_shape({name: tensors[name] for name in names}))


def _number(name: str, value: Any) -> tuple[Any, bool]:
    if isinstance(value, Tensor):
        raise TypeError(f"{name} is a tensor inside a sequence. Pass it as an argument of its own.")
    if math.prod(value.shape) != 1:
        raise TypeError(f"{name} is a {type(value).__name__} of shape {value.shape}. Give a torch tensor.")
    return TORCH.number(name, value)


class _Symbol:
    """Carries a number that `torch.compile` traces through `split`, which takes it for a 0-d array."""

    shape = ()

    def __init__(self, value: Any) -> None:
        self.value = value


def _read(name: str, value: Any) -> tuple[Any, bool]:
    return (value.value, True) if isinstance(value, _Symbol) else _number(name, value)


def _wrapped(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return [_wrapped(item) for item in value]
    return _Symbol(value) if isinstance(value, _SYMBOLS) else value


@autograd.untraced
def evaluate(formula: Formula, values: Mapping[str, Any], dtype: torch.dtype | None = None) -> Any:
    """What the formula returns for these arguments, in `dtype` or else in the promoted type."""
    tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
    others = {name: _wrapped(value) for name, value in values.items() if name not in tensors}
    arguments, numbers = split(others, _read)
    if not tensors:
        raise TypeError(f"{formula.name} was given no tensor. Pass at least one torch tensor.")
    for name, tensor in tensors.items():
        _require_real(name, tensor)
    device, shape = _common_device(tensors), _common_shape(tensors)
    dtype = dtype or _result_type(tensors.values())
    compute = torch.float64 if dtype is torch.float64 else torch.float32

    names = tuple(tensors)
    graph = formula.trace(names, arguments, numbers)
    operator = operators.from_graph(graph, names)
    for name in operator.facts:
        numbers[name] = fact_value(name, math.prod(shape), functools.partial(_size_of, tensors))
    call = operators.Invocation(operator, shape, device, compute, (dtype,) * len(operator.outputs), numbers)
    outputs = autograd.apply(call, list(tensors.values()))
    return outputs if graph.is_tuple else outputs[0]
