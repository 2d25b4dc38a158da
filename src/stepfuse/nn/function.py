"""Calls a formula on tensors and numbers: checks them, promotes their types, and finds the operator."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from stepfuse.bridge.tensors import private
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.lang.formula import Formula, Operator, Signature
from stepfuse.lang.tracing import split
from stepfuse.nn import autograd
from stepfuse.nn.fused import FLOATS
from stepfuse.nn.invocation import Invocation
from stepfuse.runtime.cache import Cache
from stepfuse.runtime.formulas import common_shape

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


def _result_type(tensors: Collection[Tensor]) -> torch.dtype:
    """As in torch: the floats with dimensions decide, then the 0-d floats, then the default."""
    floats = [tensor for tensor in tensors if tensor.dtype in FLOATS]
    dtypes = {tensor.dtype for tensor in floats if tensor.ndim} or {tensor.dtype for tensor in floats}
    return functools.reduce(torch.promote_types, dtypes) if dtypes else torch.get_default_dtype()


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


class _Site:
    """What follows from the shapes, types and devices of a call's tensors."""

    def __init__(self, tensors: Mapping[str, Tensor], dtype: torch.dtype | None) -> None:
        for name, tensor in tensors.items():
            _require_real(name, tensor)
        self._device = _common_device(tensors)
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        self.signature = Signature.of(shapes, common_shape(shapes, torch.broadcast_shapes))
        self._dtype = dtype or _result_type(tensors.values())
        self._outputs: dict[Operator, tuple[Any, ...]] = {}

    def invocation(self, operator: Operator, numbers: Mapping[str, Any]) -> Invocation:
        if operator not in self._outputs:
            shapes = map(self.signature.output_shape, operator.outputs)
            self._outputs[operator] = tuple([(shape, self._dtype) for shape in shapes])
        compute = "float64" if self._dtype is torch.float64 else "float32"
        return Invocation(
            operator, self.signature.shape, self._device, compute, self._outputs[operator], numbers
        )


_sites: Cache[_Site] = Cache(1024)


def _site(tensors: Mapping[str, Tensor], dtype: torch.dtype | None) -> _Site:
    try:
        key = (
            dtype,
            torch.get_default_dtype(),
            *[(n, t.shape, t.dtype, t.device, t.layout) for n, t in tensors.items()],
        )
        found = _sites.take(key)
    except (RuntimeError, TypeError):  # a nested tensor has no shape, and a traced size has no hash
        return _Site(tensors, dtype)
    return _sites.put(key, found or _Site(tensors, dtype))


@private.untraced_once_imported
def evaluate(formula: Formula, values: Mapping[str, Any], dtype: torch.dtype | None = None) -> Any:
    """What the formula returns for these arguments, in `dtype` or else in the promoted type."""
    tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
    others = {name: _wrapped(value) for name, value in values.items() if name not in tensors}
    arguments, numbers = split(others, _read) if others else ((), {})
    if not tensors:
        raise TypeError(f"{formula.name} was given no tensor. Pass at least one torch tensor.")
    site = _site(tensors, dtype)
    operator = formula.trace(site.signature, arguments, numbers)
    outputs = autograd.apply(site.invocation(operator, numbers), list(tensors.values()))
    return outputs if operator.is_tuple else outputs[0]
