"""The weights at which a rule wants the model evaluated, where those are not the parameters themselves."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from stepfuse.compiler.recipe import Dtypes, recipe
from stepfuse.ir.graph import Shared
from stepfuse.lang.gradients import GradientHandling
from stepfuse.runtime.adapter import Adapter
from stepfuse.step.conversion import adopt
from stepfuse.step.request import Offload, TracedGroup
from stepfuse.step.state import ParamState


def evaluation_weights(
    adapter: Adapter,
    traced: TracedGroup,
    param: Any,
    position: int,
    held: Mapping[str, Any],
    offload: Offload | None,
) -> Any:
    """A new array like the parameter, kept where its state is. None if the parameter has not been updated."""
    trace = traced.trace_for(param, position, held)
    if trace.evaluation is None or not held.keys() - trace.shared.keys():
        return None
    state = ParamState(adapter, traced.group, param, position, offload, write=False)
    numbers = {**traced.numbers, **{Shared(name): held[name] for name in trace.shared}}
    with adapter.recording(False):
        scalars = adopt(state, trace, held, traced.group.scalar_dtype)
        dtypes = Dtypes(state.param.dtype, state.param.dtype, scalars)
        chosen = recipe(trace, state.storage._replace(ema=False), GradientHandling(), dtypes)
        state.complete(chosen, numbers)
    assert chosen.evaluation is not None
    return state.computed(chosen.evaluation, state.param.dtype, numbers)
