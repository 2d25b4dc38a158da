"""A trace with its storage chosen: the programs that one parameter runs in a step."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from stepfuse.compiler.gradient_code import GradientCode
from stepfuse.compiler.program import Program, program_for
from stepfuse.compiler.storage import (
    Format,
    Quantized,
    Scalar,
    Stochastic,
    Storage,
    param_format,
    state_format,
)
from stepfuse.ir.dtypes import SIXTEEN_BIT, compute_dtype
from stepfuse.ir.extents import TENSOR
from stepfuse.ir.graph import Fresh, Node, Slot, Total, const, node, rewrite, source, spread, substitute, walk
from stepfuse.lang import gradients
from stepfuse.lang.expr import Expr, leaf
from stepfuse.lang.functions import minimum, sqrt, where
from stepfuse.lang.gradients import GradientHandling, Option
from stepfuse.lang.rule_graph import Trace
from stepfuse.lang.state import AVERAGE, AVERAGE_COUNT, STEP, StateSpec

# 1 for each row of a growing table whose state is new in this step.
NEW_ROWS = Slot("new rows", "float32", frozenset({-1}))
_NOISY = (Stochastic, Quantized)
_PARAM, _GRAD = source("param"), source("grad")


class Dtypes(NamedTuple):
    """The types that a recipe depends on."""

    param: str
    grad: str | None  # None for a parameter with no gradient, whose average alone moves
    scalars: str  # of scalar state
    inputs: tuple[tuple[str, str], ...] = ()  # of the second tensors, by name
    code: GradientCode | None = None  # if the gradient comes as codes, with its norm beside them


def formats(trace: Trace, storage: Storage, dtypes: Dtypes) -> dict[str, Format]:
    """The format of all the state that a parameter may have."""
    specs = [*trace.state.values(), *([StateSpec(AVERAGE)] if storage.ema else [])]
    found = {spec.name: state_format(spec, dtypes.param, dtypes.scalars, storage) for spec in specs}
    if storage.ema and storage.ema_warmup:
        found[AVERAGE_COUNT] = Scalar(AVERAGE_COUNT, "float32")
    return found


def _fresh_by_row(roots: Sequence[Node]) -> list[Node]:
    """Makes `state.fresh` hold for each new row too, wherever it reaches a row or an element."""

    def widen(current: Node) -> Node:
        is_fresh = current.op == "tensor_constant" and isinstance(current.attr, Fresh)
        return node("add", current, node("load", attr=NEW_ROWS)) if is_fresh else current

    def change(current: Node) -> Node:
        if current.op != "spread" or not current.args[0].is_scalar:
            return current
        # Reductions further down have been rewritten already.
        scalar = rewrite(current.args, widen, stop=lambda below: not below.is_scalar)[0]
        return spread(scalar, current.extent)

    return rewrite(roots, change)


def _cautions(trace: Trace, param: Format, state: Mapping[str, Format]) -> list[str]:
    found = [
        f"State {name!r} is float16, and the step is divided by it. It underflows on gradients below about "
        "0.01, and weights then jump. Pass state_dtype='float32' or master_weights=True."
        for name in trace.starts
        if trace.state[name].is_divisor and state[name].dtype == "float16"
    ]
    rounds_to_nearest = type(param) is Format and param.dtype in SIXTEEN_BIT
    if rounds_to_nearest and any(isinstance(form, Quantized) for form in state.values()):
        found.append(
            f"Low-bit state is used on {param.dtype} weights that are rounded to nearest, so they will lose "
            "small updates. Pass stochastic_rounding=True, which takes no memory, or master_weights=True."
        )
    return found


class Recipe:
    """The format and start of each value, and the update.

    Attributes:
        state: The format of the state in use.
        starts: That state's values before the first update.
        cautions: Warnings of storage that will spoil training.
        measurement: The program that reads the gradient alone for sums over the step, if any is needed.
        sums: The programs that add to the rule's own totals. Each may take earlier ones as arguments.
        update: The rule's own program, which takes all those sums as arguments.
        evaluation: The evaluation weights, if the rule names any.
    """

    def __init__(
        self, trace: Trace, storage: Storage, handling: GradientHandling, dtypes: Dtypes, grows: bool = False
    ) -> None:
        self.compute = compute_dtype(dtypes.param)
        self.param = param_format(dtypes.param, storage)
        known = formats(trace, storage, dtypes)
        if dtypes.grad is None:
            trace = Trace({}, {}, trace.state)
        elif dtypes.code or any(isinstance(f, _NOISY) for f in (self.param, *map(known.get, trace.starts))):
            trace = trace.counting()  # rounding noise depends on the step, in a gradient's codes too
        starts = {**trace.starts, AVERAGE: _PARAM} if storage.ema else trace.starts
        if AVERAGE_COUNT in known:
            starts = {**starts, AVERAGE_COUNT: const(0.0)}
        self.state = {name: known[name] for name in starts}
        leaves = {source(name, form.extent): form.load().node for name, form in self.state.items()}
        leaves[_PARAM] = self.param.load().node
        leaves.update({source(name): Format(name, dtype).load().node for name, dtype in dtypes.inputs})
        self.evaluation = trace.evaluation and substitute([trace.evaluation], leaves)[0]
        self.starts = dict(zip(starts, substitute(list(starts.values()), leaves)))

        self.cautions = _cautions(trace, self.param, self.state)
        self.shared = tuple(trace.shared)
        self.moves_param = trace.updates.get("param", _PARAM) is not _PARAM

        stores = self._stores(trace, storage)
        wanted: list[Node] = []
        if dtypes.grad is not None:
            if handling.clip_tensor and gradients.group_grad_norm().node in walk(stores.values()):
                raise ValueError(
                    "max_tensor_norm cannot be combined with clipping by a parameter group's norm, which "
                    "would not see it. Drop one of them."
                )
            grad = (dtypes.code or Format("grad", dtypes.grad)).load().node
            measured = grad if dtypes.code is None else Format(gradients.NORM, "float32").load().node
            leaves.update(_handled(grad, measured, handling))
            wanted = gradients.statistics(measured) if handling.measure else []
        values = substitute([*stores.values(), *trace.totals.values()], leaves)
        if grows:
            values = _fresh_by_row(values)

        # A sum over the step ends one program, and is an argument of the next.
        sums = [current for current in walk([*wanted, *values]) if current.op == "total"]
        values = substitute(values, {current: node("arg", attr=current.attr) for current in sums})
        self.measurement = measurement(sums) if sums else None
        quick = any(isinstance(self.state.get(name), Quantized) for name in trace.updates)
        self.update = program_for(dict(zip(stores, values)), self.compute, handling.enabled, quick=quick)
        by_needs: dict[frozenset[Total], list[Node]] = {}
        for name, term in zip(trace.totals, values[len(stores) :]):
            by_needs.setdefault(trace.needs[name], []).append(node("total", term, attr=name))
        self.sums = [program_for({}, self.compute, totals=terms) for terms in by_needs.values()]

    @property
    def programs(self) -> list[Program]:
        return [*filter(None, [self.measurement]), *self.sums, self.update]

    def _stores(self, trace: Trace, storage: Storage) -> dict[Slot, Node]:
        updates = dict(trace.updates)
        if not self.moves_param:
            updates.pop("param", None)
        if storage.ema:
            weight = self.param.kept(Expr(updates["param"])) if self.moves_param else Expr(_PARAM)
            average, decay = Expr(source(AVERAGE)), leaf("arg", Option.EMA_DECAY)
            if storage.ema_warmup:  # a decay of 1 holds the average still, and so is not counted
                count = Expr(source(AVERAGE_COUNT, TENSOR))
                updates[AVERAGE_COUNT] = where(decay < 1, count + 1, count).node
                decay = where(decay < 1, minimum(decay, (1 + count) / (10 + count)), decay)
            updates[AVERAGE] = (average + (1 - decay) * (weight - average)).node
        stores: dict[Slot, Node] = {}
        for name, value in updates.items():
            form = self.param if name == "param" else self.state[name]
            if isinstance(form, Quantized) and form.partner is not None:
                form = replace(form, divisor=updates[form.partner])
            stores.update(form.stores(value))
        return stores


def _handled(grad: Node, measured: Node, handling: GradientHandling) -> dict[Node, Node]:
    """What a rule's gradient, and its group's norm, stand for. `measured` has the gradient's norm."""
    factor = handling.factor(grad, measured)
    norm = sqrt(Expr(gradients.squares(measured, gradients.GROUP_SQUARES)))
    plain = {_GRAD: Expr(grad), gradients.group_grad_norm().node: norm}
    return {key: (value if factor is None else value * factor).node for key, value in plain.items()}


def measurement(sums: Sequence[Node]) -> Program:
    """The program that reads a gradient for some sums over the step."""
    dtypes = [current.attr.dtype for current in walk(sums) if current.op == "load"]
    return program_for({}, compute_dtype(*dtypes), totals=sums)


recipe = functools.lru_cache(maxsize=1024)(Recipe)


@functools.lru_cache(maxsize=1024)
def assignment(target: Format, value: Node, compute: str) -> Program:
    """The program that stores `value`. Noise in it is that of step 0."""
    stores = target.stores(spread(value, target.extent))
    values = substitute(list(stores.values()), {STEP: const(0.0)})
    return program_for(dict(zip(stores, values)), compute)
