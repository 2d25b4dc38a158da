"""A traced function of arrays and numbers, as `@kernel` and `pointwise` take, and its derivatives."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stepfuse import forks
from stepfuse.ir import graph
from stepfuse.ir.extents import ELEMENT, TENSOR, Extent, Shape, extent_within, shape_at
from stepfuse.ir.graph import REDUCTIONS, Axes, Node, attributes, node, rewrite, source, spread, walk
from stepfuse.lang.derivatives import gradients
from stepfuse.lang.expr import Expr, as_node, tracing
from stepfuse.lang.functions import AxisError, exp, from_the_end, log
from stepfuse.lang.tracing import Arguments, Outputs, Ranks, Tracer

Flags = tuple[bool, ...]


def log_softmax(x: Expr, axis: int) -> Expr:
    """`x - log(sum(exp(x)))` along an axis. It stays one node until it runs, for the sake of its derivative.

    That needs only the result, and owes nothing to the maximum that keeps `exp` from overflowing.
    """
    return Expr(node("log_softmax", x.node, attr=Axes(from_the_end(axis, x.ndim), tracing.get().ndim())))


def _written_out(current: Node) -> Node:
    if current.op != "log_softmax":
        return current
    shifted = Expr(current.args[0]) - Expr(node("max", *current.args, attr=current.attr))
    return (shifted - log(Expr(node("sum", exp(shifted).node, attr=current.attr)))).node


@dataclass(frozen=True, eq=False)
class Operator:
    """Outputs over one `input` leaf for each array."""

    leaves: tuple[Node, ...]
    outputs: tuple[Node, ...]
    is_tuple: bool = True  # whether the function returned a tuple, be it of one value
    saves_outputs: bool = False  # whether its gradients are computed from its outputs, where they can be
    quick: bool = False  # the precision of its programs

    @forks.cached_property
    def constants(self) -> tuple[Any, ...]:
        return attributes(self.outputs, "tensor_constant")

    @forks.cached_property
    def shifted(self) -> frozenset[Node]:
        """What is read at other columns than its own."""
        shifts = [current for current in walk(self.outputs) if current.op == "shift"]
        below = walk(shifts, stop=lambda current: -1 in current.extent)
        return frozenset(current for current in below if -1 not in current.extent)

    @forks.cached_property
    def values(self) -> list[Node]:
        """The outputs, in the form that runs."""
        return graph.at_full_extent(rewrite(self.outputs, _written_out))


def _keeps_axes(value: Node) -> bool:
    """Whether a value's shape comes from a reduction along axes."""
    below = walk([value], stop=lambda current: current.op in REDUCTIONS)
    return any(current.op in REDUCTIONS and current.attr.ndim for current in below)


def _is_reduced(value: Node) -> bool:
    """Whether a value reaches the arrays through reductions alone, if at all."""
    below = walk([value], stop=lambda current: current.op in REDUCTIONS)
    return not any(current.op in ("input", "index") for current in below)


@functools.lru_cache(maxsize=4096)
def _reduced_rank(value: Node, ranks: Ranks) -> int | None:
    """An output's number of axes, or None if it has the common shape."""
    if _keeps_axes(value):
        return ranks.of(value)
    return 0 if value.is_scalar and _is_reduced(value) else None


class Signature(NamedTuple):
    """The shapes of one call's arrays, as tracing needs them."""

    shape: Shape  # to which they broadcast
    extents: tuple[tuple[str, Extent], ...]
    ranks: Ranks
    shapes: Mapping[str, Shape]

    @classmethod
    def of(cls, shapes: Mapping[str, Shape], common: Shape, scalars: Collection[str] = ()) -> Signature:
        """`scalars` names the 0-d arrays that are computed with in float64, as numbers are."""
        extents = {
            name: TENSOR if name in scalars else extent_within(shapes[name], common) for name in shapes
        }
        ranks = Ranks(len(common), tuple([(name, len(shape)) for name, shape in shapes.items()]))
        return cls(common, tuple(extents.items()), ranks, shapes)

    def output_shape(self, value: Node) -> Shape:
        """NumPy's shape for what is reduced along axes. Any other value is 0-d, or has the common shape."""
        rank = _reduced_rank(value, self.ranks)
        return self.shape if rank is None else shape_at(value.extent, self.shape)[len(self.shape) - rank :]


class Formula:
    """Traces a function once for each way that its arrays broadcast, and each set of branches.

    Args:
        spread_numbers: Whether an output that depends on numbers alone has the common shape, or is 0-d.
        saves_outputs, quick: As in `Operator`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        spread_numbers: bool = False,
        saves_outputs: bool = False,
        quick: bool = False,
    ) -> None:
        self.name = getattr(function, "__name__", repr(function))
        self._function = function
        self._spread_numbers, self._options = spread_numbers, (saves_outputs, quick)
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters.values()):
            raise TypeError(f"{self.name} takes *args or **kwargs. Name each argument.")
        self._positional = [name for name, p in parameters.items() if p.kind is not p.KEYWORD_ONLY]
        self.arity = len(parameters)
        self._defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        self._tracers: dict[tuple[tuple[str, Extent], ...], Tracer[Operator]] = {}

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """A call's arguments by name, in the function's order."""
        values = dict(zip(self._positional, args))
        if not kwargs and len(args) == len(values):  # the usual call, for which `inspect` is slow
            for name, default in self._defaults.items():
                values.setdefault(name, default)
            if len(values) == self.arity:
                return values
        given = self._signature.bind(*args, **kwargs)
        given.apply_defaults()
        return given.arguments

    def _run(self, leaves: tuple[Node, ...], /, **values: Any) -> Outputs:
        values.update({leaf.attr.name: Expr(leaf) for leaf in leaves})
        positional = [values.pop(name) for name in self._positional]
        result = self._function(*positional, **values)
        if isinstance(result, Expr) or not (result is None or isinstance(result, (tuple, list))):
            return {None: as_node(result)}
        if not result:
            raise TypeError(f"{self.name} returned {result!r}. Return a value, or a tuple of values.")
        return dict(enumerate(map(as_node, result)))

    def _finish(self, leaves: tuple[Node, ...], outputs: Outputs, _: int | None) -> Operator:
        def settled(value: Node) -> Node:
            is_scalar = value.is_scalar and _is_reduced(value) and (value.depth or not self._spread_numbers)
            return value if is_scalar or _keeps_axes(value) else spread(value, ELEMENT)

        return Operator(leaves, tuple(map(settled, outputs.values())), None not in outputs, *self._options)

    def trace(self, signature: Signature, arguments: Arguments, numbers: Mapping[str, Any]) -> Operator:
        """The operator for these arrays, and for the other arguments as `tracing.split` gives them."""
        tracer = self._tracers.get(signature.extents)
        if tracer is None:
            leaves = tuple(source(name, extent) for name, extent in signature.extents)
            run, finish = functools.partial(self._run, leaves), functools.partial(self._finish, leaves)
            tracer = self._tracers[signature.extents] = Tracer(run, finish, self._function)
        try:
            return tracer(arguments, numbers, signature.ranks)
        except AxisError as error:
            listed = ", ".join(f"{name} has shape {shape}" for name, shape in signature.shapes.items())
            raise AxisError(f"In {self.name}, {listed}: {error}") from None


def _new_leaves(role: str, beside: Operator, likes: Sequence[Node]) -> tuple[Node, ...]:
    """Leaves whose names the operator does not use, so that those of a higher derivative differ from them."""
    taken = {leaf.attr.name for leaf in beside.leaves}
    names = (name for number in itertools.count() if (name := f"{role} {number}") not in taken)
    return tuple(source(name, like.extent) for like, name in zip(likes, names))


@functools.lru_cache(maxsize=1024)
def backward(operator: Operator, given: Flags, wanted: Flags, ndim: int) -> Operator:
    """From the arrays and the given outputs' gradients, the wanted arrays' gradients."""
    outputs = list(itertools.compress(operator.outputs, given))
    seeds = _new_leaves("gradient", operator, outputs)
    found = gradients(outputs, seeds, list(itertools.compress(operator.leaves, wanted)), ndim)
    return Operator(operator.leaves + seeds, tuple(found), quick=operator.quick)


@functools.lru_cache(maxsize=1024)
def backward_from_outputs(
    operator: Operator, given: Flags, wanted: Flags, ndim: int
) -> tuple[Operator, Flags]:
    """`backward`, reading the outputs in place of computing them again.

    The flags say which of the arrays and the outputs it takes, before the gradients. They are the same
    whichever gradients are given, since those are not known when the arrays are saved.
    """
    plain = backward(operator, given, wanted, ndim)
    kept = _new_leaves("result", operator, operator.outputs)
    done = dict(zip(operator.outputs, kept))
    for old in walk(plain.outputs, stop=done.__contains__):
        if old not in done:
            done[old] = node(old.op, *(done[arg] for arg in old.args), attr=old.attr)
    found = tuple([done[value] for value in plain.outputs])
    read, candidates = set(walk(found)), operator.leaves + kept
    taken = tuple([leaf in read for leaf in candidates])
    if not all(given):
        taken = backward_from_outputs(operator, (True,) * len(given), wanted, ndim)[1]
    leaves = (*itertools.compress(candidates, taken), *plain.leaves[len(operator.leaves) :])
    return Operator(leaves, found, quick=operator.quick), taken


@functools.lru_cache(maxsize=1024)
def forward(operator: Operator, given: Flags, ndim: int) -> Operator:
    """From the arrays and the given ones' tangents, the outputs' tangents."""
    # The backward operator is linear in its seeds, so its own derivative in them is the forward one.
    reverse = backward(operator, (True,) * len(operator.outputs), given, ndim)
    count = len(operator.leaves)
    tangents = _new_leaves("tangent", operator, reverse.outputs)
    found = gradients(reverse.outputs, tangents, reverse.leaves[count:], ndim)
    return Operator(operator.leaves + tangents, tuple(found), quick=operator.quick)
