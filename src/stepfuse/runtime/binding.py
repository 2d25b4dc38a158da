"""The check phase for one parameter: everything that can fail, before anything is written."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from stepfuse import backends
from stepfuse.backends.work import Buffer, Task
from stepfuse.lang.rule import Trace
from stepfuse.lang.storage import Recipe, recipe
from stepfuse.runtime.adapter import IRREGULAR, Adapter
from stepfuse.runtime.gradients import describe_gradient
from stepfuse.runtime.overlap import require_distinct_elements
from stepfuse.runtime.request import Controls, Group
from stepfuse.runtime.state import ParamState


class Setting(NamedTuple):
    """A group in one step: the trace that its hyper-parameters pick, and the numbers that it reads."""

    number: int
    group: Group
    trace: Trace
    numbers: dict[str, Any]


@dataclass
class Binding:
    """A checked parameter, with its gradient and state, ready to join a job."""

    position: int
    recipe: Recipe
    backend: str
    task: Task
    # Set while the binding holds arrays, which makes it good for one step only.
    state: ParamState | None
    state_changed: bool
    reusable: bool

    @property
    def written(self) -> list[tuple[str, Buffer]]:
        """The memory that the update may write, with names for errors."""
        owner = f"parameter {self.position}"
        return [
            (owner if name == "param" else f"state {name!r} of {owner}", buffer)
            for name, buffer in self.task.buffers.items()
            if name != "grad"
        ]

    @property
    def needs_host_decision(self) -> bool:
        """Whether the host does part of the update, and so must know if the step is skipped."""
        grows = self.state is not None and self.state.generations is not None
        return self.state_changed or grows or bool(self.recipe.excursions)

    def without_arrays(self) -> Binding:
        """A copy to keep between steps. Holding arrays would keep replaced tensors in memory."""
        buffers = {name: buffer._replace(array=None) for name, buffer in self.task.buffers.items()}
        return replace(self, task=replace(self.task, buffers=buffers), state=None)

    def copy_gradient(self, adapter: Adapter) -> None:
        """Reads the gradient through a copy, for when it lies in memory that the step writes."""
        grad = self.task.buffers["grad"]
        duplicate = adapter.convert(grad.array, grad.dtype, grad.device)
        self.task.buffers["grad"] = adapter.describe(duplicate, "gradient", write=False)


def bind(
    adapter: Adapter,
    setting: Setting,
    controls: Controls,
    position: int,
    param: Any,
    grad: Any,
    old_state: Mapping[str, Any],
) -> Binding:
    """Checks one parameter, and makes the state that it lacks without storing it."""
    group = setting.group
    own_state = old_state
    if (table := adapter.table(param)) is not None:
        own_state = table.before_step(old_state)
        grad = table.by_slots(grad, f"the gradient of parameter {position}")
    state = ParamState(adapter, group, param, position, own_state, controls.offload)
    shape, grows = state.param.shape, state.generations is not None
    name = f"the gradient of {state.name}"
    lazy = group.lazy or grows
    values, rows = describe_gradient(adapter, adapter.aligned(grad, param), state.param, name, lazy, grows)
    dtypes = (state.param.dtype, values.dtype, state.cell_dtype)
    chosen = recipe(setting.trace, state.storage, controls.treatment, dtypes)
    if chosen.excursions and (controls.offload or state.param.shard or (rows is not None and rows.lazy)):
        raise ValueError(
            f"The rule {group.rule.__name__} needs all of {state.name} in one place, so the parameter "
            "cannot be "
            "sharded, offloaded or updated lazily. Drop that option, or use an element-wise rule."
        )
    if rows is not None and rows.lazy:
        if chosen.program.blocked and (rows.dims != 1 or len(shape) < 2):
            raise ValueError(
                f"{name} names less than whole rows of shape {shape}, but int8 state is kept in blocks along "
                "rows. Give this parameter a group with state_dtype=None or lazy=False."
            )
        state.facts["size"] = values.size
        if state.param.shard is not None and "size" in chosen.program.facts:  # a mean over all ranks' rows
            size = adapter.convert(values.size, "float64", "cpu")
            state.facts["size"] = float(adapter.all_reduce(size, "sum", state.param.shard.groups))
    state.complete(chosen, setting.numbers)
    buffers = {"param": state.param, "grad": values, **state.buffers}
    changed = state.arrays.keys() != old_state.keys() or any(
        v is not old_state[k] for k, v in state.arrays.items()
    )
    backend = "eager" if group.differentiable else backends.choose(state.param.device)
    holds_arrays = grows or controls.offload or chosen.excursions or backend == "eager"
    reusable = not (changed or holds_arrays or rows is not None)
    if reusable:  # a survey cannot tell when an array of another library is replaced
        reusable = IRREGULAR not in adapter.survey([param, *map(state.arrays.get, state.buffers)])[:, 1]
    task = Task(shape, buffers, state.facts, setting.number, rows)
    binding = Binding(position, chosen, backend, task, state, changed, reusable)
    for label, buffer in binding.written:
        require_distinct_elements(buffer, label)
    return binding
