"""Runs an operator on torch's tensors, and tells autograd of it.

Plain memory gets compiled kernels. The interpreter takes the tensors of `torch.compile`, `torch.export` and
`torch.func`, and subclasses. The backward pass is another operator, so derivatives of any order exist.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter, is_not
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfuse import backends
from stepfuse.bridge.tensors import private
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.bridge.tensors.fingerprints import digest
from stepfuse.bridge.tensors.pages import TEMPORARY, advise_huge
from stepfuse.ir.dtypes import ITEMSIZE, dtype_name
from stepfuse.ir.extents import Shape, shape_at, size_along
from stepfuse.ir.graph import COLUMN, Node, unspread
from stepfuse.ir.interpreter import Interpreter
from stepfuse.lang import formula
from stepfuse.lang.formula import Flags, Operator
from stepfuse.runtime import formulas
from stepfuse.runtime.cache import Cache
from stepfuse.runtime.tasks import Buffer

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
PLAIN = frozenset({Tensor, torch.nn.Parameter})
_READABLE = frozenset(getattr(torch, name) for name in ITEMSIZE)
REQUIRES_GRAD = attrgetter("requires_grad")
_NONES = itertools.repeat(None)

Numbers = Mapping[str, Any]

# The one cache of calls. Each key has the `digest` of a call's tensors, which covers all that was checked.
calls: Cache[Any] = Cache(4096)


class Form(NamedTuple):
    """A tensor's shape and dtype, and its axes from slowest to fastest, if that matters."""

    shape: Shape
    dtype: torch.dtype
    order: tuple[int, ...] | None = None


@dataclass(eq=False)
class Invocation:
    """An operator on tensors of certain shapes, which broadcast to `shape`."""

    operator: Operator
    shape: Shape
    device: torch.device
    compute: str
    inputs: Sequence[Form]
    outputs: Sequence[Form]
    derivatives: dict[Any, Any] = field(default_factory=dict)  # those that autograd has asked for


def accepts(tensors: Sequence[Tensor]) -> bool:
    """Whether a kernel can use these tensors. Tracers and dispatch modes would not see what it does."""
    return not private.has_dispatch_mode() and all(
        type(tensor) in PLAIN and (tensor.is_cpu or tensor.is_cuda) and private.is_plain(tensor)
        for tensor in tensors
    )


def _readable(call: Invocation, index: int, tensor: Tensor, in_place: bool) -> Tensor:
    """The tensor, or a copy if kernels cannot read it as it is."""
    if tensor.device != call.device:  # a number on the host, whose copy would wait for the device
        return torch.full((), tensor.item(), dtype=torch.float64, device=call.device)
    if tensor.dtype not in _READABLE:
        return tensor.to(torch.int64, memory_format=torch.contiguous_format)
    if tensor.is_neg() or formulas.needs_copy(call.operator, index, tensor.stride(), in_place):
        return tensor.detach().clone(memory_format=torch.contiguous_format)
    return tensor


class TensorLaunch:
    """A prepared launch, and the way to its outputs. With `into`, those are given after the inputs."""

    def __init__(self, call: Invocation, tensors: Sequence[Tensor], into: Sequence[Tensor]) -> None:
        self._call, self._in_place = call, bool(into)
        inputs = [_readable(call, index, tensor, self._in_place) for index, tensor in enumerate(tensors)]
        self._copied = [index for index, tensor in enumerate(tensors) if inputs[index] is not tensor]
        buffers = [TORCH.describe(tensor, "a tensor", write=False) for tensor in inputs]
        buffers += [TORCH.describe(tensor, "an output") for tensor in into]
        self._makers, self._is_large = [], False
        for shape, dtype, order in call.outputs[len(into) :]:
            strides = formulas.dense_strides(shape, order or range(len(shape)))
            buffers.append(Buffer(0, dtype_name(dtype), shape, strides, str(call.device)))
            self._makers.append(
                functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=call.device)
            )
            self._is_large |= call.device.type == "cpu" and buffers[-1].size * dtype.itemsize >= TEMPORARY
        self._prepared = formulas.Prepared(
            TORCH, formulas.Work(call.operator, call.shape, call.compute, buffers)
        )

    def run(self, tensors: Sequence[Tensor], numbers: Numbers) -> tuple[Tensor, ...]:
        """The new outputs. Autograd sees nothing."""
        arrays = list(tensors)
        for index in self._copied:
            arrays[index] = _readable(self._call, index, arrays[index], self._in_place)
        for make in self._makers:
            arrays.append(advise_huge(make(), TEMPORARY) if self._is_large else make())
        self._prepared.run(arrays, list(map(Tensor.data_ptr, arrays)), numbers)
        return tuple(arrays[len(tensors) :])


def launch_for(
    call: Invocation, tensors: Sequence[Tensor], into: Sequence[Tensor] = ()
) -> TensorLaunch | None:
    """The launch on these tensors, or None if no kernel can use them."""
    if private.has_dispatch_mode():
        return None
    given = [*tensors, *into]
    looks = digest(given)
    key = call, looks, backends.forced()
    launch = calls.get(key)
    if launch is None and accepts(given):
        launch = TensorLaunch(call, tensors, into)
        if looks:
            calls.put(key, launch)
    return launch


class _Traceable(Interpreter):
    def __init__(self, call: Invocation, tensors: Sequence[Tensor], numbers: Numbers) -> None:
        sizes = {size: size_along(size.axes, call.shape) for size in call.operator.constants}
        super().__init__(TORCH, {**numbers, **sizes}, call.shape, call.compute, str(call.device))
        self._tensors = dict(zip(call.operator.leaves, tensors))

    def _given(self, leaf: Node) -> Any:
        if leaf.op != "input":
            return self.apply(leaf)
        return TORCH.arange(self.shape[-1], self.device) if leaf.attr.name == COLUMN else self._tensors[leaf]

    def apply(self, current: Node, *args: Any) -> Any:
        if current.op == "input":  # it takes the type of whatever it is spread to
            return self._given(current).to(getattr(torch, "float64" if current.is_scalar else self.compute))
        if current.op in ("eq", "ne", "lt", "le") and not any(unspread(arg).args for arg in current.args):
            given = [self._given(unspread(arg)) for arg in current.args]
            if all(side.ndim == 0 or not side.is_floating_point() for side in given):
                kinds = {side.is_floating_point() for side in given}
                if False in kinds:  # integers are compared exactly
                    args = tuple([side.double() if True in kinds else side for side in given])
        return super().apply(current, *args)

    def untyped(self, current: Node, value: Any = None) -> Any:
        if current.op in ("arg", "tensor_constant"):
            # A product keeps a traced number symbolic, where `full` would compile again for each value.
            return torch.ones((), dtype=torch.float64, device=self.wide) * self.numbers[current.attr]
        return super().untyped(current, value)


def interpret(call: Invocation, tensors: Sequence[Tensor], numbers: Numbers) -> tuple[Tensor, ...]:
    """The outputs by torch's operators, each a new tensor."""
    results = []
    values = _Traceable(call, tensors, numbers).run(call.operator.values)
    for node, value, (shape, dtype, order) in zip(call.operator.outputs, values, call.outputs):
        full = value.expand(shape_at(node.extent, call.shape)).reshape(shape).to(dtype)
        if order is not None:
            full = full.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])
        results.append(full.to(call.device, copy=True))
    return tuple(results)


# What a node is given beside its tensors. The launch is None unless it has been found already.
Work = tuple[Invocation, Numbers, TensorLaunch | None]


def _run(work: Work, *tensors: Tensor) -> tuple[Tensor, ...]:
    call, numbers, launch = work
    launch = launch or launch_for(call, tensors)
    return interpret(call, tensors, numbers) if launch is None else launch.run(tensors, numbers)


def _dense(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [t if t.layout is torch.strided else t.to_dense() for t in tensors if t is not None]


def _reverse(call: Invocation, given: Flags, wanted: Flags, from_outputs: bool) -> tuple[Invocation, Flags]:
    """The invocation that gives some gradients, and which of the inputs and the outputs it takes."""
    taken, ndim = (True,) * len(wanted), len(call.shape)
    if from_outputs:
        operator, taken = formula.backward_from_outputs(call.operator, given, wanted, ndim)
    else:
        operator = formula.backward(call.operator, given, wanted, ndim)
    inputs = [
        *itertools.compress([*call.inputs, *call.outputs], taken),
        *itertools.compress(call.outputs, given),
    ]
    outputs = list(itertools.compress(call.inputs, wanted))
    found = Invocation(operator, call.shape, call.device, call.compute, inputs, outputs), taken
    return call.derivatives.setdefault((given, wanted, from_outputs), found)


class Pointwise(torch.autograd.Function):
    """Saves its inputs, from which the backward kernel recomputes whatever else it needs.

    If the operator `saves_outputs`, it saves only what its gradients read: for dropout, nothing.
    """

    @staticmethod
    def forward(ctx: Any, work: Work, *tensors: Tensor) -> tuple[Tensor, ...]:
        call, numbers, launch = work
        outputs = _run(work, *tensors) if launch is None else launch.run(tensors, numbers)
        ctx.work = call, numbers, call.operator.saves_outputs
        ctx.set_materialize_grads(False)
        if call.operator.saves_outputs:
            key = (True,) * len(outputs), ctx.needs_input_grad[1:], True
            _, taken = call.derivatives.get(key) or _reverse(call, *key)
            tensors = tuple(itertools.compress(tensors + outputs, taken))
        ctx.save_for_backward(*tensors)
        return outputs

    @staticmethod
    @private.untraced_once_imported
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (call, numbers, from_outputs), wanted = ctx.work, ctx.needs_input_grad[1:]
        given = tuple(map(is_not, grads, _NONES))
        if True not in given:
            return (None,) * (1 + len(wanted))
        key = given, wanted, from_outputs
        reverse, _ = call.derivatives.get(key) or _reverse(call, *key)
        found = apply(reverse, [*ctx.saved_tensors, *_dense(grads)], numbers)
        if False not in wanted:
            return (None, *found)
        remaining = iter(found)
        return (None, *[next(remaining) if flag else None for flag in wanted])


class PointwiseTransformed(Pointwise):
    """The form that `torch.func` and forward mode need, which costs more to call."""

    generate_vmap_rule = True
    forward = staticmethod(_run)  # type: ignore[assignment]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        (call, numbers, _), *tensors = inputs
        ctx.work = call, numbers, False
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        call, numbers, _ = ctx.work
        given = tuple(tangent is not None for tangent in tangents)
        if given not in call.derivatives:
            operator = formula.forward(call.operator, given, len(call.shape))
            inputs = [*call.inputs, *itertools.compress(call.inputs, given)]
            call.derivatives[given] = replace(call, operator=operator, inputs=inputs, derivatives={})
        return apply(call.derivatives[given], [*ctx.saved_tensors, *_dense(tangents)], numbers)


class _Opaque(tuple[Any, ...]):
    """A tuple that `torch.func` takes for one value, and does not look into."""


record = private.unchecked_apply(Pointwise)


def apply(call: Invocation, tensors: Sequence[Tensor], numbers: Numbers) -> tuple[Tensor, ...]:
    """Runs an operator, and records it for autograd."""
    work = call, numbers, None
    if private.is_jit_tracing():  # `torch.jit.trace` can save torch's own operators alone
        return interpret(call, tensors, numbers)
    if private.has_transform() or private.has_forward_mode():
        return PointwiseTransformed.apply(_Opaque(work), *tensors)
    if torch.is_grad_enabled() and any(map(REQUIRES_GRAD, tensors)):
        return record(work, *tensors)
    return _run(work, *tensors)
