"""Calls a formula on tensors and numbers: checks them, promotes their types, and finds the operator."""

import dataclasses
import functools
import math
import operator
from collections.abc import Collection, Mapping, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from stepfuse import backends
from stepfuse.bridge.tensors import private
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.bridge.tensors.fingerprints import digest
from stepfuse.lang.formula import Formula, Operator, Signature
from stepfuse.lang.tracing import split
from stepfuse.nn import fused
from stepfuse.nn.fused import FLOATS, Form, Invocation, Numbers, Work
from stepfuse.runtime.formulas import axis_order, common_shape

_IMMUTABLE = frozenset({float, int, bool, str, type(None), FunctionType})

Dtypes = torch.dtype | tuple[torch.dtype, ...] | None
Orders = tuple[tuple[int, ...] | None, ...] | None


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


class _Symbol:
    """Carries a number that `torch.compile` traces through `split`, which takes it for a 0-d array."""

    shape = ()

    def __init__(self, value: Any) -> None:
        self.value = value


def _number(name: str, value: Any) -> tuple[Any, bool]:
    if isinstance(value, _Symbol):
        return value.value, True
    if isinstance(value, Tensor):
        raise TypeError(f"{name} is a tensor inside a sequence. Pass it as an argument of its own.")
    if math.prod(value.shape) != 1:
        raise TypeError(f"{name} is a {type(value).__name__} of shape {value.shape}. Give a torch tensor.")
    return TORCH.number(name, value)


def _wrapped(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return [_wrapped(item) for item in value]
    return _Symbol(value) if isinstance(value, (torch.SymFloat, torch.SymInt)) else value


class _Site:
    """What follows from the shapes, strides, types and devices of a call's tensors. It holds none of them."""

    def __init__(self, formula: Formula, values: Mapping[str, Any], dtype: Dtypes, orders: Orders) -> None:
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        if not tensors:
            raise TypeError(f"{formula.name} was given no tensor. Pass at least one torch tensor.")
        for name, tensor in tensors.items():
            _require_real(name, tensor)
        self._formula, self._device, self._orders = formula, _common_device(tensors), orders
        self._dtype = dtype or _result_type(tensors.values())
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        counts = [name for name, tensor in tensors.items() if not tensor.ndim and tensor.dtype not in FLOATS]
        self._signature = Signature.of(shapes, common_shape(shapes, torch.broadcast_shapes), counts)
        # Traced strides are not to be compared.
        self.is_plain = fused.accepts(list(tensors.values())) and not private.is_jit_tracing()
        self._inputs = [
            Form(shape, tensor.dtype, axis_order(shape, tensor.stride()) if self.is_plain else None)
            for shape, tensor in zip(shapes.values(), tensors.values())
        ]
        self._invocations: dict[Operator, Invocation] = {}
        self.last: tuple[list[Any], Work] | None = None  # the last call's other arguments, and its work

    def _invocation(self, operator: Operator) -> Invocation:
        count = len(operator.outputs)
        dtypes = self._dtype if isinstance(self._dtype, tuple) else (self._dtype,) * count
        outputs = []
        for value, dtype, order in zip(operator.outputs, dtypes, self._orders or [None] * count, strict=True):
            shape = self._signature.output_shape(value)
            if order is None and self.is_plain:
                order = next((form.order for form in self._inputs if form.shape == shape), None)
            outputs.append(Form(shape, dtype, order))
        compute = "float64" if torch.float64 in dtypes else "float32"
        return Invocation(operator, self._signature.shape, self._device, compute, self._inputs, outputs)

    def invoke(self, values: Mapping[str, Any]) -> tuple[Invocation, Numbers]:
        """The operator that the arguments beside the tensors pick, and the numbers that it reads."""
        others = {name: _wrapped(value) for name, value in values.items() if not isinstance(value, Tensor)}
        arguments, numbers = split(others, _number)
        operator = self._formula.trace(self._signature, arguments, numbers)
        if operator not in self._invocations:
            self._invocations[operator] = self._invocation(operator)
        return self._invocations[operator], numbers


def _work(
    formula: Formula,
    items: list[Any],
    names: tuple[str, ...] | None,
    dtype: Dtypes,
    orders: Orders,
    into: Sequence[Tensor] = (),
) -> tuple[Work, list[Tensor]]:
    """The work for some arguments, and their tensors. Without names, they go by position.

    A call that is like the last one with such tensors costs a digest and a look-up.
    """
    looks = digest([*items, *into] if into else items)
    key = formula, looks, names, dtype, orders, backends.forced(), torch.get_default_dtype()
    site = fused.calls.get(key)
    last = None if site is None else site.last
    if last is not None and not last[0]:
        return last[1], items
    tensors: list[Tensor] = []
    others: list[Any] = []
    for item in items:
        (tensors if isinstance(item, Tensor) else others).append(item)
    if last is not None and all(map(operator.is_, others, last[0])):
        return last[1], tensors
    values = formula.bind(items, {}) if names is None else dict(zip(names, items))
    if site is None:
        site = _Site(formula, values, dtype, orders)
        if looks and site.is_plain:
            fused.calls.put(key, site)
    call, numbers = site.invoke(values)
    launch = last[1][2] if last is not None and last[1][0] is call else fused.launch_for(call, tensors, into)
    if launch is not None and _IMMUTABLE.issuperset(map(type, others)):
        site.last = others, (call, numbers, launch)
    return (call, numbers, launch), tensors


@private.untraced_once_imported
def _evaluate_intercepted(formula: Formula, values: Mapping[str, Any], dtype: Dtypes, orders: Orders) -> Any:
    tensors = [value for value in values.values() if isinstance(value, Tensor)]
    if private.is_jit_tracing():  # sizes are tensors then, and must not be kept
        call, numbers = _Site(formula, values, dtype, orders).invoke(values)
    else:
        call, numbers, _ = _work(formula, list(values.values()), tuple(values), dtype, orders)[0]
    outputs = fused.apply(call, tensors, numbers)
    return outputs if call.operator.is_tuple else outputs[0]


def evaluate(
    formula: Formula, values: Mapping[str, Any] | tuple[Any, ...], dtype: Dtypes = None, orders: Orders = None
) -> Any:
    """What the formula returns for these arguments, as one node of autograd's graph.

    Args:
        values: By name, or a tuple of them all by position, which is quicker.
        dtype: Of all the outputs, or of each. The default is the tensors' promoted type.
        orders: For each output, its axes from slowest to fastest. The default is the order of the first
            input of its shape.
    """
    if is_dynamo_compiling() or private.is_intercepted():
        named = formula.bind(values, {}) if isinstance(values, tuple) else values
        return _evaluate_intercepted(formula, named, dtype, orders)
    if isinstance(values, tuple):
        work, tensors = _work(formula, list(values), None, dtype, orders)
    else:
        work, tensors = _work(formula, list(values.values()), tuple(values), dtype, orders)
    call, numbers, launch = work
    if any(map(fused.REQUIRES_GRAD, tensors)) and torch.is_grad_enabled():
        outputs = fused.record(work, *tensors)
    else:
        outputs = fused.interpret(call, tensors, numbers) if launch is None else launch.run(tensors, numbers)
    return outputs if call.operator.is_tuple else outputs[0]


def fill(formula: Formula, values: Mapping[str, Any], into: Sequence[Tensor]) -> None:
    """Writes all a formula's outputs into tensors of their shapes, unseen by autograd. They may be inputs."""
    (call, numbers, launch), tensors = _work(formula, list(values.values()), tuple(values), None, None, into)
    if launch is not None and not private.has_dispatch_mode():
        launch.run([*tensors, *into], numbers)
        return
    call = dataclasses.replace(call, outputs=[Form(target.shape, target.dtype) for target in into])
    for target, value in zip(into, fused.interpret(call, tensors, numbers)):
        target.copy_(value)
