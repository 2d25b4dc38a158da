"""`total`, the sum over all the parameters of a step, and the rules for the shared state that it feeds."""

from __future__ import annotations

import inspect
from typing import NamedTuple

from stepfuse.ir.graph import Node, Total, const, substitute, walk
from stepfuse.lang.expr import Expr, Value, leaf, tracing
from stepfuse.lang.plain import has_plain_form
from stepfuse.lang.reductions import sum
from stepfuse.lang.state import STEP

# The sums from which a step learns whether any parameter takes part, and whether their counts agree.
PARAMETERS, COUNTS, SQUARED_COUNTS = Total("parameters"), Total("step counts"), Total("squared step counts")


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


class SharedUpdate(NamedTuple):
    """A piece of shared state, as functions of arguments alone."""

    start: Node
    update: Node | None  # None if the rule only reads it


def shared_update(name: str, start: Node, update: Node | None) -> tuple[SharedUpdate, dict[Total, Node]]:
    """Checks that all parameters would assign the same value. It also returns the sums that this needs."""
    below = walk([start] if update is None else [start, update])
    if any(value.op in ("input", "tensor_constant", "index") and value is not STEP for value in below):
        raise TypeError(
            f"state.{name} is shared, but its value or its start depends on the parameter, its gradient or "
            "its own state. Add those up over the parameters with sf.total first."
        )
    sums = {PARAMETERS: const(1.0)}
    if update is not None and STEP in below:
        sums.update({COUNTS: STEP, SQUARED_COUNTS: (Expr(STEP) ** 2).node})
        (update,) = substitute([update], {STEP: (leaf("arg", COUNTS) / leaf("arg", PARAMETERS)).node})
    return SharedUpdate(start, update), sums
