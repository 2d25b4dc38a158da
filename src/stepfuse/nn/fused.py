"""Runs an operator as compiled kernels, on tensors that are plain memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stepfuse import backends
from stepfuse.bridge.tensors import fingerprints, private
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.bridge.tensors.pages import TEMPORARY, advise_huge
from stepfuse.ir.dtypes import dtype_name
from stepfuse.nn.invocation import Invocation
from stepfuse.nn.repeat import MOST_ELEMENTS, Repeat
from stepfuse.runtime import executor, formulas
from stepfuse.runtime.adapter import IRREGULAR
from stepfuse.runtime.batches import Arrays, batches_of
from stepfuse.runtime.tasks import Buffer

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
PLAIN = frozenset({Tensor, torch.nn.Parameter})
_MOST_PLANS = 256  # for one invocation: views at each offset have their own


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

    def __init__(self, call: Invocation, tensors: Sequence[Tensor], into: Sequence[Tensor]) -> None:
        inputs = [_readable(tensor, call) for tensor in tensors]
        self._converted = [index for index, tensor in enumerate(tensors) if inputs[index] is not tensor]
        buffers = [TORCH.describe(tensor, "a tensor", write=False) for tensor in inputs]
        wanted: list[formulas.Output | Buffer] = [TORCH.describe(tensor, "an output") for tensor in into]
        wanted += [
            formulas.Output(tuple(shape), dtype_name(dtype)) for shape, dtype in call.outputs[len(into) :]
        ]
        program, task, outputs = formulas.prepare(
            TORCH, call.operator, call.shape, call.compute, buffers, wanted
        )
        self._layouts = [
            (output.shape, output.strides, output.array.dtype) for output in outputs[len(into) :]
        ]
        self._is_large = any(output.array.nbytes >= TEMPORARY for output in outputs)
        self._is_rounded = any(output.dtype != want.dtype for output, want in zip(outputs, wanted))
        order = [id(buffer) for buffer in (*buffers, *outputs)]
        places = {name: order.index(id(buffer)) for name, buffer in task.buffers.items()}
        self._batches = batches_of(TORCH, [(task.entry(program, TORCH), places)])
        self._repeat: Repeat | None = None
        self._can_repeat = (
            not (into or self._converted or self._is_rounded or backends.forced())
            and self._batches[0].backend == "llvm"
            and 0 < math.prod(call.shape) <= MOST_ELEMENTS
            and not program.calls
            and fingerprints.is_native()
            and IRREGULAR not in TORCH.fingerprints(list(tensors))[1]
        )

    def run(self, call: Invocation, values: list[Tensor]) -> list[Tensor]:
        """The new outputs. `values` has the inputs, and then any tensors to write into."""
        for index in self._converted:
            values[index] = _readable(values[index], call)
        outputs = []
        for shape, strides, dtype in self._layouts:
            outputs.append(torch.empty_strided(shape, strides, dtype=dtype, device=call.device))
            if self._is_large:
                advise_huge(outputs[-1], TEMPORARY)
        values += outputs
        addresses = np.array([tensor.data_ptr() for tensor in values], np.int64)
        executor.run(TORCH, self._batches, Arrays(values, addresses), (call.numbers,))
        if self._can_repeat:
            self._repeat = self._repeat or Repeat(self._batches[0], values, len(values) - len(outputs))
            call.cache[Repeat] = self._repeat
        if self._is_rounded:
            return [output.to(dtype) for output, (_, dtype) in zip(outputs, call.outputs)]
        return outputs


def run(call: Invocation, tensors: Sequence[Tensor], into: Sequence[Tensor] = ()) -> list[Tensor] | None:
    """The new outputs, or None if no kernel can use these tensors. Autograd must not be recording.

    With `into`, all outputs are written into those tensors, which may be among the inputs.
    """
    values = [*tensors, *into]
    if private.has_dispatch_mode() or not PLAIN.issuperset(map(type, values)):
        return None
    repeat = None if into else call.cache.get(Repeat)
    if repeat is not None and (outputs := repeat.run(values, call.numbers)):
        return outputs
    # A fingerprint covers all that a plan checked and relies on, the size of the storage included.
    found = TORCH.fingerprints(values)[1]
    key = (found.tobytes(), backends.forced())
    plan = call.cache.get(key)
    if plan is None:
        if not accepts(values):
            return None
        plan = _Plan(call, tensors, into)
        if IRREGULAR not in found:
            if len(call.cache) >= _MOST_PLANS:
                call.cache.clear()
            call.cache[key] = plan
    return plan.run(call, values)
