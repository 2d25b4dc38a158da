"""The private names by which code that Dynamo is tracing asks about its own trace."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor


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


def must_capture_whole() -> bool:
    """Whether Dynamo, which must be running, would fail at a graph break, as with `fullgraph=True`."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return bool(getattr(tracer, "one_graph", True) or getattr(tracer, "error_on_graph_break", True))


vars(must_capture_whole)["_dynamo_marked_constant"] = True
