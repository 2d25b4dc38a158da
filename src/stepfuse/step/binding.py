"""The checks for one parameter: everything that can fail, before anything is written."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from stepfuse.backends.work import Access
from stepfuse.compiler.gradient_code import BESIDE, GradientCode
from stepfuse.compiler.recipe import Dtypes, Recipe, recipe
from stepfuse.ir.extents import TENSOR
from stepfuse.ir.graph import Size
from stepfuse.lang.gradients import NORM
from stepfuse.lang.rule_graph import Trace
from stepfuse.runtime.adapter import Adapter
from stepfuse.runtime.gradients import describe_codes, describe_gradient
from stepfuse.runtime.overlap import require_distinct_elements
from stepfuse.runtime.owners import require_chunks
from stepfuse.runtime.tasks import Buffer, Entry, Rows, Task
from stepfuse.step.conversion import adopt
from stepfuse.step.request import Group, Offload, Step
from stepfuse.step.state import ParamState
from stepfuse.step.tables import TableUpdate


@dataclass
class Binding:
    """A checked parameter, with its gradient and state, ready to join a batch.

    Attributes:
        read: The names of the buffers that it only reads.
        written: The buffers that the update may write, each with its name for errors.
        new_state: The state to store after the update, if any array in it is new.
        hook: What a hashed table does round the update.
    """

    position: int
    group: int
    trace: Trace
    recipe: Recipe
    measurement: Entry | None
    sums: list[Entry]
    update: Entry | None
    buffers: dict[str, Buffer]
    read: list[str]
    written: dict[str, str]
    new_state: dict[str, Any] | None
    hook: TableUpdate | None

    @property
    def needs_host(self) -> bool:
        """Whether the host has work of its own to do, and so must know if the step is skipped."""
        return self.new_state is not None or self.hook is not None

    def drop_arrays(self) -> None:
        """Readies it to be kept between steps. Holding arrays would keep replaced tensors in memory."""
        self.buffers = {name: buffer._replace(array=None) for name, buffer in self.buffers.items()}


def _require_real(state: ParamState, rule: str, trace: Trace, chosen: Recipe) -> None:
    sizes = [name for name in chosen.update.constants if isinstance(name, Size) and name != Size()]
    if trace.has_arrays or (trace.ndim is not None and (chosen.update.axes or sizes)):
        raise ValueError(
            f"{rule} works along axes or on whole arrays, but {state.name} is complex, and is updated as "
            "pairs of reals. Give it an element-wise rule."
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
    if program.calls or any(sweep.extent != TENSOR for own in chosen.sums for sweep in own.sweeps):
        raise ValueError(
            f"{rule} needs all of {state.name} at once, so it cannot be updated lazily. {remedy}"
        )
    if program.blocked and (dims != 1 or len(shape) < 2):
        raise ValueError(
            f"The gradient of {state.name} names less than whole rows of shape {shape}, but low-bit state is "
            "kept in blocks along rows. Give this parameter a group with state_dtype=None or lazy=False."
        )


def _inputs(
    state: ParamState, group: Group, param: Any, given: Mapping[str, Any], copy: bool
) -> dict[str, Buffer]:
    """The rule's second tensors."""
    adapter, buffers = state.adapter, {}
    for name, is_needed in group.rule._inputs.items():
        label = f"The input {name!r} of {state.name}"
        if name not in given and not is_needed:
            continue
        if given.get(name) is None:
            raise ValueError(f"{label} is missing. Feed one for each parameter that has a gradient.")
        buffer, rows = describe_gradient(
            adapter, adapter.aligned(given[name], param), state.param, label, False, False
        )
        buffers[name] = _copy(adapter, state.param, buffer, rows) if copy or rows else buffer
    return buffers


def _copy(adapter: Adapter, param: Buffer, values: Buffer, rows: Rows | None) -> Buffer:
    """A dense copy of a gradient."""
    if rows is None:
        return adapter.describe(adapter.convert(values.array, values.dtype, values.device), "gradient")
    return adapter.describe(rows.written_out(adapter, param.shape, values), "gradient")


def _task(
    state: ParamState,
    grad: Buffer | None,
    inputs: Mapping[str, Buffer],
    rows: Rows | None,
    offload: Offload | None,
) -> Task:
    buffers = state.visiting(rows, inputs)
    if grad is not None:
        buffers["grad"] = grad._replace(access=Access.SCATTERED) if rows and not rows.lazy else grad
    if offload:
        buffers.update(
            {n: buffers[n]._replace(access=Access.REMOTE) for n in ("param", "grad", *inputs) if n in buffers}
        )
    return Task(state.param.shape, buffers, state.constants, rows=rows, shard=state.param.shard)


def bind(
    step: Step, position: int, given: Any, fed: Mapping[str, Any], copy_gradient: bool = False
) -> Binding:
    """Checks a parameter, and makes the state that it lacks without storing it.

    Args:
        given: Its gradient. With None, only its average moves.
        fed: The rule's second tensors, and the arrays that come beside the gradient.
        copy_gradient: Read the gradient through a copy, for when it lies in memory that the step writes.
    """
    adapter, options, number = step.adapter, step.options, step.owners[position]
    param, old_state, traced = step.params[position], step.states[position], step.traced[number]
    group = traced.group
    own_state: Mapping[str, Any] = old_state
    name = f"the gradient of {group.label(param, position)}"
    if (table := adapter.table(param)) is not None:  # first, since it may move the rows
        own_state, given = table.before_step(old_state), table.by_slots(given, name)
    state = ParamState(adapter, group, param, position, options.offload)
    trace, rule = traced.trace_for(param, position, old_state), f"The rule {group.rule.__name__}"
    scalars = adopt(state, trace, own_state, group.scalar_dtype)
    grad, rows, inputs = None, None, {}
    beside = {key: adapter.describe(fed[key], name, write=False) for key in BESIDE if key in fed}
    code = GradientCode.beside(beside, (state.param.shard or state.param).shape)
    if given is not None:
        grows = table is not None
        like = state.param
        if options.offload and getattr(given, "is_cpu", False):  # it may have left its device already
            like = like._replace(device="cpu")
        part = given if beside else adapter.aligned(given, param)  # one that was taken is this rank's part
        if code is None:
            grad, rows = describe_gradient(adapter, part, like, name, group.lazy or grows, grows)
        else:
            grad = describe_codes(adapter, part, like, name)
        if options.offload and rows is not None:  # buckets are cut from dense memory
            grad, rows = _copy(adapter, state.param, grad, rows), None
        elif copy_gradient:
            grad = _copy(adapter, state.param, grad, None)
        inputs = _inputs(state, group, param, fed, copy_gradient)
    fed_dtypes = tuple((name, buffer.dtype) for name, buffer in inputs.items())
    dtypes = Dtypes(state.param.dtype, grad.dtype if grad else None, scalars, fed_dtypes, code)
    handling = options.handling_in(group)._replace(skip_tensor=bool(beside) and code is None)
    chosen = recipe(trace, state.storage, handling, dtypes, table is not None)
    if len(state.param.shape) != len(param.shape):
        _require_real(state, rule, trace, chosen)
    if table is not None or (rows is not None and rows.lazy):
        _require_separate_rows(state, rule, chosen, rows.dims if rows else 1)
    if trace.has_arrays and state.param.shard:
        require_chunks(adapter, state.param, state.name)
    if group.differentiable and (trace.has_arrays or trace.totals):
        raise ValueError(
            f"{rule} has library calls, totals or shared state, which autograd does not follow. Drop "
            "differentiable=True."
        )
    state.complete(chosen, traced.numbers)

    task = replace(_task(state, grad, inputs, rows, options.offload), group=number, position=position)
    task.buffers.update(beside)
    hook = None if table is None else TableUpdate(state, chosen, task)
    update = task.entry(chosen.update, adapter, group.differentiable) if chosen.update.stages else None
    sums, measurement = [task.entry(program, adapter) for program in chosen.sums], None
    if chosen.measurement is not None and grad is not None:
        if state.directory is not None and grad.device == "cpu":  # it may be on disk, so it goes in buckets
            grad = grad._replace(access=Access.REMOTE)
        key, buffer = ("grad", grad) if code is None else (NORM, beside[NORM])
        alone = Task(buffer.shape, {key: buffer}, group=number, shard=task.shard, position=position)
        measurement = alone.entry(chosen.measurement, adapter)
    read = [] if grad is None else ["grad", *inputs]
    written = {"param": state.name, **{name: state.label(name) for name in state.buffers}}
    for name, label in written.items():
        require_distinct_elements(task.buffers[name], label)
    changed = state.arrays.keys() != old_state.keys() or any(
        v is not old_state[k] for k, v in state.arrays.items()
    )
    return Binding(
        position,
        number,
        trace,
        chosen,
        measurement,
        sums,
        update,
        task.buffers,
        read,
        written,
        state.arrays if changed else None,
        hook,
    )
