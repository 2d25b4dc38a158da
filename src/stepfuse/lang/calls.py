"""What a rule asks for between kernels: a call of the array library, and a sum over all parameters."""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

from stepfuse.ir.dtypes import FLOATS, dtype_name
from stepfuse.ir.graph import Callee, Total, node
from stepfuse.lang.expr import Expr, Value, leaf, library_call, tracing
from stepfuse.lang.functions import Function, has_plain_form, sum
from stepfuse.lang.tracing import captured

NEVER_WRITES = "_stepfuse_never_writes"


def _holds_traced(value: Any) -> bool:
    if type(value) in (tuple, list):
        return any(map(_holds_traced, value))
    return issubclass(type(value), Expr)


def _check(function: Any, constants: list[Any], results: Any, dtype: Any) -> None:
    if not callable(function):
        raise TypeError(f"sf.call was given {function!r} for its function. Write sf.call(function, *values).")
    held = captured(function)
    if isinstance(function, functools.partial):
        held = [*function.args, *function.keywords.values()]
    if _holds_traced(held) or _holds_traced(constants):
        raise TypeError(
            f"sf.call's function {Callee(function).name} holds a traced value from the rule, or is given one "
            "by keyword or in a tuple. Pass each such value, hyper-parameters too, as a positional "
            "argument of its own."
        )
    for value in constants:
        if not isinstance(value, Hashable) or len(getattr(value, "shape", ())) > 0:
            raise TypeError(
                f"sf.call cannot pass {value!r} ({type(value).__name__}), which could change unseen. Give "
                "numbers, strings and tuples, or let the function find the value itself."
            )
    if type(results) is not int or results < 1:
        raise ValueError(f"results={results!r} is not a count. Give the number of arrays that are returned.")
    if dtype is not None and dtype_name(dtype) not in FLOATS:
        raise ValueError(f"dtype={dtype!r} is not supported. Give None or one of {FLOATS}.")


def never_writes(function: Function) -> Function:
    """Marks a function that neither writes nor returns its arguments, so that they need not be copied."""
    vars(function)[NEVER_WRITES] = True
    return function


@has_plain_form
def call(
    function: Callable[..., Any],
    /,
    *values: Any,
    results: int = 1,
    batched: bool = False,
    dtype: Any = None,
    **options: Any,
) -> Any:
    """The result of `function(*values)`, computed by the array library on whole arrays.

    The result may have any shape. It can be passed to another call, kept in shaped state, and used in
    arithmetic. Where it meets the parameter's elements, it must broadcast to them.

    Args:
        function: It must depend on its arguments alone, and may overwrite them. It runs only when its result
            is needed, and for a sharded parameter on one rank only.
        values: Tensors arrive as arrays of the parameters' library. Hyper-parameters, `state.step` and other
            scalars arrive as Python numbers.
        results: How many arrays the function returns. Above 1, `call` returns a tuple.
        batched: The function takes and returns stacks of arrays, with one more axis in front, so that
            parameters of one shape share each call.
        dtype: The type in which the rule's own tensors arrive. By default it is float32, or float64 for
            float64 parameters.
        options: Constant keyword arguments for the function.

    Example:
        >>> import torch, stepfuse as sf
        >>> @sf.rule
        ... def spectral_descent(param, grad, state, *, lr=0.1):
        ...     u, _, vt = sf.call(torch.linalg.svd, grad, full_matrices=False, results=3)
        ...     return param - lr * (u @ vt)
    """
    fixed = tuple((place, type(v), v) for place, v in enumerate(values) if not issubclass(type(v), Expr))
    _check(function, [*(value for _, _, value in fixed), *options.values()], results, dtype)
    if options:
        function = functools.update_wrapper(functools.partial(function, **options), function, updated=())
    callee = Callee(function, fixed, dtype and dtype_name(dtype), bool(batched), results)
    result = library_call(callee, *(value for value in values if issubclass(type(value), Expr)))
    if results == 1:
        return result
    return tuple(Expr(node("item", result.node, attr=index)) for index in range(results))


def _call_site() -> str:
    """The lines that lead from the rule's own function to the call, which name it on every rank."""
    frame, lines = inspect.currentframe(), []
    while frame is not None and (module := frame.f_globals.get("__name__", "")) != "stepfuse.lang.tracing":
        if not module.startswith("stepfuse.lang."):
            lines.append(f"{frame.f_code.co_name}:{frame.f_lineno}")
        frame = frame.f_back
    return " in ".join(lines)


@has_plain_form
def total(x: Value) -> Expr:
    """The sum of `sf.sum(x)` over every parameter that has a gradient, in all groups and on all ranks.

    Every such parameter must reach the call. To leave some out, give 0 for them.

    Example:
        >>> import stepfuse as sf
        >>> @sf.rule(state={"squares": sf.State(shared=True)})
        ... def adagrad_norm(param, grad, state, *, lr=0.1):
        ...     state.squares = state.squares + sf.total(grad * grad)
        ...     return param - lr * grad / sf.sqrt(state.squares)
    """
    paths = tracing.get(None)
    if paths is None or not paths.counts_steps:
        raise TypeError("sf.total adds up the parameters of a step, so only a rule can use it. Use sf.sum.")
    site = _call_site()
    name, repeats = Total(f"sf.total at {site}"), 1
    while name in paths.totals:
        repeats += 1
        name = Total(f"sf.total {repeats} at {site}")
    paths.totals[name] = sum(x).node
    return leaf("arg", name)
