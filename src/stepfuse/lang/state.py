"""A rule's state: how it is declared, how the compiler describes it, and the `state` that a rule is given."""

from __future__ import annotations

import contextlib
import inspect
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from types import SimpleNamespace
from typing import Any, NamedTuple

from stepfuse.ir import extents
from stepfuse.ir.extents import ARRAY, ELEMENT, TENSOR, Extent, Shape
from stepfuse.ir.graph import Fresh, Node, Shared, node, source, spread
from stepfuse.lang.expr import Expr, Value, as_node, leaf, tracing
from stepfuse.lang.functions import Axis, AxisError, from_the_end, listed_axes

STEP = source("step", TENSOR)  # the updates before this one
# The keys under which storage options and tables keep state of their own.
AVERAGE, MASTER_COPY, MASTER_BITS, GENERATIONS = "sf_ema", "sf_master", "master_bits", "generations"
AVERAGE_COUNT = "sf_ema_count"  # of the average's updates, kept for its warm-up
# While a parameter holds its evaluation weights: its training weights, and what tells if it has changed.
TRAINING_WEIGHTS, EVALUATION_CHECKSUM = "sf_training", "sf_checksum"
LIVE_WEIGHTS = "sf_live"  # while the parameter holds its average
WEIGHT_KEYS = (AVERAGE, AVERAGE_COUNT, MASTER_COPY, MASTER_BITS)
STORAGE_KEYS = (*WEIGHT_KEYS, LIVE_WEIGHTS, GENERATIONS, TRAINING_WEIGHTS, EVALUATION_CHECKSUM)
RESERVED = ("step", "fresh", "param", "grad", *STORAGE_KEYS)


@dataclass(frozen=True)
class State:
    """Declares one piece of a rule's state.

    Args:
        start: The value before the first update: a number, or a function whose argument names pick from
            `param` and the rule's hyper-parameters, such as `lambda lr: lr`.
        scalar: Keep one number per tensor, in place of one per element.
        axis: Keep the parameter's shape with these axes reduced to size 1. `axis=-1` is one number per row.
        exact: Whether `state_dtype` and rounding must leave it in full precision. By default they do so for
            state that holds weights, and for state whose difference from other state is divided by.
        shared: Keep one number for the whole optimizer. It can be computed from `sf.total`, from
            hyper-parameters and from other shared state.
        shape: Keep an array of this shape, for use with `sf.call`. It may be a function whose argument names
            pick from `param`, its `shape`, and the hyper-parameters, as in `lambda shape: (shape[0],) * 2`.
    """

    start: float | Callable[..., Value] = 0.0
    scalar: bool = False
    _: KW_ONLY
    axis: Axis = None
    exact: bool | None = None
    shared: bool = False
    shape: Sequence[int] | int | Callable[..., Sequence[int]] | None = None

    def __post_init__(self) -> None:
        if self.axis is not None:
            listed_axes(self.axis)
        if not (self.shape is None or callable(self.shape)):
            checked_shape(self.shape)
        if not isinstance(self.shared, bool):
            raise TypeError(f"shared={self.shared!r} is not a flag. Give True or False.")
        given = {"axis": self.axis, "shape": self.shape}
        forms = [f"{name}={value!r}" for name, value in given.items() if value is not None]
        if self.shared or self.scalar:
            forms.append("shared=True" if self.shared else "scalar=True")
        if len(forms) > 1:
            raise ValueError(f"{forms[0]} cannot be combined with {forms[1]}. Drop one of them.")
        if not (self.exact is None or isinstance(self.exact, bool)):
            raise TypeError(f"exact={self.exact!r} is not a flag. Give True or False.")


def checked_shape(shape: Any) -> Shape:
    """A `shape` argument, or what its function returned, as a tuple."""
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if any(isinstance(size, bool) or not isinstance(size, Integral) or int(size) < 0 for size in sizes):
        raise TypeError(f"shape={shape!r} is not a shape. Give a tuple of ints from 0 up.")
    return tuple(map(int, sizes))


def call_by_names(function: Callable[..., Any], known: Mapping[str, Any], role: str) -> Any:
    """Calls a function with those of the known values that its arguments are named after."""
    parameters = inspect.signature(function).parameters
    wanted = [name for name, found in parameters.items() if name in known or found.default is found.empty]
    if not set(wanted) <= set(known):
        raise TypeError(f"{role} takes {wanted}. Choose from {list(known)}.")
    return function(**{name: known[name] for name in wanted})


def shape_of(name: str, spec: State, shape: Shape, hypers: Mapping[str, Any]) -> Shape:
    """The shape of a piece of shaped state, for a parameter of this shape."""
    if not callable(spec.shape):
        return checked_shape(spec.shape)
    param = SimpleNamespace(shape=shape, ndim=len(shape), size=math.prod(shape))
    known = {"param": param, "shape": shape, **hypers}
    return checked_shape(call_by_names(spec.shape, known, f"The shape of state.{name}"))


class StateSpec(NamedTuple):
    """What the compiler knows of one piece of state, before its format is chosen."""

    name: str
    extent: Extent = ELEMENT
    zero_dim: bool = False  # it is a 0-d array, and not the parameter's shape with axes of size 1
    is_divisor: bool = False  # a larger value makes a smaller step
    exact: bool = False
    nonnegative: bool = False  # as far as the graph shows; it picks the faster and wider low-bit code
    shape: Shape | None = None  # of shaped state, once the parameter is known
    fits_four_bits: bool = False
    relative_to: str | None = None  # the divisor beside which it does so, unless it is that itself


def declarations(state: Iterable[str] | Mapping[str, State]) -> dict[str, State]:
    """Checks the `state` argument of `@sf.rule`."""
    names = [state] if isinstance(state, str) else list(state)
    declared = dict(state) if isinstance(state, Mapping) else dict.fromkeys(names, State())
    derived = [f"{name}_{end}" for name in declared for end in ("codes", "nibbles", "scales")]
    for name, spec in declared.items():
        if not isinstance(name, str) or not name.isidentifier() or name.startswith("_"):
            raise ValueError(f"state name {name!r} is not valid. Use an identifier with a letter first.")
        if name in RESERVED or name in derived:
            raise ValueError(f"state name {name!r} is one that stepfuse keeps for itself. Choose another.")
        if not isinstance(spec, State) or not (isinstance(spec.start, Real) or callable(spec.start)):
            raise TypeError(f"state[{name!r}] is {spec!r}. Give sf.State(start=<number or function>).")
    return declared


def _extent_of(name: str, spec: State) -> Extent:
    if spec.shape is not None:
        return ARRAY
    if spec.axis is None:
        return TENSOR if spec.scalar or spec.shared else ELEMENT
    ndim = tracing.get().ndim()
    try:
        return extents.lacking(from_the_end(spec.axis, ndim), ndim)
    except AxisError as error:
        raise AxisError(f"state.{name}: {error}") from None


def fitted(name: str, extent: Extent, value: Value) -> Node:
    """A value for state of this extent."""
    result = as_node(value)
    if ARRAY not in (extent, result.extent) and not extent <= result.extent:
        raise TypeError(
            f"state.{name} is one number per {extents.describe(extent)}, but was given one per "
            f"{extents.describe(result.extent)}. Reduce the value, with sf.mean or sf.total for example, or "
            "change the state's `scalar` or `axis`."
        )
    return spread(result, extent)


def old_value(name: str, spec: State, extent: Extent) -> Node:
    """The leaf that stands for some state before the update."""
    return node("arg", attr=Shared(name)) if spec.shared else source(name, extent)


def _noted(operate: Callable[[Expr, Value], Expr]) -> Callable[[Alias, Value], Alias]:
    def method(self: Alias, other: Value) -> Alias:
        self.changes[self.name] = operate(self, other).node
        return Alias(self.changes[self.name], self.name, self.changes)

    return method


class Alias(Expr):
    """The parameter, the gradient or state. It notes `x += ...`, which in torch would change the original."""

    __slots__ = ("changes", "name")

    def __init__(self, node: Node, name: str, changes: dict[str, Node]) -> None:
        super().__init__(node)
        self.name, self.changes = name, changes

    __iadd__, __isub__, __imul__ = _noted(operator.add), _noted(operator.sub), _noted(operator.mul)
    __itruediv__, __ipow__ = _noted(operator.truediv), _noted(operator.pow)


class StateView:
    """The `state` argument of a rule."""

    _declared: Mapping[str, State]
    _sources: dict[str, Node]  # all the state that has a shape on this parameter
    _values: dict[str, Node]
    _changes: dict[str, Node]  # the results of `x += ...` that have not been assigned back

    def __init__(self, declared: Mapping[str, State], changes: dict[str, Node], updates: int = 1) -> None:
        sources = {}
        for name, spec in declared.items():
            with contextlib.suppress(AxisError):  # a branch on `ndim` may leave this state alone
                sources[name] = old_value(name, spec, _extent_of(name, spec))
        vars(self).update(_declared=declared, _sources=sources, _values=dict(sources), _changes=changes)
        vars(self).update(step=Expr(STEP) + updates)

    def _extent(self, name: str) -> Extent:
        if name not in self._declared:
            raise AttributeError(
                f"state.{name} is not declared: this rule has {tuple(self._declared)}. "
                "Add the name to @sf.rule(state=...)."
            )
        return _extent_of(name, self._declared[name])

    def __getattr__(self, name: str) -> Expr:
        self._extent(name)
        return Alias(self._values[name], f"state.{name}", self._changes)

    def __setattr__(self, name: str, value: Value) -> None:
        if name == "step":
            raise AttributeError("state.step is counted for you. Declare a scalar for a count of your own.")
        self._values[name] = fitted(name, self._extent(name), value)
        self._changes.pop(f"state.{name}", None)

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    __setitem__ = __setattr__
    __iter__ = None

    def fresh(self, name: str) -> Expr:
        """True during the update that creates `state.<name>`."""
        self._extent(name)
        if self._declared[name].shared:
            return leaf("arg", Shared(name, fresh=True)) != 0
        return leaf("tensor_constant", Fresh(name)) != 0
