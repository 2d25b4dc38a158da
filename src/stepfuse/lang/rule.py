"""`@rule`: an update rule, its declared state, and the graph that tracing it gives."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, overload

from stepfuse.lang.expr import Expr, Value, as_node, leaf
from stepfuse.lang.graph import Node, attributes, node
from stepfuse.lang.tracing import Outputs, Tracer

REQUIRED = inspect.Parameter.empty
# Names that the state object and the storage options use for themselves.
_RESERVED = ("step", "fresh", "param", "grad", "sf_ema", "sf_master", "master_bits", "generations")


@dataclass(frozen=True)
class State:
    """Declares one piece of a rule's state.

    Args:
        start: The value before the first update: a number, or a function whose argument names pick from
            `param` and the rule's hyper-parameters, such as `lambda lr: lr`.
        scalar: Keep one number per tensor, in place of one per element.
    """

    start: float | Callable[..., Value] = 0.0
    scalar: bool = False


@dataclass(frozen=True, kw_only=True)
class Shaped(State):
    """State with a shape of its own, which starts at zero and which only `outside` functions use."""

    shape: Callable[[tuple[int, ...]], tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class Trace:
    """What one set of branches through a rule computes."""

    updates: dict[str, Node]  # new values of `param` and of the state that changes
    starts: dict[str, Node]  # start values of all the state in use
    scalars: frozenset[str]  # the state that is one number per tensor


def _source(name: str, scalar: bool) -> Node:
    return node("cell" if scalar else "input", attr=name)


def _checked(name: str, scalar: bool, value: Value) -> Node:
    result = as_node(value)
    if scalar and result.element:
        raise TypeError(
            f"state.{name} is one number per tensor, but was given one per element. "
            "Reduce the value, with sf.mean for example, or declare the state without scalar=True."
        )
    return result if scalar else node("spread", result)


class _StateView:
    """The `state` argument of a rule."""

    _declared: Mapping[str, State]
    _values: dict[str, Node]

    def __init__(self, declared: Mapping[str, State]) -> None:
        values = {name: _source(name, spec.scalar) for name, spec in declared.items()}
        self.__dict__.update(_declared=declared, _values=values, step=leaf("cell", "step") + 1)

    def _require(self, name: str) -> None:
        if name not in self._declared:
            raise AttributeError(
                f"state.{name} is not declared: this rule has {tuple(self._declared)}. "
                "Add the name to @sf.rule(state=...)."
            )

    def __getattr__(self, name: str) -> Expr:
        self._require(name)
        return Expr(self._values[name])

    def __setattr__(self, name: str, value: Value) -> None:
        if name == "step":
            raise AttributeError("state.step is counted for you. Declare a scalar for a count of your own.")
        self._require(name)
        self._values[name] = _checked(name, self._declared[name].scalar, value)

    def fresh(self, name: str) -> Expr:
        """True during the update that creates `state.<name>`."""
        self._require(name)
        return leaf("fact", f"fresh:{name}") != 0


def _declarations(state: Iterable[str] | Mapping[str, State]) -> dict[str, State]:
    names = [state] if isinstance(state, str) else list(state)
    declared = dict(state) if isinstance(state, Mapping) else dict.fromkeys(names, State())
    for name, spec in declared.items():
        if not isinstance(name, str) or not name.isidentifier() or name.startswith("_"):
            raise ValueError(
                f"state name {name!r} is not valid. Use an identifier that starts with a letter."
            )
        if name in _RESERVED or any(
            name == other + end for other in declared for end in ("_codes", "_scales")
        ):
            raise ValueError(f"state name {name!r} is one that stepfuse keeps for itself. Choose another.")
        if not isinstance(spec, State) or not (isinstance(spec.start, Real) or callable(spec.start)):
            raise TypeError(f"state[{name!r}] is {spec!r}. Give sf.State(start=<number or function>).")
    return declared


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
        self._state = _declarations(state)
        self._count_steps = count_steps
        self._defaults = {parameter.name: parameter.default for parameter in named}
        self._tracer = Tracer(self._run, self._finish)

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
        param, state = leaf("input", "param"), _StateView(self._state)
        result = self._function(param, leaf("input", "grad"), state, **hypers)
        if not isinstance(result, (Expr, Real)):
            raise TypeError(f"{self.__name__} returned {result!r}. A rule returns the parameter's new value.")
        outputs: Outputs = {"param": _checked("param", False, result), **state._values}
        for name, spec in self._state.items():
            outputs["start", name] = _checked(
                name, spec.scalar, self._start(name, {"param": param, **hypers})
            )
        return outputs

    def _finish(self, outputs: Outputs) -> Trace:
        updates = {"param": outputs["param"]}
        for name, spec in self._state.items():
            if outputs[name] is not _source(name, spec.scalar):
                updates[name] = outputs[name]
        used = {*updates, *attributes(updates.values(), "input", "cell")}
        used.update(name.removeprefix("fresh:") for name in attributes(updates.values(), "fact"))
        starts = {name: outputs["start", name] for name in self._state if name in used}
        scalars = frozenset(["step", *(name for name in starts if self._state[name].scalar)])
        trace = Trace(updates, starts, scalars)
        return counting(trace) if self._count_steps or "step" in used else trace


def require_rule(value: object) -> None:
    """Raises TypeError unless the value is a rule."""
    if not isinstance(value, Rule):
        raise TypeError(
            f"rule={value!r} is not a rule. Use one from sf.rules, or decorate yours with @sf.rule."
        )


def counting(trace: Trace) -> Trace:
    """The same trace, keeping a step count."""
    step = leaf("cell", "step") + 1
    return Trace({**trace.updates, "step": step.node}, {"step": as_node(0.0), **trace.starts}, trace.scalars)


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
