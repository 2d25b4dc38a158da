"""The names of torch's that are not public. A later torch may drop any, so none is needed for a plain step.

Nothing here imports Dynamo with the module. A test checks that each name is still there.
"""

from __future__ import annotations

import gc
import importlib
import inspect
import sys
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


def in_checkpoint_helper() -> bool:
    """Whether the caller runs inside `get_state_dict`, `set_state_dict` or one of their kin.

    They step an optimizer that has no state, and send its checkpoint between ranks. They offer no hook.
    """
    module = sys.modules.get("torch.distributed.checkpoint.state_dict")
    frame = None if module is None else inspect.currentframe()
    while frame is not None and frame.f_globals is not vars(module):
        frame = frame.f_back
    return frame is not None


def is_managed_by_fsdp1(param: Tensor) -> bool:
    """Whether this is FSDP1's flat parameter, or one of the model's own that it has made a view of that."""
    return getattr(param, "_fsdp_flattened", False)


def size_of_flat_parameter(param: Tensor) -> int | None:
    """How many elements FSDP1's flat parameter has on all ranks together. None for any other tensor."""
    shape = getattr(param, "_unpadded_unsharded_size", None)
    return None if shape is None else shape.numel()


def drop_fsdp1_copies() -> None:
    """Makes FSDP1 gather its weights again. It keeps its copies after a forward with no backward."""
    fsdp = importlib.import_module("torch.distributed.fsdp")
    reshard = getattr(sys.modules.get("torch.distributed.fsdp._runtime_utils"), "_reshard", None)
    # A parameter does not know its module, and FSDP1 keeps no list of them.
    modules = [item for item in gc.get_objects() if issubclass(type(item), fsdp.FullyShardedDataParallel)]
    if reshard is None or not modules:
        raise RuntimeError("FSDP1's gathered weights cannot be refreshed here. Use FSDP2 (fully_shard).")
    for module in modules:
        has_run = getattr(module, "_is_root", None) is not None
        if has_run and module._handle is not None and module._handle.uses_sharded_strategy:
            reshard(module, module._handle, True)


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
