"""The step under `torch.compile`, and everything else in `optim` that relies on torch's private names.

A traced step is one custom operator. It finds the optimizer by a handle, and reads hyper-parameters and state
when it runs, so a schedule never compiles the graph again. A test checks each private name.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch._dynamo.comptime import comptime
from torch._dynamo.variables import ConstantVariable

from stepfuse.bridge.tensors.adapter import TORCH

if TYPE_CHECKING:
    from stepfuse.optim.base import FusedOptimizer

Function = TypeVar("Function", bound=Callable[..., Any])

_optimizers: WeakValueDictionary[int, FusedOptimizer] = WeakValueDictionary()
_numbers = itertools.count()
_SCALER_INPUTS = ("grad_scale", "found_inf")


def untraced(function: Function) -> Function:
    """Keeps Dynamo out of a function: a call to it ends the graph."""
    return torch.compiler.disable(function)


def unwrapped_by_schedulers(step: Function) -> Function:
    """Keeps off the wrapper that schedulers put round `step`, which Dynamo cannot trace."""
    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    return step


@untraced
def run(optimizer: FusedOptimizer, given: Any = None) -> None:
    """Takes a step, and does what the schedulers' wrapper would have done."""
    optimizer._opt_called = True  # type: ignore[attr-defined]
    recording = torch.is_grad_enabled()
    try:
        optimizer._update(given)
    finally:
        # Ctrl-C can land on the edge of the step's own no-grad block, and would leave autograd off for good.
        torch.set_grad_enabled(recording)


def _all_params(optimizer: FusedOptimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


class Capture:
    """All that traced code reads of an optimizer. Dynamo would guard every rate in `param_groups`."""

    def __init__(self, optimizer: FusedOptimizer) -> None:
        number = next(_numbers)
        _optimizers[number] = optimizer
        self.handle = torch.tensor(number, device="cpu")
        self.params: list[Tensor] = []
        self.traceable = True

    def add(self, group: dict[str, Any]) -> None:
        """Takes in a new group."""
        plain = all(
            type(p) in (Tensor, torch.nn.Parameter) and TORCH.table(p) is None for p in group["params"]
        )
        self.traceable = self.traceable and plain and not group.get("differentiable")
        self.params = [*self.params, *group["params"]]


def _step(
    params: list[Tensor], grads: list[Tensor | None], handle: Tensor, scaler: list[Tensor | None]
) -> None:
    optimizer = _optimizers[int(handle)]
    own = optimizer._capture.params
    if list(map(id, own)) != list(map(id, _all_params(optimizer))):
        raise RuntimeError(
            "A group's 'params' list was edited, which a compiled step cannot follow. "
            "Use add_param_group, or make a new optimizer."
        )
    # Attributes that traced code sets reach the optimizer only after the graph has run.
    lent = {
        name: value
        for name, value in zip(_SCALER_INPUTS, scaler)
        if value is not None and name not in vars(optimizer)
    }
    vars(optimizer).update(lent)
    try:
        # `params` may be copies that the compiler writes back, so they are matched by position.
        run(optimizer, {id(key): pair for key, pair in zip(own, zip(params, grads))})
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


def _side_effects(context: Any) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.side_effects


def _variable(context: Any, name: str) -> Any:
    return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()


def _unshare_none(context: Any) -> None:
    _side_effects(context).store_attr(_variable(context, "param"), "grad", ConstantVariable(None))


def _drop_grad(param: Tensor) -> None:
    param.grad = None
    # Dynamo has one object for None, and reading it back from `.grad` relabels it as that gradient. In
    # torch 2.13 that leaves stale gradients behind, and breaks later compilations.
    comptime(_unshare_none)


def _flush_changes(context: Any) -> None:
    """Ends the graph if traced code has changed a hyper-parameter or state, unseen by the operator."""
    effects, optimizer = _side_effects(context), _variable(context, "optimizer").value
    values = [value for group in optimizer.param_groups for name, value in group.items() if name != "params"]
    values += [item for value in values if isinstance(value, (tuple, list)) for item in value]
    values += vars(optimizer._keywords).values()
    values += [value for state in optimizer.state.values() for value in state.values()]
    tensors = [effects[value] for value in values if isinstance(value, Tensor) and value in effects]
    if any(
        group in effects and effects.is_modified(effects[group]) for group in optimizer.param_groups
    ) or any(tensor.as_proxy().node.users for tensor in tensors):
        context.graph_break(
            "a hyper-parameter or state is set before step(): do it outside the compiled function"
        )


def traced_step(optimizer: FusedOptimizer) -> None:
    """The step, as Dynamo sees it."""
    capture = optimizer._capture
    if not capture.traceable:
        run(optimizer)
        return
    comptime(_flush_changes)
    scaler = [getattr(optimizer, name, None) for name in _SCALER_INPUTS]
    grads = [param.grad for param in capture.params]
    torch.ops.stepfuse.step(capture.params, grads, capture.handle, scaler)
    for param, grad in zip(capture.params, grads):
        if grad is None:
            _drop_grad(param)


def traced_zero_grad(optimizer: FusedOptimizer, set_to_none: bool) -> None:
    """`zero_grad`, as Dynamo sees it."""
    for param in optimizer._capture.params:
        if set_to_none:
            _drop_grad(param)
        elif param.grad is not None:
            param.grad.zero_()
