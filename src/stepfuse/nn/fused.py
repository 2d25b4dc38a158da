"""Runs an operator as compiled kernels, on tensors that are plain memory."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepfuse import backends
from stepfuse.bridge.tensors import private
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.bridge.tensors.fingerprints import digest
from stepfuse.bridge.tensors.pages import TEMPORARY, advise_huge
from stepfuse.ir.dtypes import ITEMSIZE, dtype_name
from stepfuse.ir.extents import Shape
from stepfuse.lang.formula import Operator
from stepfuse.runtime import formulas
from stepfuse.runtime.cache import Cache
from stepfuse.runtime.tasks import Buffer

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
PLAIN = frozenset({Tensor, torch.nn.Parameter})
_READABLE = frozenset(getattr(torch, name) for name in ITEMSIZE)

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
