"""With `STEPFUSE_DEBUG=1`, a step calls the rule as ordinary Python, on real arrays.

Nothing is traced or compiled, so `print` and pdb show numbers, and the result is an oracle for the compiler.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stepfuse.compiler.storage import Format, Storage
from stepfuse.ir.dtypes import compute_dtype
from stepfuse.ir.extents import ELEMENT, Shape, shape_at
from stepfuse.ir.graph import Slot
from stepfuse.lang.plain import plain_functions
from stepfuse.lang.reductions import from_the_end
from stepfuse.lang.state import State, call_by_names, shape_of
from stepfuse.runtime.gradients import describe_floats, describe_gradient
from stepfuse.step.plain_functions import PlainFunctions, Unfinished
from stepfuse.step.plan import Step
from stepfuse.step.shared import held_value
from stepfuse.step.totals import GradientStatistics


def _require_plain(step: Step, position: int, param: Any) -> None:
    group, found = step.groups[step.group_of(position)], describe_floats(step.adapter, param, "A parameter")
    options = {
        "a keyword for storage or for an average": group.storage != Storage(),
        "lazy=True": group.lazy,
        "differentiable=True": group.differentiable,
        "offload": step.options.offload,
        "norm_group": step.options.norm_group is not None,
        "a hashed table": step.adapter.table(param) is not None,
        "a sharded or complex parameter": found.shard or len(found.shape) != len(param.shape),
    }
    for name in filter(options.get, options):
        raise ValueError(
            f"STEPFUSE_DEBUG=1 runs the rule alone, on plain arrays, and cannot be combined with {name}. "
            "Leave that out while you debug."
        )


class _PlainState:
    """The `state` argument of a rule. `values` holds what it has read or assigned."""

    _member: _Member
    values: dict[str, Any]

    def __init__(self, member: _Member) -> None:
        vars(self).update(_member=member, values={})

    def __getattr__(self, name: str) -> Any:
        member = self._member
        if name == "step":
            return member.functions.scalar(member.count + 1)
        if name not in self.values:
            self[name] = member.start(name) if self.fresh(name) else member.held(name)
        return self.values[name]

    def __setattr__(self, name: str, value: Any) -> None:
        functions, shape = self._member.functions, self._member.shape_of(name)
        array = functions.array(value, None if shape else "float64")
        try:
            self.values[name] = functions.array(
                functions.xp.broadcast_to(array, shape), None if shape else "float64"
            )
        except (RuntimeError, ValueError):
            raise TypeError(
                f"state.{name} has shape {shape}, but was given shape {tuple(array.shape)}. Reduce the "
                "value, or change the state's declaration."
            ) from None

    __getitem__, __setitem__ = __getattr__, __setattr__

    def fresh(self, name: str) -> bool:
        return self._member.held(name) is None


class _Member:
    """One parameter in the step."""

    def __init__(self, step: Step, position: int, grad: Any) -> None:
        self.step, self.position, self.number = step, position, step.group_of(position)
        self.group, self.old = step.groups[self.number], step.states[position]
        adapter, param = step.adapter, step.params[position]
        _require_plain(step, position, param)
        name = self.group.label(param, position)
        self.param = buffer = describe_floats(adapter, param, name)
        self.count = float(self.old.get("step", 0))
        self.functions = PlainFunctions(adapter, buffer, position, self.count)
        values, rows = describe_gradient(adapter, grad, buffer, f"the gradient of {name}", False, False)
        self.grad = values.array if rows is None else rows.written_out(adapter, buffer.shape, values)
        self.squares = float((adapter.convert(self.grad, "float64", "cpu") ** 2).sum())
        self.inputs = {
            key: describe_floats(adapter, v, key, False).array for key, v in step.inputs(position).items()
        }

    def spec(self, name: str) -> State:
        if name not in self.group.rule._state:
            raise AttributeError(
                f"state.{name} is not declared, or cannot be assigned. See @sf.rule(state=...)."
            )
        return self.group.rule._state[name]

    def held(self, name: str) -> Any:
        return (
            held_value(self.step, name, self.param.device) if self.spec(name).shared else self.old.get(name)
        )

    def start(self, name: str) -> Any:
        start, known = (
            self.spec(name).start,
            {"param": self.functions.array(self.param.array), **self.group.hypers},
        )
        return call_by_names(start, known, f"The start of state.{name}") if callable(start) else start

    def shape_of(self, name: str) -> Shape:
        spec, shape = self.spec(name), self.param.shape
        if spec.shape is not None:
            return shape_of(name, spec, shape, self.group.hypers)
        if spec.scalar or spec.shared:
            return ()
        return shape if spec.axis is None else shape_at(from_the_end(spec.axis, len(shape)), shape)

    def run(self, factor: float, group_norm: float, totals: Sequence[float]) -> None:
        """Calls the rule, on copies."""
        functions, self.state = self.functions, _PlainState(self)
        functions.begin(totals, group_norm)
        if self.group.max_tensor_norm is not None:
            factor *= min(float(self.group.max_tensor_norm) / (math.sqrt(self.squares) * factor + 1e-6), 1.0)
        inputs = {name: functions.array(value) for name, value in self.inputs.items()}
        param, grad = functions.array(self.param.array), functions.array(self.grad) * factor
        token = plain_functions.set(functions)
        try:
            self.result = self.group.rule(param, grad, self.state, **self.group.hypers, **inputs)
            if functions.has_branched:
                self._start_unread_state()
        finally:
            plain_functions.reset(token)

    def _start_unread_state(self) -> None:
        """State that only a later step's branch reads must still start from this step's weights."""
        for name, spec in self.group.rule._state.items():
            if callable(spec.start) and self.state.fresh(name):
                with contextlib.suppress(IndexError):  # it is for parameters with more axes
                    self.state[name]

    def store(self, shared: Mapping[str, Any]) -> None:
        adapter, buffer, param = self.step.adapter, self.param, self.step.params[self.position]
        scalars = compute_dtype(self.group.scalar_dtype or buffer.dtype)
        arrays = {**self.old, "step": adapter.convert(self.count + 1, scalars, buffer.device), **shared}
        for name, value in self.state.values.items():
            spec = self.spec(name)
            if spec.shared:
                continue
            dtype = scalars if spec.scalar else buffer.dtype if spec.shape is None else self.functions.compute
            if spec.shape is None and not spec.scalar and spec.axis is None:
                arrays[name] = adapter.allocate(
                    param, Format(name, dtype), Slot(name, dtype, ELEMENT), buffer.device
                )
            else:
                arrays[name] = adapter.zeros(tuple(value.shape), dtype, buffer.device)
            arrays[name][...] = self.functions.unwrapped(value)
        buffer.array[...] = self.functions.unwrapped(self.functions.array(self.result))
        adapter.mark_written([param])
        self.step.save(self.position, arrays)


def _run_all(members: Sequence[_Member], factor: float, norms: Mapping[int, float]) -> None:
    """A rule stops at each `sf.total` until all have reached it, and then starts again."""
    totals: list[float] = []
    while True:
        terms = []
        for member in members:
            try:
                member.run(factor, norms[member.group.scope] * factor, totals)
            except Unfinished as unfinished:
                terms.append(unfinished.term)
        if not terms:
            return
        if len(terms) != len(members):
            raise ValueError("Only some parameters reach a call of sf.total. Call it outside the branch.")
        totals.append(sum(terms))


def apply(step: Step, positions: Sequence[int], grads: Sequence[Any]) -> GradientStatistics:
    """Updates some parameters."""
    adapter, options = step.adapter, step.options
    members = [_Member(step, position, grad) for position, grad in zip(positions, grads) if grad is not None]
    squares = dict.fromkeys((group.scope for group in step.groups), 0.0)
    for member in members:
        squares[member.group.scope] += member.squares
    factor = 1 / float(options.loss_scale or 1.0)
    norm = math.sqrt(sum(squares.values())) * factor
    if options.max_grad_norm is not None:
        factor *= min(float(options.max_grad_norm) / (norm + 1e-6), 1.0)
    skip = (options.skip_nonfinite and not math.isfinite(norm)) or bool(options.found_inf)
    statistics = GradientStatistics(
        adapter.convert(norm, "float64", "cpu") if options.measures else None, skip
    )
    if skip:
        return statistics
    with np.errstate(all="ignore"):
        _run_all(members, factor, {scope: math.sqrt(total) for scope, total in squares.items()})
        shared: dict[str, Any] = {}
        for member in members:
            for name, value in member.state.values.items():
                if member.spec(name).shared:
                    shared.setdefault(name, adapter.convert(float(value), "float64", member.param.device))
                    if repr(float(value)) != repr(float(shared[name])):
                        raise ValueError(f"state.{name} is shared, but parameters give it different values.")
        for position, state in enumerate(step.states):
            if not shared.keys().isdisjoint(state):
                step.save(position, {**state, **shared})
        for member in members:
            member.store(shared)
    return statistics
