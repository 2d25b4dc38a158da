"""The checks for one parameter: everything that can fail, before anything is written."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from stepfuse.backends.work import Access
from stepfuse.compiler.gradient_code import BESIDE, GradientCode
from stepfuse.compiler.recipe import Dtypes, Recipe, recipe
from stepfuse.ir.extents import TENSOR
from stepfuse.ir.graph import Size
from stepfuse.lang.gradients import NORM
from stepfuse.lang.rule_graph import Trace
from stepfuse.runtime.adapter import Adapter
from stepfuse.runtime.gradients import describe_gradient, require_like
from stepfuse.runtime.overlap import Use, require_distinct_elements
from stepfuse.runtime.owners import require_chunks
from stepfuse.runtime.tasks import INDICES, Buffer, Rows, Task
from stepfuse.step.request import Step
from stepfuse.step.state import ParamState
from stepfuse.step.tables import TableUpdate


class Binding:
    """A checked parameter, with its gradient and state, as tasks. Missing state is made, but not stored.

    Args:
        given: Its gradient. With None, only its average moves.
        fed: The rule's second tensors, and the arrays that come beside the gradient.
        copies: Read those through copies, for when they lie in memory that the step writes.

    Attributes:
        measurements: The task that reads the gradient for its norm, if the step needs one.
        sums: Those that add to the rule's own totals.
        updates: The one that writes, if anything changes.
        read: The names of the buffers that it only reads.
        uses: The memory that it reads, by its position, and that it may write, by name.
        new_state: The state to store after the update, if any array in it is new.
        needs_host: Whether the host has work of its own to do, and so must know if the step is skipped.
        hook: What a hashed table does round the update.
    """

    def __init__(self, step: Step, position: int, given: Any, fed: Mapping[str, Any], copies: bool) -> None:
        adapter, self.position, self.group = step.adapter, position, step.owners[position]
        param, old_state, traced = step.params[position], step.states[position], step.traced[self.group]
        held, label = old_state, f"the gradient of {traced.group.label(param, position)}"
        if (table := adapter.table(param)) is not None:  # first, since it may move the rows
            held, given = table.before_step(old_state), table.by_slots(given, label)
        state = ParamState(adapter, traced.group, param, position, step.options.offload)
        self.trace = traced.trace_for(param, position, old_state)
        scalars = state.adopt(self.trace, held)

        beside = {key: adapter.describe(fed[key], label, write=False) for key in BESIDE if key in fed}
        code = GradientCode.beside(beside, (state.param.shard or state.param).shape)
        grad, rows, inputs = None, None, {}
        if given is not None:
            part = given if beside else adapter.aligned(given, param)  # a taken one is this rank's part
            grad, rows = _gradient(state, part, label, code is not None, copies)
            inputs = _inputs(state, param, fed, copies)

        fed_dtypes = tuple((name, buffer.dtype) for name, buffer in inputs.items())
        dtypes = Dtypes(state.param.dtype, grad.dtype if grad else None, scalars, fed_dtypes, code)
        handling = step.options.handling_in(traced.group)._replace(skip_tensor=bool(beside) and code is None)
        self.recipe = recipe(self.trace, state.storage, handling, dtypes, state.grows)
        _require_fit(state, len(param.shape), self.trace, self.recipe, rows)
        state.complete(self.recipe, traced.numbers)
        self.hook = None if table is None else TableUpdate(state, self.recipe, rows)
        is_new = state.arrays.keys() != old_state.keys()
        is_new = is_new or any(state.arrays[name] is not array for name, array in old_state.items())
        self.new_state = state.arrays if is_new else None
        self.needs_host = is_new or self.hook is not None

        self.read = [] if grad is None else ["grad", *inputs]
        self.buffers = state.visiting(rows, inputs) | beside
        if grad is not None:
            self.buffers["grad"] = grad._replace(access=Access.SCATTERED) if rows and not rows.lazy else grad
        self._make_tasks(state, rows)
        self.measurements = []
        if self.recipe.measurement is not None and grad is not None:
            if state.directory and grad.device == "cpu":  # it may be on disk, so it goes in buckets
                grad = grad._replace(access=Access.REMOTE)
            name, buffer = ("grad", grad) if code is None else (NORM, beside[NORM])
            self.measurements.append(self._task(self.recipe.measurement, buffer.shape, {name: buffer}))

    def _make_tasks(self, state: ParamState, rows: Rows | None) -> None:
        buffers, shard = self.buffers, state.param.shard
        if self.hook is not None:
            buffers.update(self.hook.buffers)
            shard = self.hook.shard
        if rows is not None:
            buffers[INDICES] = rows.indices
        for name in ("param", *self.read) if state.is_offloaded else ():
            buffers[name] = buffers[name]._replace(access=Access.REMOTE)
        self.uses = {name: Use(self.position, buffers[name], False) for name in self.read}
        for name in ("param", *state.buffers):
            self.uses[name] = Use(state.label(name), buffers[name], True)
            require_distinct_elements(buffers[name], self.uses[name].name)
        self._task = partial(Task, group=self.group, shard=shard, position=self.position)
        task = partial(self._task, shape=state.param.shape, buffers=buffers, constants=state.constants)
        self.sums = [task(program, rows=rows) for program in self.recipe.sums]
        update, differentiable = self.recipe.update, state.group.differentiable
        self.updates = [task(update, rows=rows, differentiable=differentiable)] if update.stages else []

    def drop_arrays(self) -> None:
        self.buffers = {name: buffer._replace(array=None) for name, buffer in self.buffers.items()}
        for task in (*self.measurements, *self.sums, *self.updates):
            task.drop_arrays()


def _copy(adapter: Adapter, param: Buffer, values: Buffer, rows: Rows | None) -> Buffer:
    """A dense copy of a gradient."""
    if rows is None:
        return adapter.describe(adapter.convert(values.array, values.dtype, values.device), "gradient")
    return adapter.describe(rows.written_out(adapter, param.shape, values), "gradient")


def _gradient(state: ParamState, part: Any, label: str, is_coded: bool, copies: bool) -> tuple[Buffer, Any]:
    """The gradient's buffer, and its rows if it is sparse."""
    adapter, like, rows = state.adapter, state.param, None
    if state.is_offloaded and getattr(part, "is_cpu", False):  # it may have left its device already
        like = like._replace(device="cpu")
    if is_coded:
        grad = require_like(adapter.describe(part, label, write=False), like, label)
    else:
        is_lazy = state.group.lazy or state.grows
        grad, rows = describe_gradient(adapter, part, like, label, is_lazy, state.grows)
    if state.is_offloaded and rows is not None:  # buckets are cut from dense memory
        return _copy(adapter, state.param, grad, rows), None
    return _copy(adapter, state.param, grad, None) if copies else grad, rows


def _inputs(state: ParamState, param: Any, fed: Mapping[str, Any], copies: bool) -> dict[str, Buffer]:
    """The rule's second tensors."""
    adapter, buffers = state.adapter, {}
    for name, is_needed in state.group.rule._inputs.items():
        label = f"The input {name!r} of {state.name}"
        if name not in fed and not is_needed:
            continue
        if fed.get(name) is None:
            raise ValueError(f"{label} is missing. Feed one for each parameter that has a gradient.")
        part = adapter.aligned(fed[name], param)
        buffer, rows = describe_gradient(adapter, part, state.param, label, False, False)
        buffers[name] = _copy(adapter, state.param, buffer, rows) if copies or rows else buffer
    return buffers


def _require_fit(state: ParamState, ndim: int, trace: Trace, chosen: Recipe, rows: Rows | None) -> None:
    """Refuses a rule that cannot serve a complex, sharded, differentiable or lazy parameter."""
    rule, program, shape = f"The rule {state.group.rule.__name__}", chosen.update, state.param.shape
    if len(shape) != ndim:
        sizes = [name for name in program.constants if isinstance(name, Size) and name != Size()]
        if trace.has_arrays or (trace.ndim is not None and (program.axes or sizes)):
            raise ValueError(
                f"{rule} works along axes or on whole arrays, but {state.name} is complex, and is updated "
                "as pairs of reals. Give it an element-wise rule."
            )
    if state.grows or (rows is not None and rows.lazy):
        dims, remedy = rows.dims if rows else 1, "Use a rule that works row by row"
        remedy += "." if state.grows else ", or lazy=False."
        if crossed := sorted(axis + len(shape) for axis in program.axes if axis + len(shape) < dims):
            raise ValueError(
                f"{rule} reduces across rows, along axis {crossed[0]} of {state.name} with shape {shape}, "
                f"but a lazy step sees only the rows that its gradient names. {remedy}"
            )
        if program.calls or any(sweep.extent != TENSOR for own in chosen.sums for sweep in own.sweeps):
            raise ValueError(
                f"{rule} needs all of {state.name} at once, so it cannot be updated lazily. {remedy}"
            )
        if program.blocked and (dims != 1 or len(shape) < 2):
            raise ValueError(
                f"The gradient of {state.name} names less than whole rows of shape {shape}, but low-bit "
                "state is kept in blocks along rows. Give it a group with state_dtype=None or lazy=False."
            )
    if trace.has_arrays and state.param.shard:
        require_chunks(state.adapter, state.param, state.name)
    if state.group.differentiable and (trace.has_arrays or trace.totals):
        raise ValueError(
            f"{rule} has library calls, totals or shared state, which autograd does not follow. Drop "
            "differentiable=True."
        )
