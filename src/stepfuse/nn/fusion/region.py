"""A region of a captured graph as it runs: one kernel each way, and one autograd node.

The node may include the linear layers that read the region's results. Their input is then not saved, since
the backward kernel computes it again beside the gradients.
"""

import functools
import inspect
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from stepfuse.bridge.tensors import private
from stepfuse.ir.extents import ELEMENT
from stepfuse.ir.graph import Node, node, source, spread, walk
from stepfuse.lang.derivatives import gradients
from stepfuse.lang.expr import Expr, as_node
from stepfuse.lang.formula import Flags, Formula
from stepfuse.nn.function import evaluate
from stepfuse.nn.layers import linear


class Array(NamedTuple):
    """A value of the region, and the form that it has as a tensor."""

    node: Node
    dtype: Any  # None for a number
    order: tuple[int, ...] | None = None  # its axes, from the slowest in memory to the fastest
    may_change: bool = False  # whether the model could overwrite it before backward, and torch not mind
    name: str = ""  # equal values that the model computes twice are still two tensors


class Result(NamedTuple):
    """What the region returns: an array, or a linear layer's output for it."""

    array: Array
    weight: int | None = None  # the position of that layer's weight among the arguments; its bias follows


@functools.lru_cache(maxsize=1024)
def _formula(given: tuple[Node, ...], outputs: tuple[Node, ...]) -> Formula:
    """The formula that computes some nodes from others."""
    names = [f"x{index}" for index in range(len(given))]

    def region(*values: Expr) -> tuple[Expr, ...]:
        done = {old: spread(as_node(new), old.extent) for old, new in zip(given, values)}
        for old in walk(outputs, stop=done.__contains__):
            if old not in done:
                done[old] = node(old.op, *(done[arg] for arg in old.args), attr=old.attr)
        return tuple(Expr(done[output]) for output in outputs)

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    vars(region)["__signature__"] = inspect.Signature(parameters)
    return Formula(region, spread_numbers=True, quick=True)


class _Kernel:
    def __init__(self, given: Iterable[Node], outputs: Iterable[Array]) -> None:
        self.outputs = list(dict.fromkeys(outputs))
        self._formula = _formula(tuple(given), tuple(array.node for array in self.outputs))
        self._dtypes = tuple(array.dtype for array in self.outputs)
        self._orders = tuple(array.order for array in self.outputs)

    def __call__(self, values: Sequence[Any]) -> Sequence[Tensor]:
        return evaluate(self._formula, tuple(values), self._dtypes, self._orders) if self.outputs else ()


def _cost(array: Array) -> int:
    return array.dtype.itemsize if array.dtype is not None and array.node.extent == ELEMENT else 0


def _lasting(array: Array) -> Array:
    """A large input that could be overwritten is saved as a copy, which the kernel writes as it passes."""
    is_copied = array.may_change and _cost(array) and array.dtype.is_floating_point
    return array._replace(may_change=False, name="copy") if is_copied else array


class _Forward:
    """How a region runs when these of its arguments need gradients, and what it then saves."""

    def __init__(self, region: "Region", wanted: Flags) -> None:
        self.region, self.wanted = region, wanted
        self.varying = list(itertools.compress(region.inputs, wanted))
        results = [result.array for result in region.results]
        self.saved = saved = list(map(_lasting, self._cheapest_to_save())) if any(wanted) else []
        extras = [item for item in saved if item not in region.inputs and Result(item) not in region.results]
        self.kernel = _Kernel((array.node for array in region.inputs), results + extras)
        self.results = [*region.results, *map(Result, extras)]
        self.sources = [(self.kernel.outputs.index(array), weight) for array, weight in self.results]
        self.places = [[*region.inputs, *self.kernel.outputs].index(array) for array in saved]
        self.copied = [place for place, array in zip(self.places, saved) if array.may_change]
        self.constant = [index for index, result in enumerate(self.results) if not self._has_gradient(result)]
        self.backward = functools.cache(functools.partial(_Backward, self))

    def finish(self, outputs: Sequence[Tensor], args: Sequence[Any]) -> list[Tensor]:
        """The results, from the kernel's outputs."""
        return [
            outputs[place] if weight is None else _linear(outputs[place], *args[weight : weight + 2])
            for place, weight in self.sources
        ]

    def varies(self, array: Array) -> bool:
        return not {input.node for input in self.varying}.isdisjoint(walk([array.node]))

    def _has_gradient(self, result: Result) -> bool:
        own = () if result.weight is None else self.wanted[result.weight : result.weight + 2]
        return any(own) or self.varies(result.array)

    def multiplied(self, results: Iterable[Result]) -> list[Array]:
        """The arrays that the gradients of linear layers' weights need."""
        return [array for array, weight in results if weight is not None and self.wanted[weight]]

    def _cheapest_to_save(self) -> list[Array]:
        """From which arrays backward computes all else. A value is saved if that spares larger ones."""
        region = self.region
        outputs = [result.array.node for result in region.results]
        seeds = [source(f"gradient {index}") for index in range(len(outputs))]
        needed = gradients(outputs, seeds, [array.node for array in self.varying], region.ndim)
        needed += [array.node for array in self.multiplied(region.results)]

        def read(kept: list[Array]) -> list[Array]:
            by_node = {array.node: array for array in reversed(kept)}
            return [by_node[value] for value in walk(needed, stop=by_node.__contains__) if value in by_node]

        def cost(kept: list[Array]) -> float:  # a result is written anyway, and its reader may save it too
            return sum(_cost(array) / (2 if Result(array) in region.results else 1) for array in read(kept))

        kept = list(region.inputs)
        for array in dict.fromkeys([*region.values, *self.multiplied(region.results)]):
            if array.node.extent == ELEMENT and not array.may_change and cost([*kept, array]) < cost(kept):
                kept.append(array)
        return read(kept)


class _Backward:
    """The kernel for when these of a region's results have gradients."""

    def __init__(self, forward: _Forward, given: Flags) -> None:
        region, results = forward.region, list(itertools.compress(forward.results, given))
        indices = itertools.compress(range(len(given)), given)
        self.seeded = [index for index in indices if forward.varies(forward.results[index].array)]
        outputs = [forward.results[index].array for index in self.seeded]
        seeds = [output._replace(node=source(f"gradient {index}")) for index, output in enumerate(outputs)]
        roots = [output.node for output in outputs]
        below = set(walk(roots))
        reached = [array for array in forward.varying if array.node in below]
        found = gradients(roots, [seed.node for seed in seeds], [item.node for item in reached], region.ndim)
        grads = {region.inputs.index(array): Array(grad, *array[1:3]) for array, grad in zip(reached, found)}
        # What is at hand already, such as the gradient that a residual connection passes on, is not written.
        known = [*forward.saved, *seeds]
        places = {array[:2]: place for place, array in enumerate(known)}
        missing = [item for item in (*grads.values(), *forward.multiplied(results)) if item[:2] not in places]
        self.kernel = _Kernel((array.node for array in known), missing)
        places.update({array[:2]: place for place, array in enumerate(self.kernel.outputs, len(known))})
        self.grads = [(index, places[array[:2]]) for index, array in grads.items()]
        self.layers = [
            (index, weight, places[array[:2]] if forward.wanted[weight] else None)
            for index, (array, weight) in enumerate(forward.results)
            if weight is not None and given[index]
        ]


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return (linear.linear if input.is_cpu else functional.linear)(input, weight, bias)


def _product(a: Tensor, b: Tensor) -> Tensor:
    return linear.linear(a, b.t()) if a.is_cpu else torch.matmul(a, b)


def _weight_gradient(grad: Tensor, input: Tensor, weight: Tensor) -> Tensor:
    """It is laid out as the weight is, or autograd would copy it."""
    grad, input = grad.reshape(-1, weight.shape[0]), input.reshape(-1, weight.shape[1])
    return _product(grad.t(), input) if weight.is_contiguous() else _product(input.t(), grad).t()


class Fused(torch.autograd.Function):
    """Its backward is made of differentiable calls, so that derivatives of any order exist."""

    @staticmethod
    def forward(ctx: Any, plan: _Forward, *args: Any) -> tuple[Tensor, ...]:
        count = len(plan.region.inputs)
        values = [*args[:count], *plan.kernel(args[:count])]
        # A function may return no view if the model is to edit it in place, and a linear layer's can be one.
        found = zip(plan.finish(values[count:], args), plan.sources)
        results = tuple([item if weight is None else item.detach() for item, (_, weight) in found])
        saved = [values[place] for place in plan.places]
        ctx.plan, ctx.shapes = plan, [getattr(arg, "shape", None) for arg in args[:count]]
        ctx.numbers = {index: value for index, value in enumerate(saved) if not isinstance(value, Tensor)}
        ctx.save_for_backward(
            *[item if isinstance(item, Tensor) else None for item in saved], *args[count::2]
        )
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[results[index] for index in plan.constant])
        return results

    @staticmethod
    @private.untraced_once_imported
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        plan, tensors, count = ctx.plan, ctx.saved_tensors, len(ctx.shapes)
        values, weights = list(tensors[: len(plan.saved)]), tensors[len(plan.saved) :]
        for index, number in ctx.numbers.items():
            values[index] = number
        reverse = plan.backward(tuple([grad is not None for grad in grads]))
        for index in reverse.seeded:
            grad, weight = grads[index], plan.results[index].weight
            grad = grad if grad.layout is torch.strided else grad.to_dense()
            values.append(grad if weight is None else _product(grad, weights[(weight - count) // 2]))
        values += reverse.kernel(values)
        found: list[Tensor | None] = [None] * len(plan.wanted)
        for index, place in reverse.grads:
            shape = ctx.shapes[index]
            found[index] = values[place] if values[place].shape == shape else values[place].reshape(shape)
        for index, weight, place in reverse.layers:
            if place is not None:
                found[weight] = _weight_gradient(grads[index], values[place], weights[(weight - count) // 2])
            if plan.wanted[weight + 1]:
                found[weight + 1] = grads[index].reshape(-1, grads[index].shape[-1]).sum(0)
        return None, *found


_apply = private.unchecked_apply(Fused)


class Region:
    """Called with its inputs, and then a weight and a bias for each linear layer, it returns its results.

    Args:
        values: What it computes on the way, in order. Any of them can be saved for backward.
        ndim: The number of axes to which the inputs broadcast.
    """

    __name__ = "region"  # for the code that torch.fx writes

    def __init__(self, inputs: list[Array], values: list[Array], results: list[Result], ndim: int) -> None:
        self.inputs, self.values, self.results, self.ndim = inputs, values, results, ndim
        self._plan = functools.cache(functools.partial(_Forward, self))

    def __call__(self, *args: Any) -> Sequence[Tensor]:
        is_recorded = torch.is_grad_enabled() and not (private.has_transform() or private.has_forward_mode())
        wanted = tuple([is_recorded and getattr(arg, "requires_grad", False) for arg in args])
        plan = self._plan(wanted)
        if not any(wanted):
            return plan.finish(plan.kernel(args[: len(self.inputs)]), args)
        own = list(args)
        for index in plan.copied:
            own[index] = own[index].clone()
        return _apply(plan, *own)
