"""`@rule`: an update rule, and how its function is run on symbols."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, overload
from weakref import WeakValueDictionary

from stepfuse.ir.graph import Node, source, spread, walk
from stepfuse.lang.expr import Expr, Value, as_node, tracing
from stepfuse.lang.rule_graph import EVALUATION, finish
from stepfuse.lang.state import RESERVED, Alias, State, StateView, call_by_names, declarations, fitted
from stepfuse.lang.tracing import Outputs, Tracer

REQUIRED = inspect.Parameter.empty
States = Iterable[str] | Mapping[str, State]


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
        self,
        function: Callable[..., Value],
        state: States,
        count_steps: bool,
        inputs: Iterable[str] = (),
        evaluation: Callable[..., Value] | None = None,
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
        self._defaults = {parameter.name: parameter.default for parameter in named}
        inputs = [inputs] if isinstance(inputs, str) else inputs
        self._inputs = {name: self._take_input(name) for name in inputs}
        if not (evaluation is None or callable(evaluation)):
            raise TypeError(f"evaluation={evaluation!r} is not a function. Give `lambda param, state: ...`.")
        self._evaluation = evaluation
        self._tracer = Tracer(self._run, functools.partial(finish, self._state, count_steps), function, True)
        self._remember((function, self._state, count_steps, tuple(self._inputs), evaluation))

    def _take_input(self, name: str) -> bool:
        """Takes an argument out of the hyper-parameters, and says whether every step needs it."""
        if name not in self._defaults or name in self._state or name in RESERVED:
            raise ValueError(
                f"inputs names {name!r}. Give one of {self.__name__}'s arguments, {list(self._defaults)}, "
                "that no state is named after."
            )
        default = self._defaults.pop(name)
        if default is not None and default is not REQUIRED:
            raise ValueError(f"The input {name!r} has the default {default!r}. Give it None, or no default.")
        return default is REQUIRED

    def _remember(self, arguments: tuple[Any, ...]) -> None:
        # pickle takes a function by name, and cloudpickle takes a notebook's by value. This one holds the
        # whole rule, so each treats the rule as it would treat a function.
        def declaration() -> tuple[Any, ...]:
            return arguments

        declaration.__module__ = self.__module__
        declaration.__qualname__ = f"{self.__qualname__}._declaration"
        self._declaration = declaration
        _declared[declaration] = self

    def __call__(self, param: Value, grad: Value, state: Any, /, **hypers: Any) -> Any:
        return self._function(param, grad, state, **hypers)

    def __repr__(self) -> str:
        return f"<rule {self.__name__}>"

    def __reduce__(self) -> tuple[Any, ...] | str:
        module = None if self.__module__ == "__main__" else sys.modules.get(self.__module__)
        if getattr(module, self.__qualname__, None) is self:
            return self.__qualname__  # `copy` takes a name to mean "keep this object"
        return rule_from, (self._declaration,)

    def _complete(self, hypers: Mapping[str, Any]) -> dict[str, Any]:
        """The given hyper-parameters, with defaults for the rest."""
        for name in self._inputs.keys() & hypers.keys():
            raise TypeError(f"{name} is one of {self.__name__}'s inputs. Give it for each step that has one.")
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

    def _run(self, /, **hypers: Any) -> Outputs:
        changes: dict[str, Node] = {}
        param, grad = (Alias(source(name), name, changes) for name in ("param", "grad"))
        state = StateView(self._state, changes)
        given = [name for name, needed in self._inputs.items() if hypers.pop(name, None) or needed]
        fed = {name: Expr(source(name)) for name in given}
        result = self._function(param, grad, state, **hypers, **fed)
        if not isinstance(result, (Expr, Real)):
            raise TypeError(f"{self.__name__} returned {result!r}. A rule returns the parameter's new value.")
        outputs: Outputs = {"param": spread(as_node(result)), **state._values}
        _require_assigned(changes, state, outputs)
        known = {"param": Expr(param.node), **hypers}
        for name, old in state._sources.items():
            start = self._state[name].start
            if callable(start):
                start = call_by_names(start, known, f"The start of state.{name}")
            outputs["start", name] = fitted(name, old.extent, start)
        if self._evaluation is not None:
            known.setdefault("state", StateView(self._state, {}, updates=0))
            outputs[EVALUATION] = spread(as_node(call_by_names(self._evaluation, known, "evaluation")))
        return {**outputs, **tracing.get().totals}


_declared: WeakValueDictionary[Callable[..., Any], Rule] = WeakValueDictionary()


def rule_from(declaration: Callable[[], tuple[Any, ...]]) -> Rule:
    """Unpickles a rule. Pickles name this function."""
    return _declared.get(declaration) or Rule(*declaration())


def require_rule(value: object) -> None:
    if not isinstance(value, Rule):
        raise TypeError(f"rule={value!r} is not a rule. Use one of sf.rules, or make one with @sf.rule.")


@overload
def rule(function: Callable[..., Value], /) -> Rule: ...


@overload
def rule(
    *,
    state: States = (),
    count_steps: bool = True,
    inputs: Iterable[str] = (),
    evaluation: Callable[..., Value] | None = None,
) -> Callable[[Callable[..., Value]], Rule]: ...


def rule(
    function: Callable[..., Value] | None = None,
    /,
    *,
    state: States = (),
    count_steps: bool = True,
    inputs: Iterable[str] = (),
    evaluation: Callable[..., Value] | None = None,
) -> Rule | Callable[[Callable[..., Value]], Rule]:
    """Turns `function(param, grad, state, *, <hyper-parameters>)` into an update rule.

    The function returns the parameter's new value and assigns to `state`. `state.step` is 1 on a
    parameter's first update, and `state.fresh(name)` is true while that state is being created.

    Args:
        state: Names of parameter-shaped state that starts at zero, or a mapping from names to `sf.State`.
        count_steps: Keep the step count even where the rule does not read it.
        inputs: The arguments that are tensors of the parameter's shape, which `optimizer.feed` supplies.
        evaluation: The weights to evaluate the model at, if they are not the parameter itself: a function
            whose argument names pick from `param`, `state` and the hyper-parameters.

    Example:
        >>> import stepfuse as sf
        >>> @sf.rule(state=("velocity",))
        ... def heavy_ball(param, grad, state, *, lr=0.1, momentum=0.9):
        ...     state.velocity = momentum * state.velocity + grad
        ...     return param - lr * state.velocity
    """
    if function is None:
        return lambda function: Rule(function, state, count_steps, inputs, evaluation)
    if not callable(function):
        raise TypeError(f"sf.rule was given {function!r}. Name the state by keyword: @sf.rule(state=...).")
    return Rule(function, state, count_steps, inputs, evaluation)
