"""Runs an operator as compiled kernels, on tensors that are plain memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stepfuse import backends
from stepfuse.bridge.tensors import private
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.lang.dtypes import dtype_name
from stepfuse.nn.invocation import Invocation
from stepfuse.runtime import executor, formulas
from stepfuse.runtime.adapter import IRREGULAR
from stepfuse.runtime.batches import Arrays, batches_of
from stepfuse.runtime.cache import Cache

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
PLAIN = frozenset({Tensor, torch.nn.Parameter})


def accepts(tensors: Sequence[Tensor]) -> bool:
    """Whether a kernel can use these tensors. Tracers and dispatch modes would not see what it does."""
    return not private.has_dispatch_mode() and all(
        type(tensor) in PLAIN and (tensor.is_cpu or tensor.is_cuda) and private.is_plain(tensor)
        for tensor in tensors
    )


def _readable(tensor: Tensor, call: Invocation) -> Tensor:
    """The tensor in a form that kernels load. One that repeats a single value becomes that value, 0-d."""
    count, compute = tensor.numel(), getattr(torch, call.compute)
    if count == 1 or (count and not any(tensor.stride())):
        if tensor.ndim:
            tensor = tensor.as_strided((), ())
        tensor = tensor.to(call.device, compute)
    elif tensor.dtype not in FLOATS:
        tensor = tensor.to(compute)
    return tensor.resolve_neg()


class _Plan:
    """The checked work for tensors with certain fingerprints. It holds none of them."""

    def __init__(self, call: Invocation, tensors: Sequence[Tensor]) -> None:
        inputs = [_readable(tensor, call) for tensor in tensors]
        self._converted = [index for index, tensor in enumerate(tensors) if inputs[index] is not tensor]
        buffers = [TORCH.describe(tensor, "a tensor", write=False) for tensor in inputs]
        wanted = [formulas.Output(tuple(shape), dtype_name(dtype)) for shape, dtype in call.outputs]
        program, task, outputs = formulas.prepare(
            TORCH, call.operator, call.shape, call.compute, buffers, wanted
        )
        self._layouts = [(output.shape, output.strides, output.array.dtype) for output in outputs]
        self._is_rounded = any(output.dtype != want.dtype for output, want in zip(outputs, wanted))
        order = [id(buffer) for buffer in (*buffers, *outputs)]
        places = {name: order.index(id(buffer)) for name, buffer in task.buffers.items()}
        self._batches = batches_of(TORCH, [(task.entry(program, TORCH), places)])

    def run(self, call: Invocation, tensors: Sequence[Tensor]) -> list[Tensor]:
        values = list(tensors)
        for index in self._converted:
            values[index] = _readable(values[index], call)
        outputs = [
            torch.empty_strided(shape, strides, dtype=dtype, device=call.device)
            for shape, strides, dtype in self._layouts
        ]
        values += outputs
        addresses = np.array([tensor.data_ptr() for tensor in values], np.int64)
        executor.run(TORCH, self._batches, Arrays(values, addresses), (call.numbers,))
        if self._is_rounded:
            return [output.to(dtype) for output, (_, dtype) in zip(outputs, call.outputs)]
        return outputs


_plans: Cache[_Plan] = Cache(1024)


def run(call: Invocation, tensors: Sequence[Tensor]) -> list[Tensor] | None:
    """The outputs, or None if no kernel can use these tensors. Autograd must not be recording."""
    if private.has_dispatch_mode() or not PLAIN.issuperset(map(type, tensors)):
        return None
    # A fingerprint covers all that a plan checked and relies on, the size of the storage included.
    fingerprints = TORCH.fingerprints(list(tensors))[1]
    key = (call.operator, call.compute, call.outputs, fingerprints.tobytes(), backends.forced())
    plan = _plans.take(key)
    if plan is None:
        if not accepts(tensors):
            return None
        plan = _Plan(call, tensors)
        if IRREGULAR in fingerprints:
            return plan.run(call, tensors)
    return _plans.put(key, plan).run(call, tensors)
