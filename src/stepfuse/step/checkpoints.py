"""State outside a step: a parameter's first state, its evaluation weights, and checkpoints."""

import warnings
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from stepfuse.compiler.recipe import Dtypes, Recipe, recipe
from stepfuse.compiler.storage import coded_formats, keys_of
from stepfuse.ir.graph import Fresh, Shared, attributes
from stepfuse.lang.gradients import GradientHandling
from stepfuse.lang.rule_graph import Trace
from stepfuse.lang.state import AVERAGE, AVERAGE_COUNT, LIVE_WEIGHTS, MASTER_BITS, MASTER_COPY, STORAGE_KEYS
from stepfuse.runtime.adapter import Adapter
from stepfuse.step.request import Offload, TracedGroup
from stepfuse.step.state import ParamState

# The versions of the state layouts that torch does not have. A checkpoint takes the oldest that describes it.
FORMAT = 1
_RUNNING_BLOCKS = 2  # adds blocks that run on across short rows, the average's own keys, and a 4-bit code
_NEWEST = 3  # replaces that code


def format_of(states: Iterable[Mapping[str, Any]]) -> int:
    """The version that some parameters' state needs."""
    version = FORMAT
    for state in states:
        if AVERAGE_COUNT in state or LIVE_WEIGHTS in state:
            version = _RUNNING_BLOCKS
        for form in coded_formats(state).values():
            if form.dtype == "int4":
                return _NEWEST
            if not form.separate_rows and state[form.slots[0].name].ndim > 1:
                version = _RUNNING_BLOCKS
    return version


def require_known_format(version: Any) -> None:
    """Refuses a checkpoint whose layouts are newer than this code."""
    if version not in range(FORMAT, _NEWEST + 1):
        raise ValueError(
            f"The checkpoint has stepfuse_format {version!r}, and this release reads up to "
            f"{_NEWEST}. Upgrade stepfuse."
        )


def _complete(state: ParamState, trace: Trace, held: Mapping[str, Any], numbers: Mapping[Any, Any]) -> Recipe:
    """Gives a parameter all of the rule's state. The weight average waits for an update."""
    with state.adapter.recording(False):
        dtypes = Dtypes(state.param.dtype, state.param.dtype, state.adopt(trace, held))
        chosen = recipe(trace, state.storage._replace(ema=False), GradientHandling(), dtypes)
        state.complete(chosen, numbers)
    return chosen


def initial_state(
    adapter: Adapter, traced: TracedGroup, param: Any, position: int, offload: Offload | None
) -> dict[str, Any]:
    """The rule's state before a parameter's first update."""
    state = ParamState(adapter, traced.group, param, position, offload)
    _complete(state, traced.trace_for(param, position, {}), {}, traced.numbers)
    return state.arrays


def evaluation_weights(
    adapter: Adapter,
    traced: TracedGroup,
    param: Any,
    position: int,
    held: Mapping[str, Any],
    offload: Offload | None,
) -> Any:
    """The weights that a rule names for evaluation, kept where its state is. None before any update."""
    trace = traced.trace_for(param, position, held)
    if trace.evaluation is None or not held.keys() - trace.shared.keys():
        return None
    state = ParamState(adapter, traced.group, param, position, offload, write=False)
    numbers = {**traced.numbers, **{Shared(name): held[name] for name in trace.shared}}
    weights = _complete(state, trace, held, numbers).evaluation
    assert weights is not None
    return state.computed(weights, state.param.dtype, numbers)


def _missing(trace: Trace, saved: Mapping[str, Any]) -> list[str]:
    """The state that the next step would start afresh, though the parameter has been stepped."""
    held = {name for name, value in saved.items() if name in trace.state or hasattr(value, "shape")}
    if not held - {*STORAGE_KEYS, *trace.shared}:
        return []
    updates = [value for name, value in trace.updates.items() if name != "step"]
    expected = {c.state for c in attributes(updates, "tensor_constant") if isinstance(c, Fresh)}
    if not any(slot.name == "step" for slot in attributes(updates, "input")):
        expected.add("step")  # nothing but rounding noise depends on it
    return [
        name
        for name in (*trace.starts, *trace.shared)
        if name not in expected and saved.keys().isdisjoint(keys_of(name))
    ]


def awaited_state(
    traced: TracedGroup, param: Any, position: int, state: Mapping[str, Any]
) -> dict[str, None]:
    """Entries that mark state which a changed hyper-parameter has called for, and no step has made yet."""
    return dict.fromkeys(_missing(traced.trace_for(param, position, state), state)) if state else {}


def _was_switched_on(adapter: Adapter, traced: TracedGroup, ndim: int, saved: Mapping[str, Any]) -> bool:
    """Whether the state would be whole with one number at zero, as before a schedule raises a momentum."""
    group = traced.group
    for name, value in group.hypers.items():
        if isinstance(value, Real) and not isinstance(value, bool):
            earlier = TracedGroup(adapter, group._replace(hypers={**group.hypers, name: 0.0}))
            try:
                trace = earlier.trace(ndim)
            except Exception:  # the rule need not take a zero there
                continue
            if not _missing(trace, saved) and trace.starts.keys() - {"step"}:
                return True
    return False


def loaded_state(
    adapter: Adapter,
    traced: TracedGroup,
    param: Any,
    position: int,
    saved: Mapping[str, Any],
    offload: Offload | None,
    held: Mapping[str, Any] = {},
) -> dict[str, Any]:
    """A copy of one parameter's saved state, in the formats that its group asks for.

    `held` is the state that it replaces. A checkpoint that was read into those very arrays is not copied.
    """
    state = ParamState(adapter, traced.group, param, position, offload, write=False)
    trace = traced.trace_for(param, position, saved)
    if missing := _missing(trace, saved):
        lacks = f"The checkpoint lacks state {', '.join(map(repr, missing))} of {state.name}"
        if not _was_switched_on(adapter, traced, len(param.shape), saved):
            raise ValueError(
                f"{lacks}, which {traced.group.rule.__name__} needs beside {sorted(saved)}. Load a "
                "checkpoint of the same optimizer, or set what is missing to None in the checkpoint to "
                "start it afresh."
            )
        warnings.warn(f"{lacks}, which will start afresh.", stacklevel=1)
    own = set(adapter.fingerprints(list(held.values()))[0].tolist()) if held else set()
    with adapter.recording(False):
        state.adopt(trace, saved, own)
    lost = {name for name, value in saved.items() if value is not None} - state.arrays.keys()
    if AVERAGE in lost:
        message = "The checkpoint's weight average is dropped. Pass ema_decay to this optimizer to keep it."
        warnings.warn(message, stacklevel=1)
    elif MASTER_BITS in lost or MASTER_COPY in lost:
        warnings.warn(
            f"The checkpoint's master weights are dropped, and training goes on from the {state.param.dtype} "
            "weights alone. To keep them, pass master_weights=True, with parameters of the saved type.",
            stacklevel=1,
        )
    return state.arrays
