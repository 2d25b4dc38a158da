"""With `STEPFUSE_DEBUG=1`, a step calls the rule as ordinary Python, on real arrays.

The rule is not traced or compiled, so `print` and pdb show numbers, and the result is an oracle for the
compiler. Unscaling, clipping and skipping are an ordinary step's, by a rule that only keeps what it receives.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from stepfuse.compiler.storage import Storage, state_format
from stepfuse.ir.dtypes import compute_dtype
from stepfuse.ir.extents import ARRAY, ELEMENT, TENSOR, shape_at
from stepfuse.lang.functions import from_the_end, plain_functions
from stepfuse.lang.gradients import group_grad_norm
from stepfuse.lang.rule import rule
from stepfuse.lang.state import State, StateSpec, call_by_names, shape_of
from stepfuse.runtime.gradients import describe_floats
from stepfuse.step.plain_functions import PlainFunctions, Unfinished
from stepfuse.step.request import Beside, Step
from stepfuse.step.shared import held_value
from stepfuse.step.state import ParamState

if TYPE_CHECKING:
    from stepfuse.step.updater import Updater


@rule(state={"received": State(exact=True), "group_norm": State(scalar=True)}, count_steps=False)
def _receive(param: Any, grad: Any, state: Any, *, has_group_norm: bool) -> Any:
    state.received = grad
    if has_group_norm:
        state.group_norm = group_grad_norm()
    return param


def _require_plain(step: Step, position: int, param: Any) -> None:
    group, found = step.groups[step.owners[position]], describe_floats(step.adapter, param, "A parameter")
    storage = group.storage._replace(stochastic_rounding=False)  # the default, which is ignored here
    options = {
        "a keyword for storage or for an average": storage != Storage(),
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
    """The `state` argument of a rule."""

    def __init__(self, member: _Member) -> None:
        vars(self)["_member"] = member

    def __getattr__(self, name: str) -> Any:
        return self._member.read(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._member.assign(name, value)

    __getitem__, __setitem__ = __getattr__, __setattr__

    def fresh(self, name: str) -> bool:
        return self._member.held(name) is None


class _Member:
    """One parameter in the step. `values` holds the state that the rule has read or assigned."""

    def __init__(self, step: Step, position: int, received: Mapping[str, Any]) -> None:
        self.step, self.position, self.received = step, position, received
        self.group, self.old = step.groups[step.owners[position]], step.states[position]
        self.new = ParamState(step.adapter, self.group, step.params[position], position, None)
        self.param, self.count = self.new.param, float(self.old.get("step", 0))
        self.functions = PlainFunctions(step.adapter, self.param, position, self.count)
        (inputs,) = step.inputs_of([position])
        self.inputs = {key: describe_floats(step.adapter, v, key, False).array for key, v in inputs.items()}
        self.values: dict[str, Any] = {}

    def declared(self, name: str) -> State:
        if name not in self.group.rule._state:
            raise AttributeError(f"state.{name} is not declared, or is read-only. See @sf.rule(state=...).")
        return self.group.rule._state[name]

    def held(self, name: str) -> Any:
        is_shared = self.declared(name).shared
        return held_value(self.step, name, self.param.device) if is_shared else self.old.get(name)

    def spec(self, name: str) -> StateSpec:
        """Where some state lies beside this parameter."""
        declared, shape = self.declared(name), self.param.shape
        if declared.shape is not None:
            return StateSpec(name, ARRAY, shape=shape_of(name, declared, shape, self.group.hypers))
        if declared.scalar or declared.shared:
            return StateSpec(name, TENSOR, zero_dim=True, shape=())
        extent = ELEMENT if declared.axis is None else from_the_end(declared.axis, len(shape))
        return StateSpec(name, extent, shape=shape_at(extent, shape))

    def read(self, name: str) -> Any:
        if name == "step":
            return self.functions.scalar(self.count + 1)
        if name not in self.values:
            value = self.declared(name).start if self.held(name) is None else self.held(name)
            if callable(value):
                known = {"param": self.functions.array(self.param.array), **self.group.hypers}
                value = call_by_names(value, known, f"The start of state.{name}")
            self.assign(name, value)
        return self.values[name]

    def assign(self, name: str, value: Any) -> None:
        functions, shape = self.functions, self.spec(name).shape
        dtype = None if shape else "float64"
        array = functions.array(value, dtype)
        try:
            self.values[name] = functions.array(functions.xp.broadcast_to(array, shape), dtype)
        except (RuntimeError, ValueError):
            raise TypeError(
                f"state.{name} has shape {shape}, but was given shape {tuple(array.shape)}. Reduce the "
                "value, or change the state's declaration."
            ) from None

    def run(self, totals: Sequence[float]) -> None:
        """Calls the rule, on copies."""
        functions, self.values = self.functions, {}
        functions.begin(totals, float(self.received.get("group_norm", np.nan)))
        inputs = {name: functions.array(value) for name, value in self.inputs.items()}
        param, grad = functions.array(self.param.array), functions.array(self.received["received"])
        token = plain_functions.set(functions)
        try:
            self.result = self.group.rule(param, grad, _PlainState(self), **self.group.hypers, **inputs)
            # State that only a later step's branch reads must still start from this step's weights.
            for name, declared in self.group.rule._state.items() if functions.has_branched else ():
                if callable(declared.start) and self.held(name) is None:
                    with contextlib.suppress(IndexError):  # it is for parameters with more axes
                        self.read(name)
        finally:
            plain_functions.reset(token)

    def store(self, shared: Mapping[str, Any]) -> None:
        functions, dtype = self.functions, self.param.dtype
        values = {StateSpec("step", TENSOR, zero_dim=True): self.read("step")}
        values.update({self.spec(name): value for name, value in self.values.items() if name not in shared})
        scalars = compute_dtype(self.group.scalar_dtype or dtype)
        for spec, value in values.items():
            form = state_format(spec, dtype, scalars, self.group.storage)
            self.new.allocate(form, form.slots[0]).array[...] = functions.unwrapped(value)
        self.param.array[...] = functions.unwrapped(functions.array(self.result))
        self.step.adapter.mark_written([self.step.params[self.position]])
        self.step.save(self.position, {**self.old, **self.new.arrays, **shared})


def _run_all(members: Sequence[_Member]) -> None:
    """A rule stops at each `sf.total` until all have reached it, and then starts again."""
    totals: list[float] = []
    while True:
        terms = []
        for member in members:
            try:
                member.run(totals)
            except Unfinished as unfinished:
                terms.append(unfinished.term)
        if not terms:
            return
        if len(terms) != len(members):
            raise ValueError("Only some parameters reach a call of sf.total. Call it outside the branch.")
        totals.append(sum(terms))


def apply(
    compiled: Updater, step: Step, positions: Sequence[int], grads: list[Any], beside: Beside | None
) -> None:
    """Updates some parameters. `compiled` handles their gradients, and is left with the statistics."""
    for position in positions:
        _require_plain(step, position, step.params[position])
    receiving = {"rule": _receive, "storage": Storage(state_dtype="float32"), "scalar_dtype": "float64"}
    groups = [
        group._replace(**receiving, hypers={"has_group_norm": group.max_tensor_norm is None}, inputs={})  # type: ignore[arg-type]
        for group in step.groups
    ]
    received: list[dict[str, Any]] = [{} for _ in step.params]  # and so they stay, if the step is skipped
    compiled.begin(groups, received, received.__setitem__, step.options)
    compiled.apply(positions, grads, beside)
    members = [_Member(step, position, received[position]) for position in positions if received[position]]
    with np.errstate(all="ignore"):
        _run_all(members)
        shared: dict[str, Any] = {}
        for member in members:
            for name, value in member.values.items():
                if member.declared(name).shared:
                    new = step.adapter.convert(float(value), "float64", member.param.device)
                    if repr(float(new)) != repr(float(shared.setdefault(name, new))):
                        raise ValueError(f"state.{name} is shared, but parameters give it different values.")
        for position, state in enumerate(step.states):
            if not shared.keys().isdisjoint(state):
                step.save(position, {**state, **shared})
        for member in members:
            member.store(shared)
