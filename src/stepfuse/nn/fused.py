"""Runs an operator as a compiled kernel, on tensors that are plain memory."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepfuse import backends
from stepfuse.backends.work import Task
from stepfuse.bridge.tensors.adapter import TORCH
from stepfuse.bridge.tensors.survey import is_plain
from stepfuse.lang.dtypes import dtype_name
from stepfuse.lang.graph import Slot, node, substitute
from stepfuse.lang.program import Program
from stepfuse.nn.operators import Invocation, Operator
from stepfuse.runtime.launch import broadcast

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
PLAIN = (Tensor, torch.nn.Parameter)
_WIDE = (torch.float32, torch.float64)
_ACTIVE = np.ones(1, bool)
_MOST_PLANS = 512

# A tensor's dtype, and whether it has one value for all elements.
_Form = tuple[torch.dtype, bool]


def accepts(tensors: Sequence[Tensor]) -> bool:
    """Whether a kernel can use these tensors. Tracers and dispatch modes would not see what it does."""
    return not torch._C._len_torch_dispatch_stack() and all(
        type(tensor) in PLAIN
        and (tensor.is_cpu or tensor.is_cuda)
        and is_plain(tensor)
        and not torch._C._functorch.is_legacy_batchedtensor(tensor)
        for tensor in tensors
    )


def _slot(name: str, form: _Form) -> Slot:
    return Slot(name, dtype_name(form[0]), "tensor" if form[1] else "element")


@functools.lru_cache(maxsize=1024)
def _program(
    operator: Operator, inputs: tuple[_Form, ...], dtypes: tuple[torch.dtype, ...], compute: torch.dtype
) -> Program:
    loads = {}
    for leaf, form in zip(operator.leaves, inputs):
        load = node("load", attr=_slot(leaf.attr, form))
        loads[leaf] = node("spread", load) if leaf.element else load
    stores = {
        _slot(f"output {index}", (dtype, not value.element)): value
        for index, (value, dtype) in enumerate(zip(substitute(operator.outputs, loads), dtypes))
    }
    return Program(stores, dtype_name(compute))


def _readable(tensor: Tensor, call: Invocation) -> Tensor:
    """The tensor in a form that kernels load. One that repeats a single value becomes that value, 0-d."""
    count = tensor.numel()
    if count == 1 or (count and not any(tensor.stride())):
        tensor = tensor.as_strided((), ()).to(call.device, call.compute)
    elif tensor.dtype not in FLOATS:
        tensor = tensor.to(call.compute)
    return tensor.resolve_neg()


def _allocate(call: Invocation, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The outputs, laid out as the first input of full size is."""
    like = next((tensor for tensor in inputs if tensor.shape == call.shape), None)
    outputs = []
    for value, dtype in zip(call.operator.outputs, call.dtypes):
        if not value.element:
            wide = dtype if dtype in _WIDE else call.compute
            outputs.append(torch.empty((), dtype=wide, device=call.device))
        elif like is None:
            outputs.append(torch.empty(call.shape, dtype=dtype, device=call.device))
        else:
            outputs.append(torch.empty_like(like, dtype=dtype))
    return outputs


class _Plan:
    """A job for tensors of these layouts. Building it costs more than running it on 100,000 elements."""

    def __init__(self, backend: str, call: Invocation, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        forms = tuple((tensor.dtype, not tensor.ndim) for tensor in inputs)
        program = _program(call.operator, forms, tuple(output.dtype for output in outputs), call.compute)
        names = [leaf.attr for leaf in call.operator.leaves] + [f"output {i}" for i in range(len(outputs))]
        tensors = inputs + outputs
        self._positions = {slot.name: names.index(slot.name) for slot in program.slots}
        buffers = {}
        # Elements are visited in the memory order of the first buffer, which must not be a scalar.
        for slot in sorted(program.slots, key=lambda slot: slot.per == "tensor"):
            buffer = TORCH.describe(tensors[self._positions[slot.name]], slot.name, write=False)
            buffers[slot.name] = broadcast(buffer, call.shape) if slot.per == "element" else buffer
        self._job = backends.bind(backend, program, [Task(call.shape, buffers, call.numbers)], TORCH)

    def repoint(self, addresses: np.ndarray) -> None:
        for name, position in self._positions.items():
            self._job.repoint(name, addresses[position : position + 1], _ACTIVE)

    def run(self, numbers: Mapping[str, Any]) -> None:
        program = self._job.program
        arguments = [[numbers[name] for name in program.arguments]]
        for index in range(len(program.passes)):
            self._job.run(index, arguments)


_plans: dict[Hashable, _Plan] = {}


def run(call: Invocation, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The outputs. Autograd must not be recording."""
    inputs = [_readable(tensor, call) for tensor in tensors]
    outputs = _allocate(call, inputs)
    backend = backends.choose(call.device.type)
    if backend == "llvm":
        # A fingerprint covers all that a plan checked and relies on, the size of the storage included.
        addresses, fingerprints = TORCH.survey(inputs + outputs).T
        facts = [call.numbers[name] for name in call.operator.facts]
        key = (call.operator, call.compute, call.shape, fingerprints.tobytes(), *facts)
        # A plan leaves the table while it runs, so that two threads never share one.
        plan = _plans.pop(key, None) or _Plan(backend, call, inputs, outputs)
        plan.repoint(addresses)
        plan.run(call.numbers)
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        _plans[key] = plan
    else:
        _Plan(backend, call, inputs, outputs).run(call.numbers)
    return [out if out.dtype is dtype else out.to(dtype) for out, dtype in zip(outputs, call.dtypes)]
