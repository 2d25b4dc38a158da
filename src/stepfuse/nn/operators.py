"""A traced formula as an operator on tensors, and its derivatives, which are operators too."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stepfuse.lang.derivatives import gradients
from stepfuse.lang.formula import Graph, without_repeats
from stepfuse.lang.graph import Node, attributes, node

Flags = tuple[bool, ...]


@dataclass(frozen=True, eq=False)
class Operator:
    """Outputs over one leaf for each tensor. An `input` leaf broadcasts; a `cell` is a 0-d tensor."""

    leaves: tuple[Node, ...]
    outputs: tuple[Node, ...]

    @functools.cached_property
    def facts(self) -> tuple[str, ...]:
        return attributes(self.outputs, "fact")


@dataclass(frozen=True)
class Invocation:
    """All that one run of an operator needs, but for its tensors."""

    operator: Operator
    shape: tuple[int, ...]  # to which the tensors broadcast
    device: torch.device
    compute: torch.dtype
    dtypes: tuple[torch.dtype, ...]  # of the outputs
    numbers: Mapping[str, Any]  # arguments and facts

    def derived(self, operator: Operator, dtypes: Sequence[torch.dtype]) -> Invocation:
        return Invocation(operator, self.shape, self.device, self.compute, tuple(dtypes), self.numbers)


@functools.lru_cache(maxsize=1024)
def from_graph(graph: Graph, names: tuple[str, ...]) -> Operator:
    """The operator whose tensors are these arguments of a formula. Only a reduction gives a 0-d output."""
    outputs = [value if value.depth else node("spread", value) for value in without_repeats(graph.outputs)]
    return Operator(tuple(node("input", attr=name) for name in names), tuple(outputs))


def _new_leaves(role: str, first: int, likes: Sequence[Node]) -> tuple[Node, ...]:
    """Leaves named by their position, so that those of a higher derivative differ from them."""
    return tuple(
        node("input" if like.element else "cell", attr=f"{role} {position}")
        for position, like in enumerate(likes, first)
    )


@functools.lru_cache(maxsize=1024)
def backward(operator: Operator, given: Flags, wanted: Flags) -> Operator:
    """From the tensors and the given gradients, the wanted tensors' gradients, in the common shape."""
    outputs = list(itertools.compress(operator.outputs, given))
    seeds = _new_leaves("gradient", len(operator.leaves), outputs)
    found = gradients(outputs, seeds, list(itertools.compress(operator.leaves, wanted)))
    return Operator(operator.leaves + seeds, tuple(found))


@functools.lru_cache(maxsize=1024)
def forward(operator: Operator, given: Flags) -> Operator:
    """From the tensors and the given ones' tangents, the outputs' tangents."""
    # The backward operator is linear in its seeds, so its own derivative in them is the forward one.
    reverse = backward(operator, (True,) * len(operator.outputs), given)
    count = len(operator.leaves)
    tangents = _new_leaves("tangent", count, reverse.outputs)
    found = gradients(reverse.outputs, tangents, reverse.leaves[count:])
    return Operator(operator.leaves + tangents, tuple(found))
