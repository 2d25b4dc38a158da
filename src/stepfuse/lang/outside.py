"""Calls to the array library between kernels, for axis reductions and matrix products.

A kernel writes the call's arguments to scratch memory, the function runs, and later kernels read its
results. Rules that do this run one tensor at a time, on whole tensors that are neither sharded nor offloaded.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from stepfuse.lang.expr import Expr, Value, as_node
from stepfuse.lang.graph import Node, Slot, node, rewrite
from stepfuse.lang.program import Program


class _Call(NamedTuple):
    function: Callable[..., Any]
    dtype: str | None
    state: tuple[str, ...]
    results: int


def outside(
    function: Callable[..., Any],
    *values: Value,
    dtype: str | None = None,
    state: tuple[str, ...] = (),
    results: int = 1,
) -> tuple[Expr, ...]:
    """The results of `function(xp, *values, *state)`, where `xp` is the array library's module.

    Args:
        function: Returns a tuple of arrays that broadcast to the parameter's shape. It may overwrite its
            arguments. It must be the same object in every trace, so define it at module level.
        values: Each reaches the function as a parameter-shaped array, a 0-d array or a number.
        dtype: Of those parameter-shaped arrays and of the results; by default, that of element arithmetic.
        state: Names of the rule's `Shaped` state, which only such functions read and update.
        results: How many arrays the function returns.
    """
    call, args = _Call(function, dtype, state, results), [as_node(value) for value in values]
    return tuple(Expr(node("outside", *args, attr=(call, index))) for index in range(results))


@dataclass(frozen=True)
class Excursion:
    """One call: the program that stores its arguments, and the slots through which its results are read."""

    function: Callable[..., Any]
    program: Program
    arguments: tuple[Slot | str, ...]  # a slot that the program stores, or the name of a run-time number
    state: tuple[str, ...]
    results: tuple[Slot, ...]


def _argument(name: str, dtype: str, value: Node) -> Slot | str:
    if value.op == "arg":
        return str(value.attr)
    return Slot(name, dtype) if value.element else Slot(name, "float64", "tensor")


def cut(stores: Mapping[Slot, Node], compute: str) -> tuple[list[Excursion], dict[Slot, Node]]:
    """The calls in the order in which they must run, and the stores with loads in place of their results."""
    excursions: dict[tuple[_Call, tuple[Node, ...]], Excursion] = {}

    def change(current: Node) -> Node:
        if current.op != "outside":
            return current
        call, index = current.attr
        if (call, current.args) not in excursions:
            name, dtype = f"outside{len(excursions)}", call.dtype or compute
            arguments = tuple(_argument(f"{name} in{k}", dtype, arg) for k, arg in enumerate(current.args))
            stored = {slot: arg for slot, arg in zip(arguments, current.args) if isinstance(slot, Slot)}
            results = tuple(Slot(f"{name} out{k}", dtype) for k in range(call.results))
            program = Program(stored, compute)
            excursions[call, current.args] = Excursion(call.function, program, arguments, call.state, results)
        return node("load", attr=excursions[call, current.args].results[index])

    values = rewrite(list(stores.values()), change)
    return list(excursions.values()), dict(zip(stores, values))
