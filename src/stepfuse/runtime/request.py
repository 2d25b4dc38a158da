"""What a caller asks of one step."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from stepfuse.lang.gradients import GradientHandling, Option
from stepfuse.lang.reductions import AxisError
from stepfuse.lang.rule import Rule, Trace
from stepfuse.lang.storage import Storage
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

    def label(self, param: Any, position: int) -> str:
        """How an error refers to one of the parameters."""
        name = self.name_of(param)
        return f"parameter {position}" if name is None else f"parameter {position} ({name})"


class StepOptions(NamedTuple):
    """The step keywords that apply to all groups together."""

    max_grad_norm: Any = None
    skip_nonfinite: bool = False
    loss_scale: Any = None
    found_inf: Any = None  # from a gradient scaler: the step is skipped unless it is zero
    offload: bool = False
    norm_group: Any = None

    @property
    def measures(self) -> bool:
        """Whether the gradients are read once before the update."""
        return self.skip_nonfinite or self.max_grad_norm is not None

    @property
    def handling(self) -> GradientHandling:
        return GradientHandling(
            unscale=self.loss_scale is not None,
            clip=self.max_grad_norm is not None,
            measure=self.measures,
            skip=self.skip_nonfinite or self.found_inf is not None,
        )


Controls = StepOptions  # the name in pickles of release 0.1.0


def option_numbers(adapter: Adapter, given: Mapping[Option, Any]) -> dict[Any, Any]:
    """The arguments that those of some step keywords that are in use supply."""
    in_use = {option.name.lower(): value for option, value in given.items() if value is not None}
    return {Option[name.upper()]: value for name, value in split(in_use, adapter.number)[1].items()}


class TracedGroup:
    """A group in one step: the numbers that it reads, and the traces that its hyper-parameters pick."""

    def __init__(self, adapter: Adapter, group: Group) -> None:
        self.group = group
        self._arguments, self._readable = split(group.hypers, adapter.number)
        self.numbers: dict[Any, Any] = dict(self._readable)
        if group.differentiable:
            self.numbers = split(group.hypers, lambda _, value: (value.reshape(()), True))[1]
        if group.ema_decay is not None:
            self.numbers.update(option_numbers(adapter, {Option.EMA_DECAY: group.ema_decay}))
        self._traces: dict[int | None, Trace] = {}
        # What, besides the trace, the group's programs depend on.
        self.settings = (group.storage, group.lazy, group.differentiable, group.scalar_dtype)

    def trace(self, ndim: int) -> Trace:
        """The trace for parameters with this many axes. The rule runs only if it takes a new branch."""
        found = self._traces.get(None) or self._traces.get(ndim)
        if found is None:
            found = self.group.rule._tracer(self._arguments, self._readable, Ranks(ndim))
            self._traces[found.ndim] = found
        return found

    def trace_for(self, param: Any, position: int) -> Trace:
        try:
            return self.trace(len(param.shape))
        except AxisError as error:
            label, name = self.group.label(param, position), self.group.rule.__name__
            raise AxisError(f"In {name}, {label} has shape {tuple(param.shape)}: {error}") from None


def check_rule(adapter: Adapter, groups: Sequence[Group]) -> None:
    """Traces the rule for every parameter, so that a fault in it shows now and not at the first step."""
    position = 0
    for group in groups:
        traced = TracedGroup(adapter, group)
        for param in group.params:
            traced.trace_for(param, position)
            position += 1
