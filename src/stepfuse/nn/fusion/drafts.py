"""A region while it is still some nodes of a graph, and the call that takes their place."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Any

from torch import fx

from stepfuse.bridge.tensors.private_capture import is_fake
from stepfuse.ir.extents import ELEMENT, TENSOR, lacking
from stepfuse.ir.graph import Node, source
from stepfuse.nn.fusion import operators
from stepfuse.nn.fusion.nodes import Aliases, Order, Outline, calls, example, outline
from stepfuse.nn.fusion.region import Array, Region, Result


def _permuted(items: tuple[Any, ...], order: Order | None) -> tuple[Any, ...]:
    return items if order is None else tuple(items[axis] for axis in order)


class Draft:
    """Some nodes that one kernel can compute.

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
        found = {
            member: [user for user in member.users if user not in self.members] for member in self.members
        }
        return {member: users for member, users in found.items() if users}

    def work(self) -> list[fx.Node]:
        return [member for member in self.members if not calls(member, operators.LAYOUTS)]

    def transposed(self, order: Order) -> Draft:
        members: Any = {
            node: _permuted(past, order) if past else order for node, past in self.members.items()
        }
        return Draft(_permuted(self.outline, order), members)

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
            results = {
                member: Result(self._values[member])
                for member, users in self.readers().items()
                if users[0] not in self.layers
            }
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
