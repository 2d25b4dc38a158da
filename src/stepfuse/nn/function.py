"""Calls a formula on tensors and numbers: checks them, promotes their types, and finds the operator."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepfuse.bridge.tensors import private
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.lang.formula import Formula, Operator, Signature
from stepfuse.lang.tracing import split
from stepfuse.nn import autograd, fused, unfused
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
        self._signature = Signature.of(shapes, common_shape(shapes, torch.broadcast_shapes))
        self._dtype = dtype or _result_type(tensors.values())
        self._invocations: dict[Operator, Invocation] = {}
        self._without_others: Invocation | None = None

    def _first(self, operator: Operator) -> Invocation:
        outputs = [(self._signature.output_shape(value), self._dtype) for value in operator.outputs]
        compute = "float64" if self._dtype is torch.float64 else "float32"
        return Invocation(operator, self._signature.shape, self._device, compute, outputs, {})

    def invocation(self, formula: Formula, others: Mapping[str, Any]) -> Invocation:
        """The run of the site's one formula, with these arguments beside the tensors."""
        if not others and self._without_others is not None:
            return self._without_others
        arguments, numbers = split(others, _read)
        operator = formula.trace(self._signature, arguments, numbers)
        if operator not in self._invocations:
            self._invocations[operator] = self._first(operator)
        if not others:
            self._without_others = self._invocations[operator]
        return self._invocations[operator].with_numbers(numbers)


_sites: Cache[_Site] = Cache(4096)


def invoke(
    formula: Formula, values: Mapping[str, Any], dtype: torch.dtype | None
) -> tuple[Invocation, list[Tensor]]:
    """The run that these arguments ask for, and its tensors."""
    tensors, others = {}, {}
    for name, value in values.items():
        if isinstance(value, Tensor):
            tensors[name] = value
        else:
            others[name] = _wrapped(value)
    if not tensors:
        raise TypeError(f"{formula.name} was given no tensor. Pass at least one torch tensor.")
    try:
        looks = [(name, t.shape, t.dtype, t.device, t.layout) for name, t in tensors.items()]
        key = (formula, dtype, torch.get_default_dtype(), *looks)
        site = _sites.get(key)
    except (RuntimeError, TypeError):  # a nested tensor has no shape, and a traced size has no hash
        site = _Site(tensors, dtype)
    if site is None:
        site = _sites.put(key, _Site(tensors, dtype))
    return site.invocation(formula, others), list(tensors.values())


@private.untraced_once_imported
def evaluate(formula: Formula, values: Mapping[str, Any], dtype: torch.dtype | None = None) -> Any:
    """What the formula returns for these arguments, in `dtype` or else in the promoted type."""
    call, tensors = invoke(formula, values, dtype)
    outputs = autograd.apply(call, tensors)
    return outputs if call.operator.is_tuple else outputs[0]


def fill(formula: Formula, values: Mapping[str, Any], into: Sequence[Tensor]) -> None:
    """Writes all a formula's outputs into scratch tensors of their shapes, unseen by autograd."""
    call, tensors = invoke(formula, values, None)
    if fused.run(call, tensors, into) is None:
        call = call.derived(call.operator, [(target.shape, target.dtype) for target in into])
        for target, value in zip(into, unfused.run(call, tensors)):
            target.copy_(value)
