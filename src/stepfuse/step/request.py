"""What a caller asks of one step, and what that comes to: each group's numbers and traces."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from numbers import Real
from typing import Any, NamedTuple

from stepfuse import backends
from stepfuse.compiler.storage import Storage, keys_of
from stepfuse.ir.extents import ARRAY, Shape, size_along
from stepfuse.ir.graph import Fresh, Shared, Size, Slot
from stepfuse.lang.functions import AxisError, is_debugging
from stepfuse.lang.gradients import GradientHandling, Option
from stepfuse.lang.rule import Rule
from stepfuse.lang.rule_graph import Trace
from stepfuse.lang.state import STEP, shape_of
from stepfuse.lang.tracing import Ranks, split
from stepfuse.runtime import disk
from stepfuse.runtime.adapter import Adapter

States = Sequence[dict[str, Any]]  # each parameter's, by its position
# Called with a position and a state mapping, where a parameter's state gains or replaces an array.
SaveState = Callable[[int, dict[str, Any]], None]
# For each gradient, the small arrays that come with it, such as its scales, by name.
Beside = Sequence[Mapping[str, Any]]

_NUMBERS = frozenset({float, int})
_IMMUTABLE = _NUMBERS | {bool, str, type(None)}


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
    places: Sequence[int] = ()  # if it is one of some `parts`, where its parameters were in the whole

    def parts(self, kinds: Iterable[Hashable]) -> dict[Any, Group]:
        """The group divided by each parameter's kind. In this order, the parts keep their positions."""
        places: dict[Hashable, list[int]] = {}
        for place, kind in enumerate(kinds):
            places.setdefault(kind, []).append(place)
        param_at = self.params.__getitem__
        return {k: self._replace(params=list(map(param_at, own)), places=own) for k, own in places.items()}

    def label(self, param: Any, position: int) -> str:
        """How an error refers to one of the parameters."""
        name = self.name_of(param)
        return f"parameter {position}" if name is None else f"parameter {position} ({name})"


def members(groups: Sequence[Group]) -> tuple[list[Any], list[int]]:
    """Every parameter in the order of its position, and the number of each one's group."""
    params: list[Any] = []
    owners: list[int] = []
    moved: list[tuple[int, Any, int]] = []
    for number, group in enumerate(groups):
        if not group.places or group.places[0] == 0:  # else it is a later part of a whole that has begun
            start = len(params)
        if group.places:
            moved += zip(map(start.__add__, group.places), group.params, repeat(number))
        params += group.params
        owners += repeat(number, len(group.params))
    for position, param, number in moved:
        params[position], owners[position] = param, number
    return params, owners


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
        return GradientHandling(
            unscale=self.loss_scale is not None,
            clip=self.max_grad_norm is not None,
            measure=self.measures,
            skip=self.may_skip,
            clip_tensor=group.max_tensor_norm is not None,
        )

    @property
    def may_skip(self) -> bool:
        return self.skip_nonfinite or self.found_inf is not None


def _option_numbers(adapter: Adapter, given: Mapping[Option, Any]) -> dict[Any, Any]:
    """The arguments that those of some step keywords that are in use supply."""
    numbers = {}
    for option, value in given.items():
        if type(value) in _NUMBERS or (value is not None and isinstance(value, Real)):
            numbers[option] = float(value)
        elif value is not None:
            numbers[option], _ = adapter.number(option.name.lower(), value)
    return numbers


def _is_immutable(value: Any) -> bool:
    return type(value) in _IMMUTABLE or (type(value) is tuple and _IMMUTABLE.issuperset(map(type, value)))


class TracedGroup:
    """A group, with the numbers that it reads and the traces that its hyper-parameters pick.

    Attributes:
        settings: What, besides the trace, the group's programs depend on.
    """

    def __init__(self, adapter: Adapter, group: Group) -> None:
        self._adapter = adapter
        self._form: Hashable = None  # all but the values of its hyper-parameters
        self._traces: dict[int | None, Trace] = {}
        self._sized: dict[Shape, Trace] = {}
        self._deciding: set[str] = set()  # the numbers on which those traces depend
        self._reads_state = False  # whether they depend on a parameter's state too
        self.renew(group)

    def renew(self, group: Group) -> bool:
        """Takes the group as it is now, and says whether every trace is sure to be as it was.

        Mostly nothing has changed but a number that no branch reads, such as the rate.
        """
        flags = (group.lazy, group.differentiable, group.max_tensor_norm is None)
        self.group, self.settings = group, (group.storage, *flags, group.scalar_dtype, *group.inputs)
        form = (group.rule, self.settings, *group.hypers)
        is_alike = form == self._form and not self._reads_state
        if is_alike and self._is_immutable:
            values = (*group.hypers.values(), group.ema_decay, group.max_tensor_norm)
            for (name, old), new in zip(self._values.items(), values):
                if new is old:
                    continue
                if type(new) is not float or type(old) is not float or name in self._deciding:
                    break
                self._values[name] = self.numbers[name] = self._readable[name] = new
            else:
                return True
        # A group that is refused below leaves no trace to be taken for its own.
        self._form, before = None, self._decisive() if is_alike else None
        self._read(group)
        self._form, is_alike = form, before is not None and before == self._decisive()
        if not is_alike:
            self._traces, self._sized, self._reads_state = {}, {}, False
        return is_alike

    def _read(self, group: Group) -> None:
        given = {Option.EMA_DECAY: group.ema_decay, Option.MAX_TENSOR_NORM: group.max_tensor_norm}
        hypers = {**group.hypers, **dict.fromkeys(group.inputs, True)}
        self._arguments, self._readable = split(hypers, self._adapter.number)
        self.numbers: dict[Any, Any] = {**self._readable, **_option_numbers(self._adapter, given)}
        if group.differentiable:
            self.numbers.update(split(group.hypers, lambda _, value: (value.reshape(()), True))[1])
        self._values: dict[Any, Any] = dict([*group.hypers.items(), *given.items()])
        self._is_immutable: bool = all(map(_is_immutable, self._values.values()))

    def _decisive(self) -> tuple[Any, ...] | None:
        """All that the traces were picked by, or None if that includes an array, which may have changed."""
        numbers = [self._readable.get(name, 0) for name in self._deciding]
        kinds = list(map(type, numbers))
        return (self._arguments, numbers, kinds) if _NUMBERS.issuperset(kinds) else None

    def trace(self, ndim: int) -> Trace:
        """The trace for parameters with this many axes. The rule runs only if it takes a new branch."""
        found = self._traces.get(None) or self._traces.get(ndim)
        if found is None:
            tracer = self.group.rule._tracer
            found = tracer(self._arguments, self._readable, Ranks(ndim))
            self._traces[found.ndim] = found
            self._deciding |= tracer.deciding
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
            self._sized[shape] = self._with_shapes(trace.decided(lambda n: self._number(n, shape)), shape)
        self._reads_state |= bool(self._sized[shape].gates)
        return self._sized[shape].decided(lambda name: self._number(name, shape, state))

    def _with_shapes(self, trace: Trace, shape: Shape) -> Trace:
        declared, hypers = self.group.rule._state, self.group.hypers
        names = [name for name in trace.starts if name in trace.used and trace.state[name].extent == ARRAY]
        if any(callable(declared[name].shape) for name in names):
            self._deciding.update(self._readable)
        return trace.with_shapes(tuple((n, shape_of(n, declared[n], shape, hypers)) for n in names))

    def _number(self, name: Any, shape: Shape, state: Mapping[str, Any] | None = None) -> float | None:
        """A number that a branch reads, if the host can know it before the step."""
        if isinstance(name, Size):
            return size_along(name.axes, shape)
        found = None
        if isinstance(name, str):
            found = self._readable.get(name)
            self._deciding.add(name)
        if state is not None and isinstance(name, Fresh):
            return float(all(state.get(key) is None for key in keys_of(name.state)))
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


def traced_members(adapter: Adapter, groups: Sequence[Group]) -> list[tuple[TracedGroup, Any]]:
    """Every parameter in the order of its position, with its group."""
    traced = [TracedGroup(adapter, group) for group in groups]
    return [(traced[number], param) for param, number in zip(*members(groups))]


def check_rule(adapter: Adapter, groups: Sequence[Group]) -> None:
    """Traces the rule for every parameter, so that a fault in it shows now and not at the first step."""
    for position, (traced, param) in enumerate([] if is_debugging() else traced_members(adapter, groups)):
        traced.trace_for(param, position, {})


class Step:
    """What stays the same from `begin` to `end`. One object serves all steps, and holds no array in between.

    Attributes:
        owners: For each position, the number of its group.
        numbers: The arguments that the step's own keywords supply. `group_numbers` has each group's.
        settings: What, besides its group and its arrays, a parameter's programs depend on.
        revision: It grows whenever any parameter's `choice` may have changed.
    """

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.traced: list[TracedGroup] = []
        self.owners: list[int] = []
        self.options = StepOptions()
        self.settings: Hashable = None
        self.revision = 0
        self.is_captured = False  # in a CUDA graph
        self.close()

    def open(self, groups: Sequence[Group], states: States, save: SaveState, options: StepOptions) -> None:
        self.groups, self.states, self.save, self.options = groups, states, save, options
        given = {Option.LOSS_SCALE: options.loss_scale, Option.MAX_GRAD_NORM: options.max_grad_norm}
        self.numbers = _option_numbers(self.adapter, given)
        in_use = (*self.numbers, options.skip_nonfinite, options.found_inf is None, options.offload)
        settings = (backends.forced(), os.getpid(), *in_use)
        self.params, owners = members(groups)
        revision, self.revision = self.revision, self.revision + 1  # which stands if a group is refused
        is_alike = settings == self.settings and owners == self.owners and len(groups) == len(self.traced)
        if not is_alike:
            self.traced = [TracedGroup(self.adapter, group) for group in groups]
            self.settings, self.owners = settings, owners
            self.measures, self.may_skip = options.measures, options.may_skip
        self.group_numbers: list[dict[Any, Any]] = []
        self.has_inputs = self.is_differentiable = False
        for traced, group in zip(self.traced, groups):
            is_alike &= traced.renew(group)
            self.group_numbers.append(traced.numbers)
            self.has_inputs |= bool(group.inputs)
            self.is_differentiable |= group.differentiable
        if is_alike:
            self.revision = revision

    def close(self) -> None:
        """Lets go of the caller's arrays, and of the pages of state on disk that the step has brought in."""
        self.groups, self.states, self.params = (), (), []
        vars(self).pop("save", None)
        for traced in self.traced:
            vars(traced).pop("group", None)
        if self.options.offload:
            disk.release_all()

    def inputs_of(self, positions: Sequence[int], beside: Beside | None = None) -> list[dict[str, Any]]:
        """Some parameters' second tensors, and the arrays that come `beside` their gradients."""
        found: list[dict[str, Any]] = list(map(dict, beside or repeat({}, len(positions))))
        for own, position in zip(found, positions if self.has_inputs else ()):
            number = self.owners[position]
            index = self.owners[:position].count(number)
            own.update({name: values[index] for name, values in self.groups[number].inputs.items()})
        return found

    def choice(self, position: int) -> tuple[Trace, Hashable]:
        """All that a parameter's programs take from its group, and from its branches."""
        number = self.owners[position]
        trace = self.traced[number].trace_for(self.params[position], position, self.states[position])
        return trace, (number, self.traced[number].settings)

    def choices(self, samples: Sequence[int], positions: Sequence[int]) -> Hashable:
        """The choices of some parameters. Unless a rule calls the library, the samples stand for all."""
        found = list(map(self.choice, samples))
        if any(trace.is_per_tensor for trace, _ in found):
            found = list(map(self.choice, positions))
        return self.settings, len(self.params), *map(self.owners.__getitem__, positions), *found
