"""The checks for one parameter: everything that can fail, before anything is written."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from stepfuse.backends.work import Access
from stepfuse.lang.graph import Size
from stepfuse.lang.recipe import NEW_ROWS, Dtypes, Recipe, recipe
from stepfuse.lang.rule import Trace
from stepfuse.runtime.adapter import Adapter
from stepfuse.runtime.conversion import adopt
from stepfuse.runtime.gradients import describe_gradient
from stepfuse.runtime.overlap import require_distinct_elements
from stepfuse.runtime.request import StepOptions, TracedGroup
from stepfuse.runtime.state import ParamState
from stepfuse.runtime.tasks import Buffer, Entry, Rows, Task


@dataclass
class Binding:
    """A checked parameter, with its gradient and state, ready to join a job.

    Attributes:
        written: The buffers that the update may write, each with its name for errors.
        state: Set while the binding holds arrays, which makes it good for one step only.
    """

    position: int
    group: int
    recipe: Recipe
    measurement: Entry | None
    update: Entry | None
    buffers: dict[str, Buffer]
    written: dict[str, str]
    rows: Rows | None
    state: ParamState | None
    state_changed: bool

    def without_arrays(self) -> Binding:
        """A copy to keep between steps. Holding arrays would keep replaced tensors in memory."""
        buffers = {name: buffer._replace(array=None) for name, buffer in self.buffers.items()}
        return replace(self, buffers=buffers, state=None)


def _require_real(state: ParamState, rule: str, trace: Trace, chosen: Recipe) -> None:
    sizes = [name for name in chosen.update.constants if isinstance(name, Size) and name != Size()]
    if trace.ndim not in (None, len(state.param.shape)) and (chosen.update.axes or sizes):
        raise ValueError(
            f"{rule} works along axes, but {state.name} is complex, and is updated as pairs of reals. "
            "Give it an element-wise rule."
        )


def _require_separate_rows(state: ParamState, rule: str, chosen: Recipe, dims: int) -> None:
    """Refuses what needs the rows that a lazy step leaves out."""
    program, shape = chosen.update, state.param.shape
    crossed = sorted(axis + len(shape) for axis in program.axes if axis + len(shape) < dims)
    remedy = "Use a rule that works row by row" + (", or lazy=False." if state.table is None else ".")
    if crossed:
        raise ValueError(
            f"{rule} reduces across rows, along axis {crossed[0]} of {state.name} with shape {shape}, but a "
            f"lazy step sees only the rows that its gradient names. {remedy}"
        )
    if program.calls:
        raise ValueError(
            f"{rule} needs all of {state.name} at once, so it cannot be updated lazily. {remedy}"
        )
    if program.blocked and (dims != 1 or len(shape) < 2):
        raise ValueError(
            f"The gradient of {state.name} names less than whole rows of shape {shape}, but int8 state is "
            "kept in blocks along rows. Give this parameter a group with state_dtype=None or lazy=False."
        )


def _dense(adapter: Adapter, param: Buffer, values: Buffer, rows: Rows) -> Buffer:
    """A sparse gradient written out, since buckets are cut from dense memory."""
    count, rest = math.prod(param.shape[: rows.dims]), param.shape[rows.dims :]
    dense = adapter.zeros((count, *rest), values.dtype, values.device)
    dense[rows.indices.array] = values.array
    return adapter.describe(dense.reshape(param.shape), "gradient")


def _task(state: ParamState, chosen: Recipe, grad: Buffer | None, rows: Rows | None, offload: bool) -> Task:
    adapter, shard = state.adapter, state.param.shard
    buffers = state.visiting(rows)
    if grad is not None:
        buffers["grad"] = grad._replace(access=Access.SCATTERED) if rows and not rows.lazy else grad
    if offload:
        buffers.update(
            {n: buffers[n]._replace(access=Access.REMOTE) for n in ("param", "grad") if n in buffers}
        )
    count = rows.indices.size if rows else state.param.shape[0] if state.table else 0
    if NEW_ROWS in chosen.update.slots:
        buffers[NEW_ROWS.name] = adapter.describe(adapter.zeros((count, 1), "float32", state.device), "flags")
    if shard and state.table and any(isinstance(name, Size) for name in chosen.update.constants):
        groups = tuple(group for group, _ in shard.cuts)  # a mean runs over all ranks' rows
        total = adapter.all_reduce(adapter.convert(count, "float64", "cpu"), "sum", groups)
        shard = shard._replace(shape=(int(total), *shard.shape[1:]))
    return Task(state.param.shape, buffers, state.constants, rows=rows, shard=shard)


def bind(
    adapter: Adapter,
    traced: TracedGroup,
    number: int,
    options: StepOptions,
    position: int,
    arrays: tuple[Any, Any, Mapping[str, Any]],
    copy_gradient: bool = False,
) -> Binding:
    """Checks a parameter of group `number`, and makes the state that it lacks without storing it.

    Args:
        arrays: The parameter, its gradient and its state. With no gradient, only its average moves.
        copy_gradient: Read the gradient through a copy, for when it lies in memory that the step writes.
    """
    (param, given, old_state), group = arrays, traced.group
    own_state, name = old_state, f"the gradient of {group.label(param, position)}"
    if (table := adapter.table(param)) is not None:  # first, since it may move the rows
        own_state, given = table.before_step(old_state), table.by_slots(given, name)
    state = ParamState(adapter, group, param, position, options.offload)
    trace, rule = traced.trace_for(param, position), f"The rule {group.rule.__name__}"
    scalars = adopt(state, trace, own_state, group.scalar_dtype)
    grad, rows = None, None
    if given is not None:
        grows = table is not None
        grad, rows = describe_gradient(
            adapter, adapter.aligned(given, param), state.param, name, group.lazy or grows, grows
        )
        if options.offload and rows is not None:
            grad, rows = _dense(adapter, state.param, grad, rows), None
        elif copy_gradient:
            grad = adapter.describe(adapter.convert(grad.array, grad.dtype, grad.device), name)
    dtypes = Dtypes(state.param.dtype, grad.dtype if grad else None, scalars)
    chosen = recipe(trace, state.storage, options.handling, dtypes, table is not None)
    _require_real(state, rule, trace, chosen)
    if table is not None or (rows is not None and rows.lazy):
        _require_separate_rows(state, rule, chosen, rows.dims if rows else 1)
    if chosen.update.calls and state.param.shard:
        raise ValueError(f"{rule} needs all of {state.name} in one place, so it cannot be sharded.")
    state.complete(chosen, traced.numbers)

    task = replace(_task(state, chosen, grad, rows, options.offload), group=number, position=position)
    update = task.entry(chosen.update, adapter, group.differentiable) if chosen.update.stages else None
    measurement = None
    if chosen.measurement is not None and grad is not None:
        alone = Task(grad.shape, {"grad": grad}, group=number, shard=task.shard, position=position)
        measurement = alone.entry(chosen.measurement, adapter)
    written = {"param": state.name, **{name: state.label(name) for name in state.buffers}}
    for name, label in written.items():
        require_distinct_elements(task.buffers[name], label)
    changed = state.arrays.keys() != old_state.keys() or any(
        v is not old_state[k] for k, v in state.arrays.items()
    )
    return Binding(position, number, chosen, measurement, update, task.buffers, written, rows, state, changed)
