"""The names of torch's that are not public. A later torch may drop any of them, so each has a fallback.

Nothing here imports Dynamo until something is being compiled. A test checks that each name is still there.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

# If an optimizer has this attribute, a GradScaler leaves unscaling and skipping to it.
UNSCALES_ITSELF = "_step_supports_amp_scaling"


def untraced(function: Function) -> Function:
    """Keeps Dynamo out of a function: a call to it ends the graph."""
    # The public decorator imports Dynamo at once. This one waits for the first call.
    return getattr(torch, "_disable_dynamo", torch.compiler.disable)(function)


def unwrapped_by_schedulers(step: Function) -> Function:
    """Keeps off the wrapper that schedulers put round `step`, which Dynamo cannot trace."""
    vars(step)["_wrapped_by_lr_sched"] = True
    return step


def note_step(optimizer: torch.optim.Optimizer) -> None:
    """Does what the schedulers' wrapper would have done. Without it they warn of the order of calls."""
    vars(optimizer)["_opt_called"] = True


def version(tensor: Tensor) -> object:
    """A value that changes when the tensor is written in place. If torch has none, it always differs."""
    return getattr(tensor, "_version", object())


def has_entries(sparse: Tensor) -> bool:
    """Whether a sparse tensor lists any element."""
    return sparse._nnz() > 0 if hasattr(sparse, "_nnz") else sparse.coalesce().values().numel() > 0


def traces_backward() -> bool:
    """Whether Dynamo, which must be running, takes a backward pass into its graph."""
    return getattr(torch._dynamo.config, "trace_autograd_ops", False)


def can_inspect_trace() -> bool:
    """Whether the functions below can be used in traced code. If not, that code must end its graph."""
    needed = {"comptime": "comptime", "variables": "ConstantVariable"}
    try:
        return all(
            hasattr(importlib.import_module(f"torch._dynamo.{module}"), name)
            for module, name in needed.items()
        )
    except ImportError:
        return False


# Dynamo calls it once and keeps the answer. `torch.compiler.assume_constant_result` would import Dynamo.
vars(can_inspect_trace)["_dynamo_marked_constant"] = True

_CHANGED_NAMES = (AttributeError, TypeError)
_UNKNOWN_DYNAMO = "stepfuse does not know this version of Dynamo, so the step runs outside the graph"


def _side_effects(context: Any) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.side_effects


def _variable(context: Any, name: str) -> Any:
    return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()


def _unshare_none(context: Any) -> None:
    from torch._dynamo.variables import ConstantVariable

    try:
        _side_effects(context).store_attr(_variable(context, "param"), "grad", ConstantVariable(None))
    except _CHANGED_NAMES:
        context.graph_break(_UNKNOWN_DYNAMO)


def drop_traced_grad(param: Tensor) -> None:
    """`param.grad = None`, in traced code."""
    from torch._dynamo.comptime import comptime

    param.grad = None
    # Dynamo has one object for None, and reading it back from `.grad` relabels it as that gradient. In
    # torch 2.13 that leaves stale gradients behind, and breaks later compilations.
    comptime(_unshare_none)


def _is_touched(effects: Any, value: Any) -> bool:
    if value not in effects:
        return False
    if isinstance(value, Tensor):
        return bool(effects[value].as_proxy().node.users)
    return effects.is_modified(effects[value])


def _break_if_touched(context: Any) -> None:
    try:
        effects = _side_effects(context)
        watched = _variable(context, "watch").get_function()(_variable(context, "owner").value)
        touched = any(_is_touched(effects, value) for value in watched)
    except _CHANGED_NAMES:
        context.graph_break(_UNKNOWN_DYNAMO)
        return
    if touched:
        context.graph_break(
            "a hyper-parameter or state is set before step(): do it outside the compiled function"
        )


def flush_traced_changes(owner: Any, watch: Callable[[Any], Iterable[Any]]) -> None:
    """Ends the graph if traced code has edited a dict, or used a tensor, among `watch(owner)`.

    `watch` runs while Dynamo compiles, and is not traced.
    """
    from torch._dynamo.comptime import comptime

    comptime(_break_if_touched)
