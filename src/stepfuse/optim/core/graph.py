"""The step under `torch.compile`.

A traced step is one custom operator. It finds the optimizer by a handle, and reads hyper-parameters and state
when it runs, so a schedule never compiles the graph again.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from stepfuse.bridge.tensors import private_traced
from stepfuse.bridge.tensors.adapter import TORCH

if TYPE_CHECKING:
    from stepfuse.optim.core.base import FusedOptimizer

# For each parameter's id, the tensor to write and the gradient to use.
Given = Mapping[int, tuple[Tensor, Any]]

_optimizers: WeakValueDictionary[int, FusedOptimizer] = WeakValueDictionary()
_numbers = itertools.count()
_SCALER_INPUTS = ("grad_scale", "found_inf")


def register(optimizer: FusedOptimizer) -> Tensor:
    """The handle by which a compiled step finds this optimizer."""
    number = next(_numbers)
    _optimizers[number] = optimizer
    return torch.tensor(number, device="cpu")


def parameters(optimizer: FusedOptimizer) -> list[Tensor]:
    """Every parameter. If traced code read `param_groups`, Dynamo would guard every rate in them."""
    return [param for group in optimizer._traced_groups for param in group["params"]]


def is_traceable(optimizer: FusedOptimizer) -> bool:
    """Whether the step can be an operator in the graph."""
    if not private_traced.can_inspect_trace() or optimizer._consumer is not None:
        return False
    if any(group.get("differentiable") for group in optimizer._traced_groups):
        return False
    return all(
        type(param) in (Tensor, torch.nn.Parameter) and TORCH.table(param) is None
        for param in parameters(optimizer)
    )


def _step(
    params: list[Tensor], grads: list[Tensor | None], handle: Tensor, scaler: list[Tensor | None]
) -> None:
    optimizer = _optimizers[int(handle)]
    # Attributes that traced code sets reach the optimizer only after the graph has run.
    lent = {
        name: value
        for name, value in zip(_SCALER_INPUTS, scaler)
        if value is not None and name not in vars(optimizer)
    }
    vars(optimizer).update(lent)
    try:
        # `params` may be copies that the compiler writes back, so they are matched by position.
        pairs = zip(parameters(optimizer), params, grads, strict=True)
        optimizer._run({id(own): (param, grad) for own, param, grad in pairs})
    finally:
        for name in lent:
            delattr(optimizer, name)


torch.library.custom_op(
    "stepfuse::step",
    _step,
    mutates_args=("params",),
    schema="(Tensor(a!)[] params, Tensor?[] grads, Tensor handle, Tensor?[] scaler) -> ()",
    tags=(torch.Tag.cudagraph_unsafe,),  # a replay would not read the rates again
).register_fake(lambda params, grads, handle, scaler: None)


def _read_by_operator(optimizer: Any) -> list[Any]:
    """The containers and tensors that the operator reads, though they are not among its arguments."""
    groups = optimizer.param_groups
    values = [value for group in groups for name, value in group.items() if name != "params"]
    values += [item for value in values if isinstance(value, (tuple, list)) for item in value]
    values += optimizer._keywords.given.values()
    for param in parameters(optimizer):
        values += optimizer.state.get(param, {}).values()
    tensors = [value for value in values if isinstance(value, Tensor)]
    return [groups, *groups, *(group["params"] for group in groups), *tensors]


def traced_step(optimizer: FusedOptimizer) -> None:
    """The step, as Dynamo sees it."""
    private_traced.flush_traced_changes(optimizer, _read_by_operator)
    scaler = [getattr(optimizer, name, None) for name in _SCALER_INPUTS]
    params = parameters(optimizer)
    grads = [param.grad for param in params]
    torch.ops.stepfuse.step(params, grads, optimizer._handle, scaler)
    for param, grad in zip(params, grads):
        if grad is None:
            private_traced.drop_traced_grad(param)


def traced_zero_grad(optimizer: FusedOptimizer, set_to_none: bool) -> None:
    """`zero_grad`, as Dynamo sees it."""
    for param in parameters(optimizer):
        if set_to_none:
            private_traced.drop_traced_grad(param)
        elif param.grad is not None:
            param.grad.zero_()
