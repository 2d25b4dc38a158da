"""A traced function of arrays and numbers, as `@kernel` and `pointwise` take."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from stepfuse.lang.expr import as_node, leaf
from stepfuse.lang.graph import Node, node, rewrite, walk
from stepfuse.lang.tracing import Arguments, Outputs, Tracer


@dataclass(frozen=True, eq=False)
class Graph:
    """A formula's outputs, over `input` and `arg` leaves."""

    outputs: tuple[Node, ...]
    is_tuple: bool  # whether the function returned a tuple, be it of one value


def _finish(outputs: Outputs) -> Graph:
    return Graph(tuple(outputs.values()), None not in outputs)


class Formula:
    """Traces a function once for each choice of array arguments and each set of branches."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = getattr(function, "__name__", repr(function))
        self._function = function
        self._parameters = inspect.signature(function).parameters
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in self._parameters.values()):
            raise TypeError(f"{self.name} takes *args or **kwargs. Name each argument.")
        self._tracers: dict[tuple[str, ...], Tracer[Graph]] = {}

    def _run(self, arrays: tuple[str, ...], /, **values: Any) -> Outputs:
        values.update({name: leaf("input", name) for name in arrays})
        positional = [
            values.pop(name) for name, p in self._parameters.items() if p.kind is not p.KEYWORD_ONLY
        ]
        result = self._function(*positional, **values)
        if result is None or (isinstance(result, (tuple, list)) and not result):
            raise TypeError(f"{self.name} returned {result!r}. Return a value, or a tuple of values.")
        return (
            dict(enumerate(map(as_node, result)))
            if isinstance(result, (tuple, list))
            else {None: as_node(result)}
        )

    def trace(self, arrays: tuple[str, ...], arguments: Arguments, numbers: Mapping[str, Any]) -> Graph:
        """The graph for these array arguments, and for the others as `tracing.split` gives them."""
        if arrays not in self._tracers:
            self._tracers[arrays] = Tracer(functools.partial(self._run, arrays), _finish)
        return self._tracers[arrays](arguments, numbers)


def without_repeats(outputs: tuple[Node, ...]) -> list[Node]:
    """Makes each sum count a broadcast element once, though the kernel visits it many times.

    The sum is multiplied by the fact `share:a,b`: the size of inputs a and b together over the common size.
    """

    def change(current: Node) -> Node:
        if current.op in ("sum", "sumsq"):
            swept = walk(current.args, stop=lambda below: not below.element)
            names = sorted(below.attr for below in swept if below.op == "input")
            return node("mul", current, node("fact", attr="share:" + ",".join(names)))
        if current.op == "div" and current.args[1] is node("fact", attr="size"):
            return node("div", current.args[0].args[0], current.args[1])  # repeats leave a mean as it is
        return current

    return rewrite(outputs, change)


def fact_value(name: str, size: int, size_of: Callable[[list[str]], int]) -> float:
    """A formula's fact, from the common size and the size to which some named inputs broadcast."""
    if name == "size":
        return size
    inputs = [part for part in name.removeprefix("share:").split(",") if part]
    own = size_of(inputs) if inputs else 1
    return 1.0 if own == size or not size else own / size
