"""Runs a Python function on `Expr`s, and remembers for which arguments the result holds.

A branch on arguments is followed one way and recorded as a guard. A branch on what differs between
tensors (the step count, say) is followed both ways, and the results are joined with `where`.
"""

import ctypes
import itertools
import pickle
import random
import sys
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import Enum
from numbers import Real
from types import FunctionType
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from stepfuse.ir.extents import ARRAY, TENSOR
from stepfuse.ir.graph import LIBRARY_OPS, REDUCTIONS, Node, Slot, Total, attributes, const, node, walk
from stepfuse.ir.interpreter import evaluate
from stepfuse.lang.expr import leaf, tracing

Outputs = dict[Any, Node]
Result = TypeVar("Result")

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_TRIALS = 8  # how often a function is traced again, if a generator moved while it ran
_MOST_PATHS = 64
# A function's size is its operations, each weighed by how long it takes to compile.
_LARGEST = 10_000
_WEIGHTS = {
    "spread": 0,
    **dict.fromkeys(("exp", "expm1", "log", "log1p", "tanh", "erf", "pow", "sin", "cos", "atan2"), 20),
}
_MOST_VALUES = 20 * _LARGEST  # made while it runs, used or not; this ends an endless loop
_TOO_LARGE = (
    f"The function is too large to compile: the limit is {_LARGEST:,} operations, weighed as docs/rules.md "
    "says. Loops are unrolled, so check their bounds."
)

# Each argument's name and form: its own value, `(tuple, *forms)`, or `(float, name, readable)` for a number.
Arguments = tuple[tuple[str, Hashable], ...]
# Turns a named one-element array into the number to run with, and says whether a guard may read that
# number. It may not if it is on a device, since the step would wait.
Reader = Callable[[str, Any], tuple[Any, bool]]


def _size(values: Sequence[Node]) -> int:
    """The weighed operations. One on elements may be computed again after each later reduction."""
    deepest, size = max((value.depth for value in values), default=0), 0
    for value in values:
        if value.op in REDUCTIONS or value.op in LIBRARY_OPS:
            size += 50
        elif value.args:
            times = 1 if value.extent in (TENSOR, ARRAY) else 1 + deepest - value.depth
            size += _WEIGHTS.get(value.op, 1) * times
    return size


def _has_own_rank(value: Node) -> bool:
    return value.op == "fit" or (value.op in REDUCTIONS and not value.attr.ndim)


class Ranks(NamedTuple):
    """How many axes the arrays have. It picks the kernel only if the function asks."""

    ndim: int  # of the shape to which all of them broadcast
    fewer: tuple[tuple[str, int], ...] = ()  # the inputs that have fewer

    def of(self, value: Node) -> int:
        """A value's number of axes, as NumPy would count them."""
        own = dict(self.fewer)
        below = walk([value], stop=_has_own_rank)
        inputs = [current.attr for current in below if isinstance(current.attr, Slot)]
        ranks = [self.ndim for current in below if current.op in ("index", "fit") and not current.is_scalar]
        ranks += [own.get(slot.name, 0 if slot.extent == TENSOR else self.ndim) for slot in inputs]
        return max(ranks, default=0)


def split(values: Mapping[str, Any], read: Reader) -> tuple[Arguments, dict[str, Any]]:
    """Separates what picks a kernel (flags, strings, None, structure) from the numbers it reads."""
    numbers: dict[str, Any] = {}

    def visit(name: str, value: Any) -> Hashable:
        kind = type(value)
        if kind is float or kind is int:
            numbers[name] = value
            return (float, name, True)
        if value is None or kind is bool or kind is str:
            return value
        if isinstance(value, Sequence) and not isinstance(value, (str, bytes)):
            return (tuple, *(visit(f"{name}[{index}]", item) for index, item in enumerate(value)))
        if isinstance(value, np.bool_):
            return bool(value)
        if isinstance(value, Real):
            return visit(name, float(value))
        if hasattr(value, "shape"):
            numbers[name], readable = read(name, value)
            return (float, name, readable)
        # Any other object could change unseen, while the kernel kept what it was when traced.
        if isinstance(value, (str, Enum, FunctionType)):
            return value
        raise TypeError(
            f"{name}={value!r} cannot be passed to a kernel. Give a real number, a one-element array, "
            "a flag, a string, None, a function, or a tuple of those."
        )

    return tuple([(name, visit(name, value)) for name, value in values.items()]), numbers


class Paths:
    """Answers a function's branches, once for each path through it."""

    def __init__(self, numbers: Mapping[str, Any], ranks: Ranks, counts_steps: bool) -> None:
        self.numbers = numbers
        self.counts_steps = counts_steps  # whether the function is a rule
        self.streams = itertools.count()  # numbers its draws of random numbers
        self.totals: dict[Total, Node] = {}  # what this tensor adds to each sum over the step
        self.ranks = ranks
        self.asked_ranks = False
        self.whole_numbers: dict[str, bool] = {}  # for each argument whose type was asked, whether it is int
        self.readable: set[str] = set()
        self.guards: dict[Node, bool] = {}
        self.taken: dict[Node, bool] = {}
        self.forks = self.values = 0

    def symbol(self, shape: Any) -> Any:
        if not isinstance(shape, tuple):
            return shape
        if shape[0] is tuple:
            return tuple(map(self.symbol, shape[1:]))
        _, name, readable = shape
        if readable:
            self.readable.add(name)
        return leaf("arg", name)

    def _known(self, root: Node) -> bool:
        return all(
            current.args or current.op == "const" or (current.op == "arg" and current.attr in self.readable)
            for current in walk([root])
        )

    def decide(self, condition: Node) -> bool:
        if self._known(condition):
            return self.guards.setdefault(condition, evaluate(condition, self.numbers))
        if condition not in self.taken:
            self.forks += 1
            if self.forks >= _MOST_PATHS:
                raise TypeError(
                    f"The function branches on per-tensor scalars in more than {_MOST_PATHS} ways, or loops "
                    "on one. Use sf.where, or a closed formula."
                )
        return self.taken.setdefault(condition, True)

    def pin(self, value: Node) -> int:
        number = evaluate(value, self.numbers) if self._known(value) else None
        if number is None or not number.is_integer():
            raise TypeError(
                "Only an argument that is a whole number can count a loop or index a sequence. "
                "Use sf.where to choose by any other value, and sf.rand() or sf.randn() for an array of "
                "noise."
            )
        self.guards[node("eq", value, const(number))] = True
        return int(number)

    def count_value(self) -> None:
        self.values += 1
        if self.values > _MOST_VALUES:
            raise ValueError(_TOO_LARGE)

    def number_type(self, value: Node) -> type:
        if value.op != "arg" or value.attr not in self.numbers:
            return float
        is_whole = self.whole_numbers[value.attr] = type(self.numbers[value.attr]) is int
        return int if is_whole else float

    def ndim(self, value: Node | None = None) -> int:
        """A value's number of axes, or that of the shape to which all values broadcast."""
        self.asked_ranks = True
        return self.ranks.ndim if value is None else self.ranks.of(value)

    def explore(self, run: Callable[[], Outputs], taken: dict[Node, bool]) -> Outputs:
        self.taken, self.streams, self.totals = dict(taken), itertools.count(), {}
        outputs = run()
        path = list(self.taken)
        for depth in reversed(range(len(taken), len(path))):
            others = self.explore(run, {**dict.fromkeys(path[:depth], True), **taken, path[depth]: False})
            # A tensor adds to a sum over the step whichever way it goes itself.
            sums = {key: term for key, term in (others | outputs).items() if isinstance(key, Total)}
            outputs, others = sums | outputs, sums | others
            if others.keys() != outputs.keys():
                raise TypeError("Both sides of a branch must return the same number of values.")
            outputs = {key: node("where", path[depth], outputs[key], others[key]) for key in outputs}
        return outputs


def _generator_states(function: Callable[..., Any]) -> list[Any]:
    """The states of the libraries' global generators, and of those that the function names."""
    states = [random.getstate(), pickle.dumps(np.random.get_state(legacy=False))]
    if (torch := sys.modules.get("torch")) is not None:
        words = torch.default_generator.get_state()  # read without operators, which a tracer would catch
        states.append(ctypes.string_at(words.data_ptr(), words.nbytes))
    if hasattr(function, "__code__"):
        named = [function.__globals__.get(name) for name in function.__code__.co_names]
        named += captured(function)
        states += [pickle.dumps(item) for item in named if isinstance(item, _GENERATORS)]
    return states


def captured(function: Callable[..., Any]) -> list[Any]:
    """What a function holds of the scope in which it was made."""
    values = list(getattr(function, "__defaults__", None) or ())
    for cell in getattr(function, "__closure__", None) or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # the variable has not been assigned
            continue
    return values


def _outline(outputs: Mapping[Any, Node]) -> list[str]:
    return [repr(value.attr) if value.op == "const" else value.op for value in walk(outputs.values())]


def _without_foreign_randomness(trace: Callable[[], Outputs], function: Callable[..., Any]) -> Outputs:
    """The result of `trace()`. It is repeated only if a generator has moved, or a literal has many digits."""
    before = _generator_states(function)
    outputs = trace()
    has_drawn, outline = _generator_states(function) != before, _outline(outputs)
    trials = _TRIALS if has_drawn else 1 if any(len(item) > 15 for item in outline) else 0
    # Another thread may be the one that draws, and then only a difference proves anything.
    is_certain = has_drawn and threading.active_count() == 1
    if is_certain or any(_outline(trace()) != outline for _ in range(trials)):
        raise TypeError(
            f"{getattr(function, '__name__', function)} draws random numbers from np.random, random or "
            "torch, or reads something else that changes. It runs only once, so the value would become a "
            "constant. Write sf.rand() or sf.randn(), or pass the value in as an argument."
        )
    return outputs


class _Variant(Generic[Result]):
    """One traced result, and the answers under which it holds."""

    def __init__(self, result: Result, paths: Paths) -> None:
        self.result = result
        self._ranks = paths.ranks if paths.asked_ranks else None
        self._whole_numbers = paths.whole_numbers
        self._guards = paths.guards
        self._names = attributes(paths.guards, "arg")
        self._outcomes: dict[tuple[float, ...], bool] = {}

    def holds(self, numbers: Mapping[str, Any], ranks: Ranks) -> bool:
        if self._ranks is not None and self._ranks != ranks:
            return False
        for name, is_whole in self._whole_numbers.items():
            if (type(numbers[name]) is int) != is_whole:
                return False
        values = tuple([float(numbers[name]) for name in self._names])
        outcome = self._outcomes.get(values)
        if outcome is None:
            if len(self._outcomes) >= 256:
                self._outcomes.clear()
            known = dict(zip(self._names, values))
            outcome = all(evaluate(guard, known) == answer for guard, answer in self._guards.items())
            self._outcomes[values] = outcome
        return outcome


class Tracer(Generic[Result]):
    """Traces `run(**arguments)` once per set of branches, and keeps `finish(outputs, ndim)`.

    `ndim` is None if the function never asked, and the result then serves any number of axes. `function` is
    the user's own, which `run` calls.
    """

    def __init__(
        self,
        run: Callable[..., Outputs],
        finish: Callable[[Outputs, int | None], Result],
        function: Callable[..., Any],
        counts_steps: bool = False,
    ) -> None:
        self._run, self._finish, self._function, self._counts_steps = run, finish, function, counts_steps
        self._variants: dict[Arguments, list[_Variant[Result]]] = {}
        self.deciding: set[str] = set()  # the numbers that any branch so far has looked at

    def __call__(self, arguments: Arguments, numbers: Mapping[str, Any], ranks: Ranks) -> Result:
        for variant in self._variants.get(arguments, ()):
            if variant.holds(numbers, ranks):
                return variant.result
        paths = Paths(numbers, ranks, self._counts_steps)
        symbols = {name: paths.symbol(shape) for name, shape in arguments}

        def explore() -> Outputs:
            paths.forks = paths.values = 0
            outputs = paths.explore(lambda: self._run(**symbols), {})
            if _size(walk(outputs.values())) > _LARGEST:
                raise ValueError(_TOO_LARGE)
            return outputs

        token = tracing.set(paths)
        try:
            outputs = _without_foreign_randomness(explore, self._function)
        finally:
            tracing.reset(token)
        result = self._finish(outputs, ranks.ndim if paths.asked_ranks else None)
        self.deciding.update(attributes(paths.guards, "arg"), paths.whole_numbers)
        self._variants.setdefault(arguments, []).append(_Variant(result, paths))
        return result
