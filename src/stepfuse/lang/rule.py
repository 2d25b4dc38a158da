"""`@rule`: an update rule, and the graph that tracing it gives."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, overload

from stepfuse.lang import roles
from stepfuse.lang.expr import Expr, Value, as_node
from stepfuse.lang.extents import TENSOR
from stepfuse.lang.graph import Fresh, Node, attributes, const, source, spread, walk
from stepfuse.lang.state import STEP, Alias, State, StateSpec, StateView, declarations, fitted
from stepfuse.lang.tracing import Outputs, Tracer

REQUIRED = inspect.Parameter.empty
_STEP_SPEC = StateSpec("step", TENSOR, zero_dim=True)


@dataclass(frozen=True, eq=False)
class Trace:
    """What one set of branches through a rule computes."""

    updates: dict[str, Node]  # new values of `param` and of the state that changes
    starts: dict[str, Node]  # start values of all the state in use
    state: dict[str, StateSpec]  # all the state that the rule may have, in use or not
    ndim: int | None = None  # the parameter's number of axes, if the trace depends on it

    def counting(self) -> Trace:
        """The same trace, keeping a step count."""
        updates = {**self.updates, "step": (Expr(STEP) + 1).node}
        return replace(self, updates=updates, starts={"step": const(0.0), **self.starts})


def _require_assigned(changes: Mapping[str, Node], state: StateView, outputs: Outputs) -> None:
    """Catches `m = state.m; m *= beta`, which changes the state in torch and only the name `m` here."""
    for label, result in changes.items():
        name = label.removeprefix("state.")
        if name not in state._sources and result in walk(outputs.values()):
            continue
        remedy = f"assign `{label} = ...`" if name in state._sources else "return the new value, and use it"
        message = (
            f"`+=`, `*=` and their kin make a new value, and leave {label} as it was. To change it, "
            f"{remedy}. For a value of your own, write `x = x + ...`."
        )
        if outputs.get(name) is state._sources.get(name, source("param")):
            raise TypeError(message)
        warnings.warn(message, stacklevel=1)


class Rule:
    """An update rule, made by `@sf.rule`. Inside another rule, call it like the function it wraps."""

    __name__: str
    __qualname__: str

    def __init__(
        self, function: Callable[..., Value], state: Iterable[str] | Mapping[str, State], count_steps: bool
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        parameters = list(inspect.signature(function).parameters.values())
        positional = [p for p in parameters[:3] if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        named = [p for p in parameters[3:] if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        if len(positional) != 3 or len(named) != len(parameters) - 3:
            raise TypeError(
                f"{self.__name__}{inspect.signature(function)} is not a rule's signature. "
                "Write (param, grad, state, *, lr=..., ...), naming each hyper-parameter."
            )
        self._function = function
        self._state = declarations(state)
        self._count_steps = count_steps
        self._defaults = {parameter.name: parameter.default for parameter in named}
        self._tracer = Tracer(self._run, self._finish, counts_steps=True)

    def __call__(self, param: Value, grad: Value, state: Any, /, **hypers: Any) -> Any:
        return self._function(param, grad, state, **hypers)

    def __repr__(self) -> str:
        return f"<rule {self.__name__}>"

    def __reduce__(self) -> tuple[Any, ...] | str:
        # Rules are pickled by name, as functions are; `copy` takes a name to mean "keep this object".
        return self.__qualname__

    def _complete(self, hypers: Mapping[str, Any]) -> dict[str, Any]:
        """The given hyper-parameters, with defaults for the rest."""
        complete = {**self._defaults, **hypers}
        for name, value in complete.items():
            if name not in self._defaults:
                raise TypeError(
                    f"{self.__name__} has no hyper-parameter {name!r} (given {value!r}). "
                    f"It takes: {', '.join(self._defaults)}."
                )
            if value is REQUIRED:
                raise TypeError(f"{self.__name__} has no default for {name!r}. Pass {name}=<value>.")
        return complete

    def _start(self, name: str, known: Mapping[str, Any]) -> Value:
        start = self._state[name].start
        if not callable(start):
            return start
        wanted = list(inspect.signature(start).parameters)
        if not set(wanted) <= set(known):
            raise TypeError(f"The start of state.{name} takes {wanted}. Choose from {list(known)}.")
        return start(**{key: known[key] for key in wanted})

    def _run(self, /, **hypers: Any) -> Outputs:
        changes: dict[str, Node] = {}
        param, grad = (Alias(source(name), name, changes) for name in ("param", "grad"))
        state = StateView(self._state, changes)
        result = self._function(param, grad, state, **hypers)
        if not isinstance(result, (Expr, Real)):
            raise TypeError(f"{self.__name__} returned {result!r}. A rule returns the parameter's new value.")
        outputs: Outputs = {"param": spread(as_node(result)), **state._values}
        _require_assigned(changes, state, outputs)
        for name, old in state._sources.items():
            start = self._start(name, {"param": Expr(param.node), **hypers})
            outputs["start", name] = fitted(name, old.extent, start)
        return outputs

    def _finish(self, outputs: Outputs, ndim: int | None) -> Trace:
        names = [name for name in self._state if name in outputs]
        updates = {"param": outputs["param"]}
        updates.update({n: outputs[n] for n in names if outputs[n] is not source(n, outputs[n].extent)})
        used = {*updates, *(slot.name for slot in attributes(updates.values(), "input"))}
        used.update(c.state for c in attributes(updates.values(), "tensor_constant") if isinstance(c, Fresh))
        divisors, cancelling = roles.divisors(updates), roles.cancelling(updates)
        state = {"step": _STEP_SPEC}
        for name in names:
            declared, start, update = self._state[name], outputs["start", name], outputs[name]
            exact = declared.exact
            if exact is None:
                exact = name in cancelling or roles.holds_weights(start, update, updates["param"])
            state[name] = StateSpec(name, start.extent, declared.scalar, name in divisors, exact)
        trace = Trace(updates, {name: outputs["start", name] for name in names if name in used}, state, ndim)
        return trace.counting() if self._count_steps or "step" in used else trace


def require_rule(value: object) -> None:
    """Raises TypeError unless the value is a rule."""
    if not isinstance(value, Rule):
        raise TypeError(
            f"rule={value!r} is not a rule. Use one from sf.rules, or decorate yours with @sf.rule."
        )


@overload
def rule(function: Callable[..., Value], /) -> Rule: ...


@overload
def rule(
    *, state: Iterable[str] | Mapping[str, State] = (), count_steps: bool = True
) -> Callable[[Callable[..., Value]], Rule]: ...


def rule(
    function: Callable[..., Value] | None = None,
    /,
    *,
    state: Iterable[str] | Mapping[str, State] = (),
    count_steps: bool = True,
) -> Rule | Callable[[Callable[..., Value]], Rule]:
    """Turns `function(param, grad, state, *, <hyper-parameters>)` into an update rule.

    The function returns the parameter's new value and assigns to `state`. `state.step` is 1 on a
    parameter's first update, and `state.fresh(name)` is true while that state is being created.

    Args:
        state: Names of parameter-shaped state that starts at zero, or a mapping from names to `sf.State`.
        count_steps: Keep the step count even where the rule does not read it.

    Example:
        >>> import stepfuse as sf
        >>> @sf.rule(state=("velocity",))
        ... def heavy_ball(param, grad, state, *, lr=0.1, momentum=0.9):
        ...     state.velocity = momentum * state.velocity + grad
        ...     return param - lr * state.velocity
    """
    if function is None:
        return lambda function: Rule(function, state, count_steps)
    if not callable(function):
        raise TypeError(f"sf.rule was given {function!r}. Name the state by keyword: @sf.rule(state=...).")
    return Rule(function, state, count_steps)
