"""Cuts a captured graph into regions of element-wise work and last-axis reductions.

Nodes are visited in order, and each joins the regions of its operands. A region stays open until something
else reads it, or changes what it reads. It runs at that point, so no order that matters is changed.
"""

import functools
import itertools
import operator
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from stepfuse.bridge.tensors.private_capture import is_fake
from stepfuse.ir.extents import ELEMENT, TENSOR, lacking
from stepfuse.ir.graph import Node, source
from stepfuse.nn.fusion import operators
from stepfuse.nn.fusion.nodes import Aliases, Order, Outline, broadcast, calls, example, has_effects, outline
from stepfuse.nn.fusion.operators import ALONG_ROWS, TORCHS_ALONE, TRANSPOSES
from stepfuse.nn.fusion.region import Array, Region, Result

_LONGEST = 48  # nodes in a region


def _permuted(items: tuple[Any, ...], order: Order | None) -> tuple[Any, ...]:
    return items if order is None else tuple(items[axis] for axis in order)


class Draft:
    """A region while it is still some nodes of a graph, which one kernel can compute.

    Attributes:
        outline: The shape to which their operands broadcast.
        members: Each node, after its operands, with the transpose that the region has taken since it joined.
        layers: The linear layers that run with it.
    """

    def __init__(self, outline: Outline, members: dict[fx.Node, Order | None]) -> None:
        self.outline, self.members = outline, members
        self.layers: list[fx.Node] = []
        self._inputs: dict[tuple[fx.Node, Order | None], Array] = {}
        self._values: dict[fx.Node, Array] = {}

    def readers(self) -> dict[fx.Node, list[fx.Node]]:
        """The members that other nodes read, with those nodes."""
        found = {node: [user for user in node.users if user not in self.members] for node in self.members}
        return {node: users for node, users in found.items() if users}

    def is_read_only_by(self, node: fx.Node) -> bool:
        return all(users == [node] for users in self.readers().values())

    def work(self) -> list[fx.Node]:
        return [member for member in self.members if not calls(member, operators.LAYOUTS)]

    def transposed(self, order: Order) -> "Draft":
        members = {node: _permuted(past, order) if past else order for node, past in self.members.items()}
        return Draft(_permuted(self.outline, order), {**members})

    def _array(self, value: Node, node: fx.Node, order: Order | None, may_change: bool) -> Array:
        """A value in the form of this node's tensor, transposed by `order`."""
        tensor, layout = example(node), None
        if not is_fake(tensor):
            return Array(value, None)
        if value.extent == ELEMENT and tensor.ndim == len(self.outline):
            layout = tensor.dim_order() if order is None else tuple(map(order.index, tensor.dim_order()))
        return Array(value, tensor.dtype, layout, may_change, node.name)

    def _read(self, aliases: Aliases, order: Order | None, operand: fx.Node) -> Node:
        """A member's value, or else an input's."""
        if operand in self._values:
            return self._values[operand].node
        ndim = len(self.outline)
        order = order if len(outline(operand)) == ndim else None
        if (operand, order) not in self._inputs:
            own = _permuted(outline(operand), order)
            sizes = itertools.zip_longest(reversed(own), reversed(self.outline), fillvalue="1")
            lacked = frozenset(-1 - axis for axis, (size, full) in enumerate(sizes) if size == "1" != full)
            leaf = source(f"input {len(self._inputs)}", lacking(lacked, ndim) if own else TENSOR)
            may_change = aliases.may_change(operand, operand.users.keys() & self.members.keys())
            self._inputs[operand, order] = self._array(leaf, operand, order, may_change)
        return self._inputs[operand, order].node

    def insert(self, place: fx.Node, aliases: Aliases) -> None:
        """Puts the region's call before a node, and points the members' readers at its results."""
        graph, ndim = place.graph, len(self.outline)
        for member, order in self.members.items():
            value = operators.expression(member, ndim, functools.partial(self._read, aliases, order))
            self._values[member] = self._array(value, member, order, not aliases.is_private(member))
        with graph.inserting_before(place):
            args = [graph.call_method("permute", key) if key[1] else key[0] for key in self._inputs]
            returned = [member for member, users in self.readers().items() if users[0] not in self.layers]
            results = {member: Result(self._values[member]) for member in returned}
            for layer in self.layers:  # under autocast, it casts its operands
                (input, weight, bias), dtype = (*layer.args, None)[:3], example(layer).dtype
                array = self._values[input]  # type: ignore[index]
                if array.dtype != dtype:
                    array = array._replace(node=operators.rounded_as(array.node, dtype), dtype=dtype)
                results[layer] = Result(array, len(args))
                for param in (weight, bias):
                    is_cast = param is not None and example(param).dtype != dtype
                    args.append(graph.call_method("to", (param, dtype)) if is_cast else param)  # type: ignore[arg-type]
            region = Region([*self._inputs.values()], [*self._values.values()], [*results.values()], ndim)
            call = graph.call_function(region, tuple(args))
            for index, old in enumerate(results):
                new = graph.call_function(operator.getitem, (call, index))
                new.meta = old.meta
                old.replace_all_uses_with(new)


def _permutation(node: fx.Node) -> Order | None:
    """The order in which a transpose takes its operand's axes, if it leaves the last one last."""
    if not (calls(node, TRANSPOSES) and is_fake(example(node))) or node.kwargs:
        return None
    axes: Any = node.args[1] if isinstance(node.args[1], (tuple, list)) else node.args[1:]
    if not all(type(axis) is int for axis in axes):
        return None
    ndim = example(node).ndim
    order = [axis % ndim for axis in axes]
    if node.target in ("transpose", torch.transpose):
        swapped = dict(zip(order, reversed(order)))
        order = [swapped.get(axis, axis) for axis in range(ndim)]
    return tuple(order) if order[-1:] == [ndim - 1] else None


def _can_transpose(draft: Draft, node: fx.Node, ndim: int) -> bool:
    """Whether transposing the region's inputs would transpose its result. A mask would come out otherwise."""
    ranks = {len(outline(item)) for member in draft.members for item in (member, *member.all_input_nodes)}
    has_mask = any(calls(member, [operators.dropout]) for member in draft.members)
    has_rank = len(draft.outline) == ndim and ranks <= {0, 1, ndim}
    return has_rank and draft.is_read_only_by(node) and not has_mask


def _can_spread(draft: Draft, node: fx.Node) -> bool:
    """Whether the region can be computed at a larger shape, as `1 + scale` is in `x * (1 + scale)`."""
    has_shape = any(calls(member, ALONG_ROWS) or order for member, order in draft.members.items())
    return draft.is_read_only_by(node) and not has_shape


class _Partition:
    def __init__(self, graph: fx.Graph) -> None:
        self.aliases, self.position = Aliases(graph), {node: index for index, node in enumerate(graph.nodes)}
        self.barriers = {self.position[node] for node in graph.nodes if self._is_barrier(node)}
        self.open: dict[fx.Node, Draft] = {}
        self.fused: list[Draft] = []

    def _is_barrier(self, node: fx.Node) -> bool:
        """Whether no work can be moved past this node."""
        may_write = any(map(self.aliases.is_written, node.all_input_nodes)) and not operators.is_formula(node)
        return may_write or has_effects(node)

    def visit(self, node: fx.Node) -> None:
        operands = [item for item in node.all_input_nodes if item in self.open]
        drafts = list(dict.fromkeys(self.open[item] for item in operands))
        # A value that others can see must get its whole gradient from autograd, so it ends its region.
        ended = [self.open[item] for item in operands if not self.aliases.is_private(item)]
        growing = [draft for draft in drafts if draft not in ended and len(draft.members) < _LONGEST]
        joined = None
        if self.position[node] in self.barriers:
            drafts = list(dict.fromkeys(self.open.values()))
        elif growing and (order := _permutation(node)) and _can_transpose(growing[0], node, len(order)):
            joined = growing[0].transposed(order)
        elif operators.is_formula(node) and (growing or node.target != "contiguous"):
            joined = self._joined(node, growing)
        for draft in drafts:
            if joined is None or not draft.members.keys() <= joined.members.keys():
                self._close(draft, node)
        if joined is not None:
            joined.members[node] = None
            self.open.update(dict.fromkeys(joined.members, joined))

    def _joined(self, node: fx.Node, drafts: list[Draft]) -> Draft:
        """The region for a node: those of its operands' that fit one shape, together."""
        shape = broadcast(*map(outline, node.all_input_nodes))
        if not calls(node, ALONG_ROWS):  # work on a row's statistics belongs with the rows
            covering = [draft.outline for draft in drafts if broadcast(shape, draft.outline) == draft.outline]
            shape = covering[0] if covering else shape
        joined = Draft(shape, {})
        for draft in drafts:
            is_smaller = broadcast(draft.outline, shape) == shape
            if draft.outline == shape or (is_smaller and _can_spread(draft, node)):
                joined.members.update(draft.members)
        return joined

    def _can_take(self, layer: fx.Node, input: fx.Node, place: fx.Node) -> bool:
        """Whether this is a linear layer on `input` that can run at an earlier place."""
        if not (calls(layer, [functional.linear]) and is_fake(example(layer))) or layer.kwargs:
            return False
        start, params = self.position[place], [item for item in layer.all_input_nodes if item is not input]
        ranks = [len(outline(param)) for param in params if is_fake(example(param))]
        are_ready = all(self.position.get(item, start) < start and item not in self.open for item in params)
        is_clear = self.barriers.isdisjoint(range(start, self.position[layer] + 1))
        is_usual = layer.args[0] is input and ranks == [2, 1][: len(params)] and len(params) > 0
        # Layers on a frozen input have graphs of their own, each of which may get a backward pass.
        is_joined = example(input).requires_grad or not example(layer).requires_grad
        return is_usual and are_ready and is_clear and is_joined and self.aliases.is_private(input)

    def _close(self, draft: Draft, place: fx.Node) -> None:
        """Replaces a region's nodes by one call, just before `place`, if that pays."""
        readers, work = draft.readers(), draft.work()
        for member, users in readers.items():
            if all(self._can_take(user, member, place) for user in users):
                draft.layers += users
        for member in draft.members:
            del self.open[member]
        is_trivial = len(work) < 2 and all(calls(member, TORCHS_ALONE) for member in work)
        if {outline(member) for member in readers} == {draft.outline} and not is_trivial:
            draft.insert(place, self.aliases)
            self.fused.append(draft)


def fuse_regions(graph: fx.Graph) -> list[Draft]:
    """Replaces each region of the graph by one call, in place."""
    partition = _Partition(graph)
    for node in partition.position:
        partition.visit(node)
    replaced = [node for draft in partition.fused for node in (*draft.members, *draft.layers)]
    for node in sorted(replaced, key=partition.position.__getitem__, reverse=True):
        graph.erase_node(node)
    return partition.fused
