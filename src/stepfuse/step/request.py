"""What a caller asks of one step."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stepfuse.compiler.storage import Storage
from stepfuse.ir.extents import ARRAY, Shape, size_along
from stepfuse.ir.graph import Fresh, Shared, Size, Slot
from stepfuse.lang.gradients import GradientHandling, Option
from stepfuse.lang.plain import is_debugging
from stepfuse.lang.reductions import AxisError
from stepfuse.lang.rule import Rule
from stepfuse.lang.state import STEP, shape_of
from stepfuse.lang.trace import Trace
from stepfuse.lang.tracing import Ranks, split
from stepfuse.runtime.adapter import Adapter


class Group(NamedTuple):
    """Parameters that share a rule, its hyper-parameters and a way of being stored."""

    rule: Rule
    params: Sequence[Any]
    hypers: Mapping[str, Any]
    storage: Storage = Storage()
    ema_decay: Any = None
    lazy: bool = False
    differentiable: bool = False
    scalar_dtype: str | None = None  # of scalar state; None for the type of element arithmetic
    scope: int = 0  # groups with one scope share their `group_grad_norm()`
    name_of: Callable[[Any], str | None] = lambda param: None
    inputs: Mapping[str, Sequence[Any]] = {}  # the rule's second tensors, with one for each parameter
    max_tensor_norm: Any = None

    def label(self, param: Any, position: int) -> str:
        """How an error refers to one of the parameters."""
        name = self.name_of(param)
        return f"parameter {position}" if name is None else f"parameter {position} ({name})"


@dataclass(frozen=True)
class Offload:
    """Keeps state on the host: in its memory, or else in files in a directory."""

    directory: str | None = None


class StepOptions(NamedTuple):
    """The step keywords that apply to all groups together."""

    max_grad_norm: Any = None
    skip_nonfinite: bool = False
    loss_scale: Any = None
    found_inf: Any = None  # from a gradient scaler: the step is skipped unless it is zero
    offload: Offload | None = None
    norm_group: Any = None

    @property
    def measures(self) -> bool:
        """Whether the gradients are read once before the update."""
        return self.skip_nonfinite or self.max_grad_norm is not None

    def handling_in(self, group: Group) -> GradientHandling:
        return self.handling._replace(clip_tensor=group.max_tensor_norm is not None)

    @property
    def handling(self) -> GradientHandling:
        return GradientHandling(
            unscale=self.loss_scale is not None,
            clip=self.max_grad_norm is not None,
            measure=self.measures,
            skip=self.skip_nonfinite or self.found_inf is not None,
        )


def option_numbers(adapter: Adapter, given: Mapping[Option, Any]) -> dict[Any, Any]:
    """The arguments that those of some step keywords that are in use supply."""
    in_use = {option.name.lower(): value for option, value in given.items() if value is not None}
    return {Option[name.upper()]: value for name, value in split(in_use, adapter.number)[1].items()}


class TracedGroup:
    """A group in one step: the numbers that it reads, and the traces that its hyper-parameters pick."""

    def __init__(self, adapter: Adapter, group: Group) -> None:
        self.group, self._adapter = group, adapter
        hypers = {**group.hypers, **dict.fromkeys(group.inputs, True)} if group.inputs else group.hypers
        self._arguments, self._readable = split(hypers, adapter.number)
        self.numbers: dict[Any, Any] = dict(self._readable)
        if group.differentiable:
            self.numbers = split(group.hypers, lambda _, value: (value.reshape(()), True))[1]
        if group.ema_decay is not None or group.max_tensor_norm is not None:
            given = {Option.EMA_DECAY: group.ema_decay, Option.MAX_TENSOR_NORM: group.max_tensor_norm}
            self.numbers.update(option_numbers(adapter, given))
        self._traces: dict[int | None, Trace] = {}
        self._sized: dict[Shape, Trace] = {}
        # What, besides the trace, the group's programs depend on.
        flags = (group.lazy, group.differentiable, group.max_tensor_norm is None)
        self.settings = (group.storage, *flags, group.scalar_dtype, *group.inputs)

    def trace(self, ndim: int) -> Trace:
        """The trace for parameters with this many axes. The rule runs only if it takes a new branch."""
        found = self._traces.get(None) or self._traces.get(ndim)
        if found is None:
            found = self.group.rule._tracer(self._arguments, self._readable, Ranks(ndim))
            self._traces[found.ndim] = found
        return found

    def trace_for(self, param: Any, position: int, state: Mapping[str, Any]) -> Trace:
        """The trace for a parameter's next update, without the library calls that it does not need."""
        try:
            trace = self.trace(len(param.shape))
        except AxisError as error:
            label, name = self.group.label(param, position), self.group.rule.__name__
            raise AxisError(f"In {name}, {label} has shape {tuple(param.shape)}: {error}") from None
        if not trace.has_arrays:
            return trace
        shape = tuple(param.shape)
        if shape not in self._sized:
            self._sized[shape] = self._with_shapes(
                trace.decided(lambda name: self._number(name, shape)), shape
            )
        return self._sized[shape].decided(lambda name: self._number(name, shape, state))

    def _with_shapes(self, trace: Trace, shape: Shape) -> Trace:
        declared, hypers = self.group.rule._state, self.group.hypers
        names = [name for name in trace.starts if name in trace.used and trace.state[name].extent == ARRAY]
        return trace.with_shapes(
            tuple((name, shape_of(name, declared[name], shape, hypers)) for name in names)
        )

    def _number(self, name: Any, shape: Shape, state: Mapping[str, Any] | None = None) -> float | None:
        """A number that a branch reads, if the host can know it before the step."""
        if isinstance(name, Size):
            return size_along(name.axes, shape)
        found = self._readable.get(name) if isinstance(name, str) else None
        if state is not None and isinstance(name, Fresh):
            return float(state.get(name.state) is None and f"{name.state}_scales" not in state)
        if state is not None and isinstance(name, Slot):
            found = state.get(name.name, 0.0 if name == STEP.attr else None)
        if state is not None and isinstance(name, Shared) and not name.fresh:
            found = state.get(name.state)
        if hasattr(found, "shape") and self._adapter.capturing():
            raise RuntimeError(
                f"Whether {self.group.rule.__name__} makes a library call depends on a number on the device, "
                "so its step cannot be captured in a CUDA graph. Step outside the graph."
            )
        return None if found is None else float(found)


def check_rule(adapter: Adapter, groups: Sequence[Group]) -> None:
    """Traces the rule for every parameter, so that a fault in it shows now and not at the first step."""
    position = 0
    for group in () if is_debugging() else groups:
        traced = TracedGroup(adapter, group)
        for param in group.params:
            traced.trace_for(param, position, {})
            position += 1
